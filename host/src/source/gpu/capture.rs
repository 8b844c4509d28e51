//! Captures one tensor: the request's thread queues the GPU work, and the waiter delivers the result.

use std::any::Any;
use std::sync::Arc;

use super::driver::{Allocation, Event, Failure};
use super::kernels::{Kernels, Reduction};
use super::layout::Layout;
use super::pool::{Buffer, Slot};
use super::resources::Resources;
use super::shared::{Owner, Shared};
use super::waiter::Work;
use super::{DeviceData, blocking, why};
use crate::SpanHandle;
use crate::model::tensor::{self, DataType, Stats};
use crate::record::device::AwaitedTensor;
use crate::record::inference::Described;
use crate::support::budget::Lease;

/// A tensor in flight.
struct Capture {
    /// `None` once the capture has been abandoned.
    awaited: Option<AwaitedTensor>,
    queued: Queued,
}

/// Queued GPU work and the resources that it uses. It must be leaked, not dropped, unless the work has
/// finished.
struct Queued {
    dtype: DataType,
    resources: Arc<Resources>,
    slot: Slot,
    reduction: Option<Reduction>,
    /// The copy's destination and its budget lease, or the reason why the data is not copied.
    copy: Result<(Buffer, Lease), &'static str>,
    _owner: Option<Box<dyn Any + Send>>,
}

/// A tensor that has passed its checks, with its stream's context current.
struct Source<'a> {
    shared: &'a Shared,
    resources: &'a Resources,
    data: &'a DeviceData,
    layout: Option<&'a Layout>,
    /// Set if the kernels can safely read this tensor.
    kernels: Option<&'a Kernels>,
}

pub(super) fn start(
    shared: &Shared,
    span: &SpanHandle,
    tensor: Described<'_>,
    data: DeviceData,
    context_owner: Owner,
) {
    let Some(awaited) = add(span, tensor, &data) else {
        return;
    };
    let stream = data.stream;
    match queue(shared, &awaited, tensor, data, context_owner) {
        Ok(queued) => {
            let awaited = Some(awaited);
            shared.wait_for(Capture { awaited, queued }, stream);
        }
        Err(problem) => miss(shared, &awaited, problem),
    }
}

/// Captures `data` on a stream of ours. When this returns, no work that reads it is left.
pub(super) fn start_and_wait(
    shared: &Shared,
    span: &SpanHandle,
    tensor: Described<'_>,
    mut data: DeviceData,
    device: u32,
) {
    let Some(awaited) = add(span, tensor, &data) else {
        return;
    };
    let resources = (shared.primary(device)).and_then(|context| shared.resources(context, None));
    let captured = resources.and_then(|resources| {
        data.stream = resources.stream.borrowed();
        let queued = blocking::run(shared, &resources, || {
            queue(shared, &awaited, tensor, data, None)
        })?;
        Ok((queued?, resources.stream.borrowed()))
    });
    match captured {
        Ok((queued, stream)) => {
            let awaited = Some(awaited);
            shared.wait_for(Capture { awaited, queued }, stream);
        }
        Err(problem) => miss(shared, &awaited, problem),
    }
}

/// Adds the tensor to its span to await its data. Returns `None` if the tensor is empty or the trace cannot
/// take it.
fn add(span: &SpanHandle, tensor: Described<'_>, data: &DeviceData) -> Option<AwaitedTensor> {
    let is_empty = match data.view {
        Some(_) => tensor::elements(tensor.shape) == Some(0),
        None => data.bytes == 0,
    };
    if is_empty {
        span.add_described(tensor, Ok(&[]));
        return None;
    }
    span.await_tensor(tensor, why::IN_FLIGHT)
}

/// Marks a tensor of which nothing could be read.
pub(super) fn miss(shared: &Shared, awaited: &AwaitedTensor, problem: &'static str) {
    deliver(shared, awaited, Err(problem), None);
}

fn deliver(
    shared: &Shared,
    awaited: &AwaitedTensor,
    data: Result<(&[u8], Lease), &'static str>,
    stats: Option<Stats>,
) {
    let problem = data.as_ref().err().copied();
    awaited.fill(data, stats);
    let mut counters = shared.stats.lock();
    match problem {
        None => counters.captured += 1,
        Some(problem) => *counters.missed.entry(problem).or_default() += 1,
    }
}

fn queue(
    shared: &Shared,
    awaited: &AwaitedTensor,
    tensor: Described<'_>,
    mut data: DeviceData,
    context_owner: Owner,
) -> Result<Queued, &'static str> {
    let layout = Layout::of(tensor.dtype, tensor.shape, &data)?;
    let statistics_only = shared.settings.statistics_only || awaited.is_statistics_only();
    if statistics_only && layout.is_none() {
        return Err(match tensor.dtype {
            DataType::Bytes => why::STATISTICS_ONLY,
            _ => why::SHAPE_MISMATCH,
        });
    }
    let within = shared.default_context(data.stream, data.device)?;
    let entered = shared.enter(data.stream, within)?;
    let resources = shared.resources(entered.context, context_owner)?;
    let source = Source::new(shared, &resources, &data, layout.as_ref())?;

    let slot = resources.pool.take_slot().ok_or(why::POOL_EXHAUSTED)?;
    let reduction = source.queue_reduction(&slot);
    let copy = match reduction {
        Some(_) if statistics_only => Err(why::STATISTICS_ONLY),
        _ => source.queue_copy(awaited),
    };
    if let (None, Err(problem)) = (&reduction, &copy) {
        // SAFETY: nothing was queued.
        unsafe { resources.pool.give_back_slot(slot) };
        return Err(problem);
    }
    let mut queued = Queued {
        dtype: tensor.dtype,
        resources,
        slot,
        reduction,
        copy,
        _owner: data.owner.take(),
    };
    if let Err(failure) = queued.record(&data) {
        // Leak the resources, since without the event there is no way to know when the work has run.
        queued.give_back_budget();
        std::mem::forget(queued);
        shared.stats.lock().set_aside += 1;
        return Err(shared.note(failure));
    }
    Ok(queued)
}

