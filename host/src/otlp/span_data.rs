//! Spans as the OpenTelemetry SDK's exporters take them.

use std::borrow::Cow;
use std::time::{Duration, SystemTime};

use base64::Engine;
use opentelemetry::trace as otel;
use opentelemetry::{Array, InstrumentationScope, KeyValue};
use opentelemetry_sdk::Resource;
use opentelemetry_sdk::trace::{SpanData, SpanEvents, SpanLinks};

use crate::model::{
    Event, Origin, Span, SpanId, SpanKind, Status, Table, Trace, TraceId, Value, mark,
};
use crate::support::text;

/// Receivers refuse a request over 4 MiB, so a span that is heavier than this is cut.
pub(crate) const MAX_SPAN_WEIGHT: usize = 3 << 20;

/// Converts the spans of one origin.
pub(crate) struct Converter {
    scope: InstrumentationScope,
}

impl Converter {
    pub(crate) fn new(origin: &Origin) -> (Self, Resource) {
        let mut scope = InstrumentationScope::builder(origin.scope_name.clone())
            .with_attributes(pairs(&origin.scope));
        if !origin.scope_version.is_empty() {
            scope = scope.with_version(origin.scope_version.clone());
        }
        if !origin.scope_schema.is_empty() {
            scope = scope.with_schema_url(origin.scope_schema.clone());
        }
        let (resource, attributes) = (Resource::builder_empty(), pairs(&origin.resource));
        let resource = match &origin.resource_schema {
            schema if schema.is_empty() => resource.with_attributes(attributes),
            schema => resource.with_schema_url(attributes, schema.clone()),
        };
        let scope = scope.build();
        (Self { scope }, resource.build())
    }

    /// A span that is heavier than `max_weight` is cut and marked.
    pub(crate) fn convert(&self, trace: &Trace, span: &Span, max_weight: usize) -> SpanData {
        let span = &*cut(span, max_weight);
        let time = |nanos| SystemTime::UNIX_EPOCH + Duration::from_nanos(trace.unix_nanos(nanos));
        let event = |event: &Event| {
            let (name, table) = (event.name.clone(), &event.attributes);
            otel::Event::new(name, time(event.time), pairs(table), table.dropped)
        };
        let mut events = SpanEvents::default();
        let tensors = span.tensors.iter().map(|tensor| event(&tensor.event()));
        events.events = span.events.iter().map(event).chain(tensors).collect();
        events.dropped_count = span.dropped_events;
        let mut links = SpanLinks::default();
        links.links.extend(span.links.iter().map(|link| {
            let (to, table) = (&link.context, &link.attributes);
            let to = context(to.trace_id, to.span_id, to.flags, to.tracestate());
            otel::Link::new(to, pairs(table), table.dropped)
        }));
        links.dropped_count = span.dropped_links;
        SpanData {
            span_context: context(trace.id, span.id, span.flags, span.trace_state.as_deref()),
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

pub(crate) fn context(
    trace: TraceId,
    span: SpanId,
    flags: u8,
    state: Option<&str>,
) -> otel::SpanContext {
    let state = state
        .and_then(|state| state.parse().ok())
        .unwrap_or_default();
    let flags = otel::TraceFlags::new(flags);
    otel::SpanContext::new(
        trace.0.get().into(),
        span.0.get().into(),
        flags,
        false,
        state,
    )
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
        .map(|entry| KeyValue::new(entry.key.clone(), convert(&entry.value)))
        .collect()
}

/// Shortens the longest texts first. Only if that is not enough are things left out.
fn cut(span: &Span, max_weight: usize) -> Cow<'_, Span> {
    let mut span = Cow::Borrowed(span);
    let mut longest = max_weight;
    while span.exported_weight() > max_weight {
        let span = span.to_mut();
        if longest > 1024 {
            longest /= 2;
            shorten(span, longest);
        } else {
            let halved = |length: usize| length.div_ceil(2) as u32;
            span.dropped_events += halved(span.events.len()) + halved(span.tensors.len());
            span.dropped_links += halved(span.links.len());
            span.events.truncate(span.events.len() / 2);
            span.tensors.truncate(span.tensors.len() / 2);
            span.links.truncate(span.links.len() / 2);
            if span.attributes.weight() > max_weight / 2 {
                span.attributes.dropped += halved(span.attributes.entries.len());
                span.attributes
                    .entries
                    .truncate(span.attributes.entries.len() / 2);
            }
        }
        span.attributes.set(mark::TRUNCATED, true);
    }
    span
}

fn shorten(span: &mut Span, longest: usize) {
    let head = |text: &mut String| text.truncate(text::head(text, longest).len());
    head(&mut span.name);
    span.trace_state.take_if(|state| state.len() > longest);
    if let Status::Error(message) = &mut span.status {
        head(message);
    }
    span.events
        .iter_mut()
        .for_each(|event| head(&mut event.name));
    let events = span.events.iter_mut().map(|event| &mut event.attributes);
    let links = span.links.iter_mut().map(|link| &mut link.attributes);
    for table in events.chain(links).chain([&mut span.attributes]) {
        for entry in &mut table.entries {
            head(&mut entry.key);
            entry.value.truncate(longest);
        }
    }
}
