//! `spanloom usage`.

use std::io::Write;

use expect_test::expect;
use serde_json::{Value, json};

use crate::support::process::{Ended, run};
use crate::support::repository;

/// A line on this day of January.
fn line(day: u8, span: u8, more: Value) -> String {
    let mut line = json!({"time": format!("2026-01-{day:02}T12:00:00.000Z"), "trace_id": "1", "span_id": span.to_string()});
    line.as_object_mut()
        .unwrap()
        .extend(more.as_object().unwrap().clone());
    format!("{line}\n")
}

fn january() -> String {
    [
        line(
            1,
            1,
            json!({"team": "search", "input_tokens": 100, "output_tokens": 10, "cost": 0.1}),
        ),
        line(
            2,
            2,
            json!({"team": "search", "input_tokens": 200, "output_tokens": 20, "cost": 0.2}),
        ),
        line(
            2,
            3,
            json!({"team": "search", "repeat": true, "output_tokens": 5, "cost": 0.05}),
        ),
        line(
            3,
            4,
            json!({"team": "支援", "estimated_input_tokens": 7, "estimated_cost": 0.5}),
        ),
        line(3, 5, json!({"error": "400"})),
    ]
    .concat()
}

fn usage(logs: &[&[u8]], flags: &[&str]) -> Ended {
    let folder = tempfile::tempdir().unwrap();
    let paths = Vec::from_iter(logs.iter().zip(1..).map(|(log, number)| {
        let path = folder.path().join(format!("log{number}"));
        std::fs::write(&path, log).unwrap();
        path.display().to_string()
    }));
    run(
        &[
            &["usage"],
            &Vec::from_iter(paths.iter().map(String::as_str))[..],
            flags,
        ]
        .concat(),
        &[],
    )
}

#[track_caller]
fn printed(logs: &[&[u8]], flags: &[&str]) -> String {
    let ended = usage(logs, flags);
    assert_eq!((ended.code, &*ended.stderr), (Some(0), ""));
    ended.stdout
}

fn gzip(text: &str) -> Vec<u8> {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), Default::default());
    encoder.write_all(text.as_bytes()).unwrap();
    encoder.finish().unwrap()
}

