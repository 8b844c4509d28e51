//! `KeyValue` and `AnyValue`, from protobuf to the model.

use std::borrow::Cow;

use opentelemetry_proto::tonic::common::v1::AnyValue;
use prost::Message;

use super::any_value::to_model;
use super::import::Incoming;
use super::protobuf_fields::{Field, fields, malformed};
use super::received::{Received, Result};
use crate::model::{OwnedValue, Value};

const STRING: u32 = 1;
const BOOL: u32 = 2;
const INT: u32 = 3;
const DOUBLE: u32 = 4;
const ARRAY: u32 = 5;
const MAP: u32 = 6;
const BYTES: u32 = 7;

/// The estimated memory of a table entry, including spare capacity.
const ENTRY_BYTES: usize = 128;
/// The estimated memory of an array element, including its allocation and spare capacity.
const ELEMENT_BYTES: usize = 64;
/// A map or a mixed array is held as JSON, and passes through a tree on its way in and out. These
/// are the costs of that for each value in it, and for each of its bytes.
const NESTED_VALUE_BYTES: usize = 2048;
const NESTED_BYTES_PER_BYTE: usize = 8;
pub(super) const MAX_DEPTH: usize = 32;

pub(super) fn key_value<'a>(
    message: &'a [u8],
    into: &mut Received,
) -> Result<(Cow<'a, str>, Incoming<'a>)> {
    let (key, any_value) = pair(message)?;
    into.charge(ENTRY_BYTES + key.len() + any_value.len())?;
    Ok((key, value(any_value, into)?))
}

fn pair(message: &[u8]) -> Result<(Cow<'_, str>, &[u8])> {
    let (mut key, mut any_value) = (Cow::default(), &[][..]);
    for field in fields(message) {
        match field? {
            (1, found) => key = found.text()?,
            (2, found) => any_value = found.bytes()?,
            _ => {}
        }
    }
    Ok((key, any_value))
}

/// The case of an `AnyValue`. Of several, the last counts.
fn case(any_value: &[u8]) -> Result<Option<(u32, Field<'_>)>> {
    fields(any_value).try_fold(None, |last, field| {
        field.map(|field| if field.0 <= BYTES { Some(field) } else { last })
    })
}

/// The elements of an `ArrayValue` or a `KeyValueList`.
fn elements(list: &[u8]) -> impl Iterator<Item = Result<&[u8]>> {
    let is_element = |field: &Result<(u32, Field<'_>)>| !matches!(field, Ok((2.., _)));
    fields(list)
        .filter(is_element)
        .map(|field| field?.1.bytes())
}

fn value<'a>(any_value: &'a [u8], into: &mut Received) -> Result<Incoming<'a>> {
    let borrowed = |value| Ok(Incoming::Borrowed(value));
    let plain = match case(any_value)? {
        Some((STRING, field)) => match field.text()? {
            Cow::Borrowed(text) => return borrowed(Value::Text(text)),
            Cow::Owned(mended) => Some(OwnedValue::Text(mended)),
        },
        Some((BOOL, field)) => return borrowed(Value::Bool(field.varint()? != 0)),
        Some((INT, field)) => return borrowed(Value::Int(field.varint()? as i64)),
        Some((DOUBLE, field)) => return borrowed(Value::Double(f64::from_bits(field.fixed64()?))),
        Some((BYTES, field)) => return borrowed(Value::Bytes(field.bytes()?)),
        Some((ARRAY, field)) => plain_array(field.bytes()?, into)?,
        _ => None,
    };
    plain
        .map_or_else(|| nested(any_value, into), Ok)
        .map(Incoming::Owned)
}

/// An array whose elements are all texts, all booleans, all integers or all doubles.
fn plain_array(array: &[u8], into: &mut Received) -> Result<Option<OwnedValue>> {
    let mut list = None;
    for element in elements(array) {
        let Some((number, field)) = case(element?)? else {
            return Ok(None);
        };
        into.charge(ELEMENT_BYTES)?;
        let list = list.get_or_insert(match number {
            BOOL => OwnedValue::Bools(Vec::new()),
            INT => OwnedValue::Ints(Vec::new()),
            DOUBLE => OwnedValue::Doubles(Vec::new()),
            _ => OwnedValue::Texts(Vec::new()),
        });
        match (list, number) {
            (OwnedValue::Texts(items), STRING) => items.push(field.text()?.into_owned()),
            (OwnedValue::Bools(items), BOOL) => items.push(field.varint()? != 0),
            (OwnedValue::Ints(items), INT) => items.push(field.varint()? as i64),
            (OwnedValue::Doubles(items), DOUBLE) => items.push(f64::from_bits(field.fixed64()?)),
            _ => return Ok(None),
        }
    }
    Ok(list.or(Some(OwnedValue::Texts(Vec::new()))))
}

fn nested(any_value: &[u8], into: &mut Received) -> Result<OwnedValue> {
    into.charge(any_value.len().saturating_mul(NESTED_BYTES_PER_BYTE))?;
    charge_nested(any_value, 1, into)?;
    let decoded = AnyValue::decode(any_value).map_err(|error| error.to_string())?;
    Ok(to_model(decoded))
}

/// Charges for nested values. It visits every case of the `oneof`, not only the last, because the decoder
/// builds them all.
fn charge_nested(any_value: &[u8], depth: usize, into: &mut Received) -> Result<()> {
    if depth > MAX_DEPTH {
        return Err(malformed(
            "a value is over the recursion limit of 32 levels",
        ));
    }
    for field in fields(any_value) {
        let (number @ (ARRAY | MAP), list) = field? else {
            continue;
        };
        for element in elements(list.bytes()?) {
            into.charge(NESTED_VALUE_BYTES)?;
            if number == ARRAY {
                charge_nested(element?, depth + 1, into)?;
                continue;
            }
            for field in fields(element?) {
                if let (2, inner) = field? {
                    charge_nested(inner.bytes()?, depth + 1, into)?;
                }
            }
        }
    }
    Ok(())
}
