//! An export request in protobuf, read straight into the model. Decoding it into the generated
//! types first could take hundreds of times its size, with no way to stop halfway.
//!
//! The numbers are those of the fields in `opentelemetry/proto/trace/v1/trace.proto`.

use std::sync::Arc;

use super::import;
use super::protobuf_fields::{Field, fields};
use super::protobuf_value::key_value;
use super::received::{Received, Result};
use crate::model::{Event, Link, Origin, Resource, Span, SpanId, Table, TraceId};

pub(crate) fn read_protobuf(request: &[u8], mut into: Received) -> Result<Received> {
    for group in repeated(request, 1) {
        let group = group?;
        let resource = resource(group, &mut into)?;
        let resource = into.resource(resource)?;
        for scope_spans in repeated(group, 2) {
            let scope_spans = scope_spans?;
            let origin = origin(scope_spans, &resource, &mut into)?;
            let origin = into.origin(origin)?;
            for message in repeated(scope_spans, 2) {
                let span = span(message?, &origin, &mut into)?;
                into.span(span.ok_or_else(|| import::BAD_IDS.into()))?;
            }
        }
    }
    into.finish()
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
                    table_field(field?, 1, &mut resource.attributes, into)?;
                }
            }
            (3, url) => resource.schema = text(url, into)?,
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
                        (1, name) => origin.scope_name = text(name, into)?,
                        (2, version) => origin.scope_version = text(version, into)?,
                        other => table_field(other, 3, &mut origin.scope, into)?,
                    }
                }
            }
            (3, url) => origin.scope_schema = text(url, into)?,
            _ => {}
        }
    }
    Ok(origin)
}

/// There is none if its ids are not valid.
fn span(
    message: &[u8],
    origin: &Arc<Origin>,
    into: &mut Received,
) -> Result<Option<(TraceId, Span)>> {
    let mut span = Span::new(SpanId::nonzero(1), String::new(), 0, origin.clone());
    let (mut trace_id, mut span_id) = (&[][..], &[][..]);
    for field in fields(message) {
        match field? {
            (1, id) => trace_id = id.bytes()?,
            (2, id) => span_id = id.bytes()?,
            (3, state) => span.trace_state = import::trace_state(&text(state, into)?),
            (4, id) => span.parent_id = import::span_id(id.bytes()?),
            (5, name) => span.name = text(name, into)?,
            (6, kind) => span.kind = import::kind(kind.varint()? as i32),
            (7, time) => span.start = time.fixed64()?,
            (8, time) => span.end = time.fixed64()?,
            (9, pair) => {
                let (key, value) = key_value(pair.bytes()?, into)?;
                import::add_attribute(&mut span, &key, value);
            }
            (10, count) => add_dropped(&mut span.attributes.dropped, count)?,
            (11, message) => span.events.push(event(message.bytes()?, into)?),
            (12, count) => add_dropped(&mut span.dropped_events, count)?,
            (13, message) => link(message.bytes()?, &mut span, into)?,
            (14, count) => add_dropped(&mut span.dropped_links, count)?,
            (15, message) => status(message.bytes()?, &mut span, into)?,
            (16, flags) => import::set_flags(&mut span, flags.fixed32()?),
            _ => {}
        }
    }
    let ids = import::ids(trace_id, span_id);
    Ok(ids.map(|(trace_id, id)| (trace_id, Span { id, ..span })))
}

fn event(message: &[u8], into: &mut Received) -> Result<Event> {
    into.charge(2 * size_of::<Event>())?;
    let mut event = Event::new("", 0);
    for field in fields(message) {
        match field? {
            (1, time) => event.time = time.fixed64()?,
            (2, name) => event.name = text(name, into)?.into(),
            other => table_field(other, 3, &mut event.attributes, into)?,
        }
    }
    event.attributes.entries.shrink_to_fit();
    Ok(event)
}

fn link(message: &[u8], span: &mut Span, into: &mut Received) -> Result<()> {
    into.charge(2 * size_of::<Link>())?;
    let (mut trace_id, mut span_id) = (&[][..], &[][..]);
    let (mut state, mut flags, mut attributes) = (String::new(), 0, Table::default());
    for field in fields(message) {
        match field? {
            (1, id) => trace_id = id.bytes()?,
            (2, id) => span_id = id.bytes()?,
            (3, found) => state = text(found, into)?,
            (6, found) => flags = found.fixed32()?,
            other => table_field(other, 4, &mut attributes, into)?,
        }
    }
    attributes.entries.shrink_to_fit();
    import::add_link(
        span,
        import::ids(trace_id, span_id),
        flags,
        &state,
        attributes,
    );
    Ok(())
}

fn status(message: &[u8], span: &mut Span, into: &mut Received) -> Result<()> {
    let (mut code, mut description) = (0, String::new());
    for field in fields(message) {
        match field? {
            (2, found) => description = text(found, into)?,
            (3, found) => code = found.varint()? as i32,
            _ => {}
        }
    }
    import::set_status(span, code, description);
    Ok(())
}

/// Takes a field if it is one of the attributes, which have the number `attributes`. In every
/// message, the count of dropped ones is the next field.
fn table_field(
    (number, field): (u32, Field<'_>),
    attributes: u32,
    table: &mut Table,
    into: &mut Received,
) -> Result<()> {
    if number == attributes {
        let (key, value) = key_value(field.bytes()?, into)?;
        import::add(table, &key, value);
    } else if number == attributes + 1 {
        add_dropped(&mut table.dropped, field)?;
    }
    Ok(())
}

fn add_dropped(dropped: &mut u32, count: Field<'_>) -> Result<()> {
    *dropped = dropped.saturating_add(count.varint()? as u32);
    Ok(())
}

fn text(field: Field<'_>, into: &mut Received) -> Result<String> {
    let text = field.text()?;
    into.charge(text.len())?;
    Ok(text.into_owned())
}
