//! An export request in protobuf, read straight into the model. Decoding it into the generated
//! types first could take hundreds of times its size, with no way to stop halfway.
//!
//! The numbers are those of the fields in `opentelemetry/proto/trace/v1/trace.proto`.

use std::borrow::Cow;
use std::sync::Arc;

use super::import;
use super::protobuf_fields::{Field, fields, malformed};
use super::protobuf_value::key_value;
use super::received::{Received, Result};
use crate::model::{Origin, Place, Resource, SpanId, TableMut, Text, Trace};
use crate::support::budget::Budget;

/// The estimated memory of an event or a link, including spare capacity.
const RECORD_BYTES: usize = 128;

pub(crate) fn read_protobuf(request: &[u8], mut into: Received) -> Result<Received> {
    if !request.is_empty() && repeated(request, 1).next().is_none() {
        return Err(malformed("it has no `resource_spans`"));
    }
    let mut scratch = Trace::default();
    for group in repeated(request, 1) {
        let group = group?;
        let resource = resource(group, &mut into)?;
        let resource = into.resource(resource)?;
        // Before OTLP 0.19, `instrumentation_library_spans` had the same form under another number.
        let number = if repeated(group, 2).next().is_some() {
            2
        } else {
            1000
        };
        for scope_spans in repeated(group, number) {
            let scope_spans = scope_spans?;
            let origin = origin(scope_spans, &resource, &mut into)?;
            let origin = into.origin(origin)?;
            for message in repeated(scope_spans, 2) {
                let span = span(message?, &origin, &mut scratch, &mut into)?;
                into.span(span.ok_or_else(|| import::BAD_IDS.into()))?;
            }
        }
    }
    into.finish()
}

/// The origin in a request that `write_origin` has made.
pub(crate) fn read_origin(request: &[u8]) -> Option<Origin> {
    let into = &mut Received::new(&Budget::new(usize::MAX), 0);
    let group = repeated(request, 1).next()?.ok()?;
    let resource = Arc::new(resource(group, into).ok()?);
    origin(repeated(group, 2).next()?.ok()?, &resource, into).ok()
}

/// The messages in one field. Fields may come in any order, so each level is read once for its
/// own fields and once for these.
fn repeated(message: &[u8], number: u32) -> impl Iterator<Item = Result<&[u8]>> {
    fields(message).filter_map(move |field| match field {
        Ok((found, field)) => (found == number).then(|| field.bytes()),
        Err(error) => Some(Err(error)),
    })
}

fn resource(resource_spans: &[u8], into: &mut Received) -> Result<Resource> {
    let mut resource = Resource::default();
    for field in fields(resource_spans) {
        match field? {
            (1, message) => {
                for field in fields(message.bytes()?) {
                    table_field(field?, 1, &mut resource.attributes.edit(), into)?;
                }
            }
            (3, url) => resource.schema = text(url, into)?.into(),
            _ => {}
        }
    }
    Ok(resource)
}

fn origin(scope_spans: &[u8], resource: &Arc<Resource>, into: &mut Received) -> Result<Origin> {
    let mut origin = import::origin(resource.clone(), Default::default(), String::new());
    for field in fields(scope_spans) {
        match field? {
            (1, message) => {
                for field in fields(message.bytes()?) {
                    match field? {
                        (1, name) => origin.scope_name = text(name, into)?.into(),
                        (2, version) => origin.scope_version = text(version, into)?.into(),
                        other => table_field(other, 3, &mut origin.scope.edit(), into)?,
                    }
                }
            }
            (3, url) => origin.scope_schema = text(url, into)?.into(),
            _ => {}
        }
    }
    Ok(origin)
}

