//! Every recording of a real server gives the stored output, apart from ids and times.
//!
//! After a change that is meant to alter an output, run these with `UPDATE_EXPECT=1` and read the
//! difference in `tests/fixtures/snapshots`.

use std::convert::Infallible;
use std::fmt::Write;
use std::path::{Path, PathBuf};

use bytes::Bytes;
use http::{Request, Response};
use http_body::Frame;
use http_body_util::{BodyExt, StreamBody};
use serde_json::{Value, json};

use crate::support::process::Process;
use crate::support::spans::{self, Span};
use crate::support::{files_under, net, repository};

const EVERYTHING: [&str; 3] = [
    "--output=otlp-json=spans.jsonl",
    "--set=outputs.otlp-json.facts=true",
    "--set=record.content=true",
];

#[tokio::test(flavor = "multi_thread")]
async fn exchanges_through_the_proxy() {
    for (snapshot, folder) in [
        ("llama-cpp", "host/recordings/llm"),
        ("ollama", "tests/fixtures/ollama"),
        ("triton-infer", "host/recordings/triton/infer.json"),
        ("vllm", "tests/fixtures/vllm/exchanges"),
    ] {
        let files = files_under(folder);
        let read = |file| serde_json::from_slice(&std::fs::read(file).unwrap()).unwrap();
        let recordings: Vec<Value> = files.iter().map(read).collect();
        let spans = proxied(recordings).await;
        let mut text = String::new();
        for (index, file) in files.iter().enumerate() {
            let is_its_own = |span: &&Span| span.raw["traceId"] == trace_id(index);
            let own: Vec<_> = spans.iter().filter(is_its_own).cloned().collect();
            text += &section(file, &describe(&own, Clock::OfThisRun));
        }
        compare(snapshot, &text);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn the_spans_of_vllm_through_collect() {
    for folder in ["otlp", "otlp-with-proxy"] {
        // Each trace waits for the shutdown, so all of its spans are together.
        let waits = ["--set=collect.wait=10m", "--set=collect.max_wait=10m"];
        let arguments = [&["collect", "--http=0"], &waits[..], &EVERYTHING].concat();
        let mut process = Process::start(&arguments, &[]);
        let address = process.address_after("over HTTP on http://");
        for file in files_under(&format!("tests/fixtures/vllm/{folder}")) {
            let request = Request::post("/v1/traces")
                .header("content-type", "application/x-protobuf")
                .body(std::fs::read(file).unwrap().into());
            assert_eq!(net::send(address, request.unwrap()).await.status(), 200);
        }
        process.stop();
        let mut spans = spans::from_json_lines(&process.file("spans.jsonl"));
        spans.sort_by_key(|span| span.start);
        let text = describe(&spans, Clock::Recorded);
        compare(&format!("vllm-{folder}"), &text);
    }
}

#[test]
fn trace_files_through_convert() {
    let is_trace = |file: &PathBuf| {
        let name = file.file_name().unwrap().to_str().unwrap();
        name.starts_with("trace.json")
            || file.parent().unwrap().ends_with("otlp") && name.ends_with(".json")
    };
    let mut files = files_under("tests/fixtures/triton");
    files.retain(is_trace);
    let carried = [
        "diffusion/diffusers.jsonl",
        "samples.jsonl",
        "triton/ensemble_trace.json",
    ];
    files.extend(carried.map(|name| repository("host/recordings").join(name)));

    let mut texts = [const { String::new() }; 4];
    for file in &files {
        let outputs =
            ["triton", "waterfall", "summary"].map(|kind| format!("--output={kind}={kind}"));
        let mut arguments = vec!["convert", file.to_str().unwrap()];
        arguments.extend(outputs.iter().map(String::as_str).chain(EVERYTHING));
        let mut process = Process::start(&arguments, &[]);
        // Some of Triton's files are not valid JSON, and give the traces before the fault.
        let status = format!("exit {:?}\n", process.wait().code);
        let spans = spans::from_json_lines(&process.file("spans.jsonl"));
        let written = [
            status + &describe(&spans, Clock::Recorded),
            process.file("triton") + "\n",
            without_dates(&process.file("waterfall")),
            process.file("summary"),
        ];
        for (text, written) in texts.iter_mut().zip(written) {
            *text += &section(file, &written);
        }
    }
    for (kind, text) in ["otlp", "triton", "waterfall", "summary"].iter().zip(texts) {
        compare(&format!("convert-{kind}"), &text);
    }
}

/// Where the times of some spans come from.
#[derive(Clone, Copy, PartialEq)]
enum Clock {
    Recorded,
    OfThisRun,
}

/// Replays each exchange in a trace whose id is made from its index.
async fn proxied(recordings: Vec<Value>) -> Vec<Span> {
    let (listener, upstream) = net::listener().await;
    let responses = recordings.clone();
    tokio::spawn(net::serve(listener, None, move |request| {
        let index: usize = request.headers()["x-index"]
            .to_str()
            .unwrap()
            .parse()
            .unwrap();
        let response = responses[index]["response"].clone();
        async move {
            request.into_body().collect().await.unwrap();
            let frame = |chunk: &Value| Ok::<_, Infallible>(Frame::data(bytes(&chunk["text"])));
            let chunks: Vec<_> = response["chunks"]
                .as_array()
                .unwrap()
                .iter()
                .map(frame)
                .collect();
            let mut replayed = Response::new(StreamBody::new(futures_util::stream::iter(chunks)));
            *replayed.status_mut() = response["status"].to_string().parse().unwrap();
            *replayed.headers_mut() = headers(&response);
            replayed
        }
    }));
    let (mut process, proxy) = Process::proxy(upstream, &EVERYTHING, &[]);
    for (index, recording) in recordings.iter().enumerate() {
        let recorded = &recording["request"];
        let mut request = Request::new(bytes(&recorded["body"]).into());
        *request.method_mut() = recorded["method"].as_str().unwrap().parse().unwrap();
        *request.uri_mut() = recorded["path"].as_str().unwrap().parse().unwrap();
        *request.headers_mut() = headers(recorded);
        let parent = format!("00-{}-{:016x}-01", trace_id(index), 1);
        (request.headers_mut()).insert("traceparent", parent.parse().unwrap());
        request.headers_mut().insert("x-index", index.into());
        net::send(proxy, request).await;
    }
    process.stop();
    spans::from_json_lines(&process.file("spans.jsonl"))
}

fn trace_id(index: usize) -> String {
    format!("{:032x}", index + 1)
}

fn bytes(text: &Value) -> Bytes {
    text.as_str().unwrap().to_owned().into()
}

fn headers(message: &Value) -> http::HeaderMap {
    let pairs: Vec<(String, String)> = serde_json::from_value(message["headers"].clone()).unwrap();
    let parsed = |(name, value): (String, String)| (name.parse().unwrap(), value.parse().unwrap());
    let mut headers: http::HeaderMap = pairs.into_iter().map(parsed).collect();
    headers.remove("content-length");
    headers
}

/// One line for each span, and one for a resource where it changes.
fn describe(spans: &[Span], clock: Clock) -> String {
    let (mut text, mut resource) = (String::new(), &Value::Null);
    for span in spans {
        if std::mem::replace(&mut resource, &span.resource) != resource {
            writeln!(text, "resource {}", steady(resource, clock)).unwrap();
        }
        let since_start =
            |time: u64| (clock == Clock::Recorded).then(|| time.wrapping_sub(span.start) as i64);
        let events: Vec<_> = (span.events.iter())
            .map(|(name, time, attributes)| json!([name, since_start(*time), attributes]))
            .collect();
        let parent = spans.iter().find(|other| span.is_child_of(other));
        let mut fields =
            ["kind", "status", "flags", "traceState", "links"].map(|key| span.raw[key].clone());
        if let ([.., Value::Array(links)], Clock::OfThisRun) = (&mut fields, clock) {
            links
                .iter_mut()
                .for_each(|link| link["spanId"] = Value::Null);
        }
        let line = json!([
            span.name,
            parent.map(|parent| &parent.name),
            since_start(span.end),
            fields,
            steady(&span.attributes, clock),
            events,
        ]);
        writeln!(text, "{line}").unwrap();
    }
    text
}

/// The attributes, with `null` for each value that differs from run to run.
fn steady(attributes: &Value, clock: Clock) -> Value {
    let varies = |key: &str| {
        let is_of_this_run = [
            "e2e",
            "time_in_wait",
            "time_to_first",
            "first_chunk",
            "longest_gap",
            "per_output_token",
            "http.time.",
            ".port",
            ".hashes",
            ":client-id",
            "conversation.id",
        ];
        clock == Clock::OfThisRun && is_of_this_run.iter().any(|part| key.contains(part))
    };
    let entries = attributes.as_object().unwrap().iter();
    entries
        .map(|(key, value)| (key.clone(), (!varies(key)).then(|| value.clone())))
        .collect()
}

/// A Triton file may have no wall clock, and then its traces are placed on this machine's.
fn without_dates(waterfall: &str) -> String {
    let lines = waterfall.split_inclusive('\n');
    lines
        .map(|line| line.find("Z  trace ").map_or(line, |at| &line[at + 3..]))
        .collect()
}

fn section(file: &Path, text: &str) -> String {
    let name = file.strip_prefix(repository("")).unwrap();
    format!("== {}\n{text}", name.display())
}

fn compare(snapshot: &str, text: &str) {
    let path = repository(&format!("tests/fixtures/snapshots/{snapshot}.txt"));
    expect_test::expect_file![path].assert_eq(text);
}
