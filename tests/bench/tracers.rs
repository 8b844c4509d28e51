//! The same request in each tracer: 3 spans, 11 events and 8 attributes, whose values
//! vary from request to request.

use std::hint::black_box;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

use bytes::Bytes;
use fastrace::collector::{Reporter, SpanRecord};
use fastrace::prelude::{Event, LocalSpan};
use opentelemetry::metrics::{Histogram, MeterProvider};
use opentelemetry::trace::{Span, SpanKind, TraceContextExt, Tracer as _, TracerProvider};
use opentelemetry::{Context, KeyValue};
use opentelemetry_http::{HttpClient, HttpError};
use opentelemetry_otlp::{Protocol, SpanExporter, WithExportConfig, WithHttpConfig};
use opentelemetry_sdk::error::OTelSdkResult;
use opentelemetry_sdk::metrics::data::{AggregatedMetrics, MetricData, ResourceMetrics};
use opentelemetry_sdk::metrics::exporter::PushMetricExporter;
use opentelemetry_sdk::metrics::{SdkMeterProvider, Temporality};
use opentelemetry_sdk::trace::{
    BatchConfigBuilder, BatchSpanProcessor, Sampler, SdkTracer, SdkTracerProvider,
};
use parking_lot::Mutex;
use spanloom::Host;
use spanloom::llm::Operation;

use crate::client::{self, Client};
use crate::process::{CACHE, Process};
use crate::server;
use crate::subject::Counts;

pub(crate) const SPANS: usize = 3;
const MODELS: [&str; 3] = [
    "smollm2-135m-instruct",
    "qwen3-8b",
    "llama-3.3-70b-instruct",
];
const ON_ARRIVAL: [&str; 2] = ["receive_start", "receive_end"];
const IN_QUEUE: [&str; 3] = ["queue_start", "queue_end", "scheduled"];
const IN_COMPUTE: [&str; 4] = ["input_ready", "prefill_end", "first_token", "decode_end"];
const ON_RESPONSE: [&str; 2] = ["send_start", "send_end"];

pub(crate) trait Tracer: Sync {
    fn request(&self, call: &Call);

    /// Blocks until all that was recorded has been exported.
    fn flush(&self);

    fn counts(&self) -> Counts;
}

/// The values of one request.
pub(crate) struct Call {
    model: &'static str,
    id: String,
    max_tokens: u32,
    temperature: f64,
    input_tokens: u32,
    output_tokens: u32,
}

pub(crate) struct Spanloom {
    host: Host,
    tracer: spanloom::Tracer,
    pub(crate) receiver: Process,
}

pub(crate) struct Sdk {
    provider: SdkTracerProvider,
    tracer: SdkTracer,
    pub(crate) receiver: Process,
}

/// The SDK with no sampled span, and the histograms that `genai` fills for this request.
pub(crate) struct SdkMetrics {
    unsampled: Sdk,
    provider: SdkMeterProvider,
    duration: Histogram<f64>,
    tokens: Histogram<u64>,
    exported: CountingExporter,
}

/// It keeps how many requests the histogram of durations has.
#[derive(Clone, Default)]
struct CountingExporter(Arc<AtomicUsize>);

/// It counts what it is given, and exports nothing.
#[derive(Clone, Default)]
pub(crate) struct Fastrace(Arc<AtomicUsize>);

/// The SDK's export thread has no async runtime.
#[derive(Debug)]
struct Blocking(Mutex<Client>);

impl Call {
    pub(crate) fn many() -> Vec<Self> {
        let mut random = fastrand::Rng::with_seed(1);
        let call = |_| Self {
            model: MODELS[random.usize(..MODELS.len())],
            id: format!(
                "chatcmpl-{}",
                String::from_iter((0..32).map(|_| random.alphanumeric()))
            ),
            max_tokens: random.u32(16..4096),
            temperature: random.f64(),
            input_tokens: random.u32(10..30_000),
            output_tokens: random.u32(1..2000),
        };
        (0..2500).map(call).collect()
    }
}

impl Spanloom {
    pub(crate) fn new(settings: &[(String, String)]) -> Self {
        let receiver = Process::server();
        let host = (settings.iter())
            .fold(Host::builder(), |builder, (key, value)| {
                builder.set(key, value)
            })
            .set("cache.dir", CACHE)
            .output("otlp-http", format!("http://{}", receiver.address))
            .build()
            .unwrap();
        Self {
            tracer: host.tracer(),
            host,
            receiver,
        }
    }
}

