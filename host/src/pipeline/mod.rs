//! From the queues, through the plugins, to the outputs: the host's threads, and what they share.

mod counters;
pub(crate) mod engine_folder;
pub(crate) mod gather;
pub(crate) mod housekeeper;
pub(crate) mod joiner;
mod kept;
pub(crate) mod prometheus;
mod recent;
mod router;
mod sample_marks;
mod span_limits;
mod stats;
pub(crate) mod uplink;
mod work_queue;
pub(crate) mod worker;

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::{Duration, Instant};

pub(crate) use self::counters::CollectCounters;
use self::counters::{Reported, WorkerCounters};
pub(crate) use self::recent::RecentTraces;
pub use self::stats::{CollectStats, OutputStats, PluginStats, Stats};
use self::work_queue::WorkQueue;
use crate::config::{self, Config, SpanLimits};
use crate::metrics::Metrics;
use crate::model::ContentFilter;
use crate::output::Capacity;
use crate::output::OutputQueue;
use crate::plugin::Current;
use crate::record::{Recorder, SlotPool};
use crate::state::{StateDir, Sweeper};
use crate::support::counter::ByReason;

/// How often a flush or a shutdown checks whether it is done.
pub(crate) const POLL: Duration = Duration::from_millis(1);
/// The most bytes that a source with backpressure submits in one round.
const MAX_ROUND_BYTES: usize = 8 << 20;
/// Plugins add to a trace, so it must fit this many times in an output's queue.
const GROWTH: usize = 4;

/// The state shared by the host's threads: the recorder, work queues, plugins, outputs and counters.
pub(crate) struct Pipeline {
    pub(crate) recorder: Arc<Recorder>,
    pub(crate) plugins: Current,
    pub(crate) outputs: Vec<Output>,
    /// Set in an engine's process, where every trace goes to the uplink and there are no plugins or
    /// outputs.
    pub(crate) uplink: Option<uplink::Uplink>,
    pub(crate) state: StateDir,
    pub(crate) sweeper: Option<Sweeper>,
    pub(crate) content_filter: ContentFilter,
    pub(crate) span_limits: Option<SpanLimits>,
    pub(crate) counters: WorkerCounters,
    kept: kept::KeptTraces,
    pub(crate) collect: CollectCounters,
    pub(crate) untraced_streams: ByReason,
    pub(crate) reported: Reported,
    pub(crate) has_reload_failed: AtomicBool,
    pub(crate) recent: RecentTraces,
    /// Absent while metrics are off.
    pub(crate) metrics: Option<Arc<Metrics>>,
    /// The queues of the recorder's two pools.
    pub(crate) traced: WorkQueue,
    pub(crate) measured: Option<WorkQueue>,
}

pub(crate) struct Output {
    pub(crate) queue: Arc<OutputQueue>,
    pub(crate) settings: config::Output,
    takes_all_requests: bool,
    is_usage_log: bool,
}

impl Pipeline {
    pub(crate) fn new(
        recorder: Arc<Recorder>,
        plugins: Current,
        outputs: Vec<Arc<OutputQueue>>,
        metrics: Option<Arc<Metrics>>,
        config: &Config,
    ) -> Self {
        let work_queue = |pool: &Arc<SlotPool>| WorkQueue::new(pool.clone(), config.queue.workers);
        let output = |queue: Arc<OutputQueue>| {
            let settings = config.outputs.get(&queue.name).cloned().unwrap_or_default();
            Output {
                takes_all_requests: settings.takes_all_requests(&queue.name),
                is_usage_log: settings.is_usage_log(&queue.name),
                settings,
                queue,
            }
        };
        Self {
            traced: work_queue(&recorder.traced),
            measured: recorder.measured.as_ref().map(work_queue),
            recorder,
            plugins,
            metrics,
            outputs: outputs.into_iter().map(output).collect(),
            uplink: None,
            state: StateDir::default(),
            sweeper: None,
            content_filter: ContentFilter::new(config),
            span_limits: Some(config.span_limits.clone())
                .filter(|set| *set != SpanLimits::default()),
            counters: WorkerCounters::default(),
            kept: kept::KeptTraces::default(),
            collect: CollectCounters::new(config.collect.max_size.0),
            untraced_streams: ByReason::default(),
            reported: Reported::default(),
            has_reload_failed: AtomicBool::new(false),
            recent: RecentTraces::new(&config.recent),
        }
    }

    fn work_queues(&self) -> impl Iterator<Item = &WorkQueue> {
        std::iter::once(&self.traced).chain(&self.measured)
    }

    pub(crate) fn output_queues(&self) -> impl Iterator<Item = &OutputQueue> {
        self.outputs.iter().map(|output| &*output.queue)
    }

    /// How many requests are known to be missing, or to lack usage, in the metrics or in an output that
    /// takes all requests.
    pub(crate) fn unmeasured(&self) -> u64 {
        if self.measured.is_none() {
            return 0;
        }
        let on_the_way = |queue: &WorkQueue| {
            queue.lost()
                + queue.missed_by_plugin.get()
                + queue.pool.intake.counters.unread_usage.get()
        };
        let dropped = |output: &Output| output.queue.counts().dropped.values().sum::<u64>();
        let taking_all = self
            .outputs
            .iter()
            .filter(|output| output.takes_all_requests);
        self.work_queues().map(on_the_way).sum::<u64>()
            + self.untraced_streams.get().values().sum::<u64>()
            + taking_all.map(dropped).max().unwrap_or(0)
    }

    /// Free capacity in the workers' queue. Live traffic waits only for this queue, so that one slow output
    /// cannot hold up the others.
    pub(crate) fn queue_room(&self) -> Capacity {
        let intake = &self.recorder.intake;
        Capacity {
            traces: intake.queue.room(),
            bytes: intake.queue_budget.left(),
            is_idle: intake.queue.len() == 0,
            ..Capacity::UNLIMITED
        }
    }

    /// Free capacity in the workers' queue and every output's queue, for a source that must not lose
    /// traces.
    pub(crate) fn room(&self) -> Capacity {
        let first = Capacity {
            round_bytes: MAX_ROUND_BYTES,
            ..self.queue_room()
        };
        self.output_queues().fold(first, |room, output| {
            let mut next = output.room();
            next.bytes /= GROWTH;
            room.min(next)
        })
    }

    /// Lets every output's queue exceed its limits by `bytes` of imported traces. `None` restores the
    /// limits.
    pub(crate) fn set_extra_room(&self, bytes: Option<usize>) {
        for queue in self.output_queues() {
            queue.set_extra_room(bytes.map(|bytes| bytes.saturating_mul(GROWTH)));
        }
    }

    /// Waits until the traces queued so far have reached the outputs. Returns how many had not by the
    /// deadline.
    pub(crate) fn drain(&self, deadline: Instant) -> u64 {
        self.work_queues().map(|queue| queue.drain(deadline)).sum()
    }

    /// Ends the workers and the joiner.
    pub(crate) fn stop(&self) {
        self.recorder
            .pools()
            .for_each(|pool| pool.intake.queue.close());
        if let Some(joiner) = self.recorder.intake.joiner.get() {
            joiner.close();
        }
    }

    pub(crate) fn is_stopped(&self) -> bool {
        self.recorder.intake.queue.is_closed()
    }
}
