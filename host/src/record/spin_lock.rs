//! The lock of a slot. A request takes it for every operation, and almost never finds it taken.
//!
//! An ordinary mutex checks for waiters on release, with a second atomic operation that costs as much as
//! the work under the lock. Here waiters poll instead.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::time::Duration;

use lock_api::{GuardSend, RawMutex};

/// Enough for a holder that is running to finish an operation.
const SPINS: u32 = 100;
/// How long to sleep once spinning has failed. The holder has probably been descheduled and needs the core.
const NAP: Duration = Duration::from_micros(20);

pub(super) type SpinLock<T> = lock_api::Mutex<RawSpinLock, T>;

pub(super) struct RawSpinLock(AtomicBool);

#[allow(unsafe_code, reason = "the trait asks for a promise of exclusion")]
// SAFETY: only the swap that finds the flag clear takes the lock, and only `unlock` clears it.
// Their Acquire and Release order each holder's accesses after those of the one before.
unsafe impl RawMutex for RawSpinLock {
    const INIT: Self = Self(AtomicBool::new(false));
    type GuardMarker = GuardSend;

    #[inline]
    fn lock(&self) {
        while !self.try_lock() {
            self.wait();
        }
    }

    #[inline]
    fn try_lock(&self) -> bool {
        !self.0.swap(true, Acquire)
    }

    #[inline]
    unsafe fn unlock(&self) {
        self.0.store(false, Release);
    }
}

impl RawSpinLock {
    #[cold]
    fn wait(&self) {
        let mut spins = 0;
        while self.0.load(Relaxed) {
            if spins < SPINS {
                spins += 1;
                std::hint::spin_loop();
            } else {
                std::thread::sleep(NAP);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn more_threads_than_cores_lose_no_update() {
        let count = SpinLock::new(0);
        let add = || (0..50_000).for_each(|_| *count.lock() += 1);
        std::thread::scope(|scope| (0..16).for_each(|_| drop(scope.spawn(add))));
        assert_eq!(count.into_inner(), 800_000);
    }
}
