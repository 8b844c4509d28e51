//! The usage log and the cost: every request, once, at the right price. `tests/real/test_billing.py`
//! has thousands of mixed requests through the proxy and Envoy.

mod command;
mod log;
mod once;
mod prices;
mod streams;

use serde_json::Value;

use crate::support::{PATIENCE, Rig, builder, eventually};

/// With a usage log.
fn rig(settings: &[(&str, &str)]) -> Rig {
    Rig::with(|folder| builder(settings).output("usage", folder.join("usage").display()))
}

/// The usage log, once it has this many lines.
#[track_caller]
fn lines(rig: &Rig, count: usize) -> Vec<Value> {
    eventually("the log has its lines", || {
        rig.host.flush(PATIENCE).unwrap();
        rig.file("usage").lines().count() >= count
    });
    let lines = parse(&rig.file("usage"));
    assert_eq!(lines.len(), count, "{lines:#?}");
    lines
}

fn parse(log: &str) -> Vec<Value> {
    log.lines().map(|line| line.parse().unwrap()).collect()
}

/// `expected` has some of the line's keys. Null is one that is absent.
#[track_caller]
fn assert_has(line: &Value, expected: Value) {
    let round = |value: &Value| match value.as_f64().filter(|_| value.is_f64()) {
        Some(number) => ((number * 1e9).round() / 1e9).into(),
        None => value.clone(),
    };
    let keys = expected.as_object().unwrap().keys();
    let found: Value = keys.map(|key| (key.clone(), round(&line[key]))).collect();
    assert_eq!(found, expected, "{line}");
}
