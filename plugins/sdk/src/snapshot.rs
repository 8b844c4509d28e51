//! Reading a trace in one call. The views here borrow from the snapshot, and allocate nothing.

use crate::flat::{self, ABSENT, FlatEntry, FlatSpan, Heap, KeyFilter, span, split};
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
    words: Vec<u64>,
    /// Where the entries and the events begin in `words`.
    entries: usize,
    events: usize,
    heap: Heap,
    /// Of each span's facts and attributes.
    filters: Vec<[KeyFilter; 2]>,
}

/// One span of a [`Snapshot`].
#[derive(Clone, Copy)]
pub struct SpanView<'a> {
    snapshot: &'a Snapshot<'a>,
    words: &'a FlatSpan,
    position: usize,
}

/// The selected attributes or facts of a span or an event in a [`Snapshot`].
#[derive(Clone, Copy)]
pub struct TableView<'a> {
    heap: &'a Heap,
    entries: &'a [FlatEntry],
    filter: KeyFilter,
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
        let flat = self.raw.flat_snapshot(selection.id());
        let entries = flat.spans as usize * size_of::<FlatSpan>() / 8;
        let mut snapshot = Snapshot {
            trace: *self,
            words: flat.words,
            entries,
            events: entries + flat.entries as usize * size_of::<FlatEntry>() / 8,
            heap: Heap {
                text: flat.text,
                values: flat.values.unwrap_or_default(),
            },
            filters: Vec::new(),
        };
        let filters = |span: SpanView<'_>| {
            [span::FACTS, span::ATTRIBUTES]
                .map(|table| KeyFilter::of(snapshot.entries(span.words[table])))
        };
        snapshot.filters = snapshot.spans().map(filters).collect();
        snapshot
    }
}

impl Snapshot<'_> {
    /// The selected spans, ancestors before their descendants.
    #[inline]
    pub fn spans(&self) -> impl ExactSizeIterator<Item = SpanView<'_>> + Clone {
        let spans = self.words[..self.entries].as_chunks().0;
        spans.iter().enumerate().map(|(position, words)| SpanView {
            snapshot: self,
            words,
            position,
        })
    }

    /// The records in `range` of the list that begins at `first_word`.
    #[inline]
    fn records(&self, first_word: usize, range: u64) -> &[[u64; 3]] {
        let (start, end) = split(range);
        let words = first_word + 3 * start as usize..first_word + 3 * end as usize;
        self.words[words].as_chunks().0
    }

    #[inline]
    fn entries(&self, range: u64) -> &[FlatEntry] {
        self.records(self.entries, range)
    }

    #[inline]
    fn table(&self, range: u64, filter: KeyFilter) -> TableView<'_> {
        TableView {
            heap: &self.heap,
            entries: self.entries(range),
            filter,
        }
    }
}

impl<'a> SpanView<'a> {
    /// The span's index in the trace, which identifies it to a [`Batch`](crate::Batch).
    pub fn index(self) -> u32 {
        split(self.words[span::INDEX_AND_ANCESTOR]).0
    }

    /// The span's position in the snapshot. Use it to index your own per-span list.
    pub fn position(self) -> usize {
        self.position
    }

    /// Its span id.
    pub fn id(self) -> u64 {
        self.words[span::ID]
    }

    /// Its parent's span id, whether or not the parent is in this trace.
    pub fn parent_id(self) -> Option<u64> {
        Some(self.words[span::PARENT_ID]).filter(|&id| id != 0)
    }

    /// The index of its parent, if that is in this trace.
    pub fn parent_index(self) -> Option<u32> {
        Some(self.words[span::PARENT] as u32).filter(|&index| index != ABSENT)
    }

