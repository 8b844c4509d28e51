//! `spanloom convert`.

use std::path::Path;

use serde_json::{Value, json};
use spanloom::convert::{ConvertError, Converter};

use super::tensors::{cases, tensors, tracing_tensors};
use super::{fixture, json};
use crate::support::collector::Collector;
use crate::support::process::{Ended, run};
use crate::support::spans::{self, Span};
use crate::support::{Rig, builder};

const BOOT: &str = "--boot-time=2026-01-01T00:00:00Z";

fn convert(file: &Path, flags: &[&str]) -> Ended {
    run(&[&["convert", file.to_str().unwrap()], flags].concat(), &[])
}

fn converted(file: &Path, output: &str) -> String {
    let ended = convert(file, &[BOOT, &format!("--output={output}=-")]);
    assert_eq!(ended.code, Some(0), "{}", ended.stderr);
    ended.stdout
}

fn in_any_order(records: &str) -> Vec<String> {
    let mut records: Vec<_> = serde_json::from_str::<Vec<Value>>(records)
        .unwrap()
        .iter()
        .map(Value::to_string)
        .collect();
    records.sort();
    records
}

fn read(rig: &Rig, input: &[u8]) -> Result<(), ConvertError> {
    let mut converter = Converter::new(&rig.host);
    let result = converter.read(input);
    converter.finish().unwrap();
    result
}

#[test]
fn tritons_files_convert_to_the_same_records() {
    for name in [
        "timestamps/single_http",
        "timestamps/single_grpc",
        "timestamps/ensemble",
        "tensors/ensemble",
        "tensors/only_tensors_level",
    ] {
        let file = fixture(name).join("trace.json");
        assert_eq!(
            in_any_order(&converted(&file, "triton")),
            in_any_order(&std::fs::read_to_string(&file).unwrap()),
            "{name}"
        );
    }
}

/// Each span's path from the root, kind, events and Triton's attributes, less the values that
/// differ from run to run.
fn outline(spans: &[Span]) -> Vec<String> {
    let parent = |span: &&Span| spans.iter().find(|parent| span.is_child_of(parent));
    let line = |span| {
        let path: Vec<_> = std::iter::successors(Some(span), parent)
            .map(|span: &Span| &span.name)
            .collect();
        let caller = parent(&span).and_then(|parent| parent["triton.trace_id"].as_i64());
        let has_caller = span["triton.trace_parent_id"]
            .as_i64()
            .map(|id| id == caller.unwrap_or(0));
        let named = ["model_name", "model_version", "request_id"]
            .map(|key| &span[&*format!("triton.{key}")]);
        format!(
            "{path:?} {} {:?} {named:?} {} {has_caller:?}",
            span.raw["kind"],
            span.event_names(),
            span["triton.trace_id"].is_i64()
        )
    };
    let mut lines: Vec<_> = spans.iter().map(line).collect();
    lines.sort();
    lines
}

#[test]
fn tritons_files_convert_to_the_spans_that_triton_exports() {
    for name in ["single_http", "single_grpc", "ensemble"] {
        let mut ours = spans::from_json_lines(&converted(
            &fixture(&format!("timestamps/{name}/trace.json")),
            "otlp-json",
        ));
        let first = ours[0].raw["traceId"].clone();
        ours.retain(|span| span.raw["traceId"] == first);
        let theirs = spans::from_request(&json(&fixture(&format!("otlp/{name}.json"))));
        assert_eq!(outline(&ours), outline(&theirs), "{name}");
    }
}

#[test]
fn otlp_json_passes_through_whole_and_becomes_a_triton_file() {
    for name in [
        "ensemble",
        "model_error",
        "single_grpc",
        "single_http",
        "traceparent",
    ] {
        let file = fixture(&format!("otlp/{name}.json"));
        let essence = |mut spans: Vec<Span>| {
            spans.sort_by_key(|span| span.start);
            for span in &mut spans {
                let attributes = span.attributes.as_object_mut().unwrap();
                attributes.retain(|key, _| !key.starts_with("triton.duration."));
            }
            let essence = |s: &Span| {
                json!([
                    s.name,
                    s.start,
                    s.end,
                    s.attributes,
                    s.events,
                    s.resource,
                    s.raw["spanId"],
                    s.raw["traceId"]
                ])
            };
            spans.iter().map(essence).collect::<Vec<_>>()
        };
        assert_eq!(
            essence(spans::from_json_lines(&converted(&file, "otlp-json"))),
            essence(spans::from_request(&json(&file)))
        );
    }
    let records = converted(&fixture("otlp/ensemble.json"), "triton");
    assert!(
        records.contains(
            r#"{"id":4,"model_name":"simple","model_version":1,"request_id":"e-1","parent_id":3}"#
        ),
        "{records}"
    );
    assert_eq!(in_any_order(&records).len(), 3 + 22);
}

