//! The values that callers give.

use self::Repr::Owned;
use super::Timestamp;
use crate::model::OwnedValue;

/// The value of an attribute or a fact: text, a number, a boolean, bytes, or a slice of text,
/// numbers or booleans. It converts from all of those, and borrows until it is recorded.
#[derive(Clone, Debug)]
pub struct Value<'a>(pub(super) Repr<'a>);

#[derive(Clone, Debug)]
pub(super) enum Repr<'a> {
    Text(&'a str),
    Scalar(Scalar),
    Owned(OwnedValue),
}

/// A fixed-size value, which needs no size accounting, truncation or drop. As a pair of integers it is
/// passed in registers, which an enum of these types would not be.
#[derive(Clone, Copy, Debug)]
pub(super) struct Scalar(pub(super) Kind, pub(super) u64);

#[derive(Clone, Copy, Debug)]
pub(super) enum Kind {
    Bool,
    Int,
    Double,
    /// Becomes an integer: nanoseconds on the trace's clock.
    Time,
}

impl Value<'_> {
    pub(crate) fn from_owned(value: OwnedValue) -> Self {
        Self(Owned(value))
    }
}

impl<'a> From<&'a str> for Value<'a> {
    #[inline]
    fn from(text: &'a str) -> Self {
        Self(Repr::Text(text))
    }
}

impl<'a> From<&'a String> for Value<'a> {
    #[inline]
    fn from(text: &'a String) -> Self {
        Self(Repr::Text(text))
    }
}

macro_rules! from {
    ($($($source:ty),+ => |$value:ident| $given:expr;)*) => {$($(
        impl From<$source> for Value<'_> {
            #[inline]
            fn from($value: $source) -> Self {
                Self($given)
            }
        }
    )+)*};
}

#[inline]
fn scalar(kind: Kind, bits: u64) -> Repr<'static> {
    Repr::Scalar(Scalar(kind, bits))
}

from! {
    bool => |boolean| scalar(Kind::Bool, boolean.into());
    i64 => |number| scalar(Kind::Int, number as u64);
    i8, i16, i32, u8, u16, u32 => |number| scalar(Kind::Int, i64::from(number) as u64);
    u64, usize => |number| scalar(Kind::Int, i64::try_from(number).unwrap_or(i64::MAX) as u64);
    f64 => |number| scalar(Kind::Double, number.to_bits());
    f32 => |number| scalar(Kind::Double, f64::from(number).to_bits());
    Timestamp => |time| scalar(Kind::Time, time.0);
    String => |text| Owned(OwnedValue::Text(text));
    &[u8] => |bytes| Owned(OwnedValue::Bytes(bytes.into()));
    Vec<String> => |texts| Owned(OwnedValue::Texts(texts));
    &[String] => |texts| Owned(OwnedValue::Texts(texts.into()));
    &[&str] => |texts| Owned(OwnedValue::Texts(texts.iter().map(|&text| text.into()).collect()));
    &[bool] => |booleans| Owned(OwnedValue::Bools(booleans.into()));
    &[i64] => |numbers| Owned(OwnedValue::Ints(numbers.into()));
    &[f64] => |numbers| Owned(OwnedValue::Doubles(numbers.into()));
}
