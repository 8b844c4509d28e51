//! Tracing for a server that calls with each part of a request, and has no tower service.

use std::fmt;
use std::sync::Arc;

use http::{request, response};

use super::TraceLayer;
use crate::source::wire::{BodyTap, End, HttpTracer, PendingRequest, PendingResponse};
use crate::{SpanHandle, Timestamp};

/// One request and its response, which get the span that a [`TraceLayer`] would give them.
///
/// Dropping it before the response has ended records that the client left. A call out of order does
/// nothing.
///
/// ```
/// # let host = spanloom::Host::builder().build()?;
/// let layer = spanloom::http::TraceLayer::new(&host);
/// let (head, ()) = http::Request::post("/v1/embeddings").body(())?.into_parts();
///
/// let mut exchange = layer.exchange(head);
/// exchange.request_data(br#"{"model": "m", "input": "a river"}"#);
/// exchange.request_end();
/// let span = exchange.start();
/// exchange.response_head(&mut http::Response::new(()).into_parts().0);
/// exchange.response_data(br#"{"usage": {"prompt_tokens": 2}}"#);
/// exchange.response_end();
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub struct Exchange {
    tracer: Arc<HttpTracer>,
    head: request::Parts,
    /// Present until the span starts.
    arrived: Option<PendingRequest>,
    request: Option<BodyTap>,
    pending: Option<PendingResponse>,
    response: Option<BodyTap>,
}

impl TraceLayer {
    /// Begins to trace a request that has this head.
    pub fn exchange(&self, head: request::Parts) -> Exchange {
        let tracer = self.0.clone();
        let mut exchange = Exchange {
            arrived: Some(tracer.arrive(&head)),
            tracer,
            head,
            request: None,
            pending: None,
            response: None,
        };
        exchange.start_unless_waiting();
        exchange
    }
}

impl Exchange {
    /// Whether sampling waits for the model's name in the request's body. If so, give it the body
    /// until this is false, and only then call [`start`](Self::start) and pass the request on.
    pub fn awaits_body(&self) -> bool {
        self.arrived
            .as_ref()
            .is_some_and(PendingRequest::awaits_body)
    }

    /// Starts the span if it has not started, and returns it.
    pub fn start(&mut self) -> SpanHandle {
        if let Some(arrived) = self.arrived.take() {
            self.pending = self.tracer.start(&mut self.head, arrived);
            self.request =
                (self.pending.as_ref()).and_then(|pending| pending.request(&self.head.headers));
        }
        self.head.extensions.get().cloned().unwrap_or_default()
    }

    fn start_unless_waiting(&mut self) {
        if !self.awaits_body() {
            self.start();
        }
    }

    /// The request's headers. Once the span has started, `traceparent` names it.
    pub fn headers(&self) -> &http::HeaderMap {
        &self.head.headers
    }

    /// The next bytes of the request's body.
    pub fn request_data(&mut self, chunk: &[u8]) {
        if let Some(arrived) = &mut self.arrived {
            arrived.hold(chunk, &self.tracer);
            self.start_unless_waiting();
        } else if let Some(tap) = &mut self.request {
            tap.data(chunk);
        }
    }

    /// The request's body is complete.
    pub fn request_end(&mut self) {
        if let Some(arrived) = &mut self.arrived {
            arrived.complete(&self.tracer);
            self.start();
        }
        if let Some(tap) = self.request.take() {
            tap.end(End::Complete, None);
        }
    }

    /// The response begins. It gets the header of `http.trace_id_header`, if that is set.
    pub fn response_head(&mut self, head: &mut response::Parts) {
        self.start();
        head.headers.extend(self.tracer.trace_id_header(&self.head));
        if let Some(pending) = self.pending.take() {
            self.response = Some(pending.response(head));
        }
    }

    /// The next bytes of the response's body.
    pub fn response_data(&mut self, chunk: &[u8]) {
        if let Some(tap) = &mut self.response {
            tap.data(chunk);
        }
    }

    /// The response is complete.
    pub fn response_end(&mut self) {
        if let Some(tap) = self.response.take() {
            tap.end(End::Complete, None);
        }
    }

    /// The server has failed before the response was complete.
    pub fn fail(&mut self) {
        if let Some(mut pending) = self.pending.take() {
            pending.end(End::Broken, None);
        }
        if let Some(tap) = self.response.take() {
            tap.end(End::Broken, None);
        }
    }
}

/// For a source that only hears of the exchange from a gateway.
impl Exchange {
    /// Whether nothing that may follow would be recorded.
    pub(crate) fn is_over(&self) -> bool {
        self.arrived.is_none() && self.pending.is_none() && self.response.is_none()
    }

    /// Whether all the bytes that the response has announced have come.
    pub(crate) fn has_whole_response(&self) -> bool {
        self.response.as_ref().is_some_and(BodyTap::has_all)
    }

    pub(crate) fn response_trailers(&mut self, trailers: &http::HeaderMap) {
        if let Some(tap) = self.response.take() {
            tap.end(End::Complete, Some(trailers));
        }
    }

    pub(crate) fn end_at(&mut self, end: End, time: Timestamp) {
        self.start();
        let responding = self.response.take().and_then(BodyTap::into_pending);
        if let Some(pending) = responding.or(self.pending.take()) {
            pending.end_at(end, time);
        }
    }
}

impl fmt::Debug for Exchange {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Exchange").finish_non_exhaustive()
    }
}
