//! A map whose entries expire, and are evicted when it is full.

use rustc_hash::FxHashMap;

use super::entry::{Entry, Time};

/// Growing or sweeping one shard holds up the plugin's other instances far less than a whole table would.
const SHARDS: usize = 16;
/// The number of entries that a full shard looks at to decide which are the oldest.
const SAMPLE: usize = 512;
/// A full shard evicts one in this many entries.
const EVICTED_FRACTION: usize = 8;
const MIN_SWEPT_BYTES: usize = 16 << 10;

/// A keyed hash that stands for a key. Among a million entries, one lookup in 10^13 finds another key's.
pub(super) type Digest = u64;

#[derive(Default)]
pub(super) struct Table {
    shards: [Shard; SHARDS],
}

#[derive(Default)]
struct Shard {
    entries: FxHashMap<Digest, Entry>,
    bytes: usize,
    /// The size after expired entries were last removed. They are removed again when it has doubled.
    swept_bytes: usize,
}

impl Table {
    pub(super) fn get(&self, key: Digest, now: Time) -> Option<&Entry> {
        let entry = self.shards[shard_of(key)].entries.get(&key);
        entry.filter(|entry| entry.is_live(now))
    }

    pub(super) fn set(&mut self, key: Digest, entry: Entry) {
        let shard = &mut self.shards[shard_of(key)];
        shard.bytes += entry.bytes();
        shard.bytes -= shard
            .entries
            .insert(key, entry)
            .map_or(0, |old| old.bytes());
    }

    pub(super) fn remove(&mut self, key: Digest) {
        let shard = &mut self.shards[shard_of(key)];
        shard.bytes -= shard.entries.remove(&key).map_or(0, |old| old.bytes());
    }

    /// Evicts entries until the table fits in `max_bytes`, and returns their number.
    pub(super) fn trim(&mut self, max_bytes: usize, now: Time) -> u64 {
        let trim = |shard: &mut Shard| shard.trim(max_bytes / SHARDS, now);
        self.shards.iter_mut().map(trim).sum()
    }
}

impl Shard {
    fn trim(&mut self, max_bytes: usize, now: Time) -> u64 {
        if self.bytes <= (2 * self.swept_bytes).max(MIN_SWEPT_BYTES).min(max_bytes) {
            return 0;
        }
        self.retain(|_, entry| entry.is_live(now));
        let live = self.entries.len();
        // Leave some room, or a nearly full shard would be swept after every write.
        while self.bytes > max_bytes - max_bytes / (2 * EVICTED_FRACTION) {
            self.evict_oldest(now);
        }
        self.entries.shrink_to_fit();
        self.swept_bytes = self.bytes;
        (live - self.entries.len()) as u64
    }

    /// Evicts the entries that have used most of their lifetimes. If it took those closest to expiry, a
    /// table full of long-lived entries would evict each short-lived one as soon as it was written.
    fn evict_oldest(&mut self, now: Time) {
        // Floats that are not negative are ordered like their bits. The key breaks ties.
        let rank = |key: Digest, entry: &Entry| (entry.share_used(now).to_bits(), key);
        // The map's order has nothing to do with age, so its first entries are a random sample.
        let sample = self.entries.iter().take(SAMPLE);
        let mut ranks = Vec::from_iter(sample.map(|(&key, entry)| rank(key, entry)));
        let kept = ranks.len() - ranks.len().div_ceil(EVICTED_FRACTION);
        let first_evicted = *ranks.select_nth_unstable(kept).1;
        self.retain(|key, entry| rank(key, entry) < first_evicted);
    }

    fn retain(&mut self, keeps: impl Fn(Digest, &Entry) -> bool) {
        let removed = self.entries.extract_if(|&key, entry| !keeps(key, entry));
        self.bytes -= removed.map(|(_, entry)| entry.bytes()).sum::<usize>();
    }
}

fn shard_of(key: Digest) -> usize {
    key as usize % SHARDS
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use xxhash_rust::xxh3::xxh3_64;

    use super::*;

    const SECOND: Time = 1000;
    const MINUTE: Time = 60 * SECOND;

    fn key(number: u64) -> Digest {
        xxh3_64(&number.to_le_bytes())
    }

    fn entry(lifetime: Time, now: Time) -> Entry {
        Entry::new(Vec::new(), Duration::from_millis(lifetime), now)
    }

    fn bytes(table: &Table) -> usize {
        table.shards.iter().map(|shard| shard.bytes).sum()
    }

    #[test]
    fn expired_entries_free_their_memory_long_before_the_table_is_full() {
        let mut table = Table::default();
        for now in 0..100 * SECOND {
            table.set(key(now), entry(SECOND, now));
            assert_eq!(table.trim(64 << 20, now), 0);
        }
        assert!(bytes(&table) <= SHARDS * MIN_SWEPT_BYTES);
    }

    #[test]
    fn a_full_table_shortens_all_lifetimes_in_the_same_proportion() {
        // Each second has one entry of each lifetime, and there is room for half of all that are live.
        let lifetimes = [100 * MINUTE, 600 * MINUTE];
        let max_bytes = 700 * 60 / 2 * entry(0, 0).bytes();
        let (mut table, mut evicted) = (Table::default(), 0);
        for second in 0..50_000 {
            let now = second * SECOND;
            for (kind, lifetime) in (0..).zip(lifetimes) {
                table.set(key(2 * second + kind), entry(lifetime, now));
                let written = second.saturating_sub(lifetime / 3 / SECOND);
                assert!(table.get(key(2 * written + kind), now).is_some());
            }
            evicted += table.trim(max_bytes, now);
            assert!(bytes(&table) <= max_bytes);
        }
        assert!(evicted > 50_000, "{evicted}");
    }

    #[test]
    fn the_default_limit_holds_over_a_million_small_entries_in_about_that_much_memory() {
        let (mut table, max_bytes) = (Table::default(), 64 << 20);
        for number in 0..1_250_000 {
            table.set(key(number), entry(MINUTE, 0));
        }
        assert_eq!(table.trim(max_bytes, 0), 0);
        let room: usize = (table.shards.iter().map(|shard| shard.entries.capacity())).sum();
        let allocated = room / 7 * 8 * (size_of::<(Digest, Entry)>() + 1);
        assert!(allocated < max_bytes / 10 * 11, "{allocated}");
    }

    #[test]
    fn entries_of_one_age_are_not_all_evicted_at_once() {
        let mut table = Table::default();
        for number in 0..16_000 {
            table.set(key(number), entry(MINUTE, 0));
        }
        let evicted = table.trim(bytes(&table), 0);
        assert!((1..4000).contains(&evicted), "{evicted}");
    }

    #[test]
    fn writing_one_key_again_and_again_takes_no_more_memory_and_evicts_nothing() {
        let mut table = Table::default();
        for now in 0..1000 {
            table.set(1, entry(MINUTE, now));
            assert_eq!(table.trim(4096, now), 0);
        }
        assert_eq!(bytes(&table), entry(0, 0).bytes());
    }
}
