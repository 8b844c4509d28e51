//! Conversions to and from values.

use std::fmt;

use crate::{Entry, TraceId, Value};

impl Value {
    /// The text, if this is text.
    pub fn as_text(&self) -> Option<&str> {
        match self {
            Self::Text(text) => Some(text),
            _ => None,
        }
    }

    /// The integer, if this is one.
    pub fn as_int(&self) -> Option<i64> {
        match *self {
            Self::Int(number) => Some(number),
            _ => None,
        }
    }

    /// The number, if this is a double or an integer.
    pub fn as_double(&self) -> Option<f64> {
        match *self {
            Self::Double(number) => Some(number),
            Self::Int(number) => Some(number as f64),
            _ => None,
        }
    }

    /// The boolean, if this is one.
    pub fn as_boolean(&self) -> Option<bool> {
        match *self {
            Self::Boolean(boolean) => Some(boolean),
            _ => None,
        }
    }
}

macro_rules! from {
    ($($source:ty => $case:ident),* $(,)?) => {$(
        impl From<$source> for Value {
            fn from(value: $source) -> Self {
                Self::$case(value.into())
            }
        }
    )*};
}

from! {
    &str => Text, String => Text, bool => Boolean, i64 => Int, i32 => Int, u32 => Int,
    f64 => Double, Vec<u8> => Bytes, Vec<String> => Texts, Vec<bool> => Booleans,
    Vec<i64> => Ints, Vec<f64> => Doubles,
}

impl Entry {
    /// An entry that every plugin may see.
    pub fn new(key: impl Into<String>, value: impl Into<Value>) -> Self {
        Self {
            key: key.into(),
            value: value.into(),
            sensitive: false,
        }
    }

    /// An entry that holds content, which only plugins granted content may see.
    pub fn sensitive(key: impl Into<String>, value: impl Into<Value>) -> Self {
        Self {
            sensitive: true,
            ..Self::new(key, value)
        }
    }
}

/// The 32 hexadecimal digits of a `traceparent`.
impl fmt::Display for TraceId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:016x}{:016x}", self.high, self.low)
    }
}
