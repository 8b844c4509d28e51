//! OTLP's `AnyValue`: to and from the model's value, and as JSON.
//!
//! opentelemetry-proto's own JSON reader refuses valid forms such as `{"arrayValue":{}}` and
//! `"doubleValue":"NaN"`, and its writer turns NaN into `null`.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use base64::engine::{DecodePaddingMode, GeneralPurpose, GeneralPurposeConfig};
use opentelemetry_proto::tonic::common::v1::any_value::Value as Any;
use opentelemetry_proto::tonic::common::v1::{AnyValue, ArrayValue, KeyValue, KeyValueList};
use serde::ser::{Serialize, SerializeMap, Serializer};
use serde_json::value::RawValue;
use serde_json::{Value as Json, json};

use crate::model::{OwnedValue, Value};

/// Reads the JSON of an `AnyValue`.
pub(crate) fn value_from_json(text: &str) -> Result<OwnedValue, String> {
    from_json(text).map(to_model)
}

pub(super) fn from_json(text: &str) -> Result<AnyValue, String> {
    read(&serde_json::from_str(text).map_err(|error| error.to_string())?)
}

pub(super) fn to_model(any: AnyValue) -> OwnedValue {
    fn all<T>(items: &[AnyValue], pick: impl Fn(&Any) -> Option<T>) -> Option<Vec<T>> {
        items
            .iter()
            .map(|item| pick(item.value.as_ref()?))
            .collect()
    }
    macro_rules! array {
        ($items:expr, $any:ident, $ours:ident) => {
            all($items, |any| {
                if let Any::$any(item) = any {
                    Some(item.to_owned())
                } else {
                    None
                }
            })
            .map(OwnedValue::$ours)
        };
    }
    let other = |any| OwnedValue::Other(write(&AnyValue { value: any }).to_string());
    match any.value {
        Some(Any::StringValue(text)) => OwnedValue::Text(text),
        Some(Any::BoolValue(boolean)) => OwnedValue::Bool(boolean),
        Some(Any::IntValue(number)) => OwnedValue::Int(number),
        Some(Any::DoubleValue(number)) => OwnedValue::Double(number),
        Some(Any::BytesValue(bytes)) => OwnedValue::Bytes(bytes),
        Some(Any::ArrayValue(array)) => array!(&array.values, StringValue, Texts)
            .or_else(|| array!(&array.values, BoolValue, Bools))
            .or_else(|| array!(&array.values, IntValue, Ints))
            .or_else(|| array!(&array.values, DoubleValue, Doubles))
            .unwrap_or_else(|| other(Some(Any::ArrayValue(array)))),
        any => other(any),
    }
}

/// A field under its JSON name or its protobuf name. `null` is no value.
pub(super) fn field<'a>(object: &'a Json, camel: &str) -> Option<&'a Json> {
    let snake = || {
        let lower = |c: char| {
            c.is_uppercase()
                .then_some('_')
                .into_iter()
                .chain(c.to_lowercase())
        };
        object.get(camel.chars().flat_map(lower).collect::<String>())
    };
    object
        .get(camel)
        .or_else(snake)
        .filter(|value| !value.is_null())
}

/// The elements of a repeated field.
pub(super) fn repeated<'a>(object: &'a Json, name: &str) -> Result<&'a [Json], String> {
    if !object.is_object() {
        return Err(format!("expected an object with `{name}`"));
    }
    match field(object, name) {
        None => Ok(&[]),
        Some(Json::Array(items)) => Ok(items),
        Some(_) => Err(format!("`{name}` must be an array")),
    }
}

/// A number, which protobuf's JSON allows in quotes.
pub(super) fn number<T: std::str::FromStr>(json: &Json) -> Option<T> {
    match json {
        Json::String(text) => text.parse().ok(),
        Json::Number(number) => {
            let text = number.to_string();
            text.parse()
                .or_else(|_| text.trim_end_matches(".0").parse())
                .ok()
        }
        _ => None,
    }
}

