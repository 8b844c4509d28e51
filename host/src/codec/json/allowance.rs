//! The memory that one body's outlines may take.

use std::sync::Arc;

use crate::codec::{OVER_BUDGET, TOO_LARGE, Unread};
use crate::support::budget::{Budget, Lease};

/// The outline of an ordinary body fits in this, so its usage is read however full the budget is.
const FREE_BYTES: usize = 16 << 10;

/// Accounts for the memory of one body's outlines. Content is refused first: it gets none of the free
/// bytes, and only three quarters of the limit.
pub(crate) struct Allowance {
    lease: Lease,
    used: usize,
    max: usize,
}

impl Allowance {
    pub(crate) fn new(budget: &Arc<Budget>, max: usize) -> Self {
        Self {
            lease: budget.lease(),
            used: 0,
            max,
        }
    }

    pub(crate) fn take(&mut self, bytes: usize, is_content: bool) -> Result<(), Unread> {
        let (free, max) = if is_content {
            (0, self.max / 4 * 3)
        } else {
            (FREE_BYTES, self.max)
        };
        let needed = (self.used + bytes).saturating_sub(free);
        if needed > max {
            return Err(TOO_LARGE);
        }
        if needed > self.lease.bytes() && !self.lease.grow(needed - self.lease.bytes()) {
            return Err(OVER_BUDGET);
        }
        self.used += bytes;
        Ok(())
    }

    /// Makes room in `buffer` for `more` elements. It grows by doubling while that is allowed.
    #[inline]
    pub(crate) fn reserve<T>(
        &mut self,
        buffer: &mut Vec<T>,
        more: usize,
        is_content: bool,
    ) -> Result<(), Unread> {
        if buffer.capacity() - buffer.len() >= more {
            return Ok(());
        }
        self.grow(buffer, more, is_content)
    }

    fn grow<T>(
        &mut self,
        buffer: &mut Vec<T>,
        more: usize,
        is_content: bool,
    ) -> Result<(), Unread> {
        let capacity = buffer.capacity();
        let needed = buffer.len() + more;
        let doubled = needed.max(2 * capacity).max(256 / size_of::<T>());
        let mut take = |wanted: usize| {
            let taken = self.take((wanted - capacity) * size_of::<T>(), is_content);
            taken.map(|()| wanted)
        };
        let granted = take(doubled).or_else(|_| take(needed))?;
        buffer.reserve_exact(granted - buffer.len());
        Ok(())
    }

    pub(crate) fn give_back(&mut self, bytes: usize) {
        self.used = self.used.saturating_sub(bytes);
    }

    /// Returns to the budget what is no longer used.
    pub(crate) fn trim(&mut self) {
        let needed = self.used.saturating_sub(FREE_BYTES);
        if needed < self.lease.bytes() {
            self.lease.shrink_to(needed);
        }
    }

    /// Moves the lease to another budget. Returns false if that budget is full.
    pub(crate) fn move_to(&mut self, budget: &Arc<Budget>) -> bool {
        let leased = self.lease.bytes();
        self.lease = budget.lease();
        self.lease.grow(leased)
    }
}
