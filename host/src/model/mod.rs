//! A finished trace, as workers, plugins and outputs hold it.
//!
//! A [`Trace`] is a few flat lists and one text buffer. Spans, events and entries are plain records
//! that point into those, so a worker reuses one trace for all its work and allocates next to
//! nothing. [`SpanRef`] and [`TableRef`] put the parts together for reading.

mod content;
mod context;
mod credentials;
mod decision;
pub(crate) mod facts;
mod grants;
mod key;
mod known_keys;
mod list;
mod merge;
mod origin;
mod reparent;
mod span;
mod table;
pub(crate) mod tensor;
mod trace;
mod transaction;
mod value;

pub(crate) use content::ContentFilter;
pub(crate) use context::parse_state;
pub use context::{SpanContext, SpanId, TraceId};
pub(crate) use decision::{Quota, Sample, SamplingDecision};
pub(crate) use grants::{CLIENT_ID, Grant, Grants, KEY_HASH, Part};
pub(crate) use key::{Key, KeyNumber, MAX_KEYS, PrefixFilter};
pub(crate) use known_keys::ERROR_TEXTS;
pub(crate) use origin::{Origin, Resource};
pub use span::SpanKind;
pub(crate) use span::{Span, StatusCode};
pub(crate) use table::{
    Arena, EntryRef, MAX_ENTRIES, OwnedTable, Storable, StoredValue, TableMut, TableRef, Text,
};
pub(crate) use trace::{EventRef, LinkRef, Measurement, Place, SpanRef, Trace, tensor_weight};
pub(crate) use transaction::Transaction;
pub(crate) use value::{OwnedValue, Value};

/// The attributes with which the host says that something is missing.
pub(crate) mod mark {
    pub(crate) const PREFIX: &str = "spanloom.";
    /// On the first span: why the trace is incomplete.
    pub(crate) const PARTIAL: &str = "spanloom.partial";
    /// On a span that was still open when its trace was sealed.
    pub(crate) const UNFINISHED: &str = "spanloom.unfinished";
    /// On a span with a value that was truncated or left out for its size.
    pub(crate) const TRUNCATED: &str = "spanloom.truncated";
    /// On the first span: why the request was sampled. Absent if all requests are traced.
    pub(crate) const SAMPLING_REASON: &str = "spanloom.sampling.reason";
    /// On the first span: how many requests the trace represents, if known.
    pub(crate) const SAMPLING_WEIGHT: &str = "spanloom.sampling.weight";
    /// On a span with a GPU timer: the seconds that its work took on the device.
    #[cfg(feature = "cuda")]
    pub(crate) const DEVICE_TIME: &str = "spanloom.device_time";
    /// On a span with a GPU timer: the seconds from the span's start until the device began its work.
    #[cfg(feature = "cuda")]
    pub(crate) const DEVICE_DELAY: &str = "spanloom.device_delay";
    /// On a span whose GPU timer failed: the reason.
    #[cfg(feature = "cuda")]
    pub(crate) const DEVICE_PROBLEM: &str = "spanloom.device_problem";
    /// On the first span: the plugins whose edits are missing.
    pub(crate) const FAILED_PLUGINS: &str = "spanloom.failed_plugins";
}

/// The attribute that says how many others were in flight for a request's model when it began.
pub(crate) const IN_FLIGHT: &str = "request.others_in_flight";

/// An OTLP attribute with this prefix is a fact.
pub(crate) const FACT_ATTRIBUTE: &str = "spanloom.fact.";

/// The `partial` reason of a trace that is exported in several parts, with no spans lost.
pub(crate) const SPLIT: &str = "split";

/// A fact with this prefix holds an attribute of an ancestor span that is in another part of the trace.
pub(crate) const INHERITED_FACT: &str = "inherited.";

/// Sizes are measured in two ways. A *footprint* is allocated memory, and bounds the queues. A *weight* is
/// the size of the data itself, and scales a plugin's limits.
///
/// A weight counts this many bytes for each span, event, link and entry, besides its text. That is
/// more than protobuf takes to frame any of them, so a weight also bounds the encoded size.
pub(crate) const OVERHEAD: usize = 48;
