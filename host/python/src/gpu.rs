//! Tensors and timers on a GPU.

#![allow(unsafe_code, reason = "streams and device memory are raw handles")]

use std::ffi::{c_int, c_void};
use std::ptr::null_mut;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::types::PyCapsule;
use spanloom::SpanHandle;
use spanloom::gpu::{DeviceData, GpuCapture};
use spanloom::inference::TensorRole;

use crate::arguments::Any;
use crate::dlpack::View;
use crate::error;
use crate::host::Host;
use crate::panics::contained;
use crate::stream::{Framework, Stream};

/// A host's capture, which starts with its first use in each process.
#[derive(Default)]
pub(crate) struct Gpu(Mutex<Option<(u32, Arc<GpuCapture>)>>);

#[pyclass(module = "spanloom", frozen)]
#[derive(Default)]
pub(crate) struct DeviceTimer(Mutex<Option<Running>>);

struct Running {
    _timer: spanloom::gpu::DeviceTimer,
    /// Dropped after the timer, whose end is recorded on it.
    _stream: Py<PyAny>,
}

/// Keeps a tensor's memory. It is dropped on a thread that never takes the GIL.
struct KeptCapsule(Option<Py<PyCapsule>>);

/// The interpreter has room for few pending calls, and one releases every capsule.
static IS_RELEASE_PENDING: AtomicBool = AtomicBool::new(false);

impl Drop for KeptCapsule {
    /// PyO3 puts off the release until a thread next enters this module, which may be never. So the
    /// main thread is asked to.
    fn drop(&mut self) {
        extern "C" fn release(_: *mut c_void) -> c_int {
            IS_RELEASE_PENDING.store(false, SeqCst);
            Python::try_attach(|_| ());
            0
        }

        self.0 = None;
        if !IS_RELEASE_PENDING.swap(true, SeqCst) {
            // SAFETY: neither call needs the GIL, and `release` ignores its argument.
            let is_queued = unsafe {
                ffi::Py_IsInitialized() != 0
                    && ffi::Py_AddPendingCall(Some(release), null_mut()) == 0
            };
            IS_RELEASE_PENDING.fetch_and(is_queued, SeqCst);
        }
    }
}

impl Gpu {
    pub(crate) fn get(&self, host: &spanloom::Host) -> PyResult<Arc<GpuCapture>> {
        let mut state = self.in_this_process();
        let (_, capture) = match &*state {
            Some(started) => started,
            None => state.insert((
                std::process::id(),
                GpuCapture::new(host).map_err(error)?.into(),
            )),
        };
        Ok(capture.clone())
    }

    pub(crate) fn if_started(&self) -> Option<Arc<GpuCapture>> {
        (self.in_this_process().clone()).map(|(_, capture)| capture)
    }

    pub(crate) fn take(&self) -> Option<GpuCapture> {
        Arc::into_inner(self.in_this_process().take()?.1)
    }

    /// It is locked only under the GIL, so no fork finds it locked.
    fn in_this_process(&self) -> MutexGuard<'_, Option<(u32, Arc<GpuCapture>)>> {
        let mut state = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        // The thread of a parent's capture is not here.
        std::mem::forget(state.take_if(|(process, _)| *process != std::process::id()));
        state
    }
}

pub(crate) fn add_tensor(
    host: &Host,
    span: &SpanHandle,
    (name, role): (&str, TensorRole),
    view: View<'_>,
    stream: Stream,
) -> PyResult<()> {
    let (gpu, extent) = (host.gpu()?, view.extent()?);
    // SAFETY: the producer vouches for the memory while its capsule lives or its reuse is
    // deferred, and the caller for the stream. A framework keeps its context for good.
    let mut data =
        unsafe { DeviceData::new(extent.address as u64, extent.bytes, stream.pointer()) };
    if let Some(device) = stream.device {
        data = data.on_device(device);
    }
    if let Some(strides) = &view.strides {
        data = data.strided(extent.offset, strides);
    }
    if !view.defer_reuse() {
        data = data.keep_alive(KeptCapsule(Some(view.capsule.clone().unbind())));
    }
    gpu.add_tensor(span, role, name, view.dtype, &view.shape, data);
    Ok(())
}

impl DeviceTimer {
    pub(crate) fn start(
        py: Python<'_>,
        host: &Host,
        span: &SpanHandle,
        given: Option<&Any<'_>>,
    ) -> PyResult<Self> {
        let owner = match given {
            Some(given) => given.clone(),
            None => match Framework::in_use(py)? {
                Some(framework) => framework.current_stream(py, None)?,
                None => return Ok(Self::default()),
            },
        };
        let (gpu, stream) = (host.gpu()?, Stream::of(&owner)?);
        // SAFETY: its object is kept until the timer has ended.
        let timer = unsafe {
            match stream.device {
                Some(device) => gpu.time_on_device(span, stream.pointer(), device),
                None => gpu.time(span, stream.pointer()),
            }
        };
        Ok(Self(Mutex::new(Some(Running {
            _timer: timer,
            _stream: owner.unbind(),
        }))))
    }
}

#[pymethods]
impl DeviceTimer {
    fn __enter__<'py>(this: &Bound<'py, Self>) -> Bound<'py, Self> {
        this.clone()
    }

    fn __exit__(&self, _kind: &Any<'_>, _exception: &Any<'_>, _traceback: &Any<'_>) {
        self.end();
    }

    fn end(&self) {
        let running = self.0.lock().unwrap_or_else(PoisonError::into_inner).take();
        contained(|| drop(running));
    }
}
