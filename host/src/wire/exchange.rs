//! One HTTP request and its response: what is noted as they pass, and the span that it comes to.

use http::header::CONTENT_TYPE;
use http::{HeaderMap, StatusCode, request, response};

use super::granted::{self, Fields};
use super::kserve::{self, Payload, Times};
use super::reading::{ApiError, Reading};
use super::request::RequestBody;
use super::secrets::Secrets;
use super::server_timing::ServerTiming;
use super::{
    Capture, End, INCOMPLETE, INTERRUPTED, Limits, MALFORMED, Observer, Route, image, llm,
};
use crate::model::{Part, mark};
use crate::record::Direction;
use crate::{SpanHandle, Timestamp};

/// The gRPC statuses that the conventions blame on a server.
const SERVER_FAULTS: [&str; 6] = [
    "UNKNOWN",
    "DEADLINE_EXCEEDED",
    "UNIMPLEMENTED",
    "INTERNAL",
    "UNAVAILABLE",
    "DATA_LOSS",
];

pub(crate) struct Exchange {
    route: Route,
    limits: Limits,
    /// How many bytes of the response's text to keep, if content is recorded.
    content: Option<usize>,
    tensors: bool,
    secrets: Secrets,
    times: Times,
    request: Option<RequestBody>,
    /// Held until the request is complete.
    span: Option<SpanHandle>,
    status: Option<StatusCode>,
    timing: ServerTiming,
    response_headers: granted::Facts,
    body: Body,
    grpc_error: Option<ApiError>,
    end: Option<End>,
}

enum Body {
    Ignored,
    Whole(Payload),
    Llm(Box<llm::ResponseBody>),
    Generated(Box<kserve::Generated>),
    Outline(Box<image::Outline>),
}

impl Exchange {
    /// `ahead` is the request's body, if it was read before the span began.
    pub(crate) fn new(
        route: Route,
        head: &request::Parts,
        ahead: Option<Payload>,
        span: &SpanHandle,
        started: Timestamp,
        limits: Limits,
    ) -> Self {
        let (content, tensors) = (span.content_limit(), span.records_tensors());
        let received = ahead.as_ref().map(|_| Timestamp::now());
        let is_complete = ahead
            .as_ref()
            .is_some_and(|body| body.capture.is_complete());
        let request = ahead.or_else(|| route.request_payload(&head.headers, &limits, tensors));
        let request = request.map(|payload| match is_complete {
            true => RequestBody::Copied(payload).complete(&route, &limits.grants, span),
            false => RequestBody::Copied(payload),
        });
        Self {
            limits,
            content,
            tensors,
            secrets: Secrets::of(head),
            times: Times {
                started,
                received,
                responded: None,
                ended: None,
            },
            span: (request.is_some() && !is_complete).then(|| span.clone()),
            request,
            route,
            status: None,
            timing: ServerTiming::default(),
            response_headers: Vec::new(),
            body: Body::Ignored,
            grpc_error: None,
            end: None,
        }
    }