/// Decodes a span as a one-span trace. Returns `None` if its ids are invalid.
fn span(
    message: &[u8],
    origin: &Arc<Origin>,
    trace: &mut Trace,
    into: &mut Received,
) -> Result<Option<Trace>> {
    trace.clear();
    trace.add_span(SpanId::nonzero(1), Text::default(), 0, origin);
    let (mut trace_id, mut span_id) = (&[][..], &[][..]);
    for field in fields(message) {
        let span = trace.span_mut(0);
        match field? {
            (1, id) => trace_id = id.bytes()?,
            (2, id) => span_id = id.bytes()?,
            (3, state) => trace.span_mut(0).trace_state = trace.store(&text(state, into)?),
            (4, id) => span.parent_id = import::span_id(id.bytes()?),
            (5, name) => trace.set_name(0, &text(name, into)?),
            (6, kind) => span.kind = import::kind(kind.varint()? as i32),
            (7, time) => span.start = time.fixed64()?,
            (8, time) => span.end = time.fixed64()?,
            (9, pair) => {
                let (key, value) = key_value(pair.bytes()?, into)?;
                import::add_attribute(trace, &key, value);
            }
            (10, count) => trace
                .attributes_mut(0)
                .count_dropped(count.varint()? as u32),
            (11, message) => event(message.bytes()?, trace, into)?,
            (12, count) => add_dropped(&mut span.dropped_events, count)?,
            (13, message) => link(message.bytes()?, trace, into)?,
            (14, count) => add_dropped(&mut span.dropped_links, count)?,
            (15, message) => status(message.bytes()?, trace, into)?,
            (16, flags) => import::set_flags(span, flags.fixed32()?),
            _ => {}
        }
    }
    Ok(import::ids(trace_id, span_id).map(|(trace_id, span_id)| {
        trace.id = trace_id;
        trace.span_mut(0).id = span_id;
        trace.take()
    }))
}

fn event(message: &[u8], trace: &mut Trace, into: &mut Received) -> Result<()> {
    into.charge(RECORD_BYTES)?;
    let index = trace.add_event(0, Text::default(), 0);
    for field in fields(message) {
        match field? {
            (1, time) => trace.events_mut(0)[index as usize].time = time.fixed64()?,
            (2, name) => trace.events_mut(0)[index as usize].name = trace.store(&text(name, into)?),
            other => table_field(other, 3, &mut trace.table_mut(Place::Event(0, index)), into)?,
        }
    }
    Ok(())
}

fn link(message: &[u8], trace: &mut Trace, into: &mut Received) -> Result<()> {
    into.charge(RECORD_BYTES)?;
    let (mut trace_id, mut span_id) = (&[][..], &[][..]);
    let mut state = Cow::default();
    let mut flags = 0;
    for field in fields(message) {
        match field? {
            (1, id) => trace_id = id.bytes()?,
            (2, id) => span_id = id.bytes()?,
            (3, found) => state = text(found, into)?,
            (6, found) => flags = found.fixed32()?,
            _ => {}
        }
    }
    if let Some(place) = import::add_link(trace, import::ids(trace_id, span_id), flags, &state) {
        for field in fields(message) {
            table_field(field?, 4, &mut trace.table_mut(place), into)?;
        }
    }
    Ok(())
}

fn status(message: &[u8], trace: &mut Trace, into: &mut Received) -> Result<()> {
    let mut code = 0;
    let mut description = Cow::default();
    for field in fields(message) {
        match field? {
            (2, found) => description = text(found, into)?,
            (3, found) => code = found.varint()? as i32,
            _ => {}
        }
    }
    import::set_status(trace, code, &description);
    Ok(())
}

/// Adds a field to `table` if its number is `attributes`. The next field number is the dropped count, in
/// every OTLP message.
fn table_field(
    (number, field): (u32, Field<'_>),
    attributes: u32,
    table: &mut TableMut<'_>,
    into: &mut Received,
) -> Result<()> {
    if number == attributes {
        let (key, value) = key_value(field.bytes()?, into)?;
        import::add(table, &key, value);
    } else if number == attributes + 1 {
        table.count_dropped(field.varint()? as u32);
    }
    Ok(())
}

fn add_dropped(dropped: &mut u32, count: Field<'_>) -> Result<()> {
    *dropped = dropped.saturating_add(count.varint()? as u32);
    Ok(())
}

fn text<'a>(field: Field<'a>, into: &mut Received) -> Result<Cow<'a, str>> {
    let text = field.text()?;
    into.charge(text.len())?;
    Ok(text)
}
