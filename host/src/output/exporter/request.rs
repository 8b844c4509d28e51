//! Packs a batch's traces into requests, and completes each trace when its last chunk is done.

use std::cell::Cell;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::rc::Rc;
use std::sync::Arc;

use rustc_hash::{FxHashMap, FxHashSet};
use smallvec::SmallVec;

use super::Transport;
use super::retry::RetryState;
use crate::codec::otlp::MAX_SPAN_BYTES;
use crate::model::Origin;
use crate::output::ledger::{Completion, Outcome, loss};
use crate::output::queue::{Batch, OutputQueue};

/// Spans that share a trace and an origin. A chunk is never split across requests.
pub(super) struct Chunk<S> {
    pub(super) origin: Arc<Origin>,
    pub(super) count: u64,
    pub(super) bytes: usize,
    pub(super) spans: S,
}

/// The chunks of one trace. Most traces have only one.
pub(super) type Chunks<S> = SmallVec<[Chunk<S>; 1]>;

pub(super) struct Request<S> {
    chunks: Vec<(Chunk<S>, Rc<Delivery>)>,
    pub(super) retries: RetryState,
}

/// The delivery state of one trace, shared by its chunks.
struct Delivery {
    batch: u64,
    bytes: usize,
    outcome: Cell<Outcome>,
}

/// A request that is still being filled.
struct OpenRequest {
    index: usize,
    bytes: usize,
    /// The addresses of the resources and origins that are counted in `bytes`.
    counted: FxHashSet<usize>,
}

/// Packs a batch into requests that are small enough for receivers to accept.
pub(super) fn pack<T: Transport>(
    batch: Batch,
    transport: &mut T,
    queue: &OutputQueue,
) -> Vec<Request<T::Spans>> {
    let mut requests: Vec<Request<_>> = Vec::new();
    let mut open_requests = FxHashMap::<_, OpenRequest>::default();
    for queued in batch.traces {
        let delivery = Rc::new(Delivery {
            batch: batch.id,
            bytes: queued.bytes,
            outcome: Cell::new(Ok(())),
        });
        let Ok(chunks) = catch_unwind(AssertUnwindSafe(|| transport.chunks(queued))) else {
            queue
                .log
                .warn(format_args!("encoding a trace panicked, so it is dropped"));
            queue.complete(completed(delivery, Err(loss::REJECTED)));
            continue;
        };
        for chunk in chunks {
            let key = (!T::MIXES_RESOURCES).then(|| Arc::as_ptr(&chunk.origin.resource));
            let fits = |open: &mut OpenRequest| open.add(&chunk) <= MAX_SPAN_BYTES;
            if !open_requests.get_mut(&key).is_some_and(fits) {
                let mut open = OpenRequest::new(requests.len());
                open.add(&chunk);
                open_requests.insert(key, open);
                requests.push(Request {
                    chunks: Vec::new(),
                    retries: RetryState::new(),
                });
            }
            requests[open_requests[&key].index]
                .chunks
                .push((chunk, delivery.clone()));
        }
    }
    requests
}

impl OpenRequest {
    fn new(index: usize) -> Self {
        Self {
            index,
            bytes: 0,
            counted: FxHashSet::default(),
        }
    }

    /// Adds the size of a chunk, and of its scope and resource unless already counted. Returns the new total.
    fn add<S>(&mut self, chunk: &Chunk<S>) -> usize {
        let (origin, resource) = (&chunk.origin, &chunk.origin.resource);
        self.bytes += chunk.bytes;
        if self.counted.insert(Arc::as_ptr(origin).addr()) {
            self.bytes += origin.weight();
            if self.counted.insert(Arc::as_ptr(resource).addr()) {
                self.bytes += resource.weight();
            }
        }
        self.bytes
    }
}

impl<S> Request<S> {
    pub(super) fn spans(&self) -> impl Iterator<Item = &S> {
        self.chunks.iter().map(|(chunk, _)| &chunk.spans)
    }

    /// The id of the batch that it is a part of.
    pub(super) fn batch(&self) -> u64 {
        self.chunks[0].1.batch
    }

    pub(super) fn span_count(&self) -> u64 {
        self.chunks.iter().map(|(chunk, _)| chunk.count).sum()
    }

    pub(super) fn can_split(&self) -> bool {
        self.chunks.len() > 1
    }

    pub(super) fn split(mut self) -> [Self; 2] {
        let second = self.chunks.split_off(self.chunks.len() / 2);
        [self.chunks, second].map(|chunks| Self {
            chunks,
            retries: self.retries.of_half(),
        })
    }

    pub(super) fn complete(self, outcome: Outcome, queue: &OutputQueue) {
        let deliveries = self.chunks.into_iter().map(|(_, delivery)| delivery);
        // Collected first, so that the spans are not freed under the queue's lock.
        let done: Vec<_> = deliveries
            .filter_map(|one| completed(one, outcome))
            .collect();
        queue.complete(done);
    }
}

/// Records one chunk's outcome, and returns the trace's completion after its last chunk. A trace is
/// delivered only if all of its chunks are.
fn completed(delivery: Rc<Delivery>, outcome: Outcome) -> Option<Completion> {
    delivery.outcome.set(delivery.outcome.get().and(outcome));
    Rc::into_inner(delivery).map(|delivery| Completion {
        batch: delivery.batch,
        bytes: delivery.bytes,
        outcome: delivery.outcome.get(),
    })
}
