//! An output's account of its traces: accepted = delivered + dropped + pending.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;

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

    pub(crate) const ALL: [&str; 6] = [
        QUEUE_FULL,
        REJECTED,
        FORMATTER_FAILED,
        WRITE_FAILED,
        SHUTDOWN,
        WITHHELD,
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
    pub(crate) retries: u64,
    pub(crate) rejected_spans: u64,
    /// Set if a document's ending could not be written: how many delivered traces only it would have shown.
    pub(crate) lost_with_ending: Option<u64>,
}

/// What became of one trace of a batch.
pub(super) struct Completion {
    pub(super) batch: u64,
    pub(super) bytes: usize,
    pub(super) outcome: Outcome,
}

#[derive(Default)]
pub(super) struct Ledger {
    pub(super) counts: Counts,
    /// The memory of the pending traces: those queued and those being delivered.
    pub(super) pending_bytes: usize,
    /// How many traces have been queued, and how many of those have left in a batch.
    enqueued: u64,
    batched: u64,
    /// How many traces of each batch are still being delivered. A batch's id is the number of
    /// traces before it.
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
        match completion.outcome {
            Ok(()) => self.counts.delivered += 1,
            Err(reason) => *self.counts.dropped.entry(reason).or_default() += 1,
        }
        self.counts.pending -= 1;
        self.pending_bytes -= completion.bytes;
        if let Entry::Occupied(mut left) = self.in_delivery.entry(completion.batch) {
            *left.get_mut() -= 1;
            if *left.get() == 0 {
                left.remove();
            }
        }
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