impl<'a> Source<'a> {
    fn new(
        shared: &'a Shared,
        resources: &'a Resources,
        data: &'a DeviceData,
        layout: Option<&'a Layout>,
    ) -> Result<Self, &'static str> {
        let allocation = (resources.driver.allocation_at(data.pointer))
            .map_err(|failure| shared.note(failure))?;
        let device = allocation.as_ref().and_then(|allocation| allocation.device);
        if device.is_some_and(|device| device != resources.device) {
            return Err(why::WRONG_DEVICE);
        }
        // A copy from a bad address only fails. A kernel's fault would end the engine's context.
        let is_readable = |allocation: Allocation| {
            allocation
                .context
                .is_none_or(|context| context == resources.context)
                && allocation.addresses.contains(&data.pointer)
                && data.bytes as u64 <= allocation.addresses.end - data.pointer
        };
        let is_fit = allocation.is_some_and(is_readable) && layout.is_some_and(Kernels::accept);
        Ok(Self {
            shared,
            resources,
            data,
            layout,
            kernels: resources.kernels.as_ref().filter(|_| is_fit),
        })
    }

    fn queue_reduction(&self, slot: &Slot) -> Option<Reduction> {
        // SAFETY: `new` has checked the layout and the memory, which `DeviceData` vouches for.
        // `Queued` keeps the rest.
        unsafe { self.kernels?.reduce(self.layout?, slot, self.data.stream) }
            .map_err(|failure| self.shared.note(failure))
            .ok()
    }

    fn queue_copy(&self, awaited: &AwaitedTensor) -> Result<(Buffer, Lease), &'static str> {
        let Resources { driver, pool, .. } = self.resources;
        let stream = self.data.stream;
        let gathered = match self.layout.filter(|layout| !layout.is_contiguous()) {
            Some(layout) => Some((self.kernels.ok_or(why::NOT_CONTIGUOUS)?, layout)),
            None => None,
        };
        let start = self.layout.map_or(self.data.pointer, |layout| layout.start);
        let bytes = self.layout.map_or(self.data.bytes as u64, Layout::bytes);
        let bytes = bytes.try_into().or(Err(why::TOO_LARGE))?;
        let lease = awaited.lease(bytes)?;
        let buffer = pool.take_buffer(bytes).ok_or(why::POOL_EXHAUSTED)?;
        // SAFETY: as in `queue_reduction`, and the buffer has that many bytes.
        let queued = unsafe {
            match gathered {
                Some((kernels, layout)) => kernels.gather(layout, buffer.address(), stream),
                None => driver.copy(buffer.address(), start, bytes, stream),
            }
        };
        if let Err(failure) = queued {
            // SAFETY: nothing was queued.
            unsafe { pool.give_back_buffer(buffer) };
            return Err(self.shared.note(failure));
        }
        Ok((buffer, lease))
    }
}

impl Queued {
    fn record(&self, data: &DeviceData) -> Result<(), Failure> {
        let driver = self.resources.driver;
        let event = self.resources.pool.event(&self.slot);
        driver.record(event, data.stream)?;
        data.freed_on
            .map_or(Ok(()), |stream| driver.wait_on(stream, event))
    }

    fn give_back_budget(&mut self) {
        if let Ok((_, lease)) = &mut self.copy {
            lease.shrink_to(0);
        }
    }
}

impl Work for Capture {
    fn resources(&self) -> &Resources {
        &self.queued.resources
    }

    fn event(&self) -> &Event {
        self.resources().pool.event(&self.queued.slot)
    }

    fn give_up(&mut self, shared: &Shared, problem: &'static str) {
        self.queued.give_back_budget();
        if let Some(awaited) = self.awaited.take() {
            miss(shared, &awaited, problem);
        }
    }

    unsafe fn finish(self: Box<Self>, shared: &Shared) {
        // Declared first so that it drops last, and the resources are free before the trace is queued.
        let awaited = self.awaited;
        let mut queued = self.queued;
        let pool = &queued.resources.pool;
        // SAFETY: the kernel has written it.
        let summary = || unsafe { queued.slot.summary().read() };
        let mut stats = (queued.reduction.as_ref()).map(|reduction| reduction.stats(summary()));
        if let Some(awaited) = &awaited {
            let mut data = match &mut queued.copy {
                Ok((buffer, lease)) => {
                    // SAFETY: the copy has run.
                    Ok((unsafe { buffer.contents() }, lease.split_off(usize::MAX)))
                }
                Err(problem) => Err(*problem),
            };
            // Without the kernel, the data was copied only to get its statistics.
            if let Ok((contents, _)) = data
                && (shared.settings.statistics_only || awaited.is_statistics_only())
            {
                stats = Stats::of(queued.dtype, contents);
                data = Err(why::STATISTICS_ONLY);
            }
            shared.stats.lock().with_statistics += u64::from(queued.reduction.is_some());
            deliver(shared, awaited, data, stats);
        }
        // SAFETY: all the work has run.
        unsafe {
            if let Ok((buffer, _)) = queued.copy {
                pool.give_back_buffer(buffer);
            }
            pool.give_back_slot(queued.slot);
        }
    }
}
