//! The SDK's spans, on their way to the host.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use opentelemetry::trace::{Span as _, SpanContext, Status};
use opentelemetry::{Array, Context, InstrumentationScope, KeyValue, Value};
use opentelemetry_proto::tonic::resource::v1::Resource as ProtoResource;
use opentelemetry_proto::transform::common::tonic::ResourceAttributesWithSchema;
use opentelemetry_sdk::Resource;
use opentelemetry_sdk::error::{OTelSdkError, OTelSdkResult};
use opentelemetry_sdk::trace::{Span, SpanData};

use crate::codec::otlp::import;
use crate::model::{self, OVERHEAD, Origin, Trace, TraceId};
use crate::record::{Recorder, SdkSpan};
use crate::support::sync::Mutex;
use crate::support::thread;
use crate::{Error, Host, pipeline::gather};

/// `force_flush` is given no time limit. This is that of the SDK's own batch processor.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(5);
/// A program has few scopes. Past this many, a scope is converted again for each span.
const MAX_SCOPES: usize = 64;
/// Marks a span that started on one of a host's threads. The HTTP/2 library has `tracing` spans, so
/// an export that was traced would cause the next.
const OWN: &str = "spanloom.own";

/// Takes the place of the SDK's batch processor and exporter. See the [module](super).
///
/// The SDK's sampler decides: a span that it samples is exported whatever the host's `sampling`
/// says, and one that it only records is left to the keep rules. The spans of a trace id, the SDK's
/// and the host's own, reach the plugins together once all of them have ended.
///
/// It never blocks a request. It keeps the host running, and its shutdown flushes the host.
pub struct SpanProcessor {
    host: Host,
    recorder: Arc<Recorder>,
    origins: Arc<Origins>,
}

#[derive(Default)]
struct Origins {
    resource: Arc<model::Resource>,
    known: Mutex<Vec<(InstrumentationScope, Arc<Origin>)>>,
}

impl SpanProcessor {
    /// A processor that feeds `host`.
    pub fn new(host: &Host) -> Result<Self, Error> {
        host.start_joining()?;
        Ok(Self {
            host: host.clone(),
            recorder: host.tracer().0,
            origins: Arc::default(),
        })
    }

    fn wanted(&self, context: &SpanContext) -> Option<TraceId> {
        TraceId::from_bytes(context.trace_id().to_bytes())
            .filter(|_| context.is_sampled() || self.recorder.sampler.keep().is_set())
    }

    fn flush(&self, timeout: Duration) -> OTelSdkResult {
        (self.host.flush_all(Some(gather::FLUSH), timeout))
            .map_err(|_| OTelSdkError::Timeout(timeout))
    }
}

impl opentelemetry_sdk::trace::SpanProcessor for SpanProcessor {
    fn on_start(&self, span: &mut Span, _: &Context) {
        if thread::is_own() {
            span.set_attribute(KeyValue::new(OWN, true));
        } else if let Some(id) = self.wanted(span.span_context()) {
            self.recorder.intake.announce(id);
        }
    }

    fn on_end(&self, span: SpanData) {
        let Some(trace_id) = self.wanted(&span.span_context).filter(|_| !is_own(&span)) else {
            return;
        };
        let (sampled, weight) = (span.span_context.is_sampled(), weight(&span));
        let origins = self.origins.clone();
        let convert = Box::new(move |scratch: &mut Trace| {
            let origin = origins.of(&span.instrumentation_scope);
            import::span(span.into(), &origin, scratch).ok()
        });
        let sdk_span = SdkSpan {
            trace_id,
            sampled,
            convert,
        };
        self.recorder.intake.submit_sdk_span(sdk_span, weight);
    }

    fn force_flush(&self) -> OTelSdkResult {
        self.flush(FLUSH_TIMEOUT)
    }

    fn shutdown_with_timeout(&self, timeout: Duration) -> OTelSdkResult {
        self.flush(timeout)
    }

    fn set_resource(&mut self, resource: &Resource) {
        let given = ResourceAttributesWithSchema::from(resource);
        let resource = ProtoResource {
            attributes: given.attributes.0,
            ..ProtoResource::default()
        };
        let mut resource = import::resource(resource, given.schema_url.unwrap_or_default());
        self.host.share_resource(&mut resource.attributes);
        self.origins = Arc::new(Origins {
            resource: resource.into(),
            known: Mutex::default(),
        });
    }
}

impl Origins {
    fn of(&self, scope: &InstrumentationScope) -> Arc<Origin> {
        let mut known = self.known.lock();
        if let Some((_, origin)) = known.iter().find(|(known, _)| known == scope) {
            return origin.clone();
        }
        let schema = scope.schema_url().unwrap_or_default().into();
        let origin = Arc::new(import::origin(
            self.resource.clone(),
            (scope, None).into(),
            schema,
        ));
        if known.len() < MAX_SCOPES {
            known.push((scope.clone(), origin.clone()));
        }
        origin
    }
}

/// Where a span ends says nothing by itself: an exporter may hold the last handle of any.
fn is_own(span: &SpanData) -> bool {
    let may_have_lost_its_mark = span.dropped_attributes_count > 0 && thread::is_own();
    may_have_lost_its_mark || span.attributes.iter().any(|pair| pair.key.as_str() == OWN)
}

/// About how much memory a span holds while it waits.
fn weight(span: &SpanData) -> usize {
    fn pairs(pairs: &[KeyValue]) -> usize {
        let value = |value: &Value| match value {
            Value::String(text) => text.as_str().len(),
            Value::Array(Array::String(all)) => {
                all.iter().map(|t| OVERHEAD + t.as_str().len()).sum()
            }
            Value::Array(Array::Bool(all)) => size_of_val(&**all),
            Value::Array(Array::I64(all)) => size_of_val(&**all),
            Value::Array(Array::F64(all)) => size_of_val(&**all),
            _ => 0,
        };
        let pair = |pair: &KeyValue| OVERHEAD + pair.key.as_str().len() + value(&pair.value);
        OVERHEAD + pairs.iter().map(pair).sum::<usize>()
    }
    let events = (span.events.iter()).map(|event| event.name.len() + pairs(&event.attributes));
    let links = span.links.iter().map(|link| pairs(&link.attributes));
    let status = match &span.status {
        Status::Error { description } => description.len(),
        _ => 0,
    };
    let parts: usize = events.chain(links).sum();
    size_of::<SpanData>() + span.name.len() + status + pairs(&span.attributes) + parts
}

impl fmt::Debug for SpanProcessor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SpanProcessor").finish_non_exhaustive()
    }
}
