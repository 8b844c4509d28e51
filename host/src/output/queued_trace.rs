//! What an output's queue holds of a trace.

use std::sync::Arc;

use crate::codec::otlp::EncodedTrace;
use crate::model::Trace;

/// How an output wants its traces.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Representation {
    Whole,
    /// An output that cannot show tensor data must not hold on to it while it is stalled.
    WithoutTensorData,
    /// A worker encodes a trace while it is in the cache, and can then reuse it.
    Protobuf,
}

pub(super) struct QueuedTrace {
    pub(super) contents: Contents,
    pub(super) spans: usize,
    /// The memory that it holds.
    pub(super) bytes: usize,
}

pub(super) enum Contents {
    Trace(Arc<Trace>),
    Protobuf(EncodedTrace),
}

impl QueuedTrace {
    /// There is one in every representation but [`Representation::Protobuf`].
    pub(super) fn trace(&self) -> Option<&Arc<Trace>> {
        match &self.contents {
            Contents::Trace(trace) => Some(trace),
            Contents::Protobuf(_) => None,
        }
    }
}
