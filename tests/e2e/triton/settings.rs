//! Triton's recorded settings transcripts, replayed. `docs/triton.md` lists the differences.

use std::collections::BTreeMap;

use bytes::Bytes;
use http::{HeaderMap, Request, Version};
use proptest::prelude::*;
use prost::Message;
use serde_json::{Value, json};
use spanloom::admin::Admin;
use spanloom::{Host, TraceUpdate};

use super::{admin, as_recorded, json_lines};
use crate::support::process::{Process, run};
use crate::support::{CHAT, builder, net, post, seeded};

/// How our answer to a line of a transcript differs from Triton's.
enum Ours {
    /// 400, where Triton gave a 500 or took a mistake for something else.
    Refuses,
    /// 200, with the global settings of start-up and these changes.
    Answers(Value),
    /// Triton's answer with these changes.
    Differs(Value),
}

/// Replays a transcript, in which exactly the lines in `differences` (from 1) must differ.
async fn replay(recording: &str, file: &str, differences: BTreeMap<usize, Ours>) {
    let (folder, (_port, collector)) = (tempfile::tempdir().unwrap(), net::closed_port());
    let host = as_recorded(recording, folder.path(), &format!("http://{collector}"))
        .build()
        .unwrap();
    let as_recorded = |text: &str| {
        text.replace(&format!("{}/", folder.path().display()), "")
            .replace(&collector.to_string(), "127.0.0.1:38139")
    };
    let read = |text: &str| serde_json::from_str::<Value>(&as_recorded(text)).unwrap();
    let at_start = read(&admin(&host, "GET", "/v2/trace/setting", "").await.1);
    let changed = |mut settings: Value, changes: &Value| {
        settings
            .as_object_mut()
            .unwrap()
            .extend(changes.as_object().unwrap().clone());
        settings
            .as_object_mut()
            .unwrap()
            .retain(|_, value| !value.is_null());
        settings
    };
    for (line, number) in json_lines(&format!("{recording}/{file}")).iter().zip(1..) {
        let text = |key| line[key].as_str().unwrap_or_default();
        // Loading models is the upstream's business.
        if text("path").starts_with("/v2/repository") {
            continue;
        }
        let before = [None, Some("simple")].map(|model| host.trace_settings(model));
        let (status, answer) = admin(&host, text("method"), text("path"), text("body")).await;
        let theirs = (
            line["status"].as_u64().unwrap() as u16,
            read(text("response")),
        );
        let expected = match differences.get(&number) {
            None => theirs.clone(),
            Some(Ours::Refuses) => (400, Value::Null),
            Some(Ours::Answers(changes)) => (200, changed(at_start.clone(), changes)),
            Some(Ours::Differs(changes)) => (200, changed(theirs.1.clone(), changes)),
        };
        assert_eq!(
            expected != theirs,
            differences.contains_key(&number),
            "line {number}"
        );
        assert_eq!(status, expected.0, "line {number}: {line} gave {answer}");
        if status == 200 {
            assert_eq!(read(&answer), expected.1, "line {number}: {line}");
            assert_eq!(
                answer.matches("\"resource\"").count(),
                text("response").matches("\"resource\"").count()
            );
        } else {
            assert!(read(&answer)["error"].is_string(), "{answer}");
            assert_eq!(
                [None, Some("simple")].map(|model| host.trace_settings(model)),
                before,
                "line {number}"
            );
        }
        // Triton did not take this one, so the rest of its transcript is without it.
        if text("body").contains("\"off\"") {
            host.update_trace_settings(None, &TraceUpdate::new().level(None))
                .unwrap();
        }
    }
}

