//! The driver's functions.

use std::ffi::{CStr, c_char};
use std::sync::Arc;
use std::time::Instant;

use crate::memory::{Allocation, GARBAGE};
use crate::ptx::{self, Launch};
use crate::state::{CAPTURE_MODE, CONTEXTS, DEVICES, PRIMARY, State, current, state, thread};
use crate::streams::Work;
use crate::*;

const MULTIPROCESSOR_COUNT: u32 = 16;
const STREAM_NON_BLOCKING: u32 = 1;
const EVENT_DISABLE_TIMING: u32 = 2;

macro_rules! driver {
    ($state:ident; $($name:ident($($argument:ident: $type:ty),*) $body:block)*) => {$(
        #[unsafe(no_mangle)]
        #[allow(unsafe_op_in_unsafe_fn, unused_variables, reason = "they only write their results")]
        pub unsafe extern "C" fn $name($($argument: $type),*) -> Code {
            let mut guard = state();
            guard.log += &format!("{} {}\n", thread(), stringify!($name));
            if guard.failing.0 == stringify!($name) {
                return guard.failing.1;
            }
            let mut body = |$state: &mut State| -> Result<(), Code> {
                $body;
                Ok(())
            };
            (&mut body)(&mut guard).err().unwrap_or(0)
        }
    )*};
}

// Devices and contexts.
driver! {
    s;
    cuInit(flags: u32) {
        if let Ok(Ok(code)) = std::env::var("FAKE_CUDA_INIT").map(|code| code.parse()) {
            return Err(code);
        }
    }
    cuDeviceGetCount(count: *mut i32) { *count = DEVICES as i32 }
    cuDeviceGet(device: *mut u32, ordinal: u32) {
        *device = (ordinal < DEVICES as u32).then_some(ordinal).ok_or(INVALID_DEVICE)?
    }
    cuDeviceGetAttribute(value: *mut i32, attribute: u32, device: i32) {
        *value = if attribute == MULTIPROCESSOR_COUNT { 2 } else { 1 }
    }
    cuDevicePrimaryCtxGetState(device: u32, _flags: *mut u32, is_active: *mut i32) {
        *is_active = (s.retains[device as usize] > 0).into()
    }
    cuDevicePrimaryCtxRetain(context: *mut usize, device: u32) {
        s.retains[device as usize] += 1;
        *context = PRIMARY + device as usize
    }
    cuDevicePrimaryCtxRelease_v2(device: u32) { s.release(device as usize)? }
    cuCtxGetCurrent(context: *mut usize) { *context = current().unwrap_or(0) }
    cuCtxGetDevice(device: *mut i32) { *device = (current()? - PRIMARY) as i32 }
    cuCtxSetCurrent(context: usize) {
        CONTEXTS.with_borrow_mut(|stack| { stack.pop(); stack.push(context) })
    }
    cuCtxPushCurrent_v2(context: usize) { CONTEXTS.with_borrow_mut(|stack| stack.push(context)) }
    cuCtxPopCurrent_v2(context: *mut usize) {
        *context = CONTEXTS.with_borrow_mut(Vec::pop).ok_or(INVALID_CONTEXT)?
    }
    cuCtxSynchronize() { s.spare_captures()?; s.run_all() }
    cuThreadExchangeStreamCaptureMode(mode: *mut u32) { *mode = CAPTURE_MODE.replace(*mode) }
}

