//! The queue of one pool of slots, and how far its workers have got.

use std::sync::Arc;
use std::time::Instant;

use super::POLL;
use crate::record::SlotPool;
use crate::support::counter::Counter;

pub(crate) struct WorkQueue {
    pub(crate) pool: Arc<SlotPool>,
    /// One for each worker.
    pub(crate) progress: Vec<Progress>,
    /// Traces lost to a panic in a worker.
    pub(crate) lost_to_panic: Counter,
    /// Traces on which a plugin failed that has `on_error = "drop"`.
    pub(crate) withheld: Counter,
    /// Traces that went on without the edits and measurements of some plugin.
    pub(crate) missed_by_plugin: Counter,
}

/// How many traces a worker has taken from the queue, and how many it has finished.
#[derive(Default)]
pub(crate) struct Progress {
    pub(crate) taken: Counter,
    pub(crate) done: Counter,
}

impl WorkQueue {
    pub(crate) fn new(pool: Arc<SlotPool>, workers: usize) -> Self {
        Self {
            pool,
            progress: (0..workers).map(|_| Progress::default()).collect(),
            lost_to_panic: Counter::default(),
            withheld: Counter::default(),
            missed_by_plugin: Counter::default(),
        }
    }

    /// Traces that workers have finished with.
    pub(crate) fn done(&self) -> u64 {
        self.progress.iter().map(|worker| worker.done.get()).sum()
    }

    /// Traces that wait for a worker, or are with one.
    pub(crate) fn backlog(&self) -> u64 {
        let done = self.done();
        self.pool.intake.counters.queued.get().saturating_sub(done)
    }

    /// Traces that were lost before their measurements could count.
    pub(crate) fn lost(&self) -> u64 {
        let counters = &self.pool.intake.counters;
        let before_workers = [
            &counters.too_many_open,
            &counters.queue_full,
            &counters.unfinished,
            &counters.lost_to_panic,
        ];
        (before_workers
            .into_iter()
            .chain([&self.lost_to_panic, &self.withheld]))
        .map(Counter::get)
        .sum()
    }

    /// Waits until the traces queued so far have reached the outputs. Returns how many had not by the
    /// deadline.
    pub(crate) fn drain(&self, deadline: Instant) -> u64 {
        let intake = &self.pool.intake;
        let wait = |done: &dyn Fn() -> bool| {
            while !done() && !intake.queue.is_closed() && Instant::now() < deadline {
                intake.queue.wake();
                std::thread::sleep(POLL);
            }
        };
        let queued = intake.counters.queued.get();
        wait(&|| self.done() >= queued);
        // Later traces may have overtaken one that a slow worker still has.
        for worker in &self.progress {
            let taken = worker.taken.get();
            wait(&|| worker.done.get() >= taken);
        }
        queued.saturating_sub(self.done())
    }
}
