//! The pool of slots.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use arc_swap::ArcSwap;
use crossbeam_queue::ArrayQueue;
use crossbeam_utils::CachePadded;
use parking_lot::Mutex;

use super::Timestamp;
use super::buffer::TraceBuffer;
use super::clock::Anchor;
use super::intake::{Counters, Intake};
use super::slot::{Slot, State};
use super::spin_lock::SpinLock;
use crate::config::{self, Config};
use crate::model::{Origin, Trace};
use crate::sampling::Sampler;
use crate::support::budget::Budget;
use crate::support::polled_queue::PolledQueue;

pub(crate) struct Recorder {
    pub(crate) sampler: Sampler,
    pub(crate) intake: Arc<Intake>,
    pub(crate) limits: config::Record,
    pub(crate) origin: ArcSwap<Origin>,
    /// The request headers that plugins are granted, in lower case.
    pub(crate) request_headers: ArcSwap<Vec<String>>,
    /// For the buffers of all traces together.
    open_budget: Arc<Budget>,
    free: ArrayQueue<Arc<Slot>>,
    /// The slots that workers hold.
    dequeued: CachePadded<AtomicUsize>,
    /// Every slot there is, free or not: how traces that never end are found.
    all: Mutex<Vec<Arc<Slot>>>,
    pub(super) closed: AtomicBool,
    /// A request brought a context while the level was OFF.
    pub(crate) ignored_context: AtomicBool,
}

impl Recorder {
    pub(crate) fn new(config: &Config, sampler: Sampler, origin: Origin) -> Arc<Self> {
        // The first reading calibrates the clock, which no request should wait for.
        super::synchronize();
        super::random::seed();
        // A worker holds two.
        let slots =
            config.record.max_open_traces + config.queue.max_traces + 2 * config.queue.workers;
        Arc::new_cyclic(|recorder| Self {
            sampler,
            intake: Arc::new(Intake {
                queue: PolledQueue::new(config.queue.max_traces, config.max_waiting_bytes()),
                joiner: OnceLock::new(),
                queue_budget: Budget::new(config.queue.max_size.0),
                tensor_budget: Budget::new(config.record.max_tensor_memory.0),
                max_tensor: config.record.max_tensor_size.0,
                modules: config.sampling.modules.clone(),
                counters: Counters::default(),
                recorder: recorder.clone(),
            }),
            limits: config.record.clone(),
            origin: ArcSwap::from_pointee(origin),
            request_headers: ArcSwap::default(),
            open_budget: Budget::new(config.record.max_open_size.0),
            free: ArrayQueue::new(slots),
            dequeued: CachePadded::default(),
            all: Mutex::default(),
            closed: AtomicBool::new(false),
            ignored_context: AtomicBool::new(false),
        })
    }

    /// A free slot, unless too many traces are open.
    #[inline]
    pub(super) fn acquire(&self) -> Option<Arc<Slot>> {
        let slot = self.free.pop().or_else(|| self.grow())?;
        slot.prefetch_state();
        Some(slot)
    }

    #[cold]
    fn grow(&self) -> Option<Arc<Slot>> {
        let mut all = self.all.lock();
        let sealed = self.intake.queue.len() + self.dequeued.load(Relaxed);
        let open = all.len().saturating_sub(sealed);
        if open >= self.limits.max_open_traces || all.len() == self.free.capacity() {
            self.intake.counters.sampled.increment();
            self.intake.counters.too_many_open.increment();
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

    /// A slot of this weight has left its queue, and will be [finished](Self::finish).
    pub(crate) fn note_dequeued(&self, weight: usize) {
        self.intake.queue_budget.give_back(weight);
        self.dequeued.fetch_add(1, Relaxed);
    }

    /// Decodes such a slot into `trace`, and frees it. It fails only after a panic.
    pub(crate) fn finish(&self, slot: Arc<Slot>, trace: &mut Trace) -> Option<()> {
        let result = super::decode::decode(&slot, self, trace);
        self.release(slot);
        self.dequeued.fetch_sub(1, Relaxed);
        result
    }

    /// Queues a trace that was recorded elsewhere. Its source sees to it that there is room.
    pub(crate) fn import(&self, mut trace: Trace) {
        trace.sampling.tentative = self.sampler.keep.is_set();
        trace.sampling.log_frequency = self.sampler.settings(None).log_frequency;
        self.intake.counters.sampled.increment();
        self.intake.submit_whole(trace, 0);
    }

    /// Seals and queues the traces that have been open for too long.
    pub(crate) fn expire(&self) {
        self.seal_older_than(self.limits.max_trace_age.0, "age", || ());
    }

    /// Records nothing more, and queues the traces that are open. `make_room` is called before
    /// each of them is queued.
    pub(crate) fn close(&self, make_room: impl Fn()) {
        self.closed.store(true, Relaxed);
        self.seal_older_than(Duration::ZERO, "shutdown", make_room);
    }

    fn seal_older_than(&self, age: Duration, reason: &'static str, make_room: impl Fn()) {
        let slots = match &*self.all.lock() {
            all if all.len() == self.free.len() => return,
            all => all.clone(),
        };
        let anchor = Anchor::now();
        for slot in slots {
            let mut guard = slot.state.lock();
            let state = &mut *guard;
            let Some(header) = state.header.as_mut().filter(|_| !state.sealed) else {
                continue;
            };
            let open_for = anchor
                .nanos()
                .saturating_sub(anchor.nanos_of(header.opened));
            if Duration::from_nanos(open_for) >= age {
                header.sealed_early = Some((reason, Timestamp::now()));
                let sealed = state.seal();
                drop(guard);
                make_room();
                self.intake.submit(slot, sealed);
            }
        }
    }
}
