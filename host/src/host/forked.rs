//! In a forked child, a host stands for a new one with the same settings, and with threads, ids and
//! files of its own. That starts when it is first needed.

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use once_cell::race::OnceBox;

use super::{Host, Running, builder};
use crate::pipeline::POLL;
use crate::support::fork::Process;

/// It has no lock, since a process may fork again while another of its threads is in here.
#[derive(Default)]
pub(super) struct ForkedHost {
    /// Holds nothing if it could not start, or was shut down first.
    host: OnceBox<Option<Host>>,
    /// The last process in which a thread has taken on to set `host`.
    claimed_in: AtomicU32,
}

impl Running {
    /// This process's host, which a forked child starts now.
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
