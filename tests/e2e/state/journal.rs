//! `collect` writes before it acknowledges.

use std::collections::BTreeSet;
use std::net::SocketAddr;
use std::path::Path;
use std::time::Duration;

use hyper_util::client::legacy::Client;
use hyper_util::rt::TokioExecutor;
use rustix::process::Signal;
use serde_json::{Value, json};

use super::{collect, flip_bit_in, has, one_span, segments, stored_bytes};
use crate::collect::{body, send, span};
use crate::support::collector::{Collector, Fault};
use crate::support::process::{self, Process};
use crate::support::{eventually, eventually_async, files_under, net, post, repository, spans};

const HOLD: &str = "--set=collect.wait=100s";
const QUICK: &str = "--set=collect.wait=0s";
const TO_FILE: &str = "--output=otlp-json=spans";

fn kill(mut process: Process) {
    process.signal(Signal::KILL);
    assert_eq!(process.wait().code, None);
}

/// Starts a collector on what is in `state`, and returns the spans that it delivers and its log.
fn replayed(state: &Path) -> (Vec<spans::Span>, String) {
    let (mut process, ..) = collect(
        state,
        &[TO_FILE, HOLD, "--set=outputs.otlp-json.facts=true"],
    );
    process.wait_for_log("taken up from the journal");
    let log = process.stop().stderr;
    assert_eq!(segments(state), [""; 0].map(Path::new), "{log}");
    (spans::from_json_lines(&process.file("spans")), log)
}

fn names(spans: &[spans::Span]) -> Vec<&str> {
    spans.iter().map(|span| &*span.name).collect()
}

/// Trace `number` is a gateway's span over an engine's, with the same usage.
fn half_of_call(number: u64, is_gateways: bool) -> Value {
    let usage = json!({"gen_ai.operation.name": "chat", "gen_ai.request.model": "m", "gen_ai.usage.input_tokens": 7, "gen_ai.usage.output_tokens": 3});
    let (id, parent) = if is_gateways {
        (2 * number, 0)
    } else {
        (2 * number + 1, 2 * number)
    };
    let mut span = span(1, parent, "call", usage);
    span["spanId"] = json!(format!("{id:016x}"));
    span["traceId"] = json!(format!("{number:032x}"));
    span
}

/// Sends requests until one is not acknowledged, and returns that one's number. Each has the engine's
/// spans of ten traces, and the gateway's spans of the ten before.
async fn send_from(first: u64, last: u64, to: SocketAddr) -> u64 {
    let client = Client::builder(TokioExecutor::new()).build_http();
    for number in first..=last {
        let halves = |tens: u64, is_gateways| {
            (0..10).map(move |ones| half_of_call(10 * tens + ones, is_gateways))
        };
        let engines = halves(number, false).filter(|_| number < last);
        let spans = Vec::from_iter(engines.chain(halves(number - 1, true).filter(|_| number > 1)));
        let mut request = post(
            &format!("http://{to}/v1/traces"),
            body("shop", &spans).to_string(),
        );
        request
            .headers_mut()
            .insert("content-type", "application/json".parse().unwrap());
        if !client
            .request(request)
            .await
            .is_ok_and(|response| response.status() == 200)
        {
            return number;
        }
        tokio::time::sleep(Duration::from_millis(5)).await;
    }
    last + 1
}

async fn send_until_accepted(to: SocketAddr, body: &serde_json::Value) {
    eventually_async("it is accepted", async || send(to, body).await == 200).await;
}

