//! Spans for the tools that a client ran between two turns.

use serde::{Deserialize, Serialize};
use spanloom_plugin::{
    Instrument, Key, SpanView, StatusCode, TableView, TraceMut, Value, ValueRef, key,
};

use crate::client::{self, TOOL_DURATIONS};
use crate::history::Turn;

/// The conventions' buckets for MCP, which suit other tools too.
pub(crate) const BUCKETS: &[f64] = &[
    0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1.0, 2.0, 5.0, 10.0, 30.0, 60.0, 120.0, 300.0,
];
/// Keeps a turn within the store's limit on a value's size.
const MAX_CALLS: usize = 64;

static DURATION: Instrument = Instrument::histogram("gen_ai.execute_tool.duration", "s", BUCKETS)
    .description("The time from a response's tool call until the request with its result, or the client's own figure.")
    .labels(&["gen_ai.tool.name", "error.type"]);

#[derive(Deserialize, Serialize)]
pub(crate) struct Call {
    pub(crate) id: String,
    name: String,
}

fn texts<'a>(facts: TableView<'a>, key: Key<'_>) -> &'a [String] {
    match facts.get(key) {
        Some(ValueRef::Compound(Value::Texts(texts))) => texts,
        _ => &[],
    }
}

/// The tool calls in the response.
pub(crate) fn calls(facts: TableView<'_>) -> Vec<Call> {
    let pairs = texts(facts, key!("turn.calls.ids"))
        .iter()
        .zip(texts(facts, key!("turn.calls.names")));
    pairs
        .take(MAX_CALLS)
        .map(|(id, name)| Call {
            id: id.clone(),
            name: name.clone(),
        })
        .collect()
}

/// The id of each tool result in the request, and whether the result reports a failure.
pub(crate) fn results(facts: TableView<'_>) -> impl Iterator<Item = (&str, bool)> {
    let failed = match facts.get(key!("turn.results.failed")) {
        Some(ValueRef::Compound(Value::Booleans(failed))) => &failed[..],
        _ => &[],
    };
    texts(facts, key!("turn.results.ids"))
        .iter()
        .map(String::as_str)
        .zip(failed.iter().copied())
}

/// Adds a span for each call of `previous` whose result is in this request. The spans are children of this
/// turn, and end no later than its start.
pub(crate) fn add_spans(
    trace: TraceMut<'_>,
    span: SpanView<'_>,
    previous: &Turn,
    conversation: &str,
) {
    let gap = trace
        .unix_nanos(span.start())
        .saturating_sub(previous.end_unix_nanos);
    let start = span.start().saturating_sub(gap);
    let mut results = Vec::from_iter(results(span.facts()));
    let mut measured = durations(client::header(span.facts(), TOOL_DURATIONS).unwrap_or_default());
    for call in &previous.calls {
        let Some(position) = results.iter().position(|(id, _)| *id == call.id) else {
            continue;
        };
        let (_, has_failed) = results.remove(position);
        let position = measured.iter().position(|(name, _)| *name == call.name);
        let nanos = position.map(|position| measured.remove(position).1);
        let end = start.saturating_add(nanos.unwrap_or(gap)).min(span.start());

        let tool =
            trace
                .edit(span.live())
                .add_child(&format!("execute_tool {}", call.name), start, end);
        tool.set_attribute("gen_ai.operation.name", "execute_tool");
        tool.set_attribute("gen_ai.tool.name", &*call.name);
        if call.id != call.name {
            tool.set_attribute("gen_ai.tool.call.id", &*call.id);
        }
        tool.set_attribute("conversation.id", conversation);
        tool.set_attribute("tool.inferred", true);
        tool.set_attribute(
            "tool.timed_by",
            if nanos.is_some() { "client" } else { "gap" },
        );
        if has_failed {
            tool.set_attribute("error.type", "tool_error");
            tool.set_status(StatusCode::Error, "the tool's result says that it failed");
        }
        tool.measure(&DURATION, nanos.unwrap_or(gap) as f64 / 1e9);
    }
}

/// Parses `name=ms;name=ms` into names and nanoseconds. Names are percent-encoded, and may repeat.
fn durations(header: &str) -> Vec<(String, u64)> {
    let entry = |entry: &str| {
        let (name, millis) = entry.trim().split_once('=')?;
        let millis = millis
            .parse::<f64>()
            .ok()
            .filter(|millis| (0.0..1e12).contains(millis))?;
        let name = percent_encoding::percent_decode_str(name).decode_utf8_lossy();
        Some((name.into(), (millis * 1e6) as u64))
    };
    header.split(';').filter_map(entry).collect()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::{Config, RngSeed};

    use super::*;

    proptest! {
        #![proptest_config(Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

        #[test]
        fn durations_come_back_whatever_their_names(tools in prop::collection::vec(("\\PC{1,8}", 0..100_000u64), 0..5), noise in "[a-z=%-]{0,6}") {
            let encoded = |name| percent_encoding::utf8_percent_encode(name, percent_encoding::NON_ALPHANUMERIC);
            let entries = tools.iter().map(|(name, millis)| format!("{}={millis}", encoded(name)));
            let header = Vec::from_iter(entries.chain([noise])).join(";");
            let expected = Vec::from_iter(tools.iter().map(|(name, millis)| (name.clone(), millis * 1_000_000)));
            prop_assert_eq!(durations(&header), expected);
        }
    }
}
