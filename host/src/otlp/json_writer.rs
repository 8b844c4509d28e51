//! Spans in OTLP/JSON.

use std::borrow::Cow;
use std::fmt::Display;
use std::sync::Arc;

use serde::{Serialize, Serializer};
use serde_json::value::RawValue;

use super::any_value::AsJson;
use super::export::{Group, group};
use crate::model::{self, Origin, SpanId, Table, Trace, TraceId, Value};

/// A file has each span after its parent, and repeats resources to keep that order. A trace whose
/// repeats would come to this is sorted by resource instead.
const MAX_REPEATED_BYTES: usize = 1 << 20;

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Request<'a, S> {
    resource_spans: Vec<ResourceSpans<'a, S>>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct ResourceSpans<'a, S> {
    resource: Attributes<'a>,
    scope_spans: Vec<ScopeSpans<'a, S>>,
    #[serde(skip_serializing_if = "str::is_empty")]
    schema_url: &'a str,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct ScopeSpans<'a, S> {
    scope: Scope<'a>,
    spans: S,
    #[serde(skip_serializing_if = "str::is_empty")]
    schema_url: &'a str,
}

#[derive(Serialize)]
struct Scope<'a> {
    name: &'a str,
    #[serde(skip_serializing_if = "str::is_empty")]
    version: &'a str,
    #[serde(flatten)]
    attributes: Attributes<'a>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Span<'a> {
    trace_id: Text<TraceId>,
    span_id: Text<SpanId>,
    #[serde(skip_serializing_if = "Option::is_none")]
    parent_span_id: Option<Text<SpanId>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    trace_state: Option<&'a str>,
    flags: u32,
    name: &'a str,
    kind: u32,
    start_time_unix_nano: Text<u64>,
    end_time_unix_nano: Text<u64>,
    #[serde(flatten)]
    attributes: Attributes<'a>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    events: Vec<Event<'a>>,
    #[serde(skip_serializing_if = "is_zero")]
    dropped_events_count: u32,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    links: Vec<Link<'a>>,
    #[serde(skip_serializing_if = "is_zero")]
    dropped_links_count: u32,
    status: SpanStatus<'a>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Event<'a> {
    time_unix_nano: Text<u64>,
    name: Cow<'a, str>,
    #[serde(flatten)]
    attributes: Attributes<'a>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Link<'a> {
    trace_id: Text<TraceId>,
    span_id: Text<SpanId>,
    #[serde(skip_serializing_if = "Option::is_none")]
    trace_state: Option<&'a str>,
    flags: u8,
    #[serde(flatten)]
    attributes: Attributes<'a>,
}

#[derive(Serialize)]
struct SpanStatus<'a> {
    #[serde(skip_serializing_if = "is_zero")]
    code: u32,
    #[serde(skip_serializing_if = "str::is_empty")]
    message: &'a str,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Attributes<'a> {
    #[serde(serialize_with = "pairs")]
    attributes: Cow<'a, Table>,
    #[serde(skip_serializing_if = "is_zero")]
    dropped_attributes_count: u32,
}

/// Ids and 64-bit numbers are strings in OTLP/JSON.
struct Text<T>(T);

/// A trace as one `ExportTraceServiceRequest`.
pub(crate) fn write_json_line<'a>(trace: &'a Trace, with_facts: bool) -> Vec<u8> {
    let runs = (trace.spans).chunk_by(|a, b| Arc::ptr_eq(&a.origin, &b.origin));
    let origin_bytes =
        |run: &[model::Span]| run[0].origin.footprint() + run[0].origin.resource.footprint();
    let groups = match runs.clone().map(origin_bytes).sum() {
        ..MAX_REPEATED_BYTES => runs
            .map(|run| vec![(&*run[0].origin, Vec::from_iter(run))])
            .collect(),
        _ => group(trace.spans.iter().map(|span| (&span.origin, span))),
    };
    let spans = |spans: &[&'a model::Span]| -> Vec<_> {
        spans
            .iter()
            .map(|one| span(trace, one, with_facts))
            .collect()
    };
    let resource_spans = groups
        .iter()
        .map(|scopes| resource_spans(scopes, spans))
        .collect();
    // Nothing here can fail to serialise, nor can a `Vec` fail to take it.
    let mut line = serde_json::to_vec(&Request { resource_spans }).unwrap_or_default();
    line.push(b'\n');
    line
}

/// Appends an element of the array of spans.
pub(super) fn span_and_comma(trace: &Trace, one: &model::Span, out: &mut Vec<u8>) {
    drop(serde_json::to_writer(&mut *out, &span(trace, one, false)));
    out.push(b',');
}

/// A request around what [`span_and_comma`] wrote.
pub(super) fn request(groups: &[Group<'_, &[u8]>]) -> Vec<u8> {
    let spans = |runs: &[&[u8]]| {
        let elements = runs.concat();
        let array = [b"[", elements.strip_suffix(b",").unwrap_or_default(), b"]"].concat();
        RawValue::from_string(String::from_utf8(array).ok()?).ok()
    };
    let resource_spans = groups
        .iter()
        .map(|scopes| resource_spans(scopes, spans))
        .collect();
    serde_json::to_vec(&Request { resource_spans }).unwrap_or_default()
}

fn resource_spans<'a, T, S>(
    scopes: &Group<'a, T>,
    spans: impl Fn(&[T]) -> S,
) -> ResourceSpans<'a, S> {
    let scope_spans = |&(origin, ref items): &(&'a Origin, Vec<T>)| ScopeSpans {
        scope: Scope {
            name: &origin.scope_name,
            version: &origin.scope_version,
            attributes: attributes(Cow::Borrowed(&origin.scope)),
        },
        schema_url: &origin.scope_schema,
        spans: spans(items),
    };
    let resource = &scopes[0].0.resource;
    ResourceSpans {
        resource: attributes(Cow::Borrowed(&resource.attributes)),
        schema_url: &resource.schema,
        scope_spans: scopes.iter().map(scope_spans).collect(),
    }
}

fn span<'a>(trace: &Trace, span: &'a model::Span, with_facts: bool) -> Span<'a> {
    let mut own = Cow::Borrowed(&span.attributes);
    for fact in span.facts.entries.iter().filter(|_| with_facts) {
        own.to_mut().set(
            &format!("{}{}", model::FACT_ATTRIBUTE, fact.key),
            fact.value.clone(),
        );
    }
    let event = |time, name, table| Event {
        time_unix_nano: Text(trace.unix_nanos(time)),
        name,
        attributes: attributes(table),
    };
    let events = (span.events.iter())
        .map(|e| event(e.time, Cow::from(&*e.name), Cow::Borrowed(&e.attributes)));
    let tensors = (span.tensors.iter().map(|tensor| tensor.event())).map(|e| {
        event(
            e.time,
            String::from(e.name).into(),
            Cow::Owned(e.attributes),
        )
    });
    let link = |link: &'a model::Link| Link {
        trace_id: Text(link.context.trace_id),
        span_id: Text(link.context.span_id),
        trace_state: link.context.tracestate(),
        flags: link.context.flags,
        attributes: attributes(Cow::Borrowed(&link.attributes)),
    };
    Span {
        trace_id: Text(trace.id),
        span_id: Text(span.id),
        parent_span_id: span.parent_id.map(Text),
        trace_state: span.trace_state.as_deref(),
        flags: super::flags(span),
        name: &span.name,
        kind: super::kind_number(span.kind),
        start_time_unix_nano: Text(trace.unix_nanos(span.start)),
        end_time_unix_nano: Text(trace.unix_nanos(span.end)),
        attributes: attributes(own),
        events: events.chain(tensors).collect(),
        dropped_events_count: span.dropped_events,
        links: span.links.iter().map(link).collect(),
        dropped_links_count: span.dropped_links,
        status: SpanStatus {
            code: super::status_number(&span.status),
            message: span.status.message(),
        },
    }
}

fn attributes(table: Cow<'_, Table>) -> Attributes<'_> {
    Attributes {
        dropped_attributes_count: table.dropped,
        attributes: table,
    }
}

fn pairs<S: Serializer>(table: &Table, out: S) -> Result<S::Ok, S::Error> {
    #[derive(Serialize)]
    struct Pair<'a> {
        key: &'a str,
        value: AsJson<'a, Value>,
    }
    out.collect_seq(table.entries.iter().map(|entry| Pair {
        key: &entry.key,
        value: AsJson(&entry.value),
    }))
}

fn is_zero(count: &u32) -> bool {
    *count == 0
}

impl<T: Display> Serialize for Text<T> {
    fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        out.collect_str(&self.0)
    }
}
