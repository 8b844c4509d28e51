//! Detects whether this process is a forked child, without a system call.
//!
//! A child has its parent's memory and none of its threads. So it must not touch a lock or a queue
//! that was made before the fork.

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

static FORKS: AtomicU32 = AtomicU32::new(0);

/// Identifies the process that created a value, by the number of forks that led to that process.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Process(pub(crate) u32);

impl Process {
    #[inline]
    pub(crate) fn current() -> Self {
        Self(FORKS.load(Relaxed))
    }

    #[inline]
    pub(crate) fn is_current(self) -> bool {
        self == Self::current()
    }
}

/// Whether this process was forked from one that had a host.
pub(crate) fn is_child() -> bool {
    !Process(0).is_current()
}

/// Installs the handler that counts forks. Earlier forks are not detected.
#[allow(unsafe_code, reason = "only the C library tells of a fork")]
pub(crate) fn watch() {
    extern "C" fn in_child() {
        FORKS.fetch_add(1, Relaxed);
    }
    static WATCHING: std::sync::Once = std::sync::Once::new();
    // SAFETY: the handler only adds to an atomic, which is allowed after a fork.
    WATCHING.call_once(|| _ = unsafe { libc::pthread_atfork(None, None, Some(in_child)) });
}
