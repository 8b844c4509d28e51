//! The rules for spans that were recorded elsewhere, and the way in from OTLP's generated types.
//!
//! Each span becomes a trace of its own, until it is merged with the others of its id.

use std::sync::Arc;

use opentelemetry_proto::tonic::common::v1::{InstrumentationScope, KeyValue};
use opentelemetry_proto::tonic::resource::v1::Resource as ProtoResource;
use opentelemetry_proto::tonic::trace::v1 as proto;

use super::any_value::to_model;
use super::{KNOWS_IF_REMOTE, REMOTE};
use crate::model::facts;
use crate::model::{
    Arena, ERROR_TEXTS, FACT_ATTRIBUTE, Key, MAX_ENTRIES, Origin, OwnedTable, OwnedValue, Place,
    Resource, Span, SpanContext, SpanId, SpanKind, StatusCode, Storable, StoredValue, TableMut,
    Trace, TraceId, Value,
};
use crate::support::budget::Charge;

pub(crate) const BAD_IDS: &str =
    "a span needs a trace id of 16 bytes and a span id of 8, and neither may be all zeros";

/// A value on its way in. The usual ones are still in the request's bytes.
pub(super) enum Incoming<'a> {
    Borrowed(Value<'a>),
    Owned(OwnedValue),
}

impl Storable for Incoming<'_> {
    #[inline]
    fn store(self, arena: &mut Arena) -> StoredValue {
        match self {
            Self::Borrowed(value) => value.store(arena),
            Self::Owned(value) => value.store(arena),
        }
    }
}

pub(crate) fn resource(from: ProtoResource, schema: String) -> Resource {
    Resource {
        attributes: table(from.attributes, from.dropped_attributes_count),
        schema,
        ..Resource::default()
    }
}

pub(crate) fn origin(
    resource: Arc<Resource>,
    scope: InstrumentationScope,
    schema: String,
) -> Origin {
    Origin {
        resource,
        scope_name: scope.name,
        scope_version: scope.version,
        scope_schema: schema,
        scope: table(scope.attributes, scope.dropped_attributes_count),
        charge: Charge::default(),
        without_content: Default::default(),
    }
}

/// Its times stay Unix times, so its trace has no offset. `scratch` is reused from span to span.
pub(crate) fn span(
    from: proto::Span,
    origin: &Arc<Origin>,
    scratch: &mut Trace,
) -> Result<Trace, String> {
    let (trace_id, id) = ids(&from.trace_id, &from.span_id).ok_or(BAD_IDS)?;
    scratch.clear();
    scratch.id = trace_id;
    let name = scratch.store(&from.name);
    let trace_state = scratch.store(&from.trace_state);
    scratch.add_span(id, name, from.start_time_unix_nano, origin);
    let span = scratch.span_mut(0);
    span.parent_id = span_id(&from.parent_span_id);
    span.trace_state = trace_state;
    span.kind = kind(from.kind);
    span.end = from.end_time_unix_nano;
    span.dropped_events = from.dropped_events_count;
    span.dropped_links = from.dropped_links_count;
    set_flags(span, from.flags);
    let status = from.status.unwrap_or_default();
    set_status(scratch, status.code, &status.message);
    (scratch.attributes_mut(0)).count_dropped(from.dropped_attributes_count);
    for pair in from.attributes {
        let value = to_model(pair.value.unwrap_or_default());
        add_attribute(scratch, &pair.key, Incoming::Owned(value));
    }
    for event in from.events {
        let name = scratch.store(&event.name);
        let index = scratch.add_event(0, name, event.time_unix_nano);
        let table = scratch.table_mut(Place::Event(0, index));
        add_all(table, event.attributes, event.dropped_attributes_count);
    }
    for link in from.links {
        let to = ids(&link.trace_id, &link.span_id);
        if let Some(place) = add_link(scratch, to, link.flags, &link.trace_state) {
            let table = scratch.table_mut(place);
            add_all(table, link.attributes, link.dropped_attributes_count);
        }
    }
    Ok(scratch.take())
}

pub(super) fn ids(trace: &[u8], span: &[u8]) -> Option<(TraceId, SpanId)> {
    TraceId::from_bytes(trace.try_into().ok()?).zip(span_id(span))
}

pub(super) fn span_id(bytes: &[u8]) -> Option<SpanId> {
    SpanId::from_bytes(bytes.try_into().ok()?)
}

pub(super) fn kind(number: i32) -> SpanKind {
    match number {
        2 => SpanKind::Server,
        3 => SpanKind::Client,
        4 => SpanKind::Producer,
        5 => SpanKind::Consumer,
        _ => SpanKind::Internal,
    }
}

pub(super) fn set_flags(span: &mut Span, flags: u32) {
    span.remote_parent = flags & REMOTE != 0;
    span.flags = flags as u8 | SpanContext::SAMPLED;
}

/// The message is sensitive, since Python's SDK puts the exception's text in it.
pub(super) fn set_status(trace: &mut Trace, code: i32, message: &str) {
    trace.span_mut(0).sensitive_status = false;
    match code {
        1 => trace.set_status(0, StatusCode::Ok, ""),
        2 => trace.set_foreign_error(0, message),
        _ => trace.set_status(0, StatusCode::Unset, ""),
    }
}

/// Returns the place of its attributes. A link without valid ids counts as dropped.
pub(super) fn add_link(
    trace: &mut Trace,
    to: Option<(TraceId, SpanId)>,
    flags: u32,
    state: &str,
) -> Option<Place> {
    let Some(to) = to else {
        let dropped = &mut trace.span_mut(0).dropped_links;
        *dropped = dropped.saturating_add(1);
        return None;
    };
    let remote = (flags & KNOWS_IF_REMOTE != 0).then_some(flags & REMOTE != 0);
    Some(Place::Link(
        0,
        trace.add_link(0, to, flags as u8, remote, state),
    ))
}

pub(super) fn add_attribute(trace: &mut Trace, key: &str, mut value: Incoming<'_>) {
    let Some(fact) = key.strip_prefix(FACT_ATTRIBUTE) else {
        return add(&mut trace.attributes_mut(0), key, value);
    };
    let given = match &value {
        Incoming::Borrowed(value) => *value,
        Incoming::Owned(value) => value.as_value(),
    };
    // `tracing-opentelemetry` writes an unsigned number as text, and a count is usually unsigned.
    if let Value::Text(text) = given
        && facts::kind_of(fact) == Some(facts::Kind::Integer)
        && let Ok(number) = text.parse()
    {
        value = Incoming::Borrowed(Value::Int(number));
    }
    add(&mut trace.facts_mut(0), fact, value);
}

pub(super) fn add(table: &mut TableMut<'_>, key: &str, value: Incoming<'_>) {
    let entries = table.read().len();
    // Keys are meant to be distinct, and searching a full table for each of a flood is slow.
    if entries >= MAX_ENTRIES {
        return table.count_dropped(1);
    }
    let sensitive = ERROR_TEXTS.contains(&key);
    let key = Key::new(key);
    let position = table.read().position(key);
    table.write(position, key, value, sensitive);
    table.mark_foreign(position.unwrap_or(entries));
}

fn add_all(mut table: TableMut<'_>, pairs: Vec<KeyValue>, dropped: u32) {
    table.count_dropped(dropped);
    for pair in pairs {
        let value = to_model(pair.value.unwrap_or_default());
        add(&mut table, &pair.key, Incoming::Owned(value));
    }
}

fn table(pairs: Vec<KeyValue>, dropped: u32) -> OwnedTable {
    let mut table = OwnedTable::default();
    add_all(table.edit(), pairs, dropped);
    table
}
