//! `ModelInferRequest` and `ModelInferResponse`, whose fields differ only in the number of the raw
//! contents.

use std::borrow::Cow;

use http::HeaderMap;

use super::{Framing, MAX_PARAMETERS, MAX_TENSORS, Message, Payload, Tensor};
use crate::Value;
use crate::codec::inflate::{Encoding, Inflater};
use crate::codec::protobuf::{self, Field, fields};
use crate::codec::{MALFORMED, TOO_LARGE, Unread, grpc};
use crate::inference::{DataType, TensorRole};
use crate::source::wire::failure::ApiError;
use crate::source::wire::{Capture, Limits};

/// Enough for a message's names and shapes, which encoders write before the data.
const HEAD_BYTES: usize = 64 << 10;

const STATUS_NAMES: [&str; 17] = [
    "OK",
    "CANCELLED",
    "UNKNOWN",
    "INVALID_ARGUMENT",
    "DEADLINE_EXCEEDED",
    "NOT_FOUND",
    "ALREADY_EXISTS",
    "PERMISSION_DENIED",
    "RESOURCE_EXHAUSTED",
    "FAILED_PRECONDITION",
    "ABORTED",
    "OUT_OF_RANGE",
    "UNIMPLEMENTED",
    "INTERNAL",
    "UNAVAILABLE",
    "DATA_LOSS",
    "UNAUTHENTICATED",
];

/// The error in trailers, or in the headers of a response that has nothing else.
pub(in crate::source::wire) fn status_error(headers: &HeaderMap) -> Option<ApiError> {
    let code: usize = headers
        .get("grpc-status")?
        .to_str()
        .ok()?
        .parse()
        .ok()
        .filter(|&code| code != 0)?;
    let message = headers
        .get("grpc-message")
        .map(|text| percent_encoding::percent_decode(text.as_bytes()));
    Some(ApiError {
        kind: Some(STATUS_NAMES.get(code).copied().unwrap_or("UNKNOWN").into()),
        message: message.map(|text| text.decode_utf8_lossy().into()),
    })
}

pub(super) fn encoding(headers: &HeaderMap) -> Result<Encoding, Unread> {
    headers
        .get("grpc-encoding")
        .map_or(Ok(Encoding::Identity), |name| {
            Encoding::named(name.as_bytes())
        })
}

/// For one message, with its prefix.
pub(super) fn payload(
    encoding: Result<Encoding, Unread>,
    limits: &Limits,
    tensors: bool,
) -> Payload {
    let whole = tensors || matches!(encoding, Ok(Encoding::Gzip | Encoding::Deflate));
    Payload {
        capture: Capture::new(&HeaderMap::new(), limits).with_head(HEAD_BYTES, whole),
        framing: Framing::Grpc(encoding),
    }
}

/// Returns the decompressed message without its prefix, and the reason if it is incomplete.
pub(super) fn message_of(
    bytes: &[u8],
    incomplete: Option<Unread>,
    encoding: Result<Encoding, Unread>,
    max: usize,
) -> (Cow<'_, [u8]>, Option<Unread>) {
    let Some(frame) = grpc::unframe(bytes) else {
        return (Cow::default(), incomplete);
    };
    // A client may disconnect right after the message, so a complete message counts even if the body is
    // incomplete.
    let incomplete = (frame.missing > 0).then(|| incomplete.unwrap_or(MALFORMED));
    if !frame.is_compressed {
        return (frame.message.into(), incomplete);
    }
    let inflater = encoding.and_then(|encoding| Inflater::new(encoding, max)?.ok_or(MALFORMED));
    match inflater.and_then(|mut inflater| inflater.collect(frame.message, max)) {
        Ok(inflated) => (inflated.into(), incomplete),
        Err(why) => (Cow::default(), Some(why)),
    }
}

