//! The table that all instances of one plugin share, and one call's changes to it.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::{Duration, Instant};

use wasmtime::{Result, ensure};

use crate::support::counter::Counter;
use crate::support::sync::Mutex;

const MAX_KEY_BYTES: usize = 1 << 10;
const MAX_VALUE_BYTES: usize = 64 << 10;
/// What an entry takes in the two maps and in the allocator, beside its key and its value.
const ENTRY_BYTES: usize = 256;

type Key = Arc<[u8]>;
/// An entry's expiry time, and a unique number to break ties.
type Expiry = (Instant, u64);

#[derive(Default)]
pub(crate) struct Store {
    table: Mutex<Table>,
    /// Entries that were forgotten early, for want of room.
    pub(crate) evicted: Counter,
}

#[derive(Default)]
struct Table {
    entries: HashMap<Key, (Vec<u8>, Expiry)>,
    by_expiry: BTreeMap<Expiry, Key>,
    bytes: usize,
    writes: u64,
}

/// The changes of one call, which the plugin's other instances see only once it has succeeded.
#[derive(Default)]
pub(super) struct Changes {
    /// `None` removes the key.
    pending: HashMap<Key, Option<(Vec<u8>, Duration)>>,
    /// Keys added by `insert`. Its result is needed immediately, so it writes to the shared table at once
    /// and is rolled back if the call fails.
    inserted: Vec<(Key, Expiry)>,
}

impl Table {
    fn remove(&mut self, key: &[u8]) {
        if let Some((value, expiry)) = self.entries.remove(key) {
            self.by_expiry.remove(&expiry);
            self.bytes -= ENTRY_BYTES + key.len() + value.len();
        }
    }

    fn set(&mut self, key: Key, value: Vec<u8>, lifetime: Duration) -> Expiry {
        self.remove(&key);
        self.writes += 1;
        let expiry = (Instant::now() + lifetime, self.writes);
        self.bytes += ENTRY_BYTES + key.len() + value.len();
        self.by_expiry.insert(expiry, key.clone());
        self.entries.insert(key, (value, expiry));
        expiry
    }

    fn get(&self, key: &[u8]) -> Option<&Vec<u8>> {
        let (value, (expires, _)) = self.entries.get(key)?;
        (*expires > Instant::now()).then_some(value)
    }

    /// Removes expired entries, then evicts those closest to expiry until the table fits in `max_bytes`.
    /// Returns the number evicted.
    fn trim(&mut self, max_bytes: usize) -> u64 {
        let now = Instant::now();
        let mut evicted = 0;
        while let Some((&(expires, _), key)) = self.by_expiry.first_key_value()
            && (expires <= now || self.bytes > max_bytes)
        {
            evicted += u64::from(expires > now);
            self.remove(&key.clone());
        }
        evicted
    }
}

impl Changes {
    pub(super) fn get(&self, store: &Store, key: &[u8]) -> Option<Vec<u8>> {
        match self.pending.get(key) {
            Some(change) => change.as_ref().map(|(value, _)| value.clone()),
            None => store.table.lock().get(key).cloned(),
        }
    }

    pub(super) fn set(&mut self, key: Vec<u8>, value: Vec<u8>, lifetime: Duration) -> Result<()> {
        check_sizes(&key, &value)?;
        self.pending.insert(key.into(), Some((value, lifetime)));
        Ok(())
    }

    pub(super) fn insert(
        &mut self,
        store: &Store,
        key: Vec<u8>,
        value: Vec<u8>,
        lifetime: Duration,
    ) -> Result<bool> {
        check_sizes(&key, &value)?;
        if let Some(change) = self.pending.get_mut(&key[..]) {
            let is_absent = change.is_none();
            change.get_or_insert((value, lifetime));
            return Ok(is_absent);
        }
        let mut table = store.table.lock();
        let is_absent = table.get(&key).is_none();
        if is_absent {
            let key = Key::from(key);
            self.inserted
                .push((key.clone(), table.set(key, value, lifetime)));
        }
        Ok(is_absent)
    }

    pub(super) fn remove(&mut self, key: Vec<u8>) {
        self.pending.insert(key.into(), None);
    }

    /// Commits the changes if the call succeeded, and rolls back its inserts otherwise.
    pub(super) fn settle(self, store: &Store, has_succeeded: bool, max_bytes: usize) {
        if self.pending.is_empty() && self.inserted.is_empty() {
            return;
        }
        let mut table = store.table.lock();
        if has_succeeded {
            for (key, change) in self.pending {
                match change {
                    Some((value, lifetime)) => _ = table.set(key, value, lifetime),
                    None => table.remove(&key),
                }
            }
        } else {
            for (key, expiry) in self.inserted {
                // Another instance may have replaced it since.
                if table.by_expiry.contains_key(&expiry) {
                    table.remove(&key);
                }
            }
        }
        store.evicted.add(table.trim(max_bytes));
    }
}

fn check_sizes(key: &[u8], value: &[u8]) -> Result<()> {
    ensure!(
        key.len() <= MAX_KEY_BYTES && value.len() <= MAX_VALUE_BYTES,
        "it stored a key of {} bytes with a value of {}, and the limits are {MAX_KEY_BYTES} and {MAX_VALUE_BYTES}",
        key.len(),
        value.len()
    );
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    const HOUR: Duration = Duration::from_secs(3600);

    fn stored(store: &Store, key: &str) -> Option<Vec<u8>> {
        Changes::default().get(store, key.as_bytes())
    }

    #[test]
    fn a_call_reads_its_own_writes_and_others_only_those_of_a_success() {
        for has_succeeded in [false, true] {
            let (store, mut call) = <(Store, Changes)>::default();
            call.set("set".into(), "1".into(), HOUR).unwrap();
            assert!(
                call.insert(&store, "inserted".into(), "2".into(), HOUR)
                    .unwrap()
            );
            assert_eq!(call.get(&store, b"set"), Some("1".into()));
            assert_eq!(stored(&store, "set"), None);
            let rival = Changes::default().insert(&store, "inserted".into(), "3".into(), HOUR);
            assert!(!rival.unwrap());

            call.settle(&store, has_succeeded, 1 << 20);
            assert_eq!(stored(&store, "set"), has_succeeded.then(|| "1".into()));
            assert_eq!(
                stored(&store, "inserted"),
                has_succeeded.then(|| "2".into())
            );
        }
    }

    #[test]
    fn what_has_expired_is_gone_and_what_expires_first_makes_room() {
        let (store, mut call) = <(Store, Changes)>::default();
        for (key, hours) in [("expired", 0), ("long", 3), ("short", 1), ("middle", 2)] {
            call.set(key.into(), Vec::new(), hours * HOUR).unwrap();
        }
        call.settle(&store, true, 2 * (ENTRY_BYTES + 8));
        let left = ["expired", "short", "middle", "long"].map(|key| stored(&store, key).is_some());
        assert_eq!((left, store.evicted.get()), ([false, false, true, true], 1));
    }
}
