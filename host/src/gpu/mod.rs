//! Captures tensors from a GPU without stalling the request.
//!
//! A capture queues a copy into pinned memory on the caller's stream, records an event and
//! returns. The trace stays open until a thread of ours sees the event complete; from there the
//! tensor is like one from [host memory](crate::SpanHandle::add_tensor).
//!
//! ```no_run
//! use spanloom::gpu::{DeviceData, GpuCapture};
//! use spanloom::inference::{DataType, TensorRole};
//!
//! let host = spanloom::Host::builder().set("sampling.level", "timestamps,tensors").build()?;
//! let gpu = GpuCapture::new(&host)?;
//! gpu.prepare(0)?;
//!
//! # let (span, pointer, stream) = (spanloom::SpanHandle::default(), 0, std::ptr::null_mut());
//! // SAFETY: the engine keeps these 4,096 bytes until the stream has got this far.
//! let data = unsafe { DeviceData::new(pointer, 4096, stream) };
//! gpu.add_tensor(&span, TensorRole::BackendOutput, "logits", DataType::Fp32, &[1, 1024], data);
//! # Ok::<(), spanloom::Error>(())
//! ```

#![allow(unsafe_code, reason = "the CUDA driver is a C library")]

mod driver;
mod library;
mod pool;
#[cfg(feature = "cudarc-0_19")]
mod slices;
mod waiter;

use std::any::Any;
use std::collections::BTreeMap;
use std::ffi::c_void;
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use crossbeam_channel::Sender;
#[cfg(feature = "cudarc-0_19")]
pub use slices::Element;

use self::driver::{Context, Stream};
use self::waiter::{Copy, Message, Shared};
use crate::inference::{DataType, TensorRole};
use crate::record::inference::Described;
use crate::{Error, Host, SpanHandle, Timestamp};

/// Why a tensor has no data. These are values of `tensor.problem`.
mod why {
    pub(super) const NO_DRIVER: &str = "no_driver";
    pub(super) const NOT_PREPARED: &str = "not_prepared";
    pub(super) const POOL_EXHAUSTED: &str = "pool_exhausted";
    pub(super) const GRAPH_CAPTURE: &str = "graph_capture";
    pub(super) const DRIVER_ERROR: &str = "driver_error";
    pub(super) const TIMEOUT: &str = "timeout";
    /// Its trace was sealed early before the copy finished.
    pub(super) const IN_FLIGHT: &str = "in_flight";
}

/// Keeps a context alive for as long as its pool is.
type Owner = Option<Arc<dyn Any + Send + Sync>>;

/// The pools of pinned memory, and the thread that waits for copies. Share it by reference or in
/// an `Arc`. Its settings are the host's, under `gpu`.
///
/// Dropping it does what [`shutdown`](Self::shutdown) does, without waiting.
pub struct GpuCapture {
    shared: Arc<Shared>,
    messages: Sender<Message>,
}

/// A range of device memory, and the stream whose work so far produces it.
#[derive(Debug)]
pub struct DeviceData {
    pointer: u64,
    bytes: usize,
    stream: Stream,
}

/// What a [`GpuCapture`] has done.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct GpuStats {
    /// Tensors whose copy finished in time.
    pub captured: u64,
    /// Tensors without data, by their `tensor.problem`.
    pub missed: BTreeMap<&'static str, u64>,
    /// Copies that are being waited for.
    pub in_flight: u64,
    /// Copies that are not known to have finished, and whose buffers are therefore not reused.
    pub set_aside: u64,
    /// Pinned memory that is allocated. After a shutdown, this is what could not be freed.
    pub pinned_bytes: u64,
}

impl DeviceData {
    /// `pointer` is a `CUdeviceptr`, and `stream` a `CUstream` or `cudaStream_t`. Null is the
    /// default stream of the current context.
    ///
    /// # Safety
    ///
    /// - `stream` is a live stream while this value is.
    /// - The `bytes` at `pointer` stay allocated until `stream` has run the work that is queued on
    ///   it when the capture returns. Overwriting or freeing them later in that stream's order is
    ///   fine.
    /// - The stream's context outlives the [`GpuCapture`]'s shutdown, since the pinned memory
    ///   belongs to it. A primary context does once [`GpuCapture::prepare`] has retained it, unless
    ///   the device is reset.
    pub unsafe fn new(pointer: u64, bytes: usize, stream: *mut c_void) -> Self {
        Self {
            pointer,
            bytes,
            stream: Stream(stream.cast()),
        }
    }
}

