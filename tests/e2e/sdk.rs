//! A gateway that already has `tracing` and the OpenTelemetry SDK.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use axum::extract::Request;
use axum::middleware::{Next, from_fn};
use axum::routing::post as route_post;
use axum::{Extension, Router};
use http_body_util::BodyExt;
use opentelemetry::baggage::BaggageExt;
use opentelemetry::trace::{Span as _, TraceContextExt, Tracer, TracerProvider};
use opentelemetry::{Context, KeyValue};
use opentelemetry_sdk::Resource;
use opentelemetry_sdk::error::OTelSdkResult;
use opentelemetry_sdk::trace::{
    Sampler, SamplingDecision, SamplingResult, SdkTracer, SdkTracerProvider, ShouldSample,
    Span as SdkSpan, SpanData, SpanExporter,
};
use parking_lot::Mutex;
use serde_json::json;
use spanloom::http::TraceLayer;
use spanloom::otel_0_33::{SpanProcessor, extract, inject};
use spanloom::{SpanContext, SpanHandle};
use tower::ServiceExt;
use tracing::subscriber::DefaultGuard;
use tracing::{Instrument, info_span};
use tracing_subscriber::layer::SubscriberExt;

use crate::support::process::{self, Process};
use crate::support::spans::{self, Span};
use crate::support::{CHAT, PATIENCE, Rig, builder, eventually, post, traceparent};

fn provider(rig: &Rig, sampler: impl ShouldSample + 'static) -> SdkTracerProvider {
    SdkTracerProvider::builder()
        .with_sampler(sampler)
        .with_resource(Resource::builder_empty().with_service_name("shop").build())
        .with_span_processor(SpanProcessor::new(&rig.host).unwrap())
        .build()
}

fn subscribe(provider: &SdkTracerProvider) -> DefaultGuard {
    let layer = tracing_opentelemetry::layer().with_tracer(provider.tracer("gateway"));
    tracing::subscriber::set_default(tracing_subscriber::registry().with(layer))
}

/// The spans of each trace as the plugins saw it, once the ledger adds up.
fn traces(rig: &Rig) -> Vec<Vec<Span>> {
    rig.host.flush(PATIENCE).unwrap();
    let stats = rig.host.stats();
    let lost = stats.not_kept + stats.dropped.values().sum::<u64>();
    assert_eq!(stats.sampled, stats.open + lost + stats.outputs[0].accepted);
    let file = rig.file("spans.jsonl");
    file.lines().map(spans::from_json_lines).collect()
}

fn names(spans: &[Span]) -> Vec<&str> {
    spans.iter().map(|span| &*span.name).collect()
}

