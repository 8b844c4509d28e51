//! In a forked child, an inherited host forwards to a new host with the same settings and its own threads,
//! ids and files. The new host starts on first use.

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use once_cell::race::OnceBox;

use super::{Host, Running, builder};
use crate::pipeline::POLL;
use crate::support::fork::Process;

/// The host that replaces this one in a forked child. It uses no lock, because the process may fork again
/// while another thread holds it.
#[derive(Default)]
pub(super) struct ForkedHost {
    /// Set to `None` if the host failed to start, or was shut down before it started.
    host: OnceBox<Option<Host>>,
    /// The last process in which a thread claimed the job of setting `host`.
    claimed_in: AtomicU32,
}

impl Running {
    /// Returns this process's host, starting it first in a forked child.
    pub(super) fn here(&self) -> Option<&Self> {
        self.find(Self::start_forked)
    }

    /// This process's host, if it has started.
    pub(super) fn if_started(&self) -> Option<&Self> {
        match self.forked.host.get() {
            Some(next) => next.as_ref()?.0.if_started(),
            None => self.pipeline.recorder.process.is_current().then_some(self),
        }
    }

    /// Returns this process's host, and stops a forked child from starting one.
    pub(super) fn for_shutdown(&self) -> Option<&Self> {
        self.find(|_| None)
    }

    fn find(&self, start: fn(&Self) -> Option<Host>) -> Option<&Self> {
        if self.pipeline.recorder.process.is_current() {
            return Some(self);
        }
        let (ForkedHost { host, claimed_in }, process) = (&self.forked, Process::current().0);
        loop {
            match host.get() {
                Some(next) => return next.as_ref()?.0.find(start),
                None if claimed_in.swap(process, Relaxed) == process => std::thread::sleep(POLL),
                None => drop(host.set(start(self).into())),
            }
        }
    }

    fn start_forked(&self) -> Option<Host> {
        if self.pipeline.recorder.is_closed() {
            return None;
        }
        let started =
            std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| builder::restart(self)));
        (started.ok()?)
            .inspect_err(|error| log::error!("this forked process is not traced: {error}"))
            .ok()
    }
}
