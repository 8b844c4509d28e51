//! Spans and contexts as the OpenTelemetry SDK has them.

use std::time::{Duration, SystemTime};

use base64::Engine;
use opentelemetry::trace as otel;
use opentelemetry::{Array, InstrumentationScope, KeyValue};
use opentelemetry_sdk::Resource;
use opentelemetry_sdk::trace::{SpanData, SpanEvents, SpanLinks};

use super::tensor_event;
use crate::model::{
    self, Origin, SpanContext, SpanId, SpanKind, SpanRef, StatusCode, TableRef, TraceId, Value,
    parse_state,
};

/// Converts the spans of one origin.
pub(crate) struct Converter {
    scope: InstrumentationScope,
}

impl Converter {
    pub(crate) fn new(origin: &Origin) -> Self {
        let mut scope = InstrumentationScope::builder(origin.scope_name.clone())
            .with_attributes(pairs(origin.scope.read()));
        if !origin.scope_version.is_empty() {
            scope = scope.with_version(origin.scope_version.clone());
        }
        if !origin.scope_schema.is_empty() {
            scope = scope.with_schema_url(origin.scope_schema.clone());
        }
        let scope = scope.build();
        Self { scope }
    }

    pub(crate) fn convert(&self, span: SpanRef<'_>) -> SpanData {
        let trace = span.trace();
        let time = |nanos| SystemTime::UNIX_EPOCH + Duration::from_nanos(trace.unix_nanos(nanos));
        let event = |name: &str, nanos, table: TableRef<'_>| {
            otel::Event::new(name.to_owned(), time(nanos), pairs(table), table.dropped)
        };
        let mut events = SpanEvents::default();
        let own = (span.events()).map(|one| event(one.name(), one.time, one.attributes()));
        let tensors = span.tensors().map(|tensor| {
            let attributes = tensor_event::attributes(tensor);
            event(tensor_event::NAME, tensor.time, attributes.read())
        });
        events.events = own.chain(tensors).collect();
        events.dropped_count = span.dropped_events;
        let mut links = SpanLinks::default();
        links.links.extend(span.links().map(|link| {
            let to = sdk_context(
                link.trace_id,
                link.span_id,
                link.flags,
                link.trace_state(),
                link.remote.unwrap_or(true),
            );
            otel::Link::new(to, pairs(link.attributes()), link.attributes().dropped)
        }));
        links.dropped_count = span.dropped_links;
        SpanData {
            span_context: sdk_context(trace.id, span.id, span.flags, span.trace_state(), false),
            parent_span_id: span.parent_id.map_or(0, |id| id.0.get()).into(),
            parent_span_is_remote: span.remote_parent,
            span_kind: match span.kind {
                SpanKind::Internal => otel::SpanKind::Internal,
                SpanKind::Server => otel::SpanKind::Server,
                SpanKind::Client => otel::SpanKind::Client,
                SpanKind::Producer => otel::SpanKind::Producer,
                SpanKind::Consumer => otel::SpanKind::Consumer,
            },
            name: span.name().to_owned().into(),
            start_time: time(span.start),
            end_time: time(span.end),
            attributes: pairs(span.attributes()),
            dropped_attributes_count: span.attributes().dropped,
            events,
            links,
            status: match span.status {
                StatusCode::Unset => otel::Status::Unset,
                StatusCode::Ok => otel::Status::Ok,
                StatusCode::Error => otel::Status::error(span.status_message().to_owned()),
            },
            instrumentation_scope: self.scope.clone(),
        }
    }
}

pub(crate) fn resource_to_sdk(resource: &model::Resource) -> Resource {
    let (builder, attributes) = (Resource::builder_empty(), pairs(resource.attributes.read()));
    match resource.schema.is_empty() {
        true => builder.with_attributes(attributes).build(),
        false => builder
            .with_schema_url(attributes, resource.schema.clone())
            .build(),
    }
}

pub(crate) fn context_to_sdk(context: &SpanContext) -> otel::SpanContext {
    let state = context.tracestate().unwrap_or_default();
    sdk_context(
        context.trace_id,
        context.span_id,
        context.flags,
        state,
        context.remote,
    )
}

fn sdk_context(
    trace: TraceId,
    span: SpanId,
    flags: u8,
    state: &str,
    remote: bool,
) -> otel::SpanContext {
    otel::SpanContext::new(
        trace.0.get().into(),
        span.0.get().into(),
        otel::TraceFlags::new(flags),
        remote,
        state.parse().unwrap_or_default(),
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
fn pairs(table: TableRef<'_>) -> Vec<KeyValue> {
    let convert = |value: Value<'_>| match value {
        Value::Text(text) | Value::Other(text) => text.to_owned().into(),
        Value::Bool(boolean) => boolean.into(),
        Value::Int(number) => number.into(),
        Value::Double(number) => number.into(),
        Value::Bytes(bytes) => base64::engine::general_purpose::STANDARD
            .encode(bytes)
            .into(),
        Value::Texts(items) => opentelemetry::Value::Array(Array::String(
            items.iter().cloned().map(Into::into).collect(),
        )),
        Value::Bools(items) => opentelemetry::Value::Array(items.to_vec().into()),
        Value::Ints(items) => opentelemetry::Value::Array(items.to_vec().into()),
        Value::Doubles(items) => opentelemetry::Value::Array(items.to_vec().into()),
    };
    (table.iter())
        .map(|entry| KeyValue::new(entry.key().as_str().to_owned(), convert(entry.value())))
        .collect()
}
