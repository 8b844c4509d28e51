//! Workers: from the queue, through the plugins, to every output.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::Pipeline;
use super::router::Router;
use super::sample_marks;
use super::work_queue::{Progress, WorkQueue};
use crate::Error;
use crate::metrics::LabelValues;
use crate::model::{SPLIT, SpanRef, Trace};
use crate::plugin::Chain;
use crate::record::{Job, SlotPool};
use crate::support::thread;

/// How often a worker yields its core. A batch of traces takes milliseconds, and a request thread that
/// wakes on the same core would otherwise wait for the whole batch.
const TIME_SLICE: Duration = Duration::from_micros(100);
/// A worker stops yielding once its queue holds more than capacity divided by this, so that yielding never
/// causes drops.
const YIELDING_BACKLOG_DIVISOR: usize = 16;

struct Worker<'a> {
    pipeline: &'a Pipeline,
    queue: &'a WorkQueue,
    plugins: Chain,
    router: Router<'a>,
    label_values: LabelValues,
}

/// What becomes of a trace, as far as is known before its plugins run.
enum Judgement<'a> {
    Run(Verdict),
    /// No keep rule matched. The trace goes to the measuring pool, if there is one.
    NotKept(Option<&'a SlotPool>),
}

#[derive(Clone, Copy)]
enum Verdict {
    /// It goes to every output. `kept_for` is the keep rule that holds, if one does.
    Export { kept_for: Option<&'static str> },
    /// It goes only to the metrics, and to the outputs that take all requests.
    Measure,
    /// The trace has another tracer's spans, whose time to first token is known only after the plugins run.
    ExportIfFirstTokenIsSlow,
}

pub(crate) fn start(pipeline: &Arc<Pipeline>) -> Result<(), Error> {
    start_on(pipeline, "worker", |pipeline| Some(&pipeline.traced))?;
    start_on(pipeline, "meter", |pipeline| pipeline.measured.as_ref())
}

/// Starts the workers of the queue that `select` picks, if the pipeline has it.
fn start_on(
    pipeline: &Arc<Pipeline>,
    role: &str,
    select: fn(&Pipeline) -> Option<&WorkQueue>,
) -> Result<(), Error> {
    for index in 0..select(pipeline).map_or(0, |queue| queue.progress.len()) {
        let pipeline = pipeline.clone();
        thread::spawn(role, move || {
            let Some(queue) = select(&pipeline) else {
                return;
            };
            let worker = Worker {
                pipeline: &pipeline,
                queue,
                plugins: Chain::new(pipeline.plugins.load_full(), None),
                router: Router::new(&pipeline),
                label_values: LabelValues::default(),
            };
            worker.run(&queue.progress[index]);
        })?;
    }
    Ok(())
}

impl<'a> Worker<'a> {
    fn run(mut self, progress: &Progress) {
        let (recorder, pool) = (&self.pipeline.recorder, &self.queue.pool);
        let intake = &pool.intake;
        // Reused for every trace, to keep its allocations.
        let mut trace = Trace::default();
        let note_taken = |job: &Job| match *job {
            Job::Early(_) => {}
            Job::Whole(_, weight) => {
                progress.taken.increment();
                intake.queue_budget.give_back(weight);
            }
            Job::Recorded(_, weight) => {
                progress.taken.increment();
                pool.note_dequeued(weight);
            }
        };
        // Hold the next job too, so that its memory is prefetched while the plugins run.
        let mut next = None;
        let mut slice_began = Instant::now();
        while let Some(job) = next
            .take()
            .or_else(|| intake.queue.pop(None).inspect(note_taken))
        {
            next = intake.queue.try_pop().inspect(note_taken);
            let next_slot = next.as_ref().and_then(Job::slot);
            if let Some(slot) = next_slot {
                slot.prefetch_state();
            }
            let filled = match job {
                Job::Early(work) => {
                    intake.contain(work);
                    continue;
                }
                Job::Whole(whole, _) => intake.contain(|| trace.refill(*whole)),
                Job::Recorded(slot, _) => recorder.finish(pool, slot, &mut trace),
            };
            if let Some(slot) = next_slot {
                slot.prefetch_buffer();
            }
            if filled
                .and_then(|()| intake.contain(|| self.process(&mut trace)))
                .is_none()
            {
                self.queue.lost_to_panic.increment();
            }
            // Return the memory of the trace's tensors and origins to their budgets.
            trace.clear();
            progress.done.increment();
            if slice_began.elapsed() > TIME_SLICE {
                if (1..intake.queue.capacity() / YIELDING_BACKLOG_DIVISOR)
                    .contains(&intake.queue.len())
                {
                    std::thread::yield_now();
                }
                slice_began = Instant::now();
            }
        }
    }

