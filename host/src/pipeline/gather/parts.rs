//! What has been gathered of one trace.

use crate::model::{SamplingDecision, SpanId, Trace};

/// The parts of one trace that have arrived so far. Each part is a `Trace` of one or more spans.
#[derive(Default)]
pub(crate) struct Parts {
    /// With Unix times.
    imported: Vec<Trace>,
    /// With monotonic times.
    recorded: Vec<Trace>,
    pub(super) partial: Option<&'static str>,
    pub(super) sampling: Option<SamplingDecision>,
}

impl Parts {
    pub(crate) fn push_imported(&mut self, part: Trace) {
        push(&mut self.imported, part);
    }

    pub(super) fn push_recorded(&mut self, part: Trace) {
        push(&mut self.recorded, part);
    }

    #[cfg(feature = "collect")]
    pub(crate) fn trace_id(&self) -> Option<crate::model::TraceId> {
        Some(self.imported.first().or(self.recorded.first())?.id)
    }

    pub(crate) fn span_count(&self) -> usize {
        let parts = self.imported.iter().chain(&self.recorded);
        parts.map(|part| part.spans().len()).sum()
    }

    /// Whether span `id` is in a recently imported part. The search is bounded to avoid quadratic time on
    /// long traces.
    pub(super) fn has_lately_got(&self, id: SpanId) -> bool {
        let last = self.imported.iter().rev().take(256);
        last.flat_map(Trace::spans).any(|span| span.id == id)
    }

    pub(super) fn is_empty(&self) -> bool {
        self.imported.is_empty() && self.recorded.is_empty()
    }

    /// Merges the parts into one trace. Returns `None` if there are no parts.
    pub(crate) fn into_trace(mut self) -> Option<Trace> {
        // The spans of a trace share one clock, and Triton's format keeps the monotonic one.
        let wall_offset = self.recorded.last().map_or(0, |part| part.wall_offset);
        for part in &mut self.imported {
            part.rebase_clock(wall_offset);
        }
        let mut parts = self.imported.into_iter().chain(self.recorded);
        let mut trace = parts.next()?;
        parts.for_each(|part| trace.append(part));
        trace.link_spans();
        trace.wall_offset = wall_offset;
        trace.partial = trace.partial.or(self.partial);
        trace.sampling = self.sampling.unwrap_or_default();
        Some(trace)
    }
}

fn push(parts: &mut Vec<Trace>, part: Trace) {
    // Most traces have one part here, and a `Vec` would begin with room for four.
    if parts.len() == parts.capacity() {
        parts.reserve_exact(1 + parts.len() / 2);
    }
    parts.push(part);
}
