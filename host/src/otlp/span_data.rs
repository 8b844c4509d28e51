//! Spans and contexts as the OpenTelemetry SDK has them.

use std::time::{Duration, SystemTime};

use base64::Engine;
use opentelemetry::trace as otel;
use opentelemetry::{Array, InstrumentationScope, KeyValue};
use opentelemetry_sdk::Resource;
use opentelemetry_sdk::trace::{SpanData, SpanEvents, SpanLinks};

use super::cut::{MAX_SPAN_WEIGHT, cut};
use crate::model::{
    self, Event, Origin, Span, SpanContext, SpanId, SpanKind, Status, Table, Trace, TraceId, Value,
    parse_state,
};

/// Converts the spans of one origin.
pub(crate) struct Converter {
    scope: InstrumentationScope,
}

impl Converter {
    pub(crate) fn new(origin: &Origin) -> Self {
        let mut scope = InstrumentationScope::builder(origin.scope_name.clone())
            .with_attributes(pairs(&origin.scope));
        if !origin.scope_version.is_empty() {
            scope = scope.with_version(origin.scope_version.clone());
        }
        if !origin.scope_schema.is_empty() {
            scope = scope.with_schema_url(origin.scope_schema.clone());
        }
        let scope = scope.build();
        Self { scope }
    }

    /// A span that is too heavy is cut and marked.
    pub(crate) fn convert(&self, trace: &Trace, span: &Span) -> SpanData {
        let span = &*cut(span, MAX_SPAN_WEIGHT);
        let time = |nanos| SystemTime::UNIX_EPOCH + Duration::from_nanos(trace.unix_nanos(nanos));
        let event = |event: &Event| {
            let (name, table) = (event.name.to_string(), &event.attributes);
            otel::Event::new(name, time(event.time), pairs(table), table.dropped)
        };
        let mut events = SpanEvents::default();
        let tensors = span.tensors.iter().map(|tensor| event(&tensor.event()));
        events.events = span.events.iter().map(event).chain(tensors).collect();
        events.dropped_count = span.dropped_events;
        let mut links = SpanLinks::default();
        links.links.extend(span.links.iter().map(|link| {
            let (to, table) = (context_to_sdk(&link.context), &link.attributes);
            otel::Link::new(to, pairs(table), table.dropped)
        }));
        links.dropped_count = span.dropped_links;
        SpanData {
            span_context: context_to_sdk(&SpanContext {
                trace_id: trace.id,
                span_id: span.id,
                flags: span.flags,
                state: span.trace_state.clone(),
                remote: false,
            }),
            parent_span_id: span.parent_id.map_or(0, |id| id.0.get()).into(),
            parent_span_is_remote: span.remote_parent,
            span_kind: match span.kind {
                SpanKind::Internal => otel::SpanKind::Internal,
                SpanKind::Server => otel::SpanKind::Server,
                SpanKind::Client => otel::SpanKind::Client,
                SpanKind::Producer => otel::SpanKind::Producer,
                SpanKind::Consumer => otel::SpanKind::Consumer,
            },
            name: span.name.clone().into(),
            start_time: time(span.start),
            end_time: time(span.end),
            attributes: pairs(&span.attributes),
            dropped_attributes_count: span.attributes.dropped,
            events,
            links,
            status: match &span.status {
                Status::Unset => otel::Status::Unset,
                Status::Ok => otel::Status::Ok,
                Status::Error(message) => otel::Status::error(message.clone()),
            },
            instrumentation_scope: self.scope.clone(),
        }
    }
}

pub(crate) fn resource_to_sdk(resource: &model::Resource) -> Resource {
    let (builder, attributes) = (Resource::builder_empty(), pairs(&resource.attributes));
    match resource.schema.is_empty() {
        true => builder.with_attributes(attributes).build(),
        false => builder
            .with_schema_url(attributes, resource.schema.clone())
            .build(),
    }
}

pub(crate) fn context_to_sdk(context: &SpanContext) -> otel::SpanContext {
    let state = context.tracestate().and_then(|state| state.parse().ok());
    otel::SpanContext::new(
        context.trace_id.0.get().into(),
        context.span_id.0.get().into(),
        otel::TraceFlags::new(context.flags),
        context.remote,
        state.unwrap_or_default(),
    )
}

pub(crate) fn context_from_sdk(context: &otel::SpanContext) -> Option<SpanContext> {
    Some(SpanContext {
        trace_id: TraceId::from_bytes(context.trace_id().to_bytes())?,
        span_id: SpanId::from_bytes(context.span_id().to_bytes())?,
        flags: context.trace_flags().to_u8() & (SpanContext::SAMPLED | SpanContext::RANDOM),
        state: parse_state(&context.trace_state().header()),
        remote: context.is_remote(),
    })
}

/// The SDK's values have no bytes and no maps, so those become base64 and JSON text.
fn pairs(table: &Table) -> Vec<KeyValue> {
    let convert = |value: &Value| match value.clone() {
        Value::Text(text) | Value::Other(text) => text.into(),
        Value::Bool(boolean) => boolean.into(),
        Value::Int(number) => number.into(),
        Value::Double(number) => number.into(),
        Value::Bytes(bytes) => base64::engine::general_purpose::STANDARD
            .encode(bytes)
            .into(),
        Value::Texts(items) => {
            opentelemetry::Value::Array(Array::String(items.into_iter().map(Into::into).collect()))
        }
        Value::Bools(items) => opentelemetry::Value::Array(items.into()),
        Value::Ints(items) => opentelemetry::Value::Array(items.into()),
        Value::Doubles(items) => opentelemetry::Value::Array(items.into()),
    };
    (table.entries.iter())
        .map(|entry| KeyValue::new(entry.key.to_string(), convert(&entry.value)))
        .collect()
}
