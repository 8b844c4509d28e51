//! The CUDA driver's calls that a capture needs, through cudarc's bindings.
//!
//! cudarc's safe layer is not used here: it makes its context current and leaves it so, and its
//! pinned memory is write-combined, which is very slow to read.

use std::fmt;
use std::ptr::{NonNull, null_mut};

use cudarc::driver::sys::{self, CUresult};

/// In the order in which cudarc tries them.
const LIBRARIES: [&str; 3] = ["libcuda.so", "libcuda.so.1", "nvcuda.dll"];

/// cudarc panics at the first use of a symbol that is missing, so all are looked for at the start.
const SYMBOLS: [&str; 17] = [
    "cuInit",
    "cuDeviceGetCount",
    "cuDeviceGet",
    "cuDevicePrimaryCtxRetain",
    "cuDevicePrimaryCtxRelease_v2",
    "cuCtxPushCurrent_v2",
    "cuCtxPopCurrent_v2",
    "cuStreamGetCtx",
    "cuStreamIsCapturing",
    "cuThreadExchangeStreamCaptureMode",
    "cuMemHostAlloc",
    "cuMemFreeHost",
    "cuMemcpyDtoHAsync_v2",
    "cuEventCreate",
    "cuEventRecord",
    "cuEventQuery",
    "cuEventDestroy_v2",
];

/// Proof that the driver is loaded and initialised, and has a device.
pub(super) struct Driver(());

