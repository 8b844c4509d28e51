//! Triton's trace levels.

use std::ops::BitOr;
use std::str::FromStr;

use serde::{Deserialize, Deserializer, de};

use crate::Error;

/// What is recorded of a request. Levels combine with `|`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Level(u8);

impl Level {
    /// Nothing.
    pub const OFF: Self = Self(0);
    /// Spans and their events.
    pub const TIMESTAMPS: Self = Self(1);
    /// Tensors, on their spans.
    pub const TENSORS: Self = Self(2);

    /// Whether this level has all of `other`.
    pub fn contains(self, other: Self) -> bool {
        self.0 & other.0 == other.0
    }

    /// As the setting has it.
    pub(crate) fn name(self) -> &'static str {
        ["off", "timestamps", "tensors", "timestamps,tensors"][usize::from(self.0)]
    }
}

impl Default for Level {
    fn default() -> Self {
        Self::TIMESTAMPS
    }
}

impl BitOr for Level {
    type Output = Self;

    fn bitor(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }
}

/// Reads Triton's names in any letter case, several with commas between them.
impl FromStr for Level {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        text.split(',').try_fold(Self::OFF, |level, name| {
            Ok(match &*name.trim().to_ascii_lowercase() {
                "off" | "false" => level,
                "timestamps" | "true" | "on" | "min" | "max" => level | Self::TIMESTAMPS,
                "tensors" => level | Self::TENSORS,
                _ => {
                    return Err(Error::config(format!(
                        "{name:?} is not a trace level; use OFF, TIMESTAMPS or TENSORS"
                    )));
                }
            })
        })
    }
}

/// The setting: a name, a list of names, or a boolean.
pub(super) fn deserialize<'de, D: Deserializer<'de>>(input: D) -> Result<Option<Level>, D::Error> {
    #[derive(Deserialize)]
    #[serde(
        untagged,
        expecting = "expected OFF, TIMESTAMPS, TENSORS or a list of them"
    )]
    enum Written {
        Switch(bool),
        One(String),
        Many(Vec<String>),
    }
    let names = match Written::deserialize(input)? {
        Written::Switch(on) => on.to_string(),
        Written::One(name) => name,
        Written::Many(names) => names.join(","),
    };
    names.parse().map(Some).map_err(de::Error::custom)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn names_combine_in_any_case_and_one_wrong_name_refuses_all(
            names in prop::collection::vec(" ?((?i-u)off|timestamps|tensors|[b-e]{0,3}) ?", 1..4),
        ) {
            let levels = names.iter().map(|name| match &*name.trim().to_uppercase() {
                "OFF" => Some(0),
                "TIMESTAMPS" => Some(1),
                "TENSORS" => Some(2),
                _ => None,
            });
            let expected = levels.reduce(|a, b| Some(a? | b?)).flatten().map(Level);
            prop_assert_eq!(names.join(",").parse().ok(), expected);
        }
    }
}