pub(super) fn read(
    message: &[u8],
    incomplete: Option<Unread>,
    role: TensorRole,
    max_tensor: Option<usize>,
) -> Message<'_> {
    let raw_number = if role == TensorRole::BackendOutput {
        6
    } else {
        7
    };
    let mut raw = fields(message)
        .filter(|field| field.0 == raw_number)
        .map(|field| field.1);
    let listed = fields(message)
        .filter(|field| field.0 == 5)
        .map(|field| field.1);
    let mut tensors = Vec::new();
    for (listed, max) in listed
        .take(MAX_TENSORS)
        .zip(std::iter::repeat(max_tensor).map_while(|max| max))
    {
        let tensor = listed.bytes();
        let dtype = DataType::from_name(&protobuf::text(tensor, 2));
        let shape = fields(tensor)
            .filter(|field| field.0 == 3)
            .flat_map(|field| field.1.varints());
        let shape: Vec<_> = shape.take(64).map(|size| size as i64).collect();
        let is_empty = shape.contains(&0);
        let missing = Err(incomplete.unwrap_or(MALFORMED));
        // An input in shared memory has no raw contents. An output has empty ones.
        let data = match (listed, protobuf::field(tensor, 5)) {
            (Field::Truncated(_), _) => missing,
            _ if role != TensorRole::BackendOutput
                && protobuf::entry(tensor, 4, "shared_memory_region").is_some() =>
            {
                Err("shared_memory")
            }
            (_, Some(contents)) => typed(contents.bytes(), dtype, max).map(Cow::Owned),
            (_, None) => match raw.next() {
                Some(Field::Delimited([])) if !is_empty && role == TensorRole::BackendOutput => {
                    Err("shared_memory")
                }
                Some(Field::Delimited(data)) => Ok(data.into()),
                _ if is_empty => Ok(Cow::default()),
                _ => missing,
            },
        };
        tensors.extend(dtype.map(|dtype| Tensor {
            name: protobuf::text(tensor, 1),
            dtype,
            shape,
            data,
        }));
    }
    let model = protobuf::text(message, 1);
    let is_final = protobuf::entry(message, 4, "triton_final_response");
    Message {
        version: protobuf::text(message, 2),
        id: protobuf::text(message, 3),
        is_final: is_final
            .map(|value| matches!(protobuf::field(value, 1), Some(Field::Varint(1..)))),
        // Leaving out the data of tensors that nobody wants loses nothing.
        unread: incomplete.filter(|_| model.is_empty() || max_tensor.is_some()),
        error: None,
        parameters: match (role, max_tensor) {
            (TensorRole::QueueInput, Some(_)) => parameters(message),
            _ => Vec::new(),
        },
        model,
        tensors,
    }
}

/// A `map<string, InferParameter>`.
fn parameters(message: &[u8]) -> Vec<(String, Value<'static>)> {
    let parameter = |entry: &[u8]| {
        let value = match fields(protobuf::field(entry, 2)?.bytes()).last()? {
            (1, Field::Varint(boolean)) => (boolean != 0).into(),
            (2, Field::Varint(signed)) => (signed as i64).into(),
            (3, Field::Delimited(text)) => String::from_utf8_lossy(text).into_owned().into(),
            (4, Field::Fixed(double)) => f64::from_le_bytes(double.try_into().ok()?).into(),
            (5, Field::Varint(unsigned)) => super::unsigned(unsigned),
            _ => return None,
        };
        Some((protobuf::text(entry, 1), value))
    };
    let entries = fields(message)
        .filter(|field| field.0 == 4)
        .take(MAX_PARAMETERS);
    entries
        .filter_map(|field| parameter(field.1.bytes()))
        .collect()
}

/// `InferTensorContents`, as the bytes that raw contents would have.
fn typed(contents: &[u8], dtype: Option<DataType>, max: usize) -> Result<Vec<u8>, Unread> {
    let (size, mut bytes) = (dtype.ok_or(MALFORMED)?.size().unwrap_or(0), Vec::new());
    for (number, field) in fields(contents) {
        match number {
            1..=5 => {
                let elements = field.varints().take(max + 1);
                bytes.extend(
                    elements
                        .flat_map(|element| element.to_le_bytes().into_iter().take(size))
                        .take(max + 1),
                );
            }
            6 | 7 => bytes.extend_from_slice(field.bytes()),
            8 => bytes.extend(
                (field.bytes().len() as u32)
                    .to_le_bytes()
                    .iter()
                    .chain(field.bytes()),
            ),
            _ => {}
        }
        if bytes.len() > max {
            return Err(TOO_LARGE);
        }
    }
    Ok(bytes)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn any_bytes_give_bounded_tensors(
            bytes in prop::collection::vec(prop_oneof![any::<u8>(), 0..9u8, Just(0x2a), Just(0x3a)], 0..200),
            compressed in 0..2u8,
        ) {
            let tensor = [b"\x12\x05INT64\x2a", &[bytes.len().min(100) as u8][..], &bytes].concat();
            let framed = [&[compressed, 0, 0, 0, 210, 0x2a, 120][..], &tensor].concat();
            let (message, incomplete) = message_of(&framed, None, Ok(Encoding::Deflate), 1000);
            for tensor in read(&message, incomplete, TensorRole::QueueInput, Some(256)).tensors {
                prop_assert!(tensor.data.map_or(0, |data| data.len()) <= 256);
            }
        }
    }
}
