//! An output's bounded queue. Workers put traces in, and the output's thread takes batches out.

mod held;
mod spilling;

use std::time::{Duration, Instant};

use self::held::HeldBatches;
use super::batcher::Batcher;
use super::ledger::{Completion, Counts, Ledger, loss};
use super::logger::Logger;
use super::queued_trace::{QueuedTrace, Representation};
use crate::config;
use crate::output::Capacity;
use crate::support::counter::Counter;
use crate::support::sync::{Condvar, Mutex};

/// The time reserved at shutdown for writing the backlog, capped at half of the time available.
const SPILL_TIME: Duration = Duration::from_secs(1);
/// How long a shutdown waits for a receiver that is failing, if the traces can be stored instead.
const LAST_CHANCE: Duration = Duration::from_millis(500);

/// A receiver that has not responded for this long counts as down, even if no attempt has timed out yet.
const MAX_SILENCE: Duration = Duration::from_secs(3);

/// The queue between the workers and one output's thread. Adding a trace never waits for space: a trace
/// that does not fit is dropped and counted.
pub(crate) struct OutputQueue {
    pub(crate) name: String,
    /// Traces that were filtered out for this output. The ledger does not count them.
    pub(crate) filtered: Counter,
    pub(super) representation: Representation,
    pub(super) log: Logger,
    max_traces: usize,
    max_bytes: usize,
    state: Mutex<State>,
    /// Wakes the output's thread.
    work: Condvar,
    /// Wakes callers that wait for a flush or for shutdown.
    progress: Condvar,
    /// Wakes the backlog's thread.
    spill: Condvar,
}

/// Traces that have left the queue. Each is pending until it is [completed](OutputQueue::complete).
#[derive(Clone)]
pub(super) struct Batch {
    pub(super) id: u64,
    pub(super) traces: Vec<QueuedTrace>,
}

/// A snapshot of the queue's state, for the output's thread.
pub(super) struct QueueStatus {
    /// A flush or shutdown is in progress.
    pub(super) hurried: bool,
    /// The deadline for delivery, once shutdown has begun.
    pub(super) close_by: Option<Instant>,
    pub(super) is_empty: bool,
}

struct State {
    ledger: Ledger,
    batcher: Batcher,
    /// While set, the byte limit is raised by this amount and the trace limit does not apply.
    extra_bytes: Option<usize>,
    /// Something has changed that the output's thread may be waiting for.
    woken: bool,
    /// The output should reopen its file, which may have been renamed.
    must_reopen: bool,
    /// How many callers wait for a flush.
    flushing: usize,
    /// Present if the output has a backlog.
    held: Option<HeldBatches>,
    /// The last export has failed, and the exporter is backing off.
    is_failing: bool,
    /// When the exporter started waiting for a response. Tracked only for outputs with a backlog.
    silent_since: Option<Instant>,
    /// When shutdown began, and the deadline for the output's thread.
    closing: Option<(Instant, Instant)>,
    /// The output's thread has ended.
    closed: bool,
    /// The backlog's thread is still running.
    is_spilling: bool,
    is_spill_woken: bool,
}

/// A flush of the traces that were pending when it began. Until it is dropped, the output skips its batch
/// delay and shortens its retry backoff.
pub(crate) struct Flush<'a> {
    queue: &'a OutputQueue,
    traces: u64,
}

/// Methods that the host calls.
impl OutputQueue {
    pub(super) fn new(
        name: String,
        settings: &config::Output,
        representation: Representation,
        has_backlog: bool,
    ) -> Self {
        Self {
            log: Logger::new(&name),
            name,
            filtered: Counter::default(),
            representation,
            max_traces: settings.max_queue_traces,
            max_bytes: settings.max_queue_size.0,
            state: Mutex::new(State {
                ledger: Ledger::default(),
                batcher: Batcher::new(settings),
                extra_bytes: None,
                woken: false,
                must_reopen: false,
                flushing: 0,
                held: has_backlog.then(|| HeldBatches::new(settings.max_queue_size.0)),
                is_failing: false,
                silent_since: None,
                closing: None,
                closed: false,
                is_spilling: has_backlog,
                is_spill_woken: false,
            }),
            work: Condvar::default(),
            progress: Condvar::default(),
            spill: Condvar::default(),
        }
    }

    /// Queues a trace, or counts it as dropped. It never waits.
    pub(super) fn offer(&self, trace: QueuedTrace) {
        let mut state = self.state.lock();
        if state.closing.is_some() {
            state.ledger.refuse(loss::SHUTDOWN);
        } else if !self.room_in(&state).admit(trace.bytes) {
            state.ledger.refuse(loss::QUEUE_FULL);
            drop(state);
            self.log.queue_is_full();
        } else {
            let had_room = !self.is_nearly_full(&state);
            state.ledger.enqueue(trace.bytes);
            if had_room && self.is_nearly_full(&state) {
                self.wake_spill(&mut state);
            }
            if state.batcher.push(trace) {
                self.work.notify_one();
            }
        }
    }

