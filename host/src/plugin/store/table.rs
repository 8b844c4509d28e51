//! A map whose entries expire, and give way when it is full.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use rustc_hash::FxHashMap;
use smallvec::SmallVec;

/// What an entry takes in the map and in its queue, beside its value. Both have room to spare.
const ENTRY_BYTES: usize = 256;

/// A keyed hash that stands for a key, so that entries are small and a key is hashed once.
pub(super) type Digest = u128;
/// Most values are a few bytes, and need no allocation.
pub(super) type Value = SmallVec<[u8; 16]>;
/// Nanoseconds since the store was made.
pub(super) type Time = u64;

#[derive(Default)]
pub(super) struct Table {
    entries: FxHashMap<Digest, (Value, Lifespan)>,
    /// The writes in their order, by the binary logarithm of their lifetimes. A write stays here after
    /// its entry was replaced or removed, until it reaches the front or such writes are the majority.
    queues: BTreeMap<Option<u32>, VecDeque<(Digest, Lifespan)>>,
    bytes: usize,
    last_write: Time,
}

/// When an entry was written and when it expires. Each write has its own `start`, so this also identifies it.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct Lifespan {
    start: Time,
    end: Time,
}

impl Lifespan {
    /// The fraction of the lifespan that has passed, or infinity once the entry has expired.
    fn share_used(self, now: Time) -> f64 {
        if now >= self.end {
            return f64::INFINITY;
        }
        now.saturating_sub(self.start) as f64 / (self.end - self.start) as f64
    }
}

impl Table {
    pub(super) fn get(&self, key: Digest, now: Time) -> Option<&Value> {
        let (value, lifespan) = self.entries.get(&key)?;
        (now < lifespan.end).then_some(value)
    }

    pub(super) fn set(
        &mut self,
        key: Digest,
        value: Value,
        lifetime: Duration,
        now: Time,
    ) -> Lifespan {
        self.last_write = now.max(self.last_write + 1);
        let lifespan = Lifespan {
            start: self.last_write,
            end: now.saturating_add(lifetime.as_nanos() as u64),
        };
        self.bytes += ENTRY_BYTES + value.len();
        if let Some((replaced, _)) = self.entries.insert(key, (value, lifespan)) {
            self.bytes -= ENTRY_BYTES + replaced.len();
        }
        let queue = self.queues.entry(lifetime.as_secs().checked_ilog2());
        queue.or_default().push_back((key, lifespan));
        lifespan
    }

    pub(super) fn remove(&mut self, key: Digest) {
        if let Some((value, _)) = self.entries.remove(&key) {
            self.bytes -= ENTRY_BYTES + value.len();
        }
    }

    /// Removes the entry that this write made, and says whether it was still there.
    pub(super) fn remove_if_current(&mut self, key: Digest, write: Lifespan) -> bool {
        let is_current = is_current(&self.entries, key, write);
        if is_current {
            self.remove(key);
        }
        is_current
    }

    /// Removes expired entries, and evicts others until the table fits in `max_bytes`. Returns the number
    /// evicted.
    ///
    /// The entry that has used most of its lifetime goes first. If it were the one closest to expiry, a
    /// table full of long-lived entries would evict each short-lived one as soon as it was written.
    pub(super) fn trim(&mut self, max_bytes: usize, now: Time) -> u64 {
        let mut evicted = 0;
        loop {
            let is_full = self.bytes > max_bytes;
            let fronts = (self.queues.values_mut())
                .filter_map(|queue| Some((queue.front()?.1.share_used(now), queue)));
            let oldest = fronts.max_by(|a, b| a.0.total_cmp(&b.0));
            let Some((key, write)) = oldest
                .filter(|(share_used, _)| is_full || *share_used >= 1.0)
                .and_then(|(_, queue)| queue.pop_front())
            else {
                break;
            };
            evicted += u64::from(self.remove_if_current(key, write) && now < write.end);
        }
        let queued: usize = self.queues.values().map(VecDeque::len).sum();
        if queued > 2 * self.entries.len() {
            self.drop_stale_writes();
        }
        evicted
    }

    fn drop_stale_writes(&mut self) {
        for queue in self.queues.values_mut() {
            queue.retain(|&(key, write)| is_current(&self.entries, key, write));
            queue.shrink_to(2 * queue.len());
        }
    }
}

fn is_current(
    entries: &FxHashMap<Digest, (Value, Lifespan)>,
    key: Digest,
    write: Lifespan,
) -> bool {
    entries.get(&key).is_some_and(|(_, own)| *own == write)
}

#[cfg(test)]
mod tests {
    use super::*;

    const SECOND: Time = 1_000_000_000;
    const MINUTE: Duration = Duration::from_secs(60);

    #[test]
    fn what_has_expired_is_gone_and_what_has_used_most_of_its_lifetime_makes_room() {
        let mut table = Table::default();
        for (key, minutes) in [(0, 1), (1, 30), (2, 3), (3, 10)] {
            table.set(key, Value::new(), minutes * MINUTE, 0);
        }
        let now = 61 * SECOND;
        assert_eq!(table.get(0, now), None);
        assert_eq!(table.trim(2 * ENTRY_BYTES, now), 1);
        let left = [0, 1, 2, 3].map(|key| table.get(key, now).is_some());
        assert_eq!(
            (left, table.bytes),
            ([false, true, false, true], 2 * ENTRY_BYTES)
        );
    }

    #[test]
    fn a_table_full_of_long_lived_entries_still_keeps_new_short_lived_ones() {
        let mut table = Table::default();
        for second in 0..2000 {
            let (now, key) = (second * SECOND, Digest::from(second));
            table.set(2 * key, Value::new(), 60 * MINUTE, now);
            table.set(2 * key + 1, Value::new(), 10 * MINUTE, now);
            table.trim(700 * ENTRY_BYTES, now);
            let earlier = key.saturating_sub(90);
            assert!(table.get(2 * earlier + 1, now).is_some(), "at {second} s");
        }
    }

    #[test]
    fn writing_one_key_again_and_again_takes_no_more_memory_and_evicts_nothing() {
        let mut table = Table::default();
        table.set(0, Value::new(), MINUTE, 0);
        for now in 0..1000 {
            table.set(1, Value::new(), MINUTE, now);
            assert_eq!(table.trim(2 * ENTRY_BYTES, now), 0);
            assert!(table.queues.values().map(VecDeque::len).sum::<usize>() <= 4);
        }
        assert!(table.get(0, 1000).is_some());
    }
}
