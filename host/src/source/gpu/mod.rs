//! Captures tensors and times from a GPU without stalling the request.
//!
//! A capture queues a kernel that computes the tensor's statistics and a copy into pinned memory
//! on the caller's stream, records an event and returns. The trace stays open until a thread of
//! ours sees the event complete; from there the tensor is like one from
//! [host memory](crate::SpanHandle::add_tensor). A timer records two events in the same way.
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
//! // SAFETY: the stream outlives the timer.
//! let timer = unsafe { gpu.time(&span, stream) };
//! // The engine queues its kernels here.
//! timer.end();
//!
//! // SAFETY: the engine keeps these 4,096 bytes until the stream has got this far.
//! let data = unsafe { DeviceData::new(pointer, 4096, stream) };
//! gpu.add_tensor(&span, TensorRole::BackendOutput, "logits", DataType::Fp32, &[1, 1024], data);
//! # Ok::<(), spanloom::Error>(())
//! ```

#![allow(unsafe_code, reason = "the CUDA driver is a C library")]

mod blocking;
mod capture;
mod clock;
mod data;
mod driver;
mod kernels;
mod layout;
mod pool;
mod resources;
mod shared;
#[cfg(feature = "cudarc-0_19")]
mod slices;
mod timer;
mod waiter;

use std::collections::BTreeMap;
use std::ffi::c_void;
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

pub use self::data::DeviceData;
use self::driver::Stream;
use self::shared::Shared;
#[cfg(feature = "cudarc-0_19")]
pub use self::slices::Element;
pub use self::timer::DeviceTimer;
use self::timer::TimedStream;
use self::waiter::Message;
use crate::inference::{DataType, TensorRole};
use crate::record::inference::Described;
use crate::{Error, Host, SpanHandle};

/// Why a tensor has no data, or a span no device time. docs/gpu.md explains each.
mod why {
    pub(super) const NO_DRIVER: &str = "no_driver";
    pub(super) const NOT_PREPARED: &str = "not_prepared";
    pub(super) const POOL_EXHAUSTED: &str = "pool_exhausted";
    pub(super) const GRAPH_CAPTURE: &str = "graph_capture";
    pub(super) const DRIVER_ERROR: &str = "driver_error";
    pub(super) const TIMEOUT: &str = "timeout";
    pub(super) const IN_FLIGHT: &str = "in_flight";
    pub(super) const TOO_LARGE: &str = "too_large";
    pub(super) use crate::record::inference::STATISTICS_ONLY;
    pub(super) const SHAPE_MISMATCH: &str = "shape_mismatch";
    pub(super) const OUT_OF_BOUNDS: &str = "out_of_bounds";
    pub(super) const NOT_CONTIGUOUS: &str = "not_contiguous";
    pub(super) const WRONG_DEVICE: &str = "wrong_device";
    pub(super) const WRONG_STREAM: &str = "wrong_stream";
}

/// The pinned memory, events and kernels of each context, and the thread that waits for them.
/// Share it by reference or in an `Arc`. Its settings are the host's, under `gpu`.
///
/// Dropping it does what [`shutdown`](Self::shutdown) does, without waiting.
pub struct GpuCapture {
    shared: Arc<Shared>,
}

/// What a [`GpuCapture`] has done.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct GpuStats {
    /// Tensors whose copy finished in time.
    pub captured: u64,
    /// Tensors without data, by their `tensor.problem`.
    pub missed: BTreeMap<&'static str, u64>,
    /// Tensors whose statistics the device computed, with or without their data.
    pub with_statistics: u64,
    /// Spans that got their device time.
    pub timed: u64,
    /// Spans that did not, by their `spanloom.device_problem`.
    pub untimed: BTreeMap<&'static str, u64>,
    /// Tensors and timers that are being waited for.
    pub in_flight: u64,
    /// Tensors and timers that are not known to have finished, and whose buffers and events are therefore
    /// not reused.
    pub set_aside: u64,
    /// Pinned memory that is allocated. After a shutdown, this is what could not be freed.
    pub pinned_bytes: u64,
}

impl GpuCapture {
    /// Makes no CUDA call. The driver is loaded for the first [`prepare`](Self::prepare), tensor
    /// or timer. Without a working one there is a warning then, and a tensor keeps only its name,
    /// type and shape.
    pub fn new(host: &Host) -> Result<Self, Error> {
        let shared = waiter::start(host.config().gpu.clone())?;
        Ok(Self { shared })
    }

    /// Allocates the pool and loads the kernels in a device's primary context, which is the CUDA
    /// runtime's, and blocks until that is done. Otherwise the first tensor or timer in a context
    /// starts this, and gets nothing.
    pub fn prepare(&self, device: u32) -> Result<(), Error> {
        let (reply, result) = crossbeam_channel::bounded(1);
        self.shared
            .send(Message::PrepareDevice(device, Some(reply)));
        let result = result
            .recv()
            .unwrap_or_else(|_| Err("its thread has ended".into()));
        result.map_err(|cause| {
            Error::system(format!(
                "GPU {device} cannot be prepared for capture: {cause}"
            ))
        })
    }