// Streams and events.
driver! {
    s;
    cuStreamCreate(stream: *mut usize, flags: u32) {
        *stream = s.create()?;
        s.stream(*stream)?.is_non_blocking = flags == STREAM_NON_BLOCKING
    }
    cuStreamDestroy_v2(stream: usize) { s.stream(stream)?.capture_mode = None; s.destroy(stream)? }
    cuStreamSynchronize(stream: usize) { s.spare_captures()?; let id = s.stream_id(stream)?; s.run(id) }
    cuStreamWaitEvent(stream: usize, event: usize, flags: u32) {
        if let Some(record) = s.events.get(&event).ok_or(INVALID_HANDLE)?.0 {
            s.queue(stream, Work::WaitFor(record))?
        }
    }
    cuStreamGetCtx(stream: usize, context: *mut usize) {
        *context = if s.is_green(stream) { Err(NOT_SUPPORTED) } else { s.context_of(stream) }?
    }
    cuStreamGetCtx_v2(stream: usize, context: *mut usize, green: *mut usize) {
        *context = s.context_of(stream)?;
        *green = if s.is_green(stream) { stream + 1 } else { 0 }
    }
    cuStreamIsCapturing(stream: usize, status: *mut u32) { *status = s.is_capturing(stream)?.into() }
    cuStreamBeginCapture_v2(stream: usize, mode: u32) { s.stream(stream)?.capture_mode = Some(mode) }
    cuStreamEndCapture(stream: usize, graph: *mut usize) {
        s.stream(stream)?.capture_mode = None;
        *graph = 0
    }

    cuEventCreate(event: *mut usize, flags: u32) {
        *event = s.create()?;
        s.events.insert(*event, (None, flags & EVENT_DISABLE_TIMING == 0))
    }
    cuEventDestroy_v2(event: usize) { s.destroy(event)?; s.events.remove(&event) }
    cuEventRecord(event: usize, stream: usize) {
        s.own(event)?;
        let record = s.record(stream)?;
        s.events.entry(event).or_default().0 = Some(record)
    }
    cuEventQuery(event: usize) { s.spare_captures()?; s.completed(event)? }
    cuEventSynchronize(event: usize) { s.spare_captures()?; s.run_all() }
    cuEventElapsedTime(millis: *mut f32, start: usize, end: usize) {
        let (start, end) = (s.time_of(start)?, s.time_of(end)?);
        *millis = ((end - start).as_secs_f32() - (start - end).as_secs_f32()) * 1e3
    }
}

// Memory and kernels.
driver! {
    s;
    cuMemAllocAsync(pointer: *mut usize, bytes: usize, stream: usize) { *pointer = s.allocate(bytes, false, 0)? }
    cuMemFreeAsync(pointer: usize, stream: usize) { s.destroy(pointer)?; s.queue(stream, Work::Free(pointer))? }
    cuMemAlloc_v2(pointer: *mut usize, bytes: usize) { s.spare_captures()?; *pointer = s.allocate(bytes, false, 0)? }
    cuMemFree_v2(pointer: usize) { s.free(pointer)? }
    cuMemHostAlloc(pointer: *mut usize, bytes: usize, flags: u32) {
        s.spare_captures()?;
        *pointer = s.allocate(bytes, true, 0)?
    }
    cuMemFreeHost(pointer: usize) { s.free(pointer)? }
    cuPointerGetAttributes(count: u32, names: *const u32, results: *const *mut u8, address: usize) {
        for index in 0..count as usize {
            s.pointer_attribute(address, *names.add(index), *results.add(index))?
        }
    }
    cuMemsetD8Async(to: usize, byte: u8, bytes: usize, stream: usize) {
        s.queue(stream, Work::Upload { to, data: vec![byte; bytes] })?
    }
    cuMemcpyHtoDAsync_v2(to: usize, from: *const u8, bytes: usize, stream: usize) {
        s.queue(stream, Work::Upload { to, data: std::slice::from_raw_parts(from, bytes).into() })?
    }
    cuMemcpyDtoHAsync_v2(to: usize, from: usize, bytes: usize, stream: usize) { s.download(to, from, bytes, stream)? }

    cuModuleLoadData(module: *mut usize, text: *const c_char) {
        s.spare_captures()?;
        let kernels = ptx::parse(&CStr::from_ptr(text).to_string_lossy())
            .or_else(|fault| s.violation(&fault).or(Err(INVALID_PTX)))?;
        *module = s.create()?;
        s.modules.insert(*module, kernels.into_iter().map(Arc::new).collect())
    }
    cuModuleGetFunction(function: *mut usize, module: usize, name: *const c_char) {
        s.own(module)?;
        let name = CStr::from_ptr(name).to_string_lossy();
        *function = module + 1 + s.modules[&module].iter().position(|kernel| kernel.name == name).ok_or(NOT_FOUND)?
    }
    cuModuleUnload(module: usize) { s.spare_captures()?; s.destroy(module)?; s.modules.remove(&module) }
    cuLaunchKernel(
        function: usize, blocks: u32, y: u32, z: u32, threads: u32, block_y: u32, block_z: u32,
        shared: u32, stream: usize, parameters: *const *const u8, extra: usize
    ) {
        let module = s.modules.range(..function).next_back().map_or(0, |(module, _)| *module);
        s.own(module)?;
        if blocks == 0 || threads == 0 || [y, z, block_y, block_z] != [1; 4] {
            s.violation("a grid that is empty, or has several dimensions")?
        }
        let kernel = s.modules[&module][function - module - 1].clone();
        let parameters = kernel.copy_parameters(parameters);
        s.queue(stream, Work::Kernel(Launch { module, kernel, blocks, threads, parameters }))?
    }
}

