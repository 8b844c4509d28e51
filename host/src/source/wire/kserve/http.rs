//! The JSON protocol, and its extension for binary tensors.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::fmt;

use half::{bf16, f16};
use http::HeaderMap;
use serde::de::{self, DeserializeSeed, Deserializer, SeqAccess, Visitor};
use serde_json::value::RawValue;

use super::{Framing, MAX_PARAMETERS, MAX_TENSORS, Message, Payload, Tensor};
use crate::Value;
use crate::codec::json::view::{self as json, Json, Object};
use crate::codec::{MALFORMED, TOO_LARGE, Unread};
use crate::inference::{DataType, TensorRole};
use crate::source::wire::{Capture, Limits};

const MAX_PARAMETER_BYTES: usize = 1 << 20;

pub(super) fn payload(headers: &HeaderMap, limits: &Limits, tensors: bool) -> Payload {
    let length = headers
        .get("inference-header-content-length")
        .and_then(|v| v.to_str().ok()?.parse().ok());
    let capture = Capture::new(headers, limits);
    Payload {
        capture: match length {
            Some(length) => capture.with_head(length, tensors),
            None => capture,
        },
        framing: Framing::Http(length),
    }
}

pub(super) fn read<'a>(
    bytes: &'a [u8],
    incomplete: Option<Unread>,
    json_length: Option<usize>,
    role: TensorRole,
    max_tensor: Option<usize>,
) -> Message<'a> {
    let unread = |why| Message {
        unread: Some(incomplete.unwrap_or(why)),
        ..Message::default()
    };
    let split = bytes.split_at_checked(json_length.unwrap_or(bytes.len()));
    let Some((head, mut binary)) = split else {
        return unread(MALFORMED);
    };
    let text = json::text_of(head);
    let Some(body) = Object::parse(&text) else {
        // A request of one raw tensor has no JSON at all.
        return if json_length == Some(0) {
            Message::default()
        } else {
            unread(MALFORMED)
        };
    };

    let mut tensors = Vec::new();
    let listed = body.get(if role == TensorRole::BackendOutput {
        "outputs"
    } else {
        "inputs"
    });
    for (tensor, max) in max_tensor
        .iter()
        .flat_map(|&max| listed.objects().map(move |tensor| (tensor, max)))
    {
        let parameters = tensor.get("parameters").object();
        let dtype = DataType::from_name(&tensor.get("datatype").string());
        let data = match parameters.get("binary_data_size").count() {
            Some(size) => binary
                .split_off(..size as usize)
                .map(Cow::Borrowed)
                .ok_or_else(|| {
                    binary = &[];
                    incomplete.unwrap_or(MALFORMED)
                }),
            // An output that went to shared memory has no data, and may not say why.
            None if !tensor.get("data").exists() => Err("shared_memory"),
            None => dtype
                .ok_or(MALFORMED)
                .and_then(|dtype| decode(tensor.get("data"), dtype, max))
                .map(Cow::Owned),
        };
        if let Some(dtype) = dtype.filter(|_| tensors.len() < MAX_TENSORS) {
            let shape = tensor
                .get("shape")
                .elements()
                .into_iter()
                .filter_map(Json::read)
                .collect();
            tensors.push(Tensor {
                name: tensor.get("name").string().into(),
                dtype,
                shape,
                data,
            });
        }
    }
    Message {
        version: body.get("model_version").string().into(),
        id: body.get("id").string().into(),
        error: body.get("error").text().map(String::from),
        tensors,
        parameters: match (role, max_tensor) {
            (TensorRole::QueueInput, Some(_)) => parameters(body.get("parameters")),
            _ => Vec::new(),
        },
        ..Message::default()
    }
}

/// `binary_data_output` is left out, since it is about the wire and no model sees it.
fn parameters(object: Json<'_>) -> Vec<(String, Value<'static>)> {
    let value = |raw: &RawValue| {
        let json = Json::parse(raw.get())?;
        (json.read::<bool>().map(Value::from))
            .or_else(|| json.read::<i64>().map(Value::from))
            .or_else(|| json.read().map(super::unsigned))
            .or_else(|| json.read::<f64>().map(Value::from))
            .or_else(|| json.read::<String>().map(Value::from))
    };
    let is_small = object
        .raw()
        .is_some_and(|raw| raw.len() <= MAX_PARAMETER_BYTES);
    let members = is_small.then(|| object.read::<BTreeMap<String, &RawValue>>());
    (members.flatten().into_iter().flatten())
        .filter(|(name, _)| name != "binary_data_output")
        .filter_map(|(name, raw)| Some((name, value(raw)?)))
        .take(MAX_PARAMETERS)
        .collect()
}

