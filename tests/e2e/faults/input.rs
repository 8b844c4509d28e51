//! Requests without end, and input that is huge, deep or damaged.

use http::{Request, Version};
use proptest::prelude::*;
use serde_json::{Value, json};

use super::{ANSWER, upstream};
use crate::support::net::{self, Wire};
use crate::support::process::{Process, run};
use crate::support::{CHAT, Rig, answer, post, repository, seeded, traceparent};

fn nested(open: &str, close: &str) -> String {
    open.repeat(50_000) + "0" + &close.repeat(50_000)
}

#[test]
fn a_million_events_meet_the_default_cap() {
    let rig = Rig::new(&[]);
    let span = rig.host.tracer().request("flood").start();
    (0..1_000_000).for_each(|_| span.add_event("token"));
    span.end();
    let span = rig.span();
    assert_eq!(span["spanloom.partial"], "size");
    assert!(
        (55_000..70_000).contains(&span.events.len()),
        "{}",
        span.events.len()
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn a_stream_that_never_ends_is_marked_and_goes_on() {
    let (rig, (listener, address)) = (
        Rig::new(&[("record.max_trace_age", "2s")]),
        net::listener().await,
    );
    let proxy = rig.proxy(&format!("http://{address}")).await;
    let (mut client, mut upstream) = Wire::open_stream(proxy, &listener, "m").await;

    let span = rig.span();
    assert_eq!(
        (&*span.name, span.under("spanloom.")),
        ("chat m", json!({"partial": "age", "unfinished": true}))
    );
    upstream.chunk("data: later\n\n").await;
    assert!(client.read_to("later").await.ends_with("data: later"));
}

#[tokio::test(flavor = "multi_thread")]
async fn huge_headers_are_refused_or_pass_unread() {
    let rig = Rig::new(&[]);
    let proxy = rig.proxy(&format!("http://{}", upstream().await)).await;
    let many: String = (0..101)
        .map(|number| format!("x-{number}: v\r\n"))
        .collect();
    // The refusal does not wait for the end of the headers.
    for head in [format!("x-big: {}", "v".repeat(256 << 10)), many + "\r\n"] {
        let mut client = Wire::connect(proxy).await;
        client
            .write(&format!("POST {CHAT} HTTP/1.1\r\n{head}"))
            .await;
        assert!(client.read_to("\r\n").await.starts_with("HTTP/1.1 431"));
    }
    for version in [Version::HTTP_11, Version::HTTP_2] {
        let request = Request::post(CHAT)
            .version(version)
            .header("traceparent", traceparent("01"))
            .header("tracestate", "k=v,".repeat(15_000))
            .header("content-type", "x".repeat(60_000));
        let answer = net::send(proxy, request.body("{}".into()).unwrap()).await;
        assert_eq!(answer.body(), ANSWER);
        assert_eq!(rig.span().raw["traceState"], Value::Null);
    }
}

#[test]
fn deep_bodies_pass() {
    let rig = Rig::new(&[("record.content", "true"), ("sampling.level", "tensors")]);
    for deep in [nested("[", "]"), nested(r#"{"content":"#, "}")] {
        let chat = format!(r#"{{"model":"m","messages":[{{"content":{deep}}}],"tools":{deep}}}"#);
        let event = format!("data: {{\"choices\":[{{\"delta\":{deep}}}]}}\n\ndata: [DONE]\n\n");
        let tensor =
            format!(r#"{{"inputs":[{{"name":"a","datatype":"FP32","shape":[1],"data":{deep}}}]}}"#);
        for (path, request, content_type, body) in [
            (CHAT, &chat, "text/event-stream", &event),
            ("/v1/responses", &chat, "application/json", &deep),
            ("/v1/images/generations", &chat, "application/json", &deep),
            ("/v2/models/m/infer", &tensor, "application/json", &tensor),
        ] {
            rig.pass(
                post(path, request.clone()),
                answer(200, content_type, body.clone()),
            );
            assert_eq!(rig.spans()[0]["http.response.status_code"], 200, "{path}");
        }
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn deep_input_is_refused_by_the_listeners_that_read_it() {
    let mut process = Process::start(&["collect", "--http=0", "--admin=0"], &[]);
    let admin = process.address_after("admin routes are on http://");
    let collector = process.address_after("HTTP on http://");
    let wrap = |field: u8, inner: Vec<u8>| {
        let mut bytes = vec![field << 3 | 2];
        prost::encode_length_delimiter(inner.len(), &mut bytes).unwrap();
        [bytes, inner].concat()
    };
    let value = (0..5000).fold(Vec::new(), |value, _| wrap(5, wrap(1, value)));
    let protobuf = [2, 1, 1, 1]
        .into_iter()
        .fold(value, |inner, field| wrap(field, inner));
    let json = nested(r#"{"resourceSpans":["#, "]}").into_bytes();
    for (to, path, content_type, body) in [
        (collector, "/v1/traces", "application/x-protobuf", protobuf),
        (collector, "/v1/traces", "application/json", json),
        (
            admin,
            "/v2/trace/setting",
            "application/json",
            b"[".repeat(60_000),
        ),
    ] {
        let request = Request::post(path).header("content-type", content_type);
        assert_eq!(
            net::send(to, request.body(body.into()).unwrap())
                .await
                .status(),
            400,
            "{path}"
        );
    }
    process.stop();
}

#[test]
fn deep_files_and_settings_are_refused() {
    let folder = tempfile::tempdir().unwrap();
    let file = |name: &str, text: String| {
        std::fs::write(folder.path().join(name), text).unwrap();
        folder.path().join(name).display().to_string()
    };
    let dotted = "a.".repeat(50_000);
    for arguments in [
        ["convert", &file("deep.json", nested("[", "]"))],
        [
            "demo",
            &format!(
                "--config={}",
                file("a.toml", format!("a = {}", nested("[", "]")))
            ),
        ],
        [
            "demo",
            &format!(
                "--config={}",
                file("b.toml", format!("resource.{dotted}a = 1"))
            ),
        ],
        ["demo", &format!("--set=resource.{dotted}a=1")],
        [
            "demo",
            &format!("--set=plugins.genai.config.a={}", nested("[", "]")),
        ],
    ] {
        let ended = run(&arguments, &[]);
        assert_eq!(
            ended.code,
            Some(1),
            "{:.60}: {:.300}",
            arguments[1],
            ended.stderr
        );
        assert!(ended.stderr.contains("error: "));
    }
}

/// A reader that panics on a worker costs a trace its facts, and marks it as truncated.
#[test]
fn damaged_recordings_pass_and_trip_no_reader_or_plugin() {
    let rig = Rig::new(&[("record.content", "true"), ("sampling.level", "tensors")]);
    let files = std::fs::read_dir(repository("host/recordings/llm")).unwrap();
    let mut files: Vec<_> = files.map(|file| file.unwrap().path()).collect();
    files.sort();
    files.push(repository("host/recordings/triton/infer.json"));
    let read = |path| serde_json::from_slice::<Value>(&std::fs::read(path).unwrap()).unwrap();
    let recordings = prop::sample::select(files.iter().map(read).collect::<Vec<_>>());
    // A whole value is replaced with one of another type or size, or a few bytes with noise.
    let words = [
        "null",
        "-1",
        "1e999",
        "18446744073709551615",
        "[]",
        "{}",
        "[[],{}]",
        "\"\"",
        "\"é\\ud800\"",
        "NaN",
        "\n\n",
        "\"",
    ];
    let edits = prop::collection::vec(
        (
            any::<prop::sample::Index>(),
            prop::sample::select(words.to_vec()),
        ),
        0..4,
    );
    let damage = |text: String, edits: Vec<(prop::sample::Index, &str)>| {
        let mut bytes = text.into_bytes();
        for (at, word) in edits {
            let at = at.index(bytes.len() + 1);
            let start =
                (bytes[..at].iter().rposition(|&byte| byte == b':')).map_or(at, |colon| colon + 1);
            let length = bytes[start..].iter().position(|byte| b",}".contains(byte));
            bytes.splice(start..start + length.unwrap_or(0), word.bytes());
        }
        bytes
    };
    let check = |(recording, asked, answered): (Value, _, _)| {
        let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
        let (request, response) = (&recording["request"], &recording["response"]);
        let body: String = (response["chunks"].as_array().unwrap().iter())
            .map(|chunk| text(&chunk["text"]))
            .collect();
        let is_stream = body.starts_with("data:") || body.starts_with("event:");
        rig.pass(
            post(
                &text(&request["path"]),
                damage(text(&request["body"]), asked),
            ),
            answer(
                response["status"].as_u64().unwrap() as u16,
                if is_stream {
                    "text/event-stream"
                } else {
                    "application/json"
                },
                damage(body, answered),
            ),
        );
        let spans = rig.spans();
        prop_assert!(
            spans[0]["spanloom.truncated"].is_null()
                && spans[0]["spanloom.failed_plugins"].is_null()
        );
        Ok(())
    };
    seeded(600)
        .run(&(recordings, edits.clone(), edits), check)
        .unwrap();
}
