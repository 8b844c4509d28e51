//! Reading a trace. The trace stays in the host, so each method here is one host call. A
//! [`Snapshot`](crate::Snapshot) reads many values in one call.

use crate::bindings::spanloom::plugin::types::{self, Place};
use crate::{Entry, Link, SpanKind, StatusCode, TensorStats, TraceId, Value, raw};

/// The spans of one request. Times are nanoseconds on the trace's monotonic clock.
#[derive(Clone, Copy)]
pub struct Trace<'a> {
    pub(crate) raw: &'a raw::Trace,
}

/// One span of a [`Trace`].
#[derive(Clone, Copy)]
pub struct Span<'a> {
    pub(crate) raw: &'a raw::Trace,
    pub(crate) index: u32,
}

/// A key-value table of attributes or facts.
#[derive(Clone, Copy)]
pub struct Table<'a> {
    pub(crate) raw: &'a raw::Trace,
    pub(crate) place: Place,
}

/// Something that happened during a span.
#[non_exhaustive]
pub struct Event<'a> {
    /// Its position among the span's events.
    pub index: u32,
    /// The event's name.
    pub name: String,
    /// When the event happened.
    pub time: u64,
    /// Its attributes.
    pub attributes: Table<'a>,
}

/// A tensor that was recorded on a span.
#[non_exhaustive]
pub struct Tensor<'a> {
    /// Its position among the span's tensors.
    pub index: u32,
    /// The tensor's name in the model.
    pub name: String,
    /// Where it was recorded: `queue_input`, `backend_input` or `backend_output`. More roles may be added.
    pub role: String,
    /// A KServe type name, such as `FP32` or `BYTES`.
    pub dtype: String,
    /// Its dimensions.
    pub shape: Vec<i64>,
    /// When it was recorded.
    pub time: u64,
    /// How many bytes [`Tensor::read`] can return.
    pub size: u64,
    /// Why the data is missing or cannot be trusted.
    pub problem: Option<String>,
    span: Span<'a>,
}

impl<'a> Trace<'a> {
    pub(crate) fn new(raw: &'a raw::Trace) -> Self {
        Self { raw }
    }

    /// The W3C trace id.
    pub fn id(&self) -> TraceId {
        self.raw.id()
    }

    /// Why the trace is incomplete, if it is.
    pub fn partial(&self) -> Option<String> {
        self.raw.partial()
    }

    /// Converts a time on this trace's clock to nanoseconds since the Unix epoch.
    pub fn unix_nanos(&self, time: u64) -> u64 {
        time.saturating_add_signed(self.raw.wall_offset())
    }

    /// The first span, which has no parent in this trace.
    pub fn root(&self) -> Span<'a> {
        self.span(0)
    }

    /// Every span, parents before their children.
    pub fn spans(&self) -> impl Iterator<Item = Span<'a>> + use<'a> {
        let trace = *self;
        (0..self.raw.span_count()).map(move |index| trace.span(index))
    }

    /// The spans that have a fact or an attribute whose key begins with `prefix`.
    pub fn spans_with(&self, prefix: &str) -> impl Iterator<Item = Span<'a>> + use<'a> {
        let trace = *self;
        let found = self.raw.spans_with(prefix);
        found.into_iter().map(move |index| trace.span(index))
    }

    pub(crate) fn span(&self, index: u32) -> Span<'a> {
        let raw = self.raw;
        Span { raw, index }
    }
}

