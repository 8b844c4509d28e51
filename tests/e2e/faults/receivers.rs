//! Receivers that are slow, that refuse one batch for ever, or that are no receivers.

use std::time::Duration;

use futures_util::future::join_all;
use rustix::process::Signal;
use serde_json::{Value, json};

use crate::collect::{body, send, span, start};
use crate::export::{KINDS, exporting, ledger, one_request};
use crate::support::collector::{Collector, Fault};
use crate::support::process::{Process, run};
use crate::support::{PATIENCE, chat, eventually, net};

/// `crate::state` has the same faults with a journal and a backlog.
const IN_MEMORY: &str = "--set=state.enabled=false";

const RESOURCE_EXHAUSTED: Fault = Fault::Status(429, 8);

/// One span for each number, each in a trace of its own.
fn traces(numbers: std::ops::Range<u64>) -> Vec<Value> {
    let trace = |number: u64| {
        let mut span = span(1, 0, "span", json!({}));
        span["traceId"] = format!("{:032x}", number + 1).into();
        span["spanId"] = format!("{:016x}", number + 1).into();
        span
    };
    numbers.map(trace).collect()
}

#[tokio::test(flavor = "multi_thread")]
async fn the_spans_of_forty_pods_go_in_one_request() {
    for (kind, json) in [(KINDS[0], "false"), (KINDS[1], "false"), (KINDS[1], "true")] {
        let next = Collector::start(&[]).await;
        let host = exporting(kind, &next.url(), &[("batch_delay", "1h"), ("json", json)]);
        let (address, collector, serving) = start(&host).await;
        for pod in 0..40 {
            assert_eq!(
                send(address, &body(&pod.to_string(), &traces(pod..pod + 1))).await,
                200
            );
        }
        serving.abort();
        drop(serving.await);
        // That hands on all that it holds.
        drop(collector);
        eventually("all are queued", || ledger(&host).pending == 40);
        host.flush(PATIENCE).unwrap();

        let pods: Vec<_> = next
            .spans()
            .iter()
            .map(|span| span.resource["service.name"].clone())
            .collect();
        assert_eq!(
            pods,
            Vec::from_iter((0..40).map(|pod| json!(pod.to_string())))
        );
        assert_eq!(next.received.lock().requests.len(), 1);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn several_requests_are_in_flight_and_no_more_than_is_set() {
    for kind in KINDS {
        let collector = Collector::start(&[]).await;
        let settings = [
            ("max_batch_spans", "1"),
            ("max_in_flight", "5"),
            ("timeout", "1h"),
        ];
        let host = exporting(kind, &collector.url(), &settings);
        (0..10).for_each(|_| chat(&host, "m"));
        host.flush(PATIENCE).unwrap();
        collector.received.lock().standing = Some(Fault::Stall);
        (0..20).for_each(|_| chat(&host, "m"));
        eventually("five are sent", || {
            collector.received.lock().requests.len() >= 15
        });
        host.shutdown(Duration::from_millis(300)).unwrap_err();
        assert_eq!(collector.received.lock().requests.len(), 15);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_trace_that_is_always_refused_holds_up_no_other_and_is_dropped_alone() {
    let cases = [
        (KINDS[0], RESOURCE_EXHAUSTED),
        (KINDS[0], Fault::Reset),
        (KINDS[1], Fault::Reset),
    ];
    let run = async |(kind, fault)| {
        let collector = Collector::start(&[]).await;
        collector.received.lock().on_poison = Some(fault);
        let host = exporting(kind, &collector.url(), &[("max_in_flight", "1")]);
        let test = move || {
            (0..100).for_each(|number| chat(&host, if number == 37 { "poison" } else { "m" }));
            eventually("its neighbours arrive", || ledger(&host).delivered == 99);
            let mut healthy = 99;
            eventually("it is dropped", || {
                chat(&host, "later");
                healthy += 1;
                host.flush(Duration::from_millis(300)).is_ok()
            });
            (ledger(&host), healthy)
        };
        let (ledger, healthy) = tokio::task::spawn_blocking(test).await.unwrap();
        assert_eq!(
            (ledger.delivered, ledger.dropped),
            (healthy, [("rejected", 1)].into())
        );
        assert_eq!(collector.spans().len() as u64, healthy);
    };
    join_all(cases.map(run)).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn batches_that_are_all_too_large_are_halved_until_they_pass() {
    for (kind, fault) in [
        (KINDS[0], RESOURCE_EXHAUSTED),
        (KINDS[0], Fault::TooLarge),
        (KINDS[1], Fault::Reset),
        (KINDS[1], Fault::TooLarge),
    ] {
        let collector = Collector::start(&[]).await;
        collector.received.lock().over = Some((5000, fault));
        let host = exporting(kind, &collector.url(), &[("batch_delay", "1h")]);
        (0..100).for_each(|_| chat(&host, "m"));
        host.flush(PATIENCE).unwrap();
        assert_eq!(
            (ledger(&host).delivered, collector.spans().len()),
            (100, 100)
        );
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn an_outage_that_looks_like_a_bad_batch_loses_nothing() {
    let run = async |(kind, fault)| {
        let collector = Collector::start(&[]).await;
        let host = exporting(kind, &collector.url(), &[]);
        let test = move || {
            chat(&host, "before");
            host.flush(PATIENCE).unwrap();
            collector.received.lock().standing = Some(fault);
            // Longer than it takes to drop a bad trace, and with the short pauses of a flush.
            for _ in 0..3 {
                (0..5).for_each(|_| chat(&host, "during"));
                host.flush(Duration::from_secs(4)).unwrap_err();
            }
            collector.received.lock().standing = None;
            host.flush(PATIENCE).unwrap();
            assert_eq!((ledger(&host).delivered, collector.spans().len()), (16, 16));
        };
        tokio::task::spawn_blocking(test).await.unwrap();
    };
    join_all([(KINDS[0], RESOURCE_EXHAUSTED), (KINDS[1], Fault::Reset)].map(run)).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_web_page_is_no_delivery_and_a_warning_is_shown() {
    for kind in KINDS {
        let collector = Collector::start(&[Fault::Page, Fault::Reject(0)]).await;
        let flag = format!("--output={kind}={}", collector.url());
        let log = one_request(&[&flag], &[]).await;
        assert!(log.contains("dropped 1 of 1 traces (rejected)"), "{log}");
        let log = one_request(&[&flag], &[]).await;
        assert!(
            log.contains("warns: too old") && !log.contains("dropped"),
            "{log}"
        );
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_large_trace_does_not_wait_for_the_outputs_to_be_idle() {
    let next = Collector::start(&[Fault::Stall]).await;
    let host = exporting(KINDS[1], &next.url(), &[("timeout", "1h")]);
    chat(&host, "m");
    eventually("one is pending", || ledger(&host).pending == 1);
    let (address, _collector, _serving) = start(&host).await;
    let text = json!({"text": "x".repeat(2 << 20)});
    for id in (1..=5).rev() {
        let part = span(id, id - 1, "span", text.clone());
        assert_eq!(send(address, &body("engine", &[part])).await, 200);
    }
    eventually("it is queued as well", || ledger(&host).pending == 2);
    host.shutdown(Duration::ZERO).unwrap_err();
}

fn collect(next: &Collector, flags: &[&str]) -> (Process, std::net::SocketAddr) {
    let output = format!("--output=otlp-http={}", next.url());
    let own = [
        "collect",
        "--http=0",
        "--admin=0",
        "--set=collect.wait=1h",
        &output,
    ];
    let mut process = Process::start(&[&own, flags].concat(), &[]);
    let address = process.address_after("over HTTP on http://");
    (process, address)
}

#[tokio::test(flavor = "multi_thread")]
async fn a_clean_stop_delivers_all_that_collect_has_accepted() {
    // One export at a time would need 20 s for these.
    const SPANS: u64 = 8000;
    let next = Collector::start(&[]).await;
    next.received.lock().latency = Duration::from_millis(50);
    next.received.lock().only_ids = true;
    let small = [
        "--set=outputs.otlp-http.max_batch_spans=20",
        "--set=outputs.otlp-http.max_queue_traces=1000",
    ];
    let (mut process, address) = collect(&next, &small);
    for first in (0..SPANS).step_by(500) {
        assert_eq!(
            send(address, &body("a", &traces(first..first + 500))).await,
            200
        );
    }
    assert_eq!(send(address, &json!([1])).await, 400);

    let admin = process.address_after("admin routes are on http://");
    let metrics = net::metrics(admin, "/metrics").await;
    let metric = |name: &str| metrics[&format!("spanloom_collect_{name}")];
    assert_eq!(
        [
            "accepted_spans_total",
            "gathering_traces",
            "gathering_spans"
        ]
        .map(metric),
        [SPANS; 3]
    );
    assert!(
        metric("used_bytes") > SPANS * 100
            && metric(r#"refused_requests_total{reason="malformed"}"#) == 1
    );
    let log = process.stop().stderr;
    assert_eq!(next.received.lock().ids.len() as u64, SPANS, "{log}");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_stop_ends_at_its_deadline_or_a_second_signal_and_says_what_was_lost() {
    for (deadline, signals) in [("200ms", 1), ("1h", 2)] {
        let next = Collector::start(&[Fault::Stall; 9]).await;
        let (mut process, address) = collect(
            &next,
            &[
                &format!("--set=collect.drain_timeout={deadline}"),
                IN_MEMORY,
            ],
        );
        assert_eq!(send(address, &body("a", &traces(0..10))).await, 200);
        if signals == 2 {
            process.signal(Signal::TERM);
            process.wait_for_log("stopping");
        }
        process.signal(Signal::TERM);
        let ended = process.wait();
        let log = ended.stderr;
        assert!(log.contains("dropped 10 of 10 traces (shutdown)"), "{log}");
        assert_eq!(ended.code, Some(1));
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn at_a_stop_a_dead_output_costs_a_healthy_one_nothing() {
    const SPANS: u64 = 3000;
    let dead = Collector::start(&[]).await;
    dead.received.lock().standing = Some(Fault::Status(503, 14));
    let flags = [
        IN_MEMORY,
        "--output=otlp-json=healthy",
        "--set=outputs.otlp-http.max_queue_traces=100",
        "--set=queue.max_traces=500",
        "--set=collect.drain_timeout=1h",
    ];
    let (mut process, address) = collect(&dead, &flags);
    for first in (0..SPANS).step_by(500) {
        let request = body("a", &traces(first..first + 500));
        assert_eq!(send(address, &request).await, 200);
    }
    process.signal(Signal::TERM);
    eventually("the healthy output has them all", || {
        process.file("healthy").lines().count() as u64 == SPANS
    });

    process.signal(Signal::TERM);
    let ended = process.wait();
    let said = format!("output otlp-http dropped {SPANS} of {SPANS} traces (shutdown)");
    assert!(ended.stderr.contains(&said), "{}", ended.stderr);
    assert_eq!(ended.code, Some(1));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_receiver_that_answers_401_fails_collect_and_convert() {
    let next = Collector::start(&[]).await;
    next.received.lock().standing = Some(Fault::Status(401, 16));
    let request = body("a", &traces(0..10));
    let (mut process, address) = collect(&next, &[]);
    assert_eq!(send(address, &request).await, 200);
    process.signal(Signal::TERM);

    let input = process.folder.path().join("in.json");
    std::fs::write(&input, request.to_string()).unwrap();
    let output = format!("--output=otlp-http={}", next.url());
    let converted = run(&["convert", input.to_str().unwrap(), &output], &[]);

    for ended in [process.wait(), converted] {
        let log = ended.stderr;
        assert!(log.contains("dropped 10 of 10 traces (rejected)"), "{log}");
        assert_eq!(ended.code, Some(1), "{log}");
    }
}
