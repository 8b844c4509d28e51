//! The recording API, sampling and the counters.

use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, SystemTime};

use parking_lot::Mutex;
use serde_json::{Value, json};
use spanloom::llm::{Message, Operation};
use spanloom::{SpanContext, SpanHandle, Timestamp, TraceId};

use crate::sandbox::with_probe;
use crate::support::collector::Collector;
use crate::support::{PATIENCE, Rig, builder, eventually, traceparent};

fn at(nanos: u64) -> Timestamp {
    Timestamp::from_monotonic_nanos(nanos)
}

fn names(rig: &Rig) -> Vec<String> {
    rig.spans().into_iter().map(|span| span.name).collect()
}

#[test]
fn a_trace_is_complete_when_its_last_span_ends() {
    let rig = Rig::new(&[
        ("resource.service.name", "gateway"),
        ("resource.replica", "3"),
    ]);
    let root = rig.host.tracer().request("root").start();
    root.set_attribute("n", 1);
    root.set_attribute("n", 2);
    root.set_attribute("bytes", &b"\xff"[..]);
    root.set_attribute("list", &["a", "b"][..]);
    root.set_fact("private", true);
    let (child, handle) = (root.child("child").start(), root.handle());
    root.end();
    rig.host.flush(PATIENCE).unwrap();
    assert_eq!((rig.host.stats().open, &*rig.file("spans.jsonl")), (1, ""));
    std::thread::spawn(move || {
        child.add_link(&SpanContext::parse(&traceparent("01"), None).unwrap())
    })
    .join()
    .unwrap();

    let [root, child] = rig.spans().try_into().unwrap();
    assert_eq!(
        root.attributes,
        json!({"n": 2, "bytes": {"bytesValue": "/w=="}, "list": ["a", "b"]})
    );
    assert_eq!(
        (&root.resource["service.name"], &root.resource["replica"]),
        (&json!("gateway"), &json!(3))
    );
    assert!(child.is_child_of(&root) && root.start <= child.start && root.end <= child.end);
    assert_eq!(child.raw["links"][0]["spanId"], "b7ad6b7169203331");

    // The slot is in use again, and the old handle must not reach it.
    let next = rig.host.tracer().request("next").start();
    handle.set_attribute("stale", true);
    handle.child("late").start().end();
    next.end();
    assert_eq!(
        (rig.span().attributes, rig.host.stats().late_spans),
        (json!({}), 1)
    );
}

#[test]
fn a_spans_times_lie_between_the_readings_of_the_clock_around_them() {
    // The host reads its clocks one after another.
    const SLACK: u64 = 50_000;
    let now = || SystemTime::UNIX_EPOCH.elapsed().unwrap().as_nanos() as u64;
    let rig = Rig::new(&[]);
    let before = now();
    let span = rig.host.tracer().request("request").start();
    let started = now();
    std::thread::sleep(Duration::from_millis(2500));
    let ending = now();
    span.end();
    let ended = now();

    let span = rig.span();
    for (time, earliest, latest) in [(span.start, before, started), (span.end, ending, ended)] {
        assert!(
            (earliest - SLACK..latest + SLACK).contains(&time),
            "{time} is not in {earliest}..{latest}"
        );
    }
}

#[test]
fn handles_on_other_threads_never_write_into_the_next_trace() {
    // Few slots, so each is reused while handles of its earlier traces are still writing.
    let rig = Rig::new(&[("record.max_open_traces", "8")]);
    let (current, done) = (
        Mutex::new((0, SpanHandle::default())),
        AtomicBool::new(false),
    );
    let writes = AtomicUsize::new(0);
    std::thread::scope(|scope| {
        for _ in 0..3 {
            scope.spawn(|| {
                while !done.load(Relaxed) {
                    let (number, handle) = current.lock().clone();
                    for _ in 0..4 {
                        handle.add_event(&number.to_string());
                        handle.child(&number.to_string()).start().end();
                        writes.fetch_add(1, Relaxed);
                        std::thread::yield_now();
                    }
                }
            });
        }
        for number in 1..=1000 {
            let span = rig.host.tracer().request(&number.to_string()).start();
            *current.lock() = (number, span.handle());
            let so_far = writes.load(Relaxed);
            while writes.load(Relaxed) < so_far + 6 {
                std::thread::yield_now();
            }
            span.end();
            if number % 2 == 0 {
                rig.host.flush(PATIENCE).unwrap();
            }
        }
        done.store(true, Relaxed);
    });

    let (spans, stats) = (rig.spans(), rig.host.stats());
    let mut names = HashMap::new();
    for span in &spans {
        let name = *names.entry(&span.raw["traceId"]).or_insert(&span.name);
        let is_own = span.name == *name && span.events.iter().all(|event| event.0 == *name);
        assert!(is_own && span.under("spanloom.") == json!({}), "{span:#?}");
    }
    let lost = stats.dropped.values().sum::<u64>();
    assert_eq!((stats.sampled, names.len() as u64 + lost), (1000, 1000));
    // Some writes came before the seal, and some after it.
    assert!(spans.len() > names.len() && stats.late_spans > 0);
}

