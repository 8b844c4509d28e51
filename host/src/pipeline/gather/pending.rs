//! A map that knows the age of its items and the memory that they hold.

use std::collections::{BTreeMap, HashMap};
use std::hash::Hash;

pub(crate) struct Pending<K, V> {
    /// Keyed by arrival number.
    items: BTreeMap<u64, Item<K, V>>,
    arrivals: HashMap<K, u64>,
    next_arrival: u64,
    bytes: usize,
}

pub(crate) struct Item<K, V> {
    pub(crate) key: K,
    pub(crate) value: V,
    pub(crate) bytes: usize,
}

impl<K, V> Default for Pending<K, V> {
    fn default() -> Self {
        Self {
            items: BTreeMap::new(),
            arrivals: HashMap::new(),
            next_arrival: 0,
            bytes: 0,
        }
    }
}

impl<K: Copy + Eq + Hash, V> Pending<K, V> {
    /// What the map itself takes for an item. Both of its tables may be half empty.
    pub(crate) const ITEM_BYTES: usize =
        2 * (size_of::<(u64, Item<K, V>)>() + size_of::<(K, u64)>());

    /// Adds `bytes` to the size of the item for `key`, creating the item with `make` if it is absent.
    pub(crate) fn add(
        &mut self,
        key: K,
        bytes: usize,
        make: impl FnOnce() -> V,
    ) -> &mut Item<K, V> {
        let arrival = *self.arrivals.entry(key).or_insert(self.next_arrival);
        self.next_arrival += 1;
        self.bytes += bytes;
        let item = self.items.entry(arrival).or_insert_with(|| Item {
            key,
            value: make(),
            bytes: 0,
        });
        item.bytes += bytes;
        item
    }

    pub(crate) fn contains(&self, key: K) -> bool {
        self.arrivals.contains_key(&key)
    }

    pub(crate) fn get(&self, key: K) -> Option<&Item<K, V>> {
        self.items.get(self.arrivals.get(&key)?)
    }

    pub(crate) fn remove(&mut self, key: K) -> Option<V> {
        let item = self.items.remove(&self.arrivals.remove(&key)?)?;
        self.bytes -= item.bytes;
        Some(item.value)
    }

    /// Oldest first.
    pub(crate) fn iter(&self) -> impl DoubleEndedIterator<Item = &Item<K, V>> {
        self.items.values()
    }

    pub(crate) fn oldest(&self) -> Option<K> {
        self.iter().next().map(|item| item.key)
    }

    /// The range from the oldest item's arrival number to the number that the next `add` will use. Both
    /// ends only grow.
    pub(crate) fn arrivals(&self) -> std::ops::Range<u64> {
        let oldest = self.items.keys().next().copied();
        oldest.unwrap_or(self.next_arrival)..self.next_arrival
    }

    pub(crate) fn newest_mut(&mut self) -> Option<&mut V> {
        self.items
            .values_mut()
            .next_back()
            .map(|item| &mut item.value)
    }

    pub(crate) fn len(&self) -> usize {
        self.items.len()
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.items.is_empty()
    }

    pub(crate) fn bytes(&self) -> usize {
        self.bytes
    }
}
