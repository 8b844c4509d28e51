//! What a real Triton wrote that is hard to read right: `tests/fixtures/cases/triton`.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use crate::support::process::{Ended, run};
use crate::support::{repository, spans};

const WITH_PROXY: &str = "proxy_and_triton_spans.jsonl";

fn convert(names: &[&str], output: &str) -> Ended {
    let path = |name| {
        repository("tests/fixtures/cases/triton")
            .join(name)
            .display()
            .to_string()
    };
    let (files, output) = (
        Vec::from_iter(names.iter().map(path)),
        format!("--output={output}=-"),
    );
    let mut arguments = vec!["convert", &output];
    arguments.extend(files.iter().map(String::as_str));
    run(&arguments, &[])
}

#[test]
fn a_nan_among_steps_without_data_is_not_blamed_on_the_ensemble() {
    let spans = spans::from_json_lines(&convert(&["fp16_ensemble.json"], "otlp-json").stdout);
    assert_eq!(
        spans[0].under("triton.first_non_finite."),
        json!({"candidates": ["half", "up"], "unread_types": ["FP16"]})
    );
    let shown = convert(&["fp16_ensemble.json"], "waterfall").stdout;
    assert!(
        shown.contains("at half or up, whose FP16 data the trace lacks"),
        "{shown}"
    );
}

#[test]
fn every_request_after_a_broken_record_is_read() {
    let ended = convert(&["native_u8.json"], "otlp-json");
    assert_eq!(ended.code, Some(1));
    assert!(
        ended.stderr.contains("is left out (the first of 2 faults)"),
        "{}",
        ended.stderr
    );
    let spans = spans::from_json_lines(&ended.stdout);
    assert_eq!(
        spans
            .iter()
            .filter(|span| span.name == "InferRequest")
            .count(),
        4
    );
    let named = |name: &str| spans.iter().find(|span| span.name == name).unwrap();
    assert!(
        ["img", "pre", "net"]
            .iter()
            .all(|step| named(step).is_child_of(named("ensimg")))
    );
}

#[test]
fn tritons_own_spans_get_their_durations() {
    let spans = spans::from_json_lines(&convert(&[WITH_PROXY], "otlp-json").stdout);
    let computes: Vec<_> = spans.iter().filter(|span| span.name == "compute").collect();
    assert_eq!(computes.len(), 7);
    for compute in computes {
        let model = spans.iter().find(|span| compute.is_child_of(span)).unwrap();
        let time = |name| {
            model
                .events
                .iter()
                .chain(&compute.events)
                .find(|event| event.0 == name)
                .unwrap()
                .1
        };
        let between = |from, to| (time(to) - time(from)) as f64 / 1e9;
        let expected = json!({
            "queue": between("QUEUE_START", "COMPUTE_START"), "input": between("COMPUTE_START", "COMPUTE_INPUT_END"),
            "infer": between("COMPUTE_INPUT_END", "COMPUTE_OUTPUT_START"), "output": between("COMPUTE_OUTPUT_START", "COMPUTE_END"),
        });
        assert_eq!(model.under("triton.duration."), expected);
    }
}

#[test]
fn ids_from_several_sources_are_unique_and_steps_keep_their_ensemble() {
    let written = convert(
        &["fp16_ensemble.json", WITH_PROXY, "native_u8.json"],
        "triton",
    )
    .stdout;
    let records: Vec<Value> = serde_json::from_str(&written).unwrap();
    let mut headers = BTreeMap::new();
    for header in records
        .iter()
        .filter(|record| record["model_name"].is_string())
    {
        assert_eq!(headers.insert(header["id"].as_u64(), header), None);
    }
    let steps = headers
        .values()
        .filter(|header| header["parent_id"].is_u64());
    assert!(steps.clone().count() >= 11);
    for step in steps {
        let parent = headers[&step["parent_id"].as_u64()];
        assert!(
            parent["model_name"].as_str().unwrap().starts_with("ens")
                && parent["request_id"] == step["request_id"],
            "{step}"
        );
    }
}

#[test]
fn a_request_that_the_proxy_and_triton_both_saw_counts_once() {
    let table = convert(&[WITH_PROXY], "summary").stdout;
    // The proxy learns no version of a request that fails.
    for row in [
        "ens InferRequest 1 ",
        "ens ens 1 ",
        "ens v1 InferRequest 1 ",
        "ens v1 ens 1 ",
        "inst v1 inst 2 ",
        "pre v1 pre 2 ",
    ] {
        let mut lines =
            (table.lines()).map(|line| Vec::from_iter(line.split_whitespace()).join(" "));
        assert!(lines.any(|line| line.starts_with(row)), "{row} in {table}");
    }
    assert_eq!(convert(&[WITH_PROXY], "usage").stdout.lines().count(), 4);
}

#[test]
fn a_request_id_that_breaks_every_header_costs_nothing_else() {
    let rig = crate::support::Rig::new(&[]);
    let file =
        std::fs::read_to_string(repository("tests/fixtures/cases/triton/fp16_ensemble.json"))
            .unwrap();
    let read = |id: &str| {
        let mut converter = spanloom::convert::Converter::new(&rig.host);
        let is_sound = converter.read(file.replace("nan16", id).as_bytes()).is_ok();
        assert_eq!((converter.finish().unwrap(), is_sound), (1, id == "sound"));
        Vec::from_iter(rig.spans().into_iter().map(|span| {
            (
                span.events.len(),
                span.under("triton.first_non_finite."),
                span.name,
            )
        }))
    };
    for id in ["a\"b", "dir\\", r#"{"user":{"id":77}}"#] {
        assert_eq!(read(id), read("sound"), "{id}");
    }
}
