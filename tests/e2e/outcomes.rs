//! However a request ends, it has one span, and the span is true.

use http::Request;
use http_body_util::Full;
use serde_json::{Value, json};

use crate::support::net::{self, STREAM_HEAD, Wire};
use crate::support::{CHAT, Rig, post};

const ASKED: &str = r#"{"model":"m","stream":true}"#;
const TOKEN: &str = "data: {\"choices\":[{\"delta\":{\"content\":\"a\"}}],\"usage\":{\"prompt_tokens\":5,\"completion_tokens\":1}}\n\n";

/// The client's and the upstream's ends of a request that has arrived.
async fn connected(rig: &Rig, path: &str) -> (Wire, Wire) {
    let (listener, address) = net::listener().await;
    let mut client = Wire::connect(rig.proxy(&format!("http://{address}")).await).await;
    client.post(path, "", ASKED).await;
    let mut upstream = Wire::accept(&listener).await;
    upstream.read_to(ASKED).await;
    (client, upstream)
}

/// The same, after one token of the answer.
async fn streaming(rig: &Rig) -> (Wire, Wire) {
    let (mut client, mut upstream) = connected(rig, CHAT).await;
    upstream.write(STREAM_HEAD).await;
    upstream.chunk(TOKEN).await;
    client.read_to(TOKEN).await;
    (client, upstream)
}

