//! A limit in bytes that many holders share.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

#[derive(Debug)]
pub(crate) struct Budget {
    used: AtomicUsize,
    max: usize,
}

/// Bytes taken from a [`Budget`]. Dropping it gives them back.
#[derive(Debug)]
pub(crate) struct Lease {
    budget: Arc<Budget>,
    bytes: usize,
}

impl Budget {
    pub(crate) fn new(max: usize) -> Arc<Self> {
        let used = AtomicUsize::new(0);
        Arc::new(Self { used, max })
    }

    /// Takes all of `bytes` or none.
    #[inline]
    pub(crate) fn take(&self, bytes: usize) -> bool {
        let fits = |used: usize| used.checked_add(bytes).filter(|&sum| sum <= self.max);
        self.used.fetch_update(Relaxed, Relaxed, fits).is_ok()
    }

    pub(crate) fn left(&self) -> usize {
        self.max - self.used.load(Relaxed)
    }

    pub(crate) fn used(&self) -> usize {
        self.used.load(Relaxed)
    }

    pub(crate) fn max(&self) -> usize {
        self.max
    }

    pub(crate) fn give_back(&self, bytes: usize) {
        self.used.fetch_sub(bytes, Relaxed);
    }

    /// Creates an empty lease.
    pub(crate) fn lease(self: &Arc<Self>) -> Lease {
        let budget = self.clone();
        Lease { budget, bytes: 0 }
    }
}

impl Lease {
    pub(crate) fn grow(&mut self, bytes: usize) -> bool {
        let taken = self.budget.take(bytes);
        self.bytes += if taken { bytes } else { 0 };
        taken
    }

    pub(crate) fn bytes(&self) -> usize {
        self.bytes
    }

    /// Moves up to `bytes` to a lease of their own.
    pub(crate) fn split_off(&mut self, bytes: usize) -> Self {
        let mut part = self.budget.lease();
        self.transfer(bytes, &mut part);
        part
    }

    /// Moves up to `bytes` to another lease of the same budget.
    pub(crate) fn transfer(&mut self, bytes: usize, to: &mut Self) {
        let bytes = bytes.min(self.bytes);
        self.bytes -= bytes;
        to.bytes += bytes;
    }

    /// Reserves space in `buffer` for `more` bytes, and grows the lease to the buffer's capacity. The
    /// lease must cover only this buffer. The capacity doubles as far as `max_capacity` and the budget
    /// allow. Returns `false` if the budget cannot cover the bytes needed.
    pub(crate) fn reserve(
        &mut self,
        buffer: &mut Vec<u8>,
        more: usize,
        max_capacity: usize,
    ) -> bool {
        let needed = buffer.len() + more;
        if needed <= self.bytes {
            return true;
        }
        let doubled = (2 * self.bytes).min(max_capacity).max(needed);
        let taken = self.grow(doubled - self.bytes) || self.grow(needed - self.bytes);
        if taken {
            buffer.reserve_exact(self.bytes - buffer.len());
        }
        taken
    }

    pub(crate) fn shrink_to(&mut self, bytes: usize) {
        self.budget.give_back(self.bytes - bytes);
        self.bytes = bytes;
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.budget.give_back(self.bytes);
    }
}

/// An optional lease for the memory of the value that contains it. It is bookkeeping and not data, so all
/// charges compare equal and a clone holds no lease.
#[derive(Default)]
pub(crate) struct Charge {
    lease: Option<Arc<Lease>>,
}

impl Charge {
    pub(crate) fn is_held(&self) -> bool {
        self.lease.is_some()
    }

    /// Shares the lease with a value that replaces this one. The lease ends when both are dropped.
    pub(crate) fn share(&self) -> Self {
        Self {
            lease: self.lease.clone(),
        }
    }
}

impl From<Lease> for Charge {
    fn from(lease: Lease) -> Self {
        Self {
            lease: Some(Arc::new(lease)),
        }
    }
}

impl Clone for Charge {
    fn clone(&self) -> Self {
        Self::default()
    }
}

impl PartialEq for Charge {
    fn eq(&self, _: &Self) -> bool {
        true
    }
}

impl fmt::Debug for Charge {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Charge")
    }
}
