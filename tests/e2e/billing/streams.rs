//! Streams that give no usage by themselves, or whose client leaves.

use std::net::SocketAddr;
use std::sync::mpsc;

use bytes::Bytes;
use http_body_util::{BodyExt, Full};
use serde_json::{Value, json};

use super::{assert_has, lines, rig};
use crate::support::net::{self, Wire};
use crate::support::{CHAT, answer, events, post};

const PIECE: &str = "data: {\"choices\":[{\"delta\":{\"content\":\"word\"}}]}\n\n";
const FINISH: &str = "data: {\"choices\":[{\"delta\":{},\"finish_reason\":\"stop\"}]}\n\n";
const USAGE: &str =
    "data: {\"choices\":[],\"usage\":{\"prompt_tokens\":7,\"completion_tokens\":1}}\n\n";
const DONE: &str = "data: [DONE]\n\n";

/// Its model `silent` gives usage when it is asked, `willing` always, `strict` refuses the option and
/// `brittle` fails on it.
/// It tells whether each request had that.
async fn upstream() -> (SocketAddr, mpsc::Receiver<bool>) {
    let (listener, address) = net::listener().await;
    let (sender, receiver) = mpsc::channel();
    tokio::spawn(net::serve(listener, None, move |request| {
        let sender = sender.clone();
        async move {
            let body = request.into_body().collect().await.unwrap().to_bytes();
            let body: Value = serde_json::from_slice(&body).unwrap();
            let option = body["stream_options"]["include_usage"].as_bool();
            sender.send(option == Some(true)).unwrap();
            let has_usage = option.unwrap_or(body["model"] == "willing");
            let stream = [PIECE, FINISH, if has_usage { USAGE } else { "" }, DONE].concat();
            http::Response::builder()
                .status(match body["model"].as_str().filter(|_| option.is_some()) {
                    Some("strict") => 400,
                    Some("brittle") => 500,
                    _ => 200,
                })
                .header("content-type", "text/event-stream")
                .body(Full::<Bytes>::from(stream))
                .unwrap()
        }
    }));
    (address, receiver)
}

