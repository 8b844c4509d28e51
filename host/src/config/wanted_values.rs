//! The settings `only.attributes` and `only.trace_ids`.

use std::collections::BTreeMap;

use serde::de::{Deserialize, Deserializer, Error};
use serde::{Serialize, Serializer};
use toml::{Table, Value};

use super::layers::flatten;

/// Takes a key with or without quotes around its dots, and one value or a list. Each value becomes
/// text, since a header that holds a number is text too.
pub(super) fn deserialize<'de, D: Deserializer<'de>>(
    from: D,
) -> Result<BTreeMap<String, Vec<String>>, D::Error> {
    let read = |(key, value): (String, Value)| {
        let values = match value {
            Value::Array(values) => values,
            one => vec![one],
        };
        let texts: Option<Vec<_>> = values.into_iter().map(text).collect();
        match texts.filter(|texts| !texts.is_empty()) {
            Some(texts) => Ok((key, texts)),
            None => Err(D::Error::custom(format!(
                "give `{key}` one or more texts, integers or booleans, such as [\"support\"]"
            ))),
        }
    };
    flatten(Table::deserialize(from)?, "")
        .into_iter()
        .map(read)
        .collect()
}

fn text(value: Value) -> Option<String> {
    match value {
        Value::String(text) => Some(text),
        Value::Integer(_) | Value::Boolean(_) => Some(value.to_string()),
        _ => None,
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct WantedTraceId(pub(crate) u128);

impl<'de> Deserialize<'de> for WantedTraceId {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        let text = super::units::written(from)?;
        let is_id = text.len() == 32 && text.bytes().all(|byte| byte.is_ascii_hexdigit());
        match u128::from_str_radix(&text, 16) {
            Ok(id) if is_id => Ok(Self(id)),
            _ => Err(D::Error::custom(format!(
                "`{text}` is no trace id; give all of its 32 hexadecimal digits"
            ))),
        }
    }
}

impl Serialize for WantedTraceId {
    fn serialize<S: Serializer>(&self, output: S) -> Result<S::Ok, S::Error> {
        output.collect_str(&format_args!("{:032x}", self.0))
    }
}
