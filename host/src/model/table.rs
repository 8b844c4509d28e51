//! Tables of attributes and facts, and the arena that holds their entries and text.

use super::OVERHEAD;
use super::key::{Key, KeyNumber};
use super::list::{List, Pool, offset};
use super::value::{OwnedValue, Value};
use crate::support::footprint;

/// The most entries in a table. Lookups are linear, which is fastest at typical sizes, and this limit
/// bounds their cost.
pub(crate) const MAX_ENTRIES: usize = 1024;

/// A range of a text buffer. The default is empty.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Text {
    start: u32,
    end: u32,
}

/// The entries of many tables, and all their text. Nothing in it is freed until it is cleared.
#[derive(Clone, Debug, Default)]
pub(crate) struct Arena {
    pub(super) text: String,
    pub(super) entries: Pool<Entry>,
    pub(super) owned: Vec<OwnedValue>,
}

/// Entries with distinct keys, in the order in which they were first set.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Table {
    pub(super) entries: List,
    /// How many entries did not fit.
    dropped: u32,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Entry {
    pub(super) key: StoredKey,
    pub(super) value: StoredValue,
    sensitive: bool,
    /// Another tracer wrote it, so nobody has said whether it is content.
    foreign: bool,
}

#[derive(Clone, Copy, Debug)]
pub(super) enum StoredKey {
    Numbered(KeyNumber),
    Text(Text),
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum StoredValue {
    Text(Text),
    Bool(bool),
    Int(i64),
    Double(f64),
    /// An index of the arena's `owned`.
    Owned(u32),
}

/// What can be the value of an entry.
pub(crate) trait Storable {
    fn store(self, arena: &mut Arena) -> StoredValue;
}

#[derive(Clone, Copy)]
pub(crate) struct TableRef<'a> {
    arena: &'a Arena,
    entries: &'a [Entry],
    pub(crate) dropped: u32,
}

#[derive(Clone, Copy)]
pub(crate) struct EntryRef<'a> {
    arena: &'a Arena,
    entry: &'a Entry,
}

pub(crate) struct TableMut<'a> {
    arena: &'a mut Arena,
    table: &'a mut Table,
}

/// A table that is part of no trace.
#[derive(Clone, Debug, Default)]
pub(crate) struct OwnedTable {
    arena: Arena,
    table: Table,
}

impl Text {
    /// Appends `text` to `buffer`.
    #[inline]
    pub(crate) fn push(buffer: &mut String, text: &str) -> Self {
        let start = buffer.len() as u32;
        buffer.push_str(text);
        let end = offset(buffer.len());
        Self { start, end }
    }

    #[inline]
    pub(crate) fn of(self, buffer: &str) -> &str {
        &buffer[self.start as usize..self.end as usize]
    }

    /// The longest prefix of at most `bytes` bytes that ends on a character boundary.
    pub(super) fn head(self, buffer: &str, bytes: usize) -> Self {
        let end = self.start + self.of(buffer).floor_char_boundary(bytes) as u32;
        Self { end, ..self }
    }

    /// Shifts the range after its buffer was appended to a buffer of `base` bytes.
    pub(super) fn rebase(&mut self, base: u32) {
        self.start += base;
        self.end += base;
    }
}

impl Arena {
    #[inline]
    pub(super) fn table(&self, table: Table) -> TableRef<'_> {
        TableRef {
            arena: self,
            entries: self.entries.get(table.entries),
            dropped: table.dropped,
        }
    }

    #[inline]
    pub(super) fn table_mut<'a>(&'a mut self, table: &'a mut Table) -> TableMut<'a> {
        TableMut { arena: self, table }
    }

    pub(super) fn clear(&mut self) {
        self.text.clear();
        self.entries.clear();
        self.owned.clear();
    }

    pub(super) fn shrink_to_fit(&mut self) {
        self.text.shrink_to_fit();
        self.entries.shrink_to_fit();
        self.owned.shrink_to_fit();
    }

    pub(super) fn footprint(&self) -> usize {
        footprint::of_string(&self.text)
            + self.entries.footprint()
            + footprint::of_vec(&self.owned)
            + self.owned.iter().map(OwnedValue::footprint).sum::<usize>()
    }
}

impl Storable for Value<'_> {
    #[inline]
    fn store(self, arena: &mut Arena) -> StoredValue {
        match self {
            Self::Text(text) => StoredValue::Text(Text::push(&mut arena.text, text)),
            Self::Bool(boolean) => StoredValue::Bool(boolean),
            Self::Int(number) => StoredValue::Int(number),
            Self::Double(number) => StoredValue::Double(number),
            rare => rare.into_owned().store(arena),
        }
    }
}

