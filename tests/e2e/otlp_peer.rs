//! The same spans, exported by the host and by opentelemetry-otlp, decode to the same.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use bytes::Bytes;
use opentelemetry::trace::{
    Link, Span as _, SpanContext, SpanKind, Status, TraceContextExt, TraceFlags, Tracer,
    TracerProvider,
};
use opentelemetry::{Context, InstrumentationScope, KeyValue, StringValue, Value};
use opentelemetry_http::{HttpClient, HttpError};
use opentelemetry_otlp::{Protocol, SpanExporter, WithExportConfig, WithHttpConfig};
use opentelemetry_proto::tonic::collector::trace::v1::ExportTraceServiceRequest;
use opentelemetry_sdk::trace::SdkTracerProvider;
use parking_lot::Mutex;
use proptest::collection::{btree_map, vec};
use proptest::prelude::*;
use prost::Message;
use spanloom::otel_0_33::SpanProcessor;

use crate::support::collector::Collector;
use crate::support::spans::{self, Span};
use crate::support::{PATIENCE, builder, seeded};

/// Keeps what opentelemetry-otlp sends.
#[derive(Clone, Debug, Default)]
struct Capture(Arc<Mutex<Vec<Span>>>);

#[async_trait::async_trait]
impl HttpClient for Capture {
    async fn send_bytes(
        &self,
        request: http::Request<Bytes>,
    ) -> Result<http::Response<Bytes>, HttpError> {
        let export = ExportTraceServiceRequest::decode(request.into_body())?;
        (self.0.lock()).extend(spans::from_request(&serde_json::to_value(export)?));
        Ok(http::Response::default())
    }
}

#[derive(Clone, Debug)]
struct Plan {
    name: String,
    kind: SpanKind,
    status: Status,
    attributes: Vec<KeyValue>,
    events: Vec<(String, u32, Vec<KeyValue>)>,
    links: Vec<Link>,
}

fn attributes() -> impl Strategy<Value = Vec<KeyValue>> {
    let text = || any::<String>().prop_map(StringValue::from);
    let value = prop_oneof![
        text().prop_map(Value::from),
        any::<bool>().prop_map(Value::from),
        any::<i64>().prop_map(Value::from),
        any::<f64>().prop_map(Value::from),
        vec(text(), 0..3).prop_map(|all| Value::Array(all.into())),
        vec(any::<bool>(), 0..3).prop_map(|all| Value::Array(all.into())),
        vec(any::<i64>(), 0..3).prop_map(|all| Value::Array(all.into())),
        vec(any::<f64>(), 0..3).prop_map(|all| Value::Array(all.into())),
    ];
    btree_map(".{1,20}", value, 0..5).prop_map(|map| {
        Vec::from_iter(
            map.into_iter()
                .map(|(key, value)| KeyValue::new(key, value)),
        )
    })
}

fn remote_context() -> impl Strategy<Value = SpanContext> {
    (1u128.., 1u64.., "(a=[a-z]{1,5})?").prop_map(|(trace, span, state)| {
        let state = state.parse().unwrap_or_default();
        SpanContext::new(trace.into(), span.into(), TraceFlags::SAMPLED, true, state)
    })
}

fn plan() -> impl Strategy<Value = Plan> {
    use SpanKind::{Client, Consumer, Internal, Producer, Server};
    let kind = prop::sample::select(vec![Internal, Server, Client, Producer, Consumer]);
    let error = any::<String>().prop_map(Status::error);
    let status = prop_oneof![Just(Status::Unset), Just(Status::Ok), error];
    let events = vec((any::<String>(), any::<u32>(), attributes()), 0..3);
    let link = (remote_context(), attributes()).prop_map(|(to, pairs)| Link::new(to, pairs, 0));
    (
        any::<String>(),
        kind,
        status,
        attributes(),
        events,
        vec(link, 0..3),
    )
        .prop_map(|(name, kind, status, attributes, events, links)| Plan {
            name,
            kind,
            status,
            attributes,
            events,
            links,
        })
}

/// Each span is the child of the one before.
fn record(tracer: &impl Tracer, parent: &Context, plans: &[Plan]) {
    let Some((plan, rest)) = plans.split_first() else {
        return;
    };
    let (plan, start) = (plan.clone(), SystemTime::now());
    let mut span = (tracer.span_builder(plan.name))
        .with_kind(plan.kind)
        .with_start_time(start)
        .with_attributes(plan.attributes)
        .with_links(plan.links)
        .start_with_context(tracer, parent);
    for (name, nanos, attributes) in plan.events {
        span.add_event_with_timestamp(name, start + Duration::from_nanos(nanos.into()), attributes);
    }
    span.set_status(plan.status);
    let own = span.span_context().clone();
    record(tracer, &Context::new().with_remote_span_context(own), rest);
}

#[test]
fn both_exporters_give_the_same_spans() {
    let runtime = tokio::runtime::Runtime::new().unwrap();
    let collector = runtime.block_on(Collector::start(&[]));
    let host = builder(&[]).output("otlp-http", collector.url());
    let (host, capture) = (host.build().unwrap(), Capture::default());
    let exporter = SpanExporter::builder()
        .with_http()
        .with_protocol(Protocol::HttpBinary)
        .with_http_client(capture.clone());
    let provider = SdkTracerProvider::builder()
        .with_span_processor(SpanProcessor::new(&host).unwrap())
        .with_simple_exporter(exporter.build().unwrap())
        .build();
    let tracer = provider.tracer_with_scope(InstrumentationScope::builder("app").build());

    let traces = (prop::option::of(remote_context()), vec(plan(), 1..4));
    let result = seeded(100).run(&traces, |(parent, plans)| {
        let parent = parent.map(|parent| Context::new().with_remote_span_context(parent));
        record(&tracer, &parent.unwrap_or_default(), &plans);
        host.flush(PATIENCE).unwrap();
        let sorted = |spans: &mut Vec<Span>| {
            spans.sort_by_key(|span| span.raw["spanId"].to_string());
            Vec::from_iter(spans.drain(..).map(|span| span.raw))
        };
        let ours = sorted(&mut collector.received.lock().spans);
        prop_assert_eq!(ours.len(), plans.len());
        prop_assert_eq!(ours, sorted(&mut capture.0.lock()));
        Ok(())
    });
    result.unwrap();
}
