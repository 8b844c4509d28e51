//! Spans that were recorded elsewhere: from OTLP's protobuf types to the model's, and into traces.

use std::collections::HashMap;
use std::sync::Arc;

use opentelemetry_proto::tonic::common::v1::{InstrumentationScope, KeyValue};
use opentelemetry_proto::tonic::resource::v1::Resource as ProtoResource;
use opentelemetry_proto::tonic::trace::v1 as proto;

use super::REMOTE;
use super::any_value::to_model;
use crate::model::{
    Entry, Event, FACT_ATTRIBUTE, Link, MAX_ENTRIES, Origin, Resource, Span, SpanContext, SpanId,
    SpanKind, Status, Table, Trace, TraceId, Value, mark,
};
use crate::sampling::Ticket;
use crate::support::budget::Charge;

/// The facts that are integers, besides `llm.usage.*`.
const WHOLE_NUMBERS: [&str; 15] = [
    "image.request.count",
    "image.request.height",
    "image.request.seed",
    "image.request.steps",
    "image.request.width",
    "inference.parent_number",
    "inference.version",
    "llm.kv_transfer.bytes",
    "llm.request.choices",
    "llm.request.max_tokens",
    "llm.request.seed",
    "llm.response.dimensions",
    "request.number",
    "stage.level",
    "upstream.port",
];

/// The keys under which tracers put an error's own text, which may echo a prompt. A Python stack
/// trace ends with it.
const ERROR_TEXTS: [&str; 4] = [
    "error.message",
    "exception.message",
    "exception.stacktrace",
    "otel.status_description",
];

pub(crate) const BAD_IDS: &str =
    "a span needs a trace id of 16 bytes and a span id of 8, and neither may be all zeros";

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
    }
}

/// Its times stay Unix times, so its trace has no offset.
pub(crate) fn span(from: proto::Span, origin: &Arc<Origin>) -> Result<(TraceId, Span), String> {
    let (trace_id, id) = ids(&from.trace_id, &from.span_id).ok_or(BAD_IDS)?;
    let event = |event: proto::span::Event| Event {
        name: event.name.into(),
        time: event.time_unix_nano,
        attributes: table(event.attributes, event.dropped_attributes_count),
    };
    let mut span = Span {
        parent_id: span_id(&from.parent_span_id),
        trace_state: trace_state(&from.trace_state),
        kind: kind(from.kind),
        end: from.end_time_unix_nano,
        events: from.events.into_iter().map(event).collect(),
        dropped_events: from.dropped_events_count,
        dropped_links: from.dropped_links_count,
        ..Span::new(id, from.name, from.start_time_unix_nano, origin.clone())
    };
    let status = from.status.unwrap_or_default();
    set_status(&mut span, status.code, status.message);
    set_flags(&mut span, from.flags);
    span.attributes.dropped = from.dropped_attributes_count;
    for pair in from.attributes {
        add_attribute(
            &mut span,
            &pair.key,
            to_model(pair.value.unwrap_or_default()),
        );
    }
    for link in from.links {
        let attributes = table(link.attributes, link.dropped_attributes_count);
        let to = ids(&link.trace_id, &link.span_id);
        add_link(&mut span, to, link.flags, &link.trace_state, attributes);
    }
    Ok((trace_id, span))
}

pub(super) fn ids(trace: &[u8], span: &[u8]) -> Option<(TraceId, SpanId)> {
    TraceId::from_bytes(trace.try_into().ok()?).zip(span_id(span))
}

pub(super) fn span_id(bytes: &[u8]) -> Option<SpanId> {
    SpanId::from_bytes(bytes.try_into().ok()?)
}

