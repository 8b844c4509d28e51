//! Credentials reach no output and no log, and content only if it is asked for.

mod credentials;
mod failed_plugins;
mod other_tracers;
mod redact;

use bytes::Bytes;
use http::{Request, Response};
use http_body_util::{BodyExt, Full};
use hyper::body::Incoming;
use serde_json::json;

use crate::support::collector::Collector;
use crate::support::process::Process;
use crate::support::{CHAT, PROBE, net, post};

const SECRETS: [&str; 4] = ["dummy-bearer", "dummy-key", "dummy-cookie", "dummy-query"];

/// An error that repeats all of the request.
async fn tattle(request: Request<Incoming>) -> Response<Full<Bytes>> {
    let (head, body) = request.into_parts();
    let body = body.collect().await.unwrap().to_bytes();
    let error = json!({"error": {"message": format!("{} {:?} {body:?}", head.uri, head.headers)}});
    let answer = match head.uri.path() {
        "/v1/messages" => Response::builder()
            .header("content-type", "text/event-stream")
            .body(format!("data: {error}\n\n")),
        _ => Response::builder().status(400).body(error.to_string()),
    };
    answer.unwrap().map(Full::from)
}

/// All that a proxy writes, logs, exports and shows to a plugin that is granted content.
async fn everything(upstream: std::net::SocketAddr, env: &[(&str, &str)]) -> String {
    let collector = Collector::start(&[]).await;
    let (mut process, proxy) = Process::proxy(
        upstream,
        &[
            "--output=waterfall=-",
            "--output=otlp-json=-",
            &format!("--output=otlp-grpc={}", collector.url()),
            "--plugin",
            PROBE,
            "--set=plugins.probe.content=true",
            "--set=plugins.waterfall.config.attributes=true",
        ],
        &[env, &[("SPANLOOM_LOG", "trace")]].concat(),
    );
    let body = json!({"model": "report", "stop": "my stop", "messages": [{"role": "user", "content": "my prompt"}]});
    for path in [CHAT, "/v1/messages", "/other"] {
        let mut request = post(&format!("{path}?key=dummy-query"), body.to_string());
        for (name, value) in [
            ("authorization", "Bearer dummy-bearer"),
            ("x-api-key", "dummy-key"),
            ("cookie", "a=1; id=dummy-cookie"),
        ] {
            request.headers_mut().insert(name, value.parse().unwrap());
        }
        net::send(proxy, request).await;
    }
    let ended = process.stop();
    assert_eq!(collector.spans().len(), 3);
    let all = format!("{}{}{:?}", ended.stdout, ended.stderr, collector.spans());
    assert!(all.contains("probe.seen"));
    assert!(!ended.stderr.contains("my prompt"), "{}", ended.stderr);
    assert_eq!(
        SECRETS.map(|secret| all.contains(secret)),
        [false; 4],
        "{all}"
    );
    all
}

#[tokio::test(flavor = "multi_thread")]
async fn secrets_never_appear_and_prompts_only_on_request() {
    let (listener, upstream) = net::listener().await;
    tokio::spawn(net::serve(listener, None, tattle));
    let plain = everything(upstream, &[]).await;
    assert!(
        !plain.contains("my prompt") && !plain.contains("my stop"),
        "{plain}"
    );

    let full = everything(
        upstream,
        &[("OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT", "true")],
    )
    .await;
    assert!(
        ["my prompt", "my stop", "Bearer [redacted]"]
            .iter()
            .all(|text| full.contains(text)),
        "{full}"
    );

    let (_port, down) = net::closed_port();
    assert!(
        everything(down, &[])
            .await
            .contains("cannot connect to the upstream")
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn a_request_cannot_write_to_the_terminal() {
    let (listener, upstream) = net::listener().await;
    tokio::spawn(net::serve(listener, None, tattle));
    let (mut process, proxy) = Process::proxy(upstream, &["--set=record.content=true"], &[]);
    net::send(
        proxy,
        post(CHAT, json!({"model": "\x1b[2J\u{9b}\r\x07"}).to_string()),
    )
    .await;
    let waterfall = process.stop().stdout;
    assert!(
        waterfall.contains(r"chat \u{1b}[2J\u{9b}\r\u{7}"),
        "{waterfall}"
    );
    assert!(
        !waterfall.contains(|c: char| c.is_control() && c != '\n'),
        "{waterfall:?}"
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn genai_without_content_exports_no_echo_of_a_prompt() {
    let (listener, upstream) = net::listener().await;
    tokio::spawn(net::serve(listener, None, tattle));
    for is_granted in [true, false] {
        let flags = [
            "--output=otlp-json=-",
            "--output=waterfall=-",
            "--set=record.content=true",
            "--set=plugins.genai.config.content=false",
            &format!("--set=plugins.genai.content={is_granted}"),
        ];
        let (mut process, proxy) = Process::proxy(upstream, &flags, &[]);
        let body = json!({"model": "m", "messages": [{"role": "user", "content": "my prompt"}]});
        for path in [CHAT, "/v1/messages"] {
            net::send(proxy, post(path, body.to_string())).await;
        }
        let all = process.stop().stdout;
        assert!(
            !all.contains("my prompt") && all.contains("HTTP 400"),
            "{all}"
        );
    }
}