    /// [Prepares](Self::prepare) each device on which the process already has a primary context. It
    /// initialises CUDA, but creates no context. Without a driver it does nothing, and a device that
    /// fails is logged.
    pub fn prepare_active(&self) {
        let Ok(driver) = driver::Driver::load() else {
            return;
        };
        for device in driver.active_devices().unwrap_or_default() {
            if let Err(error) = self.prepare(device) {
                log::warn!("{error}");
            }
        }
    }

    /// Adds a tensor to `span`, at level `TENSORS`, with the values that it has at this point of
    /// its stream. One that is too large to copy still gets its statistics.
    ///
    /// It never synchronises, never allocates pinned or device memory, and leaves the current
    /// context as it was. For a span that does not record tensors it makes no CUDA call.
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
            let tensor = Described::now(role, name, dtype, shape);
            capture::start(&self.shared, span, tensor, data, None);
        }
    }

    /// Like [`add_tensor`](Self::add_tensor), for a tensor that is complete, has no stream, and is
    /// lent only for this call, as Triton lends them. The stream of `data` is not used, and its
    /// device is 0 unless it [says otherwise](DeviceData::on_device).
    ///
    /// This is the only capture that waits for the device. When it returns, nothing reads the memory any
    /// more, and it may be freed in any way. If the device has no room for new work within
    /// `gpu.blocking_timeout`, the tensor is left unread and marked `timeout`.
    pub fn add_tensor_blocking(
        &self,
        span: &SpanHandle,
        role: TensorRole,
        name: &str,
        dtype: DataType,
        shape: &[i64],
        data: DeviceData,
    ) {
        if span.records_tensors() {
            let tensor = Described::now(role, name, dtype, shape);
            let device = data.device.unwrap_or(0);
            capture::start_and_wait(&self.shared, span, tensor, data, device);
        }
    }

    /// Times the work that is queued on `stream` from now until the timer ends. `span` gets the
    /// attribute `spanloom.device_time` once the device has run that work.
    ///
    /// Neither end synchronises. For a request that is not traced it makes no CUDA call.
    ///
    /// # Safety
    ///
    /// `stream` is as for [`DeviceData::new`], and is live until the timer ends.
    pub unsafe fn time(&self, span: &SpanHandle, stream: *mut c_void) -> DeviceTimer {
        self.start_timer(span, Stream(stream.cast()), None)
    }

    /// Like [`time`](Self::time), where a default stream is that of this device's primary context,
    /// whichever context is current.
    ///
    /// # Safety
    ///
    /// As for [`time`](Self::time).
    pub unsafe fn time_on_device(
        &self,
        span: &SpanHandle,
        stream: *mut c_void,
        device: u32,
    ) -> DeviceTimer {
        self.start_timer(span, Stream(stream.cast()), Some(device))
    }

    fn start_timer(&self, span: &SpanHandle, stream: Stream, device: Option<u32>) -> DeviceTimer {
        DeviceTimer::start(&self.shared, span, || {
            Ok(TimedStream {
                stream,
                context: self.shared.default_context(stream, device)?,
                context_owner: None,
                _stream_owner: None,
            })
        })
    }

    /// Waits until the tensors and the ended timers so far have reached their traces, and says
    /// whether that happened in time. Call it before the host's flush.
    pub fn flush(&self, timeout: Duration) -> bool {
        let (reply, flushed) = crossbeam_channel::bounded(1);
        self.shared.send(Message::Flush(reply));
        flushed.recv_timeout(timeout).is_ok()
    }

    /// The counters, now.
    pub fn stats(&self) -> GpuStats {
        self.shared.stats.lock().clone()
    }

    /// Waits up to `timeout` for the work in flight, frees the pools, and returns the counters.
    /// A pool that work may still use is never freed. Call it after the last timer has ended, and
    /// before the host's shutdown.
    pub fn shutdown(self, timeout: Duration) -> GpuStats {
        let (reply, ended) = crossbeam_channel::bounded::<()>(0);
        self.shared.send(Message::Shutdown(timeout, Some(reply)));
        // Freeing pinned memory waits for the device, which may never respond.
        _ = ended.recv_timeout(timeout.saturating_add(Duration::from_secs(1)));
        self.stats()
    }
}

impl Drop for GpuCapture {
    fn drop(&mut self) {
        let patience = self.shared.settings.copy_timeout.0;
        self.shared.send(Message::Shutdown(patience, None));
    }
}

impl fmt::Debug for GpuCapture {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("GpuCapture").finish_non_exhaustive()
    }
}
