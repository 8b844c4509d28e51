//! Spans in OTLP's protobuf, written straight from the model. Building the generated types first
//! would cost several times what this does.
//!
//! The numbers are those of the fields in `opentelemetry/proto/trace/v1/trace.proto`.

use std::sync::Arc;

use prost::Message;

use super::group::Group;
use super::protobuf_value::MAX_DEPTH;
use super::{any_value, tensor_event};
#[cfg(feature = "collect")]
use crate::model::Trace;
use crate::model::{FACT_ATTRIBUTE, Origin, Resource, SpanRef, TableRef, Value};

/// Appends `span` as an element of `ScopeSpans.spans`.
pub(super) fn span(span: SpanRef<'_>, out: &mut Vec<u8>) {
    write_span(span, false, out);
}

/// Appends a request that reads back as the same `spans`, with their facts. Each is a trace of its own.
#[cfg(feature = "collect")]
pub(crate) fn write_received(spans: &[Trace], out: &mut Vec<u8>) {
    fn origin(trace: &Trace) -> &Arc<Origin> {
        trace.span(0).origin()
    }
    let mut out = Writer(out);
    for spans in spans.chunk_by(|a, b| Arc::ptr_eq(&origin(a).resource, &origin(b).resource)) {
        let resource = &origin(&spans[0]).resource;
        out.message(1, |out| {
            out.resource(resource);
            for spans in spans.chunk_by(|a, b| Arc::ptr_eq(origin(a), origin(b))) {
                out.message(2, |out| {
                    out.scope(origin(&spans[0]));
                    spans
                        .iter()
                        .for_each(|one| write_span(one.span(0), true, out.0));
                });
            }
        });
    }
}

/// A request that has this origin, and no spans.
pub(crate) fn write_origin(origin: &Origin) -> Vec<u8> {
    let mut request = Vec::new();
    Writer(&mut request).message(1, |out| {
        out.resource(&origin.resource);
        out.message(2, |out| out.scope(origin));
    });
    request
}

#[inline]
fn write_span(span: SpanRef<'_>, with_facts: bool, out: &mut Vec<u8>) {
    let trace = span.trace();
    let event = |out: &mut Writer<'_>, name: &str, time: u64, attributes: TableRef<'_>| {
        out.message(11, |out| {
            out.fixed64(1, trace.unix_nanos(time));
            out.text(2, name);
            out.table(3, attributes);
        });
    };
    Writer(out).message(2, |out| {
        out.bytes(1, &trace.id.to_bytes());
        out.bytes(2, &span.id.to_bytes());
        out.text(3, span.trace_state());
        if let Some(parent) = span.parent_id {
            out.bytes(4, &parent.to_bytes());
        }
        out.text(5, span.name());
        out.count(6, super::kind_number(span.kind));
        out.fixed64(7, trace.unix_nanos(span.start));
        out.fixed64(8, trace.unix_nanos(span.end));
        out.table(9, span.attributes());
        if with_facts {
            for fact in span.facts().iter() {
                out.key_value(
                    9,
                    &[FACT_ATTRIBUTE, fact.key().as_str()].concat(),
                    fact.value(),
                );
            }
        }
        for one in span.events() {
            event(out, one.name(), one.time, one.attributes());
        }
        for tensor in span.tensors() {
            let attributes = tensor_event::attributes(tensor);
            event(out, tensor_event::NAME, tensor.time, attributes.read());
        }
        out.count(12, span.dropped_events);
        for link in span.links() {
            out.message(13, |out| {
                out.bytes(1, &link.trace_id.to_bytes());
                out.bytes(2, &link.span_id.to_bytes());
                out.text(3, link.trace_state());
                out.table(4, link.attributes());
                out.fixed32(6, super::flags(link.flags, link.remote));
            });
        }
        out.count(14, span.dropped_links);
        out.message(15, |out| {
            out.text(2, span.status_message());
            out.count(3, super::status_number(span.status));
        });
        out.fixed32(16, super::flags(span.flags, Some(span.remote_parent)));
    });
}

