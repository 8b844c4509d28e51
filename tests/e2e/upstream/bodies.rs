//! A request's body is not held for as long as its response streams.

use futures_util::future::join_all;
use serde_json::{Value, json};

use super::{proxied, soon};
use crate::support::net::{STREAM_HEAD, Wire};
use crate::support::{CHAT, Rig, eventually};

fn with_image(bytes: usize) -> String {
    let url = format!("data:image/png;base64,{}", "A".repeat(bytes));
    let content = json!([{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": "what is it?"}]);
    json!({"messages": [{"role": "user", "content": content}], "model": "m", "seed": 7}).to_string()
}

/// Opens a stream, and leaves it open.
async fn open(
    proxy: std::net::SocketAddr,
    listener: &tokio::net::TcpListener,
    path: &str,
    body: &str,
) -> (Wire, Wire) {
    let mut client = Wire::connect(proxy).await;
    let upstream = async {
        let mut upstream = Wire::accept(listener).await;
        upstream.read_to("\r\n\r\n").await;
        upstream.skip(body.len()).await;
        upstream.write(STREAM_HEAD).await;
        upstream
    };
    let asking = async {
        client.post(path, "", body).await;
        client.read_to("\r\n\r\n").await;
    };
    let ((), upstream) = tokio::join!(asking, upstream);
    (client, upstream)
}

/// Waits until the worker has done all that it was given so far.
fn wait_for_worker(rig: &Rig) {
    let before = rig.host.stats().outputs[0].accepted;
    rig.host.tracer().request("marker").start().end();
    eventually("the marker passes", || {
        rig.host.stats().outputs[0].accepted > before
    });
}

#[tokio::test(flavor = "multi_thread")]
async fn two_hundred_streams_with_an_image_each_keep_their_model() {
    // Far less than the uploads that are under way together.
    let (rig, proxy, listener) = proxied(&[("http.max_buffered_size", "4MiB")]).await;
    let body = with_image(2 << 20);
    drop(
        soon(join_all(
            (0..200).map(|_| open(proxy, &listener, CHAT, &body)),
        ))
        .await,
    );
    let spans = rig.spans();
    assert_eq!(
        spans.iter().filter(|span| span.name == "chat m").count(),
        200
    );
    assert!(rig.host.stats().unread_request_bodies.is_empty());
}

#[tokio::test(flavor = "multi_thread")]
async fn a_large_body_is_freed_while_its_response_streams_and_its_facts_stay() {
    let numbers = vec![12_345; 50_000];
    let tensor = json!({"name": "a", "datatype": "INT32", "shape": [50_000], "data": numbers});
    for (path, body, attribute, expected) in [
        (
            CHAT,
            with_image(1 << 20),
            "gen_ai.input.messages",
            "what is it?",
        ),
        (
            "/v1/completions",
            json!({"prompt": numbers, "model": "m"}).to_string(),
            "gen_ai.request.model",
            "m",
        ),
        (
            "/v2/models/m/infer",
            json!({"inputs": [tensor], "id": "mine"}).to_string(),
            "triton.request_id",
            "mine",
        ),
    ] {
        let settings = [
            ("http.max_buffered_size", "1MiB"),
            ("record.content", "true"),
        ];
        let (rig, proxy, listener) = proxied(&settings).await;
        let mut streams = Vec::new();
        for _ in 0..10 {
            streams.push(open(proxy, &listener, path, &body).await);
            wait_for_worker(&rig);
        }
        drop(streams);
        let has_it = |value: &Value| value.as_str().is_some_and(|text| text.contains(expected));
        assert_eq!(
            rig.spans()
                .iter()
                .filter(|span| has_it(&span[attribute]))
                .count(),
            10,
            "{path}"
        );
    }
}
