//! A `libcuda` for the tests, and never part of the product.
//!
//! Device memory is host memory. A stream's work runs only when a test or a synchronising call
//! says so, and until then pinned memory holds garbage. Every call is logged with its thread, any
//! can be told to fail, and a misuse is logged as `VIOLATION`.

#![allow(
    non_snake_case,
    unsafe_code,
    missing_docs,
    clippy::missing_safety_doc,
    clippy::undocumented_unsafe_blocks,
    reason = "these are the driver's C functions, with the contracts of its manual"
)]

use std::cell::RefCell;
use std::collections::{BTreeMap, VecDeque};
use std::ffi::{CStr, c_char};
use std::sync::{Mutex, MutexGuard, PoisonError};

const INVALID_VALUE: i32 = 1;
const INVALID_DEVICE: i32 = 101;
const INVALID_CONTEXT: i32 = 201;
const NOT_READY: i32 = 600;
const DEVICES: i32 = 2;
/// A device's primary context is this plus its number. Its default stream has the same handle.
const PRIMARY: usize = 0x100;

enum Work {
    Copy {
        to: usize,
        from: usize,
        bytes: usize,
    },
    Fill {
        to: usize,
        data: Vec<u8>,
    },
    Signal(usize),
}

#[derive(Default)]
struct Stream {
    queue: VecDeque<Work>,
    capturing: bool,
}

struct State {
    /// The context of every stream, event and pinned allocation.
    contexts: BTreeMap<usize, usize>,
    streams: BTreeMap<usize, Stream>,
    /// How many of each event's records have not run.
    events: BTreeMap<usize, usize>,
    pinned: BTreeMap<usize, usize>,
    handles: usize,
    /// The call that fails, and its code.
    failing: (String, i32),
    log: String,
}

static STATE: Mutex<State> = Mutex::new(State {
    contexts: BTreeMap::new(),
    streams: BTreeMap::new(),
    events: BTreeMap::new(),
    pinned: BTreeMap::new(),
    handles: 0x1000,
    failing: (String::new(), 0),
    log: String::new(),
});

thread_local! {
    static CONTEXTS: RefCell<Vec<usize>> = const { RefCell::new(Vec::new()) };
}

unsafe extern "C" {
    fn pthread_self() -> usize;
}

fn state() -> MutexGuard<'static, State> {
    STATE.lock().unwrap_or_else(PoisonError::into_inner)
}

fn current() -> usize {
    CONTEXTS.with_borrow(|stack| stack.last().copied().unwrap_or(0))
}

fn allocate(bytes: usize) -> usize {
    vec![0xab_u8; bytes.max(1)].leak().as_mut_ptr() as usize
}

impl State {
    fn violation(&mut self, what: &str) -> Result<(), i32> {
        self.log += &format!("0 VIOLATION: {what}\n");
        Err(INVALID_VALUE)
    }

    fn create(&mut self, handle: Option<usize>) -> Result<usize, i32> {
        self.handles += 1;
        let handle = handle.unwrap_or(self.handles);
        self.contexts.insert(
            handle,
            Some(current())
                .filter(|&context| context != 0)
                .ok_or(INVALID_CONTEXT)?,
        );
        Ok(handle)
    }

    /// Stricter than the real driver, which lets some calls pass in another context.
    fn own(&mut self, handle: usize) -> Result<(), i32> {
        match self.contexts.get(&handle) {
            Some(&context) if context == current() => Ok(()),
            _ => self.violation("a handle that is dead, or not of the current context"),
        }
    }

    fn stream(&mut self, handle: usize) -> Result<&mut Stream, i32> {
        match handle {
            0 if current() == 0 => return Err(INVALID_CONTEXT),
            0 => {}
            _ => self.own(handle)?,
        }
        Ok(self
            .streams
            .entry(if handle == 0 { current() } else { handle })
            .or_default())
    }

