//! An OTLP output stores what its receiver does not take, and sends it later.

use std::path::Path;
use std::time::Duration;

use spanloom::{Host, OutputStats};

use super::{flip_bit_in, has, segments, stored_bytes};
use crate::support::collector::{Collector, Fault};
use crate::support::{PATIENCE, builder, eventually};

const DOWN: Option<Fault> = Some(Fault::Status(503, 14));
/// Each trace is then a record of its own.
const ONE_BY_ONE: (&str, &str) = ("outputs.out.max_batch_spans", "1");

fn host(state: &Path, receiver: &Collector, settings: &[(&str, &str)]) -> Host {
    let url = receiver.url();
    let own = [
        ("state.dir", state.to_str().unwrap()),
        ("outputs.out.kind", "otlp-http"),
        ("outputs.out.target", &url),
    ];
    builder(&[&own, settings].concat()).build().unwrap()
}

fn record(host: &Host, names: &[&'static str]) {
    for name in names {
        host.tracer().request(name).start().end();
    }
}

fn ledger(host: &Host) -> OutputStats {
    let output = host.stats().outputs.remove(0);
    assert_eq!(
        output.accepted,
        output.delivered + output.dropped.values().sum::<u64>() + output.pending
    );
    output
}

fn names(receiver: &Collector) -> Vec<String> {
    let mut names = Vec::from_iter(receiver.spans().into_iter().map(|span| span.name));
    names.sort();
    names
}

/// Runs a host during an outage, and returns the receiver once that is over.
async fn stored(state: &Path, settings: &[(&str, &str)], fill: impl FnOnce(&Host)) -> Collector {
    let receiver = Collector::start(&[]).await;
    receiver.received.lock().standing = DOWN;
    let host = host(state, &receiver, settings);
    fill(&host);
    host.shutdown(PATIENCE).unwrap();
    assert_eq!(ledger(&host).stored, ledger(&host).accepted);
    receiver.received.lock().standing = None;
    receiver
}

fn drained(state: &Path, receiver: &Collector, settings: &[(&str, &str)]) -> OutputStats {
    let host = host(state, receiver, settings);
    eventually("the backlog is emptied", || segments(state).is_empty());
    ledger(&host)
}

#[tokio::test(flavor = "multi_thread")]
async fn a_healthy_receiver_causes_no_write() {
    let (state, receiver) = (tempfile::tempdir().unwrap(), Collector::start(&[]).await);
    let host = host(state.path(), &receiver, &[]);
    record(&host, &["call"; 2000]);
    host.shutdown(PATIENCE).unwrap();
    assert_eq!(receiver.spans().len(), 2000);
    assert_eq!(state.path().read_dir().unwrap().count(), 0);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_stop_during_an_outage_loses_nothing_in_any_protocol() {
    for setting in [
        ("outputs.out.kind", "otlp-grpc"),
        ("outputs.out.json", "true"),
        ONE_BY_ONE,
    ] {
        let state = tempfile::tempdir().unwrap();
        let settings = [setting, ("resource.\"service.name\"", "shop")];
        let receiver = stored(state.path(), &settings, |host| {
            record(host, &["a", "b", "c"])
        })
        .await;
        assert_eq!(drained(state.path(), &receiver, &[setting]).delivered, 3);
        assert_eq!(names(&receiver), ["a", "b", "c"]);
        assert_eq!(receiver.spans()[0].resource["service.name"], "shop");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_full_queue_spills_and_new_traces_pass_the_backlog() {
    let (state, receiver) = (tempfile::tempdir().unwrap(), Collector::start(&[]).await);
    receiver.received.lock().standing = DOWN;
    let settings = [
        ONE_BY_ONE,
        ("outputs.out.max_queue_traces", "20"),
        ("outputs.out.max_queue_size", "16KiB"),
    ];
    let host = host(state.path(), &receiver, &settings);
    for sent in 1..=60 {
        record(&host, &["old"; 5]);
        eventually("there is room", || ledger(&host).stored + 15 >= 5 * sent);
    }
    receiver.received.lock().latency = Duration::from_millis(100);
    receiver.received.lock().standing = None;
    eventually("it is back", || !receiver.spans().is_empty());
    record(&host, &["new"]);
    eventually("all arrive", || ledger(&host).delivered == 301);
    let position = receiver
        .spans()
        .iter()
        .position(|span| span.name == "new")
        .unwrap();
    assert!(position < 250, "{position}");
    assert_eq!(receiver.spans().len(), 301);
    eventually("the backlog is emptied", || {
        segments(state.path()).is_empty()
    });
}

#[tokio::test(flavor = "multi_thread")]
async fn a_trace_that_waits_is_stored_with_no_stop_and_no_full_queue() {
    let (state, receiver) = (
        tempfile::tempdir().unwrap(),
        Collector::start(&[Fault::Stall]).await,
    );
    let host = host(state.path(), &receiver, &[("outputs.out.timeout", "100h")]);
    record(&host, &["stalled"]);
    eventually("it is stored", || {
        has(&stored_bytes(state.path()), "stalled")
    });
    // It would never end if it waited for the receiver.
    host.shutdown(Duration::MAX).unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn what_is_stored_has_passed_the_outputs_content_filter() {
    let state = tempfile::tempdir().unwrap();
    let settings = [("record.content", "true"), ("outputs.out.content", "false")];
    let ask = |host: &Host| {
        let span = host.tracer().request("ask").start();
        span.set_content_fact("llm.request.system", "canary");
        span.set_fact("llm.operation", "chat");
        span.set_attribute("shop.aisle", "seven");
    };
    stored(state.path(), &settings, ask).await;
    let bytes = stored_bytes(state.path());
    assert!(has(&bytes, "seven") && !has(&bytes, "canary"));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_backlog_goes_to_no_other_endpoint_or_account() {
    let state = tempfile::tempdir().unwrap();
    let receiver = stored(state.path(), &[], |host| record(host, &["old"])).await;
    let headers = state.path().join("headers");
    std::fs::write(&headers, "authorization: Bearer other\n").unwrap();
    let elsewhere = format!("{}/other", receiver.url());
    for setting in [
        ("outputs.out.target", &*elsewhere),
        ("outputs.out.headers_file", headers.to_str().unwrap()),
        ("outputs.out.content", "false"),
    ] {
        let host = host(state.path(), &receiver, &[setting]);
        record(&host, &["new"]);
        host.flush(PATIENCE).unwrap();
        assert_eq!(ledger(&host).accepted, 1, "{setting:?}");
    }
    drained(state.path(), &receiver, &[]);
    assert_eq!(names(&receiver), ["new", "new", "new", "old"]);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_refusal_that_is_not_about_the_request_keeps_the_backlog() {
    let state = tempfile::tempdir().unwrap();
    let receiver = stored(state.path(), &[], |host| record(host, &["a"])).await;
    (receiver.received.lock().faults).extend([
        Fault::Status(404, 5),
        Fault::Status(401, 16),
        Fault::Page,
    ]);
    assert_eq!(drained(state.path(), &receiver, &[]).delivered, 1);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_damaged_record_costs_only_its_traces() {
    let state = tempfile::tempdir().unwrap();
    let receiver = stored(state.path(), &[ONE_BY_ONE], |host| {
        record(host, &["first", "flipped", "third"])
    })
    .await;
    flip_bit_in(state.path(), "flipped");
    assert_eq!(
        drained(state.path(), &receiver, &[]).dropped,
        [("damaged", 1)].into()
    );
    assert_eq!(names(&receiver), ["first", "third"]);
}

/// As after a kill between deleting one segment and noting that anywhere.
#[tokio::test(flavor = "multi_thread")]
async fn a_missing_or_empty_segment_stops_no_start() {
    let state = tempfile::tempdir().unwrap();
    let settings = [
        ONE_BY_ONE,
        ("state.max_age", "1h"),
        ("state.max_size", "2000B"),
    ];
    let receiver = stored(state.path(), &settings, |host| {
        record(host, &["a", "b", "c", "d"])
    })
    .await;
    let files = segments(state.path());
    assert_eq!(files.len(), 4);
    std::fs::remove_file(&files[0]).unwrap();
    std::fs::write(&files[2], "").unwrap();
    drained(state.path(), &receiver, &[]);
    assert_eq!(names(&receiver), ["b", "d"]);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_folder_that_vanishes_costs_a_running_host_nothing() {
    let (state, receiver) = (tempfile::tempdir().unwrap(), Collector::start(&[]).await);
    receiver.received.lock().standing = DOWN;
    let host = host(state.path(), &receiver, &[]);
    for name in ["a", "b"] {
        record(&host, &[name]);
        host.flush(PATIENCE).unwrap();
        assert_eq!(segments(state.path()).len(), 1);
        std::fs::remove_dir_all(state.path()).unwrap();
    }
    receiver.received.lock().standing = None;
    eventually("both arrive", || names(&receiver) == ["a", "b"]);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_full_backlog_drops_and_counts_and_an_old_one_expires() {
    let (state, receiver) = (tempfile::tempdir().unwrap(), Collector::start(&[]).await);
    receiver.received.lock().standing = DOWN;
    let settings = [
        ONE_BY_ONE,
        ("state.max_size", "1KiB"),
        ("outputs.out.max_queue_traces", "8"),
    ];
    let full = host(state.path(), &receiver, &settings);
    eventually("it is full", || {
        record(&full, &["call"]);
        stored_bytes(state.path()).len() >= 1024 && ledger(&full).dropped.contains_key("queue_full")
    });
    assert!(full.shutdown(Duration::from_secs(2)).is_err());
    assert!(stored_bytes(state.path()).len() < 2048);

    let (stored, files) = (ledger(&full).stored, segments(state.path()));
    for file in files {
        let name = file
            .file_name()
            .unwrap()
            .to_str()
            .unwrap()
            .rsplit_once("-1")
            .unwrap()
            .0;
        std::fs::rename(
            &file,
            file.with_file_name(format!("{name}-1000.segment-v1")),
        )
        .unwrap();
    }
    let later = host(state.path(), &receiver, &[]);
    eventually("it expires", || {
        ledger(&later).dropped == [("expired", stored)].into()
    });
    assert!(segments(state.path()).is_empty());
}

#[tokio::test(flavor = "multi_thread")]
async fn a_stored_trace_that_the_receiver_never_takes_is_dropped_alone() {
    let state = tempfile::tempdir().unwrap();
    let receiver = stored(state.path(), &[], |host| {
        record(host, &["a", "poison", "b"])
    })
    .await;
    receiver.received.lock().on_poison = Some(Fault::TooLarge);
    assert_eq!(
        drained(state.path(), &receiver, &[]).dropped,
        [("rejected", 1)].into()
    );
    assert_eq!(names(&receiver), ["a", "b"]);
}

#[cfg(target_os = "linux")]
#[tokio::test(flavor = "multi_thread")]
async fn a_large_backlog_is_not_read_into_memory() {
    use crate::support::process::Process;

    let state = tempfile::tempdir().unwrap();
    let text = "x".repeat(200_000);
    let fill = |host: &Host| {
        for _ in 0..20 {
            (0..50).for_each(|_| {
                host.tracer()
                    .request("large")
                    .start()
                    .set_attribute("text", text.clone())
            });
            host.flush(PATIENCE).unwrap();
        }
    };
    let receiver = stored(state.path(), &[], fill).await;
    receiver.received.lock().only_ids = true;
    let settings = [
        format!("--set=state.dir={}", state.path().display()),
        format!(
            "--set=outputs.out={{kind='otlp-http',target='{}'}}",
            receiver.url()
        ),
    ];
    let (mut process, _) = Process::proxy(
        receiver.address,
        &[
            &settings[0],
            &settings[1],
            "--set=plugins.genai.enabled=false",
        ],
        &[],
    );
    let at_start = process.peak_kibibytes();
    eventually("all arrive", || receiver.received.lock().ids.len() == 1000);
    let grown = process.peak_kibibytes() - at_start;
    assert!(
        grown < 100 << 10,
        "{grown} KiB more for a backlog of 200 MB"
    );
    process.stop();
}
