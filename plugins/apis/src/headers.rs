//! Reads a response's headers: the provider, the token counts and `Server-Timing`.

use spanloom_plugin::api::Message;

use crate::usage::Usage;

/// Headers that identify a provider, each with its value for `llm.response.server`. Azure comes first because
/// it forwards some of OpenAI's headers.
const SIGNATURES: [(&str, &str); 5] = [
    ("azureml-model-session", "azure.ai.openai"),
    ("openai-version", "openai"),
    ("anthropic-organization-id", "anthropic"),
    ("x-amzn-bedrock-invocation-latency", "aws.bedrock"),
    ("x-groq-region", "groq"),
];
/// The token count headers of Text Generation Inference and Bedrock, in that order.
const INPUT_COUNTS: [&str; 2] = ["x-prompt-tokens", "x-amzn-bedrock-input-token-count"];
const OUTPUT_COUNTS: [&str; 2] = ["x-generated-tokens", "x-amzn-bedrock-output-token-count"];
pub(crate) const SERVER_TIMING: &str = "server-timing";
/// AWS puts the error type in this header rather than in the body.
const ERROR_TYPE: &str = "x-amzn-errortype";

pub(crate) fn names() -> Vec<String> {
    let signatures = SIGNATURES.into_iter().map(|(header, _)| header);
    let all = signatures.chain(INPUT_COUNTS).chain(OUTPUT_COUNTS);
    all.chain([SERVER_TIMING, ERROR_TYPE])
        .map(String::from)
        .collect()
}

pub(crate) fn server(response: &Message<'_>) -> Option<&'static str> {
    let mut signatures = SIGNATURES.into_iter();
    signatures.find_map(|(header, server)| response.header(header).and(Some(server)))
}

pub(crate) fn usage(response: &Message<'_>) -> Usage {
    let count = |names: [&str; 2]| {
        names
            .iter()
            .find_map(|name| response.header(name)?.parse().ok())
    };
    Usage {
        input: count(INPUT_COUNTS),
        output: count(OUTPUT_COUNTS),
        ..Usage::default()
    }
}

pub(crate) fn error_type(response: &Message<'_>) -> Option<String> {
    response
        .header(ERROR_TYPE)?
        .split(':')
        .next()
        .map(String::from)
}

/// The `dur` of the metric with this name in `Server-Timing`, in seconds.
pub(crate) fn server_time(response: &Message<'_>, name: &str) -> Option<f64> {
    duration_in(response.header(SERVER_TIMING)?, name)
}

fn duration_in(header: &str, name: &str) -> Option<f64> {
    let metric = unquoted_split(header, ',')
        .find(|metric| metric.split(';').next().map(str::trim) == Some(name))?;
    let (_, millis) = (unquoted_split(metric, ';').filter_map(|part| part.split_once('=')))
        .find(|(key, _)| key.trim().eq_ignore_ascii_case("dur"))?;
    seconds_of_millis(millis.trim().trim_matches('"').parse().ok()?)
}

/// Converts milliseconds to seconds, rounded to nanoseconds. Returns `None` for a negative time, which
/// servers use for "unknown".
pub(crate) fn seconds_of_millis(millis: f64) -> Option<f64> {
    let time = std::time::Duration::try_from_secs_f64(millis / 1e3);
    time.ok().map(|time| time.as_secs_f64())
}

fn unquoted_split(text: &str, separator: char) -> impl Iterator<Item = &str> {
    let mut quoted = false;
    let mut escaped = false;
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
            let found = ["a", "b", "c", "d"].map(|name| duration_in(&header, name));
            prop_assert_eq!(found, [None, Some(0.0015), None, None]);
        }
    }
}
