//! OTLP's forms of a trace.

mod any_value;
pub(crate) mod import;
pub(crate) mod json_reader;
mod json_writer;
mod span_data;

pub(crate) use any_value::value_from_json;
pub(crate) use json_writer::write_json_line;
pub(crate) use span_data::{Converter, MAX_SPAN_WEIGHT};

/// `google.rpc.Status`, the body of an error over HTTP.
#[derive(prost::Message)]
pub(crate) struct RpcStatus {
    #[prost(string, tag = "2")]
    pub(crate) message: String,
}
