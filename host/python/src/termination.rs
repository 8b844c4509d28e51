//! Flushes the hosts when SIGTERM comes, and then lets it end the process.
//!
//! A handler in Python would run only when the main thread is free, so a process that hangs in
//! native code would no longer die. This one wakes a thread that needs no GIL.

#![allow(
    unsafe_code,
    reason = "signal handlers and semaphores are C interfaces"
)]

use std::ffi::{c_int, c_void};
use std::mem::MaybeUninit;
use std::ptr::{null, null_mut};
use std::sync::atomic::{AtomicBool, AtomicI32, Ordering::SeqCst};
use std::sync::{Mutex, MutexGuard, PoisonError, mpsc};
use std::time::Duration;

use pyo3::prelude::*;

const FLUSH_TIMEOUT: Duration = Duration::from_secs(2);

/// The running hosts, by the addresses of their Python objects.
static HOSTS: Mutex<Vec<(usize, spanloom::Host)>> = Mutex::new(Vec::new());
/// The process that has the thread. A forked child has its parent's handler, and at first no thread.
static WATCHED: AtomicI32 = AtomicI32::new(0);
static IS_DYING: AtomicBool = AtomicBool::new(false);
static mut WAKE: MaybeUninit<libc::sem_t> = MaybeUninit::uninit();

/// It is locked under the GIL, or as the process dies, so no fork that matters finds it locked.
fn hosts() -> MutexGuard<'static, Vec<(usize, spanloom::Host)>> {
    HOSTS.lock().unwrap_or_else(PoisonError::into_inner)
}

pub(crate) fn add(address: usize, host: spanloom::Host) {
    hosts().push((address, host));
    flush_at_sigterm();
}

/// If the signal has come, this never returns: the program must not exit with a status of its own.
pub(crate) fn remove(address: usize) {
    while IS_DYING.load(SeqCst) {
        std::thread::park();
    }
    hosts().retain(|(own, _)| *own != address);
}

/// Does nothing if the program has a handler or ignores the signal, as a container's first process does.
#[pyfunction]
pub(crate) fn flush_at_sigterm() {
    let (ours, process) = (
        on_sigterm as extern "C" fn(c_int, *mut libc::siginfo_t, *mut c_void) as usize,
        std::process::id() as i32,
    );
    // SAFETY: a `sigaction` of zeroes is valid. No handler uses the semaphore until `WATCHED` is set.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(libc::SIGTERM, null(), &mut action);
        if process == 1 || ![libc::SIG_DFL, ours].contains(&action.sa_sigaction) {
            return;
        }
        if WATCHED.load(SeqCst) != process {
            IS_DYING.store(false, SeqCst);
            libc::sem_init((&raw mut WAKE).cast(), 0, 0);
            if std::thread::Builder::new()
                .name("spanloom-term".into())
                .spawn(watch)
                .is_err()
            {
                return;
            }
            WATCHED.store(process, SeqCst);
        }
        action.sa_sigaction = ours;
        // A second signal ends the process at once.
        action.sa_flags = libc::SA_RESTART | libc::SA_RESETHAND | libc::SA_SIGINFO;
        libc::sigaction(libc::SIGTERM, &action, null_mut());
    }
}

extern "C" fn on_sigterm(_: c_int, info: *mut libc::siginfo_t, _: *mut c_void) {
    // SAFETY: these calls are allowed in a handler, and `WATCHED` says that the semaphore is ready.
    unsafe {
        if WATCHED.load(SeqCst) == libc::getpid() {
            IS_DYING.store(true, SeqCst);
            libc::sem_post((&raw mut WAKE).cast());
            // A program that sends itself the signal counts on going no further.
            while !info.is_null() && (*info).si_pid() == libc::getpid() {
                libc::pause();
            }
        } else {
            die();
        }
    }
}

fn watch() {
    // SAFETY: the semaphore was made before this thread.
    while unsafe { libc::sem_wait((&raw mut WAKE).cast()) } != 0 {}
    let (done, all_done) = mpsc::channel::<()>();
    for (_, host) in hosts().clone() {
        let done = done.clone();
        // A shutdown that is under way may have more time than this.
        drop(std::thread::Builder::new().spawn(move || drop((host.shutdown(FLUSH_TIMEOUT), done))));
    }
    drop(done);
    _ = all_done.recv_timeout(FLUSH_TIMEOUT);
    die();
}

fn die() {
    // SAFETY: both calls are allowed anywhere, also in a handler.
    unsafe {
        libc::signal(libc::SIGTERM, libc::SIG_DFL);
        libc::kill(libc::getpid(), libc::SIGTERM);
    }
}
