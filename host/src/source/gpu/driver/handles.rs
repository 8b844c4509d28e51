//! The driver's handles: the caller's, which are borrowed, and ours, which are released on drop.

use std::ffi::c_void;
use std::marker::PhantomData;

use cudarc::driver::sys;

use super::library::Code;
use super::{Driver, Failure};

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(in crate::source::gpu) struct Context(pub(in crate::source::gpu) sys::CUcontext);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::source::gpu) struct Stream(pub(in crate::source::gpu) sys::CUstream);

/// A kernel. It lives as long as its [`Module`].
#[derive(Clone, Copy)]
pub(in crate::source::gpu) struct Function(pub(super) sys::CUfunction);

/// Page-locked host memory. Kernels reach it at the same address.
pub(in crate::source::gpu) struct Pinned(pub(in crate::source::gpu) *mut c_void);

/// A handle that we created and release on drop. Drop it with its context current, and never on a request's
/// thread, since releasing may wait for the device.
pub(in crate::source::gpu) struct Owned<Raw: Copy> {
    pub(super) raw: Raw,
    pub(super) release: Option<unsafe extern "C" fn(Raw) -> Code>,
    pub(super) release_name: &'static str,
}

pub(in crate::source::gpu) type Event = Owned<sys::CUevent>;
pub(in crate::source::gpu) type Module = Owned<sys::CUmodule>;
pub(in crate::source::gpu) type DeviceMemory = Owned<sys::CUdeviceptr>;
pub(in crate::source::gpu) type OwnedStream = Owned<sys::CUstream>;

/// Makes a context current until it is dropped, on the same thread.
pub(in crate::source::gpu) struct Current(pub(super) Driver, pub(super) PhantomData<*const ()>);

macro_rules! shareable {
    ($($handle:ty),*) => {$(
        // SAFETY: the driver's handles and its pinned memory may be used from any thread.
        unsafe impl Send for $handle {}
        // SAFETY: as above. The driver does its own locking, and a pool lends each byte once.
        unsafe impl Sync for $handle {}
    )*};
}

shareable!(
    Context,
    Stream,
    Function,
    Pinned,
    Event,
    Module,
    DeviceMemory,
    OwnedStream
);

impl Stream {
    /// `CU_STREAM_PER_THREAD`. The lower handles are null and `CU_STREAM_LEGACY`.
    const PER_THREAD: usize = 2;

    /// Whether the handle stands for a default stream of whichever context is current.
    pub(in crate::source::gpu) fn is_default(self) -> bool {
        self.0.addr() <= Self::PER_THREAD
    }

    /// Whether the handle stands for another stream on each thread.
    pub(in crate::source::gpu) fn is_per_thread(self) -> bool {
        self.0.addr() == Self::PER_THREAD
    }
}

impl DeviceMemory {
    pub(in crate::source::gpu) fn address(&self) -> u64 {
        self.raw
    }
}

impl OwnedStream {
    pub(in crate::source::gpu) fn borrowed(&self) -> Stream {
        Stream(self.raw)
    }
}

impl<Raw: Copy> Drop for Owned<Raw> {
    fn drop(&mut self) {
        // SAFETY: `release` is the function that goes with the one that made `raw`.
        let code = self.release.map(|release| unsafe { release(self.raw) });
        if let Err(failure) = Failure::check(self.release_name, code) {
            log::debug!("GPU capture: {failure}");
        }
    }
}

impl Drop for Current {
    fn drop(&mut self) {
        // It can fail only if the context is gone, and then there is nothing to restore.
        _ = self.0.pop_context();
    }
}
