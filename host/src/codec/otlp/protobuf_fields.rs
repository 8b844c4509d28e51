//! The fields of an OTLP message. Each must be whole, and of the type that OTLP gives it.

use std::borrow::Cow;

use super::received::{DecodeError, Result};
use crate::codec::protobuf::{self, Field::*};

#[derive(Clone, Copy)]
pub(super) struct Field<'a>(protobuf::Field<'a>);

/// Each field with its number. An error is the last item.
pub(super) fn fields(message: &[u8]) -> impl Iterator<Item = Result<(u32, Field<'_>)>> {
    protobuf::fields(message).map(|(number, field)| match field {
        Truncated(_) | Invalid => Err(malformed("it is cut short, or is not protobuf")),
        whole => Ok((number, Field(whole))),
    })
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
        match self.0 {
            Varint(number) => Ok(number),
            _ => Err(wrong_type()),
        }
    }

    #[inline]
    pub(super) fn fixed64(self) -> Result<u64> {
        self.fixed().map(u64::from_le_bytes)
    }

    #[inline]
    pub(super) fn fixed32(self) -> Result<u32> {
        self.fixed().map(u32::from_le_bytes)
    }

    #[inline]
    fn fixed<const N: usize>(self) -> Result<[u8; N]> {
        match self.0 {
            Fixed(bytes) => bytes.try_into().map_err(|_| wrong_type()),
            _ => Err(wrong_type()),
        }
    }

    #[inline]
    pub(super) fn bytes(self) -> Result<&'a [u8]> {
        match self.0 {
            Delimited(bytes) => Ok(bytes),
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
