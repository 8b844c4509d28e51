//! Tracks the in-memory batches of an output that has a backlog, and which of them are also on disk.
//!
//! If a batch is stored while it is being sent, the exporter keeps it, along with its failure count. A
//! batch that the receiver will never accept is therefore still detected and dropped.

use std::collections::{BTreeMap, VecDeque};

use super::Batch;
use crate::output::ledger::Completion;
use crate::output::queued_trace::QueuedTrace;
use crate::state::Record;

/// Batches restored from disk are numbered from here. New batches never reach this id.
const FIRST_RESTORED_ID: u64 = 1 << 63;
/// The exporter may hold up to `MAX_STORED` stored batches, totalling up to 1/`STORED_SHARE` of the
/// queue's byte limit. Restoring from the backlog stops at half of either limit, to leave room for new
/// traces.
const MAX_STORED: usize = 256;
const STORED_SHARE: usize = 2;

pub(super) struct HeldBatches {
    /// Copies of the batches that are not on disk.
    unstored: BTreeMap<u64, Held<Vec<QueuedTrace>>>,
    stored: BTreeMap<u64, Held<Record>>,
    /// Batches that the exporter has not taken yet.
    ready: VecDeque<Batch>,
    is_readys_turn: bool,
    /// The records of stored batches that are complete.
    pub(super) finished: Vec<Record>,
    /// The last batch could not be stored.
    pub(super) is_disk_full: bool,
    max_stored_bytes: usize,
    next_restored_id: u64,
}

struct Held<T> {
    /// `traces` and `bytes` count only the batch's incomplete traces.
    traces: usize,
    bytes: usize,
    contents: T,
}

impl<T> Held<T> {
    fn new(batch: &Batch, contents: T) -> Self {
        Self {
            traces: batch.traces.len(),
            bytes: batch.traces.iter().map(|trace| trace.bytes).sum(),
            contents,
        }
    }
}

impl HeldBatches {
    pub(super) fn new(max_queue_bytes: usize) -> Self {
        Self {
            unstored: BTreeMap::new(),
            stored: BTreeMap::new(),
            ready: VecDeque::new(),
            is_readys_turn: false,
            finished: Vec::new(),
            is_disk_full: false,
            max_stored_bytes: max_queue_bytes / STORED_SHARE,
            next_restored_id: FIRST_RESTORED_ID,
        }
    }

    /// Call this for each batch that leaves the queue.
    pub(super) fn add(&mut self, batch: &Batch) {
        self.unstored
            .insert(batch.id, Held::new(batch, batch.traces.clone()));
    }

    /// Offers a batch to the exporter. The batch is withdrawn if it is stored before the exporter takes it.
    pub(super) fn make_ready(&mut self, batch: Batch) {
        self.ready.push_back(batch);
    }

    pub(super) fn is_stored(&self, batch: u64) -> bool {
        self.stored.contains_key(&batch)
    }

    /// Whether the exporter has taken a batch that is not complete yet.
    pub(super) fn is_sending(&self) -> bool {
        self.unstored.len() + self.stored.len() > self.ready.len()
    }

    pub(super) fn has_ready(&self) -> bool {
        !self.ready.is_empty()
    }

    /// Takes the next ready batch. While a new batch is due, every other call returns `None` to give it a
    /// turn.
    pub(super) fn take_ready(&mut self, is_new_due: bool) -> Option<Batch> {
        self.is_readys_turn = !self.is_readys_turn || !is_new_due;
        self.ready.pop_front_if(|_| self.is_readys_turn)
    }

    /// Returns whether this completed a stored batch, whose record is then added to `finished`.
    pub(super) fn complete(&mut self, completion: &Completion) -> bool {
        count_off(&mut self.unstored, completion);
        let record = count_off(&mut self.stored, completion);
        record.map(|record| self.finished.push(record)).is_some()
    }

    /// A copy of the oldest batch that is not on disk, if its id is below `end`.
    pub(super) fn oldest_unstored(&self, end: u64) -> Option<Batch> {
        let (&id, held) = self.unstored.range(..end).next()?;
        let traces = held.contents.clone();
        Some(Batch { id, traces })
    }

    /// Returns the memory that no longer counts against the queue, and the record if the batch is
    /// now only on disk.
    pub(super) fn note_stored(&mut self, id: u64, record: Record) -> (usize, Option<Record>) {
        let Some(Held { traces, bytes, .. }) = self.unstored.remove(&id) else {
            self.finished.push(record);
            return (0, None);
        };
        if let Some(position) = self.ready.iter().position(|batch| batch.id == id) {
            self.ready.remove(position);
            return (bytes, Some(record));
        }
        self.stored.insert(
            id,
            Held {
                traces,
                bytes,
                contents: record,
            },
        );
        (bytes, None)
    }

    pub(super) fn restore(&mut self, traces: Vec<QueuedTrace>, record: Record) {
        let batch = Batch {
            id: self.next_restored_id,
            traces,
        };
        self.next_restored_id += 1;
        self.stored.insert(batch.id, Held::new(&batch, record));
        self.ready.push_back(batch);
    }

    /// Discards the restored batches that the exporter has not taken, so that shutdown does not wait for
    /// the backlog. They remain on disk.
    pub(super) fn forget_restored(&mut self) {
        self.ready.retain(|batch| batch.id < FIRST_RESTORED_ID);
    }

    pub(super) fn can_restore(&self) -> bool {
        !self.has_ready() && !self.is_filled_to(2)
    }

    /// Whether the exporter must not take another new batch.
    pub(super) fn is_crowded(&self) -> bool {
        self.is_filled_to(1)
    }

    /// Whether the stored batches reach 1/`divisor` of either limit. A few are allowed regardless of
    /// size, because one of them may be a batch that the receiver will never accept.
    fn is_filled_to(&self, divisor: usize) -> bool {
        let bytes = || self.stored.values().map(|held| held.bytes).sum::<usize>();
        self.stored.len() >= 4 / divisor
            && (self.stored.len() >= MAX_STORED / divisor
                || bytes() >= self.max_stored_bytes / divisor)
    }
}

/// Counts one trace as complete. If it was the batch's last, removes the batch and returns its contents.
fn count_off<T>(batches: &mut BTreeMap<u64, Held<T>>, completion: &Completion) -> Option<T> {
    let held = batches.get_mut(&completion.batch)?;
    held.traces -= 1;
    held.bytes -= completion.bytes;
    if held.traces > 0 {
        return None;
    }
    batches.remove(&completion.batch).map(|held| held.contents)
}
