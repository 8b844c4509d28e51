//! What the tests call, and a real driver lacks.

use std::ffi::{CStr, c_char};
use std::time::Duration;

use crate::Code;
use crate::state::{state, thread};
use crate::streams::Work;

#[unsafe(no_mangle)]
pub extern "C" fn fake_run_all() {
    state().run_all();
}

/// Makes the call with this name fail with `code` from now on, and no other.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn fake_fail(name: *const c_char, code: Code) {
    let name = unsafe { CStr::from_ptr(name) };
    state().failing = (name.to_string_lossy().into(), code);
}

/// Queues work that takes this long by the device's clock.
#[unsafe(no_mangle)]
pub extern "C" fn fake_sleep(stream: usize, millis: u64) -> Code {
    let work = Work::Sleep(Duration::from_millis(millis));
    state().queue(stream, work).err().unwrap_or(0)
}

/// Makes it the stream of a green context.
#[unsafe(no_mangle)]
pub extern "C" fn fake_make_green(stream: usize) -> Code {
    let mut state = state();
    let made = state.stream(stream).map(|stream| stream.is_green = true);
    made.err().unwrap_or(0)
}

/// Device memory that starts this far from an aligned address, with nothing on either side.
#[unsafe(no_mangle)]
pub extern "C" fn fake_allocate(bytes: usize, misalignment: usize) -> usize {
    state().allocate(bytes, false, misalignment).unwrap_or(0)
}

#[unsafe(no_mangle)]
pub extern "C" fn fake_pinned_bytes() -> usize {
    let state = state();
    let allocations = state.memory.allocations.values();
    let pinned = allocations.filter(|allocation| allocation.is_pinned);
    pinned.map(|allocation| allocation.bytes).sum()
}

/// How many streams, events, modules and allocations other threads have made and not released,
/// since the last call.
#[unsafe(no_mangle)]
pub extern "C" fn fake_take_leaks() -> usize {
    let mut state = state();
    let makers = (state.handles.values_mut()).filter_map(|owner| owner.thread.take());
    makers.filter(|&maker| maker != thread()).count()
}

/// The log since the last call, as a string that is never freed. Calls of the asking thread begin
/// with `here`.
#[unsafe(no_mangle)]
pub extern "C" fn fake_take_log() -> *const c_char {
    let log = format!("\n{}\0", std::mem::take(&mut state().log));
    let log = log.replace(&format!("\n{} ", thread()), "\nhere ");
    log.leak().as_ptr().cast()
}

/// Frees memory without waiting for any stream, as an allocator does that unmaps or reuses it.
#[unsafe(no_mangle)]
pub extern "C" fn fake_unmap(address: usize) {
    let mut state = state();
    state.handles.remove(&address);
    state.memory.allocations.remove(&address);
}
