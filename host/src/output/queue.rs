//! An output's bounded queue. Workers put traces in, and the output's thread takes batches out.

use std::time::Instant;

use super::batcher::Batcher;
use super::ledger::{Completion, Counts, Ledger, loss};
use super::logger::Logger;
use super::queued_trace::{QueuedTrace, Representation};
use crate::config;
use crate::output::Capacity;
use crate::support::counter::Counter;
use crate::support::sync::{Condvar, Mutex};

pub(crate) struct OutputQueue {
    pub(crate) name: String,
    /// Traces that it did not want. They are not in its ledger.
    pub(crate) filtered: Counter,
    pub(super) representation: Representation,
    pub(super) log: Logger,
    max_traces: usize,
    max_bytes: usize,
    state: Mutex<State>,
    /// Wakes the output's thread.
    work: Condvar,
    /// Wakes those who wait for it.
    progress: Condvar,
}

/// Traces that have left the queue. Each is pending until it is [completed](OutputQueue::complete).
pub(super) struct Batch {
    pub(super) id: u64,
    pub(super) traces: Vec<QueuedTrace>,
}

/// What the output's thread must know of the host.
pub(super) struct QueueStatus {
    /// Someone waits for a flush or for the shutdown.
    pub(super) hurried: bool,
    /// When shutdown gives up, once it has begun.
    pub(super) close_by: Option<Instant>,
    pub(super) is_empty: bool,
}

struct State {
    ledger: Ledger,
    batcher: Batcher,
    /// While this is set, the queue may hold that many more bytes, and any number of traces.
    extra_bytes: Option<usize>,
    /// Something has changed that the output's thread may be waiting for.
    woken: bool,
    /// Its file may have been renamed.
    must_reopen: bool,
    /// How many callers wait for a flush.
    flushing: usize,
    close_by: Option<Instant>,
    /// The output's thread has ended.
    closed: bool,
}

/// A flush of the traces that were pending when it began. Dropping it ends the hurry.
pub(crate) struct Flush<'a> {
    queue: &'a OutputQueue,
    traces: u64,
}

/// For the host.
impl OutputQueue {
    pub(super) fn new(
        name: String,
        settings: &config::Output,
        representation: Representation,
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
                close_by: None,
                closed: false,
            }),
            work: Condvar::default(),
            progress: Condvar::default(),
        }
    }

    /// Queues a trace, or counts it as dropped. It never waits.
    pub(super) fn offer(&self, trace: QueuedTrace) {
        let mut state = self.state.lock();
        if state.close_by.is_some() {
            state.ledger.refuse(loss::SHUTDOWN);
        } else if !self.room_in(&state).admit(trace.bytes) {
            state.ledger.refuse(loss::QUEUE_FULL);
            drop(state);
            self.log.queue_is_full();
        } else {
            state.ledger.enqueue(trace.bytes);
            if state.batcher.push(trace) {
                self.work.notify_one();
            }
        }
    }

    /// Counts a trace on which one of its own plugins failed, with `on_error = "drop"`.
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
            traces: max_traces.saturating_sub(ledger.counts.pending as usize),
            bytes: max_bytes.saturating_sub(ledger.pending_bytes),
            is_idle: ledger.counts.pending == 0,
            ..Capacity::UNLIMITED
        }
    }

    pub(crate) fn counts(&self) -> Counts {
        self.state.lock().ledger.counts.clone()
    }

    pub(crate) fn flush(&self) -> Flush<'_> {
        let mut state = self.state.lock();
        state.flushing += 1;
        let traces = state.ledger.enqueued();
        drop(state);
        self.wake();
        Flush {
            queue: self,
            traces,
        }
    }

    /// Asks for a new file, if its own is no longer at its path.
    pub(crate) fn reopen(&self) {
        self.state.lock().must_reopen = true;
        self.wake();
    }

    /// Takes no more traces. What is not delivered by `deadline` is dropped.
    pub(crate) fn close(&self, deadline: Instant) {
        self.state.lock().close_by.get_or_insert(deadline);
        self.wake();
    }

    /// Waits for the output's thread to end, and returns how many traces it did not get to.
    pub(crate) fn join(&self, deadline: Instant) -> u64 {
        let state = (self.progress).wait_while(self.state.lock(), |state| !state.closed, deadline);
        let counts = &state.ledger.counts;
        counts.pending + counts.dropped.get(loss::SHUTDOWN).unwrap_or(&0)
    }
}

/// For the output's thread.
impl OutputQueue {
    pub(super) fn status(&self) -> QueueStatus {
        let state = self.state.lock();
        QueueStatus {
            hurried: state.is_hurried(),
            close_by: state.close_by,
            is_empty: state.batcher.is_empty(),
        }
    }

    /// The next batch, if it is due.
    pub(super) fn take(&self) -> Option<Batch> {
        let mut state = self.state.lock();
        state.batch_due().filter(|&due| due <= Instant::now())?;
        let traces = state.batcher.take();
        let id = state.ledger.begin_batch(traces.len());
        Some(Batch { id, traces })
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
            state.ledger.complete(completion);
        }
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

    /// The thread is ending.
    pub(super) fn mark_closed(&self) {
        self.state.lock().closed = true;
        self.progress.notify_all();
    }
}

impl State {
    fn is_hurried(&self) -> bool {
        self.flushing > 0 || self.close_by.is_some()
    }

    fn batch_due(&self) -> Option<Instant> {
        self.batcher.due(self.is_hurried())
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