impl Storable for OwnedValue {
    fn store(self, arena: &mut Arena) -> StoredValue {
        if let Self::Text(_) | Self::Bool(_) | Self::Int(_) | Self::Double(_) = self {
            return self.as_value().store(arena);
        }
        arena.owned.push(self);
        StoredValue::Owned(offset(arena.owned.len() - 1))
    }
}

/// Text that the arena has already.
impl Storable for Text {
    #[inline]
    fn store(self, _: &mut Arena) -> StoredValue {
        StoredValue::Text(self)
    }
}

macro_rules! storable {
    ($($source:ty => $case:ident),*) => {$(
        impl Storable for $source {
            #[inline]
            fn store(self, arena: &mut Arena) -> StoredValue {
                Value::$case(self).store(arena)
            }
        }
    )*};
}

storable!(&str => Text, bool => Bool, i64 => Int, f64 => Double);

impl<'a> TableRef<'a> {
    #[inline]
    pub(crate) fn iter(self) -> impl ExactSizeIterator<Item = EntryRef<'a>> {
        let arena = self.arena;
        (self.entries.iter()).map(move |entry| EntryRef { arena, entry })
    }

    pub(crate) fn len(self) -> usize {
        self.entries.len()
    }

    #[inline]
    pub(crate) fn at(self, index: usize) -> EntryRef<'a> {
        let (arena, entry) = (self.arena, &self.entries[index]);
        EntryRef { arena, entry }
    }

    #[inline]
    pub(crate) fn position(self, key: Key<'_>) -> Option<usize> {
        self.entries
            .iter()
            .position(|entry| match (entry.key, key) {
                (StoredKey::Numbered(stored), Key::Numbered(number)) => stored == number,
                (StoredKey::Text(stored), Key::Text(text)) => stored.of(&self.arena.text) == text,
                _ => false,
            })
    }

    /// Finds a key by comparing text, so that a lookup never interns the key.
    pub(crate) fn find(self, key: &str) -> Option<usize> {
        self.iter().position(|entry| entry.key().as_str() == key)
    }

    pub(crate) fn get(self, key: &str) -> Option<Value<'a>> {
        Some(self.at(self.find(key)?).value())
    }

    #[inline]
    pub(crate) fn has_prefix(self, prefix: &str) -> bool {
        self.iter().any(|entry| entry.has_prefix(prefix))
    }

    pub(crate) fn weight(self) -> usize {
        self.iter().map(EntryRef::weight).sum()
    }
}

impl<'a> EntryRef<'a> {
    #[inline]
    pub(crate) fn key(self) -> Key<'a> {
        match self.entry.key {
            StoredKey::Numbered(number) => Key::Numbered(number),
            StoredKey::Text(text) => Key::Text(text.of(&self.arena.text)),
        }
    }

    #[inline]
    pub(crate) fn value(self) -> Value<'a> {
        match self.entry.value {
            StoredValue::Text(text) => Value::Text(text.of(&self.arena.text)),
            StoredValue::Bool(boolean) => Value::Bool(boolean),
            StoredValue::Int(number) => Value::Int(number),
            StoredValue::Double(number) => Value::Double(number),
            StoredValue::Owned(index) => self.arena.owned[index as usize].as_value(),
        }
    }

    #[inline]
    pub(crate) fn is_sensitive(self) -> bool {
        self.entry.sensitive
    }

    pub(crate) fn is_foreign(self) -> bool {
        self.entry.foreign
    }

    /// Whether it may be content although it is not marked as sensitive: another tracer's text or
    /// list, under a key that the host does not know.
    #[inline]
    pub(crate) fn is_unclassified(self) -> bool {
        let is_scalar = matches!(
            self.entry.value,
            StoredValue::Bool(_) | StoredValue::Int(_) | StoredValue::Double(_)
        );
        self.entry.foreign && !self.entry.sensitive && !is_scalar && !self.key().is_safe()
    }

    /// Most keys differ in their first byte, and comparing that saves a call of `memcmp`.
    #[inline]
    pub(crate) fn has_prefix(self, prefix: &str) -> bool {
        let key = self.key().as_str();
        prefix.is_empty()
            || (key.bytes().next() == prefix.bytes().next() && key.starts_with(prefix))
    }

    #[inline]
    pub(crate) fn weight(self) -> usize {
        OVERHEAD + self.key().as_str().len() + self.value().weight()
    }
}