impl<'a> Span<'a> {
    /// The trace that this span is in.
    pub fn trace(&self) -> Trace<'a> {
        Trace::new(self.raw)
    }

    /// Its position in the trace, from 0.
    pub fn index(&self) -> u32 {
        self.index
    }

    /// The W3C span id.
    pub fn id(&self) -> u64 {
        self.info().id
    }

    /// The parent's id, which may be that of a span in another process.
    pub fn parent_id(&self) -> Option<u64> {
        self.info().parent_id
    }

    /// The parent, if it is in this trace.
    pub fn parent(&self) -> Option<Span<'a>> {
        // The root has no parent, so skip the host call.
        let parent = (self.index > 0).then(|| self.info().parent)??;
        Some(self.trace().span(parent))
    }

    /// The span's ancestors in this trace, nearest first. To search the ancestors of every span, use
    /// [`Inherited`](crate::Inherited).
    pub fn ancestors(&self) -> impl Iterator<Item = Span<'a>> + use<'a> {
        std::iter::successors(self.parent(), Span::parent)
    }

    /// The span's current name.
    pub fn name(&self) -> String {
        self.raw.span_name(self.index)
    }

    /// Its kind.
    pub fn kind(&self) -> SpanKind {
        self.info().kind
    }

    /// Whether it failed.
    pub fn status(&self) -> StatusCode {
        self.info().status
    }

    /// Why the span failed, or an empty string. Reading another tracer's message needs the content grant.
    pub fn status_message(&self) -> String {
        self.raw.status_message(self.index)
    }

    /// When it started.
    pub fn start(&self) -> u64 {
        self.info().start
    }

    /// When it ended.
    pub fn end(&self) -> u64 {
        self.info().end
    }

    /// How many seconds it took.
    pub fn seconds(&self) -> f64 {
        let info = self.info();
        info.end.saturating_sub(info.start) as f64 / 1e9
    }

    /// The span's attributes, which are exported.
    pub fn attributes(&self) -> Table<'a> {
        self.table(Place::Attributes(self.index))
    }

    /// The span's facts: what the host observed. They are not exported.
    pub fn facts(&self) -> Table<'a> {
        self.table(Place::Facts(self.index))
    }

    /// The attributes of the process that recorded it, such as `service.name`.
    pub fn resource(&self) -> Table<'a> {
        self.table(Place::Resource(self.index))
    }

    /// The name, version and attributes of the library that recorded it.
    pub fn scope(&self) -> (String, String, Table<'a>) {
        let (name, version) = self.raw.scope(self.index);
        (name, version, self.table(Place::Scope(self.index)))
    }

    /// Its events, in the order of recording.
    pub fn events(&self) -> Vec<Event<'a>> {
        (self.raw.events(self.index).into_iter().zip(0..))
            .map(|(event, index)| Event {
                index,
                name: event.name,
                time: event.time,
                attributes: self.table(Place::Event((self.index, index))),
            })
            .collect()
    }

    /// Its links, each with its attributes.
    pub fn links(&self) -> Vec<(Link, Table<'a>)> {
        (self.raw.links(self.index).into_iter().zip(0..))
            .map(|(link, index)| (link, self.table(Place::Link((self.index, index)))))
            .collect()
    }

    /// Its tensors, in the order of recording.
    pub fn tensors(&self) -> Vec<Tensor<'a>> {
        (self.raw.tensors(self.index).into_iter().zip(0..))
            .map(|(tensor, index)| Tensor {
                index,
                name: tensor.name,
                role: tensor.role,
                dtype: tensor.dtype,
                shape: tensor.shape,
                time: tensor.time,
                size: tensor.size,
                problem: tensor.problem,
                span: *self,
            })
            .collect()
    }

    fn info(&self) -> types::SpanInfo {
        self.raw.span(self.index)
    }

    pub(crate) fn table(&self, place: Place) -> Table<'a> {
        let raw = self.raw;
        Table { raw, place }
    }
}

impl Table<'_> {
    /// The value of `key`, if it is set and this plugin may see it.
    pub fn get(&self, key: &str) -> Option<Value> {
        self.raw.get(self.place, key)
    }

    /// The value of `key`, if it is text.
    pub fn text(&self, key: &str) -> Option<String> {
        match self.get(key)? {
            Value::Text(text) => Some(text),
            _ => None,
        }
    }

    /// The value of `key`, if it is an integer.
    pub fn int(&self, key: &str) -> Option<i64> {
        self.get(key)?.as_int()
    }

    /// The value of `key`, if it is a double or an integer.
    pub fn double(&self, key: &str) -> Option<f64> {
        self.get(key)?.as_double()
    }

    /// The value of `key`, if it is a boolean.
    pub fn boolean(&self, key: &str) -> Option<bool> {
        self.get(key)?.as_boolean()
    }

    /// The entries whose key begins with `prefix`. This is cheaper than many calls of `get`.
    pub fn entries(&self, prefix: &str) -> Vec<Entry> {
        self.raw.entries(self.place, prefix)
    }
}

impl Tensor<'_> {
    /// The statistics that the host computed, if the data is numeric and was captured.
    pub fn stats(&self) -> Option<TensorStats> {
        self.span.raw.tensor_stats(self.span.index, self.index)
    }

    /// A range of the little-endian, row-major data. A range past `size` fails the hook call.
    pub fn read(&self, offset: u64, length: u32) -> Vec<u8> {
        (self.span.raw).read_tensor(self.span.index, self.index, offset, length)
    }
}
