//! An output's queue, and its ledger: accepted = delivered + dropped + pending.

use std::collections::{BTreeMap, VecDeque};
use std::fmt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};

use super::parcel::{Form, Parcel};
use super::{Outcome, Sink, loss};
use crate::config;
use crate::support::throttle::Throttle;

/// A batch is closed at this weight, whatever its number of spans.
const MAX_BATCH_WEIGHT: usize = 2 << 20;
/// While someone waits for a flush, a failed export is tried again this soon.
const HURRIED_PAUSE: Duration = Duration::from_millis(100);

pub(crate) struct Lane {
    pub(crate) name: String,
    pub(super) form: Form,
    settings: config::Output,
    state: Mutex<State>,
    /// Wakes the output's thread.
    work: Condvar,
    /// Wakes those who wait for it.
    progress: Condvar,
    warnings: Throttle,
    /// Apart from the other warnings, which say why the queue is full and must not be crowded out.
    overflows: Throttle,
}

/// An output's counters at one moment.
#[derive(Clone, Default)]
pub(crate) struct Ledger {
    pub(crate) accepted: u64,
    pub(crate) delivered: u64,
    pub(crate) dropped: BTreeMap<&'static str, u64>,
    pub(crate) pending: u64,
    pub(crate) retries: u64,
    pub(crate) rejected_spans: u64,
}

#[derive(Default)]
struct State {
    ledger: Ledger,
    queue: VecDeque<Parcel>,
    queued_spans: usize,
    /// When the queue last stopped being empty.
    waiting_since: Option<Instant>,
    /// Of the pending traces: those queued and those being delivered.
    weight: usize,
    /// Traces that have left the queue for good.
    settled: u64,
    /// How many callers wait for a flush.
    flushing: usize,
    close_by: Option<Instant>,
    closed: bool,
}

impl Lane {
    pub(super) fn new(name: String, settings: config::Output, form: Form) -> Self {
        Self {
            name,
            form,
            settings,
            state: Mutex::default(),
            work: Condvar::new(),
            progress: Condvar::new(),
            warnings: Throttle::new(2),
            overflows: Throttle::new(1),
        }
    }

    /// Queues a trace, or counts it as dropped. It never waits.
    pub(super) fn offer(&self, parcel: Parcel) {
        let mut state = self.state.lock();
        state.ledger.accepted += 1;
        if state.close_by.is_some() {
            *state.ledger.dropped.entry(loss::SHUTDOWN).or_default() += 1;
        } else if !self.fits(&state, parcel.weight) {
            *state.ledger.dropped.entry(loss::QUEUE_FULL).or_default() += 1;
            drop(state);
            self.overflows.warn(format_args!(
                "output {}: its queue is full, so traces are dropped",
                self.name
            ));
        } else {
            state.ledger.pending += 1;
            state.weight += parcel.weight;
            state.queued_spans += parcel.spans;
            state.queue.push_back(parcel);
            if state.queue.len() == 1 {
                state.waiting_since = Some(Instant::now());
            }
            if state.queue.len() == 1 || self.batch_is_full(&state) {
                self.work.notify_one();
            }
        }
    }

    fn fits(&self, state: &State, weight: usize) -> bool {
        state.ledger.pending == 0
            || ((state.ledger.pending as usize) < self.settings.max_queue_traces
                && state.weight + weight <= self.settings.max_queue_size.0)
    }

    /// A queue that is half full does not wait for its batch either.
    fn batch_is_full(&self, state: &State) -> bool {
        state.queued_spans >= self.settings.max_batch_spans
            || state.weight >= MAX_BATCH_WEIGHT.min(self.settings.max_queue_size.0 / 2)
            || state.queue.len() >= self.settings.max_queue_traces / 2
    }

    /// How many more traces, and how much more weight, its queue can take.
    pub(crate) fn room(&self) -> (usize, usize) {
        let (state, limits) = (self.state.lock(), &self.settings);
        (
            limits
                .max_queue_traces
                .saturating_sub(state.ledger.pending as usize),
            limits.max_queue_size.0.saturating_sub(state.weight),
        )
    }

    pub(crate) fn ledger(&self) -> Ledger {
        self.state.lock().ledger.clone()
    }

