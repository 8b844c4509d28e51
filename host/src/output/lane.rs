//! An output's queue, and its ledger: accepted = delivered + dropped + pending.

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, VecDeque};
use std::fmt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::Instant;

use parking_lot::{Condvar, Mutex};

use super::parcel::{Form, Parcel};
use super::{Outcome, Sink, loss};
use crate::config;
use crate::support::throttle::Throttle;

/// A batch is closed at this weight, whatever its number of spans.
const MAX_BATCH_WEIGHT: usize = 2 << 20;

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
    news: Throttle,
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

/// Traces that have left the queue. Each is pending until it is [settled](Lane::settle).
pub(super) struct Batch {
    pub(super) id: u64,
    pub(super) parcels: Vec<Parcel>,
}

/// What became of one trace of a batch.
pub(super) struct Settlement {
    pub(super) batch: u64,
    pub(super) weight: usize,
    pub(super) outcome: Outcome,
}

/// What the output's thread must know of the host.
pub(super) struct Urgency {
    /// Someone waits for a flush or for the end.
    pub(super) hurried: bool,
    /// When shutdown gives up, once it has begun.
    pub(super) close_by: Option<Instant>,
    pub(super) is_empty: bool,
}

#[derive(Default)]
struct State {
    ledger: Ledger,
    queue: VecDeque<Parcel>,
    queued_spans: usize,
    queued_weight: usize,
    /// When the queue last stopped being empty.
    waiting_since: Option<Instant>,
    /// Of the pending traces: those queued and those being delivered.
    weight: usize,
    /// How many traces have left the queue. A batch is known by this number.
    taken: u64,
    /// How many traces of each batch are still being delivered.
    unsettled: BTreeMap<u64, u64>,
    /// Something has changed that the output's thread may be waiting for.
    woken: bool,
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
            news: Throttle::new(1),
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
            state.queued_weight += parcel.weight;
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
            || state.queued_weight >= MAX_BATCH_WEIGHT.min(self.settings.max_queue_size.0 / 2)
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
        let target = state.taken + state.queue.len() as u64;
        drop(state);
        self.wake();
        Flush { lane: self, target }
    }

    /// Takes no more traces. What is not delivered by `deadline` is dropped.
    pub(crate) fn close(&self, deadline: Instant) {
        self.state.lock().close_by.get_or_insert(deadline);
        self.wake();
    }

    /// Waits for the thread to end, and returns how many traces it did not get to.
    pub(crate) fn join(&self, deadline: Instant) -> u64 {
        let mut state = self.state.lock();
        self.progress
            .wait_while_until(&mut state, |state| !state.closed, deadline);
        state.ledger.pending + state.ledger.dropped.get(loss::SHUTDOWN).unwrap_or(&0)
    }

    /// The output's thread.
    pub(super) fn run(self: Arc<Self>, sink: Box<dyn Sink>) {
        // Sinks contain the panics that a trace can cause. Closing may be the embedder's own code.
        if catch_unwind(AssertUnwindSafe(|| sink.run(&self))).is_err() {
            self.warn(format_args!("it panicked, and has stopped"));
        }
        self.state.lock().closed = true;
        self.progress.notify_all();
    }

    pub(super) fn urgency(&self) -> Urgency {
        let state = self.state.lock();
        Urgency {
            hurried: state.is_hurried(),
            close_by: state.close_by,
            is_empty: state.queue.is_empty(),
        }
    }

    /// When the next batch may be taken, if there is one.
    fn batch_due(&self, state: &State) -> Option<Instant> {
        let since = state.waiting_since.filter(|_| !state.queue.is_empty())?;
        Some(match state.is_hurried() || self.batch_is_full(state) {
            true => since,
            false => since + self.settings.batch_delay.0,
        })
    }

    /// The next batch, if it is due.
    pub(super) fn take(&self) -> Option<Batch> {
        let mut state = self.state.lock();
        self.batch_due(&state)
            .filter(|&due| due <= Instant::now())?;
        let (mut parcels, mut spans, mut weight) = (Vec::new(), 0, 0);
        while spans < self.settings.max_batch_spans
            && weight < MAX_BATCH_WEIGHT
            && let Some(parcel) = state.queue.pop_front()
        {
            spans += parcel.spans;
            weight += parcel.weight;
            parcels.push(parcel);
        }
        let (id, count) = (state.taken, parcels.len() as u64);
        state.queued_spans -= spans;
        state.queued_weight -= weight;
        state.taken += count;
        state.unsettled.insert(id, count);
        Some(Batch { id, parcels })
    }

    /// Sleeps until the next [`wake`](Self::wake), or `until`, or with `for_batch` until one is due.
    pub(super) fn wait(&self, for_batch: bool, until: Option<Instant>) {
        let mut state = self.state.lock();
        while !std::mem::take(&mut state.woken) {
            let due = self.batch_due(&state).filter(|_| for_batch);
            match due.into_iter().chain(until).min() {
                Some(time) if time <= Instant::now() => return,
                Some(time) => _ = self.work.wait_until(&mut state, time),
                None => self.work.wait(&mut state),
            }
        }
    }

    pub(super) fn wake(&self) {
        self.state.lock().woken = true;
        self.work.notify_one();
    }

    pub(super) fn settle(&self, settlements: impl IntoIterator<Item = Settlement>) {
        let mut state = self.state.lock();
        for settlement in settlements {
            match settlement.outcome {
                Ok(()) => state.ledger.delivered += 1,
                Err(reason) => *state.ledger.dropped.entry(reason).or_default() += 1,
            }
            state.ledger.pending -= 1;
            state.weight -= settlement.weight;
            if let Entry::Occupied(mut left) = state.unsettled.entry(settlement.batch) {
                *left.get_mut() -= 1;
                if *left.get() == 0 {
                    left.remove();
                }
            }
        }
        self.progress.notify_all();
    }

    /// Drops what is still queued, when shutdown has no time left for it.
    pub(super) fn abandon(&self) {
        while let Some(Batch { id, parcels }) = self.take() {
            self.settle(parcels.iter().map(|parcel| Settlement {
                batch: id,
                weight: parcel.weight,
                outcome: Err(loss::SHUTDOWN),
            }));
        }
    }

    pub(super) fn count_retry(&self) {
        self.state.lock().ledger.retries += 1;
    }

    pub(super) fn count_rejected_spans(&self, spans: u64) {
        self.state.lock().ledger.rejected_spans += spans;
    }

    pub(super) fn inform(&self, news: fmt::Arguments<'_>) {
        (self.news).log(
            log::Level::Info,
            format_args!("output {}: {news}", self.name),
        );
    }

    pub(super) fn warn(&self, problem: fmt::Arguments<'_>) {
        self.warnings
            .warn(format_args!("output {}: {problem}", self.name));
    }
}

impl State {
    fn is_hurried(&self) -> bool {
        self.flushing > 0 || self.close_by.is_some()
    }

    /// How many of the first `count` traces are pending. Batches are settled in any order.
    fn pending_of_first(&self, count: u64) -> u64 {
        let unsettled = self.unsettled.range(..count);
        let unsettled = unsettled.map(|(&first, &left)| left.min(count - first));
        count.saturating_sub(self.taken) + unsettled.sum::<u64>()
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
        let is_pending = |state: &mut State| state.pending_of_first(self.target) > 0;
        (self.lane.progress).wait_while_until(&mut state, is_pending, deadline);
        state.pending_of_first(self.target)
    }
}

impl Drop for Flush<'_> {
    fn drop(&mut self) {
        self.lane.state.lock().flushing -= 1;
    }
}