    fn queue(&mut self, stream: usize, work: Work) -> Result<(), i32> {
        match self.stream(stream)? {
            Stream {
                capturing: true, ..
            } => self.violation("work in a graph's capture"),
            stream => {
                stream.queue.push_back(work);
                Ok(())
            }
        }
    }

    /// Whether a queued copy writes to any of this range.
    fn is_written(&self, start: usize, length: usize) -> bool {
        let mut queued = self.streams.values().flat_map(|stream| &stream.queue);
        queued.any(|work| matches!(*work, Work::Copy { to, bytes, .. } if to < start + length && start < to + bytes))
    }

    fn is_pinned(&self, start: usize, bytes: usize) -> bool {
        self.pinned
            .range(..=start)
            .next_back()
            .is_some_and(|(at, size)| start + bytes <= at + size)
    }

    /// Runs one stream's work, or with 0 every stream's.
    fn run(&mut self, which: usize) {
        for (_, stream) in self
            .streams
            .iter_mut()
            .filter(|(handle, _)| which == 0 || **handle == which)
        {
            for work in stream.queue.drain(..) {
                match work {
                    Work::Copy { to, from, bytes } => unsafe {
                        (to as *mut u8).copy_from(from as _, bytes)
                    },
                    Work::Fill { to, data } => unsafe {
                        (to as *mut u8).copy_from(data.as_ptr(), data.len())
                    },
                    Work::Signal(event) => {
                        _ = self.events.entry(event).and_modify(|waiting| *waiting -= 1)
                    }
                }
            }
        }
    }
}

macro_rules! driver {
    ($state:ident; $($name:ident($($argument:ident: $type:ty),*) $body:block)*) => {$(
        #[unsafe(no_mangle)]
        #[allow(unsafe_op_in_unsafe_fn, unused_variables, reason = "they only write their results")]
        pub unsafe extern "C" fn $name($($argument: $type),*) -> i32 {
            let mut guard = state();
            guard.log += &format!("{} {}\n", pthread_self(), stringify!($name));
            if guard.failing.0 == stringify!($name) {
                return guard.failing.1;
            }
            let mut body = |$state: &mut State| -> Result<(), i32> {
                $body;
                Ok(())
            };
            (&mut body)(&mut guard).err().unwrap_or(0)
        }
    )*};
}