/// `SPANLOOM_KILLS=200` makes it a long run.
#[tokio::test(flavor = "multi_thread")]
async fn no_acknowledged_span_is_lost_by_kills_under_load_and_the_usage_is_exact() {
    let kills = std::env::var("SPANLOOM_KILLS").map_or(5, |count| count.parse().unwrap());
    let (state, receiver) = (tempfile::tempdir().unwrap(), Collector::start(&[]).await);
    receiver.received.lock().only_ids = true;
    let usage = state.path().join("usage.jsonl");
    let outputs = [
        format!("--output=usage={}", usage.display()),
        format!("--output=otlp-http={}", receiver.url()),
    ];
    let start = |wait| {
        collect(
            state.path(),
            &[
                &outputs[0],
                &outputs[1],
                wait,
                "--set=outputs.otlp-http.batch_delay=50ms",
            ],
        )
    };

    let (mut random, mut next) = (fastrand::Rng::with_seed(1), 1);
    for _ in 0..kills {
        let (process, address, _) = start("--set=collect.wait=200ms");
        let sender = tokio::spawn(send_from(next, u64::MAX, address));
        tokio::time::sleep(Duration::from_millis(random.u64(..1200))).await;
        kill(process);
        next = sender.await.unwrap();
    }
    let (mut process, address, _) = start("--set=collect.wait=1s");
    let last = next + 1;
    eventually_async("the last calls are accepted", async || {
        next = send_from(next, last, address).await;
        next > last
    })
    .await;
    let calls = 10 * (last - 1);
    eventually("every span arrives", || {
        receiver.received.lock().ids.len() as u64 == 2 * calls
    });
    eventually("the journal is emptied", || {
        segments(state.path()).is_empty()
    });
    process.stop();

    let totals = process::run(&["usage", "--csv", usage.to_str().unwrap()], &[]).stdout;
    let row = totals.lines().nth(1).unwrap();
    assert!(
        row.starts_with(&format!("{calls},{},{},", 7 * calls, 3 * calls)),
        "{calls} calls: {totals}"
    );
    let lines = std::fs::read_to_string(usage).unwrap().lines().count() as u64;
    eprintln!(
        "{kills} kills, {calls} calls, {} lines repeated",
        lines - calls
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn a_replay_has_the_facts_and_no_credential_and_repeats_nothing_that_was_delivered() {
    let state = tempfile::tempdir().unwrap();
    let (process, address, _) = collect(state.path(), &[TO_FILE, QUICK]);
    let attributes = json!({"http.request.header.authorization": "Bearer sk-canary", "spanloom.fact.shop.size": 4});
    // It has no root, so it stays, and keeps all later requests in the journal.
    let waiting = span(9, 8, "waiting", attributes);
    assert_eq!(send(address, &body("shop", &[waiting])).await, 200);
    assert_eq!(
        send(address, &one_span(1, "delivered", json!({}))).await,
        200
    );
    let size = stored_bytes(state.path()).len();
    eventually("it is marked", || {
        let bytes = stored_bytes(state.path());
        bytes.len() >= size && bytes.ends_with(&1u128.to_be_bytes())
    });
    kill(process);
    assert!(!has(&stored_bytes(state.path()), "canary"));

    let (spans, _) = replayed(state.path());
    assert_eq!(names(&spans), ["waiting"]);
    assert_eq!(spans[0]["spanloom.fact.shop.size"], 4);
    assert_eq!(spans[0]["http.request.header.authorization"], "[redacted]");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_flipped_bit_and_a_torn_tail_cost_only_their_records() {
    let state = tempfile::tempdir().unwrap();
    let (process, address, _) = collect(state.path(), &[TO_FILE, HOLD]);
    for (number, name) in (1..).zip(["first", "flipped", "third", "torn"]) {
        assert_eq!(send(address, &one_span(number, name, json!({}))).await, 200);
    }
    kill(process);
    flip_bit_in(state.path(), "flipped");
    let last = std::fs::File::options()
        .write(true)
        .open(segments(state.path()).pop().unwrap())
        .unwrap();
    last.set_len(last.metadata().unwrap().len() - 3).unwrap();

    let (spans, log) = replayed(state.path());
    assert_eq!(names(&spans), ["first", "third"]);
    assert!(
        log.contains("cut short") && log.contains("checksum"),
        "{log}"
    );
}

#[cfg(target_os = "linux")]
#[tokio::test(flavor = "multi_thread")]
async fn what_cannot_be_written_is_refused_until_there_is_room() {
    let state = tempfile::tempdir().unwrap();
    let (mut process, address, _) =
        collect(state.path(), &[TO_FILE, HOLD, "--set=state.max_size=64KiB"]);
    let large = |number| one_span(number, "large", json!({"text": "x".repeat(40_000)}));
    process.limit_file_size(Some(10_000));
    assert_eq!(send(address, &large(1)).await, 503, "a full disk");
    process.limit_file_size(None);
    assert_eq!(
        [
            send(address, &large(2)).await,
            send(address, &large(3)).await
        ],
        [200; 2]
    );
    assert_eq!(send(address, &large(4)).await, 503, "a full journal");
    assert!(process.stop().stderr.contains("`state.max_size`"));
    assert_eq!(spans::from_json_lines(&process.file("spans")).len(), 2);
}

#[cfg(target_os = "linux")]
#[tokio::test(flavor = "multi_thread")]
async fn a_replay_needs_no_room_on_the_disk() {
    let (state, receiver) = (tempfile::tempdir().unwrap(), Collector::start(&[]).await);
    let (process, address, _) = collect(state.path(), &[TO_FILE, HOLD]);
    let deep = (0..33).fold(
        json!({"intValue": 1}),
        |inner, _| json!({"arrayValue": {"values": [inner]}}),
    );
    for attributes in [json!({"text": "x".repeat(40_000)}), json!({"deep": deep})] {
        let number = 1 + u64::from(attributes["deep"].is_null());
        assert_eq!(
            send(address, &one_span(number, "call", attributes)).await,
            200
        );
    }
    kill(process);

    let output = format!("--output=otlp-http={}", receiver.url());
    let home = [("XDG_STATE_HOME", state.path().to_str().unwrap())];
    let process = Process::start(&["collect", "--http=0", QUICK, &output], &home);
    process.limit_file_size(Some(10_000));
    eventually("both arrive", || {
        receiver.spans().len() == 2 && segments(state.path()).is_empty()
    });
}

#[tokio::test(flavor = "multi_thread")]
async fn a_stop_during_a_replay_splits_no_trace() {
    let state = tempfile::tempdir().unwrap();
    let usage = state.path().join("usage.jsonl");
    let output = format!("--output=usage={}", usage.display());
    let (process, address, _) = collect(state.path(), &[&output, HOLD]);
    let filler = |thousands: u64| {
        Vec::from_iter(
            (0..1000).map(|ones| span(1 + ones % 900, 1000 + thousands, "filler", json!({}))),
        )
    };
    let requests = [vec![half_of_call(1, false)]]
        .into_iter()
        .chain((0..20).map(filler));
    for spans in requests.chain([vec![half_of_call(1, true)]]) {
        assert_eq!(send(address, &body("shop", &spans)).await, 200);
    }
    kill(process);

    let (mut process, _, admin) = collect(state.path(), &[&output, HOLD]);
    while net::metrics(admin, "/metrics").await["spanloom_collect_replayed_spans_total"] == 0 {}
    process.stop();
    let (mut process, ..) = collect(state.path(), &[&output, "--set=collect.max_wait=5s"]);
    eventually("the journal is emptied", || {
        segments(state.path()).is_empty()
    });
    process.stop();
    assert_eq!(std::fs::read_to_string(usage).unwrap().lines().count(), 1);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_new_request_does_not_overtake_a_replay() {
    let state = tempfile::tempdir().unwrap();
    let (process, address, _) = collect(state.path(), &[TO_FILE, HOLD]);
    for thousands in 0..10 {
        let spans =
            Vec::from_iter((1..=1000).map(|ones| half_of_call(1000 * thousands + ones, true)));
        assert_eq!(send(address, &body("shop", &spans)).await, 200);
    }
    kill(process);

    let (_process, address, admin) = collect(state.path(), &[TO_FILE, HOLD]);
    send_until_accepted(address, &one_span(1, "new", json!({}))).await;
    let metrics = net::metrics(admin, "/metrics").await;
    assert_eq!(metrics["spanloom_collect_replayed_spans_total"], 10_000);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_trace_without_a_root_does_not_keep_the_journal_full() {
    let state = tempfile::tempdir().unwrap();
    let settings = [
        TO_FILE,
        QUICK,
        "--set=state.max_size=64KiB",
        "--set=collect.max_wait=1h",
    ];
    let (_process, address, _) = collect(state.path(), &settings);
    assert_eq!(
        send(address, &body("shop", &[span(9, 8, "waiting", json!({}))])).await,
        200
    );
    for number in 1..10 {
        let large = one_span(number, "large", json!({"text": "x".repeat(20_000)}));
        send_until_accepted(address, &large).await;
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_dead_output_holds_up_no_other_and_gets_its_spans_after_a_restart() {
    let (state, receiver) = (tempfile::tempdir().unwrap(), Collector::start(&[]).await);
    receiver.received.lock().standing = Some(Fault::Status(503, 14));
    let output = format!("--output=otlp-http={}", receiver.url());
    let arguments = [
        TO_FILE,
        QUICK,
        &output,
        "--set=outputs.otlp-http.max_queue_traces=8",
    ];
    let (mut process, address, admin) = collect(state.path(), &arguments);
    for number in 1..=100 {
        assert_eq!(
            send(address, &one_span(number, "call", json!({}))).await,
            200
        );
    }
    eventually("the file has all", || {
        process.file("spans").lines().count() == 100
    });
    let metrics = net::metrics(admin, "/metrics").await;
    assert!(metrics[r#"spanloom_output_backlog_bytes{output="otlp-http"}"#] > 5000);
    assert!(
        process
            .stop()
            .stderr
            .contains("has 100 traces in its backlog")
    );

    receiver.received.lock().standing = None;
    let (mut process, ..) = collect(state.path(), &arguments);
    eventually("the backlog is emptied", || {
        segments(state.path()).is_empty()
    });
    process.stop();
    let ids = BTreeSet::from_iter(
        receiver
            .spans()
            .iter()
            .map(|span| span.raw["spanId"].to_string()),
    );
    assert_eq!((ids.len(), receiver.spans().len()), (100, 100));
    assert_eq!(process.file("spans"), "");
}

#[tokio::test(flavor = "multi_thread")]
async fn collectors_that_share_the_folder_take_only_the_journal_of_one_that_has_ended() {
    let state = tempfile::tempdir().unwrap();
    let mut running = Vec::new();
    for (number, name) in (1..).zip(["alive", "killed"]) {
        let (process, address, _) = collect(state.path(), &[TO_FILE, HOLD]);
        assert_eq!(send(address, &one_span(number, name, json!({}))).await, 200);
        running.push(process);
    }
    // Left running, it would itself adopt the journal if the heir took 10 s to start.
    running[0].signal(Signal::STOP);
    kill(running.pop().unwrap());
    let (mut heir, ..) = collect(state.path(), &[TO_FILE, HOLD]);
    heir.wait_for_log("taken up from the journal");
    running[0].signal(Signal::CONT);
    for (process, name) in [(&mut heir, "killed"), (&mut running[0], "alive")] {
        process.stop();
        assert_eq!(
            names(&spans::from_json_lines(&process.file("spans"))),
            [name]
        );
    }
}

/// The fixture has a journal and a backlog. Only the backlog's folder is renamed, since its name
/// depends on the receiver's port.
#[tokio::test(flavor = "multi_thread")]
async fn a_state_folder_of_the_first_version_is_delivered() {
    let state = tempfile::tempdir().unwrap();
    for file in files_under("tests/fixtures/state-v1") {
        let copy = state.path().join("spanloom").join(
            file.strip_prefix(repository("tests/fixtures/state-v1"))
                .unwrap(),
        );
        std::fs::create_dir_all(copy.parent().unwrap()).unwrap();
        std::fs::copy(file, copy).unwrap();
    }
    let forever = "--set=state.max_age=1000000h";
    let (mut process, ..) = collect(
        state.path(),
        &[TO_FILE, forever, "--output=otlp-http=http://127.0.0.1:1"],
    );
    process.wait_for_log("taken up from the journal");
    process.wait_for_log("1 traces from an earlier run");
    process.stop();
    assert_eq!(
        names(&spans::from_json_lines(&process.file("spans"))),
        ["in the journal"]
    );

    let receiver = Collector::start(&[]).await;
    let (mut process, ..) = collect(
        state.path(),
        &[forever, &format!("--output=otlp-http={}", receiver.url())],
    );
    process.wait_for_log("an output otlp-http that this process does not have");
    receiver.received.lock().standing = Some(Fault::Status(503, 14));
    let old = segments(state.path());
    let address = process.address_after("HTTP on http://");
    assert_eq!(send(address, &one_span(3, "new", json!({}))).await, 200);
    process.stop();
    let new = segments(state.path())
        .into_iter()
        .find(|file| !old.contains(file))
        .unwrap();
    for file in old {
        std::fs::rename(&file, new.with_file_name(file.file_name().unwrap())).unwrap();
    }
    receiver.received.lock().standing = None;
    let _process = collect(
        state.path(),
        &[forever, &format!("--output=otlp-http={}", receiver.url())],
    );
    eventually("all arrive", || receiver.spans().len() == 3);
    let stored = receiver
        .spans()
        .into_iter()
        .find(|span| span.name == "in the backlog")
        .unwrap();
    assert_eq!(
        (&stored["size"], &stored.resource["service.name"]),
        (&json!(4), &json!("shop"))
    );
}
