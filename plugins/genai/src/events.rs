//! The events of disaggregated serving, under TensorRT-LLM's names.

use spanloom_plugin::{Key, SpanMut, TableView, key};

pub(crate) fn add(span: SpanMut<'_>, facts: TableView<'_>) {
    // Takes the fact that holds the event's time, the event's name, and an optional (fact, attribute) pair.
    let event = |time: Key<'_>, name: &str, attribute: Option<(&str, &str)>| {
        let Some(time) = facts.int(time).and_then(|time| u64::try_from(time).ok()) else {
            return;
        };
        // A trace that is read back from a file already has these events.
        if span.events().iter().any(|event| event.name == name) {
            return;
        }
        let event = span.add_event(name, time);
        if let Some((fact, key)) = attribute
            && let Some(value) = facts.get(fact)
        {
            event.set(key, value);
        }
    };
    event(
        key!("llm.prefill_server.time"),
        "ctx_server.selected",
        Some(("llm.prefill_server.address", "server")),
    );
    event(
        key!("llm.decode_server.time"),
        "gen_server.selected",
        Some(("llm.decode_server.address", "server")),
    );
    event(
        key!("llm.kv_transfer.start"),
        "kv_cache_transfer_start",
        None,
    );
    event(
        key!("llm.kv_transfer.end"),
        "kv_cache_transfer_end",
        Some(("llm.kv_transfer.bytes", "kv_cache_size")),
    );
}
