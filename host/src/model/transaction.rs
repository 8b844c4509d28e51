//! Edits that apply whole or not at all.
//!
//! Edits never overwrite a trace's existing data, except for the span records. So a rollback restores the
//! span records and truncates everything that was appended.

use bytes::Bytes;

use super::span::Span;
use super::trace::Trace;

/// The state needed to roll back edits. It is reusable and keeps its buffers.
#[derive(Default)]
pub(crate) struct Transaction {
    spans: Vec<Span>,
    text_bytes: usize,
    owned_values: usize,
    measurements: usize,
    discarded: bool,
    /// The index, data and problem of each tensor whose data has been dropped.
    dropped_tensors: Vec<(usize, Option<Bytes>, Option<&'static str>)>,
}

impl Transaction {
    /// It keeps room for this many spans between uses.
    const KEPT_SPANS: usize = 256;

    pub(crate) fn begin(&mut self, trace: &mut Trace) {
        self.spans.clone_from(&trace.spans);
        self.text_bytes = trace.arena.text.len();
        self.owned_values = trace.arena.owned.len();
        self.measurements = trace.measurements.len();
        self.discarded = trace.discarded;
        self.dropped_tensors.clear();
        trace.arena.entries.freeze();
        trace.events.freeze();
        trace.links.freeze();
    }

    /// `tensor` is an index among the span's tensors.
    pub(crate) fn drop_tensor_data(&mut self, trace: &mut Trace, span: u32, tensor: u32) {
        let indices = trace.tensor_indices.get(trace.spans[span as usize].tensors);
        let index = indices[tensor as usize] as usize;
        let tensor = &mut trace.tensors[index];
        let (data, problem) = (tensor.data.take(), tensor.problem.replace("dropped"));
        self.dropped_tensors.push((index, data, problem));
    }

    /// Keeps the edits since [`begin`](Self::begin), or takes them all back.
    pub(crate) fn end(&mut self, trace: &mut Trace, commit: bool) {
        trace.arena.entries.thaw(commit);
        trace.events.thaw(commit);
        trace.links.thaw(commit);
        if !commit {
            trace.spans.clone_from(&self.spans);
            trace.arena.text.truncate(self.text_bytes);
            trace.arena.owned.truncate(self.owned_values);
            trace.measurements.truncate(self.measurements);
            trace.discarded = self.discarded;
            for (index, data, problem) in self.dropped_tensors.drain(..).rev() {
                trace.tensors[index].data = data;
                trace.tensors[index].problem = problem;
            }
        }
        self.dropped_tensors.clear();
        self.spans.clear();
        self.spans.shrink_to(Self::KEPT_SPANS);
    }
}
