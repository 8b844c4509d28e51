//! A trace in full: its spans with their attributes, events and tensors.

use latency::{tensor_attributes, to_json};
use serde_json::value::RawValue;
use serde_json::{Value as Json, json};
use spanloom_plugin::{Selection, SpanView, StatusCode, TableView, Trace};

use crate::dictionary::Dictionary;
use crate::record::escaped;

static EVERYTHING: Selection = Selection::new(&[], &[""]).every_span().events(&[""]);

/// Times are nanoseconds from `origin`, which is a Unix time.
pub(crate) fn encode(trace: Trace<'_>, origin: u64, dictionary: &mut Dictionary) -> Box<RawValue> {
    let offset = trace
        .unix_nanos(trace.root().start())
        .wrapping_sub(origin)
        .wrapping_sub(trace.root().start());
    let snapshot = trace.snapshot(&EVERYTHING);
    // Serialise one span at a time, since a JSON tree takes many times the memory of its text.
    let spans: Vec<_> = (snapshot.spans())
        .map(|span| encode_span(span, offset, dictionary).to_string())
        .collect();
    RawValue::from_string(escaped(format!("[{}]", spans.join(",")))).unwrap_or_default()
}

fn encode_span(span: SpanView<'_>, offset: u64, dictionary: &mut Dictionary) -> Json {
    let live = span.live();
    let time = |instant: u64| instant.wrapping_add(offset) as i64;
    let parent = match span.parent_index() {
        Some(index) => json!(index),
        None => json!(live.parent_id().map(|id| format!("{id:016x}"))),
    };
    let failure = (span.status() == StatusCode::Error).then(|| live.status_message());
    let resource: Vec<_> = (live.resource().entries("").into_iter())
        .map(|entry| (entry.key, shown(to_json((&entry.value).into()))))
        .collect();

    let mut events = Vec::new();
    let mut add_event = |name: &str, instant, attributes: Vec<(&str, String)>| {
        events.push(json!([
            dictionary.text(name),
            time(instant),
            dictionary.table(&attributes)
        ]));
    };
    for event in span.events() {
        add_event(event.name, event.time, entries(event.attributes));
    }
    for tensor in live.tensors() {
        let attributes = tensor_attributes(&tensor).into_iter();
        add_event(
            "tensor",
            tensor.time,
            attributes.map(|(key, value)| (key, shown(value))).collect(),
        );
    }
    for (link, _) in live.links() {
        let ids = [
            ("trace_id", link.trace_id.to_string()),
            ("span_id", format!("{:016x}", link.span_id)),
        ];
        add_event("link", span.start(), ids.into());
    }
    json!([
        format!("{:016x}", live.id()),
        parent,
        dictionary.text(span.name()),
        time(span.start()),
        span.end().saturating_sub(span.start()),
        dictionary.optional(failure.as_deref()),
        dictionary.table(&entries(span.attributes())),
        dictionary.table(&resource),
        events,
    ])
}

fn entries(table: TableView<'_>) -> Vec<(&str, String)> {
    (table.iter())
        .map(|entry| (entry.key.as_str(), shown(to_json(entry.value))))
        .collect()
}

fn shown(value: Json) -> String {
    match value {
        Json::String(text) => text,
        other => other.to_string(),
    }
}
