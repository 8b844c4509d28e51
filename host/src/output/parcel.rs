//! What an output's queue holds of a trace.

use std::cell::OnceCell;
use std::sync::Arc;

use super::Lane;
use crate::model::Trace;
use crate::otlp::{Encoding, Run};

/// The form in which an output wants its traces.
#[derive(Clone, Copy)]
pub(super) enum Form {
    Whole,
    /// An output that cannot show tensor data must not hold on to it while it is stalled.
    WithoutTensorData,
    /// A worker encodes a trace while it is in the cache, and frees it on the thread that made
    /// it. Both are far cheaper there, and the queue holds several times as many.
    Protobuf,
}

pub(super) struct Parcel {
    pub(super) contents: Contents,
    pub(super) spans: usize,
    pub(super) weight: usize,
}

pub(super) enum Contents {
    Trace(Arc<Trace>),
    Protobuf(Arc<[Run]>),
}

/// Hands a finished trace to every output.
pub(crate) fn distribute(trace: Trace, lanes: &[Arc<Lane>]) {
    let trace = Arc::new(trace);
    let (light, weight, encoded) = (OnceCell::new(), OnceCell::new(), OnceCell::new());
    // All are made before any is offered, so that a panic here leaves every ledger right.
    let parcel = |lane: &Arc<Lane>| {
        let shared = |held: &Arc<Trace>| {
            let weight = *weight.get_or_init(|| trace.weight());
            (Contents::Trace(held.clone()), weight)
        };
        let (contents, weight) = match lane.form {
            Form::WithoutTensorData if trace.tensor_bytes() > 0 => {
                shared(light.get_or_init(|| without_tensor_data(&trace)))
            }
            Form::Whole | Form::WithoutTensorData => shared(&trace),
            Form::Protobuf => {
                let runs = encoded.get_or_init(|| Encoding::Protobuf.encode(&trace));
                let weight = runs.iter().map(Run::weight).sum();
                (Contents::Protobuf(runs.clone()), weight)
            }
        };
        Parcel {
            contents,
            spans: trace.spans.len(),
            weight,
        }
    };
    let parcels: Vec<_> = lanes.iter().map(parcel).collect();
    for (lane, parcel) in lanes.iter().zip(parcels) {
        lane.offer(parcel);
    }
}

impl Parcel {
    /// There is one in every form but [`Form::Protobuf`].
    pub(super) fn trace(&self) -> Option<&Arc<Trace>> {
        match &self.contents {
            Contents::Trace(trace) => Some(trace),
            Contents::Protobuf(_) => None,
        }
    }
}

fn without_tensor_data(trace: &Trace) -> Arc<Trace> {
    let mut trace = trace.clone();
    (trace.spans.iter_mut().flat_map(|span| &mut span.tensors)).for_each(|t| t.data = None);
    Arc::new(trace)
}