#[tokio::test]
async fn the_http_transcript_of_triton_mode() {
    let lines = json_lines("settings/triton_mode/http.jsonl");
    let line = |body: &str| 1 + lines.iter().position(|line| line["body"] == body).unwrap();
    // A client's mistake is no 500.
    let mut differences: BTreeMap<_, _> = (lines.iter().zip(1..))
        .filter(|(line, _)| line["status"] == 500)
        .map(|(_, n)| (n, Ours::Refuses))
        .collect();
    for misread in [
        r#"{"trace_level": ["BOGUS"]}"#,
        r#"{"trace_rate": "-1"}"#,
        r#"{"trace_rate": "12abc"}"#,
        r#"{"trace_rate": " 1.9"}"#,
        r#"{"log_frequency": "-1"}"#,
    ] {
        differences.insert(line(misread), Ours::Refuses);
    }
    let half_bad = line(r#"{"trace_rate": "4", "trace_count": "x"}"#);
    let refused_in_part = 1
        + line(
            r#"{"trace_level": null, "trace_rate": null, "trace_count": null, "log_frequency": null}"#,
        )
        + 1;
    let missing = line(r#"{"trace_rate": "1"}"#);
    differences.extend([
        // Levels are read in any case, as the flags are.
        (
            line(r#"{"trace_level": ["off"]}"#),
            Ours::Differs(json!({"trace_level": ["OFF"]})),
        ),
        // The log frequency of -1 was refused.
        (half_bad + 1, Ours::Differs(json!({"log_frequency": "0"}))),
        (half_bad + 2, Ours::Differs(json!({"log_frequency": "0"}))),
        // Triton refused this update and applied it to the global settings all the same.
        (refused_in_part + 1, Ours::Answers(json!({}))),
        // A proxy does not know which models there are, or which are loaded.
        (missing - 1, Ours::Answers(json!({}))),
        (missing, Ours::Answers(json!({"trace_rate": "1"}))),
        (
            line(r#"{"trace_rate": "42"}"#) + 2,
            Ours::Answers(json!({"trace_rate": "42"})),
        ),
    ]);
    replay("settings/triton_mode", "http.jsonl", differences).await;
}

#[tokio::test]
async fn the_other_http_transcripts() {
    replay("otlp", "settings_http.jsonl", BTreeMap::new()).await;
    // An unknown flag is warned of, and not echoed.
    replay(
        "settings/cli_level_off_then_on",
        "http.jsonl",
        [(1, Ours::Differs(json!({"foo": null})))].into(),
    )
    .await;
    // There is always an output, so tracing can be turned on without a file.
    let on = || json!({"trace_level": ["TIMESTAMPS"]});
    replay(
        "settings/no_flags",
        "http.jsonl",
        [(2, Ours::Answers(on())), (3, Ours::Differs(on()))].into(),
    )
    .await;
}

#[derive(Message)]
struct Settings {
    #[prost(btree_map = "string, message", tag = "1")]
    settings: BTreeMap<String, Values>,
    #[prost(string, tag = "2")]
    model_name: String,
}

#[derive(PartialEq, Message)]
struct Values {
    #[prost(string, repeated, tag = "1")]
    value: Vec<String>,
}

#[test]
fn any_update_applies_whole_or_is_refused_whole() {
    let host = builder(&[]).build().unwrap();
    let runtime = tokio::runtime::Builder::new_current_thread()
        .build()
        .unwrap();
    let call = |method, path: &str, body: &str| {
        let (status, answer) = runtime.block_on(admin(&host, method, path, body));
        (status, serde_json::from_str::<Value>(&answer).unwrap())
    };
    // Each value, and whether it is a valid one.
    let number = prop_oneof![
        6 => (0..=i32::MAX).prop_map(|number| (json!(number.to_string()), true)),
        1 => r"-[2-9]|[3-9][0-9]{9,30}|\PC?[a-z.]\PC?|".prop_map(|text| (json!(text), false)),
        1 => prop::sample::select(vec![json!(1), json!(true), json!(["1"]), json!({})]).prop_map(|value| (value, false)),
    ];
    let level = prop::sample::select(vec![
        (json!(["OFF"]), true),
        (json!(["TIMESTAMPS", "TENSORS"]), true),
        (json!(["OFF", "TENSORS"]), false),
        (json!("TENSORS"), false),
        (json!([2]), false),
    ]);
    let keys = prop::sample::select(vec!["trace_rate", "trace_count", "log_frequency"]);
    let updates = (
        "/v2(/models/[ab](/c|%20|%FF)?)?/trace/setting",
        prop::collection::btree_map(keys, number, 0..3),
        prop::option::of(level),
    );
    let check = |(path, mut update, level): (String, BTreeMap<_, (Value, bool)>, Option<_>)| {
        update.extend(level.map(|level| ("trace_level", level)));
        let mut expected = call("GET", &path, "").1;
        let body = Value::from_iter(update.iter().map(|(key, (value, _))| (*key, value.clone())));
        let (status, answer) = call("POST", &path, &body.to_string());
        if update.values().all(|(_, valid)| *valid) {
            (update.into_iter()).for_each(|(key, (value, _))| expected[key] = value);
            prop_assert_eq!((status, &answer), (200, &expected));
        } else {
            prop_assert!(status == 400 && answer["error"].is_string(), "{answer}");
        }
        prop_assert_eq!(call("GET", &path, "").1, expected);
        Ok(())
    };
    seeded(500).run(&updates, check).unwrap();
}

async fn serve(host: &Host) -> std::net::SocketAddr {
    let (listener, address) = net::listener().await;
    tokio::spawn(
        Admin::new(host)
            .unwrap()
            .serve(listener, std::future::pending()),
    );
    address
}

/// The status code, and the settings in the answer.
async fn grpc(to: std::net::SocketAddr, model: &str, settings: &Value) -> (String, Value) {
    let settings: BTreeMap<String, Vec<String>> = serde_json::from_value(settings.clone()).unwrap();
    let settings = settings
        .into_iter()
        .map(|(key, value)| (key, Values { value }))
        .collect();
    let message = Settings {
        settings,
        model_name: model.into(),
    }
    .encode_to_vec();
    let request =
        Request::post("/inference.GRPCInferenceService/TraceSetting").version(Version::HTTP_2);
    let body = Bytes::from([&[0][..], &(message.len() as u32).to_be_bytes(), &message].concat());
    let answer = net::send(
        to,
        request
            .header("content-type", "application/grpc")
            .body(body.into())
            .unwrap(),
    )
    .await;
    let code = answer
        .extensions()
        .get::<HeaderMap>()
        .unwrap_or(answer.headers())["grpc-status"]
        .to_str()
        .unwrap();
    let settings = Settings::decode(answer.body().get(5..).unwrap_or_default())
        .unwrap()
        .settings;
    (
        code.into(),
        settings
            .into_iter()
            .map(|(key, values)| (key, values.value))
            .collect(),
    )
}

#[tokio::test]
async fn the_grpc_transcript() {
    let folder = tempfile::tempdir().unwrap();
    let host = as_recorded("settings/triton_mode", folder.path(), "")
        .build()
        .unwrap();
    let address = serve(&host).await;
    for line in json_lines("settings/triton_mode/grpc.jsonl") {
        let model = line["model_name"].as_str().unwrap();
        let (code, mut settings) = grpc(address, model, &line["settings"]).await;
        match (line["code"].as_str().unwrap(), model) {
            ("INVALID_ARGUMENT", "missing") => assert_eq!(code, "0", "a proxy knows no models"),
            ("INVALID_ARGUMENT", _) => assert_eq!(code, "3", "{line}"),
            ("UNIMPLEMENTED", _) => assert_eq!(code, "12", "{line}"),
            _ => {
                assert_eq!(
                    settings["trace_file"],
                    json!([folder.path().join("trace.json")])
                );
                settings["trace_file"] = json!(["trace.json"]);
                assert_eq!((&*code, &settings), ("0", &line["response"]));
            }
        }
    }
}

#[tokio::test]
async fn the_settings_need_a_token_if_there_is_one_and_a_browser_always_does() {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("token"), "\u{feff}dummy-token\r\n").unwrap();
    let guarded = builder(&[])
        .set("admin.token_file", folder.path().join("token").display())
        .build()
        .unwrap();
    let open = builder(&[]).build().unwrap();
    for (host, header, status, code) in [
        (&guarded, ("authorization", "Bearer dummy-token"), 200, "16"),
        (&guarded, ("authorization", "Bearer dummy-toke"), 401, "16"),
        (&open, ("origin", "https://example.com"), 403, "0"),
    ] {
        let address = serve(host).await;
        let get = |path| {
            net::send(
                address,
                Request::get(path)
                    .header(header.0, header.1)
                    .body("".into())
                    .unwrap(),
            )
        };
        assert_eq!(get("/v2/trace/setting").await.status(), status);
        assert_eq!(grpc(address, "", &json!({})).await.0, code);
        assert_eq!(
            [
                get("/healthz").await.status(),
                get("/metrics").await.status()
            ],
            [200, 200]
        );
    }
}

#[tokio::test]
async fn the_table_of_models_and_the_size_of_a_request_are_bounded() {
    let host = builder(&[]).build().unwrap();
    let path = |model: usize| format!("/v2/models/org%2F{model}/trace/setting");
    let rate = r#"{"trace_rate":"2"}"#;
    for model in 0..1024 {
        assert_eq!(admin(&host, "GET", &path(model + 5000), "").await.0, 200);
        host.update_trace_settings(Some(&format!("org/{model}")), &TraceUpdate::new().rate(2))
            .unwrap();
    }
    let (status, answer) = admin(&host, "POST", &path(1024), rate).await;
    assert!(status == 400 && answer.contains("1024 models"), "{answer}");
    assert_eq!(
        admin(&host, "POST", &path(0), r#"{"trace_rate":null}"#)
            .await
            .0,
        200
    );
    assert_eq!(admin(&host, "POST", &path(1024), rate).await.0, 200);
    assert!(
        host.update_trace_settings(Some(&"m".repeat(257)), &TraceUpdate::new().rate(2))
            .is_err()
    );
    assert_eq!(
        admin(&host, "POST", &path(1), &" ".repeat(70_000)).await.0,
        413
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn the_metrics_are_the_counters() {
    let (_port, down) = net::closed_port();
    let (mut process, proxy) = Process::proxy(
        down,
        &[
            "--admin=0",
            "--set=sampling.rate=2",
            "--set=metrics.enabled=false",
        ],
        &[],
    );
    let address = process.address_after("admin routes are on http://");
    for _ in 0..4 {
        net::send(proxy, post(CHAT, "{}")).await;
    }
    let deadline = std::time::Instant::now() + crate::support::PATIENCE;
    let metrics = loop {
        let answer = net::send(address, Request::get("/metrics").body("".into()).unwrap()).await;
        let text = String::from_utf8(answer.into_body().into()).unwrap();
        if text.contains("spanloom_output_delivered_total{output=\"waterfall\"} 2\n") {
            break text;
        }
        assert!(std::time::Instant::now() < deadline, "{text}");
    };
    for line in [
        "spanloom_requests_not_sampled_total 2",
        "spanloom_traces_sampled_total 2",
        "# TYPE spanloom_traces_queued gauge",
        "spanloom_traces_dropped_total{reason=\"queue_full\"} 0",
        "spanloom_output_dropped_total{output=\"waterfall\",reason=\"write_failed\"} 0",
        "spanloom_plugin_calls_total{plugin=\"genai\"} 2",
        "spanloom_plugin_calls_total{plugin=\"triton\"} 0",
    ] {
        assert!(
            metrics.lines().any(|found| found == line),
            "{line} is not in\n{metrics}"
        );
    }
}

#[test]
fn flags_that_trace_nothing_are_warned_of_and_wrong_ones_refused() {
    let (_port, down) = net::closed_port();
    for (flags, warning) in [
        (
            &["triton,file=t.json"][..],
            "the trace level is OFF, so nothing is traced",
        ),
        (
            &["level=on", "rate=0"],
            "the trace rate is 0, so nothing is traced",
        ),
        (
            &["level=on", "count=0"],
            "the trace count is 0, so nothing is traced",
        ),
        (&["level=on"], "names no `triton,file`"),
        (
            &["level=on", "file=t.json"],
            "`file` is unknown and is ignored; the nearest is `triton,file`",
        ),
        (
            &["level=on", "opentelemetry,url=x"],
            "`opentelemetry,url` is ignored, since the mode is triton",
        ),
    ] {
        let flags: Vec<_> = flags
            .iter()
            .flat_map(|flag| ["--trace-config", flag])
            .collect();
        let log = Process::proxy(down, &flags, &[]).0.stop().stderr;
        assert!(log.contains(warning), "{log}");
    }
    for (flag, error) in [
        (
            "rate=12abc",
            "rate is `12abc`; it must be a whole number from 0",
        ),
        ("level=TENSOR", "use OFF, TIMESTAMPS or TENSORS"),
        ("mode=otel", "use triton or opentelemetry"),
        ("rate", "write KEY=VALUE"),
    ] {
        let ended = run(
            &[
                "proxy",
                "--listen=0",
                &format!("--upstream=http://{down}"),
                "--trace-config",
                flag,
            ],
            &[],
        );
        assert!(
            ended.code == Some(1) && ended.stderr.contains(error),
            "{}",
            ended.stderr
        );
    }
}

#[test]
fn an_older_flag_is_refused_with_todays_form() {
    let arguments = ["proxy", "--trace-file", "t.json", "--trace-level=TENSORS"];
    let ended = crate::support::process::run(&arguments, &[]);
    assert_eq!(ended.code, Some(2));
    let form = "write --trace-config triton,file=t.json --trace-config level=TENSORS";
    assert!(ended.stderr.contains(form), "{}", ended.stderr);
}
