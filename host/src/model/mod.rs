//! A finished trace, as workers, plugins and outputs hold it.

mod context;
mod footprint;
mod table;

use std::sync::Arc;

pub(crate) use context::parse_state;
pub use context::{SpanContext, SpanId, TraceId};
pub(crate) use table::{Entry, MAX_ENTRIES, Table, Value};

use crate::sampling::Ticket;
use crate::support::budget::Charge;
use crate::tensor::Tensor;

/// A key, or the name of an event. Most are short enough to need no allocation.
pub(crate) type Name = compact_str::CompactString;

/// The attributes with which the host says that something is missing.
pub(crate) mod mark {
    pub(crate) const PREFIX: &str = "spanloom.";
    /// On the first span: why the trace is incomplete.
    pub(crate) const PARTIAL: &str = "spanloom.partial";
    /// On a span that had not ended when its trace went on.
    pub(crate) const UNFINISHED: &str = "spanloom.unfinished";
    /// On a span with a value that was cut or left out for its size.
    pub(crate) const TRUNCATED: &str = "spanloom.truncated";
    /// On the first span: the plugins whose edits are missing.
    pub(crate) const FAILED_PLUGINS: &str = "spanloom.failed_plugins";
}

/// An OTLP attribute with this prefix is a fact.
pub(crate) const FACT_ATTRIBUTE: &str = "spanloom.fact.";

/// The facts that hold request headers begin with this. Each is granted to a plugin by name.
pub(crate) const HEADER_FACT: &str = "http.request.header.";

/// Bytes counted for each span, event, link and entry besides its text. It is more than the
/// framing of any of them in OTLP's protobuf, so a weight bounds the encoded size.
pub(crate) const OVERHEAD: usize = 48;

#[derive(Clone, Debug)]
pub(crate) struct Trace {
    pub(crate) id: TraceId,
    /// Never empty, and a parent comes before its children.
    pub(crate) spans: Vec<Span>,
    /// Unix time less monotonic time, in nanoseconds.
    pub(crate) wall_offset: i64,
    pub(crate) partial: Option<&'static str>,
    pub(crate) ticket: Ticket,
}

#[derive(Clone, Debug)]
pub(crate) struct Span {
    pub(crate) id: SpanId,
    pub(crate) parent_id: Option<SpanId>,
    /// The parent's index, if it is in this trace.
    pub(crate) parent: Option<u32>,
    pub(crate) remote_parent: bool,
    pub(crate) flags: u8,
    pub(crate) trace_state: Option<Arc<str>>,
    pub(crate) origin: Arc<Origin>,
    pub(crate) name: String,
    pub(crate) kind: SpanKind,
    pub(crate) start: u64,
    pub(crate) end: u64,
    pub(crate) status: Status,
    /// The status's message is another program's text, which may echo a prompt.
    pub(crate) sensitive_status: bool,
    pub(crate) attributes: Table,
    pub(crate) facts: Table,
    pub(crate) events: Vec<Event>,
    pub(crate) links: Vec<Link>,
    pub(crate) tensors: Vec<Tensor>,
    pub(crate) dropped_events: u32,
    pub(crate) dropped_links: u32,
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

#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) enum Status {
    #[default]
    Unset,
    Ok,
    Error(String),
}

#[derive(Clone, Debug)]
pub(crate) struct Event {
    pub(crate) name: Name,
    pub(crate) time: u64,
    pub(crate) attributes: Table,
}

#[derive(Clone, Debug)]
pub(crate) struct Link {
    pub(crate) context: SpanContext,
    pub(crate) attributes: Table,
}

/// The process and the library that recorded a span: OTLP's resource and scope.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Origin {
    pub(crate) resource: Arc<Resource>,
    pub(crate) scope_name: String,
    pub(crate) scope_version: String,
    pub(crate) scope_schema: String,
    pub(crate) scope: Table,
    pub(crate) charge: Charge,
}

/// A process. It is held once, however many scopes it has.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Resource {
    pub(crate) attributes: Table,
    pub(crate) schema: String,
    pub(crate) charge: Charge,
}

