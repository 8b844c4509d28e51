//! The events of disaggregated serving, under TensorRT-LLM's names.

use spanloom_plugin::SpanMut;

use crate::Facts;

/// A fact, and the attribute that its value becomes.
type Attribute = (&'static str, &'static str);

/// The fact with each event's time, and the event's name and attribute.
const EVENTS: [(&str, &str, Option<Attribute>); 4] = [
    (
        "llm.prefill_server.time",
        "ctx_server.selected",
        Some(("llm.prefill_server.address", "server")),
    ),
    (
        "llm.decode_server.time",
        "gen_server.selected",
        Some(("llm.decode_server.address", "server")),
    ),
    ("llm.kv_transfer.start", "kv_cache_transfer_start", None),
    (
        "llm.kv_transfer.end",
        "kv_cache_transfer_end",
        Some(("llm.kv_transfer.bytes", "kv_cache_size")),
    ),
];

pub(crate) fn add(span: SpanMut<'_>, facts: &Facts) {
    for (time, name, attribute) in EVENTS {
        let Some(time) = facts.instant(time) else {
            continue;
        };
        // A trace that is read back from a file has been here before.
        if span.events().iter().any(|event| event.name == name) {
            continue;
        }
        let event = span.add_event(name, time);
        if let Some((fact, key)) = attribute
            && let Some(value) = facts.get(fact)
        {
            event.set(key, value.clone());
        }
    }
}