pub(super) fn trace_state(state: &str) -> Option<Arc<str>> {
    (!state.is_empty()).then(|| state.into())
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

/// Python's SDK puts the exception's text in the message.
pub(super) fn set_status(span: &mut Span, code: i32, message: String) {
    span.status = match code {
        1 => Status::Ok,
        2 => Status::Error(message),
        _ => Status::Unset,
    };
    span.sensitive_status = span.failed();
}

/// A link without valid ids counts as dropped.
pub(super) fn add_link(
    span: &mut Span,
    to: Option<(TraceId, SpanId)>,
    flags: u32,
    state: &str,
    attributes: Table,
) {
    let Some((trace_id, span_id)) = to else {
        return span.dropped_links = span.dropped_links.saturating_add(1);
    };
    let context = SpanContext {
        trace_id,
        span_id,
        flags: flags as u8,
        state: trace_state(state),
        remote: true,
    };
    span.links.push(Link {
        context,
        attributes,
    });
}

pub(super) fn add_attribute(span: &mut Span, key: &str, mut value: Value) {
    let Some(fact) = key.strip_prefix(FACT_ATTRIBUTE) else {
        return add(&mut span.attributes, key, value);
    };
    // `tracing-opentelemetry` writes an unsigned number as text, and a count is usually unsigned.
    if let Value::Text(text) = &value
        && (fact.starts_with("llm.usage.") || WHOLE_NUMBERS.contains(&fact))
        && let Ok(number) = text.parse()
    {
        value = Value::Int(number);
    }
    add(&mut span.facts, fact, value);
}

pub(super) fn add(table: &mut Table, key: &str, value: Value) {
    match table.entries.len() {
        // Keys are meant to be distinct, and searching a full table for each of a flood is slow.
        MAX_ENTRIES.. => table.dropped = table.dropped.saturating_add(1),
        _ => table.put(Entry::new(key, value, ERROR_TEXTS.contains(&key))),
    }
}

fn table(pairs: Vec<KeyValue>, dropped: u32) -> Table {
    let mut table = Table {
        entries: Vec::with_capacity(pairs.len().min(MAX_ENTRIES)),
        dropped,
    };
    for pair in pairs {
        add(
            &mut table,
            &pair.key,
            to_model(pair.value.unwrap_or_default()),
        );
    }
    table
}

/// Orders some spans of one trace, each after its parent. There is at least one.
pub(crate) fn assemble(id: TraceId, mut spans: Vec<Span>) -> Trace {
    spans.sort_by_key(|span| span.start);
    let by_id: HashMap<_, _> = spans
        .iter()
        .enumerate()
        .map(|(at, span)| (span.id, at))
        .collect();
    let parent = |span: &Span| by_id.get(&span.parent_id?).copied();
    let parents: Vec<_> = spans.iter().map(parent).collect();

    let mut waiting: Vec<_> = spans.into_iter().map(Some).collect();
    let (mut spans, mut placed) = (Vec::with_capacity(waiting.len()), vec![None; waiting.len()]);
    for first in 0..waiting.len() {
        // Taking a span marks it as visited, so a cycle of parents ends where it began.
        let (mut chain, mut next) = (Vec::new(), Some(first));
        while let Some((at, span)) = next.and_then(|at| Some((at, waiting[at].take()?))) {
            chain.push((at, span));
            next = parents[at];
        }
        for (at, span) in chain.into_iter().rev() {
            let parent = parents[at].and_then(|parent| placed[parent]);
            placed[at] = Some(spans.len() as u32);
            spans.push(Span { parent, ..span });
        }
    }
    let said = |span: &Span| match span.attributes.get(mark::PARTIAL)? {
        Value::Text(reason) => Some(
            ["age", "size", "shutdown", "input"]
                .into_iter()
                .find(|known| known == reason)
                .unwrap_or("input"),
        ),
        _ => None,
    };
    let partial = spans.iter().find_map(said);
    Trace {
        id,
        spans,
        wall_offset: 0,
        partial,
        ticket: Ticket::default(),
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn every_span_is_kept_and_follows_its_parent(links in prop::collection::vec((1..9u64, 0..9u64), 1..12)) {
            let span = |&(id, parent): &(u64, u64)| Span {
                parent_id: SpanId::new(parent),
                ..Span::new(SpanId::nonzero(id), String::new(), id * 7 % 5, Arc::default())
            };
            let trace = assemble(TraceId::nonzero(1), links.iter().map(span).collect());
            prop_assert_eq!(trace.spans.len(), links.len());
            for (index, span) in trace.spans.iter().enumerate() {
                if let Some(parent) = span.parent.map(|parent| parent as usize) {
                    prop_assert!(parent < index && Some(trace.spans[parent].id) == span.parent_id);
                }
            }
        }
    }
}
