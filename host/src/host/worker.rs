//! Workers: from the queue, through the plugins, to every output.

use std::sync::Arc;

use super::pipeline::Pipeline;
use super::router::Router;
use super::sample_marks;
use super::work_queue::{Progress, WorkQueue};
use crate::Error;
use crate::metrics::LabelValues;
use crate::model::{SpanRef, Trace};
use crate::plugin::Chain;
use crate::record::{Job, SlotPool};
use crate::support::thread;
use crate::tensor::Tensor;

struct Worker<'a> {
    pipeline: &'a Pipeline,
    queue: &'a WorkQueue,
    plugins: Chain,
    router: Router<'a>,
    label_values: LabelValues,
}

pub(super) fn start(pipeline: &Arc<Pipeline>) -> Result<(), Error> {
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

impl Worker<'_> {
    fn run(mut self, progress: &Progress) {
        let (recorder, pool) = (&self.pipeline.recorder, &self.queue.pool);
        let intake = &pool.intake;
        // Every trace passes through this one, and leaves its buffers to the next.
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
        // It has the next job in hand as well, whose memory is fetched while the plugins run.
        let mut next = None;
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
            // Its tensors and origins give their memory back to the budgets.
            trace.clear();
            progress.done.increment();
        }
    }

    fn process(&mut self, trace: &mut Trace) {
        let Pipeline {
            counters, recorder, ..
        } = self.pipeline;
        let (keep, measured_only) = (recorder.sampler.keep(), trace.sampling.measured_only);
        if trace.discarded {
            return counters.discarded.add((!measured_only).into());
        }
        trace.tensors_mut().iter_mut().for_each(Tensor::examine);
        let is_selective = trace.sampling.tentative || trace.sampling.sample.is_some();
        let mut kept_for = (is_selective && !measured_only)
            .then(|| keep.reason(trace))
            .flatten();
        let mut is_sampled = !trace.sampling.tentative || kept_for.is_some();
        // Of a span from elsewhere, only a plugin can tell when its first token came.
        let is_from_elsewhere = trace.sampling.imported || recorder.intake.joiner.get().is_some();
        let may_be_kept_later =
            !measured_only && is_from_elsewhere && keep.first_token_slower_than.is_some();
        if !is_sampled && !measured_only && !may_be_kept_later {
            match &recorder.measured {
                None => return counters.not_kept.increment(),
                // `collect` and `convert` wait for room in this queue only, so the other could drop it.
                Some(_) if trace.sampling.imported => {}
                Some(pool) => {
                    counters.not_kept.increment();
                    return hand_over(trace, pool);
                }
            }
        }
        if lacks_usage(trace) {
            counters.without_usage.increment();
        }
        if is_sampled || self.router.takes_all() {
            trace.number_requests(|| counters.requests.next());
        }
        self.plugins.follow(&self.pipeline.plugins.load());
        match self.plugins.run(trace) {
            Ok(true) => {}
            Ok(false) => self.queue.missed_by_plugin.increment(),
            Err(_) => return self.queue.withheld.increment(),
        }
        if let Some(metrics) = &self.pipeline.metrics {
            metrics.record(trace, &mut self.label_values);
        }
        if !is_sampled && may_be_kept_later && keep.has_slow_first_token(trace) {
            (is_sampled, kept_for) = (true, Some("first_token_slower_than"));
            trace.number_requests(|| counters.requests.next());
        }
        match (is_sampled, trace.discarded) {
            (false, _) if !measured_only => counters.not_kept.increment(),
            (true, true) => counters.discarded.increment(),
            (true, false) if trace.partial.is_some() => counters.partial.increment(),
            _ => {}
        }
        if !trace.discarded {
            let is_marked = sample_marks::write(trace, kept_for);
            self.router.send(trace, is_sampled, is_marked);
        }
    }
}

/// Leaves a trace that no rule has kept to the workers that only measure, so that its plugins take
/// no time from sampled traces.
fn hand_over(trace: &mut Trace, pool: &SlotPool) {
    trace.remove_content();
    trace.sampling.measured_only = true;
    let trace = trace.take();
    let weight = trace.footprint();
    pool.intake.submit_whole(trace, weight);
}

/// Whether an LLM responded and nobody said how many tokens that took.
fn lacks_usage(trace: &Trace) -> bool {
    let has_usage = |span: SpanRef<'_>| span.facts().has_prefix("llm.usage.");
    let responded =
        |span: SpanRef<'_>| !span.failed() && span.facts().get("llm.operation").is_some();
    !trace.spans().any(has_usage) && trace.spans().any(responded)
}