impl Tracer for Spanloom {
    fn request(&self, call: &Call) {
        let root = self.tracer.request("request").start();
        ON_ARRIVAL.iter().for_each(|name| root.add_event(name));
        root.llm_request(Operation::Chat)
            .model(call.model)
            .max_tokens(u64::from(call.max_tokens))
            .temperature(call.temperature)
            .stream(black_box(true));
        let queue = root.child("queue").start();
        IN_QUEUE.iter().for_each(|name| queue.add_event(name));
        queue.end();
        let compute = root.child("compute").start();
        IN_COMPUTE.iter().for_each(|name| compute.add_event(name));
        compute.end();
        root.llm_response().id(call.id.as_str());
        root.llm_usage()
            .input_tokens(u64::from(call.input_tokens))
            .output_tokens(u64::from(call.output_tokens));
        ON_RESPONSE.iter().for_each(|name| root.add_event(name));
    }

    fn flush(&self) {
        self.host.flush(Duration::from_secs(60)).unwrap();
    }

    fn counts(&self) -> Counts {
        let plugins = self.host.stats().plugins;
        assert!(
            plugins
                .iter()
                .all(|plugin| plugin.failures + plugin.skipped == 0)
        );
        let page = self.host.prometheus_metrics();
        let counts = (page.lines())
            .filter(|line| line.starts_with("gen_ai_server_request_duration_seconds_count"));
        Counts {
            arrived: server::spans_at(self.receiver.address),
            measured: counts
                .map(|line| line.rsplit(' ').next().unwrap().parse::<usize>().unwrap())
                .sum(),
        }
    }
}

impl Sdk {
    pub(crate) fn new(share: f64) -> Self {
        let receiver = Process::server();
        let exporter = SpanExporter::builder()
            .with_http()
            .with_protocol(Protocol::HttpBinary)
            .with_http_client(Blocking::to(receiver.address))
            .build()
            .unwrap();
        // Its default queue of 2,048 spans overflows when the receiver is descheduled.
        let batches = BatchConfigBuilder::default().with_max_queue_size(8192);
        let processor = BatchSpanProcessor::builder(exporter).with_batch_config(batches.build());
        let sampler = Sampler::ParentBased(Box::new(Sampler::TraceIdRatioBased(share)));
        let provider = SdkTracerProvider::builder()
            .with_sampler(sampler)
            .with_span_processor(processor.build())
            .build();
        Self {
            tracer: provider.tracer("bench"),
            provider,
            receiver,
        }
    }
}

impl Tracer for Sdk {
    fn request(&self, call: &Call) {
        let root = (self.tracer.span_builder("request")).with_kind(SpanKind::Server);
        let context = Context::current_with_span(root.start(&self.tracer));
        let root = context.span();
        (ON_ARRIVAL.iter()).for_each(|&name| root.add_event(name, Vec::new()));
        root.set_attributes([
            KeyValue::new("gen_ai.operation.name", "chat"),
            KeyValue::new("gen_ai.request.model", call.model.to_owned()),
            KeyValue::new("gen_ai.request.max_tokens", i64::from(call.max_tokens)),
            KeyValue::new("gen_ai.request.temperature", call.temperature),
            KeyValue::new("gen_ai.request.stream", black_box(true)),
        ]);
        for (name, events) in [("queue", &IN_QUEUE[..]), ("compute", &IN_COMPUTE)] {
            let mut span = self.tracer.start_with_context(name, &context);
            (events.iter()).for_each(|&name| span.add_event(name, Vec::new()));
        }
        root.set_attributes([
            KeyValue::new("gen_ai.response.id", call.id.clone()),
            KeyValue::new("gen_ai.usage.input_tokens", i64::from(call.input_tokens)),
            KeyValue::new("gen_ai.usage.output_tokens", i64::from(call.output_tokens)),
        ]);
        (ON_RESPONSE.iter()).for_each(|&name| root.add_event(name, Vec::new()));
    }

    fn flush(&self) {
        self.provider.force_flush().unwrap();
    }

    fn counts(&self) -> Counts {
        Counts {
            arrived: server::spans_at(self.receiver.address),
            measured: 0,
        }
    }
}

impl SdkMetrics {
    pub(crate) fn new() -> Self {
        let exported = CountingExporter::default();
        let provider = SdkMeterProvider::builder()
            .with_periodic_exporter(exported.clone())
            .build();
        let meter = provider.meter("bench");
        Self {
            unsampled: Sdk::new(0.0),
            duration: meter
                .f64_histogram("gen_ai.server.request.duration")
                .build(),
            tokens: meter.u64_histogram("gen_ai.client.token.usage").build(),
            provider,
            exported,
        }
    }
}