    fn process(&mut self, trace: &mut Trace) {
        let counters = &self.pipeline.counters;
        // Measured-only traces are left out of the trace counters.
        let is_counted = !trace.sampling.measured_only;
        if trace.discarded {
            return counters.discarded.add(is_counted.into());
        }
        trace.examine_tensors();
        trace.adopt_parent();
        if let Some(uplink) = &self.pipeline.uplink {
            let is_of_count = self.pipeline.recorder.sampler.is_of_count(&trace.sampling);
            return uplink.send_trace(trace, is_of_count);
        }
        if trace.partial.is_some() {
            trace.inherit_owners();
        }
        let awaits_rules = is_counted && trace.sampling.tentative;
        let verdict = match self.judge(trace) {
            Judgement::Run(verdict) => verdict,
            Judgement::NotKept(measuring_pool) => {
                counters.not_kept.increment();
                self.pipeline.kept.note(trace, None);
                return measuring_pool.map_or((), |pool| hand_over(trace, pool));
            }
        };
        let Some(verdict) = self.run_plugins(trace, verdict) else {
            return self.queue.withheld.increment();
        };
        let (is_exported, kept_for) = match verdict {
            Verdict::Export { kept_for } => (true, kept_for),
            Verdict::Measure | Verdict::ExportIfFirstTokenIsSlow => (false, None),
        };
        if awaits_rules {
            self.pipeline.kept.note(trace, kept_for);
        }
        if !is_exported {
            counters.not_kept.add(is_counted.into());
        } else if trace.discarded {
            counters.discarded.increment();
        } else if trace.partial.is_some_and(|reason| reason != SPLIT) {
            counters.partial.increment();
        }
        if !trace.discarded {
            let is_marked = sample_marks::write(trace, kept_for);
            if is_exported {
                self.pipeline.recent.add(trace);
            }
            self.router.send(trace, is_exported, is_marked);
        }
    }

    /// Applies the sampling decision and the keep rules.
    fn judge(&self, trace: &Trace) -> Judgement<'a> {
        let recorder = &self.pipeline.recorder;
        let sampling = &trace.sampling;
        if sampling.measured_only {
            return Judgement::Run(Verdict::Measure);
        }
        let keep = recorder.sampler.keep();
        let is_selective = sampling.tentative || sampling.sample.is_some();
        let reason = || {
            keep.reason(trace)
                .or_else(|| self.pipeline.kept.reason(trace))
        };
        let kept_for = is_selective.then(reason).flatten();
        let is_from_elsewhere = || {
            let own = recorder.origin.load();
            sampling.imported
                || trace
                    .spans()
                    .any(|span| span.origin().scope_name != own.scope_name)
        };
        if !sampling.tentative || kept_for.is_some() {
            Judgement::Run(Verdict::Export { kept_for })
        } else if keep.first_token_slower_than.is_some() && is_from_elsewhere() {
            Judgement::Run(Verdict::ExportIfFirstTokenIsSlow)
        } else if sampling.imported && recorder.measured.is_some() {
            // Measure it here: `collect` and `convert` wait for room only in this queue, so the measuring
            // queue could drop it.
            Judgement::Run(Verdict::Measure)
        } else {
            Judgement::NotKept(recorder.measured.as_deref())
        }
    }

    /// Returns the final verdict, or nothing if a plugin has withheld the trace.
    fn run_plugins(&mut self, trace: &mut Trace, verdict: Verdict) -> Option<Verdict> {
        let Pipeline {
            counters, recorder, ..
        } = self.pipeline;
        if lacks_usage(trace) {
            counters.without_usage.increment();
        }
        if matches!(verdict, Verdict::Export { .. }) || self.router.takes_all() {
            trace.number_requests(|| counters.requests.next());
        }
        self.plugins.follow(&self.pipeline.plugins.load());
        let has_all_edits = self
            .plugins
            .run(trace, &self.pipeline.content_filter)
            .ok()?;
        self.queue.missed_by_plugin.add((!has_all_edits).into());
        if let Some(metrics) = &self.pipeline.metrics {
            metrics.record(trace, &mut self.label_values);
        }
        if matches!(verdict, Verdict::ExportIfFirstTokenIsSlow)
            && recorder.sampler.keep().has_slow_first_token(trace)
        {
            trace.number_requests(|| counters.requests.next());
            let kept_for = Some("first_token_slower_than");
            return Some(Verdict::Export { kept_for });
        }
        Some(verdict)
    }
}

/// Moves a trace that no rule kept to the measuring workers, so that running plugins on it does not delay
/// sampled traces.
fn hand_over(trace: &mut Trace, pool: &SlotPool) {
    trace.remove_sensitive();
    trace.sampling.measured_only = true;
    let trace = trace.take();
    let weight = trace.footprint();
    pool.intake.submit_whole(trace, weight);
}

/// Whether an LLM responded and no span reports token usage.
fn lacks_usage(trace: &Trace) -> bool {
    let has_usage = |span: SpanRef<'_>| span.facts().has_prefix("llm.usage.");
    let responded =
        |span: SpanRef<'_>| !span.failed() && span.facts().get("llm.operation").is_some();
    !trace.spans().any(has_usage) && trace.spans().any(responded)
}
