//! The values of attributes and facts.

use serde::{Deserialize, Serialize};

use crate::support::footprint;

/// A value, borrowed from its trace.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Value<'a> {
    Text(&'a str),
    Bool(bool),
    Int(i64),
    Double(f64),
    Bytes(&'a [u8]),
    Texts(&'a [String]),
    Bools(&'a [bool]),
    Ints(&'a [i64]),
    Doubles(&'a [f64]),
    /// The OTLP/JSON text of an `AnyValue` that is none of the above.
    Other(&'a str),
}

/// A [`Value`] with allocations of its own. A trace holds the rare ones, such as arrays, like this.
#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
pub(crate) enum OwnedValue {
    Text(String),
    Bool(bool),
    Int(i64),
    Double(f64),
    Bytes(Vec<u8>),
    Texts(Vec<String>),
    Bools(Vec<bool>),
    Ints(Vec<i64>),
    Doubles(Vec<f64>),
    Other(String),
}

impl Value<'_> {
    #[inline]
    pub(crate) fn weight(self) -> usize {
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

    pub(crate) fn into_owned(self) -> OwnedValue {
        match self {
            Self::Text(text) => OwnedValue::Text(text.into()),
            Self::Bool(boolean) => OwnedValue::Bool(boolean),
            Self::Int(number) => OwnedValue::Int(number),
            Self::Double(number) => OwnedValue::Double(number),
            Self::Bytes(bytes) => OwnedValue::Bytes(bytes.into()),
            Self::Texts(items) => OwnedValue::Texts(items.into()),
            Self::Bools(items) => OwnedValue::Bools(items.into()),
            Self::Ints(items) => OwnedValue::Ints(items.into()),
            Self::Doubles(items) => OwnedValue::Doubles(items.into()),
            Self::Other(json) => OwnedValue::Other(json.into()),
        }
    }
}

impl OwnedValue {
    pub(crate) fn as_value(&self) -> Value<'_> {
        match self {
            Self::Text(text) => Value::Text(text),
            Self::Bool(boolean) => Value::Bool(*boolean),
            Self::Int(number) => Value::Int(*number),
            Self::Double(number) => Value::Double(*number),
            Self::Bytes(bytes) => Value::Bytes(bytes),
            Self::Texts(items) => Value::Texts(items),
            Self::Bools(items) => Value::Bools(items),
            Self::Ints(items) => Value::Ints(items),
            Self::Doubles(items) => Value::Doubles(items),
            Self::Other(json) => Value::Other(json),
        }
    }

    pub(crate) fn weight(&self) -> usize {
        self.as_value().weight()
    }

    pub(super) fn footprint(&self) -> usize {
        match self {
            Self::Bool(_) | Self::Int(_) | Self::Double(_) => 0,
            Self::Text(text) | Self::Other(text) => footprint::of_string(text),
            Self::Bytes(items) => footprint::of_vec(items),
            Self::Texts(items) => {
                footprint::of_vec(items) + items.iter().map(footprint::of_string).sum::<usize>()
            }
            Self::Bools(items) => footprint::of_vec(items),
            Self::Ints(items) => footprint::of_vec(items),
            Self::Doubles(items) => footprint::of_vec(items),
        }
    }

    /// Truncates the value to a weight of at most `max`, and says whether that changed it.
    pub(crate) fn truncate(&mut self, max: usize) -> bool {
        let too_heavy = self.weight() > max;
        while self.weight() > max {
            let keep =
                |len: usize, weight: usize| (len as u128 * max as u128 / weight as u128) as usize;
            let weight = self.weight();
            match self {
                Self::Bool(_) | Self::Int(_) | Self::Double(_) => {}
                Self::Text(text) => text.truncate(text.floor_char_boundary(max)),
                // Truncated JSON is invalid, so keep it as plain text.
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_kind_of_value_can_be_truncated() {
        for mut value in [
            OwnedValue::Text("é".repeat(100)),
            OwnedValue::Bytes(vec![0; 200]),
            OwnedValue::Texts(vec!["a".repeat(500), "b".into()]),
            OwnedValue::Doubles(vec![0.5; 100]),
            OwnedValue::Other(format!(r#"{{"stringValue":"{}"}}"#, "a".repeat(200))),
        ] {
            assert!(value.truncate(101), "{value:?}");
            assert!(value.weight() <= 101, "{value:?}");
            assert!(!value.truncate(101), "{value:?}");
        }
    }
}
