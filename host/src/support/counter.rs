//! Counters.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};

use crossbeam_utils::CachePadded;

use super::sync::Mutex;

/// A monotonic counter. It uses release/acquire ordering, so a reader also sees the work that was counted.
#[derive(Debug, Default)]
pub(crate) struct Counter(AtomicU64);

impl Counter {
    #[inline]
    pub(crate) fn add(&self, amount: u64) {
        self.0.fetch_add(amount, Ordering::Release);
    }

    /// Counts one, and returns the new count.
    pub(crate) fn next(&self) -> u64 {
        self.0.fetch_add(1, Ordering::Release) + 1
    }

    #[inline]
    pub(crate) fn increment(&self) {
        self.add(1);
    }

    pub(crate) fn get(&self) -> u64 {
        self.0.load(Ordering::Acquire)
    }
}

/// A [`Counter`] that every request increments, striped across cache lines by thread. Writing to a line
/// that another core wrote last costs more than the rest of an unsampled request.
#[derive(Debug, Default)]
pub(crate) struct StripedCounter([CachePadded<Counter>; STRIPES]);

const STRIPES: usize = 16;

impl StripedCounter {
    #[inline]
    pub(crate) fn increment(&self) {
        static THREADS: AtomicUsize = AtomicUsize::new(0);
        thread_local! {
            static STRIPE: usize = THREADS.fetch_add(1, Ordering::Relaxed);
        }
        self.0[STRIPE.with(|stripe| stripe % STRIPES)].increment();
    }

    pub(crate) fn add(&self, amount: u64) {
        self.0[0].add(amount);
    }

    pub(crate) fn get(&self) -> u64 {
        self.0.iter().map(|stripe| stripe.get()).sum()
    }
}

/// Counts of rare events, keyed by reason.
#[derive(Debug, Default)]
pub(crate) struct ByReason(Mutex<BTreeMap<&'static str, u64>>);

impl ByReason {
    pub(crate) fn increment(&self, reason: &'static str) {
        *self.0.lock().entry(reason).or_default() += 1;
    }

    pub(crate) fn get(&self) -> BTreeMap<&'static str, u64> {
        self.0.lock().clone()
    }
}
