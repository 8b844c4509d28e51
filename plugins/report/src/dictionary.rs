//! Replaces repeated values with dictionary numbers, so that a request takes under 200 bytes.

use std::collections::{HashMap, HashSet};
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};

use serde_json::{Value as Json, json};

use crate::record::{Piece, Record};

const MAX_ENTRIES: usize = 100_000;
const MAX_SEEN_ONCE: usize = 50_000;

/// Numbers the strings and lists that repeat. A value gets an entry the second time it is seen, so unique ids
/// take no space. Only hashes are kept, so a long value costs no extra memory.
#[derive(Default)]
pub(crate) struct Dictionary {
    numbers: HashMap<u64, u32>,
    seen_once: HashSet<u64>,
    /// The entries that have not been written to the file yet.
    unwritten: Vec<Json>,
}

impl Dictionary {
    /// The text, or its number.
    pub(crate) fn text(&mut self, text: &str) -> Json {
        self.shorten(hash(text), || text.into())
    }

    pub(crate) fn optional(&mut self, text: Option<&str>) -> Json {
        text.map_or(Json::Null, |text| self.text(text))
    }

    /// A list of texts, or its number.
    pub(crate) fn texts<'a>(&mut self, texts: impl Iterator<Item = &'a str>) -> Json {
        let list: Json = texts.map(|text| self.text(text)).collect();
        self.shorten(hash(&list), || list)
    }

    /// A pair of a key list and a value list, or its number.
    pub(crate) fn table<K: AsRef<str>>(&mut self, entries: &[(K, String)]) -> Json {
        let keys = self.texts(entries.iter().map(|(key, _)| key.as_ref()));
        let values: Json = entries.iter().map(|(_, value)| self.text(value)).collect();
        let table = json!([keys, values]);
        self.shorten(hash(&table), || table)
    }

    /// Writes the new entries. They must precede any record that was encoded since the last call.
    pub(crate) fn write_definitions(&mut self, piece: &mut Piece) {
        if !self.unwritten.is_empty() {
            piece.push(&Record::Definitions(std::mem::take(&mut self.unwritten)));
        }
    }

    fn shorten(&mut self, hash: u64, value: impl FnOnce() -> Json) -> Json {
        if let Some(&number) = self.numbers.get(&hash) {
            return number.into();
        }
        if self.seen_once.len() == MAX_SEEN_ONCE {
            self.seen_once.clear();
        }
        if self.numbers.len() == MAX_ENTRIES || self.seen_once.insert(hash) {
            return value();
        }
        let number = self.numbers.len() as u32;
        self.numbers.insert(hash, number);
        self.unwritten.push(value());
        number.into()
    }
}

fn hash(value: impl std::hash::Hash) -> u64 {
    BuildHasherDefault::<DefaultHasher>::default().hash_one(value)
}
