//! Sizes and times, as people write them.

use std::str::FromStr;
use std::time::Duration;

use jiff::Timestamp;
use jiff::civil::DateTime;
use jiff::tz::Offset;
use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

/// Bytes: a number, or text such as `"16MiB"`.
///
/// Neither `bytesize` nor `parse-size` reads every form that released settings may have: the first
/// refuses an exponent, and the second a leading `.` or `+`.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub(crate) struct Size(pub(crate) usize);

/// Text such as `"250ms"` or `"10m"`. A bare number is refused, since its unit is a guess.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Time(pub(crate) Duration);

/// A time, or the start of a day or a month. Without an offset it is in UTC.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Moment(pub(crate) Timestamp);

/// Adding more than this to a clock's reading could overflow it.
const MAX_TIME: Duration = Duration::from_secs(365 * 24 * 3600);

pub(super) fn written<'de, D: Deserializer<'de>>(input: D) -> Result<String, D::Error> {
    Ok(match toml::Value::deserialize(input)? {
        toml::Value::String(text) => text.trim().into(),
        other => other.to_string(),
    })
}

impl<'de> Deserialize<'de> for Size {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        let text = written(input)?;
        let number = text.trim_end_matches(char::is_alphabetic);
        let unit = match &*text[number.len()..].to_ascii_lowercase() {
            "" | "b" => 1.0,
            "kb" => 1e3,
            "mb" => 1e6,
            "gb" => 1e9,
            "kib" => 1024.0,
            "mib" => 1024f64.powi(2),
            "gib" => 1024f64.powi(3),
            _ => f64::NAN,
        };
        match number.trim().parse::<f64>().map(|number| number * unit) {
            Ok(bytes @ 0.0..1e15) => Ok(Self(bytes as usize)),
            _ => Err(de::Error::custom(format!(
                "`{text}` is not a size; write one such as 65536, \"64KiB\" or \"16MiB\""
            ))),
        }
    }
}

impl<'de> Deserialize<'de> for Time {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        let text = written(input)?;
        match humantime::parse_duration(&text) {
            Ok(time) => Ok(Self(time.min(MAX_TIME))),
            Err(_) => Err(de::Error::custom(format!(
                "`{text}` is not a time; write one with its unit, such as \"250ms\" or \"10s\""
            ))),
        }
    }
}

impl Serialize for Time {
    fn serialize<S: Serializer>(&self, output: S) -> Result<S::Ok, S::Error> {
        output.collect_str(&humantime::format_duration(self.0))
    }
}

impl FromStr for Moment {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let in_utc = |text: &str| Offset::UTC.to_timestamp(text.parse::<DateTime>()?);
        (text.parse::<Timestamp>())
            .or_else(|_| in_utc(text))
            .or_else(|_| in_utc(&format!("{text}-01")))
            .map(Self)
            .or(Err(
                "give a month, a day or a time, as in 2026-01, 2026-01-31 or 2026-01-31T08:00:00Z",
            ))
    }
}

impl<'de> Deserialize<'de> for Moment {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        let text = written(input)?;
        (text.parse()).map_err(|fix| de::Error::custom(format!("`{text}` is not a time; {fix}")))
    }
}

impl Serialize for Moment {
    fn serialize<S: Serializer>(&self, output: S) -> Result<S::Ok, S::Error> {
        output.collect_str(&self.0)
    }
}

/// For a setting of which only the key needs listing.
pub(super) fn unset<T, S: Serializer>(_: &T, output: S) -> Result<S::Ok, S::Error> {
    output.serialize_none()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn a_size_may_have_any_form_of_a_float() {
        for (text, bytes) in [
            (".5KiB", 512),
            ("+2kB", 2000),
            ("1e3", 1000),
            ("1e3 KiB", 1_024_000),
        ] {
            assert_eq!(Size::deserialize(toml::Value::from(text)), Ok(Size(bytes)));
        }
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn a_size_is_its_number_times_its_unit(number in 0..100_000usize, power in 0..4u32, noise in "\\PC{0,6}") {
            let read = |text: String| Size::deserialize(toml::Value::from(text)).ok();
            let (binary, decimal) = [("B", ""), ("KiB", "kb"), ("mib", "MB"), ("GiB", "GB")][power as usize];
            prop_assert_eq!(read(format!("{number} {binary}")), Some(Size(number * 1024usize.pow(power))));
            prop_assert_eq!(read(format!("{number}{decimal}")), Some(Size(number * 1000usize.pow(power))));
            prop_assert_eq!(read(format!("{noise}?")), None);
        }
    }
}
