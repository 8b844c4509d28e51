//! Reparents a request whose body carries its trace context, as MCP requests do.

use super::{SpanContext, Trace, Value};

/// A reader sets this fact to a W3C `traceparent`.
const TRACEPARENT: &str = "request.traceparent";

impl Trace {
    /// Moves the trace under the parent that its first span's fact names. The parent from the headers
    /// becomes a link.
    pub(crate) fn adopt_parent(&mut self) {
        let facts = self.span(0).facts();
        let Some(index) = facts.find(TRACEPARENT) else {
            return;
        };
        let parent = match facts.at(index).value() {
            Value::Text(text) => SpanContext::parse(text, None),
            _ => None,
        };
        self.facts_mut(0).remove(index);
        let Some(parent) = parent else {
            return;
        };
        let old = self.span(0).parent_id.map(|span_id| (self.id, span_id));
        if let Some(old) = old.filter(|&old| old != (parent.trace_id, parent.span_id)) {
            self.add_link(0, old, 0, Some(true), "");
        }
        self.id = parent.trace_id;
        self.span_mut(0).parent_id = Some(parent.span_id);
        self.span_mut(0).remote_parent = true;
    }
}
