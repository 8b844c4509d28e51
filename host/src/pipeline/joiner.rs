//! Joins the spans of an SDK in this process, and those recorded here, into one trace for each id.
//!
//! The joiner starts with the first span processor. From then on every recorded trace passes through it,
//! and the joiner counts traces as sampled.

use std::sync::Arc;
use std::time::{Duration, Instant};

use crossbeam_channel::RecvTimeoutError;

use super::stats::Stats;
use super::{POLL, Pipeline};
use crate::Error;
use crate::config::{self, Config, Time};
use crate::model::{SamplingDecision, Trace, TraceId};
use crate::output::Capacity;
use crate::pipeline::gather::Gathering;
use crate::record::JoinMessage;
use crate::support::polled_queue::PolledQueue;
use crate::support::thread;

const TICK: Duration = Duration::from_millis(50);
/// Queue entries per trace: each of its spans sends a start and an end, and part of the queue is kept free.
const PARTS_PER_TRACE: usize = 16;
/// Caps the joiner's queue, which allocates all of its memory up front.
const MAX_PARTS: usize = 1 << 20;
/// The joiner waits this much longer than `record.max_trace_age`, so that an expired recorded part arrives
/// before the rest of its trace is released.
const AGE_MARGIN: Duration = Duration::from_secs(2);

struct Joiner {
    pipeline: Arc<Pipeline>,
    gathering: Gathering,
    max_bytes: usize,
    scratch: Trace,
}

/// Starts the joiner's thread. Does nothing if a joiner is already running.
pub(crate) fn start(pipeline: &Arc<Pipeline>, config: &Config) -> Result<(), Error> {
    let capacity = MAX_PARTS.min(config.queue.max_traces * PARTS_PER_TRACE);
    let max_bytes = config.max_waiting_bytes();
    let joiner = Joiner {
        pipeline: pipeline.clone(),
        max_bytes: config.collect.max_size.0,
        gathering: Gathering::new(config::Collect {
            max_wait: Time(config.record.max_trace_age.0.saturating_add(AGE_MARGIN)),
            ..config.collect.clone()
        }),
        scratch: Trace::default(),
    };
    // The queue is made by the thread, so that there is never one without a consumer.
    let own = pipeline.clone();
    thread::spawn("join", move || {
        let queue = &own.recorder.intake.joiner;
        if queue.set(PolledQueue::new(capacity, max_bytes)).is_ok() {
            joiner.run(queue.wait());
        }
    })?;
    pipeline.recorder.intake.joiner.wait();
    Ok(())
}

/// Waits until the joiner, if any, has queued all complete traces. With a `forced` reason, it queues
/// incomplete traces too. Returns an upper bound on the traces left at the deadline, or 0 if it finished.
pub(crate) fn flush(pipeline: &Pipeline, forced: Option<&'static str>, deadline: Instant) -> u64 {
    let Some(joiner) = pipeline.recorder.intake.joiner.get() else {
        return 0;
    };
    let (done, wait) = crossbeam_channel::bounded(1);
    let mut message = JoinMessage::Flush(forced, deadline, done);
    let is_late = loop {
        let pushed = joiner.push(message);
        joiner.wake();
        if joiner.is_closed() {
            // The message may have come after the queue was emptied.
            joiner.close();
        }
        match pushed {
            Ok(()) => break wait.recv_deadline(deadline) == Err(RecvTimeoutError::Timeout),
            Err(_) if pipeline.is_stopped() || Instant::now() >= deadline => break true,
            Err(refused) => message = refused,
        }
        std::thread::sleep(POLL);
    };
    match is_late && !pipeline.is_stopped() {
        true => Stats::of(pipeline).open + joiner.len() as u64,
        false => 0,
    }
}

impl Joiner {
    fn run(mut self, messages: &PolledQueue<JoinMessage>) {
        let intake = self.pipeline.recorder.intake.clone();
        let mut next_release = Instant::now();
        while !self.pipeline.is_stopped() {
            let deadline = (!self.gathering.is_empty()).then_some(next_release);
            if let Some(message) = messages.pop(deadline) {
                intake.contain(|| self.take(message));
            }
            if Instant::now() >= next_release {
                intake.contain(|| self.release(None, false));
                next_release = Instant::now() + TICK;
            }
        }
        messages.close();
    }

    fn take(&mut self, message: JoinMessage) {
        let recorder = &self.pipeline.recorder;
        match message {
            JoinMessage::Started(id) => self.counting(id, |gathering| gathering.start(id)),
            JoinMessage::Recorded(slot, weight) => {
                recorder.traced.note_dequeued(weight);
                if recorder
                    .finish(&recorder.traced, slot, &mut self.scratch)
                    .is_some()
                {
                    let part = self.scratch.take();
                    let sampling = part.sampling.clone();
                    self.end(part.id, Some(part), sampling, true);
                }
            }
            JoinMessage::SdkSpan(span, weight) => {
                recorder.intake.queue_budget.give_back(weight);
                let sampling = SamplingDecision {
                    tentative: !span.sampled,
                    log_frequency: recorder.sampler.settings(None).log_frequency,
                    ..SamplingDecision::default()
                };
                let part = recorder
                    .intake
                    .contain(|| (span.convert)(&mut self.scratch));
                self.end(span.trace_id, part.flatten(), sampling, false);
            }
            JoinMessage::Flush(forced, deadline, done) => {
                while !self.release(forced, Instant::now() >= deadline) {
                    std::thread::sleep(POLL);
                }
                drop(done);
            }
        }
    }

    fn end(
        &mut self,
        id: TraceId,
        part: Option<Trace>,
        sampling: SamplingDecision,
        recorded: bool,
    ) {
        let count = part.as_ref().map_or(0, Trace::span_count);
        let end = |gathering: &mut Gathering| gathering.end(id, part, sampling, recorded);
        if self.counting(id, end).is_err() {
            self.pipeline
                .recorder
                .intake
                .counters
                .dropped_spans
                .add(count.into());
        }
    }

    /// Applies `change`, and counts trace `id` as sampled if the change added it to the gathering.
    fn counting<T>(&mut self, id: TraceId, change: impl FnOnce(&mut Gathering) -> T) -> T {
        let held = self.gathering.holds(id);
        let result = change(&mut self.gathering);
        if !held && self.gathering.holds(id) {
            self.pipeline.recorder.intake.counters.sampled.increment();
        }
        result
    }

    /// Queues the traces that are due, and returns whether all of them fitted. Traces that do not fit stay
    /// in the gathering, unless `last_chance` is set.
    fn release(&mut self, forced: Option<&'static str>, last_chance: bool) -> bool {
        let intake = &self.pipeline.recorder.intake;
        let room = match last_chance {
            true => Capacity::UNLIMITED,
            false => self.pipeline.queue_room(),
        };
        let (due, is_all) = self.gathering.take_due(self.max_bytes, forced, room);
        if due.is_empty() {
            return is_all;
        }
        for (parts, bytes) in due {
            match intake.contain(|| parts.into_trace().map(marked)) {
                Some(Some(trace)) => intake.submit_whole(trace, bytes),
                Some(None) => intake.counters.unfinished.increment(),
                None => intake.counters.lost_to_panic.increment(),
            }
        }
        intake.queue.wake();
        is_all
    }
}

fn marked(mut trace: Trace) -> Trace {
    if let Some(reason @ ("age" | "size" | "shutdown")) = trace.partial {
        trace.mark_partial(reason);
    }
    trace
}