impl State {
    /// Nothing, for an event that has never been recorded.
    fn completed(&mut self, event: usize) -> Result<Option<Instant>, Code> {
        self.own(event)?;
        let completed = |record: usize| self.streams.records[record].completed.ok_or(NOT_READY);
        self.events[&event].0.map(completed).transpose()
    }

    fn time_of(&mut self, event: usize) -> Result<Instant, Code> {
        let time = self.completed(event)?;
        time.filter(|_| self.events[&event].1).ok_or(INVALID_HANDLE)
    }

    pub(crate) fn allocate(
        &mut self,
        bytes: usize,
        is_pinned: bool,
        misalignment: usize,
    ) -> Result<usize, Code> {
        let allocation = Allocation {
            bytes,
            context: current()?,
            is_pinned,
        };
        let pointer = self.memory.allocate(allocation, misalignment);
        self.adopt(pointer)
    }

    /// The real driver would wait for the device. Here, work that still uses it is a violation.
    fn free(&mut self, pointer: usize) -> Result<(), Code> {
        self.spare_captures()?;
        self.destroy(pointer)?;
        self.memory.allocations.remove(&pointer);
        Ok(())
    }

    unsafe fn pointer_attribute(&self, address: usize, name: u32, to: *mut u8) -> Result<(), Code> {
        let Some((start, allocation)) = self.memory.find(address, 1) else {
            return Ok(());
        };
        let (value, bytes) = match name {
            1 => (allocation.context, 8),
            2 => (if allocation.is_pinned { 1 } else { 2 }, 4),
            8 => (0, 4),
            9 => (allocation.context - PRIMARY, 4),
            11 => (start, 8),
            12 => (allocation.bytes, 8),
            _ => return Err(INVALID_VALUE),
        };
        unsafe { to.copy_from(value.to_le_bytes().as_ptr(), bytes) };
        Ok(())
    }

    unsafe fn download(
        &mut self,
        to: usize,
        from: usize,
        bytes: usize,
        stream: usize,
    ) -> Result<(), Code> {
        self.memory.find(from, bytes).ok_or(INVALID_VALUE)?;
        if self.streams.is_written(to, bytes) {
            return self.violation("a buffer reused under a copy");
        }
        if self.memory.is_pinned(to, bytes) {
            unsafe { (to as *mut u8).write_bytes(GARBAGE, bytes) };
            return self.queue(stream, Work::Download { to, from, bytes });
        }
        // As the real driver does for pageable memory.
        self.log += &format!("{} a blocking copy\n", thread());
        let id = self.stream_id(stream)?;
        self.run(id);
        unsafe { (to as *mut u8).copy_from(from as _, bytes) };
        Ok(())
    }
}
