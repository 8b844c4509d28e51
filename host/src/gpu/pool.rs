//! One context's pinned memory and events. They are allocated once, and lent out in pieces.

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::Mutex;

use super::driver::{Context, Driver, Event, Failure, Pinned};

/// So also the most copies in flight in one context.
const EVENTS: usize = 256;
const ALIGNMENT: usize = 256;

pub(super) struct Pool {
    pub(super) context: Context,
    pub(super) size: usize,
    memory: Pinned,
    free: Mutex<Free>,
}

struct Free {
    /// The start and length of each gap. No two touch.
    gaps: BTreeMap<usize, usize>,
    events: Vec<Event>,
    lent: usize,
}

/// A range of a pool, and the event for its copy. Dropping it does not give it back: that is how a
/// buffer whose copy may still run is set aside.
pub(super) struct Buffer {
    pub(super) pool: Arc<Pool>,
    start: usize,
    bytes: usize,
    event: Event,
}

impl Pool {
    pub(super) fn new(
        driver: &Driver,
        context: Context,
        size: usize,
    ) -> Result<Arc<Self>, Failure> {
        let (_current, mut events) = (driver.enter(context)?, Vec::new());
        let made =
            (0..EVENTS).try_for_each(|_| driver.create_event().map(|event| events.push(event)));
        match made.and_then(|()| driver.allocate(size)) {
            Ok(memory) => {
                let free = Mutex::new(Free {
                    gaps: [(0, size)].into(),
                    events,
                    lent: 0,
                });
                Ok(Arc::new(Self {
                    context,
                    size,
                    memory,
                    free,
                }))
            }
            Err(failure) => {
                for event in events {
                    _ = driver.destroy_event(event);
                }
                Err(failure)
            }
        }
    }

    pub(super) fn take(self: &Arc<Self>, bytes: usize) -> Option<Buffer> {
        let (mut free, wanted) = (self.free.lock(), bytes.checked_next_multiple_of(ALIGNMENT)?);
        let (&start, &length) = free.gaps.iter().find(|(_, length)| **length >= wanted)?;
        let event = free.events.pop()?;
        free.gaps.remove(&start);
        free.gaps
            .extend((length > wanted).then_some((start + wanted, length - wanted)));
        free.lent += 1;
        Some(Buffer {
            pool: self.clone(),
            start,
            bytes,
            event,
        })
    }

    /// Frees everything unless a buffer is out, and says whether the memory is gone.
    pub(super) fn close(&self, driver: &Driver) -> Result<bool, Failure> {
        let mut free = self.free.lock();
        if free.lent > 0 || free.gaps.is_empty() {
            return Ok(false);
        }
        free.gaps.clear();
        let _current = driver.enter(self.context)?;
        let destroyed = free
            .events
            .drain(..)
            .map(|event| driver.destroy_event(event))
            .fold(Ok(()), Result::and);
        // SAFETY: no buffer is out, and without gaps none will be.
        unsafe { driver.free(&self.memory) }?;
        if let Err(failure) = destroyed {
            log::warn!("GPU capture: {failure}");
        }
        Ok(true)
    }
}

impl Buffer {
    pub(super) fn address(&self) -> *mut u8 {
        self.pool.memory.0.as_ptr().wrapping_add(self.start)
    }

    pub(super) fn event(&self) -> &Event {
        &self.event
    }

    /// # Safety
    ///
    /// A copy into all of it has finished.
    pub(super) unsafe fn contents(&self) -> &[u8] {
        // SAFETY: the range is in the pool and is ours alone, and the pool is not freed while it is out.
        unsafe { std::slice::from_raw_parts(self.address(), self.bytes) }
    }

    /// # Safety
    ///
    /// No copy into it is queued.
    pub(super) unsafe fn give_back(self) {
        let mut free = self.pool.free.lock();
        let (mut start, mut length) = (self.start, self.bytes.next_multiple_of(ALIGNMENT));
        length += free.gaps.remove(&(start + length)).unwrap_or(0);
        if let Some((&before, &gap)) = free
            .gaps
            .range(..start)
            .next_back()
            .filter(|(at, gap)| *at + *gap == start)
        {
            (start, length) = (before, gap + length);
        }
        free.gaps.insert(start, length);
        free.events.push(self.event);
        free.lent -= 1;
    }
}
