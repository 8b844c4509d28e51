//! Workers: from the queue, through the plugins, to every output.

use std::sync::Arc;

use super::pipeline::{Pipeline, Progress};
use super::span_limits;
use crate::Error;
use crate::model::{SpanRef, Trace};
use crate::output::FanOut;
use crate::plugin::Chain;
use crate::record::Job;
use crate::support::thread;
use crate::tensor::Tensor;

struct Worker<'a> {
    pipeline: &'a Pipeline,
    plugins: Chain,
    outputs: FanOut,
}

pub(super) fn start(pipeline: &Arc<Pipeline>) -> Result<(), Error> {
    for index in 0..pipeline.progress.len() {
        let pipeline = pipeline.clone();
        thread::spawn("worker", move || {
            let worker = Worker {
                pipeline: &pipeline,
                plugins: Chain::new(pipeline.plugins.load_full()),
                outputs: FanOut::new(pipeline.outputs.clone()),
            };
            worker.run(&pipeline.progress[index]);
        })?;
    }
    Ok(())
}

impl Worker<'_> {
    fn run(mut self, progress: &Progress) {
        let recorder = &self.pipeline.recorder;
        let intake = &recorder.intake;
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
                recorder.note_dequeued(weight);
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
                Job::Recorded(slot, _) => recorder.finish(slot, &mut trace),
            };
            if let Some(slot) = next_slot {
                slot.prefetch_buffer();
            }
            if filled
                .and_then(|()| intake.contain(|| self.process(&mut trace)))
                .is_none()
            {
                self.pipeline.counters.lost_to_panic.increment();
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
        trace.tensors_mut().iter_mut().for_each(Tensor::examine);
        if trace.sampling.tentative && !recorder.sampler.keep.keeps(trace) {
            return counters.not_kept.increment();
        }
        if trace.partial.is_some() {
            counters.partial.increment();
        }
        if lacks_usage(trace) {
            counters.without_usage.increment();
        }
        trace.number_requests(|| counters.requests.next());
        self.plugins.follow(&self.pipeline.plugins.load());
        if self.plugins.run(trace).is_err() {
            return counters.withheld.increment();
        }
        if let Some(limits) = &self.pipeline.span_limits {
            span_limits::apply(limits, trace);
        }
        self.outputs.send(trace);
    }
}

/// Whether an LLM responded and nobody said how many tokens that took.
fn lacks_usage(trace: &Trace) -> bool {
    let has_usage = |span: SpanRef<'_>| span.facts().has_prefix("llm.usage.");
    let responded =
        |span: SpanRef<'_>| !span.failed() && span.facts().get("llm.operation").is_some();
    !trace.spans().any(has_usage) && trace.spans().any(responded)
}
