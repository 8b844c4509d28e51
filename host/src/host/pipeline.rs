//! What the host's threads share: the recorder, the plugins, the outputs and the counters.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::counters::{CollectCounters, Reported, WorkerCounters};
use super::work_queue::WorkQueue;
use crate::config::{self, Config, SpanLimits};
use crate::gather::Room;
use crate::metrics::Metrics;
use crate::output::OutputQueue;
use crate::plugin::Current;
use crate::record::{Recorder, SlotPool};
use crate::support::counter::ByReason;

/// How often a flush or a shutdown looks whether it is done.
pub(super) const POLL: Duration = Duration::from_millis(1);
/// The most that a source which waits for room hands in at once.
const MAX_ROUND_BYTES: usize = 8 << 20;
/// Plugins add to a trace, so it must fit this many times in an output's queue.
const GROWTH: usize = 4;

pub(super) struct Pipeline {
    pub(super) recorder: Arc<Recorder>,
    pub(super) plugins: Current,
    pub(super) outputs: Vec<Output>,
    pub(super) span_limits: Option<SpanLimits>,
    pub(super) counters: WorkerCounters,
    pub(super) collect: CollectCounters,
    pub(super) untraced_streams: ByReason,
    pub(super) reported: Reported,
    /// Absent while metrics are off.
    pub(super) metrics: Option<Arc<Metrics>>,
    /// The queues of the recorder's two pools.
    pub(super) traced: WorkQueue,
    pub(super) measured: Option<WorkQueue>,
}

pub(super) struct Output {
    pub(super) queue: Arc<OutputQueue>,
    pub(super) settings: config::Output,
}

impl Pipeline {
    pub(super) fn new(
        recorder: Arc<Recorder>,
        plugins: Current,
        outputs: Vec<Arc<OutputQueue>>,
        metrics: Option<Arc<Metrics>>,
        config: &Config,
    ) -> Self {
        let work_queue = |pool: &Arc<SlotPool>| WorkQueue::new(pool.clone(), config.queue.workers);
        let output = |queue: Arc<OutputQueue>| Output {
            settings: config.outputs.get(&queue.name).cloned().unwrap_or_default(),
            queue,
        };
        Self {
            traced: work_queue(&recorder.traced),
            measured: recorder.measured.as_ref().map(work_queue),
            recorder,
            plugins,
            metrics,
            outputs: outputs.into_iter().map(output).collect(),
            span_limits: Some(config.span_limits.clone())
                .filter(|set| *set != SpanLimits::default()),
            counters: WorkerCounters::default(),
            collect: CollectCounters::new(config.collect.max_size.0),
            untraced_streams: ByReason::default(),
            reported: Reported::default(),
        }
    }

    fn work_queues(&self) -> impl Iterator<Item = &WorkQueue> {
        std::iter::once(&self.traced).chain(&self.measured)
    }

    pub(super) fn output_queues(&self) -> impl Iterator<Item = &OutputQueue> {
        self.outputs.iter().map(|output| &*output.queue)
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
        self.output_queues().fold(first, |room, output| {
            let mut next = output.room();
            next.bytes /= GROWTH;
            room.min(next)
        })
    }

    /// Waits until what is queued now has reached the outputs, and returns how much has not.
    pub(super) fn drain(&self, deadline: Instant) -> u64 {
        self.work_queues().map(|queue| queue.drain(deadline)).sum()
    }

    /// Ends the workers and the joiner.
    pub(super) fn stop(&self) {
        self.recorder
            .pools()
            .for_each(|pool| pool.intake.queue.close());
        if let Some(joiner) = self.recorder.intake.joiner.get() {
            joiner.close();
        }
    }

    pub(super) fn is_stopped(&self) -> bool {
        self.recorder.intake.queue.is_closed()
    }
}