/// Sends a request through a `tracing` middleware, then the layer, then a handler that uses both
/// kinds of span. Returns the `traceparent` that the handler would pass on.
async fn through_both(rig: &Rig) -> SpanContext {
    async fn chat(Extension(span): Extension<SpanHandle>, request: Request) -> String {
        let routing = async {
            tokio::task::yield_now().await;
            tracing::info!(replica = 2, "chosen");
        };
        routing.instrument(info_span!("route")).await;
        span.child("attempt").start().end();
        let passed_on = request.headers()["traceparent"]
            .to_str()
            .unwrap()
            .to_owned();
        request.into_body().collect().await.unwrap();
        passed_on
    }
    let outer = |request: Request, next: Next| next.run(request).instrument(info_span!("outer"));
    let app = Router::new()
        .route(CHAT, route_post(chat))
        .layer(TraceLayer::new(&rig.host).under_current_span())
        .layer(from_fn(outer));
    let mut request = post(CHAT, r#"{"model":"m"}"#);
    (request.headers_mut()).insert("traceparent", traceparent("01").parse().unwrap());
    let answer = app.oneshot(request).await.unwrap().into_body().collect();
    let answer = answer.await.unwrap().to_bytes();
    str::from_utf8(&answer).unwrap().parse().unwrap()
}

#[tokio::test]
async fn both_kinds_of_span_form_one_tree() {
    let rig = Rig::new(&[]);
    let _subscribed = subscribe(&provider(&rig, Sampler::AlwaysOn));
    let passed_on = through_both(&rig).await;

    let [spans] = traces(&rig).try_into().unwrap();
    assert_eq!(names(&spans), ["outer", "chat m", "route", "attempt"]);
    let [outer, chat, route, attempt] = spans.try_into().unwrap();
    assert!(chat.is_child_of(&outer) && route.is_child_of(&chat) && attempt.is_child_of(&chat));
    assert_eq!(chat.raw["spanId"], passed_on.span_id().to_string());
    assert_eq!(route.events[0].2["replica"], 2);
    // The two clocks agree, and no parent is called remote.
    assert!(outer.start <= chat.start && chat.start <= route.start && route.end <= attempt.start);
    for span in [outer, chat, route, attempt] {
        assert_eq!(span.resource["service.name"], "shop");
        assert_eq!(span.raw["flags"].as_u64().unwrap() & 0x301, 0x101);
    }
}

#[tokio::test]
async fn what_the_sdk_does_not_sample_the_layer_does_not_record() {
    let rig = Rig::new(&[]);
    let _subscribed = subscribe(&provider(&rig, Sampler::AlwaysOff));
    assert!(!through_both(&rig).await.is_sampled());
    assert_eq!((traces(&rig).len(), rig.host.stats().not_sampled), (0, 1));
}

#[test]
fn a_tracing_span_gets_the_plugins_whatever_the_hosts_sampling_says() {
    let rig = Rig::new(&[("sampling.rate", "0"), ("sampling.keep.errors", "true")]);
    let _subscribed = subscribe(&provider(&rig, Sampler::AlwaysOn));
    drop(info_span!(
        "request",
        spanloom.fact.llm.operation = "chat",
        spanloom.fact.llm.request.model = "m",
        spanloom.fact.llm.usage.input_tokens = 41usize,
    ));
    // It goes on by itself.
    eventually("it arrives", || rig.host.stats().outputs[0].delivered == 1);
    let span = rig.span();
    assert_eq!(
        (&*span.name, span.under("spanloom.")),
        ("chat m", json!({}))
    );
    assert_eq!(span.under("gen_ai.usage."), json!({"input_tokens": 41}));
}

#[test]
fn what_the_sdk_only_records_is_left_to_the_keep_rules() {
    #[derive(Clone, Debug)]
    struct RecordOnly;

    impl ShouldSample for RecordOnly {
        fn should_sample(
            &self,
            _: Option<&Context>,
            _: opentelemetry::TraceId,
            _: &str,
            _: &opentelemetry::trace::SpanKind,
            _: &[KeyValue],
            _: &[opentelemetry::trace::Link],
        ) -> SamplingResult {
            SamplingResult {
                decision: SamplingDecision::RecordOnly,
                attributes: Vec::new(),
                trace_state: Default::default(),
            }
        }
    }

    for (keep, expected) in [("true", &["bad"][..]), ("false", &[])] {
        let rig = Rig::new(&[("sampling.keep.errors", keep)]);
        let _subscribed = subscribe(&provider(&rig, RecordOnly));
        drop(info_span!("good"));
        drop(info_span!("bad", otel.status_code = "error"));
        assert_eq!(names(&traces(&rig).concat()), expected);
    }
}

#[test]
fn a_context_converts_both_ways() {
    let ours = SpanContext::parse(&traceparent("03"), Some("a=1,b=2")).unwrap();
    let theirs = inject(
        &ours,
        &Context::new().with_baggage([KeyValue::new("k", "v")]),
    );
    assert!(theirs.span().span_context().is_remote());
    assert_eq!(theirs.baggage().get("k").unwrap().as_str(), "v");
    assert_eq!(extract(&theirs), Some(ours));
    assert_eq!(extract(&Context::new()), None);
}

#[test]
fn a_trace_waits_for_a_child_that_outlives_its_parent() {
    let rig = Rig::new(&[]);
    let tracer = provider(&rig, Sampler::AlwaysOn).tracer("gateway");
    let root = rig.host.tracer().request("ours").start();
    let under = inject(root.context().unwrap(), &Context::new());
    let mut child = tracer.start_with_context("theirs", &under);
    root.end();
    assert_eq!((traces(&rig).len(), rig.host.stats().open), (0, 1));

    child.end();
    let [spans] = traces(&rig).try_into().unwrap();
    assert_eq!(names(&spans), ["ours", "theirs"]);
}

#[test]
fn a_flush_sends_what_has_ended_and_a_cap_marks_what_never_does() {
    for (age, mark) in [
        ("30m", None),
        ("30m", Some("shutdown")),
        ("1ms", Some("age")),
    ] {
        let rig = Rig::new(&[("record.max_trace_age", age)]);
        let provider = provider(&rig, Sampler::AlwaysOn);
        let tracer = provider.tracer("gateway");
        let (_alone, open) = (tracer.start("alone"), tracer.start("open"));
        let open = Context::new().with_span(open);
        tracer.start_with_context("ended", &open).end();
        match mark {
            None => provider.force_flush().unwrap(),
            Some("shutdown") => rig.host.shutdown(PATIENCE).unwrap(),
            Some(_) => eventually("they age", || {
                rig.host.stats().open == 0 && rig.host.stats().partial == 1
            }),
        }
        let [span] = traces(&rig).concat().try_into().unwrap();
        assert_eq!(
            (&*span.name, span["spanloom.partial"].as_str()),
            ("ended", mark)
        );
        assert_eq!(
            rig.host.stats().dropped.get("unfinished"),
            mark.and(Some(&1))
        );
    }
}

#[test]
fn a_span_that_does_not_fit_is_counted_and_holds_up_nothing() {
    let rig = Rig::new(&[("queue.max_size", "64KiB")]);
    let tracer = provider(&rig, Sampler::AlwaysOn).tracer("gateway");
    tracer.in_span("small", |context| {
        let mut huge = tracer.start_with_context("huge", &context);
        huge.set_attribute(KeyValue::new("text", "x".repeat(1 << 20)));
    });
    let [span] = traces(&rig).concat().try_into().unwrap();
    assert_eq!(
        (&*span.name, span["spanloom.partial"].as_str()),
        ("small", Some("size"))
    );
    assert_eq!(rig.host.stats().dropped_spans, 1);
}

#[test]
fn many_threads_lose_nothing_although_another_output_is_down() {
    let (_port, down) = crate::support::net::closed_port();
    let rig = Rig::with(|_| {
        builder(&[("outputs.otlp-http.max_queue_traces", "10")])
            .output("otlp-http", format!("http://{down}"))
    });
    let tracer = provider(&rig, Sampler::AlwaysOn).tracer("gateway");
    let ours = rig.host.tracer();
    let request = |_| {
        tracer.in_span("theirs", |context| {
            ours.request("ours").parent(extract(&context)).start().end()
        })
    };
    std::thread::scope(|scope| {
        (0..4).for_each(|_| drop(scope.spawn(|| (0..500).for_each(request))))
    });
    eventually("the file has them all", || {
        rig.host.stats().outputs[1].delivered == 2000
    });
    rig.host.shutdown(Duration::from_millis(50)).unwrap_err();
    let file = rig.file("spans.jsonl");
    assert!(
        file.lines()
            .all(|line| spans::from_json_lines(line).len() == 2)
    );
}

#[tokio::test]
async fn a_request_that_is_not_recorded_still_gives_the_handler_its_context() {
    let rig = Rig::new(&[]);
    let current = || async { extract(&Context::current()).unwrap().to_string() };
    let app = Router::new().route(CHAT, route_post(current));
    let app = app.layer(TraceLayer::new(&rig.host).under_current_span());
    let request = http::Request::post(CHAT).header("traceparent", traceparent("00"));
    let answer = app.oneshot(request.body(String::new()).unwrap()).await;
    assert_eq!(
        answer.unwrap().collect().await.unwrap().to_bytes(),
        traceparent("00")
    );
}

#[test]
fn the_hosts_resource_settings_and_monotonic_clock_apply_to_both() {
    let rig = Rig::with(|folder| {
        builder(&[("resource.service.name", "mine")])
            .output("triton", folder.join("triton").display())
    });
    let tracer = provider(&rig, Sampler::AlwaysOn).tracer("gateway");
    tracer.in_span("theirs", |context| {
        let ours = rig
            .host
            .tracer()
            .request("ours")
            .parent(extract(&context))
            .start();
        ours.inference("m");
        ours.add_event_at(
            "REQUEST_START",
            spanloom::Timestamp::from_monotonic_nanos(12345),
            [],
        );
    });
    let spans = traces(&rig).concat();
    assert_eq!(
        Vec::from_iter(spans.iter().map(|span| &span.resource["service.name"])),
        ["mine"; 2]
    );
    assert!(
        rig.file("triton")
            .contains(r#"{"name":"REQUEST_START","ns":12345}"#),
        "{}",
        rig.file("triton")
    );
}

/// Only a global subscriber sees the threads that export.
#[test]
fn the_spans_of_a_grpc_export_are_not_exported() {
    if process::passed_alone() {
        return;
    }
    let mut collector = Process::start(&["collect", "--grpc=0", "--output=otlp-json=-"], &[]);
    let url = format!("http://{}", collector.address_after("gRPC on http://"));
    let rig = Rig::with(|_| builder(&[]).output("otlp-grpc", url));
    let seen = Names::default();
    let provider = SdkTracerProvider::builder()
        .with_span_processor(SpanProcessor::new(&rig.host).unwrap())
        .with_simple_exporter(seen.clone())
        .build();
    let layer = tracing_opentelemetry::layer().with_tracer(provider.tracer("gateway"));
    tracing::subscriber::set_global_default(tracing_subscriber::registry().with(layer)).unwrap();

    drop(info_span!("request"));
    (0..3).for_each(|_| rig.host.flush(PATIENCE).unwrap());
    assert!(seen.0.lock().len() > 1, "the export made no span");
    let exported = spans::from_json_lines(&collector.stop().stdout);
    assert_eq!(names(&exported), ["request"]);
}

/// Keeps the names of the spans that it is given.
#[derive(Clone, Debug, Default)]
struct Names(Arc<Mutex<Vec<String>>>);

impl SpanExporter for Names {
    async fn export(&self, batch: Vec<SpanData>) -> OTelSdkResult {
        (self.0.lock()).extend(batch.into_iter().map(|span| span.name.into()));
        Ok(())
    }
}

#[test]
fn where_a_span_starts_says_whether_it_is_the_hosts_own() {
    /// It ends the spans that it holds, and starts two of its own, of which it holds one.
    #[derive(Clone, Debug, Default)]
    struct Traced(Arc<OnceLock<SdkTracer>>, Arc<Mutex<Vec<SdkSpan>>>);

    impl SpanExporter for Traced {
        async fn export(&self, _: Vec<SpanData>) -> OTelSdkResult {
            let tracer = self.0.get().unwrap().clone();
            *self.1.lock() = vec![tracer.start("connection")];
            let spawned = tokio::spawn(async move { tracer.start("export").end() });
            spawned.await.unwrap();
            Ok(())
        }
    }

    let exporter = Traced::default();
    let rig = Rig::with(|_| builder(&[]).exporter("traced", exporter.clone()));
    let tracer = (exporter.0).get_or_init(|| provider(&rig, Sampler::AlwaysOn).tracer("gateway"));
    exporter.1.lock().push(tracer.start("held"));
    tracer.start("request").end();
    (0..2).for_each(|_| rig.host.flush(PATIENCE).unwrap());
    exporter.1.lock().clear();
    assert_eq!(names(&traces(&rig).concat()), ["request", "held"]);
    assert_eq!(rig.host.stats().open, 0);
}

#[test]
fn a_trace_that_outgrows_the_joiner_goes_on_in_parts_and_loses_no_span_in_silence() {
    for (max_size, children) in [("256KiB", 20), ("64MiB", 300)] {
        let rig = Rig::new(&[("collect.max_size", max_size)]);
        let tracer = provider(&rig, Sampler::AlwaysOn).tracer("gateway");
        tracer.in_span("root", |root| {
            for _ in 0..children {
                let mut child = tracer.start_with_context("child", &root);
                child.set_attribute(KeyValue::new("text", "x".repeat(32 << 10)));
            }
            eventually("a part goes on while the root is open", || {
                rig.host.stats().partial > 0
            });
        });
        let (traces, stats) = (traces(&rig), rig.host.stats());
        assert_eq!(traces[0][0]["spanloom.partial"], "size", "{max_size}");
        let arrived = traces.concat().len() as u64;
        assert_eq!(
            (arrived + stats.dropped_spans, stats.open),
            (children + 1, 0),
            "{max_size}"
        );
    }
}

#[test]
fn a_flood_that_overflows_the_joiner_leaves_no_trace_waiting() {
    let rig = Rig::new(&[("queue.max_traces", "4")]);
    let tracer = provider(&rig, Sampler::AlwaysOn).tracer("gateway");
    (0..5000).for_each(|_| tracer.start("span").end());
    let (delivered, stats) = (traces(&rig).len() as u64, rig.host.stats());
    assert_eq!((stats.open, delivered + stats.dropped_spans), (0, 5000));
}
