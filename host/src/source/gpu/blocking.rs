//! Waits for work on memory that is lent only for one call.
//!
//! Queued work cannot be cancelled, so once it reads the caller's memory the wait can have no
//! timeout. The timeout therefore applies to a probe that goes first and reads only our own memory.
//! A device that has just run the probe has room for the real work too.

use std::sync::Arc;
use std::time::Instant;

use super::driver::{Event, Failure};
use super::layout::Layout;
use super::pool::Slot;
use super::resources::Resources;
use super::shared::Shared;
use super::waiter::Work;
use super::why;
use crate::model::tensor::DataType;

/// A kernel that reads one byte of its own slot.
struct Probe {
    resources: Arc<Resources>,
    slot: Slot,
}

/// Calls `queue`, which puts work on the stream of `resources`, and waits until that work has run.
/// If the device is too busy, `queue` is not called.
pub(super) fn run<T>(
    shared: &Shared,
    resources: &Arc<Resources>,
    queue: impl FnOnce() -> T,
) -> Result<T, &'static str> {
    let (driver, note) = (resources.driver, |failure| shared.note(failure));
    let _current = driver.enter(resources.context).map_err(note)?;
    let capture_mode = driver.relax_this_thread().map_err(note)?;
    let result = probe(shared, resources).map(|()| {
        let queued = queue();
        // This fails only if the context is lost, and then its work never runs.
        _ = driver.synchronize(&resources.stream).map_err(note);
        queued
    });
    _ = driver.exchange_capture_mode(capture_mode).map_err(note);
    result
}

/// Succeeds if the device runs a probe within `gpu.blocking_timeout`.
fn probe(shared: &Shared, resources: &Arc<Resources>) -> Result<(), &'static str> {
    let probe = Probe {
        slot: resources.pool.take_slot().ok_or(why::POOL_EXHAUSTED)?,
        resources: resources.clone(),
    };
    if let Err(failure) = probe.queue() {
        // Leak the probe, since without its event there is no way to know when its kernel has run.
        std::mem::forget(probe);
        shared.stats.lock().set_aside += 1;
        return Err(shared.note(failure));
    }
    // It polls, since the driver's own wait has no timeout.
    let began = Instant::now();
    let problem = loop {
        match resources.driver.is_complete(probe.event()) {
            Ok(true) => {
                // SAFETY: the event has completed, and `run` has made its context current.
                unsafe { Box::new(probe).finish(shared) };
                return Ok(());
            }
            Ok(false) if began.elapsed() < shared.settings.blocking_timeout.0 => {
                std::thread::yield_now();
            }
            Ok(false) => break why::TIMEOUT,
            Err(failure) => break shared.note(failure),
        }
    };
    shared.wait_for(probe, resources.stream.borrowed());
    Err(problem)
}

impl Probe {
    fn queue(&self) -> Result<(), Failure> {
        let stream = self.resources.stream.borrowed();
        if let Some(kernels) = &self.resources.kernels {
            let own_byte = Layout::contiguous(DataType::Uint8, self.slot.summary() as u64, 1, 1);
            // SAFETY: the byte is pinned memory of this context, and this keeps the slot and the
            // kernels. If the launch fails, the event still tells when the stream is idle.
            _ = unsafe { kernels.reduce(&own_byte, &self.slot, stream) };
        }
        self.resources.driver.record(self.event(), stream)
    }
}

impl Work for Probe {
    fn resources(&self) -> &Resources {
        &self.resources
    }

    fn event(&self) -> &Event {
        self.resources.pool.event(&self.slot)
    }

    fn give_up(&mut self, _: &Shared, _: &'static str) {}

    unsafe fn finish(self: Box<Self>, _: &Shared) {
        // SAFETY: its kernel has run.
        unsafe { self.resources.pool.give_back_slot(self.slot) };
    }
}