    /// Reads the bodies, on a worker. An exchange whose trace was sealed early has no end.
    fn record(mut self, span: &SpanHandle) {
        let mut body = std::mem::replace(&mut self.body, Body::Ignored);
        let request = self.request.take();
        let fields = self.response_fields(&mut body);
        let mut llm_response = None;
        if let Route::Llm(endpoint) = &self.route {
            if let Body::Llm(body) = std::mem::replace(&mut body, Body::Ignored) {
                llm_response = Some(body.read(endpoint, self.content, &self.limits));
            }
            let by_response = llm_response.as_ref().and_then(llm::Response::is_of_api);
            let copy = request.as_ref().and_then(RequestBody::payload);
            if endpoint.is_shared
                && !by_response
                    .unwrap_or_else(|| copy.is_some_and(|copy| endpoint.accepts(&copy.capture)))
            {
                self.route = Route::Other;
            }
        }
        self.record_granted(fields.filter(|_| self.route != Route::Other), span);
        let mut asked = request
            .as_ref()
            .map(|body| body.record(&self.route, &self.limits.grants, span))
            .unwrap_or_default();
        if let Some(fields) = asked.fields.take() {
            fields.record(span, &self.secrets);
        }
        let mut reading = match &self.route {
            Route::Llm(_) => {
                for (key, time) in [
                    ("http.time.received", self.times.received),
                    ("http.time.answered", self.times.responded),
                ] {
                    if let Some(time) = time {
                        span.set_fact(key, time);
                    }
                }
                let record = |response: llm::Response| {
                    response.record(span, &asked.llm, &self.timing, self.times.started)
                };
                llm_response.map(record).unwrap_or_default()
            }
            Route::Image => {
                let is_error = self
                    .status
                    .is_some_and(|status| status.is_client_error() || status.is_server_error());
                let response = if let Body::Outline(outline) = &body {
                    Some((&**outline, is_error))
                } else {
                    None
                };
                image::record_response(span, response, &self.timing)
            }
            Route::Kserve(call) => {
                let response = match &body {
                    Body::Whole(payload) => Some(kserve::Response::Whole(payload)),
                    Body::Generated(events) => Some(kserve::Response::Streamed(events)),
                    _ => None,
                };
                let inputs = request.as_ref().and_then(RequestBody::payload);
                kserve::record(span, call, &asked.inference, inputs, response, &self.times)
            }
            _ => Reading::default(),
        };
        if let Some(why) = asked.unread {
            span.mark_unread(Direction::Request, why);
        }
        // A response that broke off has an error that says so, and an error page is no surprise.
        let is_error = self.status.is_some_and(|status| !status.is_success());
        let unread = match self.end {
            Some(End::Unseen) if reading.finished != Some(true) => {
                // Its duration must not pass for the request's.
                span.set_attribute(mark::UNFINISHED, true);
                Some(INCOMPLETE)
            }
            _ => (reading.response_unread)
                .filter(|&why| why != INCOMPLETE && (why != MALFORMED || !is_error)),
        };
        if let Some(why) = unread {
            span.mark_unread(Direction::Response, why);
        }
        if let Some((kind, summary, message)) = self.failure(&mut reading) {
            for span in [span]
                .into_iter()
                .chain(&reading.inner)
                .filter(|span| !span.has_failed())
            {
                span.fail(&kind, &summary, message.as_deref(), self.times.ended);
            }
        }
    }

    fn response_fields(&self, body: &mut Body) -> Option<Fields> {
        match body {
            Body::Llm(body) => body.fields(&self.limits),
            Body::Outline(outline) => {
                Fields::of_body(&self.limits.grants, Part::ResponseField, &outline.capture)
            }
            _ => None,
        }
    }

    fn record_granted(&self, fields: Option<Fields>, span: &SpanHandle) {
        for (key, value) in &self.response_headers {
            if let Some(value) = self.secrets.scrub(value) {
                span.set_fact(key, value);
            }
        }
        if let Some(fields) = fields {
            fields.record(span, &self.secrets);
        }
    }

