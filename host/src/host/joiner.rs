//! Joins the spans of an SDK in this process, and those recorded here, into one trace for each id.
//!
//! It exists once a span processor does. From then on every recorded trace passes through it, and
//! it is what counts a trace as sampled.

use std::sync::Arc;
use std::time::{Duration, Instant};

use crossbeam_channel::{Receiver, RecvTimeoutError};

use super::Stats;
use super::worker::{self, Pipeline};
use crate::Error;
use crate::config::{self, Config, Time};
use crate::gather::Gathering;
use crate::model::{Span, Trace, TraceId};
use crate::record::{Part, Recorder};
use crate::sampling::Ticket;
use crate::support::thread;

const TICK: Duration = Duration::from_millis(50);
/// A request is a start and an end for each of several spans, and a part of the queue is kept free.
const PARTS_PER_TRACE: usize = 16;
/// Their queue takes its memory at once.
const MAX_PARTS: usize = 1 << 20;
/// A recorded trace that is too old must be cut first, so that the cut finds the rest still here.
const AGE_MARGIN: Duration = Duration::from_secs(2);

struct Joiner {
    recorder: Arc<Recorder>,
    gathering: Gathering,
    max_weight: usize,
}

/// Does nothing if there is one already.
pub(super) fn start(pipeline: &Arc<Pipeline>, config: &Config) -> Result<(), Error> {
    let capacity = MAX_PARTS.min(config.queue.max_traces * PARTS_PER_TRACE);
    let (sender, parts) = crossbeam_channel::bounded(capacity);
    let joiner = Joiner {
        recorder: pipeline.recorder.clone(),
        max_weight: config.collect.max_size.0,
        gathering: Gathering::new(config::Collect {
            max_wait: Time(config.record.max_trace_age.0.saturating_add(AGE_MARGIN)),
            ..config.collect.clone()
        }),
    };
    let own = pipeline.clone();
    thread::spawn("join", move || joiner.run(&parts, &own))?;
    // Otherwise the sender is dropped, and that ends the thread.
    drop(pipeline.recorder.intake.joiner.set(sender));
    Ok(())
}

/// Waits until the joiner, if there is one, has queued the traces that are complete now. With a
/// reason to `cut`, it queues the others too. Out of time, this returns how many it may still have.
pub(super) fn flush(pipeline: &Pipeline, cut: Option<&'static str>, deadline: Instant) -> u64 {
    let Some(joiner) = pipeline.recorder.intake.joiner.get() else {
        return 0;
    };
    let (done, wait) = crossbeam_channel::bounded(1);
    let late = match joiner.send_deadline(Part::Flush(cut, deadline, done), deadline) {
        Ok(()) => wait.recv_deadline(deadline) == Err(RecvTimeoutError::Timeout),
        Err(error) => error.is_timeout(),
    };
    match late && !pipeline.is_stopped() {
        true => Stats::of(pipeline).open + joiner.len() as u64,
        false => 0,
    }
}

/// Lets the joiner see that the pipeline has stopped.
pub(super) fn wake(pipeline: &Pipeline) {
    flush(pipeline, None, Instant::now());
}

impl Joiner {
    fn run(mut self, parts: &Receiver<Part>, pipeline: &Pipeline) {
        let intake = &pipeline.recorder.intake;
        let mut next_release = Instant::now();
        while !pipeline.is_stopped() {
            let part = match self.gathering.is_empty() {
                true => worker::next(parts).ok_or(RecvTimeoutError::Disconnected),
                false => worker::poll(parts).map_or_else(|| parts.recv_timeout(TICK), Ok),
            };
            match part {
                Ok(part) => _ = intake.contain(|| self.take(part)),
                Err(RecvTimeoutError::Timeout) => {}
                Err(RecvTimeoutError::Disconnected) => return,
            }
            if Instant::now() >= next_release {
                intake.contain(|| self.release(None, false));
                next_release = Instant::now() + TICK;
            }
        }
    }

    fn take(&mut self, part: Part) {
        match part {
            Part::Started(id) => self.counting(id, |gathering| gathering.start(id)),
            Part::Recorded(slot, weight) => {
                if let Some(trace) = self.recorder.finish(slot, weight) {
                    self.end(trace.id, trace.spans, trace.ticket, Some(trace.wall_offset));
                }
            }
            Part::Foreign(foreign, weight) => {
                let intake = &self.recorder.intake;
                intake.queue_budget.give_back(weight);
                let ticket = Ticket {
                    tentative: !foreign.sampled,
                    log_frequency: self.recorder.sampler.settings(None).log_frequency,
                    ..Ticket::default()
                };
                let spans = Vec::from_iter(intake.contain(foreign.span).flatten());
                self.end(foreign.trace_id, spans, ticket, None);
            }
            Part::Flush(cut, deadline, done) => {
                while !self.release(cut, Instant::now() >= deadline) {
                    std::thread::sleep(worker::POLL);
                }
                drop(done);
            }
        }
    }

    fn end(&mut self, id: TraceId, spans: Vec<Span>, ticket: Ticket, wall_offset: Option<i64>) {
        let count = spans.len() as u64;
        let end = |gathering: &mut Gathering| gathering.end(id, spans, ticket, wall_offset);
        if self.counting(id, end).is_err() {
            self.recorder.intake.counters.dropped_spans.add(count);
        }
    }

    /// Counts the trace if `change` begins it.
    fn counting<T>(&mut self, id: TraceId, change: impl FnOnce(&mut Gathering) -> T) -> T {
        let held = self.gathering.holds(id);
        let result = change(&mut self.gathering);
        if !held && self.gathering.holds(id) {
            self.recorder.intake.counters.sampled.increment();
        }
        result
    }

    /// Queues the traces that are due, and says whether that was all of them. Those for which the
    /// queue has no room wait here, unless this is their `last_chance`.
    fn release(&mut self, cut: Option<&'static str>, last_chance: bool) -> bool {
        let intake = &self.recorder.intake;
        let mut room = intake.queue.capacity().unwrap_or(0) - intake.queue.len();
        let (mut bytes, mut is_first, mut all) =
            (intake.queue_budget.left(), intake.queue.is_empty(), true);
        let due = self.gathering.take_due(self.max_weight, cut, |weight| {
            // One that can never fit must not hold up the rest, so it goes on to be refused.
            all &= (room > 0 && weight <= bytes) || is_first || last_chance;
            (room, bytes, is_first) = (room.saturating_sub(1), bytes.saturating_sub(weight), false);
            all
        });
        for (id, due) in due {
            match intake.contain(|| due.into_trace(id).map(marked)) {
                Some(Some(trace)) => intake.submit_whole(trace),
                Some(None) => intake.counters.unfinished.increment(),
                None => intake.counters.lost_to_panic.increment(),
            }
        }
        all
    }
}

fn marked(mut trace: Trace) -> Trace {
    if let Some(reason @ ("age" | "size" | "shutdown")) = trace.partial {
        trace.mark_partial(reason);
    }
    trace
}
