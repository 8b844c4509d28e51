//! The records of a trace. Their text and their lists are in the trace.

use serde::{Deserialize, Serialize};

use super::context::{SpanContext, SpanId, TraceId};
use super::list::List;
use super::table::{Table, Text};

#[derive(Clone, Copy, Debug)]
pub(crate) struct Span {
    pub(crate) id: SpanId,
    pub(crate) parent_id: Option<SpanId>,
    /// The parent's index, if it is in this trace.
    pub(crate) parent: Option<u32>,
    pub(crate) remote_parent: bool,
    pub(crate) flags: u8,
    pub(crate) trace_state: Text,
    pub(crate) name: Text,
    pub(crate) kind: SpanKind,
    pub(crate) start: u64,
    pub(crate) end: u64,
    pub(crate) status: StatusCode,
    /// Empty unless the status is an error.
    pub(crate) status_message: Text,
    /// The message is another program's text, which may echo a prompt.
    pub(crate) sensitive_status: bool,
    pub(crate) dropped_events: u32,
    pub(crate) dropped_links: u32,
    /// An index of the trace's origins.
    pub(super) origin: u32,
    pub(super) attributes: Table,
    pub(super) facts: Table,
    pub(super) events: List,
    pub(super) links: List,
    pub(super) tensors: List,
}

/// A span's part in a call, as OpenTelemetry defines it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum SpanKind {
    /// Work inside this process.
    #[default]
    Internal,
    /// Handling a request from another process.
    Server,
    /// A request to another process.
    Client,
    /// Sending a message that is handled later.
    Producer,
    /// Handling such a message.
    Consumer,
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize, Serialize)]
pub(crate) enum StatusCode {
    Unset,
    Ok,
    Error,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Event {
    pub(crate) name: Text,
    pub(crate) time: u64,
    pub(super) attributes: Table,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Link {
    pub(crate) trace_id: TraceId,
    pub(crate) span_id: SpanId,
    pub(crate) flags: u8,
    /// Whether that span is in another process, if the source said.
    pub(crate) remote: Option<bool>,
    pub(crate) trace_state: Text,
    pub(super) attributes: Table,
}

impl Span {
    /// A sampled span with nothing on it, and no parent.
    #[inline]
    pub(super) fn new(id: SpanId, name: Text, start: u64, origin: u32) -> Self {
        Self {
            id,
            parent_id: None,
            parent: None,
            remote_parent: false,
            flags: SpanContext::SAMPLED,
            trace_state: Text::default(),
            name,
            kind: SpanKind::Internal,
            start,
            end: start,
            status: StatusCode::Unset,
            status_message: Text::default(),
            sensitive_status: false,
            dropped_events: 0,
            dropped_links: 0,
            origin,
            attributes: Table::default(),
            facts: Table::default(),
            events: List::default(),
            links: List::default(),
            tensors: List::default(),
        }
    }

    pub(crate) fn failed(&self) -> bool {
        self.status == StatusCode::Error
    }

    /// Keeps the first `count` events, and counts the rest as dropped. The next two do likewise.
    pub(crate) fn truncate_events(&mut self, count: usize) {
        truncate(&mut self.events, count, &mut self.dropped_events);
    }

    pub(crate) fn truncate_links(&mut self, count: usize) {
        truncate(&mut self.links, count, &mut self.dropped_links);
    }

    /// OTLP has tensors as events.
    pub(crate) fn truncate_tensors(&mut self, count: usize) {
        truncate(&mut self.tensors, count, &mut self.dropped_events);
    }
}

fn truncate(list: &mut List, count: usize, dropped: &mut u32) {
    *dropped = dropped.saturating_add(list.len().saturating_sub(count) as u32);
    list.truncate(count);
}
