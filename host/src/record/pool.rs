//! A pool of slots, with the queue that they go to.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use crossbeam_queue::ArrayQueue;
use crossbeam_utils::CachePadded;

use super::Timestamp;
use super::buffer::TraceBuffer;
use super::clock::Anchor;
use super::intake::{Counters, Intake};
use super::parts::HeldSpan;
use super::slot::{Slot, State};
use super::spin_lock::SpinLock;
use crate::config::{self, Config};
use crate::support::budget::Budget;
use crate::support::polled_queue::PolledQueue;
use crate::support::sync::Mutex;

/// The longest polling delay when there is a usage log. A kill must not lose the usage of a request that
/// ended 100 ms earlier.
const USAGE_DELAY: Duration = Duration::from_millis(30);

/// Reusable slots for open and queued traces. Slots are allocated on demand up to a fixed limit, beyond
/// which new requests are counted and not recorded.
pub(crate) struct SlotPool {
    pub(crate) intake: Arc<Intake>,
    limits: config::Record,
    /// For the buffers of all traces together.
    open_budget: Arc<Budget>,
    free: ArrayQueue<Arc<Slot>>,
    /// The slots that workers hold.
    dequeued: CachePadded<AtomicUsize>,
    /// Every slot, free or in use. It is scanned to find traces that never end.
    all: Mutex<Vec<Arc<Slot>>>,
}

impl SlotPool {
    pub(super) fn new(config: &Config) -> Arc<Self> {
        // Each worker holds two slots: the current job and the next.
        let slots =
            config.record.max_open_traces + config.queue.max_traces + 2 * config.queue.workers;
        Arc::new_cyclic(|pool| Self {
            intake: Arc::new(Intake {
                queue: PolledQueue::new(config.queue.max_traces, config.max_waiting_bytes())
                    .polled_within(if config.has_usage_log() {
                        USAGE_DELAY
                    } else {
                        Duration::MAX
                    }),
                joiner: OnceLock::new(),
                queue_budget: Budget::new(config.queue.max_size.0),
                tensor_budget: Budget::new(config.record.max_tensor_memory.0),
                max_tensor: config.record.max_tensor_size.0,
                modules: config.sampling.modules.clone(),
                owner_keys: config.owner_keys(),
                counters: Counters::default(),
                pool: pool.clone(),
            }),
            limits: config.record.clone(),
            open_budget: Budget::new(config.record.max_open_size.0),
            free: ArrayQueue::new(slots),
            dequeued: CachePadded::default(),
            all: Mutex::default(),
        })
    }

    /// A free slot, unless too many traces are open.
    #[inline]
    pub(super) fn acquire(&self) -> Option<Arc<Slot>> {
        let Some(slot) = self.free.pop().or_else(|| self.grow(0)) else {
            self.intake.counters.sampled.increment();
            self.intake.counters.too_many_open.increment();
            return None;
        };
        slot.prefetch_state();
        Some(slot)
    }

    /// A free slot that will be queued at once.
    pub(super) fn acquire_for_part(&self) -> Option<Arc<Slot>> {
        self.free.pop().or_else(|| self.grow(1))
    }

    /// Allocates a slot, unless the open traces would exceed their limit by more than `spare`.
    #[cold]
    fn grow(&self, spare: usize) -> Option<Arc<Slot>> {
        let mut all = self.all.lock();
        let sealed = self.intake.queue.len() + self.dequeued.load(Relaxed);
        let open = all.len().saturating_sub(sealed);
        if open >= self.limits.max_open_traces + spare || all.len() == self.free.capacity() {
            return None;
        }
        let buffer = TraceBuffer::new(&self.limits, self.open_budget.lease());
        let slot = Arc::new(Slot {
            state: SpinLock::new(State::new(buffer)),
            intake: self.intake.clone(),
        });
        all.push(slot.clone());
        Some(slot)
    }

    pub(super) fn release(&self, slot: Arc<Slot>) {
        slot.state.lock().reset();
        // There is room for every slot that exists.
        drop(self.free.push(slot));
    }

    /// A slot of this weight has left its queue, to be decoded.
    pub(crate) fn note_dequeued(&self, weight: usize) {
        self.intake.queue_budget.give_back(weight);
        self.dequeued.fetch_add(1, Relaxed);
    }

    pub(super) fn release_dequeued(&self, slot: Arc<Slot>) {
        self.release(slot);
        self.dequeued.fetch_sub(1, Relaxed);
    }

    /// Queues the ended spans of every open trace.
    pub(crate) fn pass_on_ended_spans(&self) {
        for slot in self.slots_if_any_is_taken() {
            let state = slot.state.lock();
            if state.has_news && !state.sealed {
                slot.pass_on_ended_spans(state);
            }
        }
    }

    /// The first span of each trace or part that no worker has taken yet.
    pub(crate) fn held_spans(&self) -> impl Iterator<Item = HeldSpan> {
        let slots = self.slots_if_any_is_taken().into_iter();
        slots.filter_map(|slot| slot.state.lock().first_span(&self.intake.owner_keys))
    }

    fn slots_if_any_is_taken(&self) -> Vec<Arc<Slot>> {
        let all = self.all.lock();
        if all.len() == self.free.len() {
            Vec::new()
        } else {
            all.clone()
        }
    }

    /// Seals and queues the traces that have been open for at least `age`. Calls `make_room` before
    /// queueing each.
    pub(super) fn seal_older_than(
        &self,
        age: Duration,
        reason: &'static str,
        make_room: impl Fn(&Intake),
    ) {
        let anchor = Anchor::now();
        for slot in self.slots_if_any_is_taken() {
            let mut guard = slot.state.lock();
            let state = &mut *guard;
            let Some(header) = state.header.as_mut().filter(|_| !state.sealed) else {
                continue;
            };
            let open_for = anchor
                .nanos()
                .saturating_sub(anchor.nanos_of(header.opened));
            if Duration::from_nanos(open_for) < age {
                continue;
            }
            // Spans are still ending, so this is a long trace and not a leaked one.
            if state.has_news && !age.is_zero() {
                slot.pass_on_ended_spans(guard);
            } else {
                header.sealed_early = Some((reason, Timestamp::now()));
                let sealed = state.seal();
                drop(guard);
                make_room(&self.intake);
                self.intake.submit(slot, sealed);
            }
        }
    }
}