#[test]
fn our_own_files_read_back_unchanged() {
    let first = tracing_tensors(&[]);
    let span = first
        .host
        .tracer()
        .request("r")
        .parent(spanloom::SpanContext::parse(
            &crate::support::traceparent("01"),
            Some("a=1"),
        ))
        .start();
    span.inference("m").version(1);
    span.add_link(span.context().unwrap());
    span.record_error("e", "why");
    for (dtype, shape, data) in cases() {
        span.add_tensor(
            spanloom::inference::TensorRole::BackendInput,
            "T",
            dtype,
            &shape,
            &data,
        );
    }
    span.end();
    let written = tensors(&first);

    let second = tracing_tensors(&[]);
    read(&second, first.file("trace.json").as_bytes()).unwrap();
    assert!(tensors(&second) == written);
    let third = Rig::new(&[]);
    read(&third, first.file("spans.jsonl").as_bytes()).unwrap();
    assert_eq!(third.file("spans.jsonl"), first.file("spans.jsonl"));
}

#[test]
fn a_file_as_people_have_it_reads_like_a_clean_one() {
    let (folder, clean) = (
        tempfile::tempdir().unwrap(),
        fixture("timestamps/ensemble/trace.json"),
    );
    let (text, expected) = (
        std::fs::read_to_string(&clean).unwrap(),
        converted(&clean, "otlp-json"),
    );
    assert!(
        expected.contains("\"startTimeUnixNano\":\"1767226005073899698\""),
        "{expected}"
    );
    let pretty = serde_json::to_string_pretty(&json(&clean)).unwrap();
    let open = text.trim_end().strip_suffix(']').unwrap();
    for variant in [
        format!("\u{feff}{}\r\n", pretty.replace('\n', "\r\n")),
        open.into(),
        format!("{open},\n"),
    ] {
        let file = folder.path().join("variant.json");
        std::fs::write(&file, variant).unwrap();
        assert_eq!(converted(&file, "otlp-json"), expected);
    }
}

#[test]
fn without_a_boot_time_the_last_timestamp_is_when_the_file_was_changed() {
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("trace.json");
    std::fs::copy(fixture("timestamps/single_http/trace.json"), &file).unwrap();
    let changed = std::time::UNIX_EPOCH + std::time::Duration::from_secs(1_700_000_000);
    std::fs::File::options()
        .write(true)
        .open(&file)
        .unwrap()
        .set_modified(changed)
        .unwrap();
    let spans = spans::from_json_lines(&convert(&file, &["--output=otlp-json=-"]).stdout);
    assert_eq!(
        spans.iter().map(|span| span.end).max(),
        Some(1_700_000_000_000_000_000)
    );
}

#[test]
fn a_rotated_set_is_read_in_order_and_its_faults_are_named() {
    let ended = convert(
        &fixture("tensors/dtypes/trace.json"),
        &["--output=triton=-"],
    );
    assert_eq!(ended.code, Some(1));
    let faults: Vec<_> = ended
        .stderr
        .lines()
        .filter_map(|line| {
            line.split_once("dtypes/trace.json.")?
                .1
                .split_once(": line ")
        })
        .collect();
    assert_eq!(
        faults.iter().map(|fault| fault.0).collect::<Vec<_>>(),
        ["1", "6", "15", "16", "18"],
        "{}",
        ended.stderr
    );
    assert!(
        ended
            .stderr
            .contains("trace.json.1: line 1, column 415: invalid JSON"),
        "{}",
        ended.stderr
    );

    assert_eq!(
        std::fs::read(fixture("tensors/dtypes/trace.json.1")).unwrap()[414],
        0
    );

    // Every sound record is kept.
    let records: Vec<Value> = serde_json::from_str(&ended.stdout).unwrap();
    let ids: Vec<_> = records
        .iter()
        .filter(|record| record["model_name"] == "dtypes")
        .map(|record| record["id"].as_u64().unwrap())
        .collect();
    assert_eq!(ids, Vec::from_iter(1..=20));
    let output = |id| {
        &records
            .iter()
            .find(|record| record["id"] == id && record["activity"] == "TENSOR_BACKEND_OUTPUT")
            .unwrap()["tensor"]
    };
    assert_eq!(output(3)["data"], "65,66,67");
    assert_eq!(
        [&output(11)["data"], &output(11)["problem"]],
        ["", "unknown"]
    );
    assert_eq!(
        (&output(20)["data"], &output(20)["problem"]),
        (&json!(""), &Value::Null)
    );
}

#[test]
fn a_file_that_powershell_saved_as_utf_16_reads_like_a_clean_one() {
    let rig = Rig::new(&[]);
    let text = "\u{feff}[{\"id\":1,\"model_name\":\"modèle\"}]\r\n";
    let little = Vec::from_iter(text.encode_utf16().flat_map(u16::to_le_bytes));
    let big = Vec::from_iter(text.encode_utf16().flat_map(u16::to_be_bytes));
    for file in [little, big, text.into()] {
        let mut converter = spanloom::convert::Converter::new(&rig.host);
        converter.read(&*file).unwrap();
        converter.finish().unwrap();
        assert_eq!(rig.spans()[1].name, "modèle");
    }
}

