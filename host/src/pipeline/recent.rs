//! A bounded ring of the latest traces. Until someone asks for their report, each costs one flat copy.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use crate::config;
use crate::model::Trace;
use crate::support::sync::Mutex;

pub(crate) struct RecentTraces {
    settings: config::Recent,
    is_on: AtomicBool,
    ring: Mutex<Ring>,
}

#[derive(Default)]
struct Ring {
    /// The oldest first, each with the memory that it holds.
    traces: VecDeque<(Arc<Trace>, usize)>,
    bytes: usize,
    added: u64,
}

impl RecentTraces {
    pub(super) fn new(settings: &config::Recent) -> Self {
        Self {
            is_on: AtomicBool::new(settings.enabled == Some(true)),
            settings: settings.clone(),
            ring: Mutex::default(),
        }
    }

    /// Starts keeping traces, unless the settings explicitly disable it.
    pub(crate) fn switch_on_by_default(&self) {
        self.is_on
            .store(self.settings.enabled != Some(false), Relaxed);
    }

    pub(crate) fn is_on(&self) -> bool {
        self.is_on.load(Relaxed)
    }

    pub(crate) fn shows_content(&self) -> bool {
        self.settings.content
    }

    pub(super) fn add(&self, trace: &Trace) {
        if !self.is_on() {
            return;
        }
        let (copy, bytes) = trace.copy_without_leases();
        let max_bytes = self.settings.max_size.0;
        let copy = Arc::new(copy);
        let mut ring = self.ring.lock();
        ring.added += 1;
        if bytes > max_bytes {
            return;
        }
        ring.bytes += bytes;
        ring.traces.push_back((copy, bytes));
        while ring.bytes > max_bytes
            && let Some((_, freed)) = ring.traces.pop_front()
        {
            ring.bytes -= freed;
        }
    }

    /// How many traces have ever been added.
    pub(crate) fn version(&self) -> u64 {
        self.ring.lock().added
    }

    /// Returns the traces, oldest first, and how many were evicted or too large. Content is not filtered
    /// out.
    pub(crate) fn all(&self) -> (Vec<Arc<Trace>>, u64) {
        let ring = self.ring.lock();
        let traces = ring.traces.iter().map(|(trace, _)| trace.clone());
        (traces.collect(), ring.added - ring.traces.len() as u64)
    }
}