#[track_caller]
fn assert_failed(rig: &Rig, kind: &str, status: Value) {
    let span = rig.span();
    assert_eq!((&*span.name, span.error()), ("chat m", Some(kind)));
    assert_eq!(
        (
            &span["http.response.status_code"],
            span.under("gen_ai.usage.")
        ),
        (&status, json!({}))
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn a_status_is_an_error_by_the_conventions_of_its_route() {
    let rig = Rig::new(&[]);
    for (path, status, error) in [
        (CHAT, 200, None),
        (CHAT, 429, Some("429")),
        (CHAT, 503, Some("503")),
        ("/other", 404, None),
        ("/other", 500, Some("500")),
    ] {
        let (mut client, mut upstream) = connected(&rig, path).await;
        upstream
            .write(&format!(
                "HTTP/1.1 {status} X\r\nContent-Length: 2\r\n\r\n{{}}"
            ))
            .await;
        assert!(
            client
                .read_to("{}")
                .await
                .starts_with(&format!("HTTP/1.1 {status} X"))
        );
        let span = rig.span();
        assert_eq!(
            (span.error(), &span["http.response.status_code"]),
            (error, &json!(status))
        );
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn an_answer_without_a_body_is_complete() {
    let (rig, (listener, address)) = (Rig::new(&[]), net::listener().await);
    let proxy = rig.proxy(&format!("http://{address}")).await;
    let client = tokio::spawn(net::send(
        proxy,
        Request::head("/file").body(Full::default()).unwrap(),
    ));
    let mut upstream = Wire::accept(&listener).await;
    upstream.read_to("\r\n\r\n").await;
    upstream
        .write("HTTP/1.1 200 OK\r\nContent-Length: 9\r\n\r\n")
        .await;
    assert_eq!(client.await.unwrap().headers()["content-length"], "9");
    assert_eq!(rig.span().error(), None);
}

#[tokio::test(flavor = "multi_thread")]
async fn an_error_event_under_200_fails_the_span() {
    let rig = Rig::new(&[]);
    let (mut client, mut upstream) = streaming(&rig).await;
    upstream
        .chunk("data: {\"error\":{\"type\":\"server_error\",\"message\":\"out of memory\"}}\n\n")
        .await;
    upstream.chunk("").await;
    assert!(client.read_to("0\r\n\r\n").await.contains("out of memory"));
    assert_failed(&rig, "server_error", json!(200));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_stream_that_breaks_off_breaks_off_for_the_client_too() {
    let rig = Rig::new(&[]);
    let (mut client, mut upstream) = streaming(&rig).await;
    upstream.chunk("data: {\"cho").await;
    drop(upstream);
    assert_eq!(client.read_rest().await, "\r\nB\r\ndata: {\"cho\r\n");
    assert_failed(&rig, "incomplete_response", json!(200));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_stream_that_ends_early_and_cleanly_is_cut_short_all_the_same() {
    let rig = Rig::new(&[]);
    let (mut client, mut upstream) = streaming(&rig).await;
    upstream.chunk("").await;
    client.read_to("0\r\n\r\n").await;
    assert_failed(&rig, "incomplete_response", json!(200));
}

#[tokio::test(flavor = "multi_thread")]
async fn an_upstream_that_is_down_is_a_502_in_json() {
    let (rig, (_port, address)) = (Rig::new(&[]), net::closed_port());
    let answer = net::send(
        rig.proxy(&format!("http://{address}")).await,
        post(CHAT, ASKED),
    )
    .await;
    assert_eq!(
        (answer.status().as_u16(), &answer.headers()["content-type"]),
        (502, &"application/json".parse().unwrap())
    );
    let error = &serde_json::from_slice::<Value>(answer.body()).unwrap()["error"];
    assert_eq!(error["type"], "upstream_unreachable");
    assert!(
        error["message"].as_str().unwrap().contains("refused"),
        "{error}"
    );
    assert_failed(&rig, "upstream_unreachable", json!(502));

    let (mut client, upstream) = connected(&rig, CHAT).await;
    drop(upstream);
    assert!(client.read_to("}}").await.starts_with("HTTP/1.1 502"));
    assert_failed(&rig, "upstream_failed", json!(502));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_client_that_leaves_cancels_the_upstream_request() {
    let rig = Rig::new(&[]);
    let (client, mut upstream) = connected(&rig, CHAT).await;
    drop(client);
    assert_eq!(upstream.read_rest().await, "");
    assert_failed(&rig, "cancelled", Value::Null);

    let (client, mut upstream) = streaming(&rig).await;
    drop(client);
    assert_eq!(upstream.read_rest().await, "");
    assert_failed(&rig, "cancelled", json!(200));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_client_that_leaves_during_its_request_is_not_the_upstreams_fault() {
    let (rig, (listener, address)) = (Rig::new(&[]), net::listener().await);
    let mut client = Wire::connect(rig.proxy(&format!("http://{address}")).await).await;
    client
        .write(&format!(
            "POST {CHAT} HTTP/1.1\r\nHost: h\r\nContent-Length: 99\r\n\r\n{{"
        ))
        .await;
    let mut upstream = Wire::accept(&listener).await;
    upstream.read_to("{").await;
    drop(client);
    assert_eq!(upstream.read_rest().await, "");
    let span = rig.span();
    assert_eq!(
        (span.error(), &span["spanloom.request_body"]),
        (Some("cancelled"), &json!("incomplete"))
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn a_client_that_leaves_after_the_last_event_got_its_answer() {
    let rig = Rig::new(&[]);
    let (mut client, mut upstream) = streaming(&rig).await;
    upstream.chunk("data: [DONE]\n\n").await;
    client.read_to("[DONE]").await;
    drop(client);
    let span = rig.span();
    assert_eq!(
        (span.error(), &span["gen_ai.usage.input_tokens"]),
        (None, &json!(5))
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn a_stream_that_is_open_at_shutdown_is_partial_and_goes_on() {
    let rig = Rig::new(&[]);
    let (mut client, mut upstream) = streaming(&rig).await;
    rig.host.shutdown(crate::support::PATIENCE).unwrap();
    let span = rig.span();
    assert_eq!(
        (&*span.name, span.error(), span.under("gen_ai.usage.")),
        ("chat m", None, json!({}))
    );
    assert_eq!(
        span.under("spanloom."),
        json!({"partial": "shutdown", "unfinished": true})
    );
    upstream.chunk(TOKEN).await;
    client.read_to(TOKEN).await;
}
