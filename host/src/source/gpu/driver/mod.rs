//! The CUDA driver's calls that a capture needs.
//!
//! cudarc's safe layer is not used here: it makes its context current and leaves it so, and its
//! pinned memory is write-combined, which is very slow to read.

mod failure;
mod handles;
mod library;

use std::ffi::{CStr, c_void};
use std::marker::PhantomData;
use std::ops::Range;
use std::ptr::{null, null_mut};

use cudarc::driver::sys::{self, CUdevice, CUresult};

pub(super) use self::failure::Failure;
pub(super) use self::handles::{
    Context, Current, DeviceMemory, Event, Function, Module, OwnedStream, Pinned, Stream,
};
use self::library::Functions;

/// Proof that the driver is loaded and initialised, and has a device.
#[derive(Clone, Copy)]
pub(super) struct Driver(&'static Functions);

/// What the driver knows about an address in device memory.
pub(super) struct Allocation {
    pub(super) addresses: Range<u64>,
    /// Absent for managed memory, which moves to the device that reads it.
    pub(super) device: Option<CUdevice>,
    /// Absent for memory that belongs to a device, such as that of a memory pool.
    pub(super) context: Option<Context>,
}

/// Calls the driver. Each use passes pointers to its own locals, and handles that are live: ours
/// because their types own them, and the caller's by the contract of the function that took them.
macro_rules! call {
    ($driver:expr, $function:ident($($argument:expr),*)) => {{
        // SAFETY: see above.
        let code = $driver.0.$function.map(|function| unsafe { function($($argument),*) });
        Failure::check(stringify!($function), code)
    }};
}

/// Calls a function that returns a handle in its first argument, and names the one that releases it.
macro_rules! create {
    ($driver:expr, $function:ident($($argument:expr),*), $release:ident) => {{
        let mut raw = Default::default();
        call!($driver, $function(&mut raw $(, $argument)*)).map(|()| handles::Owned {
            raw,
            release: $driver.0.$release,
            release_name: stringify!($release),
        })
    }};
}

/// Devices and contexts.
impl Driver {
    pub(super) fn load() -> Result<Self, String> {
        let driver = Self(library::load()?);
        let mut devices = 0;
        call!(driver, cuInit(0))
            .and_then(|()| call!(driver, cuDeviceGetCount(&mut devices)))
            .map_err(|failure| failure.to_string())?;
        if devices > 0 {
            Ok(driver)
        } else {
            Err("the CUDA driver has no device".into())
        }
    }

    /// Keeps this thread's allocations and queries from breaking another thread's graph capture.
    /// Returns the mode that it had.
    pub(super) fn relax_this_thread(self) -> Result<u32, Failure> {
        self.exchange_capture_mode(sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED as u32)
    }

    pub(super) fn exchange_capture_mode(self, mut mode: u32) -> Result<u32, Failure> {
        call!(self, cuThreadExchangeStreamCaptureMode(&mut mode)).map(|()| mode)
    }

    /// The ordinals of the devices on which this process has a primary context.
    pub(super) fn active_devices(self) -> Result<Vec<u32>, Failure> {
        let (mut count, mut active) = (0, Vec::new());
        call!(self, cuDeviceGetCount(&mut count))?;
        for ordinal in 0..count {
            let (mut device, mut is_active) = (0, 0);
            call!(self, cuDeviceGet(&mut device, ordinal))?;
            call!(
                self,
                cuDevicePrimaryCtxGetState(device, &mut 0, &mut is_active)
            )?;
            active.extend((is_active != 0).then_some(ordinal.unsigned_abs()));
        }
        Ok(active)
    }

    pub(super) fn retain_primary(self, ordinal: u32) -> Result<(CUdevice, Context), Failure> {
        let mut device = 0;
        call!(
            self,
            cuDeviceGet(&mut device, ordinal.try_into().unwrap_or(-1))
        )?;
        let mut context = null_mut();
        call!(self, cuDevicePrimaryCtxRetain(&mut context, device))?;
        Ok((device, Context(context)))
    }

    pub(super) fn release_primary(self, device: CUdevice) -> Result<(), Failure> {
        call!(self, cuDevicePrimaryCtxRelease_v2(device))
    }

    pub(super) fn enter(self, context: Context) -> Result<Current, Failure> {
        call!(self, cuCtxPushCurrent_v2(context.0)).map(|()| Current(self, PhantomData))
    }

    fn pop_context(self) -> Result<(), Failure> {
        call!(self, cuCtxPopCurrent_v2(&mut null_mut()))
    }

    pub(super) fn current_device(self) -> Result<CUdevice, Failure> {
        let mut device = 0;
        call!(self, cuCtxGetDevice(&mut device)).map(|()| device)
    }

    pub(super) fn multiprocessors(self, device: CUdevice) -> Result<u32, Failure> {
        let attribute = sys::CUdevice_attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT as u32;
        let mut count = 0;
        call!(self, cuDeviceGetAttribute(&mut count, attribute, device))?;
        Ok(count.unsigned_abs())
    }
}

/// Streams and events.
impl Driver {
    /// A stream that neither waits for the default stream nor holds it up.
    pub(super) fn create_stream(self) -> Result<OwnedStream, Failure> {
        let flags = sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32;
        create!(self, cuStreamCreate(flags), cuStreamDestroy_v2)
    }

    /// For a stream of a green context, this is the primary context that it is a part of.
    pub(super) fn context_of(self, stream: Stream) -> Result<Context, Failure> {
        let mut context = null_mut();
        match self.0.cuStreamGetCtx_v2 {
            Some(_) => call!(
                self,
                cuStreamGetCtx_v2(stream.0, &mut context, &mut null_mut())
            )?,
            None => call!(self, cuStreamGetCtx(stream.0, &mut context))?,
        }
        Ok(Context(context))
    }

    pub(super) fn is_capturing(self, stream: Stream) -> Result<bool, Failure> {
        const NONE: u32 = sys::CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE as u32;
        let mut status = NONE;
        match call!(self, cuStreamIsCapturing(stream.0, &mut status)) {
            // The default stream says this while a stream that it waits for is capturing.
            Err(failure) if failure.is(CUresult::CUDA_ERROR_STREAM_CAPTURE_IMPLICIT) => Ok(true),
            result => result.map(|()| status != NONE),
        }
    }

    /// Makes the stream's later work wait for the event. The calling thread does not wait.
    pub(super) fn wait_on(self, stream: Stream, event: &Event) -> Result<(), Failure> {
        call!(self, cuStreamWaitEvent(stream.0, event.raw, 0))
    }

    pub(super) fn synchronize(self, stream: &OwnedStream) -> Result<(), Failure> {
        call!(self, cuStreamSynchronize(stream.raw))
    }

    pub(super) fn create_event(self) -> Result<Event, Failure> {
        let flags = sys::CUevent_flags::CU_EVENT_DISABLE_TIMING as u32;
        create!(self, cuEventCreate(flags), cuEventDestroy_v2)
    }

    pub(super) fn create_timing_event(self) -> Result<Event, Failure> {
        create!(self, cuEventCreate(0), cuEventDestroy_v2)
    }

    pub(super) fn record(self, event: &Event, stream: Stream) -> Result<(), Failure> {
        call!(self, cuEventRecord(event.raw, stream.0))
    }

    pub(super) fn is_complete(self, event: &Event) -> Result<bool, Failure> {
        match call!(self, cuEventQuery(event.raw)) {
            Err(failure) if failure.is(CUresult::CUDA_ERROR_NOT_READY) => Ok(false),
            result => result.map(|()| true),
        }
    }

    /// Negative if `to` came first. Both must be complete.
    pub(super) fn seconds_between(self, from: &Event, to: &Event) -> Result<f64, Failure> {
        let mut millis = 0.0;
        call!(self, cuEventElapsedTime(&mut millis, from.raw, to.raw))?;
        Ok(f64::from(millis) / 1e3)
    }
}

/// Memory and kernels.
impl Driver {
    /// The allocation that contains `address`, or `None` if the address is not in device memory.
    pub(super) fn allocation_at(self, address: u64) -> Result<Option<Allocation>, Failure> {
        use sys::CUpointer_attribute::*;
        let mut kind = 0u32;
        let mut context: sys::CUcontext = null_mut();
        let mut device: CUdevice = 0;
        let mut managed = 0u32;
        let mut start = 0u64;
        let mut bytes = 0usize;
        let asked: [(_, *mut c_void); 6] = [
            (CU_POINTER_ATTRIBUTE_MEMORY_TYPE, (&raw mut kind).cast()),
            (CU_POINTER_ATTRIBUTE_CONTEXT, (&raw mut context).cast()),
            (
                CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL,
                (&raw mut device).cast(),
            ),
            (CU_POINTER_ATTRIBUTE_IS_MANAGED, (&raw mut managed).cast()),
            (
                CU_POINTER_ATTRIBUTE_RANGE_START_ADDR,
                (&raw mut start).cast(),
            ),
            (CU_POINTER_ATTRIBUTE_RANGE_SIZE, (&raw mut bytes).cast()),
        ];
        let names = asked.map(|(name, _)| name as u32);
        let results = asked.map(|(_, result)| result);
        let count = asked.len() as u32;
        call!(
            self,
            cuPointerGetAttributes(count, names.as_ptr(), results.as_ptr(), address)
        )?;
        let on_device = kind == sys::CUmemorytype::CU_MEMORYTYPE_DEVICE as u32;
        Ok(on_device.then(|| Allocation {
            addresses: start..start.saturating_add(bytes as u64),
            device: (managed == 0).then_some(device),
            context: (managed == 0 && !context.is_null()).then_some(Context(context)),
        }))
    }

    pub(super) fn allocate_pinned(self, bytes: usize) -> Result<Pinned, Failure> {
        let mut memory = null_mut();
        call!(self, cuMemHostAlloc(&mut memory, bytes, 0)).map(|()| Pinned(memory))
    }

    /// # Safety
    ///
    /// No work that writes to `memory` may be queued.
    pub(super) unsafe fn free_pinned(self, memory: Pinned) -> Result<(), Failure> {
        call!(self, cuMemFreeHost(memory.0))
    }

    /// Device memory that is zero once `stream` has got this far.
    pub(super) fn allocate_zeroed(
        self,
        bytes: usize,
        stream: &OwnedStream,
    ) -> Result<DeviceMemory, Failure> {
        let memory = create!(self, cuMemAlloc_v2(bytes), cuMemFree_v2)?;
        call!(self, cuMemsetD8Async(memory.raw, 0, bytes, stream.raw)).map(|()| memory)
    }

    /// # Safety
    ///
    /// Both ranges stay allocated, and nothing else touches `to`, until the copy has run.
    pub(super) unsafe fn copy(
        self,
        to: *mut u8,
        from: u64,
        bytes: usize,
        stream: Stream,
    ) -> Result<(), Failure> {
        call!(self, cuMemcpyDtoHAsync_v2(to.cast(), from, bytes, stream.0))
    }

    pub(super) fn load_module(self, ptx: &CStr) -> Result<Module, Failure> {
        create!(self, cuModuleLoadData(ptx.as_ptr()), cuModuleUnload)
    }

    pub(super) fn function(self, module: &Module, name: &CStr) -> Result<Function, Failure> {
        let mut function = null_mut();
        call!(
            self,
            cuModuleGetFunction(&mut function, module.raw, name.as_ptr())
        )?;
        Ok(Function(function))
    }

    /// # Safety
    ///
    /// `parameters` point to values of the kernel's types. The module, and the memory that the
    /// kernel uses, stay until it has run.
    pub(super) unsafe fn launch(
        self,
        kernel: Function,
        blocks: u32,
        threads: u32,
        stream: Stream,
        parameters: &[*const c_void],
    ) -> Result<(), Failure> {
        let parameters = parameters.as_ptr();
        call!(
            self,
            cuLaunchKernel(
                kernel.0,
                blocks,
                1,
                1,
                threads,
                1,
                1,
                0,
                stream.0,
                parameters,
                null()
            )
        )
    }
}
