//! What an output's queue holds of a trace.

use std::sync::Arc;

use crate::codec::otlp::{EncodedTrace, Encoding};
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

#[derive(Clone)]
pub(super) struct QueuedTrace {
    pub(super) contents: Contents,
    pub(super) spans: usize,
    /// The memory that it holds.
    pub(super) bytes: usize,
}

#[derive(Clone)]
pub(super) enum Contents {
    Trace(Arc<Trace>),
    /// In its output's encoding.
    Encoded(EncodedTrace),
}

impl QueuedTrace {
    /// There is one in every representation but [`Representation::Protobuf`].
    pub(super) fn trace(&self) -> Option<&Arc<Trace>> {
        match &self.contents {
            Contents::Trace(trace) => Some(trace),
            Contents::Encoded(_) => None,
        }
    }
}

impl Contents {
    /// `buffer` is scratch space.
    pub(super) fn into_encoded(self, encoding: Encoding, buffer: &mut Vec<u8>) -> EncodedTrace {
        match self {
            Self::Encoded(encoded) => encoded,
            Self::Trace(trace) => encoding.encode(&trace, buffer),
        }
    }
}
