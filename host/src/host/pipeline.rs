//! What the host's threads share: the recorder, the plugins, the outputs and the counters.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::counters::{CollectCounters, Reported, WorkerCounters};
use crate::config::{Config, SpanLimits};
use crate::gather::Room;
use crate::output::OutputQueue;
use crate::plugin::Current;
use crate::record::Recorder;
use crate::support::counter::Counter;

/// How often a flush or a shutdown looks whether it is done.
pub(super) const POLL: Duration = Duration::from_millis(1);
/// The most that a source which waits for room hands in at once.
const MAX_ROUND_BYTES: usize = 8 << 20;
/// Plugins add to a trace, so it must fit this many times in an output's queue.
const GROWTH: usize = 4;

pub(super) struct Pipeline {
    pub(super) recorder: Arc<Recorder>,
    pub(super) plugins: Current,
    pub(super) outputs: Vec<Arc<OutputQueue>>,
    pub(super) span_limits: Option<SpanLimits>,
    pub(super) counters: WorkerCounters,
    pub(super) collect: CollectCounters,
    pub(super) reported: Reported,
    /// One for each worker.
    pub(super) progress: Vec<Progress>,
}

/// How many traces a worker has taken from the queue, and how many it has finished.
#[derive(Default)]
pub(super) struct Progress {
    pub(super) taken: Counter,
    pub(super) done: Counter,
}

impl Pipeline {
    pub(super) fn new(
        recorder: Arc<Recorder>,
        plugins: Current,
        outputs: Vec<Arc<OutputQueue>>,
        config: &Config,
    ) -> Self {
        Self {
            recorder,
            plugins,
            outputs,
            span_limits: Some(config.span_limits.clone())
                .filter(|set| *set != SpanLimits::default()),
            counters: WorkerCounters::default(),
            collect: CollectCounters::new(config.collect.max_size.0),
            reported: Reported::default(),
            progress: (0..config.queue.workers)
                .map(|_| Progress::default())
                .collect(),
        }
    }

    /// Traces that workers have finished with.
    pub(super) fn done(&self) -> u64 {
        self.progress.iter().map(|worker| worker.done.get()).sum()
    }

    /// Traces that wait for a worker, or are with one.
    pub(super) fn backlog(&self) -> u64 {
        let done = self.done();
        self.recorder
            .intake
            .counters
            .queued
            .get()
            .saturating_sub(done)
    }

    /// In the workers' queue. This is all that live traffic waits for, since one slow output must
    /// not hold up the others.
    pub(super) fn queue_room(&self) -> Room {
        let intake = &self.recorder.intake;
        Room {
            traces: intake.queue.room(),
            bytes: intake.queue_budget.left(),
            is_idle: intake.queue.len() == 0,
            ..Room::UNLIMITED
        }
    }

    /// In every queue on the way, for a source that must lose nothing.
    pub(super) fn room(&self) -> Room {
        let first = Room {
            round_bytes: MAX_ROUND_BYTES,
            ..self.queue_room()
        };
        self.outputs.iter().fold(first, |room, output| {
            let mut next = output.room();
            next.bytes /= GROWTH;
            room.min(next)
        })
    }

    /// Waits until what is queued now has reached the outputs, and returns how much has not.
    pub(super) fn drain(&self, deadline: Instant) -> u64 {
        let wait = |done: &dyn Fn() -> bool| {
            while !done() && !self.is_stopped() && Instant::now() < deadline {
                self.recorder.intake.queue.wake();
                std::thread::sleep(POLL);
            }
        };
        let queued = self.recorder.intake.counters.queued.get();
        wait(&|| self.done() >= queued);
        // Later traces may have overtaken one that a slow worker still has.
        for worker in &self.progress {
            let taken = worker.taken.get();
            wait(&|| worker.done.get() >= taken);
        }
        queued.saturating_sub(self.done())
    }

    /// Ends the workers and the joiner.
    pub(super) fn stop(&self) {
        let intake = &self.recorder.intake;
        intake.queue.close();
        if let Some(joiner) = intake.joiner.get() {
            joiner.close();
        }
    }

    pub(super) fn is_stopped(&self) -> bool {
        self.recorder.intake.queue.is_closed()
    }
}
