//! Reading a trace in one call. The views here borrow from the snapshot, and allocate nothing.

use crate::bindings::spanloom::plugin::packed::{
    self, ListRange, PackedKey, PackedValue, TextRange,
};
use crate::{Key, Selection, Span, SpanKind, StatusCode, Trace, ValueRef};

/// A copy of the selected part of a trace. Edits that are made later do not show in it.
///
/// With a [`Batch`](crate::Batch) for the edits, a plugin calls the host twice for a whole trace.
///
/// ```
/// use spanloom_plugin::{Enrich, Result, Selection, TraceMut, key};
///
/// struct Long;
///
/// static USAGE: Selection = Selection::new(&["llm.usage."], &[]);
///
/// impl Enrich for Long {
///     fn enrich(&mut self, trace: TraceMut<'_>) -> Result {
///         let mut batch = trace.batch();
///         for span in trace.snapshot(&USAGE).spans() {
///             if let Some(tokens) = span.facts().int(key!("llm.usage.input_tokens")) {
///                 batch.set_attribute(span.index(), key!("prompt.long"), tokens > 8000);
///             }
///         }
///         Ok(())
///     }
/// }
/// # let trace = spanloom_plugin::testing::TestTrace::new("request");
/// # trace.root().set_fact("llm.usage.input_tokens", 9000);
/// # trace.enrich(&mut Long).unwrap();
/// # assert_eq!(trace.root().attributes().boolean("prompt.long"), Some(true));
/// ```
pub struct Snapshot<'t> {
    trace: Trace<'t>,
    packed: packed::Snapshot,
}

/// One span of a [`Snapshot`].
#[derive(Clone, Copy)]
pub struct SpanView<'a> {
    snapshot: &'a Snapshot<'a>,
    packed: &'a packed::PackedSpan,
    position: usize,
}

/// The selected attributes or facts of a span or an event in a [`Snapshot`].
#[derive(Clone, Copy)]
pub struct TableView<'a> {
    text: &'a str,
    entries: &'a [packed::PackedEntry],
}

/// A key and its value, in a [`Snapshot`].
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct EntryView<'a> {
    /// Its key.
    pub key: Key<'a>,
    /// Its value.
    pub value: ValueRef<'a>,
    /// Whether the value holds content. Any copy of it must also be marked sensitive.
    pub sensitive: bool,
}

/// An event in a [`Snapshot`].
#[derive(Clone, Copy)]
#[non_exhaustive]
pub struct EventView<'a> {
    /// Its position among the span's events.
    pub index: u32,
    /// The event's name.
    pub name: &'a str,
    /// When the event happened.
    pub time: u64,
    /// Its selected attributes.
    pub attributes: TableView<'a>,
}

impl<'t> Trace<'t> {
    /// Copies part of the trace in one call, which costs far less than reading it key by key.
    pub fn snapshot(&self, selection: &Selection) -> Snapshot<'t> {
        Snapshot {
            trace: *self,
            packed: self.raw.snapshot(selection.id()),
        }
    }
}

impl Snapshot<'_> {
    /// The selected spans, ancestors before their descendants.
    pub fn spans(&self) -> impl ExactSizeIterator<Item = SpanView<'_>> + Clone {
        (0..self.packed.spans.len()).map(|position| self.span(position))
    }

    #[inline]
    fn span(&self, position: usize) -> SpanView<'_> {
        SpanView {
            snapshot: self,
            packed: &self.packed.spans[position],
            position,
        }
    }

    #[inline]
    fn table(&self, range: ListRange) -> TableView<'_> {
        TableView {
            text: &self.packed.text,
            entries: items(&self.packed.entries, range),
        }
    }
}

#[inline]
fn items<T>(list: &[T], range: ListRange) -> &[T] {
    &list[range.start as usize..range.end as usize]
}

#[inline]
fn text(text: &str, range: TextRange) -> &str {
    &text[range.start as usize..range.end as usize]
}

impl<'a> SpanView<'a> {
    /// The span's index in the trace, which identifies it to a [`Batch`](crate::Batch).
    pub fn index(self) -> u32 {
        self.packed.index
    }

    /// The span's position in the snapshot. Use it to index your own per-span list.
    pub fn position(self) -> usize {
        self.position
    }

    /// Its span id.
    pub fn id(self) -> u64 {
        self.packed.info.id
    }

    /// Its parent's span id, whether or not the parent is in this trace.
    pub fn parent_id(self) -> Option<u64> {
        self.packed.info.parent_id
    }

    /// The index of its parent, if that is in this trace.
    pub fn parent_index(self) -> Option<u32> {
        self.packed.info.parent
    }