#[test]
fn a_log_gives_the_same_table_however_it_was_saved_and_however_often_it_is_named() {
    let log = january();
    let table = printed(&[log.as_bytes()], &["--by=team"]);
    expect![[r#"
        team    requests  input_tokens  output_tokens      cost  estimated_input_tokens  estimated_cost
        -              1             -              -         -                       -               -
        search         2           300             35  0.350000                       -               -
        支援           1             -              -         -                       7        0.500000
        total          4           300             35  0.350000                       7        0.500000
    "#]].assert_eq(&table);
    let windows = format!("\u{feff}{}\r\n", log.replace('\n', "\r\n"));
    let utf16 = Vec::from_iter(windows.encode_utf16().flat_map(u16::to_le_bytes));
    let forms = [
        &gzip(&log)[..],
        windows.as_bytes(),
        &utf16,
        log.trim_end().as_bytes(),
    ];
    for form in forms {
        assert_eq!(printed(&[form], &["--by=team"]), table);
    }
    assert_eq!(printed(&forms, &["--by=team"]), table);
}

#[test]
fn a_period_has_its_start_and_not_its_end() {
    let requests = |flags: &[&str]| {
        let csv = printed(&[january().as_bytes()], &[flags, &["--csv"]].concat());
        csv.lines()
            .nth(1)
            .unwrap()
            .split(',')
            .next()
            .unwrap()
            .to_owned()
    };
    assert_eq!(requests(&["--since=2026-01", "--until=2026-02"]), "4");
    assert_eq!(requests(&["--since=2026-01-02", "--until=2026-01-03"]), "1");
    assert_eq!(
        requests(&[
            "--since=2026-01-01T13:00:00+01:00",
            "--until=2026-01-02 12:00"
        ]),
        "1"
    );
    assert_eq!(requests(&["--since=2027-01"]), "0");
    assert!(
        usage(&[b""], &["--since=yesterday"])
            .stderr
            .contains("as in 2026-01,")
    );
    assert!(
        usage(&[b""], &["--since=2026-02", "--until=2026-01"])
            .stderr
            .contains("not later")
    );
}

#[test]
fn a_clients_text_stays_text() {
    let names = ["=cmd()", " @x", "a;+1", "a,\"b\"\n-1", "\u{1b}[2J", "gpt-5"];
    let log = String::from_iter(
        names
            .iter()
            .zip(1..)
            .map(|(name, span)| line(1, span, json!({"model": name}))),
    );
    expect![[r#"
        model,day,requests,input_tokens,output_tokens,cache_read_tokens,cache_write_tokens,total_tokens,audio_seconds,web_searches,cost,estimated_input_tokens,estimated_output_tokens,estimated_cost
        \u{1b}[2J,2026-01-01,1,,,,,,,,,,,
         '@x,2026-01-01,1,,,,,,,,,,,
        '=cmd(),2026-01-01,1,,,,,,,,,,,
        "a,""b""\n-1",2026-01-01,1,,,,,,,,,,,
        a;'+1,2026-01-01,1,,,,,,,,,,,
        gpt-5,2026-01-01,1,,,,,,,,,,,
    "#]].assert_eq(&printed(&[log.as_bytes()], &["--by=model,day", "--csv"]));
    assert!(!printed(&[log.as_bytes()], &["--by=model"]).contains('\u{1b}'));
}

#[test]
fn a_job_counts_once_and_currencies_stay_apart() {
    let job = json!({"id": "batch_1", "job": true, "repeat": true, "input_tokens": 50, "cost": 1.0, "currency": "USD"});
    let log = [
        line(1, 1, job.clone()),
        line(2, 2, job),
        line(2, 3, json!({"cost": 2.0, "currency": "EUR"})),
    ]
    .concat();
    expect![[r#"
        currency  requests  input_tokens      cost
        EUR              1             -  2.000000
        USD              0            50  1.000000
    "#]]
    .assert_eq(&printed(&[log.as_bytes()], &[]));
}

#[test]
fn a_line_of_the_greatest_length_is_read_and_so_is_the_next() {
    let short = line(9, 9, json!({"input_tokens": 1, "cost": 0.5}));
    let padded = " ".repeat((1 << 20) - short.len()) + &short;
    let [expected, found] =
        [short, padded].map(|first| printed(&[(first + &january()).as_bytes()], &[]));
    assert_eq!(found, expected);
}

#[test]
fn a_fault_is_named_and_costs_only_its_line() {
    let log = [
        "{\"time\":\"20\n",
        &"x".repeat(2 << 20),
        "\n{}\n",
        &line(1, 9, json!({"cost": -1})),
        &january(),
    ]
    .concat();
    let packed = gzip(&january());
    let ended = usage(
        &[log.as_bytes(), &packed[..packed.len() - 9]],
        &["--by=team"],
    );
    assert_eq!(
        ended.stdout,
        printed(&[january().as_bytes()], &["--by=team"])
    );
    for fault in [
        "log1:1: it is not a whole",
        "log1:2: it is longer",
        "log1:3: it has no `time`",
        "log1:4: its `cost`",
        "the rest of the file",
        "5 of the lines",
    ] {
        assert!(ended.stderr.contains(fault), "{fault}: {}", ended.stderr);
    }
    assert_eq!(ended.code, Some(1));
    assert!(
        usage(&[january().as_bytes()], &["--by=taem"])
            .stderr
            .contains("no line has the key `taem`")
    );
}

#[test]
fn a_log_of_the_last_release_is_read_whole_and_once() {
    let log = std::fs::read(repository("tests/fixtures/release-e8ee079/usage.jsonl")).unwrap();
    let csv = printed(&[&log, &log], &["--csv"]);
    assert_eq!(csv.lines().nth(1), Some("17,586,90,,,,,,0.0766,,,"));
}

#[test]
fn a_job_belongs_to_the_period_of_its_earliest_line() {
    let job = json!({"id": "batch_1", "job": true, "repeat": true, "cost": 100.0});
    let log = [line(9, 2, job.clone()), line(1, 1, job)].concat();
    for (flag, has_it) in [("--until=2026-01-05", true), ("--since=2026-01-05", false)] {
        assert_eq!(
            printed(&[log.as_bytes()], &[flag]).contains("100.0"),
            has_it
        );
    }
}
