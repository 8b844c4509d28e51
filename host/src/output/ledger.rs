//! An output's trace accounting: accepted = delivered + dropped + pending.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::time::Duration;

/// Why an output did not deliver a trace. These are the keys of [`OutputStats::dropped`].
///
/// [`OutputStats::dropped`]: crate::OutputStats::dropped
pub(crate) mod loss {
    pub(crate) const QUEUE_FULL: &str = "queue_full";
    pub(crate) const REJECTED: &str = "rejected";
    pub(crate) const FORMATTER_FAILED: &str = "formatter_failed";
    pub(crate) const WRITE_FAILED: &str = "write_failed";
    pub(crate) const SHUTDOWN: &str = "shutdown";
    pub(crate) const WITHHELD: &str = "withheld";
    pub(crate) const EXPIRED: &str = "expired";
    pub(crate) const DAMAGED: &str = "damaged";

    pub(crate) const ALL: [&str; 8] = [
        QUEUE_FULL,
        REJECTED,
        FORMATTER_FAILED,
        WRITE_FAILED,
        SHUTDOWN,
        WITHHELD,
        EXPIRED,
        DAMAGED,
    ];
}

/// A trace was delivered, or dropped for one of the reasons in [`loss`].
pub(super) type Outcome = Result<(), &'static str>;

/// An output's counters at one moment.
#[derive(Clone, Default)]
pub(crate) struct Counts {
    pub(crate) accepted: u64,
    pub(crate) delivered: u64,
    pub(crate) dropped: BTreeMap<&'static str, u64>,
    pub(crate) pending: u64,
    /// The pending traces that are in the backlog on disk.
    pub(crate) stored: u64,
    pub(crate) backlog_bytes: u64,
    pub(crate) backlog_age: Duration,
    pub(crate) retries: u64,
    pub(crate) rejected_spans: u64,
    /// Set if a document's ending could not be written. Counts the delivered traces that would have
    /// appeared only in that ending.
    pub(crate) lost_with_ending: Option<u64>,
}

/// The outcome for one trace of a batch.
pub(super) struct Completion {
    pub(super) batch: u64,
    pub(super) bytes: usize,
    pub(super) outcome: Outcome,
}

#[derive(Default)]
pub(super) struct Ledger {
    pub(super) counts: Counts,
    /// The memory used by pending traces, whether queued or being delivered. Excludes traces stored on disk.
    pub(super) pending_bytes: usize,
    /// How many traces have been queued, and how many of those have left in a batch.
    enqueued: u64,
    batched: u64,
    /// For each batch id, how many of its traces are still being delivered. A batch's id is the number of
    /// traces queued before it. Batches stored on disk are not listed.
    in_delivery: BTreeMap<u64, u64>,
}

impl Ledger {
    pub(super) fn enqueue(&mut self, bytes: usize) {
        self.counts.accepted += 1;
        self.counts.pending += 1;
        self.pending_bytes += bytes;
        self.enqueued += 1;
    }

    /// Counts a trace that never entered the queue.
    pub(super) fn refuse(&mut self, reason: &'static str) {
        self.counts.accepted += 1;
        *self.counts.dropped.entry(reason).or_default() += 1;
    }

    /// Returns the batch's id.
    pub(super) fn begin_batch(&mut self, traces: usize) -> u64 {
        let id = self.batched;
        self.batched += traces as u64;
        self.in_delivery.insert(id, traces as u64);
        id
    }

    pub(super) fn complete(&mut self, completion: Completion) {
        let Entry::Occupied(mut left) = self.in_delivery.entry(completion.batch) else {
            return self.complete_stored(1, completion.outcome);
        };
        *left.get_mut() -= 1;
        if *left.get() == 0 {
            left.remove();
        }
        self.pending_bytes -= completion.bytes;
        self.count(1, completion.outcome);
    }

    /// Records that a batch's pending traces are on disk, so they no longer count against the queue's limits.
    pub(super) fn store(&mut self, batch: u64, bytes: usize) {
        self.counts.stored += self.in_delivery.remove(&batch).unwrap_or(0);
        self.pending_bytes -= bytes;
    }

    /// Counts traces that an earlier process has stored.
    pub(super) fn adopt(&mut self, traces: u64) {
        self.counts.accepted += traces;
        self.counts.pending += traces;
        self.counts.stored += traces;
    }

    pub(super) fn complete_stored(&mut self, traces: u64, outcome: Outcome) {
        self.counts.stored -= traces;
        self.count(traces, outcome);
    }

    fn count(&mut self, traces: u64, outcome: Outcome) {
        match outcome {
            Ok(()) => self.counts.delivered += traces,
            Err(reason) => *self.counts.dropped.entry(reason).or_default() += traces,
        }
        self.counts.pending -= traces;
    }

    /// The pending traces that a kill would lose.
    pub(super) fn only_in_memory(&self) -> u64 {
        self.counts.pending - self.counts.stored
    }

    pub(super) fn batched(&self) -> u64 {
        self.batched
    }

    pub(super) fn enqueued(&self) -> u64 {
        self.enqueued
    }

    /// How many of the first `count` traces are pending. Batches complete in any order.
    pub(super) fn pending_of_first(&self, count: u64) -> u64 {
        let batches = self.in_delivery.range(..count);
        let in_delivery = batches.map(|(&first, &left)| left.min(count - first));
        count.saturating_sub(self.batched) + in_delivery.sum::<u64>()
    }
}
