//! OTLP's forms of a trace.

mod any_value;
mod export;
mod group;
pub(crate) mod import;
pub(crate) mod json_reader;
mod json_request;
pub(crate) mod json_text;
mod json_writer;
pub(crate) mod other_formats;
mod protobuf_fields;
mod protobuf_reader;
mod protobuf_value;
mod protobuf_writer;
mod received;
#[cfg(test)]
mod round_trips;
mod span_data;
mod tensor_event;
mod truncate;

pub(crate) use any_value::value_from_json;
pub(crate) use export::{EncodedSpans, EncodedTrace, Encoding};
pub(crate) use json_request::read_json;
pub(crate) use json_writer::write_json_line;
pub(crate) use protobuf_reader::{read_origin, read_protobuf};
pub(crate) use protobuf_writer::write_origin;
#[cfg(feature = "collect")]
pub(crate) use protobuf_writer::write_received;
pub(crate) use received::{DecodeError, Received};
pub(crate) use span_data::{Converter, context_from_sdk, context_to_sdk, resource_to_sdk};
pub(crate) use truncate::{MAX_SPAN_BYTES, truncate_span};

use crate::model::{SpanKind, StatusCode};

pub(crate) const GRPC_PATH: &str = "/opentelemetry.proto.collector.trace.v1.TraceService/Export";

/// OTLP's flags, above the W3C ones.
const KNOWS_IF_REMOTE: u32 = 0x100;
const REMOTE: u32 = 0x200;

/// `remote` is said of a span's parent, or of the span that a link points to.
fn flags(trace_flags: u8, remote: Option<bool>) -> u32 {
    u32::from(trace_flags)
        | match remote {
            None => 0,
            Some(false) => KNOWS_IF_REMOTE,
            Some(true) => KNOWS_IF_REMOTE | REMOTE,
        }
}

fn kind_number(kind: SpanKind) -> u32 {
    match kind {
        SpanKind::Internal => 1,
        SpanKind::Server => 2,
        SpanKind::Client => 3,
        SpanKind::Producer => 4,
        SpanKind::Consumer => 5,
    }
}

fn status_number(status: StatusCode) -> u32 {
    match status {
        StatusCode::Unset => 0,
        StatusCode::Ok => 1,
        StatusCode::Error => 2,
    }
}