driver! {
    s;
    cuInit(flags: u32) { std::env::var("FAKE_CUDA_INIT").ok().and_then(|code| code.parse().ok()).map_or(Ok(()), Err::<(), i32>)? }
    cuDeviceGetCount(count: *mut i32) { *count = DEVICES }
    cuDeviceGet(device: *mut i32, ordinal: i32) { *device = Some(ordinal).filter(|n| (0..DEVICES).contains(n)).ok_or(INVALID_DEVICE)? }
    cuDeviceGetAttribute(value: *mut i32, attribute: u32, device: i32) { *value = 1 }
    cuDevicePrimaryCtxRetain(context: *mut usize, device: i32) { *context = PRIMARY + device as usize }
    cuDevicePrimaryCtxRelease_v2(device: i32) {}
    cuCtxGetCurrent(context: *mut usize) { *context = current() }
    cuCtxSetCurrent(context: usize) { CONTEXTS.with_borrow_mut(|stack| { stack.pop(); stack.push(context) }) }
    cuCtxPushCurrent_v2(context: usize) { CONTEXTS.with_borrow_mut(|stack| stack.push(context)) }
    cuCtxPopCurrent_v2(context: *mut usize) { *context = CONTEXTS.with_borrow_mut(Vec::pop).ok_or(INVALID_CONTEXT)? }
    cuCtxSynchronize() { s.run(0) }
    cuThreadExchangeStreamCaptureMode(mode: *mut u32) {}

    cuStreamCreate(stream: *mut usize, flags: u32) { *stream = s.create(None)? }
    cuStreamDestroy_v2(stream: usize) { s.contexts.remove(&stream) }
    cuStreamSynchronize(stream: usize) { s.run(if stream == 0 { current() } else { stream }) }
    cuStreamWaitEvent(stream: usize, event: usize, flags: u32) { s.stream(stream)? }
    cuStreamGetCtx(stream: usize, context: *mut usize) {
        *context = Some(s.contexts.get(&stream).copied().unwrap_or(current())).filter(|&found| found != 0).ok_or(INVALID_CONTEXT)?
    }
    cuStreamIsCapturing(stream: usize, status: *mut u32) { *status = s.stream(stream)?.capturing.into() }
    cuStreamBeginCapture_v2(stream: usize, mode: u32) { s.stream(stream)?.capturing = true }
    cuStreamEndCapture(stream: usize, graph: *mut usize) { (s.stream(stream)?.capturing, *graph) = (false, 0) }

    cuEventCreate(event: *mut usize, flags: u32) { *event = s.create(None)?; s.events.insert(*event, 0) }
    cuEventDestroy_v2(event: usize) { s.own(event)?; s.contexts.remove(&event); s.events.remove(&event) }
    cuEventRecord(event: usize, stream: usize) { s.own(event)?; s.queue(stream, Work::Signal(event))?; *s.events.entry(event).or_default() += 1 }
    cuEventQuery(event: usize) { s.own(event)?; s.events.get(&event).filter(|waiting| **waiting == 0).ok_or(NOT_READY)? }

    cuMemAllocAsync(pointer: *mut usize, bytes: usize, stream: usize) { *pointer = allocate(bytes) }
    cuMemFreeAsync(pointer: usize, stream: usize) {}
    cuMemHostAlloc(pointer: *mut usize, bytes: usize, flags: u32) { *pointer = s.create(Some(allocate(bytes)))?; s.pinned.insert(*pointer, bytes) }
    cuMemFreeHost(pointer: usize) {
        s.own(pointer)?;
        let bytes = s.pinned.remove(&pointer).unwrap_or(0);
        if bytes == 0 || s.is_written(pointer, bytes) {
            s.violation("pinned memory freed twice, or under a copy")?;
        }
    }
    cuMemcpyHtoDAsync_v2(to: usize, from: *const u8, bytes: usize, stream: usize) {
        s.queue(stream, Work::Fill { to, data: std::slice::from_raw_parts(from, bytes).into() })?
    }
    cuMemcpyDtoHAsync_v2(to: usize, from: usize, bytes: usize, stream: usize) {
        if s.is_written(to, bytes) {
            s.violation("a buffer reused under a copy")?;
        }
        s.queue(stream, Work::Copy { to, from, bytes })?;
        match s.is_pinned(to, bytes) {
            true => (to as *mut u8).write_bytes(0xab, bytes),
            // As the real driver does for pageable memory.
            false => {
                s.log += &format!("{} a blocking copy\n", pthread_self());
                s.run(if stream == 0 { current() } else { stream });
            }
        }
    }
}

/// Runs one stream's queued work, or with 0 every stream's.
#[unsafe(no_mangle)]
pub extern "C" fn fake_run(stream: usize) {
    state().run(stream);
}

/// Makes the call with this name fail from now on, and no other.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn fake_fail(name: *const c_char) {
    state().failing = (
        unsafe { CStr::from_ptr(name) }.to_string_lossy().into(),
        999,
    );
}

/// Makes that call fail with this code in place of `CUDA_ERROR_UNKNOWN`.
#[unsafe(no_mangle)]
pub extern "C" fn fake_fail_with(code: i32) {
    state().failing.1 = code;
}

#[unsafe(no_mangle)]
pub extern "C" fn fake_pinned_bytes() -> usize {
    state().pinned.values().sum()
}

/// The log since the last call, as a string that is never freed. Calls of the asking thread begin
/// with `here`.
#[unsafe(no_mangle)]
pub extern "C" fn fake_take_log() -> *const c_char {
    let log =
        std::mem::take(&mut state().log).replace(&unsafe { pthread_self() }.to_string(), "here");
    (log + "\0").leak().as_ptr().cast()
}
