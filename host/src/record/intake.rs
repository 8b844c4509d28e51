//! The queues from request threads to the host's threads. Nothing here blocks: what does not fit is dropped
//! and counted.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, OnceLock, Weak};
use std::time::Instant;

use crossbeam_channel::Sender;

use super::pool::SlotPool;
use super::prefetch;
use super::slot::{Sealed, Slot};
use crate::model::{Trace, TraceId};
use crate::support::budget::Budget;
use crate::support::counter::{ByReason, Counter, StripedCounter};
use crate::support::polled_queue::PolledQueue;

/// What workers take from the queue. The `usize` is the bytes charged to the queue's budget.
pub(crate) enum Job {
    /// A sealed slot.
    Recorded(Arc<Slot>, usize),
    /// A trace that was recorded or put together elsewhere.
    Whole(Box<Trace>, usize),
    /// Work on a trace that is still open.
    Early(Box<dyn FnOnce() + Send>),
}

/// Which of an exchange's two bodies.
#[derive(Clone, Copy)]
pub(crate) enum Direction {
    Request,
    Response,
}

/// Why a body can be left unread.
pub(crate) const UNREAD_REASONS: [&str; 6] = [
    "incomplete",
    "internal_error",
    "malformed",
    "over_budget",
    "too_large",
    "unknown_encoding",
];

/// A message to the joiner. The `usize` is the bytes charged to the queue's budget, as in a [`Job`].
pub(crate) enum JoinMessage {
    /// A part of this trace has started. A `Recorded` or `SdkSpan` message will follow.
    Started(TraceId),
    Recorded(Arc<Slot>, usize),
    SdkSpan(SdkSpan, usize),
    /// With a reason, incomplete traces are released too. The sender is dropped when that is done, or at
    /// the deadline.
    Flush(Option<&'static str>, Instant, Sender<()>),
}

/// A span that an SDK in this process has ended.
pub(crate) struct SdkSpan {
    pub(crate) trace_id: TraceId,
    pub(crate) sampled: bool,
    pub(crate) convert: Box<Convert>,
}

/// Converts an SDK's span to a one-span trace, using a scratch trace. It runs on the joiner because it is
/// too slow for a request thread.
type Convert = dyn FnOnce(&mut Trace) -> Option<Trace> + Send;

/// The part of a pool that slots refer to.
pub(crate) struct Intake {
    pub(crate) queue: PolledQueue<Job>,
    /// Present once an SDK's spans are joined with ours.
    pub(crate) joiner: OnceLock<PolledQueue<JoinMessage>>,
    /// The byte budget shared by `queue` and `joiner`.
    pub(crate) queue_budget: Arc<Budget>,
    pub(crate) tensor_budget: Arc<Budget>,
    pub(super) max_tensor: usize,
    /// The modules whose stages are recorded. Empty means all.
    pub(super) modules: Vec<String>,
    /// Keys of the attributes that identify a request's owner. Each part of a split trace inherits them
    /// from its ancestor spans.
    pub(super) owner_keys: Vec<String>,
    pub(crate) counters: Counters,
    pub(super) pool: Weak<SlotPool>,
}

#[derive(Default)]
pub(crate) struct Counters {
    pub(crate) not_sampled: StripedCounter,
    /// Traces begun, tentative ones too.
    pub(crate) sampled: StripedCounter,
    pub(crate) too_many_open: Counter,
    pub(crate) queued: StripedCounter,
    pub(crate) queue_full: Counter,
    /// Joined traces that had to be released before any span of theirs had ended.
    pub(crate) unfinished: Counter,
    pub(crate) late_spans: Counter,
    /// Spans for which the joiner had no room.
    pub(crate) dropped_spans: Counter,
    /// Traces lost to a panic while they were being joined.
    pub(crate) lost_to_panic: Counter,
    pub(crate) panics: Counter,
    /// Exchanges whose reader failed or was paused, or whose response was not read as far as its usage.
    pub(crate) unread_usage: Counter,
    /// By [`Direction`].
    pub(crate) unread: [ByReason; 2],
}

impl Job {
    pub(crate) fn slot(&self) -> Option<&Slot> {
        match self {
            Self::Recorded(slot, _) => Some(slot),
            Self::Whole(..) | Self::Early(_) => None,
        }
    }
}

impl Intake {
    /// Runs `work`. If it panics, counts the panic and returns `None`.
    #[inline]
    pub(crate) fn contain<T>(&self, work: impl FnOnce() -> T) -> Option<T> {
        let result = catch_unwind(AssertUnwindSafe(work));
        result
            .inspect_err(|_| self.counters.panics.increment())
            .ok()
    }