    /// The nearest ancestor in the snapshot. If the snapshot includes every span, this is the parent.
    pub fn ancestor(self) -> Option<SpanView<'a>> {
        let (_, position) = split(self.words[span::INDEX_AND_ANCESTOR]);
        let spans = self.snapshot.words[..self.snapshot.entries].as_chunks().0;
        Some(SpanView {
            // Without an ancestor the position is `ABSENT`, which is out of range.
            words: spans.get(position as usize)?,
            position: position as usize,
            ..self
        })
    }

    /// The live span in the host, for data that a snapshot omits, such as tensors and the resource.
    pub fn live(self) -> Span<'a> {
        self.snapshot.trace.span(self.index())
    }

    /// Its name.
    pub fn name(self) -> &'a str {
        self.snapshot.heap.text(self.words[span::NAME])
    }

    /// Its kind.
    pub fn kind(self) -> SpanKind {
        flat::KINDS[split(self.words[span::KIND_AND_STATUS]).0 as usize]
    }

    /// Whether it failed.
    pub fn status(self) -> StatusCode {
        flat::CODES[split(self.words[span::KIND_AND_STATUS]).1 as usize]
    }

    /// When it started.
    pub fn start(self) -> u64 {
        self.words[span::START]
    }

    /// When it ended.
    pub fn end(self) -> u64 {
        self.words[span::END]
    }

    /// How many seconds it took.
    pub fn seconds(self) -> f64 {
        self.end().saturating_sub(self.start()) as f64 / 1e9
    }

    /// Its selected facts.
    #[inline]
    pub fn facts(self) -> TableView<'a> {
        let [filter, _] = self.snapshot.filters[self.position];
        self.snapshot.table(self.words[span::FACTS], filter)
    }

    /// Its selected attributes.
    #[inline]
    pub fn attributes(self) -> TableView<'a> {
        let [_, filter] = self.snapshot.filters[self.position];
        self.snapshot.table(self.words[span::ATTRIBUTES], filter)
    }

    /// Its events in the order of recording, if events are selected.
    pub fn events(self) -> impl Iterator<Item = EventView<'a>> + Clone {
        let snapshot = self.snapshot;
        let events = snapshot.records(snapshot.events, self.words[span::EVENTS]);
        (events.iter().zip(0..)).map(move |(&[name, time, attributes], index)| EventView {
            index,
            name: snapshot.heap.text(name),
            time,
            attributes: snapshot.table(attributes, KeyFilter::of(snapshot.entries(attributes))),
        })
    }
}

impl<'a> TableView<'a> {
    /// The value of `key`, if it is set, is selected, and this plugin may see it.
    #[inline]
    pub fn get<'k>(self, key: impl Into<Key<'k>>) -> Option<ValueRef<'a>> {
        let key = key.into();
        self.filter.may_have(key).then(|| self.find(key))?
    }

    /// The value of `key`, if it is text.
    #[inline]
    pub fn text<'k>(self, key: impl Into<Key<'k>>) -> Option<&'a str> {
        self.get(key)?.as_text()
    }

    /// The value of `key`, if it is an integer.
    #[inline]
    pub fn int<'k>(self, key: impl Into<Key<'k>>) -> Option<i64> {
        self.get(key)?.as_int()
    }

    /// The value of `key`, if it is a double or an integer.
    #[inline]
    pub fn double<'k>(self, key: impl Into<Key<'k>>) -> Option<f64> {
        self.get(key)?.as_double()
    }

    /// The value of `key`, if it is a boolean.
    #[inline]
    pub fn boolean<'k>(self, key: impl Into<Key<'k>>) -> Option<bool> {
        self.get(key)?.as_boolean()
    }

    /// Its entries, in the order in which they were first set.
    #[inline]
    pub fn iter(self) -> impl ExactSizeIterator<Item = EntryView<'a>> + Clone {
        self.entries.iter().map(move |entry| EntryView {
            key: self.heap.key(entry),
            value: self.heap.value(entry),
            sensitive: flat::is_sensitive(entry),
        })
    }

    /// The entries whose keys begin with `prefix`, with the prefix stripped from each key.
    #[inline]
    pub fn under(self, prefix: &str) -> impl Iterator<Item = (&'a str, ValueRef<'a>)> + Clone {
        (self.entries.iter()).filter_map(move |entry| {
            Some((
                self.heap.key(entry).text.strip_prefix(prefix)?,
                self.heap.value(entry),
            ))
        })
    }

    /// Whether any of its keys begins with `prefix`.
    #[inline]
    pub fn has_prefix(self, prefix: &str) -> bool {
        self.under(prefix).next().is_some()
    }

    fn find(self, key: Key<'_>) -> Option<ValueRef<'a>> {
        let found = (self.entries.iter()).find(|entry| self.heap.has_key(entry, key))?;
        Some(self.heap.value(found))
    }
}
