//! Large traces, and what a plugin's failure costs the traces behind it.

use serde_json::{Value, json};

use crate::collect::{body, span};
use crate::support::allocator::peak_growth;
use crate::support::process::{Ended, Process, passed_alone};
use crate::support::{PATIENCE, PROBE, builder, shapes, spans};

/// A trace in which each span is the child of the one before.
fn chain(trace: u64, depth: u64, name: &str, attributes: impl Fn(u64) -> Value) -> Value {
    let link = |id: u64| {
        let mut span = span(1, 0, name, attributes(id));
        span["traceId"] = format!("{trace:032x}").into();
        span["spanId"] = format!("{id:016x}").into();
        span["parentSpanId"] = format!("{:016x}", id - 1).into();
        span
    };
    body("a", &Vec::from_iter((1..=depth).map(link)))
}

fn chat(trace: u64, model: &str) -> Value {
    let facts =
        json!({"spanloom.fact.llm.operation": "chat", "spanloom.fact.llm.request.model": model});
    chain(trace, 1, "request", |_| facts.clone())
}

fn convert(traces: impl IntoIterator<Item = Value>, flags: &[&str]) -> Ended {
    let file = tempfile::NamedTempFile::new().unwrap();
    let lines: String = traces
        .into_iter()
        .map(|trace| format!("{trace}\n"))
        .collect();
    std::fs::write(&file, lines).unwrap();
    Process::start(
        &[&["convert", file.path().to_str().unwrap()], flags].concat(),
        &[],
    )
    .wait()
}

#[test]
fn the_built_ins_are_linear_in_a_traces_depth() {
    const DEPTH: u64 = 2000;
    let first_has = |attributes: Value, others: Value| {
        move |id| {
            if id == 1 {
                attributes.clone()
            } else {
                others.clone()
            }
        }
    };
    let sglang = |id| match id {
        1 => json!({"module": "sglang::diffusion"}),
        2 => json!({"thread_label": "worker"}),
        _ => json!({}),
    };
    let alternating = |id: u64| match id {
        1 | 1000.. => json!({"spanloom.fact.inference.model": "m"}),
        _ => json!({}),
    };
    let traces = [
        chain(
            1,
            DEPTH,
            "request",
            |_| json!({"spanloom.fact.llm.operation": "chat"}),
        ),
        chain(
            2,
            DEPTH,
            "llm_request",
            |_| json!({"gen_ai.request.max_tokens": 1}),
        ),
        chain(
            3,
            DEPTH,
            "DecodingStage",
            first_has(
                json!({}),
                json!({"spanloom.fact.stage.module": "diffusion"}),
            ),
        ),
        chain(4, DEPTH, "DecodingStage", sglang),
        chain(5, DEPTH, "model", alternating),
    ];
    // The bytes that cross the boundary are limited in proportion to a trace's size, so they show a
    // square whatever the machine's speed.
    let mut flags = vec!["--output=otlp-json=-".to_owned()];
    for name in ["genai", "triton", "diffusion", "waterfall", "summary"] {
        flags.push(format!("--set=plugins.{name}.timeout=1m"));
        flags.push(format!("--set=plugins.{name}.max_transfer=0"));
    }
    flags.extend(["triton", "waterfall"].map(|kind| format!("--output={kind}=/dev/null")));
    flags.push("--output=summary=/dev/null".into());
    flags.push("--set=plugins.summary.max_transfer=1MiB".into());
    let ended = convert(traces, &Vec::from_iter(flags.iter().map(String::as_str)));
    assert_eq!(ended.code, Some(0), "{}", ended.stderr);

    let spans = spans::from_json_lines(&ended.stdout);
    let last = |trace: usize| &spans[trace * DEPTH as usize - 1];
    assert_eq!(
        [1, 3, 4, 5].map(|trace| &*last(trace).name),
        ["chat", "decoding", "decoding", "m"]
    );
    assert_eq!(last(2)["gen_ai.provider.name"], "vllm");
}

#[test]
fn memory_grows_in_proportion_to_spans_attributes_and_depth() {
    if passed_alone() {
        return;
    }
    let host = builder(&[("plugins.genai.timeout", "1m")]).output("otlp-json", "/dev/null");
    let host = host.build().unwrap();
    for (name, make) in shapes::ALL {
        let [small, large] = [1, 10].map(|factor| {
            let file = make(factor);
            peak_growth(|| {
                let mut converter = spanloom::convert::Converter::new(&host);
                converter.read(file.as_bytes()).unwrap();
                assert_eq!(converter.finish().unwrap(), 1);
                host.flush(PATIENCE).unwrap();
            })
        });
        // A buffer that doubles may be twice as full in one as in the other.
        assert!(large < 20 * small, "{name}: {small} and {large} bytes");
    }
    assert!(host.stats().plugins.iter().all(|one| one.failures == 0));
}

#[test]
fn a_conversion_skips_no_healthy_trace_and_says_that_it_lost_edits() {
    let traces = (1..=55).map(|trace| chat(trace, if trace <= 5 { "panic" } else { "m" }));
    let ended = convert(traces, &["--plugin", PROBE, "--output=otlp-json=-"]);
    let edited = spans::from_json_lines(&ended.stdout)
        .into_iter()
        .filter(|span| span["probe.calls"].is_number());
    assert_eq!((edited.count(), ended.code), (50, Some(1)));
    assert!(
        ended
            .stderr
            .contains("plugin probe failed on or skipped 5 traces"),
        "{}",
        ended.stderr
    );
}

#[test]
fn a_summary_that_has_lost_its_totals_says_so() {
    let huge = || chain(9, 1, &"x".repeat(4 << 20), |_| json!({}));
    let flags = [
        "--output=summary=-",
        "--set=plugins.summary.max_memory=4MiB",
    ];
    let ended = convert([chat(1, "m"), chat(2, "m"), huge(), chat(3, "m")], &flags);
    assert!(
        ended.stdout.contains("lost its totals of 3 earlier traces"),
        "{}",
        ended.stdout
    );

    // No trace follows to tell the plugin.
    let ended = convert([chat(1, "m"), huge()], &flags);
    assert!(
        ended.stderr.contains("leaves out the first 2 of 2 traces"),
        "{}",
        ended.stderr
    );
    assert_eq!(ended.code, Some(1));
}
