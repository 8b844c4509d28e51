//! The parts of OTLP/JSON, as OTLP's protobuf types.

use opentelemetry_proto::tonic::common::v1::InstrumentationScope;
use opentelemetry_proto::tonic::resource::v1::Resource;
use opentelemetry_proto::tonic::trace::v1::span::{Event, Link};
use opentelemetry_proto::tonic::trace::v1::{Span, Status};
use serde_json::Value as Json;

use super::any_value::{base64, field, number, read_pairs, repeated};

const KINDS: [&str; 6] = [
    "UNSPECIFIED",
    "INTERNAL",
    "SERVER",
    "CLIENT",
    "PRODUCER",
    "CONSUMER",
];
const CODES: [&str; 3] = ["UNSET", "OK", "ERROR"];

pub(crate) fn resource(json: &Json) -> Result<Resource, String> {
    Ok(Resource {
        attributes: read_pairs(json, "attributes")?,
        dropped_attributes_count: whole(json, "droppedAttributesCount")?,
        ..Resource::default()
    })
}

pub(crate) fn scope(json: &Json) -> Result<InstrumentationScope, String> {
    Ok(InstrumentationScope {
        name: text(json, "name")?,
        version: text(json, "version")?,
        attributes: read_pairs(json, "attributes")?,
        dropped_attributes_count: whole(json, "droppedAttributesCount")?,
    })
}

pub(crate) fn span(json: &Json) -> Result<Span, String> {
    let status = |json: &Json| {
        Ok::<_, String>(Status {
            message: text(json, "message")?,
            code: case(json, "code", &CODES)?,
        })
    };
    Ok(Span {
        trace_id: id(json, "traceId")?,
        span_id: id(json, "spanId")?,
        parent_span_id: id(json, "parentSpanId")?,
        trace_state: text(json, "traceState")?,
        flags: whole(json, "flags")?,
        name: text(json, "name")?,
        kind: case(json, "kind", &KINDS)?,
        start_time_unix_nano: whole(json, "startTimeUnixNano")?,
        end_time_unix_nano: whole(json, "endTimeUnixNano")?,
        attributes: read_pairs(json, "attributes")?,
        dropped_attributes_count: whole(json, "droppedAttributesCount")?,
        events: repeated(json, "events")?
            .iter()
            .map(event)
            .collect::<Result<_, _>>()?,
        dropped_events_count: whole(json, "droppedEventsCount")?,
        links: repeated(json, "links")?
            .iter()
            .map(link)
            .collect::<Result<_, _>>()?,
        dropped_links_count: whole(json, "droppedLinksCount")?,
        status: field(json, "status").map(status).transpose()?,
    })
}

fn event(json: &Json) -> Result<Event, String> {
    Ok(Event {
        time_unix_nano: whole(json, "timeUnixNano")?,
        name: text(json, "name")?,
        attributes: read_pairs(json, "attributes")?,
        dropped_attributes_count: whole(json, "droppedAttributesCount")?,
    })
}

fn link(json: &Json) -> Result<Link, String> {
    Ok(Link {
        trace_id: id(json, "traceId")?,
        span_id: id(json, "spanId")?,
        trace_state: text(json, "traceState")?,
        attributes: read_pairs(json, "attributes")?,
        dropped_attributes_count: whole(json, "droppedAttributesCount")?,
        flags: whole(json, "flags")?,
    })
}

/// A field that is left out has its default.
fn optional<T: Default>(
    json: &Json,
    name: &str,
    what: &str,
    read: impl Fn(&Json) -> Option<T>,
) -> Result<T, String> {
    field(json, name)
        .map_or(Some(T::default()), read)
        .ok_or_else(|| format!("`{name}` must be {what}"))
}

fn text(json: &Json, name: &str) -> Result<String, String> {
    optional(json, name, "a string", |text| {
        text.as_str().map(String::from)
    })
}

fn whole<T: Default + std::str::FromStr>(json: &Json, name: &str) -> Result<T, String> {
    optional(json, name, "a whole number that is not negative", number)
}

/// OTLP says hexadecimal. Protobuf's own JSON printers write base64.
fn id(json: &Json, name: &str) -> Result<Vec<u8>, String> {
    optional(json, name, "hexadecimal", |id| match id.as_str()? {
        hex if matches!(hex.len(), 16 | 32) => {
            Some(u128::from_str_radix(hex, 16).ok()?.to_be_bytes()[16 - hex.len() / 2..].into())
        }
        other => base64(other),
    })
}

/// Reads an enum. OTLP specifies a number, but protobuf's own JSON printers write the name.
fn case(json: &Json, name: &str, names: &[&str]) -> Result<i32, String> {
    let named = |case: &Json| {
        Some(
            names
                .iter()
                .position(|name| case.as_str().is_some_and(|case| case.ends_with(name)))?
                as i32,
        )
    };
    optional(json, name, "a number", |case| {
        number(case).or_else(|| named(case))
    })
}
