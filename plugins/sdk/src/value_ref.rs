//! Borrowed values for snapshots and batches.

use crate::Value;

/// A borrowed [`Value`].
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ValueRef<'a> {
    /// Text.
    Text(&'a str),
    /// A boolean.
    Boolean(bool),
    /// An integer.
    Int(i64),
    /// A double.
    Double(f64),
    /// Any other: bytes, a list, or [`Value::Other`].
    Compound(&'a Value),
}

impl<'a> ValueRef<'a> {
    /// The text, if this is text.
    pub fn as_text(self) -> Option<&'a str> {
        match self {
            Self::Text(text) => Some(text),
            _ => None,
        }
    }

    /// The integer, if this is one.
    pub fn as_int(self) -> Option<i64> {
        match self {
            Self::Int(number) => Some(number),
            _ => None,
        }
    }

    /// The number, if this is a double or an integer.
    pub fn as_double(self) -> Option<f64> {
        match self {
            Self::Double(number) => Some(number),
            Self::Int(number) => Some(number as f64),
            _ => None,
        }
    }

    /// The boolean, if this is one.
    pub fn as_boolean(self) -> Option<bool> {
        match self {
            Self::Boolean(boolean) => Some(boolean),
            _ => None,
        }
    }
}

impl<'a> From<&'a Value> for ValueRef<'a> {
    fn from(value: &'a Value) -> Self {
        match value {
            Value::Text(text) => Self::Text(text),
            Value::Boolean(boolean) => Self::Boolean(*boolean),
            Value::Int(number) => Self::Int(*number),
            Value::Double(number) => Self::Double(*number),
            compound => Self::Compound(compound),
        }
    }
}

impl From<ValueRef<'_>> for Value {
    fn from(value: ValueRef<'_>) -> Self {
        match value {
            ValueRef::Text(text) => text.into(),
            ValueRef::Boolean(boolean) => boolean.into(),
            ValueRef::Int(number) => number.into(),
            ValueRef::Double(number) => number.into(),
            ValueRef::Compound(value) => value.clone(),
        }
    }
}

impl<'a> From<&'a String> for ValueRef<'a> {
    fn from(text: &'a String) -> Self {
        Self::Text(text)
    }
}

macro_rules! from {
    ($($source:ty => $case:ident),*) => {$(
        impl<'a> From<$source> for ValueRef<'a> {
            #[inline]
            fn from(value: $source) -> Self {
                Self::$case(value.into())
            }
        }
    )*};
}

from!(&'a str => Text, bool => Boolean, i64 => Int, i32 => Int, u32 => Int, f64 => Double);
