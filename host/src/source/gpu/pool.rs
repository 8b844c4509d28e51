//! One context's pinned memory and events for tensors. They are allocated once, and lent out.

use std::collections::BTreeMap;

use super::driver::{Driver, Event, Failure, Pinned};
use super::kernels::Summary;
use crate::support::sync::Mutex;

/// The most tensors in flight in one context. A program may queue a whole forward pass before the device
/// runs any of it, and `spanloom.torch` reads about 14 tensors for each layer of a transformer.
pub(super) const SLOTS: usize = 2048;
const ALIGNMENT: usize = 256;
/// The memory begins with a summary for each slot. The buffers follow.
const SUMMARIES_BYTES: usize = (SLOTS * size_of::<Summary>()).next_multiple_of(ALIGNMENT);

pub(super) struct Pool {
    memory: Pinned,
    /// The size of the pinned memory, including the summaries.
    pub(super) pinned_bytes: usize,
    events: Vec<Event>,
    free_slots: Mutex<Vec<usize>>,
    /// The start and length of each range that is free. No two touch.
    gaps: Mutex<BTreeMap<usize, usize>>,
}

/// The event, scratch space and summary reserved for one tensor in flight. Dropping it does not return it
/// to the pool.
pub(super) struct Slot {
    index: usize,
    summary: Pinned,
}

/// Room for a tensor's data. Dropping it does not give it back.
pub(super) struct Buffer {
    memory: Pinned,
    start: usize,
    bytes: usize,
}

impl Pool {
    pub(super) fn new(driver: Driver, size: usize) -> Result<Self, Failure> {
        let events = (0..SLOTS).map(|_| driver.create_event());
        let pinned_bytes = SUMMARIES_BYTES.saturating_add(size);
        Ok(Self {
            events: events.collect::<Result<_, _>>()?,
            memory: driver.allocate_pinned(pinned_bytes)?,
            pinned_bytes,
            free_slots: Mutex::new((0..SLOTS).collect()),
            gaps: Mutex::new([(SUMMARIES_BYTES, size)].into()),
        })
    }

    pub(super) fn take_slot(&self) -> Option<Slot> {
        let index = self.free_slots.lock().pop()?;
        let summary = self.memory_at(index * size_of::<Summary>());
        Some(Slot { index, summary })
    }

    pub(super) fn event(&self, slot: &Slot) -> &Event {
        &self.events[slot.index]
    }

    pub(super) fn take_buffer(&self, bytes: usize) -> Option<Buffer> {
        let wanted = bytes.checked_next_multiple_of(ALIGNMENT)?;
        let mut gaps = self.gaps.lock();
        let (&start, &length) = gaps.iter().find(|(_, length)| **length >= wanted)?;
        gaps.remove(&start);
        if length > wanted {
            gaps.insert(start + wanted, length - wanted);
        }
        let memory = self.memory_at(start);
        Some(Buffer {
            memory,
            start,
            bytes,
        })
    }

    fn memory_at(&self, offset: usize) -> Pinned {
        Pinned(self.memory.0.wrapping_byte_add(offset))
    }

    /// # Safety
    ///
    /// No work that uses it is queued.
    pub(super) unsafe fn give_back_slot(&self, slot: Slot) {
        self.free_slots.lock().push(slot.index);
    }

    /// # Safety
    ///
    /// No work that writes to it is queued.
    pub(super) unsafe fn give_back_buffer(&self, buffer: Buffer) {
        let mut gaps = self.gaps.lock();
        let mut start = buffer.start;
        let mut length = buffer.bytes.next_multiple_of(ALIGNMENT);
        length += gaps.remove(&(start + length)).unwrap_or(0);
        if let Some((&before, &gap)) = gaps.range(..start).next_back()
            && before + gap == start
        {
            start = before;
            length += gap;
        }
        gaps.insert(start, length);
    }

    /// # Safety
    ///
    /// No slot or buffer is out.
    pub(super) unsafe fn free(self, driver: Driver) -> Result<(), Failure> {
        // SAFETY: work writes only to those.
        unsafe { driver.free_pinned(self.memory) }
    }
}

impl Slot {
    pub(super) fn index(&self) -> usize {
        self.index
    }

    pub(super) fn summary(&self) -> *mut Summary {
        self.summary.0.cast()
    }
}

impl Buffer {
    pub(super) fn address(&self) -> *mut u8 {
        self.memory.0.cast()
    }

    /// # Safety
    ///
    /// A copy into all of it has finished, and its pool has not been freed.
    pub(super) unsafe fn contents(&self) -> &[u8] {
        // SAFETY: the range is in the pool, and is ours alone.
        unsafe { std::slice::from_raw_parts(self.address(), self.bytes) }
    }
}
