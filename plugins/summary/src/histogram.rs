//! A histogram of durations. A bucket's width is at most 1/64 of its value, so under 4,000 cover all of
//! `u64`.

use std::collections::BTreeMap;

const PRECISION_BITS: u32 = 6;

/// For each non-empty bucket, the number of durations and the longest one.
#[derive(Default)]
pub(crate) struct Histogram(BTreeMap<u16, (u64, u64)>);

impl Histogram {
    pub(crate) fn add(&mut self, nanos: u64) {
        let shift = nanos.max(1).ilog2().saturating_sub(PRECISION_BITS);
        let bucket = (u64::from(shift) << PRECISION_BITS) + (nanos >> shift);
        let (count, longest) = self.0.entry(bucket as u16).or_default();
        *count += 1;
        *longest = nanos.max(*longest);
    }

    pub(crate) fn count(&self) -> u64 {
        self.0.values().map(|&(count, _)| count).sum()
    }

    /// An observed duration that is at most 1.6% above the true quantile.
    pub(crate) fn quantile(&self, share: f64) -> u64 {
        let (rank, mut seen) = ((self.count() as f64 * share).ceil() as u64, 0);
        let bucket = self.0.values().find(|(count, _)| {
            seen += count;
            seen >= rank
        });
        bucket.map_or(0, |&(_, longest)| longest)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn quantiles_are_close_and_buckets_are_few() {
        let mut histogram = Histogram::default();
        (1..=100_000).for_each(|micros| histogram.add(micros * 1000));
        assert!((50_000_000..50_800_000).contains(&histogram.quantile(0.5)));
        assert!((99_000_000..=100_000_000).contains(&histogram.quantile(0.99)));
        assert!(histogram.0.len() < 1000);
        histogram.add(u64::MAX);
        assert_eq!(histogram.quantile(1.0), u64::MAX);
    }
}
