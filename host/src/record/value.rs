//! The values that callers give.

use super::Timestamp;
use crate::model;

/// The value of an attribute or a fact: text, a number, a boolean, bytes, or a slice of text,
/// numbers or booleans. It converts from all of those, and borrows until it is recorded.
#[derive(Clone, Debug)]
pub struct Value<'a>(pub(super) Given<'a>);

#[derive(Clone, Debug)]
pub(super) enum Given<'a> {
    Text(&'a str),
    /// Becomes an integer: nanoseconds on the trace's clock.
    Time(Timestamp),
    Owned(model::Value),
}

impl<'a> From<&'a str> for Value<'a> {
    #[inline]
    fn from(text: &'a str) -> Self {
        Self(Given::Text(text))
    }
}

impl<'a> From<&'a String> for Value<'a> {
    #[inline]
    fn from(text: &'a String) -> Self {
        Self(Given::Text(text))
    }
}

impl From<Timestamp> for Value<'_> {
    fn from(time: Timestamp) -> Self {
        Self(Given::Time(time))
    }
}

macro_rules! owned {
    ($($($source:ty),+ => |$value:ident| $case:ident($made:expr);)*) => {$($(
        impl From<$source> for Value<'_> {
            #[inline]
            fn from($value: $source) -> Self {
                Self(Given::Owned(model::Value::$case($made)))
            }
        }
    )+)*};
}

owned! {
    String => |text| Text(text);
    bool => |boolean| Bool(boolean);
    i64 => |number| Int(number);
    i8, i16, i32, u8, u16, u32 => |number| Int(number.into());
    u64, usize => |number| Int(number.try_into().unwrap_or(i64::MAX));
    f64 => |number| Double(number);
    f32 => |number| Double(number.into());
    &[u8] => |bytes| Bytes(bytes.into());
    Vec<String> => |texts| Texts(texts);
    &[String] => |texts| Texts(texts.into());
    &[&str] => |texts| Texts(texts.iter().map(|&text| text.into()).collect());
    &[bool] => |booleans| Bools(booleans.into());
    &[i64] => |numbers| Ints(numbers.into());
    &[f64] => |numbers| Doubles(numbers.into());
}
