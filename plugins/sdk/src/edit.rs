//! Editing a trace. Each editable type derefs to its read-only counterpart.

use std::ops::Deref;

use crate::bindings::spanloom::plugin::types::Place;
use crate::{Entry, Instrument, Link, Span, SpanKind, StatusCode, Table, Trace, Value, raw};

/// A [`Trace`] that can be edited. Reads see the edits made so far.
#[derive(Clone, Copy)]
pub struct TraceMut<'a> {
    trace: Trace<'a>,
    pub(crate) edits: &'a raw::Edits,
}

/// A [`Span`] that can be edited.
#[derive(Clone, Copy)]
pub struct SpanMut<'a> {
    span: Span<'a>,
    edits: &'a raw::Edits,
}

/// A [`Table`] that can be edited.
#[derive(Clone, Copy)]
pub struct TableMut<'a> {
    table: Table<'a>,
    edits: &'a raw::Edits,
}

impl<'a> TraceMut<'a> {
    pub(crate) fn new(trace: &'a raw::Trace, edits: &'a raw::Edits) -> Self {
        let trace = Trace::new(trace);
        Self { trace, edits }
    }

    /// Makes a span of this trace editable.
    pub fn edit(&self, span: Span<'a>) -> SpanMut<'a> {
        let edits = self.edits;
        SpanMut { span, edits }
    }

    /// Drops the trace before the outputs. This does not count as a failure: later plugins still run, and the
    /// trace's measurements are still recorded.
    pub fn discard(&self) {
        self.edits.discard_trace();
    }

    /// See [`Trace::root`].
    pub fn root(&self) -> SpanMut<'a> {
        self.edit(self.trace.root())
    }

    /// See [`Trace::spans`]. Spans added during iteration are not visited.
    pub fn spans(&self) -> impl Iterator<Item = SpanMut<'a>> + use<'a> {
        let this = *self;
        self.trace.spans().map(move |span| this.edit(span))
    }

    /// See [`Trace::spans_with`].
    pub fn spans_with(&self, prefix: &str) -> impl Iterator<Item = SpanMut<'a>> + use<'a> {
        let this = *self;
        (self.trace.spans_with(prefix)).map(move |span| this.edit(span))
    }
}

impl<'a> SpanMut<'a> {
    /// Adds a value to a metric, with labels from this span. A value that is negative or not finite
    /// is left out.
    pub fn measure(&self, instrument: &Instrument, value: f64) {
        if let Some(id) = instrument.id() {
            self.edits.measure(self.index(), id, value);
        }
    }

    /// Sets an attribute.
    pub fn set_attribute(&self, key: &str, value: impl Into<Value>) {
        self.attributes().set(key, value);
    }

    /// Sets a fact, for the plugins and formatters after this one.
    pub fn set_fact(&self, key: &str, value: impl Into<Value>) {
        self.facts().set(key, value);
    }

    /// The span's attributes, which are exported.
    pub fn attributes(&self) -> TableMut<'a> {
        self.table(Place::Attributes(self.index))
    }

    /// The span's facts: what the host observed. They are not exported.
    pub fn facts(&self) -> TableMut<'a> {
        self.table(Place::Facts(self.index))
    }

    /// The attributes of the event at `index`.
    pub fn event_attributes(&self, index: u32) -> TableMut<'a> {
        self.table(Place::Event((self.index, index)))
    }

    /// The attributes of the link at `index`.
    pub fn link_attributes(&self, index: u32) -> TableMut<'a> {
        self.table(Place::Link((self.index, index)))
    }

    /// Renames the span.
    pub fn set_name(&self, name: &str) {
        self.edits.set_name(self.index, name);
    }

    /// Changes the span's kind.
    pub fn set_kind(&self, kind: SpanKind) {
        self.edits.set_kind(self.index, kind);
    }

    /// Changes the span's status.
    pub fn set_status(&self, code: StatusCode, message: &str) {
        self.edits.set_status(self.index, code, message);
    }

    /// Adds an event and returns its attributes.
    pub fn add_event(&self, name: &str, time: u64) -> TableMut<'a> {
        self.event_attributes(self.edits.add_event(self.index, name, time))
    }

    /// Removes the event at `index`. Later events move down by one.
    pub fn remove_event(&self, index: u32) {
        self.edits.remove_event(self.index, index);
    }

    /// Adds a link to another span and returns its attributes.
    pub fn add_link(&self, link: Link) -> TableMut<'a> {
        self.link_attributes(self.edits.add_link(self.index, link))
    }

    /// Adds a child span.
    pub fn add_child(&self, name: &str, start: u64, end: u64) -> SpanMut<'a> {
        let index = self.edits.add_span(self.index, name, start, end);
        let span = Span { index, ..self.span };
        Self { span, ..*self }
    }

    /// Drops the data of the tensor at `index`, and keeps its name, type, shape and statistics.
    pub fn drop_tensor_data(&self, index: u32) {
        self.edits.drop_tensor_data(self.index, index);
    }

    fn table(&self, place: Place) -> TableMut<'a> {
        let (table, edits) = (self.span.table(place), self.edits);
        TableMut { table, edits }
    }
}

impl TableMut<'_> {
    /// Adds or replaces a value. For one that holds content, use [`Entry::sensitive`].
    pub fn set(&self, key: &str, value: impl Into<Value>) {
        self.set_all(&[Entry::new(key, value)]);
    }

    /// Adds or replaces several entries in one call to the host.
    pub fn set_all(&self, entries: &[Entry]) {
        self.edits.set(self.place, entries);
    }

    /// Removes an entry, even one that is hidden from this plugin.
    pub fn remove(&self, key: &str) {
        self.edits.remove(self.place, key);
    }
}

macro_rules! deref {
    ($($editor:ident . $field:ident : $reader:ident),*) => {$(
        impl<'a> Deref for $editor<'a> {
            type Target = $reader<'a>;

            fn deref(&self) -> &Self::Target {
                &self.$field
            }
        }
    )*};
}

deref!(TraceMut.trace: Trace, SpanMut.span: Span, TableMut.table: Table);