/// The parts of an `ExportTraceServiceRequest` around what [`span`] wrote.
pub(super) fn request(groups: &[Group<'_, &Arc<[u8]>>]) -> Vec<Arc<[u8]>> {
    let mut parts = Vec::new();
    for scopes in groups {
        let resource = &scopes[0].0.resource;
        enclose(&mut parts, 1, |parts| {
            parts.push(part(|out| out.resource(resource)));
            for (origin, spans) in scopes {
                enclose(parts, 2, |parts| {
                    parts.push(part(|out| out.scope(origin)));
                    parts.extend(spans.iter().map(|&bytes| bytes.clone()));
                });
            }
        });
    }
    parts
}

fn part(write: impl FnOnce(&mut Writer<'_>)) -> Arc<[u8]> {
    let mut bytes = Vec::new();
    write(&mut Writer(&mut bytes));
    bytes.into()
}

/// Wraps the parts that `add` appends in a message with the number `field`.
fn enclose(parts: &mut Vec<Arc<[u8]>>, field: u8, add: impl FnOnce(&mut Vec<Arc<[u8]>>)) {
    let first = parts.len();
    add(parts);
    let length: usize = parts[first..].iter().map(|part| part.len()).sum();
    let header = part(|out| {
        out.tag(field, Wire::Delimited);
        out.varint(length as u64);
    });
    parts.insert(first, header);
}

struct Writer<'a>(&'a mut Vec<u8>);

enum Wire {
    Varint = 0,
    Fixed64 = 1,
    Delimited = 2,
    Fixed32 = 5,
}

impl Writer<'_> {
    /// All of a `ResourceSpans` but its scopes.
    fn resource(&mut self, resource: &Resource) {
        self.message(1, |out| out.table(1, resource.attributes.read()));
        self.text(3, &resource.schema);
    }

    /// All of a `ScopeSpans` but its spans.
    fn scope(&mut self, origin: &Origin) {
        self.message(1, |out| {
            out.text(1, &origin.scope_name);
            out.text(2, &origin.scope_version);
            out.table(3, origin.scope.read());
        });
        self.text(3, &origin.scope_schema);
    }

    /// The entries as `field`. In every message, the count of dropped ones is the next field.
    #[inline]
    fn table(&mut self, field: u8, table: TableRef<'_>) {
        for entry in table.iter() {
            self.key_value(field, entry.key().as_str(), entry.value());
        }
        self.count(field + 1, table.dropped);
    }

    fn key_value(&mut self, field: u8, key: &str, value: Value<'_>) {
        self.message(field, |out| {
            out.text(1, key);
            out.message(2, |out| out.any_value(value));
        });
    }

    /// A case of a `oneof` is written even if it is zero or empty.
    #[inline]
    fn any_value(&mut self, value: Value<'_>) {
        let text = |out: &mut Writer<'_>, text: &str| out.bytes(1, text.as_bytes());
        let boolean = |out: &mut Writer<'_>, &boolean: &bool| out.number(2, boolean.into());
        let int = |out: &mut Writer<'_>, &number: &i64| out.number(3, number as u64);
        let double = |out: &mut Writer<'_>, number: &f64| out.fixed64(4, number.to_bits());
        match value {
            Value::Text(one) => text(self, one),
            Value::Bool(one) => boolean(self, &one),
            Value::Int(one) => int(self, &one),
            Value::Double(one) => double(self, &one),
            Value::Bytes(bytes) => self.bytes(7, bytes),
            Value::Texts(items) => self.array(items, |out, item| text(out, item)),
            Value::Bools(items) => self.array(items, boolean),
            Value::Ints(items) => self.array(items, int),
            Value::Doubles(items) => self.array(items, double),
            Value::Other(json) => match any_value::from_json(json) {
                Ok(any) if any_value::depth(&any) <= MAX_DEPTH => {
                    self.0.extend(any.encode_to_vec())
                }
                // It is nested too deeply for a receiver, or for us, to read it back.
                _ => text(self, json),
            },
        }
    }

    fn array<T>(&mut self, items: &[T], write: impl Fn(&mut Self, &T)) {
        self.message(5, |out| {
            (items.iter()).for_each(|item| out.message(1, |out| write(out, item)));
        });
    }

    /// Writes a nested message. One byte is reserved for its length, and the contents are shifted if the
    /// length needs more.
    #[inline]
    fn message(&mut self, field: u8, write: impl FnOnce(&mut Self)) {
        self.tag(field, Wire::Delimited);
        self.0.push(0);
        let start = self.0.len();
        write(self);
        match self.0.len() - start {
            length @ ..0x80 => self.0[start - 1] = length as u8,
            length => self.widen(start, length),
        }
    }

    fn widen(&mut self, start: usize, length: usize) {
        let (end, width) = (self.0.len(), prost::length_delimiter_len(length));
        self.0.resize(end + width - 1, 0);
        self.0.copy_within(start..end, start + width - 1);
        // The room for it has just been made.
        let _ = prost::encode_length_delimiter(length, &mut &mut self.0[start - 1..]);
    }

    #[inline]
    fn text(&mut self, field: u8, text: &str) {
        if !text.is_empty() {
            self.bytes(field, text.as_bytes());
        }
    }

    #[inline]
    fn bytes(&mut self, field: u8, bytes: &[u8]) {
        self.tag(field, Wire::Delimited);
        self.varint(bytes.len() as u64);
        self.0.extend_from_slice(bytes);
    }

    #[inline]
    fn count(&mut self, field: u8, count: u32) {
        if count != 0 {
            self.number(field, count.into());
        }
    }

    #[inline]
    fn number(&mut self, field: u8, number: u64) {
        self.tag(field, Wire::Varint);
        self.varint(number);
    }

    #[inline]
    fn fixed64(&mut self, field: u8, number: u64) {
        self.tag(field, Wire::Fixed64);
        self.0.extend_from_slice(&number.to_le_bytes());
    }

    #[inline]
    fn fixed32(&mut self, field: u8, number: u32) {
        self.tag(field, Wire::Fixed32);
        self.0.extend_from_slice(&number.to_le_bytes());
    }

    #[inline]
    fn tag(&mut self, field: u8, wire: Wire) {
        self.varint(u64::from(field) << 3 | wire as u64);
    }

    #[inline]
    fn varint(&mut self, mut number: u64) {
        while number >= 0x80 {
            self.0.push(number as u8 | 0x80);
            number >>= 7;
        }
        self.0.push(number as u8);
    }
}
