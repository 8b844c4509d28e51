//! The queue methods that the backlog's thread uses to spill batches to disk and restore them.

use std::time::{Duration, Instant};

use super::{Batch, OutputQueue, State};
use crate::output::queued_trace::QueuedTrace;
use crate::state::Record;

/// A snapshot of the queue's state, for the backlog's thread.
pub(in crate::output) struct SpillStatus {
    /// The records whose traces have been delivered or dropped since the last status.
    pub(in crate::output) finished: Vec<Record>,
    /// Every trace should be stored now: the receiver is down during a flush or shutdown, or the exporter
    /// has ended.
    pub(in crate::output) is_urgent: bool,
    /// Nothing more will be queued or sent.
    pub(in crate::output) is_last: bool,
    pub(in crate::output) can_restore: bool,
}

impl OutputQueue {
    /// Spilling begins at three quarters full, to leave room for the traces that arrive during a write.
    pub(super) fn is_nearly_full(&self, State { ledger, held, .. }: &State) -> bool {
        held.is_some()
            && (ledger.only_in_memory() as usize > self.max_traces / 4 * 3
                || ledger.pending_bytes > self.max_bytes / 4 * 3)
    }

    pub(super) fn wake_spill(&self, state: &mut State) {
        if state.is_spilling {
            state.is_spill_woken = true;
            self.spill.notify_one();
        }
    }

    pub(in crate::output) fn wait_to_spill(&self, until: Instant) {
        let is_idle = |state: &mut State| !state.is_spill_woken;
        (self.spill)
            .wait_while(self.state.lock(), is_idle, until)
            .is_spill_woken = false;
    }

    pub(in crate::output) fn spill_status(&self) -> SpillStatus {
        let state = &mut *self.state.lock();
        let is_last = state.closed && state.closing.is_some();
        SpillStatus {
            is_urgent: state.closed || (state.is_down() && state.is_hurried()),
            is_last,
            can_restore: state.closing.is_none()
                && state.held.as_ref().is_some_and(|held| held.can_restore()),
            finished: (state.held.as_mut())
                .map_or(Vec::new(), |held| std::mem::take(&mut held.finished)),
        }
    }

    /// A copy of the next batch to store: one with traces from before a [`watermark`](Self::watermark), or
    /// any if the queue is nearly full.
    pub(in crate::output) fn next_to_store(&self, watermark: u64) -> Option<Batch> {
        let state = &mut *self.state.lock();
        let end = if self.is_nearly_full(state) {
            u64::MAX
        } else {
            watermark
        };
        if let Some(batch) = state.held.as_ref()?.oldest_unstored(end) {
            return Some(batch);
        }
        if state.batcher.is_empty() || state.ledger.batched() >= end {
            return None;
        }
        let batch = state.begin_batch();
        state.held.as_mut()?.make_ready(batch.clone());
        Some(batch)
    }

    /// Returns the record if its batch is now only on disk.
    pub(in crate::output) fn note_stored(&self, batch: u64, record: Record) -> Option<Record> {
        let state = &mut *self.state.lock();
        let held = state.held.as_mut()?;
        held.is_disk_full = false;
        let (bytes, unread) = held.note_stored(batch, record);
        state.ledger.store(batch, bytes);
        self.progress.notify_all();
        unread
    }

    /// Records that a batch could not be stored. It stays in memory.
    pub(in crate::output) fn note_not_stored(&self) {
        if let Some(held) = &mut self.state.lock().held {
            held.is_disk_full = true;
        }
        self.wake();
    }

    pub(in crate::output) fn restore(&self, traces: Vec<QueuedTrace>, record: Record) {
        let state = &mut *self.state.lock();
        if let Some(held) = state.held.as_mut().filter(|_| state.closing.is_none()) {
            held.restore(traces, record);
            self.work.notify_one();
        }
    }

    pub(in crate::output) fn count_adopted(&self, traces: u64) {
        self.state.lock().ledger.adopt(traces);
    }

    pub(in crate::output) fn count_lost_on_disk(&self, traces: u64, reason: &'static str) {
        self.state
            .lock()
            .ledger
            .complete_stored(traces, Err(reason));
    }

    pub(in crate::output) fn set_backlog_size(&self, bytes: u64, age: Duration) {
        let counts = &mut self.state.lock().ledger.counts;
        counts.backlog_bytes = bytes;
        counts.backlog_age = age;
    }

    /// Records that the backlog's thread is ending.
    pub(in crate::output) fn mark_spilled(&self) {
        self.state.lock().is_spilling = false;
        self.progress.notify_all();
    }
}
