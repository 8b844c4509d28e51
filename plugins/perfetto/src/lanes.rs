//! Assigns slices to lanes. Slices on one lane must nest, and those of different traces must not overlap.

use std::collections::BTreeMap;
use std::ops::Range;

/// Beyond this many busy periods, a lane merges its first two.
const MAX_PERIODS: usize = 256;

/// For each lane, a map from the start of each busy period to its end. Traces arrive in any order.
#[derive(Default)]
pub(crate) struct Lanes(Vec<BTreeMap<i64, i64>>);

/// A group of nested slices from one trace.
struct Track {
    time: Range<i64>,
    /// The ends of the slices that are open.
    open: Vec<i64>,
}

impl Lanes {
    pub(crate) fn len(&self) -> usize {
        self.0.len()
    }

    /// Returns the lane of each slice of one trace. `slices` must be sorted by start, and then longest first.
    pub(crate) fn place(&mut self, slices: impl Iterator<Item = Range<i64>>) -> Vec<usize> {
        let mut tracks = Vec::<Track>::new();
        let track_of = |slice: Range<i64>| {
            let fits = |track: &mut Track| {
                while track.open.pop_if(|end| *end <= slice.start).is_some() {}
                track.open.last().is_none_or(|&end| slice.end <= end)
            };
            let number = tracks.iter_mut().position(fits).unwrap_or(tracks.len());
            if number == tracks.len() {
                tracks.push(Track {
                    time: slice.clone(),
                    open: Vec::new(),
                });
            }
            let track = &mut tracks[number];
            track.open.push(slice.end);
            track.time.end = track.time.end.max(slice.end);
            number
        };
        let numbers: Vec<_> = slices.map(track_of).collect();
        let lanes: Vec<_> = tracks
            .into_iter()
            .map(|track| self.reserve(track.time))
            .collect();
        numbers.into_iter().map(|number| lanes[number]).collect()
    }

    fn reserve(&mut self, time: Range<i64>) -> usize {
        // A zero-length slice still occupies its lane.
        let end = time.end.max(time.start + 1);
        let is_free = |busy: &BTreeMap<i64, i64>| {
            (busy.range(..end).next_back()).is_none_or(|(_, &until)| until <= time.start)
        };
        let lane = self.0.iter().position(is_free).unwrap_or(self.0.len());
        self.0
            .resize_with(self.0.len().max(lane + 1), BTreeMap::new);
        let busy = &mut self.0[lane];
        busy.insert(time.start, end);
        if busy.len() > MAX_PERIODS
            && let Some(((start, _), (_, end))) = busy.pop_first().zip(busy.pop_first())
        {
            busy.insert(start, end);
        }
        lane
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn overlapping_slices_get_lanes_of_their_own_and_free_lanes_are_used_again() {
        let mut lanes = Lanes::default();
        let mut place =
            |slices: &[(i64, i64)]| lanes.place(slices.iter().map(|&(start, end)| start..end));
        assert_eq!(
            place(&[(10, 20), (10, 15), (13, 18), (15, 16)]),
            [0, 0, 1, 0]
        );
        assert_eq!(place(&[(12, 14)]), [2]);
        assert_eq!(place(&[(18, 30)]), [1]);
        assert_eq!(place(&[(0, 10)]), [0]);
    }
}
