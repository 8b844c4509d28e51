//! The fields of a protobuf message, borrowed from it.

use std::borrow::Cow;

use prost::encoding::{WireType, decode_key, decode_varint};

use super::received::{DecodeError, Result};

#[derive(Clone, Copy)]
pub(super) enum Field<'a> {
    Varint(u64),
    Fixed64(u64),
    Delimited(&'a [u8]),
    Fixed32(u32),
}

/// Each field with its number. An error is the last item.
pub(super) fn fields(mut message: &[u8]) -> impl Iterator<Item = Result<(u32, Field<'_>)>> {
    std::iter::from_fn(move || {
        let field = (!message.is_empty()).then(|| next(&mut message))?;
        Some(field.ok_or_else(|| {
            message = &[];
            malformed("it is cut short, or is not protobuf")
        }))
    })
}

#[inline]
fn next<'a>(message: &mut &'a [u8]) -> Option<(u32, Field<'a>)> {
    let (number, wire_type) = decode_key(message).ok()?;
    let field = match wire_type {
        WireType::Varint => Field::Varint(decode_varint(message).ok()?),
        WireType::SixtyFourBit => {
            Field::Fixed64(u64::from_le_bytes(message.split_off(..8)?.try_into().ok()?))
        }
        WireType::ThirtyTwoBit => {
            Field::Fixed32(u32::from_le_bytes(message.split_off(..4)?.try_into().ok()?))
        }
        WireType::LengthDelimited => {
            let length = decode_varint(message).ok()?.try_into().ok()?;
            Field::Delimited(message.split_off(..length)?)
        }
        // proto3 has no groups.
        WireType::StartGroup | WireType::EndGroup => return None,
    };
    Some((number, field))
}

#[cold]
pub(super) fn malformed(problem: &str) -> DecodeError {
    DecodeError::Malformed(problem.into())
}

fn wrong_type() -> DecodeError {
    malformed("a field has another type than OTLP gives it")
}

impl<'a> Field<'a> {
    #[inline]
    pub(super) fn varint(self) -> Result<u64> {
        match self {
            Self::Varint(number) => Ok(number),
            _ => Err(wrong_type()),
        }
    }

    #[inline]
    pub(super) fn fixed64(self) -> Result<u64> {
        match self {
            Self::Fixed64(number) => Ok(number),
            _ => Err(wrong_type()),
        }
    }

    #[inline]
    pub(super) fn fixed32(self) -> Result<u32> {
        match self {
            Self::Fixed32(number) => Ok(number),
            _ => Err(wrong_type()),
        }
    }

    #[inline]
    pub(super) fn bytes(self) -> Result<&'a [u8]> {
        match self {
            Self::Delimited(bytes) => Ok(bytes),
            _ => Err(wrong_type()),
        }
    }

    /// What is not UTF-8 is replaced, as OTLP asks of a receiver.
    #[inline]
    pub(super) fn text(self) -> Result<Cow<'a, str>> {
        Ok(encoding_rs::UTF_8
            .decode_without_bom_handling(self.bytes()?)
            .0)
    }
}
