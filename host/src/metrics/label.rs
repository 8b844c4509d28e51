//! Reads label values from spans.

use std::sync::Arc;

use super::definition::Definition;
use crate::model::{Key, KeyNumber, SpanRef, Value};
use crate::support::text;

/// Clients choose values, and each series keeps its own.
const MAX_VALUE_BYTES: usize = 128;
/// How far up a label is looked for. This keeps a deep trace from taking quadratic time.
const MAX_ANCESTORS: usize = 32;

/// The key of the label that marks an overflow series.
pub(super) const OVERFLOW: &str = "otel.metric.overflow";

pub(super) struct Label {
    key: Arc<str>,
    /// The label's number in its metric, encoded as a character.
    code: char,
    number: Option<KeyNumber>,
    /// How many spans are searched for the attribute, starting at the measured span and going up its
    /// ancestors.
    reach: usize,
    fixed: Option<Arc<str>>,
}

/// The labels of a series, encoded as one string for use as a map key. Each value is preceded by two
/// characters: its key's number and its length. Empty values are omitted, as in Prometheus.
#[derive(Default)]
pub(crate) struct LabelValues(String);

impl Label {
    /// The labels of `definition`, and the `common` labels that the settings add to every instrument.
    pub(super) fn all(
        definition: &Definition,
        common: &[String],
        number_of: impl Fn(&str) -> usize,
    ) -> Vec<Self> {
        let fixed = &definition.fixed_labels;
        let mut keys: Vec<_> = (definition.labels.iter().chain(common))
            .chain(fixed.iter().map(|(key, _)| key))
            .collect();
        // Sort, so that all instruments of a metric encode the same labels identically.
        keys.sort_unstable();
        keys.dedup();
        let label = |key: &String| {
            let fixed = fixed.iter().find(|(fixed, _)| fixed == key);
            Self {
                key: key.as_str().into(),
                // The limits on instruments and labels keep it far below the surrogates.
                code: char::from_u32(number_of(key) as u32).unwrap_or_default(),
                number: Key::new(key).number(),
                reach: match fixed {
                    _ if definition.labels.contains(key) => 1,
                    Some(_) => 0,
                    None => MAX_ANCESTORS,
                },
                fixed: fixed.map(|(_, value)| value.as_str().into()),
            }
        };
        keys.into_iter().map(label).collect()
    }

    /// Content is never a label.
    fn find<'a>(&self, span: SpanRef<'a>) -> Option<Value<'a>> {
        let key = self.number.map_or(Key::Text(&self.key), Key::Numbered);
        let value_on = |span: SpanRef<'a>| {
            let entry = span.attributes().at(span.attributes().position(key)?);
            match entry.value() {
                _ if entry.is_sensitive() => None,
                Value::Text("") => None,
                value @ (Value::Text(_) | Value::Int(_) | Value::Bool(_)) => Some(value),
                _ => None,
            }
        };
        std::iter::successors(Some(span), |one| Some(span.trace().span(one.parent?)))
            .take(self.reach)
            .find_map(value_on)
    }
}

impl LabelValues {
    pub(super) fn of_overflow(labels: &[Label]) -> Self {
        let mut values = Self::default();
        for label in labels {
            values.push(label.code, label.fixed.as_deref().unwrap_or_default());
        }
        values.push('\0', "true");
        values
    }

    /// Replaces the values with those of `span`.
    pub(super) fn read(&mut self, labels: &[Label], span: SpanRef<'_>) {
        self.0.clear();
        for label in labels {
            let mut digits = itoa::Buffer::new();
            // To Prometheus all values are text, so a number and its digits must be one series.
            let value = match label.find(span) {
                Some(Value::Text(value)) => value,
                Some(Value::Int(number)) => digits.format(number),
                Some(Value::Bool(true)) => "true",
                Some(Value::Bool(false)) => "false",
                _ => label.fixed.as_deref().unwrap_or_default(),
            };
            self.push(label.code, value);
        }
    }

    /// Appends a label. The value is escaped first, so that two series never render identically in
    /// Prometheus's format.
    fn push(&mut self, code: char, value: &str) {
        let escaped = text::for_prometheus(text::head(value, MAX_VALUE_BYTES));
        let value = text::head(&escaped, MAX_VALUE_BYTES);
        if !value.is_empty() {
            self.0.extend([code, char::from(value.len() as u8)]);
            self.0.push_str(value);
        }
    }

    pub(super) fn as_str(&self) -> &str {
        &self.0
    }
}

/// Reads the text of some [`LabelValues`] back, in the order of the keys.
pub(super) fn pairs(values: &str, keys: &[Arc<str>]) -> Vec<(Arc<str>, String)> {
    let mut rest = values.chars();
    let next = || {
        let (code, length) = (rest.next()?, rest.next()?);
        let (value, after) = rest.as_str().split_at(length as usize);
        rest = after.chars();
        Some((keys[code as usize].clone(), value.to_owned()))
    };
    let mut pairs: Vec<_> = std::iter::from_fn(next).collect();
    pairs.sort_unstable();
    pairs
}
