//! The form in which a trace waits in an output's queue.

use std::sync::Arc;

use crate::codec::otlp::{EncodedTrace, Encoding};
use crate::model::Trace;

/// The form in which an output receives traces.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Representation {
    Whole,
    /// For outputs that never write tensor data, so that a stalled one does not keep that data in memory.
    WithoutTensorData,
    /// Encoded by the worker while the trace is still in the CPU cache. The worker can then reuse the
    /// trace's memory.
    Protobuf,
}

#[derive(Clone)]
pub(super) struct QueuedTrace {
    pub(super) contents: Contents,
    pub(super) spans: usize,
    /// The memory that `contents` uses.
    pub(super) bytes: usize,
}

#[derive(Clone)]
pub(super) enum Contents {
    Trace(Arc<Trace>),
    /// Already in the output's encoding.
    Encoded(EncodedTrace),
}

impl QueuedTrace {
    /// Returns the trace, or `None` if it is already encoded, as with [`Representation::Protobuf`].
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
