//! Credentials in other tracers' spans and in bodies reach no output, even one with content.

use serde_json::json;

use super::other_tracers::{list, pair};
use crate::collect::{body, collected, span};
use crate::support::{CHAT, Rig, answer, post};

const SECRET: &str = "dummy-credential";

#[tokio::test(flavor = "multi_thread")]
async fn a_collected_credential_is_redacted_wherever_it_is() {
    let rig = Rig::new(&[]);
    let texts = |texts: &[&str]| {
        list(
            texts
                .iter()
                .map(|text| json!({"stringValue": text}))
                .collect(),
        )
    };
    let attributes = json!({
        "http.request.header.authorization": texts(&[&format!("Bearer {SECRET}")]),
        "http.response.header.set_cookie": SECRET,
        "http.request.header.x-forwarded-by": format!("Bearer {SECRET}"),
        "http.request.header.accept": texts(&["*/*"]),
        "url.full": format!("https://host/v1?key={SECRET}&alt=sse"),
        "input.value": json!({"input": "hello", "tools": [{"authorization": SECRET}]}).to_string(),
        "gen_ai.headers": format!("{{'X-Api-Key': '{SECRET}'}}"),
        "process.command_args": texts(&["vllm", "--api-key", SECRET, "--port"]),
        "options": {"kvlistValue": {"values": [pair("api_key", SECRET)]}},
        "messaging.rabbitmq.destination.routing_key": "orders",
    });
    let mut sent = span(1, 0, "s", attributes);
    let echo = format!("bad tool {{'authorization': '{SECRET}'}}");
    sent["status"] = json!({"code": 2, "message": echo});
    sent["events"] =
        json!([{"name": "exception", "attributes": [pair("exception.message", &echo)]}]);

    let spans = collected(&rig, &[body("s", &[sent])]).await;

    let file = rig.file("spans.jsonl");
    assert!(!file.contains(SECRET), "{file}");
    let span = &spans[0];
    assert_eq!(
        span["http.request.header.authorization"],
        json!(["[redacted]"])
    );
    assert_eq!(span["http.request.header.accept"], json!(["*/*"]));
    assert_eq!(span["url.full"], "https://host/v1?key=[redacted]&alt=sse");
    assert_eq!(span.json("input.value")["input"], "hello");
    assert_eq!(span["process.command_args"][3], "--port");
    assert_eq!(span["messaging.rabbitmq.destination.routing_key"], "orders");
}

#[test]
fn an_mcp_tools_credential_is_in_no_fact_and_no_echo() {
    let rig = Rig::new(&[
        ("record.content", "true"),
        ("outputs.otlp-json.facts", "true"),
    ]);
    let tool = json!({"type": "mcp", "server_label": "docs", "authorization": SECRET,
        "headers": {"X-Acme": format!("{SECRET}-2")}});
    let server = json!({"type": "url", "name": "docs", "authorization_token": SECRET});
    // A worker reads a long request early, and frees it.
    for prompt in ["hello".into(), "hello ".repeat(10_000)] {
        for (path, request) in [
            (
                "/v1/responses",
                json!({"model": "m", "input": prompt, "tools": [tool]}),
            ),
            (
                "/v1/messages",
                json!({"model": "m", "system": prompt, "mcp_servers": [server]}),
            ),
        ] {
            for error in [
                json!({"detail": [{"msg": "docs is refused", "input": request}]}),
                json!({"error": {"message": format!("docs is refused: {request}")}}),
                json!({"error": {"message": format!("{SECRET} has expired, so docs is refused")}}),
            ] {
                let response = answer(422, "application/json", error.to_string());
                let span = rig.exchange(post(path, request.to_string()), response);
                let exported = span.raw.to_string();
                assert!(!exported.contains(SECRET), "{path}: {error}");
                assert!(exported.contains("docs is refused") && exported.contains("hello"));
            }
        }
    }
    assert!(rig.file("spans.jsonl").contains("server_label"));
}

#[test]
fn a_prompt_full_of_passwords_takes_nothing_from_the_granted_fields() {
    let rig = Rig::new(&[
        ("record.content", "true"),
        ("plugins.attributes.config.copy.user", "request:/user"),
    ]);
    for count in [1, 100] {
        let prompt = String::from_iter((0..count).map(|n| format!("password: 'alice-{n}'\n")));
        let body = json!({"user": "alice-0", "messages": [{"role": "user", "content": prompt}]});
        let refusal = r#"{"error":{"type":"too_long"}}"#;
        let span = rig.exchange(
            post(CHAT, body.to_string()),
            answer(400, "application/json", refusal),
        );
        assert_eq!(
            (span["user"].as_str(), span.error()),
            (Some("alice-0"), Some("too_long"))
        );
    }
}