#[test]
fn wrong_input_is_refused_with_its_place_and_a_fix() {
    let rig = Rig::new(&[]);
    let deep = format!(r#"{{"a":{}"#, "[".repeat(100_000));
    for (input, expected) in [
        (
            &b"hello"[..],
            "line 1, column 1: expected a record of a Triton trace file",
        ),
        (b"\x1f\x8b", "line 1, column 1: unexpected end of file"),
        (
            b"PK\x03\x04",
            "line 1, column 1: expected a record of a Triton trace file",
        ),
        (br#"{"resourceMetrics":[]}"#, "it is OTLP metrics"),
        (br#"{"data":[{"traceID":"a"}]}"#, "it is Jaeger's JSON"),
        (br#"[{"id":"a","localEndpoint":{}}]"#, "it is Zipkin's JSON"),
        (
            b"[\n {\"name\":1}]",
            "line 2, column 2: this is neither a record of Triton's nor an OTLP request",
        ),
        (
            b"[{\"id\":1,\"model_na",
            "line 1, column 19: the input ends in the middle of a record",
        ),
        (
            br#"{"resourceSpans":[{"scopeSpans":[{"spans":[{}]}]}]}"#,
            "line 1, column 44: a span needs a trace id",
        ),
        (deep.as_bytes(), "invalid JSON: recursion limit exceeded"),
    ] {
        let error = read(&rig, input).unwrap_err().to_string();
        assert!(error.contains(expected), "{error}");
    }
    assert!(read(&rig, b"").is_ok() && read(&rig, b" [] {} ").is_ok() && rig.spans().is_empty());

    let file = fixture("timestamps/ensemble/trace.json");
    let onto_itself = convert(&file, &[&format!("--output=triton={}", file.display())]);
    assert!(
        onto_itself
            .stderr
            .contains("is both an input and an output"),
        "{}",
        onto_itself.stderr
    );
}

#[test]
fn damaged_input_never_panics_or_fails_a_plugin() {
    let (rig, mut random) = (tracing_tensors(&[]), fastrand::Rng::with_seed(5));
    for name in ["tensors/ensemble/trace.json", "otlp/ensemble.json"].repeat(100) {
        let mut bytes = std::fs::read(fixture(name)).unwrap();
        for _ in 0..3 {
            let at = random.usize(..bytes.len());
            bytes[at] = if bytes[at].is_ascii_digit() {
                random.u8(b'0'..=b'9')
            } else {
                *random.choice(b"{}[]\",:-0e").unwrap()
            };
        }
        drop(read(&rig, &bytes));
    }
    assert!(
        !tensors(&rig).is_empty()
            && rig
                .host
                .stats()
                .plugins
                .iter()
                .all(|plugin| plugin.failures == 0)
    );
}

/// A Triton file without end, which notes how far the outputs were behind each time it was read.
struct Endless<'a>(&'a spanloom::Host, u64, u64, std::collections::VecDeque<u8>);

impl std::io::Read for Endless<'_> {
    fn read(&mut self, bytes: &mut [u8]) -> std::io::Result<usize> {
        let Self(host, id, most_behind, unread) = self;
        *most_behind = (*id - host.stats().outputs[0].delivered).max(*most_behind);
        if unread.is_empty() && *id < 8000 {
            *id += 1;
            unread.extend(format!(r#"{{"id":{id},"model_name":"m","model_version":1}},"#).bytes());
        }
        unread.read(bytes)
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_long_file_streams_to_a_collector_through_a_short_queue_and_loses_nothing() {
    let collector = Collector::start(&[]).await;
    let settings = [
        ("outputs.otlp-grpc.max_queue_traces", "500"),
        ("plugins.triton.enabled", "false"),
    ];
    let host = builder(&settings)
        .output("otlp-grpc", collector.url())
        .build()
        .unwrap();
    let (mut converter, mut input) = (Converter::new(&host), Endless(&host, 0, 0, [].into()));
    converter.read(&mut input).unwrap();
    assert_eq!(
        (
            converter.finish().unwrap(),
            collector.received.lock().spans.len()
        ),
        (8000, 16_000)
    );
    assert!(input.2 < 4096 + 2 * 500, "{}", input.2);
}

#[test]
fn keep_rules_filter_and_the_summary_counts() {
    let file = fixture("timestamps/single_http/trace.json");
    let summary = converted(&file, "summary");
    let row: Vec<_> = summary
        .lines()
        .find(|line| line.contains("compute"))
        .unwrap()
        .split_whitespace()
        .collect();
    assert_eq!(
        row,
        [
            "simple", "v1", "compute", "2", "0", "371.8", "µs", "52.9", "ms", "-", "-"
        ],
        "{summary}"
    );
    let slow = convert(
        &file,
        &[
            "--output=summary=-",
            "--set=sampling.keep.slower_than=10ms",
            "--set=sampling.rate=1000",
        ],
    );
    assert!(slow.stdout.starts_with("1 trace\n"), "{}", slow.stdout);
}
