//! Export requests. A trace is encoded once, and a request is a list of those bytes with some
//! framing in between. They are copied only when the request is written for sending.

use std::borrow::Cow;
use std::sync::Arc;

use smallvec::SmallVec;

use super::group::group;
use super::truncate::{MAX_SPAN_BYTES, truncate_span};
use super::{json_writer, protobuf_writer};
use crate::model::{Origin, Trace};
use crate::support::footprint;

/// A buffer that has grown past this gives its memory back after use.
const MAX_KEPT_BYTES: usize = 256 << 10;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Encoding {
    Protobuf,
    Json,
}

/// Encoded spans of one trace and one origin, no larger than a request may be. Clones share them.
#[derive(Clone)]
pub(crate) struct EncodedSpans {
    pub(crate) origin: Arc<Origin>,
    pub(crate) count: u64,
    pub(crate) bytes: Arc<[u8]>,
}

/// Most traces have one origin.
pub(crate) type EncodedTrace = SmallVec<[EncodedSpans; 1]>;

/// An `ExportTraceServiceRequest`, in parts.
pub(crate) struct ExportRequest(Vec<Arc<[u8]>>);

impl Encoding {
    /// `buffer` is scratch space, which the caller keeps for the next trace.
    pub(crate) fn encode(self, trace: &Trace, buffer: &mut Vec<u8>) -> EncodedTrace {
        let mut encoded = EncodedTrace::new();
        let mut fitted = Cow::Borrowed(trace);
        // The spans in the buffer are `first..index`.
        let mut first = 0;
        let mut finish = |first: u32, end: u32, bytes: &[u8]| {
            encoded.push(EncodedSpans {
                origin: trace.span(first).origin().clone(),
                count: (end - first).into(),
                bytes: bytes.into(),
            });
        };
        buffer.clear();
        for index in 0..trace.span_count() {
            let before = buffer.len();
            self.append(&mut fitted, index, buffer);
            let is_new_origin =
                !Arc::ptr_eq(trace.span(first).origin(), trace.span(index).origin());
            if index > first && (is_new_origin || buffer.len() > MAX_SPAN_BYTES) {
                finish(first, index, &buffer[..before]);
                buffer.drain(..before);
                first = index;
            }
        }
        finish(first, trace.span_count(), buffer);
        buffer.clear();
        buffer.shrink_to(MAX_KEPT_BYTES);
        encoded
    }

    /// A span that is too large is truncated and marked, in a copy of the trace.
    fn append(self, trace: &mut Cow<'_, Trace>, index: u32, out: &mut Vec<u8>) {
        let write = match self {
            Self::Protobuf => protobuf_writer::span,
            Self::Json => json_writer::span_and_comma,
        };
        let before = out.len();
        let mut max_weight = MAX_SPAN_BYTES;
        write(trace.span(index), out);
        while out.len() - before > MAX_SPAN_BYTES {
            out.truncate(before);
            truncate_span(trace.to_mut(), index, max_weight);
            write(trace.span(index), out);
            // A weight bounds the size in protobuf. JSON's escapes can take six times that.
            max_weight /= 2;
        }
    }

    pub(crate) fn request<'a>(
        self,
        spans: impl IntoIterator<Item = &'a EncodedSpans>,
    ) -> ExportRequest {
        let groups = group(spans.into_iter().map(|spans| (&spans.origin, &spans.bytes)));
        ExportRequest(match self {
            Self::Protobuf => protobuf_writer::request(&groups),
            Self::Json => json_writer::request(&groups),
        })
    }
}

impl EncodedSpans {
    pub(crate) fn footprint(&self) -> usize {
        size_of::<Self>() + footprint::of_arc(self.bytes.len())
    }
}

impl ExportRequest {
    pub(crate) fn parts(&self) -> impl Iterator<Item = &[u8]> + Clone {
        self.0.iter().map(|part| &**part)
    }
}
