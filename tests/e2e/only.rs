//! Picking traces from a file by their id and their time.

use crate::support::process::{Ended, run};
use crate::support::repository;
use crate::support::spans::from_json_lines;

fn convert(flags: &[&str]) -> Ended {
    let file = repository("host/recordings/samples.jsonl");
    let always = ["convert", file.to_str().unwrap(), "--output=otlp-json=-"];
    run(&[&always, flags].concat(), &[])
}

/// The id and the start of each trace, in the order of their starts.
fn traces(only: &str) -> Vec<(String, u64)> {
    let ended = convert(&[&format!("--set=outputs.otlp-json.only={{{only}}}")]);
    assert_eq!(ended.code, Some(0), "{}", ended.stderr);
    let first_span = |line| {
        from_json_lines(line)
            .into_iter()
            .min_by_key(|span| span.start)
            .unwrap()
    };
    let mut traces: Vec<_> = (ended.stdout.lines().map(first_span))
        .map(|span| (span.raw["traceId"].as_str().unwrap().to_owned(), span.start))
        .collect();
    traces.sort_by_key(|&(_, start)| start);
    traces
}

#[test]
fn by_id_and_by_period() {
    let all = traces("errors=false");
    assert!(all.len() >= 5);
    let id = all[2].0.to_uppercase();
    assert_eq!(traces(&format!("trace_ids=['{id}']")), all[2..3]);
    let time = |index: usize| jiff::Timestamp::from_nanosecond(all[index].1.into()).unwrap();
    assert_eq!(
        traces(&format!("since={}, until='{}'", time(1), time(4))),
        all[1..4]
    );
    assert_eq!(traces("since=2000-01-31, until='2100-01'"), all);
}

#[test]
fn a_filter_that_matches_nothing_or_cannot_be_read_is_named() {
    let ended = convert(&["--set=outputs.otlp-json.only.until=2000-01-01"]);
    assert!(
        ended
            .stderr
            .contains("traces matched; check `outputs.otlp-json.only`")
    );
    for (setting, fix) in [
        ("since=yesterday", "2026-01-31"),
        ("trace_ids=['abc']", "32 hex"),
    ] {
        let ended = convert(&[&format!("--set=outputs.otlp-json.only.{setting}")]);
        assert!(
            ended.code == Some(1) && ended.stderr.contains(fix),
            "{}",
            ended.stderr
        );
    }
}