/// Arrays, flat or nested, as the bytes that the binary form would have.
fn decode(data: Json<'_>, dtype: DataType, max: usize) -> Result<Vec<u8>, Unread> {
    let mut bytes = Vec::new();
    let mut input = serde_json::Deserializer::from_str(data.raw().unwrap_or_default());
    match (Elements {
        dtype,
        max,
        bytes: &mut bytes,
    })
    .deserialize(&mut input)
    {
        Ok(()) => Ok(bytes),
        Err(_) if bytes.len() > max => Err(TOO_LARGE),
        Err(_) => Err(MALFORMED),
    }
}

struct Elements<'a> {
    dtype: DataType,
    max: usize,
    bytes: &'a mut Vec<u8>,
}

impl Elements<'_> {
    fn push<E: de::Error>(self, element: &[u8]) -> Result<(), E> {
        self.bytes.extend_from_slice(element);
        if self.bytes.len() > self.max {
            Err(E::custom(TOO_LARGE))
        } else {
            Ok(())
        }
    }

    fn integer<E: de::Error>(self, number: i128) -> Result<(), E> {
        match self.dtype.integer_size(number) {
            Some(size) => self.push(&number.to_le_bytes()[..size]),
            None => self.visit_f64(number as f64),
        }
    }
}

impl<'de> DeserializeSeed<'de> for Elements<'_> {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, input: D) -> Result<(), D::Error> {
        input.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for Elements<'_> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.dtype.name())
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut elements: A) -> Result<(), A::Error> {
        while elements
            .next_element_seed(Elements {
                bytes: self.bytes,
                ..self
            })?
            .is_some()
        {}
        Ok(())
    }

    fn visit_bool<E: de::Error>(self, boolean: bool) -> Result<(), E> {
        self.integer(boolean.into())
    }

    fn visit_i64<E: de::Error>(self, number: i64) -> Result<(), E> {
        self.integer(number.into())
    }

    fn visit_u64<E: de::Error>(self, number: u64) -> Result<(), E> {
        self.integer(number.into())
    }

    fn visit_f64<E: de::Error>(self, number: f64) -> Result<(), E> {
        match self.dtype {
            DataType::Fp16 => self.push(&f16::from_f64(number).to_le_bytes()),
            DataType::Bf16 => self.push(&bf16::from_f64(number).to_le_bytes()),
            DataType::Fp32 => self.push(&(number as f32).to_le_bytes()),
            DataType::Fp64 => self.push(&number.to_le_bytes()),
            _ => Err(E::custom(MALFORMED)),
        }
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<(), E> {
        match self.dtype {
            DataType::Bytes => {
                self.push(&[&(text.len() as u32).to_le_bytes(), text.as_bytes()].concat())
            }
            // `NaN` and `Infinity`, which `text_of` has put in quotes.
            _ => self.visit_f64(text.parse().map_err(E::custom)?),
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn a_tensor_reads_alike_as_flat_json_nested_json_and_binary(
            rows in prop::collection::vec(any::<[i16; 2]>(), 0..6),
            cut_by in any::<prop::sample::Index>(),
        ) {
            let flat = rows.concat();
            let bytes: Vec<u8> = flat.iter().flat_map(|number| number.to_le_bytes()).collect();
            let head = |data: String| format!(r#"{{"inputs":[{{"datatype":"INT16",{data}}}]}}"#);
            let data = |body: &[u8], json_length, max| {
                let message = read(body, None, json_length, TensorRole::QueueInput, Some(max));
                let tensor = message.tensors.into_iter().next();
                tensor.map(|tensor| tensor.data.map(Cow::into_owned))
            };
            for text in [format!("{flat:?}"), format!("{rows:?}")] {
                let body = head(format!(r#""data":{text}"#));
                prop_assert_eq!(data(body.as_bytes(), None, bytes.len()), Some(Ok(bytes.clone())));
                if let Some(too_few) = bytes.len().checked_sub(1) {
                    prop_assert_eq!(data(body.as_bytes(), None, too_few), Some(Err(TOO_LARGE)));
                }
            }

            let json = head(format!(r#""parameters":{{"binary_data_size":{}}}"#, bytes.len()));
            let body = [json.as_bytes(), &bytes].concat();
            prop_assert_eq!(data(&body, Some(json.len()), 99), Some(Ok(bytes)));
            let short = &body[..cut_by.index(body.len())];
            let expected = (short.len() >= json.len()).then_some(Err(MALFORMED));
            prop_assert_eq!(data(short, Some(json.len()), 99), expected);
        }
    }
}
