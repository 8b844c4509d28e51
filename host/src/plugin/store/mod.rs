//! The table that all instances of one plugin share, and one call's changes to it.

mod entry;
mod table;

use std::hash::{BuildHasher, RandomState};
use std::time::{Duration, Instant};

use rustc_hash::FxHashMap;
use wasmtime::{Result, ensure};
use xxhash_rust::xxh3::xxh3_64_with_seed;

use self::entry::{Entry, Time};
use self::table::{Digest, Table};
use crate::support::counter::Counter;
use crate::support::sync::Mutex;

const MAX_KEY_BYTES: usize = 1 << 10;
const MAX_VALUE_BYTES: usize = 64 << 10;

pub(crate) struct Store {
    table: Mutex<Table>,
    /// Seeds the hash of each key. It is secret, since clients choose many of the keys.
    seed: u64,
    created: Instant,
    /// Entries that were evicted before they expired.
    pub(crate) evicted: Counter,
}

/// The changes of one call, which the plugin's other instances see only once it has succeeded.
#[derive(Default)]
pub(super) struct Changes {
    /// `None` removes the key.
    pending: FxHashMap<Digest, Option<(Vec<u8>, Duration)>>,
    /// Keys added by `insert`. Its result is needed immediately, so it writes to the shared table at once
    /// and is rolled back if the call fails.
    inserted: Vec<(Digest, Entry)>,
}

impl Default for Store {
    fn default() -> Self {
        Self {
            table: Mutex::default(),
            seed: RandomState::new().hash_one(()),
            created: Instant::now(),
            evicted: Counter::default(),
        }
    }
}

impl Store {
    fn digest(&self, key: &[u8]) -> Digest {
        xxh3_64_with_seed(key, self.seed)
    }

    fn now(&self) -> Time {
        self.created.elapsed().as_millis() as Time
    }
}

impl Changes {
    pub(super) fn get(&self, store: &Store, key: &[u8]) -> Option<Vec<u8>> {
        let key = store.digest(key);
        match self.pending.get(&key) {
            Some(change) => change.as_ref().map(|(value, _)| value.clone()),
            None => (store.table.lock().get(key, store.now())).map(|entry| entry.value().to_vec()),
        }
    }

    pub(super) fn set(
        &mut self,
        store: &Store,
        key: &[u8],
        value: Vec<u8>,
        lifetime: Duration,
    ) -> Result<()> {
        check_sizes(key, &value)?;
        self.pending
            .insert(store.digest(key), Some((value, lifetime)));
        Ok(())
    }

    pub(super) fn insert(
        &mut self,
        store: &Store,
        key: &[u8],
        value: Vec<u8>,
        lifetime: Duration,
    ) -> Result<bool> {
        check_sizes(key, &value)?;
        let key = store.digest(key);
        if let Some(change) = self.pending.get_mut(&key) {
            let is_absent = change.is_none();
            change.get_or_insert((value, lifetime));
            return Ok(is_absent);
        }
        let mut table = store.table.lock();
        let now = store.now();
        let is_absent = table.get(key, now).is_none();
        if is_absent {
            let entry = Entry::new(value, lifetime, now);
            table.set(key, entry.clone());
            self.inserted.push((key, entry));
        }
        Ok(is_absent)
    }

    pub(super) fn remove(&mut self, store: &Store, key: &[u8]) {
        self.pending.insert(store.digest(key), None);
    }

    /// Commits the changes if the call succeeded, and rolls back its inserts otherwise.
    pub(super) fn settle(self, store: &Store, has_succeeded: bool, max_bytes: usize) {
        if self.pending.is_empty() && self.inserted.is_empty() {
            return;
        }
        let mut table = store.table.lock();
        let now = store.now();
        if has_succeeded {
            for (key, change) in self.pending {
                match change {
                    Some((value, lifetime)) => table.set(key, Entry::new(value, lifetime, now)),
                    None => table.remove(key),
                }
            }
        } else {
            for (key, entry) in self.inserted {
                // Another call may have replaced it.
                if table.get(key, now) == Some(&entry) {
                    table.remove(key);
                }
            }
        }
        store.evicted.add(table.trim(max_bytes, now));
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
            call.set(&store, b"set", "1".into(), HOUR).unwrap();
            assert!(call.insert(&store, b"inserted", "2".into(), HOUR).unwrap());
            assert_eq!(call.get(&store, b"set"), Some("1".into()));
            assert_eq!(stored(&store, "set"), None);
            let rival = Changes::default().insert(&store, b"inserted", "3".into(), HOUR);
            assert!(!rival.unwrap());

            call.settle(&store, has_succeeded, 1 << 20);
            assert_eq!(stored(&store, "set"), has_succeeded.then(|| "1".into()));
            assert_eq!(
                stored(&store, "inserted"),
                has_succeeded.then(|| "2".into())
            );
        }
    }
}
