//! Export requests. A trace is encoded once, and requests are put together from those bytes.

use std::sync::Arc;

use indexmap::IndexMap;

use super::cut::{MAX_SPAN_WEIGHT, cut};
use super::{json_writer, protobuf_writer};
use crate::model::{Origin, Span, Trace};

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Encoding {
    Protobuf,
    Json,
}

/// Encoded spans of one trace and one origin, no larger than a request may be.
#[derive(Clone)]
pub(crate) struct Run {
    pub(crate) origin: Arc<Origin>,
    pub(crate) spans: u64,
    pub(crate) bytes: Vec<u8>,
}

impl Encoding {
    pub(crate) fn encode(self, trace: &Trace) -> Arc<[Run]> {
        let mut runs: Vec<Run> = Vec::with_capacity(1);
        for span in &trace.spans {
            let same = runs.pop_if(|run| Arc::ptr_eq(&run.origin, &span.origin));
            if let Some(finished) = runs.last_mut() {
                finished.bytes.shrink_to_fit();
            }
            let mut run = same.unwrap_or_else(|| Run::new(span));
            let before = run.bytes.len();
            self.append(trace, span, &mut run.bytes);
            if run.bytes.len() > MAX_SPAN_WEIGHT && before > 0 {
                let bytes = run.bytes.split_off(before);
                runs.push(std::mem::replace(
                    &mut run,
                    Run {
                        bytes,
                        ..Run::new(span)
                    },
                ));
            }
            run.spans += 1;
            runs.push(run);
        }
        if let Some(last) = runs.last_mut() {
            last.bytes.shrink_to_fit();
        }
        runs.into()
    }

    /// A span that is too large is cut and marked.
    fn append(self, trace: &Trace, span: &Span, out: &mut Vec<u8>) {
        let write = match self {
            Self::Protobuf => protobuf_writer::span,
            Self::Json => json_writer::span_and_comma,
        };
        let (before, mut max_weight) = (out.len(), MAX_SPAN_WEIGHT);
        write(trace, span, out);
        while out.len() - before > MAX_SPAN_WEIGHT {
            out.truncate(before);
            write(trace, &cut(span, max_weight), out);
            // A weight bounds the size in protobuf. JSON's escapes can take six times that.
            max_weight /= 2;
        }
    }

    /// An `ExportTraceServiceRequest`.
    pub(crate) fn request<'a>(self, runs: impl IntoIterator<Item = &'a Run>) -> Vec<u8> {
        let groups = group(runs.into_iter().map(|run| (&run.origin, &*run.bytes)));
        match self {
            Self::Protobuf => protobuf_writer::request(&groups),
            Self::Json => json_writer::request(&groups),
        }
    }
}

impl Run {
    fn new(first: &Span) -> Self {
        Self {
            origin: first.origin.clone(),
            spans: 0,
            bytes: Vec::with_capacity(1000),
        }
    }

    /// The memory that it holds.
    pub(crate) fn weight(&self) -> usize {
        size_of::<Self>() + self.bytes.capacity()
    }
}

/// The scopes of one resource, each with its items. Neither list is empty.
pub(super) type Group<'a, T> = Vec<(&'a Origin, Vec<T>)>;

/// Sorts items by resource and then by scope, each in the order of its first item.
pub(super) fn group<'a, T>(items: impl Iterator<Item = (&'a Arc<Origin>, T)>) -> Vec<Group<'a, T>> {
    let mut resources = IndexMap::<_, IndexMap<_, (&Origin, Vec<T>)>>::new();
    for (origin, item) in items {
        let scopes = resources.entry(Arc::as_ptr(&origin.resource)).or_default();
        let scope = scopes
            .entry(Arc::as_ptr(origin))
            .or_insert((origin, Vec::new()));
        scope.1.push(item);
    }
    let scopes = resources.into_values();
    scopes
        .map(|scopes| scopes.into_values().collect())
        .collect()
}
