//! The host's own threads.

use std::cell::Cell;
use std::thread::{Builder, JoinHandle};

use crate::Error;

/// A plugin that recurses without end aborts the process on a small stack instead of trapping,
/// so plugins run only on threads made here.
const STACK_BYTES: usize = 4 << 20;

thread_local! {
    static IS_OWN: Cell<bool> = const { Cell::new(false) };
}

/// Whether a host started this thread.
pub(crate) fn is_own() -> bool {
    IS_OWN.get()
}

fn as_own<T>(body: impl FnOnce() -> T) -> impl FnOnce() -> T {
    || {
        adopt();
        body()
    }
}

fn adopt() {
    IS_OWN.set(true);
    block_write_signals();
}

/// Blocks `SIGXFSZ` and `SIGPIPE` on this thread, so that a write past the file size limit or to a closed
/// pipe returns an error. By default these signals kill the process, and its signal handlers belong to
/// the embedder. New threads inherit the mask.
#[allow(unsafe_code, reason = "no safe wrapper sets a signal mask")]
pub(crate) fn block_write_signals() {
    let mut signals = std::mem::MaybeUninit::uninit();
    // SAFETY: `sigemptyset` initialises the set before the other calls read it.
    unsafe {
        libc::sigemptyset(signals.as_mut_ptr());
        libc::sigaddset(signals.as_mut_ptr(), libc::SIGXFSZ);
        libc::sigaddset(signals.as_mut_ptr(), libc::SIGPIPE);
        libc::pthread_sigmask(libc::SIG_BLOCK, signals.as_ptr(), std::ptr::null_mut());
    }
}

fn builder(role: &str) -> Builder {
    Builder::new()
        .name(format!("spanloom-{role}"))
        .stack_size(STACK_BYTES)
}

pub(crate) fn refused(role: &str, error: &std::io::Error) -> Error {
    Error::system(format!("cannot start the {role} thread: {error}"))
}

pub(crate) fn spawn(
    role: &str,
    body: impl FnOnce() + Send + 'static,
) -> Result<JoinHandle<()>, Error> {
    builder(role)
        .spawn(as_own(body))
        .map_err(|error| refused(role, &error))
}

/// Runs `body` on a new thread, off the caller's stack and async runtime, and waits for it.
pub(crate) fn run<T: Send>(
    role: &str,
    body: impl FnOnce() -> Result<T, Error> + Send,
) -> Result<T, Error> {
    std::thread::scope(|scope| {
        let thread = builder(role)
            .spawn_scoped(scope, as_own(body))
            .map_err(|error| refused(role, &error))?;
        thread
            .join()
            .unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    })
}

/// An async runtime with one thread, for timers and connections.
pub(crate) fn runtime(role: &str) -> Result<tokio::runtime::Runtime, Error> {
    let mut builder = tokio::runtime::Builder::new_multi_thread();
    builder
        .worker_threads(1)
        .thread_name(format!("spanloom-{role}"))
        .on_thread_start(adopt)
        .enable_all();
    builder.build().map_err(|error| refused(role, &error))
}
