//! The `Server-Timing` header.

use std::time::Duration;

use http::{HeaderMap, HeaderValue};

/// The header's values, unparsed until a worker asks.
#[derive(Default)]
pub(super) struct ServerTiming(Vec<HeaderValue>);

impl ServerTiming {
    pub(super) fn of(headers: &HeaderMap) -> Self {
        Self(
            headers
                .get_all("server-timing")
                .iter()
                .take(16)
                .cloned()
                .collect(),
        )
    }

    /// The `dur` of the metric with this name.
    pub(super) fn get(&self, name: &str) -> Option<Duration> {
        let values = self.0.iter().filter_map(|value| value.to_str().ok());
        let metric = (values.flat_map(|value| unquoted_split(value, ',')))
            .find(|metric| metric.split(';').next().map(str::trim) == Some(name))?;
        let (_, millis) = (unquoted_split(metric, ';').filter_map(|part| part.split_once('=')))
            .find(|(key, _)| key.trim().eq_ignore_ascii_case("dur"))?;
        from_millis(millis.trim().trim_matches('"').parse().ok()?)
    }
}

/// A negative time is how servers say that they do not know it.
pub(super) fn from_millis(millis: f64) -> Option<Duration> {
    Duration::try_from_secs_f64(millis / 1e3).ok()
}

fn unquoted_split(text: &str, separator: char) -> impl Iterator<Item = &str> {
    let (mut quoted, mut escaped) = (false, false);
    text.split(move |c| {
        quoted ^= c == '"' && !escaped;
        escaped = quoted && c == '\\' && !escaped;
        c == separator && !quoted
    })
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn a_description_cannot_pass_for_a_metric(text in r#"([a-z,;= ]|\\"|b;dur=9){0,12}"#) {
            let header = format!(r#"a;desc="{text}";dur=-1, b ; desc="{text}"; DUR = 1.5,c"#);
            let timing = ServerTiming(vec![header.parse().unwrap()]);
            let found = ["a", "b", "c", "d"].map(|name| timing.get(name));
            prop_assert_eq!(found, [None, Some(Duration::from_micros(1500)), None, None]);
        }
    }
}
