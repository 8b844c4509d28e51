//! Random numbers for ids.
//!
//! Ids must differ between replicas that start at the same moment, so the seed comes from the
//! system, and not from the clock as fastrand's own does. It is fetched once, by the host, and each
//! thread derives its own from that without a system call.

use std::cell::Cell;
use std::hash::{BuildHasher, RandomState};
use std::sync::LazyLock;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

static PROCESS_SEED: LazyLock<RandomState> = LazyLock::new(RandomState::new);
static THREADS: AtomicU64 = AtomicU64::new(0);

pub(super) fn seed() {
    LazyLock::force(&PROCESS_SEED);
}

#[inline]
pub(super) fn random() -> u64 {
    thread_local! {
        static STATE: Cell<u64> = Cell::new(PROCESS_SEED.hash_one(THREADS.fetch_add(1, Relaxed)));
    }
    STATE.with(|state| {
        let mut generator = fastrand::Rng::with_seed(state.get());
        let number = generator.u64(..);
        state.set(generator.get_seed());
        number
    })
}