#[test]
fn typed_setters_give_all_that_tensorrt_llm_records() {
    let rig = Rig::new(&[("plugins.genai.config.legacy_names", "true")]);
    let span = rig
        .host
        .tracer()
        .request("llm_request")
        .at(at(1_000_000_000))
        .start();
    let messages = [Message::new("user").text("not recorded")];
    span.llm_request(Operation::Completion)
        .id("r")
        .choices(1)
        .max_tokens(9)
        .top_k(None)
        .messages(&messages);
    span.llm_response().finish_reasons(&["stop"]);
    span.llm_usage()
        .input_tokens(5)
        .output_tokens(0)
        .reasoning_tokens(None);
    span.llm_timing()
        .queue(Duration::from_millis(250))
        .first_token(Duration::from_millis(500))
        .prefill_server_selected("ctx:1")
        .decode_server_selected("gen:2")
        .kv_transfer_between(at(1_250_000_000), at(1_375_000_000), 4096);
    span.end_at(at(3_000_000_000));

    let span = rig.span();
    let expected = json!({
        "operation.name": "text_completion", "provider.name": "self_hosted", "request.id": "r",
        "request.n": 1, "request.max_tokens": 9, "response.finish_reasons": ["stop"],
        "usage.input_tokens": 5, "usage.prompt_tokens": 5, "usage.output_tokens": 0, "usage.completion_tokens": 0,
        "latency.e2e": 2.0, "latency.time_in_queue": 0.25, "latency.time_in_wait": 0.125, "latency.time_to_first_token": 0.5,
        "latency.kv_cache_transfer_time": 0.125,
    });
    assert_eq!(
        (&*span.name, span.under("gen_ai.")),
        ("text_completion", expected)
    );
    let events: Value = span
        .events
        .iter()
        .map(|event| json!([event.0, event.2]))
        .collect();
    let expected = json!([
        ["ctx_server.selected", {"server": "ctx:1"}], ["gen_server.selected", {"server": "gen:2"}],
        ["kv_cache_transfer_start", {}], ["kv_cache_transfer_end", {"kv_cache_size": 4096}],
    ]);
    assert_eq!(
        (events, span.events[3].1 - span.start),
        (expected, 375_000_000)
    );
}

#[test]
fn errors_have_an_event_and_a_status_and_a_panic_is_one() {
    let rig = Rig::new(&[]);
    let tracer = rig.host.tracer();
    tracer
        .request("a")
        .start()
        .record_error("timeout", "no token in 5 s");
    tracer
        .request("b")
        .start()
        .record_upstream_error("overloaded", "your prompt was: hello");
    let panicked = std::thread::spawn(move || {
        let _span = tracer.request("c").start();
        std::panic::resume_unwind(Box::new(()));
    });
    assert!(panicked.join().is_err());
    let spans = rig.spans();
    let found: Value = spans
        .iter()
        .map(|s| {
            json!([
                s.error(),
                s.raw["status"]["message"],
                s.events[0].2["exception.message"]
            ])
        })
        .collect();
    let expected = json!([
        ["timeout", "no token in 5 s", "no token in 5 s"],
        ["overloaded", "overloaded", "overloaded"],
        ["panic", "the thread panicked", "the thread panicked"],
    ]);
    assert_eq!(found, expected);
}

#[test]
fn the_children_of_a_span_that_is_too_detailed_move_up() {
    let rig = Rig::new(&[("sampling.detail", "1")]);
    let root = rig.host.tracer().request("root").start();
    let fine = root.child("fine").detail(2).start();
    assert_eq!(
        (fine.is_recording(), fine.context()),
        (false, root.context())
    );
    fine.set_attribute("lost", true);
    root.end();
    fine.child("coarse").detail(1).start().end();
    fine.end();
    let [root, coarse] = rig.spans().try_into().unwrap();
    assert!(coarse.name == "coarse" && coarse.is_child_of(&root) && root.attributes == json!({}));
}

#[test]
fn a_trace_that_meets_a_cap_goes_on_marked() {
    let rig = Rig::new(&[
        ("record.max_trace_size", "64KiB"),
        ("record.max_value_size", "100"),
    ]);
    let span = rig.host.tracer().request("flood").start();
    (0..1_000_000).for_each(|_| span.add_event("event"));
    span.set_attribute("last", "é".repeat(100));
    span.record_error("late", "still recorded");
    span.end();
    let span = rig.span();
    assert_eq!(
        span.under("spanloom."),
        json!({"partial": "size", "truncated": true})
    );
    assert!(
        span.events.len() < 2000 && span.error() == Some("late") && span["last"] == "é".repeat(50)
    );

    let rig = Rig::new(&[("record.max_trace_age", "20ms")]);
    let endless = rig.host.tracer().request("endless").start();
    assert_eq!(
        rig.span().under("spanloom."),
        json!({"partial": "age", "unfinished": true})
    );
    endless.end();
    assert_eq!((rig.spans().len(), rig.host.stats().partial), (0, 1));
}