pub(super) fn read_pairs(object: &Json, name: &str) -> Result<Vec<KeyValue>, String> {
    let pair = |pair: &Json| {
        let key = field(pair, "key")
            .map_or(Some(""), Json::as_str)
            .ok_or("a key must be text")?;
        let value = field(pair, "value").map(read).transpose()?;
        Ok(KeyValue {
            key: key.into(),
            value,
            ..KeyValue::default()
        })
    };
    repeated(object, name)?.iter().map(pair).collect()
}

/// Its depth is bounded by serde_json's own limit.
fn read(json: &Json) -> Result<AnyValue, String> {
    let Some(object) = json.as_object() else {
        return Err("a value must be an object such as {\"stringValue\":\"a\"}".into());
    };
    let mut value = None;
    for (name, inner) in object.iter().filter(|(_, inner)| !inner.is_null()) {
        let found = match &**name {
            "stringValue" | "string_value" => inner.as_str().map(|s| Any::StringValue(s.into())),
            "boolValue" | "bool_value" => inner.as_bool().map(Any::BoolValue),
            "intValue" | "int_value" => number(inner).map(Any::IntValue),
            "doubleValue" | "double_value" => number(inner).map(Any::DoubleValue),
            "bytesValue" | "bytes_value" => inner.as_str().and_then(base64).map(Any::BytesValue),
            "arrayValue" | "array_value" => {
                let values = repeated(inner, "values")?
                    .iter()
                    .map(read)
                    .collect::<Result<_, _>>()?;
                Some(Any::ArrayValue(ArrayValue { values }))
            }
            "kvlistValue" | "kvlist_value" => {
                let values = read_pairs(inner, "values")?;
                Some(Any::KvlistValue(KeyValueList { values }))
            }
            _ => continue,
        };
        value = Some(found.ok_or_else(|| format!("`{name}` has a value of another type"))?);
    }
    Ok(AnyValue { value })
}

/// That of a scalar is 1.
pub(super) fn depth(any: &AnyValue) -> usize {
    let inner = match &any.value {
        Some(Any::ArrayValue(array)) => array.values.iter().map(depth).max(),
        Some(Any::KvlistValue(list)) => (list.values.iter().flat_map(|pair| &pair.value))
            .map(depth)
            .max(),
        _ => None,
    };
    1 + inner.unwrap_or(0)
}

/// Either alphabet, padded or not.
pub(super) fn base64(text: &str) -> Option<Vec<u8>> {
    let config =
        GeneralPurposeConfig::new().with_decode_padding_mode(DecodePaddingMode::Indifferent);
    let decode = |alphabet| GeneralPurpose::new(alphabet, config).decode(text).ok();
    decode(&base64::alphabet::STANDARD).or_else(|| decode(&base64::alphabet::URL_SAFE))
}

fn write(any: &AnyValue) -> Json {
    match &any.value {
        Some(Any::StringValue(text)) => json!({ "stringValue": text }),
        Some(Any::BoolValue(boolean)) => json!({ "boolValue": boolean }),
        Some(Any::IntValue(number)) => json!(AsJson(number)),
        Some(Any::DoubleValue(number)) => json!(AsJson(number)),
        Some(Any::BytesValue(bytes)) => json!({ "bytesValue": STANDARD.encode(bytes) }),
        Some(Any::ArrayValue(array)) => {
            let values: Vec<_> = array.values.iter().map(write).collect();
            json!({ "arrayValue": { "values": values } })
        }
        Some(Any::KvlistValue(list)) => {
            let value = |pair: &KeyValue| pair.value.as_ref().map_or(json!({}), write);
            let pair = |pair: &KeyValue| json!({ "key": pair.key, "value": value(pair) });
            json!({ "kvlistValue": { "values": list.values.iter().map(pair).collect::<Vec<_>>() } })
        }
        _ => json!({}),
    }
}

