//! The built-in `perfetto`.

use std::time::{Duration, UNIX_EPOCH};

use serde_json::{Value, json};
use spanloom::llm::Operation;

use crate::support::process::run;
use crate::support::{PATIENCE, Rig, builder};

fn events(document: &str, phase: &str) -> Vec<Value> {
    let document: Value = serde_json::from_str(document).unwrap();
    let all = document["traceEvents"].as_array().unwrap().iter();
    all.filter(|event| event["ph"] == phase).cloned().collect()
}

#[test]
fn concurrent_requests_are_on_lanes_of_one_process() {
    let rig = Rig::with(|folder| builder(&[]).output("perfetto", folder.join("out").display()));
    let base = UNIX_EPOCH.elapsed().unwrap() - Duration::from_secs(60);
    let at = |seconds| UNIX_EPOCH + base + Duration::from_secs(seconds);
    for (start, end) in [(0, 10), (5, 15), (12, 20)] {
        let span = rig.host.tracer().request("request").at(at(start)).start();
        span.llm_request(Operation::Chat).model("m");
        span.set_fact("llm.time.first_chunk", 4.0);
        span.set_fact("llm.time.prefill", 1.0);
        span.end_at(at(end));
    }
    rig.host.flush(PATIENCE).unwrap();

    let slices = events(&rig.file("out"), "X");
    assert!(slices.iter().all(|slice| slice["pid"] == slices[0]["pid"]));
    let lanes: Vec<_> = slices.chunks(4).map(|slices| &slices[0]["tid"]).collect();
    assert!(lanes[0] != lanes[1] && lanes[0] == lanes[2]);
    let seconds = |slice: &Value| {
        json!([
            slice["name"],
            (slice["dur"].as_f64().unwrap() / 1e6).round()
        ])
    };
    assert_eq!(
        Value::from_iter(slices[..4].iter().map(seconds)),
        json!([
            ["chat m", 10.0],
            ["wait", 3.0],
            ["prefill", 1.0],
            ["decode", 6.0]
        ])
    );
    assert_eq!(slices[0]["args"]["gen_ai.latency.time_in_wait"], 3.0);
}

#[test]
fn a_tensor_is_a_marker_with_its_statistics() {
    let markers = events(&run(&["demo", "--output=perfetto=-"], &[]).stdout, "i");
    let named = |start: &str| {
        let is_it = |marker: &&Value| marker["name"].as_str().unwrap().starts_with(start);
        &markers.iter().find(is_it).unwrap()["args"]
    };
    assert!(named("tensor ")["tensor.mean"].is_number());
    assert!(named("NaN in ")["tensor.nan_count"].as_u64() > Some(0));
}
