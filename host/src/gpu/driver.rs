//! The CUDA driver's calls that a capture needs.
//!
//! cudarc's safe layer is not used here: it makes its context current and leaves it so, and its
//! pinned memory is write-combined, which is very slow to read.

use std::fmt;
use std::ptr::{NonNull, null_mut};

use cudarc::driver::sys::{self, CUresult, CUstreamCaptureMode, CUstreamCaptureStatus};

use super::library::{self, Code, Functions};

/// The codes that messages give by name as well. The driver's own `cuGetErrorName` fails where it
/// is needed most, in the stub.
const NAMED: [CUresult; 12] = [
    CUresult::CUDA_ERROR_INVALID_VALUE,
    CUresult::CUDA_ERROR_OUT_OF_MEMORY,
    CUresult::CUDA_ERROR_NOT_INITIALIZED,
    CUresult::CUDA_ERROR_DEINITIALIZED,
    CUresult::CUDA_ERROR_STUB_LIBRARY,
    CUresult::CUDA_ERROR_NO_DEVICE,
    CUresult::CUDA_ERROR_INVALID_DEVICE,
    CUresult::CUDA_ERROR_INVALID_CONTEXT,
    CUresult::CUDA_ERROR_INVALID_HANDLE,
    CUresult::CUDA_ERROR_ILLEGAL_ADDRESS,
    CUresult::CUDA_ERROR_SYSTEM_DRIVER_MISMATCH,
    CUresult::CUDA_ERROR_UNKNOWN,
];
const NOT_READY: Code = CUresult::CUDA_ERROR_NOT_READY as Code;
const CAPTURE_IMPLICIT: Code = CUresult::CUDA_ERROR_STREAM_CAPTURE_IMPLICIT as Code;

/// Proof that the driver is loaded and initialised, and has a device.
pub(super) struct Driver(&'static Functions);

/// The call that failed, and its code.
#[derive(Clone, Copy)]
pub(super) struct Failure(&'static str, Code);

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Context(pub(super) sys::CUcontext);

#[derive(Clone, Copy, Debug)]
pub(super) struct Stream(pub(super) sys::CUstream);

pub(super) struct Event(sys::CUevent);

/// Page-locked host memory.
pub(super) struct Pinned(pub(super) NonNull<u8>);

/// Makes a context current until it is dropped, on the same thread.
pub(super) struct Current(&'static Functions, std::marker::PhantomData<*const ()>);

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
    ($functions:expr, $function:ident($($argument:expr),*)) => {
        // SAFETY: see above.
        match unsafe { ($functions.$function)($($argument),*) } {
            0 => Ok(()),
            code => Err(Failure(stringify!($function), code)),
        }
    };
}

impl Driver {
    pub(super) fn load() -> Result<Self, String> {
        let (functions, mut devices) = (library::load()?, 0);
        call!(functions, cuInit(0))
            .and_then(|()| call!(functions, cuDeviceGetCount(&mut devices)))
            .map_err(|failure| failure.to_string())?;
        if devices > 0 {
            Ok(Self(functions))
        } else {
            Err("the CUDA driver has no device".into())
        }
    }

    /// Keeps this thread's allocations and queries from breaking another thread's graph capture.
    pub(super) fn relax_this_thread(&self) -> Result<(), Failure> {
        let mut mode = CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED as u32;
        call!(self.0, cuThreadExchangeStreamCaptureMode(&mut mode))
    }

    pub(super) fn retain_primary(&self, ordinal: u32) -> Result<(sys::CUdevice, Context), Failure> {
        let (mut device, mut context) = (0, null_mut());
        call!(
            self.0,
            cuDeviceGet(&mut device, ordinal.try_into().unwrap_or(-1))
        )?;
        call!(self.0, cuDevicePrimaryCtxRetain(&mut context, device))
            .map(|()| (device, Context(context)))
    }

    pub(super) fn release_primary(&self, device: sys::CUdevice) -> Result<(), Failure> {
        call!(self.0, cuDevicePrimaryCtxRelease_v2(device))
    }

    pub(super) fn context_of(&self, stream: Stream) -> Result<Context, Failure> {
        let mut context = null_mut();
        call!(self.0, cuStreamGetCtx(stream.0, &mut context)).map(|()| Context(context))
    }

    pub(super) fn enter(&self, context: Context) -> Result<Current, Failure> {
        call!(self.0, cuCtxPushCurrent_v2(context.0))
            .map(|()| Current(self.0, std::marker::PhantomData))
    }

    pub(super) fn is_capturing(&self, stream: Stream) -> Result<bool, Failure> {
        const NONE: u32 = CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE as u32;
        let mut status = NONE;
        match call!(self.0, cuStreamIsCapturing(stream.0, &mut status)) {
            // The default stream says this while a stream that it waits for is capturing.
            Err(Failure(_, CAPTURE_IMPLICIT)) => Ok(true),
            result => result.map(|()| status != NONE),
        }
    }

    pub(super) fn allocate(&self, bytes: usize) -> Result<Pinned, Failure> {
        let mut memory = null_mut();
        call!(self.0, cuMemHostAlloc(&mut memory, bytes, 0))?;
        NonNull::new(memory.cast()).map(Pinned).ok_or(Failure(
            "cuMemHostAlloc",
            CUresult::CUDA_ERROR_OUT_OF_MEMORY as Code,
        ))
    }

    /// # Safety
    ///
    /// No copy into `memory` may be queued, and it is not used again.
    pub(super) unsafe fn free(&self, memory: &Pinned) -> Result<(), Failure> {
        call!(self.0, cuMemFreeHost(memory.0.as_ptr().cast()))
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
        call!(
            self.0,
            cuMemcpyDtoHAsync_v2(to.cast(), from, bytes, stream.0)
        )
    }

    pub(super) fn create_event(&self) -> Result<Event, Failure> {
        let mut event = null_mut();
        call!(
            self.0,
            cuEventCreate(
                &mut event,
                sys::CUevent_flags::CU_EVENT_DISABLE_TIMING as u32
            )
        )
        .map(|()| Event(event))
    }

    pub(super) fn destroy_event(&self, event: Event) -> Result<(), Failure> {
        call!(self.0, cuEventDestroy_v2(event.0))
    }

    pub(super) fn record(&self, event: &Event, stream: Stream) -> Result<(), Failure> {
        call!(self.0, cuEventRecord(event.0, stream.0))
    }

    pub(super) fn is_complete(&self, event: &Event) -> Result<bool, Failure> {
        match call!(self.0, cuEventQuery(event.0)) {
            Err(Failure(_, NOT_READY)) => Ok(false),
            result => result.map(|()| true),
        }
    }
}

impl Drop for Current {
    fn drop(&mut self) {
        // It can fail only if the context is gone, and then there is nothing to restore.
        _ = call!(self.0, cuCtxPopCurrent_v2(&mut null_mut()));
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self(function, code) = *self;
        match NAMED.iter().find(|&&known| known as Code == code) {
            Some(name) => write!(f, "{function} failed with {name:?}"),
            None => write!(f, "{function} failed with error {code}"),
        }
    }
}
