//! Many short lists in one allocation.

use std::ops::Range;

use crate::support::footprint;

/// A list whose items are in a [`Pool`]. The default is empty.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct List {
    start: u32,
    len: u32,
    capacity: u32,
}

/// Backing storage for many lists. A list that outgrows its range moves to the end with double the
/// capacity. Its old range stays unused until the pool is cleared.
#[derive(Clone, Debug)]
pub(super) struct Pool<T> {
    items: Vec<T>,
    /// Items before this index belong to a checkpoint, so a list there is copied before it is changed.
    frozen: u32,
}

/// Converts a position to `u32`. Panics on a trace over 4 GiB, which loses only that trace.
#[inline]
pub(super) fn offset(position: usize) -> u32 {
    assert!(position <= u32::MAX as usize, "a trace is over 4 GiB");
    position as u32
}

impl List {
    #[inline]
    pub(super) fn len(self) -> usize {
        self.len as usize
    }

    pub(super) fn truncate(&mut self, len: usize) {
        self.len = self.len().min(len) as u32;
        // A later push must not overwrite what a checkpoint still has.
        self.capacity = self.len;
    }

    /// Shifts the list after its pool was appended to a pool of `base` items.
    pub(super) fn rebase(&mut self, base: u32) {
        self.start += base;
    }

    #[inline]
    fn range(self) -> Range<usize> {
        self.start as usize..self.start as usize + self.len()
    }
}

impl<T> Default for Pool<T> {
    fn default() -> Self {
        let items = Vec::new();
        Self { items, frozen: 0 }
    }
}

impl<T: Copy> Pool<T> {
    /// How many places are taken, the unused ones included.
    #[inline]
    pub(super) fn len(&self) -> u32 {
        offset(self.items.len())
    }

    #[inline]
    pub(super) fn get(&self, list: List) -> &[T] {
        &self.items[list.range()]
    }

    #[inline]
    pub(super) fn get_mut(&mut self, list: &mut List) -> &mut [T] {
        if list.start < self.frozen {
            self.move_to_end(list);
        }
        &mut self.items[list.range()]
    }

    /// Appends an item. A frozen list need not be copied, because appending leaves the checkpoint's items
    /// unchanged.
    #[inline]
    pub(super) fn push(&mut self, list: &mut List, item: T) {
        if list.len < list.capacity {
            self.items[list.range().end] = item;
        } else if list.len == 0 || list.range().end == self.items.len() {
            self.items.push(item);
            list.capacity = list.len + 1;
            list.start = self.len() - list.capacity;
        } else {
            self.move_to_end(list);
            self.items.resize(self.items.len() + list.len(), item);
            list.capacity = 2 * list.len;
        }
        list.len += 1;
    }

    pub(super) fn remove(&mut self, list: &mut List, index: usize) {
        self.get_mut(list).copy_within(index + 1.., index);
        list.len -= 1;
    }

    fn move_to_end(&mut self, list: &mut List) {
        let start = self.len();
        self.items.extend_from_within(list.range());
        list.start = start;
        list.capacity = list.len;
    }

    /// Appends the items of `other`, calling `rebase` on each to fix its offsets.
    pub(super) fn append(&mut self, other: &Self, rebase: impl FnMut(&mut T)) {
        let start = self.items.len();
        self.items.extend_from_slice(&other.items);
        self.items[start..].iter_mut().for_each(rebase);
    }

    /// Takes a checkpoint. Copies of the current lists remain valid for a rollback.
    #[inline]
    pub(super) fn freeze(&mut self) {
        self.frozen = self.len();
    }

    /// Ends the checkpoint, and unless `keep` is set forgets all that was added since.
    #[inline]
    pub(super) fn thaw(&mut self, keep: bool) {
        if !keep {
            self.items.truncate(self.frozen as usize);
        }
        self.frozen = 0;
    }

    pub(super) fn clear(&mut self) {
        self.items.clear();
        self.frozen = 0;
    }

    pub(super) fn shrink_to_fit(&mut self) {
        self.items.shrink_to_fit();
    }

    pub(super) fn footprint(&self) -> usize {
        footprint::of_vec(&self.items)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn lists_behave_as_vectors_and_go_back_to_a_checkpoint(
            rounds in prop::collection::vec((prop::collection::vec((0..3usize, 0..7u8, any::<u8>()), 0..40), any::<bool>()), 1..5),
        ) {
            let (mut pool, mut lists) = (Pool::default(), [List::default(); 3]);
            let mut vectors = [const { Vec::new() }; 3];
            for (steps, keep) in rounds {
                let before = (lists, vectors.clone());
                pool.freeze();
                for (which, action, item) in steps {
                    let (list, vector) = (&mut lists[which], &mut vectors[which]);
                    match (action, usize::from(item).checked_rem(vector.len())) {
                        (0, Some(at)) => (pool.get_mut(list)[at], vector[at]) = (item, item),
                        (1, Some(at)) => _ = (pool.remove(list, at), vector.remove(at)),
                        (2, Some(at)) => _ = (list.truncate(at), vector.truncate(at)),
                        _ => _ = (pool.push(list, item), vector.push(item)),
                    }
                }
                pool.thaw(keep);
                if !keep {
                    (lists, vectors) = before;
                }
                prop_assert_eq!(lists.map(|list| pool.get(list).to_vec()), vectors.clone());
            }
        }
    }

    #[test]
    fn lists_that_grow_in_turns_take_room_in_proportion() {
        let (mut pool, mut lists) = (Pool::default(), [List::default(); 2]);
        (0..10_000).for_each(|item| pool.push(&mut lists[item % 2], item));
        assert!(pool.len() < 4 * 10_000, "{}", pool.len());
    }
}