    /// Counts a trace withheld because one of this output's plugins failed with `on_error = "drop"`.
    pub(crate) fn count_withheld(&self) {
        self.state.lock().ledger.refuse(loss::WITHHELD);
    }

    pub(crate) fn room(&self) -> Capacity {
        self.room_in(&self.state.lock())
    }

    pub(crate) fn set_extra_room(&self, bytes: Option<usize>) {
        self.state.lock().extra_bytes = bytes;
    }

    fn room_in(
        &self,
        State {
            ledger,
            extra_bytes,
            ..
        }: &State,
    ) -> Capacity {
        let max_traces = extra_bytes.map_or(self.max_traces, |_| usize::MAX);
        let max_bytes = self.max_bytes.saturating_add(extra_bytes.unwrap_or(0));
        Capacity {
            traces: max_traces.saturating_sub(ledger.only_in_memory() as usize),
            bytes: max_bytes.saturating_sub(ledger.pending_bytes),
            is_idle: ledger.only_in_memory() == 0,
            ..Capacity::UNLIMITED
        }
    }

    pub(crate) fn counts(&self) -> Counts {
        self.state.lock().ledger.counts.clone()
    }

    /// The number of pending traces worth waiting for. Stored traces are excluded while the receiver is down.
    pub(crate) fn awaited(&self) -> u64 {
        let state = self.state.lock();
        if state.is_down() {
            state.ledger.only_in_memory()
        } else {
            state.ledger.counts.pending
        }
    }

    /// The number of traces that have been queued so far.
    pub(crate) fn watermark(&self) -> u64 {
        self.state.lock().ledger.enqueued()
    }

    /// Whether every trace before a [`watermark`](Self::watermark) is complete or stored, and so safe
    /// from a kill.
    pub(crate) fn has_passed(&self, watermark: u64) -> bool {
        let state = self.state.lock();
        // During shutdown, a trace may have stopped being pending because it was abandoned.
        state.closing.is_none() && state.ledger.pending_of_first(watermark) == 0
    }

    pub(crate) fn flush(&self) -> Flush<'_> {
        let mut state = self.state.lock();
        state.flushing += 1;
        self.wake_spill(&mut state);
        let traces = state.ledger.enqueued();
        drop(state);
        self.wake();
        Flush {
            queue: self,
            traces,
        }
    }

    /// Tells the output to open a new file if its current file is no longer at the target path.
    pub(crate) fn reopen(&self) {
        self.state.lock().must_reopen = true;
        self.wake();
    }

    /// Stops accepting traces. Traces not delivered by `deadline` are stored if possible, and otherwise
    /// dropped.
    pub(crate) fn close(&self, mut deadline: Instant) {
        let (mut state, now) = (self.state.lock(), Instant::now());
        if let Some(held) = &mut state.held {
            held.forget_restored();
            deadline -= SPILL_TIME.min((deadline - now) / 2);
        }
        state.closing.get_or_insert((now, deadline));
        self.wake_spill(&mut state);
        drop(state);
        self.wake();
    }

    /// Waits for the output's threads to end. Returns how many traces shutdown left neither delivered nor
    /// stored.
    pub(crate) fn join(&self, deadline: Instant) -> u64 {
        let is_running = |state: &mut State| !state.closed || state.is_spilling;
        let state = (self.progress).wait_while(self.state.lock(), is_running, deadline);
        state.ledger.only_in_memory()
            + state
                .ledger
                .counts
                .dropped
                .get(loss::SHUTDOWN)
                .unwrap_or(&0)
    }
}

/// Methods that the output's thread calls.
impl OutputQueue {
    pub(super) fn status(&self) -> QueueStatus {
        let state = self.state.lock();
        let can_store = state.held.as_ref().is_some_and(|held| !held.is_disk_full);
        let close_by = |(began, deadline): (Instant, Instant)| {
            let down_from = state.down_from().filter(|_| can_store);
            down_from.map_or(deadline, |time| deadline.min(time.max(began + LAST_CHANCE)))
        };
        QueueStatus {
            hurried: state.is_hurried(),
            close_by: state.closing.map(close_by),
            is_empty: state.batcher.is_empty() && !state.has_ready_batch(),
        }
    }

    pub(super) fn is_stored(&self, batch: u64) -> bool {
        (self.state.lock().held.as_ref()).is_some_and(|held| held.is_stored(batch))
    }

    pub(super) fn set_failing(&self, is_failing: bool) {
        let mut state = self.state.lock();
        if std::mem::replace(&mut state.is_failing, is_failing) != is_failing {
            self.wake_spill(&mut state);
        }
    }

