//! Workers: from the queue, through the plugins, to every output.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use crossbeam_channel::Receiver;

use super::housekeeper::Reported;
use super::limits;
use super::stats::CollectCounters;
use crate::Error;
use crate::config::{Config, SpanLimits};
use crate::model::{Span, Trace};
use crate::output::{self, Lane};
use crate::plugin::{Chain, Current};
use crate::record::{Job, Recorder};
use crate::support::counter::Counter;
use crate::support::thread;

/// How often a flush or a shutdown looks whether it is done.
pub(super) const POLL: Duration = Duration::from_millis(1);
/// A worker that has run out of work naps a few times before it blocks. Waking a blocked thread
/// would cost the request a system call, several times the cost of recording it. Shorter naps add
/// latency too, since each awakening takes a core and its caches from the requests.
const NAP: Duration = Duration::from_millis(5);
const NAPS_BEFORE_BLOCKING: u32 = 8;

pub(super) struct Pipeline {
    pub(super) recorder: Arc<Recorder>,
    pub(super) plugins: Current,
    pub(super) lanes: Vec<Arc<Lane>>,
    pub(super) counters: Counters,
    pub(super) collect: CollectCounters,
    pub(super) reported: Reported,
    span_limits: Option<SpanLimits>,
    progress: Vec<Progress>,
    stopped: AtomicBool,
}

#[derive(Default)]
pub(super) struct Counters {
    /// Tentative traces that no keep rule kept.
    pub(super) not_kept: Counter,
    pub(super) withheld: Counter,
    pub(super) lost_to_panic: Counter,
    pub(super) partial: Counter,
    pub(super) without_usage: Counter,
    /// The last `request.number`.
    requests: Counter,
}

/// One worker's.
#[derive(Default)]
struct Progress {
    taken: Counter,
    done: Counter,
}

impl Pipeline {
    pub(super) fn start(
        recorder: Arc<Recorder>,
        jobs: &Receiver<Job>,
        plugins: Current,
        lanes: Vec<Arc<Lane>>,
        config: &Config,
    ) -> Result<Arc<Self>, Error> {
        let workers = config.queue.workers;
        let pipeline = Arc::new(Self {
            span_limits: Some(config.span_limits.clone())
                .filter(|set| *set != SpanLimits::default()),
            recorder,
            plugins,
            lanes,
            counters: Counters::default(),
            collect: CollectCounters::new(config.collect.max_size.0),
            reported: Reported::default(),
            progress: (0..workers).map(|_| Progress::default()).collect(),
            stopped: AtomicBool::new(false),
        });
        for worker in 0..workers {
            let (pipeline, jobs) = (pipeline.clone(), jobs.clone());
            thread::spawn("worker", move || {
                pipeline.work(&jobs, &pipeline.progress[worker])
            })?;
        }
        Ok(pipeline)
    }

    fn work(&self, jobs: &Receiver<Job>, progress: &Progress) {
        let mut chain = Chain::new(self.plugins.load_full());
        let intake = &self.recorder.intake;
        while !self.is_stopped() {
            let trace = match next(jobs).unwrap_or(Job::Stop) {
                Job::Stop => return,
                Job::Early(work) => {
                    intake.contain(work);
                    continue;
                }
                Job::Whole(trace, weight) => {
                    progress.taken.increment();
                    intake.queue_budget.give_back(weight);
                    Some(*trace)
                }
                Job::Recorded(slot, weight) => {
                    progress.taken.increment();
                    self.recorder.finish(slot, weight)
                }
            };
            let process = |trace| intake.contain(|| self.process(trace, &mut chain));
            if trace.and_then(process).is_none() {
                self.counters.lost_to_panic.increment();
            }
            progress.done.increment();
        }
    }

    fn process(&self, mut trace: Trace, chain: &mut Chain) {
        trace.examine_tensors();
        if trace.ticket.tentative && !self.recorder.sampler.keep.keeps(&trace) {
            return self.counters.not_kept.increment();
        }
        self.counters.partial.add(trace.partial.is_some().into());
        self.counters.without_usage.add(lacks_usage(&trace).into());
        trace.number_requests(|| self.counters.requests.next());
        chain.follow(&self.plugins.load());
        let Some(mut trace) = chain.run(trace) else {
            return self.counters.withheld.increment();
        };
        if let Some(limits) = &self.span_limits {
            (trace.spans.iter_mut()).for_each(|span| limits::apply(limits, span));
        }
        output::distribute(trace, &self.lanes);
    }

    /// Traces that workers have finished with.
    pub(super) fn done(&self) -> u64 {
        self.progress.iter().map(|worker| worker.done.get()).sum()
    }

    pub(super) fn is_busy(&self) -> bool {
        self.done() < self.recorder.intake.counters.queued.get()
    }

    /// Waits until what is queued now has reached the outputs, and returns how much has not.
    pub(super) fn drain(&self, deadline: Instant) -> u64 {
        let wait = |done: &dyn Fn() -> bool| {
            while !done() && !self.is_stopped() && Instant::now() < deadline {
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

    pub(super) fn stop(&self) {
        self.stopped.store(true, Relaxed);
    }

    pub(super) fn is_stopped(&self) -> bool {
        self.stopped.load(Relaxed)
    }
}

/// There is nothing only if no sender is left.
pub(super) fn next<T>(queue: &Receiver<T>) -> Option<T> {
    poll(queue).or_else(|| queue.recv().ok())
}

pub(super) fn poll<T>(queue: &Receiver<T>) -> Option<T> {
    (0..NAPS_BEFORE_BLOCKING).find_map(|_| {
        let found = queue.try_recv().ok();
        if found.is_none() {
            std::thread::sleep(NAP);
        }
        found
    })
}

/// Whether an LLM answered and nobody said how many tokens that took.
fn lacks_usage(trace: &Trace) -> bool {
    let answered = |span: &Span| !span.failed() && span.facts.get("llm.operation").is_some();
    trace.spans.iter().any(answered)
        && !trace.spans.iter().any(|s| s.facts.has_prefix("llm.usage."))
}
