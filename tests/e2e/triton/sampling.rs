//! Triton's recorded sampling timelines, replayed. `docs/triton.md` lists the differences.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use serde_json::{Value, json};
use spanloom::{Host, Level, SpanContext, TraceUpdate};

use super::{admin, as_recorded, fixture, infer, json, json_lines, request_ids};
use crate::support::collector::Collector;
use crate::support::{PATIENCE, Rig, traceparent};

/// After each line of a timeline: the files that have requests in them, and what is left of the
/// global count. The lines in `skip` are not played.
async fn replay(name: &str, skip: &[&str]) -> Vec<(Value, i64)> {
    let (folder, recording) = (tempfile::tempdir().unwrap(), format!("sampling/{name}"));
    let host = as_recorded(&recording, folder.path(), "").build().unwrap();
    let mut states = Vec::new();
    for line in json_lines(&format!("{recording}/timeline.jsonl")) {
        let action = line["action"].as_str().unwrap();
        match action.splitn(3, ' ').collect::<Vec<_>>()[..] {
            _ if skip.contains(&action) => {}
            ["infer", model, rest] => infer(&host, model, rest.split(' ').next().unwrap(), None),
            ["POST", model, body] => {
                let path =
                    format!("/v2/models/{model}/trace/setting").replace("/models/global", "");
                assert_eq!(admin(&host, "POST", &path, body).await.0, 200);
            }
            _ => host.shutdown(PATIENCE).unwrap(),
        }
        host.flush(PATIENCE).unwrap();
        let files = folder.path().read_dir().unwrap().map(|file| file.unwrap());
        let files = files.map(|file| {
            (
                file.file_name().into_string().unwrap(),
                request_ids(&file.path()),
            )
        });
        states.push((
            files.filter(|(_, ids)| !ids.is_empty()).collect(),
            host.trace_settings(None).count,
        ));
    }
    states
}

/// Triton's count after each line but the last, and its files at the end with their ids in order.
fn recorded(name: &str) -> (Vec<i64>, Value) {
    let mut lines = json_lines(&format!("sampling/{name}/timeline.jsonl"));
    let mut files = lines.pop().unwrap()["files"].take();
    for ids in files.as_object_mut().unwrap().values_mut() {
        ids.as_array_mut()
            .unwrap()
            .sort_by_key(|id| id.as_str().unwrap()[1..].parse::<u8>().unwrap());
    }
    (
        lines
            .iter()
            .map(|line| line["count"]["global"].as_str().unwrap().parse().unwrap())
            .collect(),
        files,
    )
}

fn outcome(mut states: Vec<(Value, i64)>) -> (Vec<i64>, Value) {
    let files = states.pop().unwrap().0;
    (states.into_iter().map(|state| state.1).collect(), files)
}

#[tokio::test]
async fn rate_count_phase_and_files_are_tritons() {
    for name in ["rate3", "rate1_count5_freq2", "update_resets_phase"] {
        assert_eq!(outcome(replay(name, &[]).await), recorded(name), "{name}");
    }
}

#[tokio::test]
async fn a_file_is_valid_and_has_its_trace_at_once() {
    assert_eq!(
        replay("rate3", &[]).await[2].0,
        json!({"trace.json": ["r3"]})
    );
    assert_eq!(
        replay("rate1_count5_freq2", &[]).await[0].0,
        json!({"trace.json.0": ["r1"]})
    );
}

#[tokio::test]
async fn the_file_due_at_the_end_of_the_count_comes_at_any_rate() {
    let (ours, theirs) = (
        outcome(replay("rate2_count3", &[]).await),
        recorded("rate2_count3"),
    );
    assert_eq!(
        (ours.0, ours.1),
        (theirs.0, json!({"trace.json.0": theirs.1["trace.json"]}))
    );
}

#[tokio::test]
async fn an_update_does_not_refill_the_count() {
    let (ours, mut theirs) = (
        outcome(replay("rate1_count3", &[]).await),
        recorded("rate1_count3"),
    );
    assert_eq!(std::mem::replace(&mut theirs.0[5], 0), 3);
    let files =
        json!({"trace.json.0": theirs.1["trace.json.0"], "trace.json.1": theirs.1["trace.json"]});
    assert_eq!(ours, (theirs.0, files));
}