/// The call that failed, and its code.
#[derive(Clone, Copy)]
pub(super) struct Failure(&'static str, CUresult);

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Context(pub(super) sys::CUcontext);

#[derive(Clone, Copy, Debug)]
pub(super) struct Stream(pub(super) sys::CUstream);

pub(super) struct Event(sys::CUevent);

/// Page-locked host memory.
pub(super) struct Pinned(pub(super) NonNull<u8>);

/// Makes a context current until it is dropped, on the same thread.
pub(super) struct Current(std::marker::PhantomData<*const ()>);

macro_rules! shareable {
    ($($handle:ty),*) => {$(
        // SAFETY: the driver's handles and its pinned memory may be used from any thread.
        unsafe impl Send for $handle {}
        // SAFETY: as above. The driver does its own locking, and a pool lends each byte once.
        unsafe impl Sync for $handle {}
    )*};
}

shareable!(Context, Event, Pinned);

/// Calls the driver. Each use passes pointers to its own locals, and handles that are live: ours
/// because their types own them, and the caller's by the contract of `DeviceData`.
macro_rules! call {
    ($function:ident($($argument:expr),*)) => {
        // SAFETY: see above. The symbol is there, or there would be no `Driver`.
        match unsafe { sys::$function($($argument),*) } {
            CUresult::CUDA_SUCCESS => Ok(()),
            code => Err(Failure(stringify!($function), code)),
        }
    };
}

impl Driver {
    pub(super) fn load() -> Result<Self, String> {
        // SAFETY: this runs the initialisers of the system's CUDA driver, as cudarc would next.
        let library = LIBRARIES
            .iter()
            .find_map(|name| unsafe { libloading::Library::new(*name) }.ok());
        let library = library.ok_or("there is no CUDA driver (libcuda) to load")?;
        // SAFETY: the symbol is only looked for, and not used as the type given.
        let lacks = |name: &str| unsafe { library.get::<*const ()>(name) }.is_err();
        if let Some(missing) = SYMBOLS.iter().find(|name| lacks(name)) {
            return Err(format!("the CUDA driver lacks {missing}"));
        }
        // A driver that has been initialised must never be unloaded.
        std::mem::forget(library);
        let mut devices = 0;
        call!(cuInit(0))
            .and_then(|()| call!(cuDeviceGetCount(&mut devices)))
            .map_err(|failure| failure.to_string())?;
        if devices > 0 {
            Ok(Self(()))
        } else {
            Err("the CUDA driver has no device".into())
        }
    }

    /// Keeps this thread's allocations and queries from breaking another thread's graph capture.
    pub(super) fn relax_this_thread(&self) -> Result<(), Failure> {
        call!(cuThreadExchangeStreamCaptureMode(
            &mut sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED
        ))
    }

    pub(super) fn retain_primary(&self, ordinal: u32) -> Result<(sys::CUdevice, Context), Failure> {
        let (mut device, mut context) = (0, null_mut());
        call!(cuDeviceGet(&mut device, ordinal.try_into().unwrap_or(-1)))?;
        call!(cuDevicePrimaryCtxRetain(&mut context, device)).map(|()| (device, Context(context)))
    }

    pub(super) fn release_primary(&self, device: sys::CUdevice) -> Result<(), Failure> {
        call!(cuDevicePrimaryCtxRelease_v2(device))
    }

    pub(super) fn context_of(&self, stream: Stream) -> Result<Context, Failure> {
        let mut context = null_mut();
        call!(cuStreamGetCtx(stream.0, &mut context)).map(|()| Context(context))
    }

    pub(super) fn enter(&self, context: Context) -> Result<Current, Failure> {
        call!(cuCtxPushCurrent_v2(context.0)).map(|()| Current(std::marker::PhantomData))
    }

    pub(super) fn is_capturing(&self, stream: Stream) -> Result<bool, Failure> {
        let mut status = sys::CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE;
        match call!(cuStreamIsCapturing(stream.0, &mut status)) {
            // The default stream says this while a stream that it waits for is capturing.
            Err(Failure(_, CUresult::CUDA_ERROR_STREAM_CAPTURE_IMPLICIT)) => Ok(true),
            result => {
                result.map(|()| status != sys::CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE)
            }
        }
    }

    pub(super) fn allocate(&self, bytes: usize) -> Result<Pinned, Failure> {
        let mut memory = null_mut();
        call!(cuMemHostAlloc(&mut memory, bytes, 0))?;
        NonNull::new(memory.cast()).map(Pinned).ok_or(Failure(
            "cuMemHostAlloc",
            CUresult::CUDA_ERROR_OUT_OF_MEMORY,
        ))
    }

    /// # Safety
    ///
    /// No copy into `memory` may be queued, and it is not used again.
    pub(super) unsafe fn free(&self, memory: &Pinned) -> Result<(), Failure> {
        call!(cuMemFreeHost(memory.0.as_ptr().cast()))
    }

    /// # Safety
    ///
    /// Both ranges stay allocated, and nothing else touches `to`, until the copy has run.
    pub(super) unsafe fn copy(
        &self,
        to: *mut u8,
        from: u64,
        bytes: usize,
        stream: Stream,
    ) -> Result<(), Failure> {
        call!(cuMemcpyDtoHAsync_v2(to.cast(), from, bytes, stream.0))
    }

    pub(super) fn create_event(&self) -> Result<Event, Failure> {
        let mut event = null_mut();
        call!(cuEventCreate(
            &mut event,
            sys::CUevent_flags::CU_EVENT_DISABLE_TIMING as u32
        ))
        .map(|()| Event(event))
    }

    pub(super) fn destroy_event(&self, event: Event) -> Result<(), Failure> {
        call!(cuEventDestroy_v2(event.0))
    }

    pub(super) fn record(&self, event: &Event, stream: Stream) -> Result<(), Failure> {
        call!(cuEventRecord(event.0, stream.0))
    }

    pub(super) fn is_complete(&self, event: &Event) -> Result<bool, Failure> {
        match call!(cuEventQuery(event.0)) {
            Err(Failure(_, CUresult::CUDA_ERROR_NOT_READY)) => Ok(false),
            result => result.map(|()| true),
        }
    }
}

impl Drop for Current {
    fn drop(&mut self) {
        // It can fail only if the context is gone, and then there is nothing to restore.
        _ = call!(cuCtxPopCurrent_v2(&mut null_mut()));
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} failed with {:?}", self.0, self.1)
    }
}
