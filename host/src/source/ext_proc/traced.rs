//! Translates a gateway's messages into the HTTP exchange that the proxy would have seen.

use std::net::Ipv4Addr;

use http::uri::Authority;
use http::{Method, Request, Response, StatusCode, Uri, request};

use super::Untraced;
use super::messages::{
    BodyModes, HeaderMutation, Headers, Part, ProcessingRequest, Scalar, body_mode,
};
use crate::codec::grpc::Deframer;
use crate::source::http::Exchange;
use crate::source::listen::grpc::is_grpc;
use crate::source::wire::{End, UnknownVersion, headers};
use crate::{SpanContext, SpanHandle, Timestamp};

/// Of Envoy's response flags, "no healthy upstream" and "upstream connection failure".
const UNREACHABLE: u64 = 0x2 | 0x20;

/// The exchange of one ext-proc stream. Dropping it ends the span at the time of the last message, since
/// Envoy closes a stream up to 5 s later.
pub(super) struct Traced {
    exchange: Exchange,
    /// Kept until the span is sure to have started.
    attributes: Vec<(String, Scalar)>,
    trace_id_header: Option<String>,
    response_mode: Option<i32>,
    progress: Progress,
    /// Present if the response is gRPC.
    grpc_messages: Option<Deframer>,
    /// The name in the request's `:authority`, kept like `attributes`.
    host: Option<String>,
    last_message: Timestamp,
}

#[derive(Clone, Copy, PartialEq)]
enum Progress {
    Request,
    ResponseHeaders,
    ResponseBody,
}

/// `gateway` is the context of the gateway's own span, which comes between the client's and ours.
pub(super) fn request_head(
    headers: &Headers,
    gateway: Option<&SpanContext>,
) -> Result<request::Parts, Untraced> {
    let (mut head, ()) = Request::new(()).into_parts();
    let method = headers.get(":method").ok_or(Untraced::Malformed)?;
    head.method = Method::from_bytes(method).or(Err(Untraced::Malformed))?;
    // A `CONNECT` has none.
    head.uri = Uri::try_from(headers.get(":path").unwrap_or(b"/")).or(Err(Untraced::Malformed))?;
    head.headers = headers.to_map();
    head.extensions.insert(UnknownVersion);
    if let Some(gateway) = gateway {
        headers::inject(gateway, &mut head.headers);
    }
    Ok(head)
}

impl Traced {
    pub(super) fn new(
        exchange: Exchange,
        (headers, message): (&Headers, &ProcessingRequest),
        modes: Option<BodyModes>,
        trace_id_header: Option<String>,
    ) -> Self {
        let mut traced = Self {
            exchange,
            attributes: Vec::new(),
            trace_id_header: trace_id_header.map(|name| name.to_ascii_lowercase()),
            response_mode: modes.map(|modes| modes.response),
            progress: Progress::Request,
            grpc_messages: None,
            host: host_name(headers),
            last_message: Timestamp::now(),
        };
        traced.keep_attributes(message);
        if headers.end_of_stream {
            traced.exchange.request_end();
        }
        traced
    }

    pub(super) fn is_over(&self) -> bool {
        self.exchange.is_over()
    }

    /// Takes any message after the first.
    pub(super) fn follow(
        &mut self,
        part: &Part,
        message: &ProcessingRequest,
    ) -> Result<Option<HeaderMutation>, Untraced> {
        self.last_message = Timestamp::now();
        let is_responding = self.progress != Progress::Request;
        match part {
            Part::RequestBody(chunk) => {
                self.exchange.request_data(&chunk.body);
                if chunk.end_of_stream {
                    self.exchange.request_end();
                }
            }
            Part::RequestTrailers(_) => self.exchange.request_end(),
            Part::ResponseHeaders(headers) if !is_responding => {
                self.keep_attributes(message);
                return self.respond(headers);
            }
            Part::ResponseBody(chunk) if is_responding => {
                self.progress = Progress::ResponseBody;
                if let Some(messages) = &mut self.grpc_messages {
                    messages.push(&chunk.body);
                }
                self.exchange.response_data(&chunk.body);
                self.end_if(chunk.end_of_stream);
            }
            Part::ResponseTrailers(trailers) if is_responding => {
                self.exchange.response_trailers(&trailers.to_map());
            }
            _ => return Err(Untraced::OutOfOrder),
        }
        Ok(None)
    }