impl TableMut<'_> {
    #[inline]
    pub(crate) fn read(&self) -> TableRef<'_> {
        self.arena.table(*self.table)
    }

    /// Sets one of the host's own entries, ignoring `MAX_ENTRIES`.
    pub(crate) fn set(&mut self, key: &str, value: impl Storable) {
        let key = Key::new(key);
        self.write(self.read().position(key), key, value, false);
    }

    /// Adds or replaces an entry, or counts it as dropped if the table is full.
    #[inline]
    pub(crate) fn put(&mut self, key: Key<'_>, value: impl Storable, sensitive: bool) {
        match self.read().position(key) {
            None if self.table.entries.len() >= MAX_ENTRIES => self.count_dropped(1),
            position => self.write(position, key, value, sensitive),
        }
    }

    /// Replaces the entry at `position`, or appends an entry if it is `None`. The caller must keep keys
    /// distinct. A known content key is always sensitive. A foreign entry stays foreign, since the new
    /// value may be derived from the old one.
    #[inline]
    pub(crate) fn write(
        &mut self,
        position: Option<usize>,
        key: Key<'_>,
        value: impl Storable,
        sensitive: bool,
    ) {
        let entry = Entry {
            key: match key {
                Key::Numbered(number) => StoredKey::Numbered(number),
                Key::Text(text) => StoredKey::Text(Text::push(&mut self.arena.text, text)),
            },
            value: value.store(self.arena),
            sensitive: sensitive || key.is_content(),
            foreign: position.is_some_and(|index| self.read().at(index).entry.foreign),
        };
        match position {
            Some(index) => *self.entry_mut(index) = entry,
            None => self.arena.entries.push(&mut self.table.entries, entry),
        }
    }

    /// Adds or replaces an entry with one of another table, flags included.
    pub(crate) fn copy(&mut self, from: EntryRef<'_>) {
        self.put(from.key(), from.value(), from.is_sensitive());
        if let Some(index) = self.read().position(from.key()) {
            self.entry_mut(index).foreign = from.entry.foreign;
        }
    }

    /// Notes that another tracer wrote the entry at `index`, and redacts its credentials.
    pub(crate) fn mark_foreign(&mut self, index: usize) {
        self.entry_mut(index).foreign = true;
        self.redact_credentials(index);
    }

    /// Notes that another tracer wrote every entry so far.
    pub(crate) fn mark_all_foreign(&mut self) {
        for index in 0..self.read().len() {
            self.mark_foreign(index);
        }
    }

    fn entry_mut(&mut self, index: usize) -> &mut Entry {
        &mut self.arena.entries.get_mut(&mut self.table.entries)[index]
    }

    /// Gives the entry at `index` another value, and leaves the rest of it.
    pub(crate) fn replace_value(&mut self, index: usize, value: impl Storable) {
        self.entry_mut(index).value = value.store(self.arena);
    }

    pub(crate) fn remove(&mut self, index: usize) {
        self.arena.entries.remove(&mut self.table.entries, index);
    }

    pub(crate) fn remove_where(&mut self, mut is_unwanted: impl FnMut(EntryRef<'_>) -> bool) {
        for index in (0..self.read().len()).rev() {
            if is_unwanted(self.read().at(index)) {
                self.remove(index);
            }
        }
    }

    /// Keeps the first `len` entries, and counts the rest as dropped.
    pub(crate) fn truncate(&mut self, len: usize) {
        self.count_dropped(self.table.entries.len().saturating_sub(len) as u32);
        self.table.entries.truncate(len);
    }

    pub(crate) fn count_dropped(&mut self, count: u32) {
        self.table.dropped = self.table.dropped.saturating_add(count);
    }
}

impl OwnedTable {
    pub(crate) fn read(&self) -> TableRef<'_> {
        self.arena.table(self.table)
    }

    pub(crate) fn edit(&mut self) -> TableMut<'_> {
        self.arena.table_mut(&mut self.table)
    }

    pub(crate) fn shrink_to_fit(&mut self) {
        self.arena.shrink_to_fit();
    }

    pub(crate) fn footprint(&self) -> usize {
        self.arena.footprint()
    }
}

impl PartialEq for OwnedTable {
    fn eq(&self, other: &Self) -> bool {
        fn pairs(table: &OwnedTable) -> impl Iterator<Item = (&str, Value<'_>)> {
            (table.read().iter()).map(|entry| (entry.key().as_str(), entry.value()))
        }
        pairs(self).eq(pairs(other))
    }
}
