//! Where a tensor is on the device.

use std::any::Any;
use std::ffi::c_void;

use smallvec::SmallVec;

use super::driver::Stream;

/// A range of device memory, and the stream whose work so far produces it.
#[derive(Debug)]
pub struct DeviceData {
    pub(super) pointer: u64,
    pub(super) bytes: usize,
    pub(super) stream: Stream,
    pub(super) device: Option<u32>,
    pub(super) view: Option<View>,
    pub(super) owner: Option<Box<dyn Any + Send>>,
    /// Another stream, which may free or overwrite the memory and so has to wait for the capture.
    pub(super) freed_on: Option<Stream>,
}

/// Which elements of the memory are the tensor's. Both fields count elements.
#[derive(Debug)]
pub(super) struct View {
    pub(super) offset: usize,
    pub(super) strides: SmallVec<[i64; 8]>,
}

impl DeviceData {
    /// `pointer` is a `CUdeviceptr`, and `stream` a `CUstream` or `cudaStream_t`. Null is the
    /// default stream of the current context. The tensor fills the memory in row-major order,
    /// unless it is [`strided`](Self::strided).
    ///
    /// # Safety
    ///
    /// - `stream` is a live stream while this value is.
    /// - The `bytes` at `pointer` stay allocated until `stream` has run the work that is queued on
    ///   it when the capture returns. Overwriting or freeing them later in that stream's order is
    ///   fine.
    /// - The stream's context outlives the [`GpuCapture`](super::GpuCapture)'s shutdown, since the
    ///   pinned memory belongs to it. A primary context does once
    ///   [`prepare`](super::GpuCapture::prepare) has retained it, unless the device is reset.
    pub unsafe fn new(pointer: u64, bytes: usize, stream: *mut c_void) -> Self {
        Self {
            pointer,
            bytes,
            stream: Stream(stream.cast()),
            device: None,
            view: None,
            owner: None,
            freed_on: None,
        }
    }

    /// Resolves a default stream in this device's primary context, instead of in the current context.
    #[must_use]
    pub fn on_device(mut self, device: u32) -> Self {
        self.device = Some(device);
        self
    }

    /// Makes the tensor a view of the memory, whose first element is `offset` elements from the
    /// pointer. `strides` count elements too, as PyTorch's and DLPack's do, and may be zero or
    /// negative. A view that leaves the memory is never read, and is marked `out_of_bounds`.
    #[must_use]
    pub fn strided(mut self, offset: usize, strides: &[i64]) -> Self {
        let strides = strides.into();
        self.view = Some(View { offset, strides });
        self
    }

    /// Keeps `owner` until the device has read the memory, and then drops it on Spanloom's thread.
    /// Use it where an allocator may hand the memory to another stream, as PyTorch's does.
    #[must_use]
    pub fn keep_alive(mut self, owner: impl Any + Send) -> Self {
        self.owner = Some(Box::new(owner));
        self
    }
}
