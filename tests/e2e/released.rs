//! What users wrote against commit aa8b4e4, and what they stored with it, still works.

use std::path::PathBuf;

use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use crate::support::process::Process;
use crate::support::repository;
use crate::support::spans::{self, Span};

#[rustfmt::skip]
#[allow(warnings, unsafe_code, clippy::all, clippy::restriction, reason = "it is never edited")]
#[path = "../fixtures/program.rs"]
mod program;

fn fixture(name: &str) -> PathBuf {
    repository("tests/fixtures/release-aa8b4e4").join(name)
}

fn stored(name: &str) -> String {
    std::fs::read_to_string(fixture(name)).unwrap()
}

/// Converts a stored file, and returns what an output of this kind wrote.
fn converted(name: &str, kind: &str) -> String {
    let (file, output) = (fixture(name), format!("--output={kind}=out"));
    let arguments = ["convert", file.to_str().unwrap(), &output];
    let mut process = Process::start(&arguments, &[]);
    let ended = process.wait();
    assert_eq!(ended.code, Some(0), "{}", ended.stderr);
    process.file("out")
}

#[test]
fn the_fixtures_are_as_they_were_released() {
    let sums = stored("SHA256SUMS");
    assert_eq!(
        format!("{:x}", Sha256::digest(&sums)),
        "07f1f216a3266907584bca6e70b3000dc484bd9e436176c95138df127375b435"
    );
    for line in sums.lines() {
        let (sum, name) = line.split_once("  ").unwrap();
        let found = Sha256::digest(std::fs::read(fixture(name)).unwrap());
        assert_eq!(format!("{found:x}"), sum, "{name} has changed");
    }
}

#[test]
fn its_settings_and_plugins_trace_the_demo_as_they_did() {
    // The settings put the outputs beside themselves.
    let folder = tempfile::tempdir().unwrap();
    let settings = folder.path().join("spanloom.toml");
    std::fs::copy(fixture("spanloom.toml"), &settings).unwrap();
    std::os::unix::fs::symlink(fixture("plugins"), folder.path().join("plugins")).unwrap();
    let config = format!("--config={}", settings.display());
    let ended = Process::start(&["demo", &config], &[]).wait();
    assert!(
        ended.code == Some(0) && !ended.stderr.contains("WARN"),
        "{}",
        ended.stderr
    );

    // A later release may record more, and the demo may replay more.
    let written = |name| std::fs::read_to_string(folder.path().join(name)).unwrap();
    let now = spans::from_json_lines(&written("spans.jsonl"));
    for then in spans::from_json_lines(&stored("traces/spans.jsonl")) {
        let keys = || then.attributes.as_object().unwrap().keys();
        let is_alike = |span: &Span| {
            span.name == then.name
                && span.under("gen_ai.usage.") == then.under("gen_ai.usage.")
                && span.event_names() == then.event_names()
                && keys().all(|key| !span[key].is_null())
        };
        assert!(now.iter().any(is_alike), "nothing is like {then:#?}");
    }
    assert!(written("triton.json").contains(r#""data":"1,8,-2""#));
    assert!(written("waterfall.txt").contains("first NaN or infinity: output OUT of log"));
    assert!(written("summary.txt").contains("chat smollm2-135m-instruct"));
}

#[test]
fn its_otlp_json_opens_whole() {
    let now = spans::from_json_lines(&converted("traces/spans.jsonl", "otlp-json"));
    let then = spans::from_json_lines(&stored("traces/spans.jsonl"));
    assert_eq!(now.len(), then.len());
    let essence = |span: &Span| {
        let fields = ["traceId", "parentSpanId", "kind", "status"].map(|key| &span.raw[key]);
        json!([
            span.name,
            span.start,
            span.end,
            span.events,
            span.resource,
            fields
        ])
    };
    for then in then {
        let same_id = |span: &&Span| span.raw["spanId"] == then.raw["spanId"];
        let span = now.iter().find(same_id).unwrap();
        assert_eq!(essence(span), essence(&then));
        for (key, value) in then.attributes.as_object().unwrap() {
            // Facts are read back as facts, and the provider is the settings' to name.
            if !key.starts_with("spanloom.fact.") && key != "gen_ai.provider.name" {
                assert_eq!(&span[key], value, "{key} of {}", span.name);
            }
        }
    }
}

#[test]
fn its_triton_files_open_whole() {
    // Timestamps of one moment may change places.
    let records = |texts: &[String]| {
        let records = texts
            .iter()
            .flat_map(|text| serde_json::from_str::<Vec<Value>>(text).unwrap());
        let mut records: Vec<_> = records.map(|record| record.to_string()).collect();
        records.sort();
        records
    };
    let rotated = ["traces/rotated.json.0", "traces/rotated.json.1"];
    for (name, files) in [
        ("traces/triton.json", &["traces/triton.json"][..]),
        ("traces/rotated.json", &rotated),
    ] {
        let then: Vec<_> = files.iter().map(|file| stored(file)).collect();
        // That release wrote four ids twice. The second request of each gets a substitute.
        let substitutes = (1_000_000_000_001_u64..).zip(["4", "5", "6", "1"]);
        let now = substitutes.fold(converted(name, "triton"), |text, (substitute, id)| {
            text.replace(&substitute.to_string(), id)
        });
        assert_eq!(records(&[now]), records(&then), "{name}");
    }
}