impl Tracer for SdkMetrics {
    fn request(&self, call: &Call) {
        let began = Instant::now();
        self.unsampled.request(call);
        let labels = |kind: &'static str| {
            [
                KeyValue::new("gen_ai.operation.name", "chat"),
                KeyValue::new("gen_ai.request.model", call.model.to_owned()),
                KeyValue::new("gen_ai.token.type", kind),
            ]
        };
        let input = labels("input");
        self.duration
            .record(began.elapsed().as_secs_f64(), &input[..2]);
        self.tokens.record(call.input_tokens.into(), &input);
        self.tokens
            .record(call.output_tokens.into(), &labels("output"));
    }

    fn flush(&self) {}

    fn counts(&self) -> Counts {
        self.provider.force_flush().unwrap();
        Counts {
            measured: self.exported.0.load(Relaxed),
            ..self.unsampled.counts()
        }
    }
}

impl PushMetricExporter for CountingExporter {
    async fn export(&self, metrics: &ResourceMetrics) -> OTelSdkResult {
        for metric in metrics.scope_metrics().flat_map(|scope| scope.metrics()) {
            if let AggregatedMetrics::F64(MetricData::Histogram(durations)) = metric.data() {
                let count = durations.data_points().map(|point| point.count() as usize);
                self.0.store(count.sum(), Relaxed);
            }
        }
        Ok(())
    }

    fn force_flush(&self) -> OTelSdkResult {
        Ok(())
    }

    fn shutdown_with_timeout(&self, _: Duration) -> OTelSdkResult {
        Ok(())
    }

    fn temporality(&self) -> Temporality {
        Temporality::Cumulative
    }
}

impl Blocking {
    fn to(receiver: SocketAddr) -> Self {
        Self(Mutex::new(Client::connect(receiver)))
    }
}

#[async_trait::async_trait]
impl HttpClient for Blocking {
    async fn send_bytes(
        &self,
        request: http::Request<Bytes>,
    ) -> Result<http::Response<Bytes>, HttpError> {
        let head = client::post_head("/v1/traces", "", request.body().len());
        let mut client = self.0.lock();
        client.send(head.as_bytes());
        client.call(request.body());
        Ok(http::Response::default())
    }
}

impl Fastrace {
    pub(crate) fn new() -> Self {
        let reporter = Self::default();
        fastrace::set_reporter(reporter.clone(), Default::default());
        reporter
    }
}

impl Reporter for Fastrace {
    fn report(&mut self, spans: Vec<SpanRecord>) {
        self.0.fetch_add(spans.len(), Relaxed);
    }
}

/// With `LocalSpan`, its cheapest form, which cannot leave its thread. Its values are all text.
impl Tracer for Fastrace {
    fn request(&self, call: &Call) {
        use std::borrow::Cow;
        fn text(value: impl ToString) -> Cow<'static, str> {
            black_box(value).to_string().into()
        }
        let event = |&name: &&'static str| LocalSpan::add_event(Event::new(name));

        let root = fastrace::Span::root("request", fastrace::collector::SpanContext::random());
        let _local = root.set_local_parent();
        ON_ARRIVAL.iter().for_each(event);
        LocalSpan::add_properties(|| {
            [
                ("gen_ai.operation.name", "chat".into()),
                ("gen_ai.request.model", text(call.model)),
                ("gen_ai.request.max_tokens", text(call.max_tokens)),
                ("gen_ai.request.temperature", text(call.temperature)),
                ("gen_ai.request.stream", text(true)),
            ]
        });
        for (name, events) in [("queue", &IN_QUEUE[..]), ("compute", &IN_COMPUTE)] {
            let _span = LocalSpan::enter_with_local_parent(name);
            events.iter().for_each(event);
        }
        LocalSpan::add_properties(|| {
            [
                ("gen_ai.response.id", text(&call.id)),
                ("gen_ai.usage.input_tokens", text(call.input_tokens)),
                ("gen_ai.usage.output_tokens", text(call.output_tokens)),
            ]
        });
        ON_RESPONSE.iter().for_each(event);
    }

    fn flush(&self) {
        fastrace::flush();
    }

    fn counts(&self) -> Counts {
        Counts {
            arrived: self.0.load(Relaxed),
            measured: 0,
        }
    }
}
