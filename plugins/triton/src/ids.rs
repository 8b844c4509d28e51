//! Keeps the ids in one output unique, as Triton's tools require, although each source counts from 1.

use std::collections::BTreeMap;

/// Substitute ids count up from here, which no source reaches.
const FIRST_SUBSTITUTE: i64 = 1_000_000_000_001;
/// Beyond this many ranges, the lowest two are merged, and the gap between them counts as used.
const MAX_RANGES: usize = 4096;

#[derive(Default)]
pub(crate) struct Ids {
    /// Maps the first id of each run of used ids to the last.
    used: BTreeMap<i64, i64>,
}

impl Ids {
    /// Returns `wanted`, or a substitute if that is missing, out of range or already used.
    pub(crate) fn take(&mut self, wanted: Option<i64>) -> i64 {
        let is_free = |&id: &i64| self.run_with(id).is_none();
        let id = wanted
            .filter(|id| (1..=i64::MAX / 2).contains(id))
            .filter(is_free);
        let substitute = || {
            self.run_with(FIRST_SUBSTITUTE)
                .map_or(FIRST_SUBSTITUTE, |(_, last)| last + 1)
        };
        let id = id.unwrap_or_else(substitute);
        let first = self.run_with(id - 1).map_or(id, |(first, _)| first);
        let last = self.used.remove(&(id + 1)).unwrap_or(id);
        self.used.insert(first, last);
        if self.used.len() > MAX_RANGES
            && let Some(((first, _), (_, last))) = self.used.pop_first().zip(self.used.pop_first())
        {
            self.used.insert(first, last);
        }
        id
    }

    fn run_with(&self, id: i64) -> Option<(i64, i64)> {
        let (&first, &last) = self.used.range(..=id).next_back()?;
        (id <= last).then_some((first, last))
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn an_id_is_kept_until_it_comes_again() {
        let mut ids = Ids::default();
        let taken = [3, 1, 2, 2, 5, 3].map(|id| ids.take(Some(id)));
        assert_eq!(taken, [3, 1, 2, FIRST_SUBSTITUTE, 5, FIRST_SUBSTITUTE + 1]);
    }

    #[test]
    fn scattered_ids_stay_unique_in_bounded_memory() {
        let (mut ids, mut all) = (Ids::default(), BTreeSet::new());
        for number in 0..50_000 {
            let wanted = number * 7919 % 30_011 * 3 + FIRST_SUBSTITUTE * (number % 2);
            assert!(all.insert(ids.take(Some(wanted))));
        }
        assert!(ids.used.len() <= MAX_RANGES);
    }
}
