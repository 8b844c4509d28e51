//! OTLP/JSON files of one trace, which grow by a factor in one dimension. The benchmark has them too.

use serde_json::{Value, json};

type Make = fn(usize) -> String;

pub(crate) const ALL: [(&str, Make); 3] = [
    ("spans", |factor| trace(500 * factor, 4, |_| 1)),
    ("attributes", |factor| trace(20, 100 * factor, |_| 1)),
    ("depth", |factor| trace(500 * factor, 4, |id| id - 1)),
];

/// Each span is a chat request, so `genai` has work on all of them.
fn trace(spans: usize, attributes: usize, parent_of: fn(usize) -> usize) -> String {
    let pair = |key: &str, text: &str| json!({"key": key, "value": {"stringValue": text}});
    let span = |id: usize| {
        let others = (1..attributes).map(|at| pair(&format!("app.key{at}"), "value"));
        let attributes = others.chain([pair("spanloom.fact.llm.operation", "chat")]);
        json!({
            "traceId": format!("{:032x}", 1),
            "spanId": format!("{id:016x}"),
            "parentSpanId": format!("{:016x}", if id == 1 { 0 } else { parent_of(id) }),
            "name": "request",
            "startTimeUnixNano": "1",
            "endTimeUnixNano": "2",
            "attributes": Value::from_iter(attributes),
        })
    };
    let spans = Value::from_iter((1..=spans).map(span));
    json!({"resourceSpans": [{"scopeSpans": [{"spans": spans}]}]}).to_string()
}
