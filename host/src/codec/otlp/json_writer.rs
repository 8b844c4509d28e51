//! Spans in OTLP/JSON.

use std::fmt::Display;
use std::sync::Arc;

use serde::{Serialize, Serializer};

use super::any_value::AsJson;
use super::group::{Group, group};
use super::tensor_event;
use crate::model::tensor::Tensor;
use crate::model::{
    EventRef, FACT_ATTRIBUTE, LinkRef, Origin, OwnedTable, SpanId, SpanRef, TableRef, Trace,
    TraceId, Value,
};

/// A file has each span after its parent, and repeats resources to keep that order. A trace whose
/// repeats would come to this is sorted by resource instead.
const MAX_REPEATED_BYTES: usize = 1 << 20;

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Request<'a> {
    resource_spans: Vec<ResourceSpans<'a>>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct ResourceSpans<'a> {
    resource: Attributes<'a>,
    scope_spans: Vec<ScopeSpans<'a>>,
    #[serde(skip_serializing_if = "str::is_empty")]
    schema_url: &'a str,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct ScopeSpans<'a> {
    scope: Scope<'a>,
    spans: Vec<Span<'a>>,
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
    #[serde(skip_serializing_if = "str::is_empty")]
    trace_state: &'a str,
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
    name: &'a str,
    #[serde(flatten)]
    attributes: Attributes<'a>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Link<'a> {
    trace_id: Text<TraceId>,
    span_id: Text<SpanId>,
    #[serde(skip_serializing_if = "str::is_empty")]
    trace_state: &'a str,
    flags: u32,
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
    attributes: Pairs<'a>,
    #[serde(skip_serializing_if = "is_zero")]
    dropped_attributes_count: u32,
}

enum Pairs<'a> {
    Table(TableRef<'a>),
    /// A span's attributes, and then its facts under [`FACT_ATTRIBUTE`].
    WithFacts(SpanRef<'a>),
    Owned(Box<OwnedTable>),
}

/// Ids and 64-bit numbers are strings in OTLP/JSON.
struct Text<T>(T);

/// Appends a trace as one `ExportTraceServiceRequest` on a line of its own.
pub(crate) fn write_json_line(trace: &Trace, with_facts: bool, out: &mut Vec<u8>) {
    let spans: Vec<_> = trace.spans().collect();
    let runs = spans.chunk_by(|a, b| Arc::ptr_eq(a.origin(), b.origin()));
    let origin_bytes =
        |run: &[SpanRef<'_>]| run[0].origin().weight() + run[0].origin().resource.weight();
    let groups = match runs.clone().map(origin_bytes).sum() {
        ..MAX_REPEATED_BYTES => runs
            .map(|run| vec![(&**run[0].origin(), run.to_vec())])
            .collect(),
        _ => group(trace.spans().map(|span| (span.origin(), span))),
    };
    let resource_spans = (groups.iter())
        .map(|scopes| resource_spans(scopes, with_facts))
        .collect();
    write(out, &Request { resource_spans });
    out.push(b'\n');
}

/// Appends an element of the array of spans.
pub(super) fn span_and_comma(one: SpanRef<'_>, out: &mut Vec<u8>) {
    write(out, &span(one, false));
    out.push(b',');
}

/// The parts of a request around what [`span_and_comma`] wrote.
pub(super) fn request(groups: &[Group<'_, &Arc<[u8]>>]) -> Vec<Arc<[u8]>> {
    fn close(out: &mut Vec<u8>, schema_url: &str) {
        out.pop_if(|last| *last == b',');
        out.push(b']');
        if !schema_url.is_empty() {
            out.extend(br#","schemaUrl":"#);
            write(out, &schema_url);
        }
        out.extend(b"},");
    }
    let mut parts = Vec::new();
    let mut framing = Vec::from(br#"{"resourceSpans":["#);
    for scopes in groups {
        let resource = &scopes[0].0.resource;
        framing.extend(br#"{"resource":"#);
        write(&mut framing, &attributes(resource.attributes.read()));
        framing.extend(br#","scopeSpans":["#);
        for (origin, spans) in scopes {
            framing.extend(br#"{"scope":"#);
            write(&mut framing, &scope(origin));
            framing.extend(br#","spans":["#);
            // Copy the last spans into the framing, so that `close` can remove their trailing comma.
            if let Some((last, others)) = spans.split_last() {
                parts.push(std::mem::take(&mut framing).into());
                parts.extend(others.iter().map(|&bytes| bytes.clone()));
                framing.extend_from_slice(last);
            }
            close(&mut framing, &origin.scope_schema);
        }
        close(&mut framing, &resource.schema);
    }
    close(&mut framing, "");
    framing.pop();
    parts.push(framing.into());
    parts
}

fn write(out: &mut Vec<u8>, value: &impl Serialize) {
    // Nothing here can fail to serialise, nor can a `Vec` fail to take it.
    drop(serde_json::to_writer(out, value));
}

fn resource_spans<'a>(scopes: &Group<'a, SpanRef<'a>>, with_facts: bool) -> ResourceSpans<'a> {
    let scope_spans = |&(origin, ref spans): &(&'a Origin, Vec<SpanRef<'a>>)| ScopeSpans {
        scope: scope(origin),
        schema_url: &origin.scope_schema,
        spans: spans.iter().map(|&one| span(one, with_facts)).collect(),
    };
    let resource = &scopes[0].0.resource;
    ResourceSpans {
        resource: attributes(resource.attributes.read()),
        schema_url: &resource.schema,
        scope_spans: scopes.iter().map(scope_spans).collect(),
    }
}

fn scope(origin: &Origin) -> Scope<'_> {
    Scope {
        name: &origin.scope_name,
        version: &origin.scope_version,
        attributes: attributes(origin.scope.read()),
    }
}

fn span<'a>(span: SpanRef<'a>, with_facts: bool) -> Span<'a> {
    let trace = span.trace();
    let mut own = attributes(span.attributes());
    if with_facts {
        own.attributes = Pairs::WithFacts(span);
    }
    let event = |event: EventRef<'a>| Event {
        time_unix_nano: Text(trace.unix_nanos(event.time)),
        name: event.name(),
        attributes: attributes(event.attributes()),
    };
    let tensor = |tensor: &Tensor| Event {
        time_unix_nano: Text(trace.unix_nanos(tensor.time)),
        name: tensor_event::NAME,
        attributes: Attributes {
            attributes: Pairs::Owned(tensor_event::attributes(tensor).into()),
            dropped_attributes_count: 0,
        },
    };
    let link = |link: LinkRef<'a>| Link {
        trace_id: Text(link.trace_id),
        span_id: Text(link.span_id),
        trace_state: link.trace_state(),
        flags: super::flags(link.flags, link.remote),
        attributes: attributes(link.attributes()),
    };
    Span {
        trace_id: Text(trace.id),
        span_id: Text(span.id),
        parent_span_id: span.parent_id.map(Text),
        trace_state: span.trace_state(),
        flags: super::flags(span.flags, Some(span.remote_parent)),
        name: span.name(),
        kind: super::kind_number(span.kind),
        start_time_unix_nano: Text(trace.unix_nanos(span.start)),
        end_time_unix_nano: Text(trace.unix_nanos(span.end)),
        attributes: own,
        events: span
            .events()
            .map(event)
            .chain(span.tensors().map(tensor))
            .collect(),
        dropped_events_count: span.dropped_events,
        links: span.links().map(link).collect(),
        dropped_links_count: span.dropped_links,
        status: SpanStatus {
            code: super::status_number(span.status),
            message: span.status_message(),
        },
    }
}

fn attributes(table: TableRef<'_>) -> Attributes<'_> {
    Attributes {
        dropped_attributes_count: table.dropped,
        attributes: Pairs::Table(table),
    }
}

impl Serialize for Pairs<'_> {
    fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        #[derive(Serialize)]
        struct Pair<'a> {
            key: std::borrow::Cow<'a, str>,
            #[serde(serialize_with = "any_value")]
            value: Value<'a>,
        }
        fn any_value<S: Serializer>(value: &Value<'_>, out: S) -> Result<S::Ok, S::Error> {
            AsJson(value).serialize(out)
        }
        fn pairs(table: TableRef<'_>) -> impl Iterator<Item = Pair<'_>> {
            table.iter().map(|entry| Pair {
                key: entry.key().as_str().into(),
                value: entry.value(),
            })
        }
        match self {
            Self::Table(table) => out.collect_seq(pairs(*table)),
            Self::Owned(table) => out.collect_seq(pairs(table.read())),
            Self::WithFacts(span) => {
                let is_no_fact = |pair: &Pair<'_>| {
                    let fact = pair.key.strip_prefix(FACT_ATTRIBUTE);
                    fact.is_none_or(|fact| span.facts().find(fact).is_none())
                };
                let facts = pairs(span.facts()).map(|fact| Pair {
                    key: format!("{FACT_ATTRIBUTE}{}", fact.key).into(),
                    ..fact
                });
                out.collect_seq(pairs(span.attributes()).filter(is_no_fact).chain(facts))
            }
        }
    }
}

fn is_zero(count: &u32) -> bool {
    *count == 0
}

impl<T: Display> Serialize for Text<T> {
    fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        out.collect_str(&self.0)
    }
}