#[tokio::test]
async fn models_share_a_counter_and_a_rejected_request_counts_too() {
    let rejected = "infer missing r5 -> 404";
    assert_eq!(
        outcome(replay("shared_counter", &[rejected]).await),
        recorded("shared_counter")
    );
    assert_eq!(
        outcome(replay("shared_counter", &[]).await).1,
        json!({"trace.json": ["r2", "r4", "r6", "r9", "r11"]})
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn a_parent_forces_a_trace_in_opentelemetry_mode() {
    let (collector, recording) = (
        Collector::start(&[]).await,
        "sampling/forced_by_traceparent",
    );
    let host = as_recorded(recording, "unused".as_ref(), &collector.url())
        .build()
        .unwrap();
    let result = json(&fixture(recording).join("result.json"));
    for (kind, number) in result["sequence"].as_str().unwrap().split(' ').zip(1..) {
        let parent = SpanContext::parse(&traceparent("00"), None).filter(|_| kind == "T");
        infer(&host, "simple", &format!("r{number}{kind}"), parent);
    }
    host.flush(PATIENCE).unwrap();
    let spans = collector.spans();
    let ids: Value = spans
        .iter()
        .filter_map(|span| span["triton.request_id"].as_str())
        .collect();
    assert_eq!(
        (ids, &spans[0].resource["service.name"]),
        (result["sampled"].clone(), &json!("triton-inference-server"))
    );
}

#[test]
fn a_models_override_spends_the_count_that_it_inherits_and_a_spent_count_blocks_nothing() {
    let rig = Rig::new(&[("sampling.count", "2"), ("sampling.models.a.rate", "1")]);
    ["a", "b", "a", "b"]
        .into_iter()
        .for_each(|model| infer(&rig.host, model, "", None));
    assert_eq!(rig.spans().len(), 2 * 2);
    let settings = rig
        .host
        .update_trace_settings(Some("a"), &TraceUpdate::new().rate(5))
        .unwrap();
    assert_eq!((settings.rate, settings.count), (5, 0));
}

#[test]
fn a_trace_keeps_the_settings_that_it_began_with() {
    let rig = Rig::new(&[("sampling.level", "timestamps,tensors")]);
    let span = rig.host.tracer().request("open").start();
    rig.host
        .update_trace_settings(None, &TraceUpdate::new().level(Level::OFF))
        .unwrap();
    assert!(span.child("late").start().records_tensors());
    assert!(!rig.host.tracer().request("new").start().is_recording());
}

/// How many of 8 x 5,000 requests are chosen, while `meanwhile` runs again and again.
fn chosen(settings: &[(&str, &str)], meanwhile: impl Fn(&Host) + Sync) -> usize {
    let (rig, done) = (Rig::new(settings), AtomicBool::new(false));
    let (host, tracer) = (&rig.host, rig.host.tracer());
    std::thread::scope(|scope| {
        scope.spawn(|| {
            while !done.load(Relaxed) {
                meanwhile(host);
                std::thread::yield_now();
            }
        });
        let requests = || {
            (0..5000)
                .filter(|_| tracer.request("r").model("a").start().is_recording())
                .count()
        };
        let threads: Vec<_> = (0..8).map(|_| scope.spawn(requests)).collect();
        let chosen = threads
            .into_iter()
            .map(|thread| thread.join().unwrap())
            .sum();
        done.store(true, Relaxed);
        chosen
    })
}

#[test]
fn eight_threads_select_exactly_the_right_number() {
    let update =
        |host: &Host, model, update| _ = host.update_trace_settings(model, &update).unwrap();
    assert_eq!(chosen(&[("sampling.rate", "7")], |_| {}), 40_000 / 7);
    assert_eq!(
        chosen(&[("sampling.rate", "7"), ("sampling.count", "500")], |_| {}),
        500
    );
    // Another model's settings do not touch this one's phase.
    let other = |host: &Host| {
        update(
            host,
            Some("b"),
            TraceUpdate::new().rate(fastrand::u32(1..9)),
        )
    };
    assert_eq!(chosen(&[("sampling.rate", "7")], other), 40_000 / 7);
    // Whichever rule is in force spends from the one count.
    let own = |host: &Host| {
        update(host, None, TraceUpdate::new().rate(fastrand::u32(1..3)));
        update(
            host,
            Some("a"),
            TraceUpdate::new().rate(fastrand::bool().then_some(2)),
        );
    };
    assert_eq!(
        chosen(&[("sampling.rate", "2"), ("sampling.count", "500")], own),
        500
    );
}
