//! The words in which snapshots and batches cross to and from the host. `flat-snapshot` in packed.wit defines
//! them.

use crate::{Key, SpanKind, StatusCode, Value, ValueRef};

pub(crate) const ABSENT: u32 = u32::MAX;
pub(crate) const KINDS: [SpanKind; 5] = {
    use SpanKind::{Client, Consumer, Internal, Producer, Server};
    [Internal, Server, Client, Producer, Consumer]
};
pub(crate) const CODES: [StatusCode; 3] = [StatusCode::Unset, StatusCode::Ok, StatusCode::Error];

pub(crate) type FlatSpan = [u64; 11];
/// The key, the value's case with its sensitivity, and the value.
pub(crate) type FlatEntry = [u64; 3];

/// The position of each field in a [`FlatSpan`].
pub(crate) mod span {
    pub(crate) const INDEX_AND_ANCESTOR: usize = 0;
    pub(crate) const KIND_AND_STATUS: usize = 1;
    pub(crate) const PARENT: usize = 2;
    pub(crate) const ID: usize = 3;
    pub(crate) const PARENT_ID: usize = 4;
    pub(crate) const START: usize = 5;
    pub(crate) const END: usize = 6;
    pub(crate) const NAME: usize = 7;
    pub(crate) const FACTS: usize = 8;
    pub(crate) const ATTRIBUTES: usize = 9;
    pub(crate) const EVENTS: usize = 10;
}

/// The text and the compound values that words refer to.
#[derive(Default)]
pub(crate) struct Heap {
    pub(crate) text: String,
    pub(crate) values: Vec<Value>,
}

/// A Bloom filter of a table's keys. Most lookups are of absent keys, and it answers them without a scan.
#[derive(Clone, Copy, Default)]
pub(crate) struct KeyFilter {
    /// A bit for the id of each declared key, and one for the length of each other key, modulo 64.
    ids: u64,
    lengths: u64,
}

impl KeyFilter {
    #[inline]
    pub(crate) fn of(entries: &[FlatEntry]) -> Self {
        let mut filter = Self::default();
        for &[key, ..] in entries {
            match split(key) {
                (id, ABSENT) => filter.ids |= bit(id),
                (start, end) => filter.lengths |= bit(end - start),
            }
        }
        filter
    }

    #[inline]
    pub(crate) fn may_have(self, key: Key<'_>) -> bool {
        let ids = key.id.map_or(u64::MAX, bit);
        (self.ids & ids) | (self.lengths & bit(key.text.len() as u32)) != 0
    }
}

#[inline]
fn bit(number: u32) -> u64 {
    1 << (number % u64::BITS)
}

impl Heap {
    #[inline]
    pub(crate) fn text(&self, range: u64) -> &str {
        let (start, end) = split(range);
        &self.text[start as usize..end as usize]
    }

    #[inline]
    pub(crate) fn key(&self, &[key, ..]: &FlatEntry) -> Key<'_> {
        match split(key) {
            (id, ABSENT) => Key::of_id(id),
            _ => self.text(key).into(),
        }
    }

    /// Whether the entry has this key. It reads the key's text only if it must.
    #[inline]
    pub(crate) fn has_key(&self, &[key, ..]: &FlatEntry, wanted: Key<'_>) -> bool {
        match (split(key), wanted.id) {
            ((id, ABSENT), Some(wanted)) => id == wanted,
            ((id, ABSENT), None) => Key::of_id(id).text == wanted.text,
            ((start, end), _) => {
                (end - start) as usize == wanted.text.len() && self.text(key) == wanted.text
            }
        }
    }

    #[inline]
    pub(crate) fn value(&self, &[_, flags, value]: &FlatEntry) -> ValueRef<'_> {
        match split(flags).0 {
            0 => ValueRef::Text(self.text(value)),
            1 => ValueRef::Boolean(value != 0),
            2 => ValueRef::Int(value.cast_signed()),
            3 => ValueRef::Double(f64::from_bits(value)),
            _ => (&self.values[value as usize]).into(),
        }
    }

    pub(crate) fn add_text(&mut self, text: &str) -> u64 {
        let start = self.text.len() as u32;
        self.text.push_str(text);
        join(start, self.text.len() as u32)
    }

    #[inline]
    pub(crate) fn add_key(&mut self, key: Key<'_>) -> u64 {
        match key.id {
            Some(id) => join(id, ABSENT),
            None => self.add_text(key.text),
        }
    }

    /// `key` is the entry's first word.
    #[inline]
    pub(crate) fn add_entry(
        &mut self,
        key: u64,
        value: ValueRef<'_>,
        sensitive: bool,
    ) -> FlatEntry {
        let (case, value) = match value {
            ValueRef::Text(text) => (0, self.add_text(text)),
            ValueRef::Boolean(boolean) => (1, boolean.into()),
            ValueRef::Int(number) => (2, number.cast_unsigned()),
            ValueRef::Double(number) => (3, number.to_bits()),
            ValueRef::Compound(value) => {
                self.values.push(value.clone());
                (4, self.values.len() as u64 - 1)
            }
        };
        [key, join(case, sensitive.into()), value]
    }
}

#[inline]
pub(crate) fn is_sensitive(&[_, flags, _]: &FlatEntry) -> bool {
    split(flags).1 != 0
}

#[inline]
pub(crate) fn join(low: u32, high: u32) -> u64 {
    u64::from(high) << 32 | u64::from(low)
}

#[inline]
pub(crate) fn split(word: u64) -> (u32, u32) {
    (word as u32, (word >> 32) as u32)
}
