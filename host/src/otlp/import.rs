//! Spans that were recorded elsewhere: from OTLP's protobuf types to the model's, and into traces.

use std::collections::HashMap;
use std::sync::Arc;

use opentelemetry_proto::tonic::collector::trace::v1::ExportTraceServiceRequest;
use opentelemetry_proto::tonic::common::v1::{InstrumentationScope, KeyValue};
use opentelemetry_proto::tonic::resource::v1::Resource;
use opentelemetry_proto::tonic::trace::v1 as proto;

use super::REMOTE;
use super::any_value::to_model;
use crate::model::{
    Entry, Event, FACT_ATTRIBUTE, Link, Origin, Span, SpanContext, SpanId, SpanKind, Status, Table,
    Trace, TraceId, Value, mark,
};
use crate::sampling::Ticket;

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

pub(crate) fn request(request: ExportTraceServiceRequest) -> Result<Vec<(TraceId, Span)>, String> {
    let mut spans = Vec::new();
    for group in request.resource_spans {
        let resource = (group.resource.unwrap_or_default(), group.schema_url);
        for scope in group
            .scope_spans
            .into_iter()
            .filter(|scope| !scope.spans.is_empty())
        {
            let origin = Arc::new(origin(
                resource.clone(),
                (scope.scope.unwrap_or_default(), scope.schema_url),
            ));
            for one in scope.spans {
                spans.push(span(one, &origin)?);
            }
        }
    }
    Ok(spans)
}

pub(crate) fn origin(
    resource: (Resource, String),
    scope: (InstrumentationScope, String),
) -> Origin {
    Origin {
        resource: table(resource.0.attributes, resource.0.dropped_attributes_count),
        resource_schema: resource.1,
        scope_name: scope.0.name,
        scope_version: scope.0.version,
        scope_schema: scope.1,
        scope: table(scope.0.attributes, scope.0.dropped_attributes_count),
    }
}

/// Its times stay Unix times, so its trace has no offset.
pub(crate) fn span(mut from: proto::Span, origin: &Arc<Origin>) -> Result<(TraceId, Span), String> {
    let ids = |trace: &[u8], span: &[u8]| {
        TraceId::from_bytes(trace.try_into().ok()?).zip(SpanId::from_bytes(span.try_into().ok()?))
    };
    let (trace_id, id) = ids(&from.trace_id, &from.span_id).ok_or(
        "a span needs a trace id of 16 bytes and a span id of 8, and neither may be all zeros",
    )?;
    let state = |state: String| (!state.is_empty()).then(|| state.into());
    let mut facts: Vec<_> = from
        .attributes
        .extract_if(.., |pair| pair.key.starts_with(FACT_ATTRIBUTE))
        .collect();
    facts
        .iter_mut()
        .for_each(|pair| drop(pair.key.drain(..FACT_ATTRIBUTE.len())));
    let event = |event: proto::span::Event| {
        let mut attributes = table(event.attributes, event.dropped_attributes_count);
        // It is another server's error, which may echo a prompt.
        attributes
            .entries
            .iter_mut()
            .for_each(|entry| entry.sensitive |= entry.key == "exception.message");
        Event {
            name: event.name.into(),
            time: event.time_unix_nano,
            attributes,
        }
    };
    let link_count = from.links.len();
    let link = |link: proto::span::Link| {
        let (trace_id, span_id) = ids(&link.trace_id, &link.span_id)?;
        let context = SpanContext {
            trace_id,
            span_id,
            flags: link.flags as u8,
            state: state(link.trace_state),
            remote: true,
        };
        Some(Link {
            context,
            attributes: table(link.attributes, link.dropped_attributes_count),
        })
    };
    let links: Vec<_> = from.links.into_iter().filter_map(link).collect();
    let status = from.status.unwrap_or_default();
    let span = Span {
        parent_id: from
            .parent_span_id
            .try_into()
            .ok()
            .and_then(SpanId::from_bytes),
        remote_parent: from.flags & REMOTE != 0,
        flags: from.flags as u8 | SpanContext::SAMPLED,
        trace_state: state(from.trace_state),
        kind: match from.kind {
            2 => SpanKind::Server,
            3 => SpanKind::Client,
            4 => SpanKind::Producer,
            5 => SpanKind::Consumer,
            _ => SpanKind::Internal,
        },
        end: from.end_time_unix_nano,
        status: match status.code {
            1 => Status::Ok,
            2 => Status::Error(status.message),
            _ => Status::Unset,
        },
        attributes: table(from.attributes, from.dropped_attributes_count),
        facts: with_whole_numbers(table(facts, 0)),
        events: from.events.into_iter().map(event).collect(),
        dropped_events: from.dropped_events_count,
        dropped_links: from
            .dropped_links_count
            .saturating_add((link_count - links.len()) as u32),
        links,
        ..Span::new(id, from.name, from.start_time_unix_nano, origin.clone())
    };
    Ok((trace_id, span))
}

/// `tracing-opentelemetry` writes an unsigned number as text, and a count is usually unsigned.
fn with_whole_numbers(mut facts: Table) -> Table {
    for Entry { key, value, .. } in &mut facts.entries {
        if let Value::Text(text) = value
            && (key.starts_with("llm.usage.") || WHOLE_NUMBERS.contains(&&**key))
            && let Ok(number) = text.parse()
        {
            *value = Value::Int(number);
        }
    }
    facts
}

fn table(pairs: Vec<KeyValue>, dropped: u32) -> Table {
    let mut table = Table {
        entries: Vec::new(),
        dropped,
    };
    for pair in pairs {
        table.put(Entry::new(
            pair.key,
            to_model(pair.value.unwrap_or_default()),
            false,
        ));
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
    let (mut spans, mut placed) = (Vec::new(), vec![None; waiting.len()]);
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
