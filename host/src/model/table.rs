//! Attributes and facts.

use super::{Name, OVERHEAD};

/// Tables are searched in order, which is fastest at their usual size and bounded by this.
pub(crate) const MAX_ENTRIES: usize = 1024;

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Value {
    Text(String),
    Bool(bool),
    Int(i64),
    Double(f64),
    Bytes(Vec<u8>),
    Texts(Vec<String>),
    Bools(Vec<bool>),
    Ints(Vec<i64>),
    Doubles(Vec<f64>),
    /// The OTLP/JSON text of an `AnyValue` that is none of the above.
    Other(String),
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Entry {
    pub(crate) key: Name,
    pub(crate) value: Value,
    pub(crate) sensitive: bool,
}

/// Entries with distinct keys, in the order in which they were first set.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Table {
    pub(crate) entries: Vec<Entry>,
    /// How many entries did not fit.
    pub(crate) dropped: u32,
}

impl Value {
    pub(crate) fn weight(&self) -> usize {
        // An array's element is framed by at most this much, its own eight bytes included.
        const ELEMENT: usize = 24;
        match self {
            Self::Bool(_) | Self::Int(_) | Self::Double(_) => 0,
            Self::Text(text) | Self::Other(text) => text.len(),
            // Bytes may be exported as base64.
            Self::Bytes(bytes) => bytes.len().div_ceil(3) * 4,
            Self::Texts(items) => items.iter().map(|text| text.len() + ELEMENT).sum(),
            Self::Bools(items) => items.len() * ELEMENT,
            Self::Ints(items) => items.len() * ELEMENT,
            Self::Doubles(items) => items.len() * ELEMENT,
        }
    }

    /// Cuts the value to a weight of at most `max`, and says whether that changed it.
    pub(crate) fn truncate(&mut self, max: usize) -> bool {
        let too_heavy = self.weight() > max;
        while self.weight() > max {
            let keep =
                |len: usize, weight: usize| (len as u128 * max as u128 / weight as u128) as usize;
            let weight = self.weight();
            match self {
                Self::Bool(_) | Self::Int(_) | Self::Double(_) => {}
                Self::Text(text) => text.truncate(text.floor_char_boundary(max)),
                // What is left of it is no longer JSON.
                Self::Other(text) => *self = Self::Text(std::mem::take(text)),
                Self::Bytes(items) => items.truncate(keep(items.len(), weight)),
                Self::Texts(items) => items.truncate(keep(items.len(), weight)),
                Self::Bools(items) => items.truncate(keep(items.len(), weight)),
                Self::Ints(items) => items.truncate(keep(items.len(), weight)),
                Self::Doubles(items) => items.truncate(keep(items.len(), weight)),
            }
        }
        too_heavy
    }
}

macro_rules! from {
    ($($source:ty => $case:ident),*) => {$(
        impl From<$source> for Value {
            fn from(value: $source) -> Self {
                Self::$case(value.into())
            }
        }
    )*};
}

from!(&str => Text, String => Text, bool => Bool, i64 => Int, f64 => Double, Vec<String> => Texts, Vec<i64> => Ints);

impl Entry {
    /// A key that is known to hold content is sensitive whatever the caller says.
    pub(crate) fn new(key: impl Into<Name>, value: Value, sensitive: bool) -> Self {
        let key = key.into();
        let sensitive = sensitive || is_content(&key);
        Self {
            key,
            value,
            sensitive,
        }
    }

    /// Most keys differ in their first byte, and comparing that saves a call of `memcmp`.
    #[inline]
    pub(crate) fn has_prefix(&self, prefix: &str) -> bool {
        let first = |text: &str| text.bytes().next();
        prefix.is_empty() || (first(&self.key) == first(prefix) && self.key.starts_with(prefix))
    }

    pub(crate) fn weight(&self) -> usize {
        OVERHEAD + self.key.len() + self.value.weight()
    }
}

/// Whether the value of this key is content, whoever wrote it.
fn is_content(key: &str) -> bool {
    matches!(
        key,
        "gen_ai.input.messages"
            | "gen_ai.output.messages"
            | "gen_ai.system_instructions"
            | "gen_ai.tool.definitions"
            | "gen_ai.tool.call.arguments"
            | "gen_ai.tool.call.result"
            | "gen_ai.request.stop_sequences"
            | "gen_ai.retrieval.query.text"
            | "gen_ai.retrieval.documents"
            | "gen_ai.prompt"
            | "gen_ai.completion"
            | "llm.request.messages"
            | "llm.request.system"
            | "llm.request.tools"
            | "llm.request.stop"
            | "llm.response.messages"
            | "image.request.prompt"
            | "diffusion.prompt"
            | "llm.prompts"
            | "input.value"
            | "output.value"
    ) || key.starts_with("gen_ai.prompt.")
        || key.starts_with("gen_ai.completion.")
        || key.starts_with("llm.input_messages.")
        || key.starts_with("llm.output_messages.")
}

impl Table {
    pub(crate) fn position(&self, key: &str) -> Option<usize> {
        self.entries.iter().position(|entry| entry.key == key)
    }

    pub(crate) fn get(&self, key: &str) -> Option<&Value> {
        Some(&self.entries[self.position(key)?].value)
    }

    pub(crate) fn has_prefix(&self, prefix: &str) -> bool {
        self.entries.iter().any(|entry| entry.has_prefix(prefix))
    }

    /// For the host's own few entries, which fit even in a full table.
    pub(crate) fn set(&mut self, key: &str, value: impl Into<Value>) {
        let entry = Entry::new(key, value.into(), false);
        match self.position(key) {
            Some(at) => self.entries[at] = entry,
            None => self.entries.push(entry),
        }
    }

    /// Adds or replaces an entry, or counts it as dropped if the table is full.
    pub(crate) fn put(&mut self, entry: Entry) {
        match self.position(&entry.key) {
            Some(at) => self.entries[at] = entry,
            None if self.entries.len() < MAX_ENTRIES => self.entries.push(entry),
            None => self.dropped = self.dropped.saturating_add(1),
        }
    }

    pub(crate) fn weight(&self) -> usize {
        self.entries.iter().map(Entry::weight).sum()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_kind_of_value_can_be_cut() {
        for mut value in [
            Value::Text("é".repeat(100)),
            Value::Bytes(vec![0; 200]),
            Value::Texts(vec!["a".repeat(500), "b".into()]),
            Value::Doubles(vec![0.5; 100]),
            Value::Other(format!(r#"{{"stringValue":"{}"}}"#, "a".repeat(200))),
        ] {
            assert!(value.truncate(101), "{value:?}");
            assert!(value.weight() <= 101, "{value:?}");
            assert!(!value.truncate(101), "{value:?}");
        }
    }
}
