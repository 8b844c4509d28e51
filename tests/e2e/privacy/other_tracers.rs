//! What an output with `content = false` gets of another tracer's spans.

use serde_json::{Value, json};
use spanloom::Timestamp;

use crate::collect::{body, collected, span};
use crate::support::process::run;
use crate::support::{PROBE, Rig};

const WITHOUT_CONTENT: (&str, &str) = ("outputs.otlp-json.content", "false");

pub(super) fn list(values: Value) -> Value {
    json!({"arrayValue": {"values": values}})
}

pub(super) fn pair(key: &str, text: &str) -> Value {
    json!({"key": key, "value": {"stringValue": text}})
}

#[tokio::test(flavor = "multi_thread")]
async fn text_passes_only_under_a_key_that_is_known_to_be_safe() {
    let rig = Rig::new(&[
        WITHOUT_CONTENT,
        ("outputs.otlp-json.facts", "true"),
        ("record.safe_keys", "['shop.tier', 'myapp.*']"),
        ("metrics.labels", "['team']"),
        ("plugins.attributes.config.set.zone", "north"),
        ("plugins.attributes.config.rename.question", "asked"),
        ("plugins.attributes.config.rename.rid", "request"),
    ]);
    let attributes = json!({
        "llm.prompts.0.prompt.text": "canary", "traceloop.entity.input": "canary", "ai.prompt": "canary",
        "never.heard.of": "canary", "question": "canary", "shop.tier.note": "canary",
        "spanloom.fact.mine": "canary", "gen_ai.request.novelty": "canary",
        "texts": list(json!([{"stringValue": "canary"}])),
        "token_ids": list(json!([{"intValue": 7}])),
        "vector": list(json!([{"doubleValue": 0.5}])),
        "bytes": {"bytesValue": "AAAA"},
        "map": {"kvlistValue": {"values": [pair("k", "canary")]}},
        "gen_ai.request.model": "m", "rid": "r-1", "shop.tier": "gold", "myapp.a.b": "c", "team": "t",
        "count": 3, "share": 0.5, "flag": {"boolValue": true},
    });
    let mut sent = span(1, 0, "its name", attributes);
    let note = json!([pair("note", "canary")]);
    sent["events"] = json!([{"name": "its event", "attributes": note}]);
    sent["links"] =
        json!([{"traceId": sent["traceId"], "spanId": sent["spanId"], "attributes": note}]);
    let mut request = body("its service", &[sent]);
    let group = &mut request["resourceSpans"][0];
    group["scopeSpans"][0]["scope"]["attributes"] = note;
    let resource = group["resource"]["attributes"].as_array_mut().unwrap();
    resource.push(pair("process.command_line", "ask canary"));

    let spans = collected(&rig, &[request]).await;

    let file = rig.file("spans.jsonl");
    assert!(!file.contains("canary"), "{file}");
    let mut passed = spans[0].attributes.clone();
    (passed.as_object_mut().unwrap()).retain(|key, _| !key.starts_with("spanloom.fact.request."));
    let expected = json!({
        "gen_ai.request.model": "m", "request": "r-1", "shop.tier": "gold", "myapp.a.b": "c",
        "team": "t", "count": 3, "share": 0.5, "flag": true, "zone": "north",
    });
    assert_eq!(passed, expected);
    assert_eq!(spans[0].name, "its name");
    assert_eq!(spans[0].event_names(), ["its event"]);
    assert_eq!(spans[0].resource, json!({"service.name": "its service"}));
}

#[test]
fn the_log_names_each_withheld_key_once_and_other_outputs_keep_it() {
    let folder = tempfile::tempdir().unwrap();
    let input = folder.path().join("in.jsonl");
    let line = |id: u64| {
        let mut sent = span(1, 0, "s", json!({"shop.note": "canary"}));
        sent["traceId"] = format!("{id:032x}").into();
        format!("{}\n", body("s", &[sent]))
    };
    std::fs::write(&input, line(1) + &line(2)).unwrap();
    let ended = run(
        &[
            "convert",
            input.to_str().unwrap(),
            "--output=otlp-json=filtered",
            "--output=otlp-json=-",
            "--set=outputs.otlp-json.content=false",
        ],
        &[],
    );
    assert_eq!(ended.stdout.matches("canary").count(), 2);
    let log = ended.stderr;
    assert_eq!(log.matches("shop.note").count(), 1, "{log}");
    assert!(log.contains("record.safe_keys") && !log.contains("canary"));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_plugin_without_the_grant_cannot_read_the_content_of_common_tracers() {
    let rig = Rig::new(&[("plugins.probe.path", PROBE)]);
    let attributes = json!({
        "spanloom.fact.llm.request.model": "report", "shop.tier": "gold",
        "llm.choices.0.completion.text": "canary", "embedding.embeddings.0.embedding.text": "canary",
        "traceloop.entity.output": "canary", "ai.prompt.messages": "canary", "ai.response.text": "canary",
    });
    let spans = collected(&rig, &[body("s", &[span(1, 0, "s", attributes)])]).await;
    let seen = spans[0]["probe.seen"].as_str().unwrap();
    assert!(seen.contains("gold") && !seen.contains("canary"), "{seen}");
}

#[test]
fn a_bridged_span_is_foreign_even_in_a_trace_that_is_nearly_full() {
    let rig = Rig::new(&[WITHOUT_CONTENT, ("record.max_trace_size", "16KiB")]);
    let tracer = rig.host.tracer();
    let scope = tracer.scope("library", "", "");
    for events in [0, 1000] {
        let own = tracer.request("own").start();
        own.set_attribute("shop.tier", "gold");
        let bridged = own.child("bridged").start();
        for _ in 0..events {
            own.add_event_at("filler", Timestamp::now(), []);
        }
        bridged.set_scope(&scope);
        bridged.set_attribute("note", "canary");
        bridged.set_attribute("count", 3);
        drop((bridged, own));

        let mut spans = rig.spans();
        spans.sort_by_key(|span| span.start);
        assert_eq!(spans[0]["shop.tier"], "gold");
        assert_eq!(spans[1].attributes, json!({"count": 3}));
    }
}

#[test]
fn a_fact_that_another_tracer_sets_is_withheld_like_its_attributes() {
    let rig = Rig::new(&[
        ("outputs.otlp-json.content", "false"),
        ("outputs.otlp-json.facts", "true"),
    ]);
    let span = rig.host.tracer().request("request").start();
    span.mark_foreign();
    span.set_fact("question", "a prompt");
    span.set_fact("llm.request.model", "m");
    span.end();
    assert_eq!(
        rig.span().under("spanloom.fact."),
        json!({"llm.request.model": "m", "request.number": 1})
    );
}