    /// Queues `work` only if the queue is less than half full. The rest is reserved for traces, which are
    /// lost if they do not fit.
    pub(super) fn run_early(&self, work: Box<dyn FnOnce() + Send>) {
        if quarters_full(&self.queue) < 2 {
            drop(self.queue.push(Job::Early(work)));
        }
    }

    /// Queues a sealed slot, or drops its trace.
    #[inline]
    pub(super) fn submit(&self, slot: Arc<Slot>, sealed: Sealed) {
        prefetch::for_writing(Arc::as_ptr(&self.queue_budget), 1);
        let weight = sealed.weight;
        match sealed.joins.zip(self.joiner.get()) {
            None => match self.send(&self.queue, Job::Recorded(slot, weight), weight) {
                Ok(()) => self.counters.queued.increment(),
                Err(Job::Recorded(slot, _)) => self.refuse(slot, &self.counters.queue_full, 1),
                Err(_) => {}
            },
            Some(((id, spans), joiner)) => {
                let sent = self.send_end(joiner, JoinMessage::Recorded(slot, weight), weight);
                if let Err(JoinMessage::Recorded(slot, _)) = sent {
                    self.refuse(slot, &self.counters.dropped_spans, spans);
                    self.withdraw(id);
                }
            }
        }
    }

    /// Queues a trace that has been counted as sampled, or drops it.
    pub(crate) fn submit_whole(&self, trace: Trace, weight: usize) {
        match self.send(&self.queue, Job::Whole(trace.into(), weight), weight) {
            Ok(()) => self.counters.queued.increment(),
            Err(_) => self.counters.queue_full.increment(),
        }
    }

    /// Tells the joiner, if any, to wait for a part of this trace. Returns whether the message was queued.
    #[inline]
    pub(crate) fn announce(&self, id: TraceId) -> bool {
        (self.joiner.get()).is_some_and(|joiner| {
            quarters_full(joiner) < 2 && joiner.push(JoinMessage::Started(id)).is_ok()
        })
    }

    pub(crate) fn submit_sdk_span(&self, sdk_span: SdkSpan, weight: usize) {
        let (id, part) = (sdk_span.trace_id, JoinMessage::SdkSpan(sdk_span, weight));
        if (self.joiner.get()).is_none_or(|joiner| self.send_end(joiner, part, weight).is_err()) {
            self.counters.dropped_spans.increment();
            self.withdraw(id);
        }
    }

    /// Tells the joiner not to wait for a part that was lost. If this message is lost too, the trace is
    /// released at its age limit.
    #[cold]
    fn withdraw(&self, trace_id: TraceId) {
        let nothing = SdkSpan {
            trace_id,
            sampled: false,
            convert: Box::new(|_| None),
        };
        if let Some(joiner) = self.joiner.get() {
            drop(joiner.push(JoinMessage::SdkSpan(nothing, 0)));
        }
    }

    fn send_end(
        &self,
        joiner: &PolledQueue<JoinMessage>,
        part: JoinMessage,
        weight: usize,
    ) -> Result<(), JoinMessage> {
        match quarters_full(joiner) {
            ..3 => self.send(joiner, part, weight),
            _ => Err(part),
        }
    }

    #[inline]
    fn send<T>(&self, to: &PolledQueue<T>, message: T, weight: usize) -> Result<(), T> {
        if !self.queue_budget.take(weight) {
            return Err(message);
        }
        to.push(message)
            .inspect_err(|_| self.queue_budget.give_back(weight))
    }

    #[cold]
    fn refuse(&self, slot: Arc<Slot>, loss: &Counter, count: u32) {
        loss.add(count.into());
        if let Some(pool) = self.pool.upgrade() {
            pool.release(slot);
        }
    }
}

/// A trace waits for every part that has announced its start. So the joiner's queue refuses starts
/// when it is half full and ends at three quarters, which leaves room to withdraw a refused end.
fn quarters_full<T>(queue: &PolledQueue<T>) -> usize {
    4 * queue.len() / queue.capacity()
}