impl GpuCapture {
    /// Loads the driver. Without a working one it warns, and captures record only each tensor's
    /// name, type and shape.
    pub fn new(host: &Host) -> Result<Self, Error> {
        let (shared, messages) = waiter::start(host.config().gpu.clone())?;
        Ok(Self { shared, messages })
    }

    /// Allocates the pool of a device's primary context, which is the CUDA runtime's, and blocks
    /// until that is done. Otherwise the first capture in a context has no data, and starts this.
    pub fn prepare(&self, device: u32) -> Result<(), Error> {
        let (reply, result) = crossbeam_channel::bounded(1);
        drop(self.messages.send(Message::PrepareDevice(device, reply)));
        let result = result
            .recv()
            .unwrap_or_else(|_| Err("its thread has ended".into()));
        result.map_err(|cause| {
            Error::system(format!(
                "GPU {device} cannot be prepared for capture: {cause}"
            ))
        })
    }

    /// Adds a tensor to `span`, at level `TENSORS`, with the values that it has at this point of
    /// its stream.
    ///
    /// It never synchronises, never allocates pinned memory, and leaves the current context as it
    /// was. For a span that does not record tensors it makes no CUDA call.
    pub fn add_tensor(
        &self,
        span: &SpanHandle,
        role: TensorRole,
        name: &str,
        dtype: DataType,
        shape: &[i64],
        data: DeviceData,
    ) {
        if span.records_tensors() {
            self.capture(
                span,
                Described {
                    role,
                    name,
                    dtype,
                    shape,
                    time: Timestamp::now(),
                },
                &data,
                None,
            );
        }
    }

    fn capture(&self, span: &SpanHandle, tensor: Described<'_>, data: &DeviceData, owner: Owner) {
        if data.bytes == 0 {
            return span.add_described(tensor, Ok(&[]));
        }
        let Some(awaited) = span.await_tensor(tensor, why::IN_FLIGHT) else {
            return;
        };
        match self.queue(data, span.tensor_limit().unwrap_or(0), owner) {
            Ok(buffer) => {
                self.shared.stats.lock().in_flight += 1;
                // The waiter ends only after this sender is gone.
                drop(
                    self.messages
                        .send(Message::Copy(Copy::new(buffer, awaited))),
                );
            }
            Err(why) => self.shared.resolve(&awaited, Err(why)),
        }
    }

    /// Queues the copy and its event, and returns the buffer that they own.
    fn queue(
        &self,
        data: &DeviceData,
        max_bytes: usize,
        owner: Owner,
    ) -> Result<pool::Buffer, &'static str> {
        let driver = self.shared.driver.as_ref().or(Err(why::NO_DRIVER))?;
        if data.bytes > max_bytes {
            return Err("too_large");
        }
        let failed = |failure| self.shared.note(failure);
        let context: Context = driver.context_of(data.stream).map_err(failed)?;
        let _current = driver.enter(context).map_err(failed)?;
        if driver.is_capturing(data.stream).map_err(failed)? {
            return Err(why::GRAPH_CAPTURE);
        }
        let Some(pool) = self.shared.pool_or_claim(context)? else {
            drop(self.messages.send(Message::PrepareContext(context, owner)));
            return Err(why::NOT_PREPARED);
        };
        let buffer = pool.take(data.bytes).ok_or(why::POOL_EXHAUSTED)?;
        // SAFETY: `DeviceData` vouches for the source. The buffer has that many bytes, and from
        // here it is given back only when its event has completed.
        let queued =
            unsafe { driver.copy(buffer.address(), data.pointer, data.bytes, data.stream) };
        if let Err(failure) = queued {
            // SAFETY: nothing was queued.
            unsafe { buffer.give_back() };
            return Err(failed(failure));
        }
        // The copy is queued, and without its event nothing can tell when it has run.
        driver
            .record(buffer.event(), data.stream)
            .map_err(|failure| {
                self.shared.stats.lock().set_aside += 1;
                failed(failure)
            })?;
        Ok(buffer)
    }

    /// The counters, now.
    pub fn stats(&self) -> GpuStats {
        self.shared.stats.lock().clone()
    }

    /// Waits up to `timeout` for the copies in flight, frees the pools, and returns the counters.
    /// A pool into which a copy may still run is never freed. Call it before the host's shutdown.
    pub fn shutdown(self, timeout: Duration) -> GpuStats {
        let (reply, ended) = crossbeam_channel::bounded::<()>(0);
        drop(self.messages.send(Message::Shutdown(timeout, reply)));
        // Freeing pinned memory waits for the device, which may never respond.
        _ = ended.recv_timeout(timeout.saturating_add(Duration::from_secs(1)));
        self.stats()
    }
}

impl fmt::Debug for GpuCapture {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("GpuCapture").finish_non_exhaustive()
    }
}
