//! Anyone's plugin can read an API, as far as it is granted.

use serde_json::{Value, json};

use crate::support::spans::Span;
use crate::support::{CHAT, PROBE, Rig, answer, builder, post};

const ROUTE: (&str, &str) = ("plugins.probe.config.route", "/v1/ask");
const KEY: &str = "sk-0123456789";

fn rig(settings: &[(&str, &str)]) -> Rig {
    Rig::with(|_| {
        builder(settings)
            .set("outputs.otlp-json.facts", true)
            .plugin(PROBE)
    })
}

fn ask(rig: &Rig, path: &str, body: &Value) -> Span {
    let mut request = post(path, body.to_string());
    for (name, value) in [("x-api-key", KEY), ("x-team", "red")] {
        request.headers_mut().insert(name, value.parse().unwrap());
    }
    rig.exchange(
        request,
        answer(
            200,
            "application/json",
            r#"{"read": 7, "text": "the Elbe"}"#,
        ),
    )
}

#[test]
fn a_reader_sees_texts_and_headers_only_as_far_as_it_is_granted() {
    let body = json!({"model": "m", "user": format!("ann {KEY}"), "ids": [5], "options": {"a": "b"}, "prompt": "hello", "other": 1});
    let seen = |grants: &[(&str, &str)]| {
        let settings = [
            ROUTE,
            ("record.content", "true"),
            ("plugins.probe.config.headers", "['x-team']"),
        ];
        let span = ask(&rig(&[&settings, grants].concat()), "/v1/ask", &body);
        assert_eq!(
            [
                &span["gen_ai.usage.input_tokens"],
                &span["spanloom.fact.llm.api"]
            ],
            [&json!(7), &json!("probe")]
        );
        (
            span.json("spanloom.fact.probe.request"),
            span["spanloom.fact.probe.header"].clone(),
        )
    };
    let mut expected =
        json!({"model": "\0", "user": "\0", "ids": [0], "options": {}, "prompt": "\0"});
    assert_eq!(seen(&[]), (expected.clone(), Value::Null));

    expected["user"] = "ann [redacted]".into();
    let grants = [
        ("plugins.probe.request_fields", "['/user']"),
        ("plugins.probe.headers", "['x-team']"),
    ];
    assert_eq!(seen(&grants), (expected, "red".into()));

    let all = json!({"model": "m", "user": "ann [redacted]", "ids": [5], "options": {"a": "b"}, "prompt": "hello"});
    assert_eq!(
        seen(&[("plugins.probe.content", "true")]),
        (all, Value::Null)
    );
}

#[test]
fn a_reader_that_declares_a_credential_is_refused() {
    let settings = [ROUTE, ("plugins.probe.config.headers", "['Authorization']")];
    let error = builder(&settings)
        .plugin(PROBE)
        .build()
        .unwrap_err()
        .to_string();
    assert!(
        error.contains("in its API `probe`, `authorization` holds a credential"),
        "{error}"
    );
}

#[test]
fn a_users_reader_comes_before_the_built_in_and_can_be_mapped() {
    let rig = rig(&[
        ("plugins.probe.config.route", CHAT),
        ("http.routes.'/mine'", "probe"),
    ]);
    for path in [CHAT, "/mine"] {
        assert_eq!(
            ask(&rig, path, &json!({}))["spanloom.fact.llm.api"],
            "probe"
        );
    }
}

#[test]
fn a_read_that_fails_leaves_a_plain_span_and_is_counted() {
    let rig = rig(&[
        ROUTE,
        ("plugins.probe.request_fields", "['/model']"),
        ("metrics.enabled", "true"),
    ]);
    for order in ["refuse", "panic"] {
        let span = ask(&rig, "/v1/ask", &json!({"model": order}));
        assert_eq!(span["spanloom.response_body"], "internal_error");
        assert_eq!(
            (span.error(), &span["gen_ai.operation.name"]),
            (None, &Value::Null)
        );
    }
    assert_eq!(
        ask(&rig, "/v1/ask", &json!({"model": "m"}))["gen_ai.usage.input_tokens"],
        7
    );
    assert_eq!(rig.host.stats().unmeasured, 2);
}

#[test]
fn a_granted_field_is_recorded_on_any_json_route_and_its_text_is_content() {
    for (content, text) in [("false", Value::Null), ("true", json!("the Elbe"))] {
        let rig = rig(&[
            ("record.content", content),
            ("plugins.probe.response_fields", "['/read', '/text']"),
            ("http.routes.'/plain'", "none"),
        ]);
        for path in ["/plain", "/unknown", "/v2/models/m/generate"] {
            rig.pass(
                post(path, "{}"),
                answer(
                    200,
                    "application/json",
                    r#"{"read": 7, "text": "the Elbe"}"#,
                ),
            );
            let span = &rig.spans()[0];
            let field = |name| &span[&format!("spanloom.fact.exchange.response_field./{name}")];
            assert_eq!([field("read"), field("text")], [&json!(7), &text], "{path}");
        }
    }
}

#[test]
fn the_store_keeps_what_a_successful_call_wrote_across_workers_and_a_reload() {
    let settings =
        |label: &str| format!("[plugins.probe]\npath = {PROBE:?}\nconfig.label = {label:?}");
    let rig = Rig::with(|folder| {
        std::fs::write(folder.join("settings.toml"), settings("old")).unwrap();
        builder(&[("queue.workers", "2")]).config_file(folder.join("settings.toml"))
    });
    rig.chat("remember-and-refuse");
    rig.spans();
    (0..20).for_each(|_| rig.chat("remember"));
    assert_eq!(
        rig.spans()
            .iter()
            .filter(|span| span["probe.is_new"] == true)
            .count(),
        1
    );

    std::fs::write(rig.folder.path().join("settings.toml"), settings("new")).unwrap();
    rig.host.reload_plugins().unwrap();
    rig.chat("remember");
    let span = rig.span();
    assert_eq!(
        [&span["probe.label"], &span["probe.is_new"]],
        [&json!("new"), &json!(false)]
    );
}