impl Trace {
    pub(crate) fn unix_nanos(&self, time: u64) -> u64 {
        time.saturating_add_signed(self.wall_offset)
    }

    /// About how many bytes it takes, without tensor data, which has a budget of its own.
    pub(crate) fn weight(&self) -> usize {
        self.spans.iter().map(Span::weight).sum()
    }

    pub(crate) fn tensors(&self) -> impl Iterator<Item = &Tensor> {
        self.spans.iter().flat_map(|span| &span.tensors)
    }

    pub(crate) fn tensor_bytes(&self) -> usize {
        self.tensors().map(|tensor| tensor.bytes().len()).sum()
    }

    /// This reads every element, so it belongs on a worker.
    pub(crate) fn examine_tensors(&mut self) {
        self.spans
            .iter_mut()
            .flat_map(|span| &mut span.tensors)
            .for_each(Tensor::examine);
    }

    /// Numbers each model's request, or else the trace, as Triton's trace ids do. Plugins cannot,
    /// since each worker has its own instances.
    pub(crate) fn number_requests(&mut self, mut next: impl FnMut() -> u64) {
        let is_request = |span: &Span| span.facts.has_prefix("inference.");
        let has_requests = self.spans.iter().any(is_request);
        for (index, span) in self.spans.iter_mut().enumerate() {
            let wanted = if has_requests {
                is_request(span)
            } else {
                index == 0
            };
            if wanted && span.facts.get("request.number").is_none() {
                span.facts.set("request.number", next() as i64);
            }
        }
    }

    pub(crate) fn mark_partial(&mut self, reason: &'static str) {
        self.partial = Some(reason);
        self.spans[0].attributes.set(mark::PARTIAL, reason);
    }
}

impl Span {
    /// A sampled span with nothing on it, and no parent.
    pub(crate) fn new(id: SpanId, name: String, start: u64, origin: Arc<Origin>) -> Self {
        Self {
            id,
            parent_id: None,
            parent: None,
            remote_parent: false,
            flags: SpanContext::SAMPLED,
            trace_state: None,
            origin,
            name,
            kind: SpanKind::Internal,
            start,
            end: start,
            status: Status::Unset,
            sensitive_status: false,
            attributes: Table::default(),
            facts: Table::default(),
            events: Vec::new(),
            links: Vec::new(),
            tensors: Vec::new(),
            dropped_events: 0,
            dropped_links: 0,
        }
    }

    /// A new span under this one, which is at `index` in its trace.
    pub(crate) fn child(&self, index: u32, id: SpanId, name: String, start: u64) -> Self {
        Self {
            parent_id: Some(self.id),
            parent: Some(index),
            flags: self.flags,
            trace_state: self.trace_state.clone(),
            ..Self::new(id, name, start, self.origin.clone())
        }
    }

    pub(crate) fn failed(&self) -> bool {
        matches!(self.status, Status::Error(_))
    }

    pub(crate) fn weight(&self) -> usize {
        size_of::<Self>() + self.exported_weight() + self.facts.weight()
    }

    /// At least the size of what is exported of it.
    pub(crate) fn exported_weight(&self) -> usize {
        let state = |state: Option<&str>| state.map_or(0, str::len);
        let events = self
            .events
            .iter()
            .map(|e| e.name.len() + e.attributes.weight());
        let links =
            (self.links.iter()).map(|l| state(l.context.tracestate()) + l.attributes.weight());
        let tensors = self.tensors.iter().map(Tensor::weight);
        let parts: usize = events
            .chain(links)
            .chain(tensors)
            .map(|w| w + OVERHEAD)
            .sum();
        let status = self.status.message().len() + state(self.trace_state.as_deref());
        2 * OVERHEAD + self.name.len() + status + self.attributes.weight() + parts
    }
}

impl Status {
    pub(crate) fn message(&self) -> &str {
        match self {
            Self::Error(message) => message,
            Self::Unset | Self::Ok => "",
        }
    }
}

impl Event {
    pub(crate) fn new(name: impl Into<Name>, time: u64) -> Self {
        Self {
            name: name.into(),
            time,
            attributes: Table::default(),
        }
    }
}
