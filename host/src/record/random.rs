//! Random numbers for ids.
//!
//! Ids must differ between replicas that start at the same moment, so the seed comes from the
//! system, and not from the clock as fastrand's own does. Each host fetches one, so that processes
//! forked from one parent differ too. A thread derives its own from it without a system call.

use std::cell::Cell;
use std::hash::{BuildHasher, DefaultHasher, Hash, Hasher, RandomState};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

static PROCESS_SEED: AtomicU64 = AtomicU64::new(0);
static THREADS: AtomicU64 = AtomicU64::new(0);

/// Reseeds the process. Call it on a new thread, because `RandomState` reads system randomness only once
/// per thread.
pub(super) fn seed() {
    PROCESS_SEED.store(RandomState::new().hash_one(()), Relaxed);
}

#[inline]
pub(super) fn random() -> u64 {
    thread_local! {
        /// The process seed that this generator was derived from, and the generator's state.
        static STATE: Cell<(u64, u64)> = const { Cell::new((0, 0)) };
    }
    let (source, state) = STATE.get();
    let seed = PROCESS_SEED.load(Relaxed);
    let mut generator = fastrand::Rng::with_seed(if source == seed { state } else { derive(seed) });
    let number = generator.u64(..);
    STATE.set((seed, generator.get_seed()));
    number
}

#[cold]
fn derive(seed: u64) -> u64 {
    let mut hasher = DefaultHasher::new();
    (seed, THREADS.fetch_add(1, Relaxed)).hash(&mut hasher);
    hasher.finish()
}