    /// The kind of error, our words for it, and the server's.
    fn failure(&mut self, reading: &mut Reading) -> Option<(String, String, Option<String>)> {
        // The conventions blame some failures on the client. An inference that got one has failed.
        let strict = self.route != Route::Other;
        let status = self
            .status
            .filter(|s| s.is_server_error() || (s.is_client_error() && strict));
        let is_servers = |error: &ApiError| {
            error
                .kind
                .as_deref()
                .is_some_and(|kind| SERVER_FAULTS.contains(&kind))
        };
        let error = self
            .grpc_error
            .take()
            .filter(|error| strict || is_servers(error))
            .or(reading.error.take());
        if status.is_some() || error.is_some() {
            let error = error.unwrap_or_default();
            let code = status.map(|status| status.as_str().to_owned());
            let kind = error
                .kind
                .and_then(|kind| self.secrets.scrub(&kind))
                .or(code);
            let summary = match status {
                Some(status) => format!("HTTP {}", status.as_u16()),
                None => "the server reported an error in its answer".into(),
            };
            let message = error
                .message
                .and_then(|message| self.secrets.scrub(&message));
            return Some((kind.unwrap_or("_OTHER".into()), summary, message));
        }
        let (kind, summary) = match (self.end?, reading.finished) {
            (_, Some(true)) | (End::Complete, None) | (End::Unseen, _) => return None,
            (End::Interrupted, _) => INTERRUPTED,
            (End::Abandoned, _) => (
                "cancelled",
                "the client left before the answer was complete",
            ),
            (End::Broken, _) if self.status.is_none() => {
                ("service_error", "the service gave an error and no answer")
            }
            (End::Broken | End::Complete, _) => ("incomplete_response", "the answer was cut short"),
        };
        Some((kind.into(), summary.into(), None))
    }
}

impl Observer for Exchange {
    fn request_data(&mut self, chunk: &[u8]) {
        if let Some(request) = &mut self.request {
            request.push(chunk);
        }
    }

    fn request_end(&mut self) {
        if let Some(span) = self.span.take() {
            self.request = (self.request.take())
                .map(|body| body.complete(&self.route, &self.limits.grants, &span));
        }
        self.times.received = Some(Timestamp::now()).filter(|_| self.status.is_none());
    }

    fn response_head(&mut self, head: &response::Parts) {
        let content_type = head
            .headers
            .get(CONTENT_TYPE)
            .map_or(&[][..], |v| v.as_bytes());
        let is_stream = content_type
            .to_ascii_lowercase()
            .starts_with(b"text/event-stream");
        self.body = match &self.route {
            Route::Llm(endpoint) => {
                Body::Llm(llm::ResponseBody::new(endpoint, head, &self.limits, self.content).into())
            }
            // A stream of partial images has nothing that the request lacks.
            Route::Image if is_stream => Body::Ignored,
            Route::Image => Body::Outline(image::Outline::new(&head.headers, &self.limits).into()),
            // An error page is not in the route's own framing.
            Route::Kserve(_) if !head.status.is_success() => {
                Body::Whole(Payload::plain(Capture::new(&head.headers, &self.limits)))
            }
            Route::Kserve(_) if is_stream => {
                Body::Generated(kserve::Generated::new(&head.headers, &self.limits).into())
            }
            route => route
                .payload(&head.headers, &self.limits, self.tensors)
                .map_or(Body::Ignored, Body::Whole),
        };
        self.status = Some(head.status);
        self.response_headers =
            granted::header_facts(&self.limits.grants, Part::ResponseHeader, &head.headers);
        self.timing = ServerTiming::of(&head.headers);
        self.grpc_error = kserve::status_error(&head.headers);
        self.times.responded = Some(Timestamp::now());
    }

    fn response_data(&mut self, chunk: &[u8]) {
        match &mut self.body {
            Body::Whole(payload) => payload.capture.push(chunk),
            Body::Llm(body) => body.push(chunk),
            Body::Generated(events) => events.push(chunk),
            Body::Outline(outline) => outline.push(chunk),
            Body::Ignored => {}
        }
    }

    fn response_end(&mut self, end: End, trailers: Option<&HeaderMap>, time: Timestamp) {
        (self.end, self.times.ended) = (Some(end), Some(time));
        self.grpc_error = self
            .grpc_error
            .take()
            .or_else(|| kserve::status_error(trailers?));
        match &mut self.body {
            Body::Whole(payload) if end == End::Complete => payload.capture.complete(),
            Body::Llm(body) => body.end(end == End::Complete),
            Body::Generated(events) => events.finish(),
            Body::Outline(outline) if end == End::Complete => outline.capture.complete(),
            _ => {}
        }
    }

    fn finish(self: Box<Self>, span: &SpanHandle) {
        self.record(span);
    }
}