    /// The nearest ancestor in the snapshot. If the snapshot includes every span, this is the parent.
    pub fn ancestor(self) -> Option<SpanView<'a>> {
        Some(self.snapshot.span(self.packed.ancestor? as usize))
    }

    /// The live span in the host, for data that a snapshot omits, such as tensors and the resource.
    pub fn live(self) -> Span<'a> {
        self.snapshot.trace.span(self.index())
    }

    /// Its name.
    pub fn name(self) -> &'a str {
        text(&self.snapshot.packed.text, self.packed.name)
    }

    /// Its kind.
    pub fn kind(self) -> SpanKind {
        self.packed.info.kind
    }

    /// Whether it failed.
    pub fn status(self) -> StatusCode {
        self.packed.info.status
    }

    /// When it started.
    pub fn start(self) -> u64 {
        self.packed.info.start
    }

    /// When it ended.
    pub fn end(self) -> u64 {
        self.packed.info.end
    }

    /// How many seconds it took.
    pub fn seconds(self) -> f64 {
        self.end().saturating_sub(self.start()) as f64 / 1e9
    }

    /// Its selected facts.
    #[inline]
    pub fn facts(self) -> TableView<'a> {
        self.snapshot.table(self.packed.facts)
    }

    /// Its selected attributes.
    #[inline]
    pub fn attributes(self) -> TableView<'a> {
        self.snapshot.table(self.packed.attributes)
    }

    /// Its events in the order of recording, if events are selected.
    pub fn events(self) -> impl Iterator<Item = EventView<'a>> + Clone {
        let all = self.snapshot.packed.events.as_deref().unwrap_or_default();
        let events = items(all, self.packed.events).iter().zip(0..);
        events.map(move |(event, index)| EventView {
            index,
            name: text(&self.snapshot.packed.text, event.name),
            time: event.time,
            attributes: self.snapshot.table(event.attributes),
        })
    }
}

impl<'a> TableView<'a> {
    /// The value of `key`, if it is set, is selected, and this plugin may see it.
    #[inline]
    pub fn get<'k>(self, key: impl Into<Key<'k>>) -> Option<ValueRef<'a>> {
        self.find(key.into())
    }

    /// The value of `key`, if it is text.
    pub fn text<'k>(self, key: impl Into<Key<'k>>) -> Option<&'a str> {
        self.get(key)?.as_text()
    }

    /// The value of `key`, if it is an integer.
    pub fn int<'k>(self, key: impl Into<Key<'k>>) -> Option<i64> {
        self.get(key)?.as_int()
    }

    /// The value of `key`, if it is a double or an integer.
    pub fn double<'k>(self, key: impl Into<Key<'k>>) -> Option<f64> {
        self.get(key)?.as_double()
    }

    /// The value of `key`, if it is a boolean.
    pub fn boolean<'k>(self, key: impl Into<Key<'k>>) -> Option<bool> {
        self.get(key)?.as_boolean()
    }

    /// Its entries, in the order in which they were first set.
    #[inline]
    pub fn iter(self) -> impl ExactSizeIterator<Item = EntryView<'a>> + Clone {
        self.entries.iter().map(move |entry| EntryView {
            key: self.key(entry),
            value: self.value(entry),
            sensitive: entry.sensitive,
        })
    }

    /// The entries whose keys begin with `prefix`, with the prefix stripped from each key.
    #[inline]
    pub fn under(self, prefix: &str) -> impl Iterator<Item = (&'a str, ValueRef<'a>)> + Clone {
        (self.entries.iter()).filter_map(move |entry| {
            Some((
                self.key(entry).text.strip_prefix(prefix)?,
                self.value(entry),
            ))
        })
    }

    /// Whether any of its keys begins with `prefix`.
    #[inline]
    pub fn has_prefix(self, prefix: &str) -> bool {
        self.under(prefix).next().is_some()
    }

    fn find(self, key: Key<'_>) -> Option<ValueRef<'a>> {
        let found = self.entries.iter().find(|entry| match (entry.key, key.id) {
            (PackedKey::Declared(id), Some(wanted)) => id == wanted,
            (PackedKey::Declared(id), None) => Key::of_id(id).text == key.text,
            // Compare lengths first, which rules out most keys without reading the text.
            (PackedKey::Text(range), _) => {
                (range.end - range.start) as usize == key.text.len()
                    && text(self.text, range) == key.text
            }
        });
        found.map(|entry| self.value(entry))
    }

    #[inline]
    fn key(self, entry: &packed::PackedEntry) -> Key<'a> {
        match entry.key {
            PackedKey::Declared(id) => Key::of_id(id),
            PackedKey::Text(range) => text(self.text, range).into(),
        }
    }

    #[inline]
    fn value(self, entry: &'a packed::PackedEntry) -> ValueRef<'a> {
        match &entry.value {
            PackedValue::Text(range) => ValueRef::Text(text(self.text, *range)),
            PackedValue::Boolean(boolean) => ValueRef::Boolean(*boolean),
            PackedValue::Int(number) => ValueRef::Int(*number),
            PackedValue::Double(number) => ValueRef::Double(*number),
            PackedValue::Unpacked(value) => value.into(),
        }
    }
}
