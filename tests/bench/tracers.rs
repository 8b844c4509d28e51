//! The same request in each tracer: 3 spans, 11 events and 8 attributes, two of them texts that
//! are known only at run time.

use std::hint::black_box;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use bytes::Bytes;
use fastrace::collector::{Reporter, SpanRecord};
use fastrace::prelude::{Event, LocalSpan};
use opentelemetry::trace::{Span, SpanKind, TraceContextExt, Tracer as _, TracerProvider};
use opentelemetry::{Context, KeyValue};
use opentelemetry_http::{HttpClient, HttpError};
use opentelemetry_otlp::{Protocol, SpanExporter, WithExportConfig, WithHttpConfig};
use opentelemetry_sdk::trace::{
    BatchConfigBuilder, BatchSpanProcessor, Sampler, SdkTracer, SdkTracerProvider,
};
use parking_lot::Mutex;
use spanloom::Host;
use spanloom::llm::Operation;

use crate::client::{self, Client};
use crate::process::{CACHE, Process};
use crate::server;

pub(crate) const SPANS: usize = 3;
const MODEL: &str = "smollm2-135m-instruct";
const ID: &str = "chatcmpl-d2IqlpRCwC7sUATnizGNIsnwRqCdYA3o";
const ON_ARRIVAL: [&str; 2] = ["receive_start", "receive_end"];
const IN_QUEUE: [&str; 3] = ["queue_start", "queue_end", "scheduled"];
const IN_COMPUTE: [&str; 4] = ["input_ready", "prefill_end", "first_token", "decode_end"];
const ON_RESPONSE: [&str; 2] = ["send_start", "send_end"];

pub(crate) trait Tracer: Sync {
    fn request(&self);

    /// Blocks until all that was recorded has been exported.
    fn flush(&self);

    /// How many spans have arrived at the far end.
    fn arrived(&self) -> usize;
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

/// It counts what it is given, and exports nothing.
#[derive(Clone, Default)]
pub(crate) struct Fastrace(Arc<AtomicUsize>);

/// The SDK's export thread has no async runtime.
#[derive(Debug)]
struct Blocking(Mutex<Client>);

impl Spanloom {
    pub(crate) fn new(share: f64) -> Self {
        Self::with(&[("sampling.ratio", &share.to_string())])
    }

    pub(crate) fn with(settings: &[(&str, &str)]) -> Self {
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

    /// How many requests the metrics have.
    pub(crate) fn measured(&self) -> usize {
        let page = self.host.prometheus_metrics();
        let count = (page.lines())
            .find(|line| line.starts_with("gen_ai_server_request_duration_seconds_count"));
        count.unwrap().rsplit(' ').next().unwrap().parse().unwrap()
    }

    /// How many traces the `genai` plugin has edited.
    pub(crate) fn edited(&self) -> u64 {
        let plugins = self.host.stats().plugins;
        let genai = plugins.iter().find(|p| p.name == "genai").unwrap();
        genai.calls - genai.failures
    }
}

impl Tracer for Spanloom {
    fn request(&self) {
        let root = self.tracer.request("request").start();
        ON_ARRIVAL.iter().for_each(|name| root.add_event(name));
        root.llm_request(Operation::Chat)
            .model(black_box(MODEL))
            .max_tokens(black_box(40))
            .temperature(black_box(0.7))
            .stream(black_box(true));
        let queue = root.child("queue").start();
        IN_QUEUE.iter().for_each(|name| queue.add_event(name));
        queue.end();
        let compute = root.child("compute").start();
        IN_COMPUTE.iter().for_each(|name| compute.add_event(name));
        compute.end();
        root.llm_response().id(black_box(ID));
        root.llm_usage()
            .input_tokens(black_box(41))
            .output_tokens(black_box(8));
        ON_RESPONSE.iter().for_each(|name| root.add_event(name));
    }

    fn flush(&self) {
        self.host.flush(Duration::from_secs(60)).unwrap();
    }

    fn arrived(&self) -> usize {
        server::spans_at(self.receiver.address)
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
    fn request(&self) {
        let root = (self.tracer.span_builder("request")).with_kind(SpanKind::Server);
        let context = Context::current_with_span(root.start(&self.tracer));
        let root = context.span();
        (ON_ARRIVAL.iter()).for_each(|&name| root.add_event(name, Vec::new()));
        root.set_attributes([
            KeyValue::new("gen_ai.operation.name", "chat"),
            KeyValue::new("gen_ai.request.model", black_box(MODEL).to_owned()),
            KeyValue::new("gen_ai.request.max_tokens", black_box(40)),
            KeyValue::new("gen_ai.request.temperature", black_box(0.7)),
            KeyValue::new("gen_ai.request.stream", black_box(true)),
        ]);
        for (name, events) in [("queue", &IN_QUEUE[..]), ("compute", &IN_COMPUTE)] {
            let mut span = self.tracer.start_with_context(name, &context);
            (events.iter()).for_each(|&name| span.add_event(name, Vec::new()));
        }
        root.set_attributes([
            KeyValue::new("gen_ai.response.id", black_box(ID).to_owned()),
            KeyValue::new("gen_ai.usage.input_tokens", black_box(41)),
            KeyValue::new("gen_ai.usage.output_tokens", black_box(8)),
        ]);
        (ON_RESPONSE.iter()).for_each(|&name| root.add_event(name, Vec::new()));
    }

    fn flush(&self) {
        self.provider.force_flush().unwrap();
    }

    fn arrived(&self) -> usize {
        server::spans_at(self.receiver.address)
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
    fn request(&self) {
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
                ("gen_ai.request.model", text(MODEL)),
                ("gen_ai.request.max_tokens", text(40)),
                ("gen_ai.request.temperature", text(0.7)),
                ("gen_ai.request.stream", text(true)),
            ]
        });
        for (name, events) in [("queue", &IN_QUEUE[..]), ("compute", &IN_COMPUTE)] {
            let _span = LocalSpan::enter_with_local_parent(name);
            events.iter().for_each(event);
        }
        LocalSpan::add_properties(|| {
            [
                ("gen_ai.response.id", text(ID)),
                ("gen_ai.usage.input_tokens", text(41)),
                ("gen_ai.usage.output_tokens", text(8)),
            ]
        });
        ON_RESPONSE.iter().for_each(event);
    }

    fn flush(&self) {
        fastrace::flush();
    }

    fn arrived(&self) -> usize {
        self.0.load(Relaxed)
    }
}