    /// The next batch, if one is due. New traces and the backlog take turns.
    pub(super) fn take(&self) -> Option<Batch> {
        let mut state = self.state.lock();
        let is_new_due = state
            .new_batch_due()
            .is_some_and(|due| due <= Instant::now());
        if let Some(batch) = (state.held.as_mut()).and_then(|held| held.take_ready(is_new_due)) {
            self.wake_spill(&mut state);
            state.silent_since.get_or_insert_with(Instant::now);
            return Some(batch);
        }
        if is_new_due && state.held.is_some() {
            state.silent_since.get_or_insert_with(Instant::now);
        }
        is_new_due.then(|| state.begin_batch())
    }

    /// Sleeps until the next [`wake`](Self::wake) or `until`. With `for_batch`, a batch that is
    /// due ends the sleep too.
    pub(super) fn wait(&self, for_batch: bool, until: Option<Instant>) {
        let mut state = self.state.lock();
        while !std::mem::take(&mut state.woken) {
            let due = state.batch_due().filter(|_| for_batch);
            match due.into_iter().chain(until).min() {
                Some(time) if time <= Instant::now() => return,
                until => state = self.work.wait(state, until),
            }
        }
    }

    pub(super) fn take_reopen(&self) -> bool {
        std::mem::take(&mut self.state.lock().must_reopen)
    }

    pub(super) fn wake(&self) {
        self.state.lock().woken = true;
        self.work.notify_one();
    }

    pub(super) fn complete(&self, completions: impl IntoIterator<Item = Completion>) {
        let mut state = self.state.lock();
        for completion in completions {
            if let Some(held) = &mut state.held {
                // The trace stays pending, and the backlog's thread stores it.
                if completion.outcome == Err(loss::SHUTDOWN) {
                    continue;
                }
                if held.complete(&completion) {
                    self.wake_spill(&mut state);
                }
            }
            state.ledger.complete(completion);
        }
        state.silent_since =
            (state.held.as_ref()).and_then(|held| held.is_sending().then(Instant::now));
        self.progress.notify_all();
    }

    /// Drops what is still queued, when shutdown has no time left for it.
    pub(super) fn abandon(&self) {
        while let Some(Batch { id, traces }) = self.take() {
            self.complete(traces.iter().map(|trace| Completion {
                batch: id,
                bytes: trace.bytes,
                outcome: Err(loss::SHUTDOWN),
            }));
        }
    }

    pub(super) fn count_retry(&self) {
        self.state.lock().ledger.counts.retries += 1;
    }

    pub(super) fn count_rejected_spans(&self, spans: u64) {
        self.state.lock().ledger.counts.rejected_spans += spans;
    }

    pub(super) fn count_lost_ending(&self, traces: u64) {
        *self
            .state
            .lock()
            .ledger
            .counts
            .lost_with_ending
            .get_or_insert(0) += traces;
    }

    /// Records that the output's thread is ending.
    pub(super) fn mark_closed(&self) {
        let mut state = self.state.lock();
        state.closed = true;
        self.wake_spill(&mut state);
        self.progress.notify_all();
    }
}

impl State {
    fn is_hurried(&self) -> bool {
        self.flushing > 0 || self.closing.is_some()
    }

    /// The time from which the receiver counts as down, unless it responds first. It may be in the past.
    fn down_from(&self) -> Option<Instant> {
        let patience = if self.is_failing {
            Duration::ZERO
        } else {
            MAX_SILENCE
        };
        Some(self.silent_since? + patience)
    }

    fn is_down(&self) -> bool {
        self.down_from().is_some_and(|time| time <= Instant::now())
    }

    fn batch_due(&self) -> Option<Instant> {
        (self.has_ready_batch().then(Instant::now)).or_else(|| self.new_batch_due())
    }

    fn new_batch_due(&self) -> Option<Instant> {
        let is_crowded = self.held.as_ref().is_some_and(HeldBatches::is_crowded);
        self.batcher.due(self.is_hurried()).filter(|_| !is_crowded)
    }

    fn has_ready_batch(&self) -> bool {
        self.held.as_ref().is_some_and(HeldBatches::has_ready)
    }

    fn begin_batch(&mut self) -> Batch {
        let traces = self.batcher.take();
        let batch = Batch {
            id: self.ledger.begin_batch(traces.len()),
            traces,
        };
        if let Some(held) = &mut self.held {
            held.add(&batch);
        }
        batch
    }
}

impl Flush<'_> {
    /// Returns how many of its traces are still pending.
    pub(crate) fn wait(&self, deadline: Instant) -> u64 {
        let state = self.queue.state.lock();
        let is_pending = |state: &mut State| state.ledger.pending_of_first(self.traces) > 0;
        let state = (self.queue.progress).wait_while(state, is_pending, deadline);
        state.ledger.pending_of_first(self.traces)
    }
}

impl Drop for Flush<'_> {
    fn drop(&mut self) {
        self.queue.state.lock().flushing -= 1;
    }
}
