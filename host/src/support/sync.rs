//! The standard library's locks, without poisoning.
//!
//! Unlike parking_lot's locks, they have no global state. parking_lot keeps a process-wide table of
//! waiting threads, and a forked child would inherit entries for threads that it does not have.

use std::sync::{self, MutexGuard, PoisonError};
use std::time::Instant;

#[derive(Debug, Default)]
pub(crate) struct Mutex<T>(sync::Mutex<T>);

#[derive(Default)]
pub(crate) struct Condvar(sync::Condvar);

impl<T> Mutex<T> {
    pub(crate) const fn new(value: T) -> Self {
        Self(sync::Mutex::new(value))
    }

    #[inline]
    pub(crate) fn lock(&self) -> MutexGuard<'_, T> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(crate) fn get_mut(&mut self) -> &mut T {
        self.0.get_mut().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Condvar {
    pub(crate) fn notify_one(&self) {
        self.0.notify_one();
    }

    pub(crate) fn notify_all(&self) {
        self.0.notify_all();
    }

    /// Waits for a notification, or until `until`. Spurious wake-ups are possible.
    pub(crate) fn wait<'a, T>(
        &self,
        guard: MutexGuard<'a, T>,
        until: Option<Instant>,
    ) -> MutexGuard<'a, T> {
        let Some(until) = until else {
            return self.0.wait(guard).unwrap_or_else(PoisonError::into_inner);
        };
        let woken = self
            .0
            .wait_timeout(guard, until.saturating_duration_since(Instant::now()));
        woken.unwrap_or_else(PoisonError::into_inner).0
    }

    pub(crate) fn wait_while<'a, T>(
        &self,
        guard: MutexGuard<'a, T>,
        holds: impl FnMut(&mut T) -> bool,
        until: Instant,
    ) -> MutexGuard<'a, T> {
        let time = until.saturating_duration_since(Instant::now());
        let woken = self.0.wait_timeout_while(guard, time, holds);
        woken.unwrap_or_else(PoisonError::into_inner).0
    }
}
