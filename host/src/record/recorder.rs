//! What every request starts from: the sampler, and the pools of slots.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use arc_swap::ArcSwap;

use super::in_flight::InFlight;
use super::intake::Intake;
use super::pool::SlotPool;
use super::slot::Slot;
use crate::config::{self, Config};
use crate::model::{Origin, Trace};
use crate::sampling::Sampler;
use crate::support::fork::Process;

/// The state that all tracers of a host share. It samples each request and gives it a slot from one of two
/// pools.
pub(crate) struct Recorder {
    pub(crate) sampler: Sampler,
    /// The intake of the `traced` pool.
    pub(crate) intake: Arc<Intake>,
    /// For the requests that are sampled, or that the keep rules will judge.
    pub(crate) traced: Arc<SlotPool>,
    /// For unsampled requests, if they are measured. They have their own pool, queue and workers, so they
    /// never displace a sampled request.
    pub(crate) measured: Option<Arc<SlotPool>>,
    /// Whether requests are measured while their level is OFF.
    pub(super) measures_while_off: bool,
    pub(crate) in_flight: InFlight,
    pub(crate) limits: config::Record,
    pub(crate) origin: ArcSwap<Origin>,
    pub(super) closed: AtomicBool,
    /// A request brought a context while the level was OFF.
    pub(crate) ignored_context: AtomicBool,
    pub(crate) process: Process,
    pub(crate) forked: OnceLock<Box<FindForked>>,
}

/// Gives the recorder of a forked child.
type FindForked = dyn Fn() -> Option<Arc<Recorder>> + Send + Sync;

impl Recorder {
    pub(crate) fn new(config: &Config, sampler: Sampler, origin: Origin) -> Arc<Self> {
        // The first reading calibrates the clock, which no request should wait for.
        super::synchronize();
        super::random::seed();
        let traced = SlotPool::new(config);
        Arc::new(Self {
            sampler,
            intake: traced.intake.clone(),
            traced,
            measured: config.needs_every_request().then(|| SlotPool::new(config)),
            measures_while_off: !config.process.is_sdk_disabled,
            in_flight: InFlight::default(),
            limits: config.record.clone(),
            origin: ArcSwap::from_pointee(origin),
            closed: AtomicBool::new(false),
            ignored_context: AtomicBool::new(false),
            process: Process::current(),
            forked: OnceLock::new(),
        })
    }

    pub(crate) fn is_closed(&self) -> bool {
        self.closed.load(Relaxed)
    }

    pub(crate) fn pools(&self) -> impl Iterator<Item = &Arc<SlotPool>> {
        std::iter::once(&self.traced).chain(&self.measured)
    }

    /// Decodes a dequeued slot of `pool` into `trace`, and frees it. It fails only after a panic.
    pub(crate) fn finish(&self, pool: &SlotPool, slot: Arc<Slot>, trace: &mut Trace) -> Option<()> {
        let result = super::decode::decode(&slot, self, trace);
        pool.release_dequeued(slot);
        result
    }

    /// Queues a trace that was recorded elsewhere. The caller must make sure that the queue has room.
    pub(crate) fn import(&self, mut trace: Trace) {
        trace.sampling.imported = true;
        trace.sampling.tentative = self.sampler.keep().is_set();
        trace.sampling.log_frequency = self.sampler.settings(None).log_frequency;
        self.intake.counters.sampled.increment();
        self.intake.submit_whole(trace, 0);
    }

    /// Seals and queues the traces that have been open for too long.
    pub(crate) fn expire(&self) {
        for pool in self.pools() {
            pool.seal_older_than(self.limits.max_trace_age.0, "age", |_| ());
        }
    }

    /// Records nothing more, and queues the traces that are open. `make_room` is called before
    /// each of them is queued.
    pub(crate) fn close(&self, make_room: impl Fn(&Intake)) {
        self.closed.store(true, Relaxed);
        for pool in self.pools() {
            pool.seal_older_than(Duration::ZERO, "shutdown", &make_room);
        }
    }
}