    /// Starts a flush of what is pending now. Dropping the result ends it.
    pub(crate) fn flush(&self) -> Flush<'_> {
        let mut state = self.state.lock();
        state.flushing += 1;
        self.work.notify_one();
        let target = state.settled + state.ledger.pending;
        Flush { lane: self, target }
    }

    /// Takes no more traces. What is not delivered by `deadline` is dropped.
    pub(crate) fn close(&self, deadline: Instant) {
        self.state.lock().close_by.get_or_insert(deadline);
        self.work.notify_one();
    }

    /// Waits for the thread to end, and returns how many traces it did not get to.
    pub(crate) fn join(&self, deadline: Instant) -> u64 {
        let mut state = self.state.lock();
        self.progress
            .wait_while_until(&mut state, |state| !state.closed, deadline);
        state.ledger.pending + state.ledger.dropped.get(loss::SHUTDOWN).unwrap_or(&0)
    }

    /// The output's thread.
    pub(super) fn run(&self, mut sink: Box<dyn Sink>) {
        while let Some((batch, weight)) = self.next_batch() {
            let outcomes = match self.is_out_of_time() {
                true => vec![Err(loss::SHUTDOWN); batch.len()],
                // The exporter may be the embedder's own.
                false => catch_unwind(AssertUnwindSafe(|| sink.deliver(&batch, self)))
                    .unwrap_or_else(|_| {
                        self.warn(format_args!(
                            "it panicked; {} traces are dropped",
                            batch.len()
                        ));
                        vec![Err(loss::REJECTED); batch.len()]
                    }),
            };
            drop(batch);
            self.settle(&outcomes, weight);
        }
        sink.close(self);
        self.state.lock().closed = true;
        self.progress.notify_all();
    }

    fn next_batch(&self) -> Option<(Vec<Parcel>, usize)> {
        let mut state = self.state.lock();
        loop {
            let due = state
                .waiting_since
                .map(|since| since + self.settings.batch_delay.0);
            let hurried = state.flushing > 0 || state.close_by.is_some();
            match due.filter(|_| !state.queue.is_empty()) {
                None if state.close_by.is_some() => return None,
                None => self.work.wait(&mut state),
                Some(due) if hurried || self.batch_is_full(&state) || due <= Instant::now() => {
                    break;
                }
                Some(due) => drop(self.work.wait_until(&mut state, due)),
            }
        }
        let (mut batch, mut spans, mut weight) = (Vec::new(), 0, 0);
        while spans < self.settings.max_batch_spans
            && weight < MAX_BATCH_WEIGHT
            && let Some(parcel) = state.queue.pop_front()
        {
            spans += parcel.spans;
            weight += parcel.weight;
            batch.push(parcel);
        }
        state.queued_spans -= spans;
        Some((batch, weight))
    }

    fn settle(&self, outcomes: &[Outcome], weight: usize) {
        let mut state = self.state.lock();
        for outcome in outcomes {
            match outcome {
                Ok(()) => state.ledger.delivered += 1,
                Err(reason) => *state.ledger.dropped.entry(reason).or_default() += 1,
            }
        }
        state.ledger.pending -= outcomes.len() as u64;
        state.settled += outcomes.len() as u64;
        state.weight -= weight;
        self.progress.notify_all();
    }

    /// The time until shutdown gives up, once it has begun.
    pub(super) fn time_left(&self) -> Option<Duration> {
        Some(self.state.lock().close_by? - Instant::now())
    }

    fn is_out_of_time(&self) -> bool {
        self.time_left() == Some(Duration::ZERO)
    }

    /// Waits before another try, and says whether there is time for one. A pause that the
    /// receiver `asked` for is not shortened for a flush.
    pub(super) fn pause(&self, pause: Duration, asked: bool) -> bool {
        let began = Instant::now();
        let mut state = self.state.lock();
        state.ledger.retries += 1;
        loop {
            let hurried = !asked && (state.flushing > 0 || state.close_by.is_some());
            let until = began
                + if hurried {
                    pause.min(HURRIED_PAUSE)
                } else {
                    pause
                };
            if state.close_by.is_some_and(|deadline| deadline <= until) {
                return false;
            }
            if self.work.wait_until(&mut state, until).timed_out() {
                return true;
            }
        }
    }

    pub(super) fn count_rejected_spans(&self, spans: u64) {
        self.state.lock().ledger.rejected_spans += spans;
    }

    pub(super) fn warn(&self, problem: fmt::Arguments<'_>) {
        self.warnings
            .warn(format_args!("output {}: {problem}", self.name));
    }
}

pub(crate) struct Flush<'a> {
    lane: &'a Lane,
    target: u64,
}

impl Flush<'_> {
    /// Returns how many of its traces are still pending.
    pub(crate) fn wait(&self, deadline: Instant) -> u64 {
        let mut state = self.lane.state.lock();
        (self.lane.progress).wait_while_until(&mut state, |s| s.settled < self.target, deadline);
        self.target.saturating_sub(state.settled)
    }
}

impl Drop for Flush<'_> {
    fn drop(&mut self) {
        self.lane.state.lock().flushing -= 1;
    }
}