    /// Ends the span without an error, when the rest of the exchange cannot be observed.
    pub(super) fn end_unobserved(mut self) {
        self.end(End::Unseen);
    }

    fn respond(&mut self, headers: &Headers) -> Result<Option<HeaderMutation>, Untraced> {
        let (mut head, ()) = Response::new(()).into_parts();
        let status = headers.get(":status").ok_or(Untraced::Malformed)?;
        head.status = StatusCode::from_bytes(status).or(Err(Untraced::Malformed))?;
        head.headers = headers.to_map();
        self.progress = Progress::ResponseHeaders;
        self.grpc_messages = is_grpc(&head.headers).then(Deframer::default);
        self.record_attributes();
        self.exchange.response_head(&mut head);
        self.end_if(headers.end_of_stream);
        Ok((self.trace_id_header.as_ref())
            .and_then(|name| headers.mutation_to(&head.headers, &[name])))
    }

    fn end_if(&mut self, is_last: bool) {
        if is_last || self.exchange.has_whole_response() {
            self.exchange.response_end();
        }
    }

    fn end(&mut self, end: End) {
        self.record_attributes();
        self.exchange.end_at(end, self.last_message);
    }

    fn keep_attributes(&mut self, message: &ProcessingRequest) {
        let filters = message.attributes.values();
        (self.attributes).extend(filters.flat_map(|filter| filter.fields.clone()));
    }

    fn record_attributes(&mut self) {
        let span = self.exchange.start();
        if let Some(host) = self.host.take() {
            span.set_fact("upstream.host", host);
        }
        for (name, value) in std::mem::take(&mut self.attributes) {
            record_attribute(&span, &name, &value);
        }
    }
}

impl Drop for Traced {
    fn drop(&mut self) {
        // A gRPC response ends with trailers, and the gateway never says whether it sends those.
        let grpc_messages = (self.grpc_messages.as_ref()).and_then(Deframer::whole_messages);
        let end = match (self.progress, self.response_mode, grpc_messages) {
            (_, Some(body_mode::NONE | body_mode::BUFFERED_PARTIAL), _)
            // The gateway has not said whether it sends bodies at all.
            | (Progress::ResponseHeaders, None, _) => End::Unseen,
            // One whole message is a complete unary response.
            (_, _, Some(1)) => End::Complete,
            // A stream may have ended or been cut off.
            (_, _, Some(2..)) => End::Unseen,
            _ => End::Interrupted,
        };
        self.end(end);
    }
}

/// `None` for an IP address, which says no more than Envoy's `upstream.address`.
fn host_name(headers: &Headers) -> Option<String> {
    let authority = Authority::try_from(headers.get(":authority")?).ok()?;
    let host = authority.host();
    let is_address = host.starts_with('[') || host.parse::<Ipv4Addr>().is_ok();
    (!is_address).then(|| host.to_ascii_lowercase())
}

fn record_attribute(span: &SpanHandle, name: &str, value: &Scalar) {
    let text = String::from_utf8_lossy(&value.text);
    match name {
        "response.flags" if value.number > 0.0 => {
            span.set_attribute("envoy.response_flags", value.number as i64);
            if value.number as u64 & UNREACHABLE != 0 {
                span.record_error(
                    "upstream_unreachable",
                    "the gateway cannot connect to the upstream",
                );
            }
        }
        _ if text.is_empty() => {}
        "request.id" => span.set_attribute("envoy.request_id", &*text),
        "xds.cluster_name" => span.set_attribute("envoy.cluster", &*text),
        "request.protocol" => {
            span.set_attribute("network.protocol.version", text.trim_start_matches("HTTP/"))
        }
        "upstream.address" => match text.parse::<Authority>() {
            Ok(address) => {
                span.set_fact("upstream.address", address.host().trim_matches(['[', ']']));
                if let Some(port) = address.port_u16() {
                    span.set_fact("upstream.port", port);
                }
            }
            Err(_) => span.set_fact("upstream.address", &*text),
        },
        _ => {}
    }
}