/// Serialises a value as an `AnyValue`.
pub(super) struct AsJson<'a, T>(pub(super) &'a T);

fn one<S: Serializer>(out: S, name: &str, value: &impl Serialize) -> Result<S::Ok, S::Error> {
    let mut map = out.serialize_map(Some(1))?;
    map.serialize_entry(name, value)?;
    map.end()
}

impl Serialize for AsJson<'_, String> {
    fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        one(out, "stringValue", self.0)
    }
}

impl Serialize for AsJson<'_, bool> {
    fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        one(out, "boolValue", self.0)
    }
}

impl Serialize for AsJson<'_, i64> {
    fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        one(out, "intValue", &format_args!("{}", self.0))
    }
}

impl Serialize for AsJson<'_, f64> {
    fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        match *self.0 {
            f64::INFINITY => one(out, "doubleValue", &"Infinity"),
            f64::NEG_INFINITY => one(out, "doubleValue", &"-Infinity"),
            number if number.is_nan() => one(out, "doubleValue", &"NaN"),
            number => one(out, "doubleValue", &number),
        }
    }
}

impl Serialize for AsJson<'_, Value<'_>> {
    fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        #[derive(serde::Serialize)]
        struct Array<T> {
            values: Vec<T>,
        }
        macro_rules! array {
            ($items:expr) => {
                one(
                    out,
                    "arrayValue",
                    &Array {
                        values: $items.iter().map(AsJson).collect(),
                    },
                )
            };
        }
        match *self.0 {
            Value::Text(text) => one(out, "stringValue", &text),
            Value::Bool(boolean) => AsJson(&boolean).serialize(out),
            Value::Int(number) => AsJson(&number).serialize(out),
            Value::Double(number) => AsJson(&number).serialize(out),
            Value::Bytes(bytes) => one(out, "bytesValue", &STANDARD.encode(bytes)),
            Value::Texts(items) => array!(items),
            Value::Bools(items) => array!(items),
            Value::Ints(items) => array!(items),
            Value::Doubles(items) => array!(items),
            Value::Other(text) => match serde_json::from_str::<&RawValue>(text) {
                Ok(json) => json.serialize(out),
                // The JSON is nested too deeply to parse again, so write it as a string.
                Err(_) => one(out, "stringValue", &text),
            },
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_value_reads_back_as_it_was_written() {
        for text in [
            r#"{"stringValue":"a\"\n"}"#,
            r#"{"intValue":"-9223372036854775808"}"#,
            r#"{"doubleValue":"NaN"}"#,
            r#"{"doubleValue":"-Infinity"}"#,
            r#"{"doubleValue":0.1}"#,
            r#"{"bytesValue":"/9gA"}"#,
            r#"{"arrayValue":{"values":[]}}"#,
            r#"{"arrayValue":{"values":[{"boolValue":true},{"intValue":"1"},{}]}}"#,
            r#"{"kvlistValue":{"values":[{"key":"k","value":{"doubleValue":"Infinity"}}]}}"#,
            "{}",
        ] {
            let value = value_from_json(text).unwrap();
            assert_eq!(
                serde_json::to_string(&AsJson(&value.as_value())).unwrap(),
                text
            );
        }
    }

    #[test]
    fn reads_the_other_spellings_that_protobuf_allows() {
        for (text, value) in [
            (r#"{"arrayValue":{}}"#, OwnedValue::Texts(Vec::new())),
            (r#"{"int_value":7.0}"#, OwnedValue::Int(7)),
            (
                r#"{"doubleValue":"2","stringValue":null}"#,
                OwnedValue::Double(2.0),
            ),
            (
                r#"{"bytesValue":"_9g"}"#,
                OwnedValue::Bytes(vec![0xff, 0xd8]),
            ),
        ] {
            assert_eq!(value_from_json(text), Ok(value));
        }
        assert!(value_from_json(r#"{"intValue":1.5}"#).is_err());
    }
}