#[test]
fn what_does_not_fit_is_dropped_at_once_and_counted() {
    let rig = Rig::new(&[("record.max_open_traces", "2")]);
    let open: Vec<_> = (0..5)
        .map(|_| rig.host.tracer().request("open").start())
        .collect();
    assert!(open.iter().all(|span| span.context().is_some()));
    drop(open);
    assert_eq!(
        (rig.spans().len(), rig.host.stats().dropped["too_many_open"]),
        (2, 3)
    );

    // The one worker is stuck in a plugin while these come.
    let rig = with_probe(&[
        ("queue.max_traces", "4"),
        ("plugins.probe.timeout", "500ms"),
    ]);
    rig.chat("loop");
    (0..1000).for_each(|_| rig.chat("m"));
    let (delivered, stats) = (rig.spans().len() as u64, rig.host.stats());
    assert!(stats.dropped["queue_full"] > 0);
    assert_eq!(
        (
            stats.sampled,
            delivered + stats.dropped["queue_full"],
            stats.queued
        ),
        (1001, 1001, 0)
    );
}

#[test]
fn a_parent_decides_unless_told_otherwise() {
    for (mode, expected) in [
        ("follow", &["01", "none 2"][..]),
        ("ignore", &["00", "none 2"]),
        ("force", &["01", "00", "none 2"]),
    ] {
        let rig = Rig::new(&[("sampling.parent", mode), ("sampling.rate", "2")]);
        for name in ["01", "00", "none 1", "none 2"] {
            rig.host
                .tracer()
                .request(name)
                .parent(SpanContext::parse(&traceparent(name), None))
                .start()
                .end();
        }
        assert_eq!(names(&rig), expected, "{mode}");
    }
}

#[test]
fn replicas_decide_a_ratio_alike() {
    let chosen = || {
        let rig = Rig::new(&[("sampling.ratio", "0.25"), ("sampling.parent", "ignore")]);
        for number in 0..=255 {
            let parent = SpanContext::parse(&traceparent("01"), None).unwrap();
            let id =
                TraceId::from_bytes([1, 0, 0, 0, 0, 0, 0, 0, number, 0, 0, 0, 0, 0, 0, 0]).unwrap();
            rig.host
                .tracer()
                .request(&number.to_string())
                .parent(SpanContext::new(id, parent.span_id(), true))
                .start()
                .end();
        }
        names(&rig)
    };
    assert_eq!((chosen().len(), chosen()), (64, chosen()));
}

#[test]
fn keep_rules_rescue_what_was_not_chosen_and_spend_no_count() {
    let keep = [
        ("sampling.keep.errors", "true"),
        ("sampling.keep.slower_than", "1h"),
    ];
    let rig = Rig::new(
        &[
            &keep[..],
            &[("sampling.rate", "4"), ("sampling.count", "1")],
        ]
        .concat(),
    );
    let tracer = rig.host.tracer();
    let plain = tracer.request("plain").start();
    assert!(plain.is_recording() && !plain.context().unwrap().is_sampled());
    plain.end();
    tracer.request("failed").start().record_error("e", "");
    tracer
        .request("slow")
        .at(at(1))
        .start()
        .end_at(at(7_200_000_000_000));
    (0..5).for_each(|_| tracer.request("chosen").start().end());
    assert_eq!(names(&rig), ["failed", "slow", "chosen"]);
    assert_eq!(rig.host.stats().not_kept, 5);
}

#[test]
fn many_threads_and_workers_lose_nothing() {
    let rig = Rig::new(&[("queue.workers", "3")]);
    std::thread::scope(|scope| {
        for _ in 0..8 {
            scope.spawn({
                let host = &rig.host;
                || (0..250).for_each(|_| crate::support::chat(host, "m"))
            });
        }
    });
    let ids: std::collections::HashSet<_> = rig
        .spans()
        .into_iter()
        .map(|s| s.raw["traceId"].to_string())
        .collect();
    assert_eq!(ids.len(), 2000);
}

#[tokio::test(flavor = "multi_thread")]
async fn dropping_the_host_flushes_and_a_tracer_that_outlives_it_does_no_harm() {
    // Only a flush sends this batch.
    let collector = Collector::start(&[]).await;
    let host = builder(&[("outputs.otlp-http.batch_delay", "1h")]);
    let host = host.output("otlp-http", collector.url()).build().unwrap();
    let tracer = host.tracer();
    tracer.request("before").start().end();
    eventually("it is queued", || host.stats().outputs[0].pending == 1);
    drop(host);
    assert_eq!(collector.spans()[0].name, "before");
    assert!(!tracer.request("after").start().is_recording());
}