#[tokio::test(flavor = "multi_thread")]
async fn by_default_only_a_model_that_has_shown_the_need_is_asked() {
    let (upstream, asked) = upstream().await;
    let rig = rig(&[("sampling.rate", "0")]);
    let proxy = rig.proxy(&format!("http://{upstream}")).await;
    let plain = |model| json!({"model": model, "stream": true});
    let declining =
        json!({"model": "willing", "stream": true, "stream_options": {"include_usage": false}});
    // Each with what the upstream gets, whether the client sees usage, and whether the log has it.
    let steps = [
        (plain("silent"), &[false][..], false, false),
        (plain("silent"), &[true], false, true),
        (declining, &[false], false, false),
        (plain("willing"), &[false], true, true),
        (plain("willing"), &[false], true, true),
        (plain("strict"), &[false], false, false),
        (plain("strict"), &[true, false], false, false),
        (plain("strict"), &[false], false, false),
        (plain("strict"), &[false], false, false),
        (plain("brittle"), &[false], false, false),
        (plain("brittle"), &[true, false], false, false),
        (plain("brittle"), &[true, false], false, false),
        (plain("brittle"), &[true, false], false, false),
        (plain("brittle"), &[false], false, false),
        (plain("silent"), &[true], false, true),
    ];
    for (number, (request, tries, is_seen, is_measured)) in steps.into_iter().enumerate() {
        let response = net::send(proxy, post(CHAT, request.to_string())).await;
        let expected = [PIECE, FINISH, if is_seen { USAGE } else { "" }, DONE].concat();
        assert_eq!(response.body(), &expected, "{number}");
        assert_eq!(Vec::from_iter(asked.try_iter()), tries, "{number}");
        let expected = if is_measured {
            json!({"output_tokens": 1, "estimated_output_tokens": null})
        } else {
            json!({"output_tokens": null, "estimated_output_tokens": 1})
        };
        assert_has(&lines(&rig, number + 1)[number], expected);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn false_never_asks() {
    let (upstream, asked) = upstream().await;
    let rig = rig(&[("proxy.ask_for_usage", "false")]);
    let proxy = rig.proxy(&format!("http://{upstream}")).await;
    for count in 1..=2 {
        net::send(proxy, post(CHAT, r#"{"model":"silent","stream":true}"#)).await;
        lines(&rig, count);
    }
    assert_eq!(Vec::from_iter(asked.try_iter()), [false; 2]);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_client_that_leaves_at_the_finish_reason_is_billed_and_a_mute_upstream_is_let_go() {
    let (listener, address) = net::listener().await;
    let rig = rig(&[]);
    let proxy = rig.proxy(&format!("http://{address}")).await;
    for (count, sends_usage) in [(1, false), (2, true)] {
        let (mut client, mut upstream) = Wire::open_stream(proxy, &listener, "m").await;
        upstream.chunk(&[PIECE, FINISH].concat()).await;
        client.read_to(&format!("{FINISH}\r\n")).await;
        drop(client);
        if sends_usage {
            // Without the wait, the proxy could read the usage before it learns that the client has left.
            tokio::time::sleep(std::time::Duration::from_millis(50)).await;
            upstream.chunk(&[USAGE, DONE].concat()).await;
            upstream.chunk("").await;
        } else {
            upstream.read_rest().await;
        }
        let expected = json!({
            "error": null, "input_tokens": sends_usage.then_some(7),
            "estimated_output_tokens": (!sends_usage).then_some(1),
        });
        assert_has(&lines(&rig, count)[count - 1], expected);
    }
}

#[test]
fn a_broken_stream_is_priced_by_what_is_known_as_an_estimate() {
    let rig = rig(&[(
        "plugins.cost.config.prices.m",
        "{ input = 3, cached_input = 0.3, output = 15 }",
    )]);
    let usage =
        json!({"input_tokens": 40_000, "cache_read_input_tokens": 60_000, "output_tokens": 1});
    let start = json!({"type": "message_start", "message": {"type": "message", "usage": usage}});
    let piece = json!({"type": "content_block_delta", "index": 0, "delta": {"type": "text_delta", "text": "x".repeat(40)}});
    let stream = events(&[vec![start], vec![piece; 10]].concat());
    rig.pass(
        post("/v1/messages", r#"{"model":"m","stream":true}"#),
        answer(200, "text/event-stream", stream),
    );
    let expected = json!({
        "error": "incomplete_response", "input_tokens": null, "output_tokens": null, "cost": null,
        "estimated_input_tokens": 100_000, "estimated_cache_read_tokens": 60_000,
        "estimated_output_tokens": 100, "estimated_cost": 0.1395,
    });
    assert_has(&lines(&rig, 1)[0], expected);
}

#[test]
fn a_prompt_is_estimated_from_the_models_other_requests_and_without_its_images() {
    for content in ["false", "true"] {
        let rig = rig(&[("record.content", content)]);
        let request = |bytes: usize, image: usize| {
            let image = json!({"type": "image_url", "image_url": {"url": "A".repeat(image)}});
            let parts = json!([{"type": "text", "text": "x".repeat(bytes)}, image]);
            post(
                CHAT,
                json!({"model": "m", "messages": [{"role": "user", "content": parts}]}).to_string(),
            )
        };
        for bytes in [300, 9000, 1500] {
            let usage = json!({"choices": [], "usage": {"prompt_tokens": 20 + bytes / 3, "completion_tokens": 1}});
            rig.pass(
                request(bytes, 0),
                answer(200, "application/json", usage.to_string()),
            );
        }
        rig.pass(
            request(3_000_000, 500_000),
            answer(200, "text/event-stream", [PIECE, FINISH, DONE].concat()),
        );
        let estimate = lines(&rig, 4)[3]["estimated_input_tokens"]
            .as_f64()
            .unwrap();
        assert!((estimate / 1e6 - 1.0).abs() < 0.01, "{estimate}");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn an_error_inside_the_first_stream_that_is_asked_ends_the_asking() {
    let (listener, upstream) = net::listener().await;
    tokio::spawn(net::serve(listener, None, |request| async {
        let body = request.into_body().collect().await.unwrap().to_bytes();
        let is_asked = String::from_utf8_lossy(&body).contains("stream_options");
        let stream = if is_asked {
            "data: {\"error\":{\"type\":\"unknown_field\"}}\n\n".into()
        } else {
            [PIECE, FINISH, DONE].concat()
        };
        http::Response::new(Full::<Bytes>::from(stream))
    }));
    let rig = rig(&[]);
    let proxy = rig.proxy(&format!("http://{upstream}")).await;
    for (number, error) in [None, Some("unknown_field"), None, None]
        .into_iter()
        .enumerate()
    {
        net::send(proxy, post(CHAT, r#"{"model":"m","stream":true}"#)).await;
        assert_has(&lines(&rig, number + 1)[number], json!({"error": error}));
    }
}

#[test]
fn a_background_stream_that_breaks_is_left_to_its_poll() {
    let rig = rig(&[]);
    let created = json!({"type": "response.created", "response": {"id": "r", "object": "response", "status": "queued"}});
    let stream = events(&[
        created,
        json!({"type": "response.output_text.delta", "delta": "a"}),
    ]);
    let request = r#"{"model":"m","input":"hi","stream":true,"background":true}"#;
    rig.pass(
        post("/v1/responses", request),
        answer(200, "text/event-stream", stream),
    );
    assert_has(
        &lines(&rig, 1)[0],
        json!({"partial_chunks": 1, "estimated_input_tokens": null}),
    );
}
