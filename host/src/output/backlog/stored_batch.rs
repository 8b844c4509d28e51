//! The payload of a backlog record: a postcard envelope around the OTLP that the output would send. This
//! is an on-disk format, so any change needs a new segment version.

use std::io;
use std::sync::Arc;

use indexmap::IndexMap;
use serde::{Deserialize, Serialize, Serializer};

use crate::codec::otlp::{self, EncodedSpans, EncodedTrace, Encoding};
use crate::output::queued_trace::{Contents, QueuedTrace};

#[derive(Deserialize, Serialize)]
struct StoredBatch<'a> {
    /// Each is an export request in protobuf, with one resource, one scope and no spans.
    #[serde(borrow)]
    origins: Vec<Bytes<'a>>,
    traces: Vec<Vec<StoredSpans<'a>>>,
}

#[derive(Deserialize, Serialize)]
struct StoredSpans<'a> {
    /// A position in `origins`.
    origin: usize,
    count: u64,
    #[serde(borrow)]
    bytes: Bytes<'a>,
}

/// Serializes as a byte string instead of a sequence of integers.
#[derive(Deserialize)]
struct Bytes<'a>(&'a [u8]);

impl Serialize for Bytes<'_> {
    fn serialize<S: Serializer>(&self, output: S) -> Result<S::Ok, S::Error> {
        output.serialize_bytes(self.0)
    }
}

pub(super) fn write(traces: Vec<QueuedTrace>, encoding: Encoding) -> io::Result<Vec<u8>> {
    let mut buffer = Vec::new();
    let encode = |trace: QueuedTrace| trace.contents.into_encoded(encoding, &mut buffer);
    let encoded = Vec::from_iter(traces.into_iter().map(encode));
    let mut origins = IndexMap::new();
    let mut traces = Vec::new();
    for trace in &encoded {
        traces.push(Vec::from_iter(trace.iter().map(|spans| {
            let entry = origins.entry(Arc::as_ptr(&spans.origin));
            let origin = entry.index();
            entry.or_insert_with(|| otlp::write_origin(&spans.origin));
            StoredSpans {
                origin,
                count: spans.count,
                bytes: Bytes(&spans.bytes),
            }
        })));
    }
    let origins = origins.values().map(|origin| Bytes(origin)).collect();
    postcard::to_allocvec(&StoredBatch { origins, traces }).map_err(io::Error::other)
}

pub(super) fn read(payload: &[u8]) -> Option<Vec<QueuedTrace>> {
    let stored: StoredBatch<'_> = postcard::from_bytes(payload).ok()?;
    let origins = stored
        .origins
        .iter()
        .map(|origin| otlp::read_origin(origin.0).map(Arc::new));
    let origins: Vec<_> = origins.collect::<Option<_>>()?;
    let spans = |stored: &StoredSpans<'_>| {
        Some(EncodedSpans {
            origin: origins.get(stored.origin)?.clone(),
            count: stored.count,
            bytes: stored.bytes.0.into(),
        })
    };
    let trace = |stored: &Vec<StoredSpans<'_>>| {
        let encoded: EncodedTrace = stored.iter().map(spans).collect::<Option<_>>()?;
        (!encoded.is_empty()).then(|| QueuedTrace {
            spans: encoded.iter().map(|spans| spans.count as usize).sum(),
            bytes: encoded.iter().map(EncodedSpans::footprint).sum(),
            contents: Contents::Encoded(encoded),
        })
    };
    stored.traces.iter().map(trace).collect()
}
