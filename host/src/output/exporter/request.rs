//! Packs a batch's traces into requests, and settles each trace when its last piece is done.

use std::cell::Cell;
use std::collections::{HashMap, HashSet};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::rc::Rc;
use std::sync::Arc;

use super::Transport;
use super::retry::History;
use crate::model::Origin;
use crate::otlp::MAX_SPAN_WEIGHT;
use crate::output::lane::{Batch, Settlement};
use crate::output::{Lane, Outcome, loss};

/// Spans of one trace and one origin, which a request takes whole.
pub(super) struct Piece<S> {
    pub(super) origin: Arc<Origin>,
    pub(super) count: u64,
    pub(super) bytes: usize,
    pub(super) spans: S,
}

pub(super) struct Request<S> {
    pieces: Vec<(Piece<S>, Rc<Delivery>)>,
    pub(super) history: History,
}

/// One trace, which its pieces share.
struct Delivery {
    batch: u64,
    weight: usize,
    outcome: Cell<Outcome>,
}

/// A request that can take more.
struct Filling {
    index: usize,
    bytes: usize,
    /// The addresses of the resources and origins that are counted in `bytes`.
    counted: HashSet<usize>,
}

/// Requests of a size that receivers take.
pub(super) fn pack<T: Transport>(
    batch: Batch,
    transport: &T,
    lane: &Lane,
) -> Vec<Request<T::Spans>> {
    let mut requests: Vec<Request<_>> = Vec::new();
    let mut filling = HashMap::<_, Filling>::new();
    for parcel in batch.parcels {
        let delivery = Rc::new(Delivery {
            batch: batch.id,
            weight: parcel.weight,
            outcome: Cell::new(Ok(())),
        });
        let Ok(pieces) = catch_unwind(AssertUnwindSafe(|| transport.pieces(&parcel))) else {
            lane.warn(format_args!("encoding a trace panicked, so it is dropped"));
            lane.settle(settled(delivery, Err(loss::REJECTED)));
            continue;
        };
        for piece in pieces {
            let key = (!T::MIXES_RESOURCES).then(|| Arc::as_ptr(&piece.origin.resource));
            let fits = |open: &mut Filling| open.add(&piece) <= MAX_SPAN_WEIGHT;
            if !filling.get_mut(&key).is_some_and(fits) {
                let mut open = Filling::new(requests.len());
                open.add(&piece);
                filling.insert(key, open);
                requests.push(Request {
                    pieces: Vec::new(),
                    history: History::new(),
                });
            }
            requests[filling[&key].index]
                .pieces
                .push((piece, delivery.clone()));
        }
    }
    requests
}

impl Filling {
    fn new(index: usize) -> Self {
        Self {
            index,
            bytes: 0,
            counted: HashSet::new(),
        }
    }

    /// Counts a piece, and its scope and its resource if they are new here. Returns the size.
    fn add<S>(&mut self, piece: &Piece<S>) -> usize {
        let (origin, resource) = (&piece.origin, &piece.origin.resource);
        self.bytes += piece.bytes;
        if self.counted.insert(Arc::as_ptr(origin).addr()) {
            self.bytes += origin.footprint();
            if self.counted.insert(Arc::as_ptr(resource).addr()) {
                self.bytes += resource.footprint();
            }
        }
        self.bytes
    }
}

impl<S> Request<S> {
    pub(super) fn spans(&self) -> impl Iterator<Item = &S> {
        self.pieces.iter().map(|(piece, _)| &piece.spans)
    }

    pub(super) fn span_count(&self) -> u64 {
        self.pieces.iter().map(|(piece, _)| piece.count).sum()
    }

    pub(super) fn can_split(&self) -> bool {
        self.pieces.len() > 1
    }

    pub(super) fn split(mut self) -> [Self; 2] {
        let second = self.pieces.split_off(self.pieces.len() / 2);
        [self.pieces, second].map(|pieces| Self {
            pieces,
            history: self.history.of_half(),
        })
    }

    pub(super) fn settle(self, outcome: Outcome, lane: &Lane) {
        let deliveries = self.pieces.into_iter().map(|(_, delivery)| delivery);
        // Collected first, so that the spans are not freed under the lane's lock.
        let done: Vec<_> = deliveries.filter_map(|one| settled(one, outcome)).collect();
        lane.settle(done);
    }
}

/// A trace is delivered only if all of its pieces are.
fn settled(delivery: Rc<Delivery>, outcome: Outcome) -> Option<Settlement> {
    delivery.outcome.set(delivery.outcome.get().and(outcome));
    Rc::into_inner(delivery).map(|delivery| Settlement {
        batch: delivery.batch,
        weight: delivery.weight,
        outcome: delivery.outcome.get(),
    })
}
