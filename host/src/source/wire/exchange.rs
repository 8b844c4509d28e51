//! One HTTP request and its response: what is noted as they pass, and the span that it comes to.

use std::sync::Arc;

use http::{HeaderMap, request, response};

use super::failure::{Outcome, Transport};
use super::kserve::{self, Times};
use super::request::{Detail, RequestBody};
use super::scan::Scan;
use super::secrets::Secrets;
use super::{End, Limits, Observer, Route, SilentModels, Unasked, granted, headers, reading};
use crate::codec::body::Role;
use crate::codec::{INCOMPLETE, MALFORMED};
use crate::model::{IN_FLIGHT, Part, mark};
use crate::plugin::reader::{self, Endpoint, Routes};
use crate::record::{Direction, InFlightGuard};
use crate::support::credentials::REDACTED;
use crate::{SpanHandle, Timestamp, Tracer};

/// Observes one recorded HTTP request and its response. Bodies are scanned as they pass, and a worker turns
/// the results into facts after the trace is complete.
pub(crate) struct Exchange {
    route: Route,
    /// An exchange ends with the readers and the grants that it began with.
    routes: Arc<Routes>,
    limits: Limits,
    detail: Detail,
    /// Whether it keeps its span if it turns out to be no inference.
    pub(super) keeps_plain_span: bool,
    /// Notified if the response is a stream without usage.
    pub(super) silent_models: Option<Arc<SilentModels>>,
    /// The proxy has added the option that asks for usage.
    was_asked: bool,
    /// The request's path, which is passed to the reader.
    path: String,
    /// The credentials in the request's headers and query.
    secrets: Secrets,
    times: Times,
    transport: Transport,
    /// Held until a KServe request is complete.
    span: Option<SpanHandle>,
    /// Held until the request's model is known, to count it as in flight.
    uncounted: Option<Tracer>,
    in_flight: Option<InFlightGuard>,
    others_in_flight: Option<u32>,

    request: RequestBody,
    response: Scan,
    kserve_response: Option<kserve::Response>,
    /// The headers that the reader has declared, each with its index in the declaration.
    request_headers: Vec<(usize, String)>,
    response_headers: Vec<(usize, String)>,
    granted_response_headers: granted::Facts,
}

impl Exchange {
    /// `ahead` is the request's body, if it was read before the span began.
    pub(super) fn new(
        (route, routes): (Route, Arc<Routes>),
        head: &request::Parts,
        ahead: Option<RequestBody>,
        (tracer, span): (&Tracer, &SpanHandle),
        started: Timestamp,
        limits: Limits,
    ) -> Self {
        let detail = Detail {
            content_limit: span.content_limit(),
            has_tensors: span.records_tensors(),
        };
        let received = ahead.as_ref().map(|_| Timestamp::now());
        let request =
            ahead.unwrap_or_else(|| RequestBody::new(&route, &routes, head, detail, &limits));
        let declared = route.api().map_or(&[][..], |api| api.request_headers());
        let path = route.api().map_or("", |_| head.uri.path()).to_owned();
        let mut exchange = Self {
            request_headers: headers::declared(declared, &head.headers),
            span: request.kserve.as_ref().map(|_| span.clone()),
            uncounted: route.names_model().then(|| tracer.clone()),
            in_flight: None,
            others_in_flight: None,
            route,
            routes,
            limits,
            detail,
            keeps_plain_span: true,
            silent_models: None,
            was_asked: false,
            path,
            secrets: Secrets::of(head),
            times: Times {
                started,
                received,
                responded: None,
                ended: None,
            },
            transport: Transport::default(),
            request,
            response: Scan::default(),
            kserve_response: None,
            response_headers: Vec::new(),
            granted_response_headers: Vec::new(),
        };
        if exchange.request.is_complete() || !exchange.route.hides_model() {
            exchange.count_in_flight();
        }
        if exchange.request.is_complete() {
            exchange.read_copy_early();
        }
        exchange
    }

    /// Whether the rest of the request's body must be observed.
    pub(super) fn reads_request(&self) -> bool {
        !self.request.is_complete() && (self.route.is_read() || self.request.wants_more())
    }

    fn count_in_flight(&mut self) {
        if let Some(tracer) = self.uncounted.take()
            && let Some(model) = self.route.model(Some(&self.request))
        {
            self.in_flight = tracer.0.in_flight.enter(&model);
            self.others_in_flight = self.in_flight.as_ref().map(|guard| guard.others);
        }
    }

    fn read_copy_early(&mut self) {
        if let Some(span) = self.span.take() {
            self.request.kserve = self
                .request
                .kserve
                .take()
                .map(|copy| copy.read_early(&span));
        }
    }

    /// Records the exchange's facts and status, on a worker. The exchange may not have ended, if its trace
    /// was sealed early.
    fn record(mut self, span: &SpanHandle) {
        self.request.scan.end(false);
        self.end_response(false);
        let body_secrets = self.request.secrets.take().map(|found| found.finish());
        let mut all_secrets = body_secrets.unwrap_or_default();
        all_secrets.add(self.secrets.clone());

        let mut outcome = match &self.route {
            Route::Api(endpoint) => self.read(endpoint, &all_secrets, span),
            Route::Kserve(call) => {
                let (request, response) =
                    (self.request.kserve.as_ref(), self.kserve_response.as_ref());
                Some(kserve::record(span, call, request, response, &self.times))
            }
            Route::KserveStream | Route::Other => None,
        };
        if outcome.is_none() && !self.keeps_plain_span {
            return span.discard_trace();
        }
        if let Some(others) = self.others_in_flight.filter(|_| outcome.is_some()) {
            span.set_attribute(IN_FLIGHT, others);
        }
        self.record_granted(outcome.is_some(), span);
        self.mark_unread_response(outcome.as_ref(), span);
        if let Some(failure) = self.transport.failure(outcome.as_mut(), &self.secrets) {
            let message = failure
                .message
                .and_then(|message| all_secrets.scrub(&message));
            let inner = outcome.and_then(|outcome| outcome.inner);
            for span in [span]
                .into_iter()
                .chain(&inner)
                .filter(|span| !span.has_failed())
            {
                span.fail(
                    &failure.kind,
                    &failure.summary,
                    message.as_deref(),
                    self.times.ended,
                );
            }
        }
    }

    fn read(&self, endpoint: &Endpoint, secrets: &Secrets, span: &SpanHandle) -> Option<Outcome> {
        let scrub = |text: &str| {
            Some(secrets.scrub(text).unwrap_or(REDACTED.into())).filter(|new| new != text)
        };
        let exchange = reader::Exchange {
            path: &self.path,
            status: self.transport.status.map(|status| status.as_u16()),
            has_content: self.route.content_limit(self.detail).is_some(),
            request: reader::Message {
                headers: &self.request_headers,
                body: self.request.scan.scanned(),
            },
            response: reader::Message {
                headers: &self.response_headers,
                body: self.response.scanned(),
            },
            scrub: &scrub,
        };
        let read = reading::record(span, endpoint, &exchange, &self.times)?;
        let is_unread = read
            .outcome
            .response_unread
            .is_some_and(|why| why != INCOMPLETE)
            || self.transport.end == Some(End::Unseen);
        if read.lacks_usage && is_unread {
            span.count_unmeasured();
        } else if let Some(models) = &self.silent_models {
            self.tell(models, &read);
        }
        Some(read.outcome)
    }

    /// Updates `models` with whether this stream lacked usage, and whether asking for usage worked.
    fn tell(&self, models: &SilentModels, read: &reading::Read) {
        let model = || self.route.model(Some(&self.request)).unwrap_or_default();
        let is_whole =
            read.outcome.finished == Some(true) && self.transport.end == Some(End::Complete);
        if !self.was_asked {
            if is_whole && read.lacks_usage && !self.request.has_member("stream_options") {
                models.add(&model());
            }
        } else if read.outcome.error.is_some() {
            // Some servers refuse a request in the first event of its stream.
            if models
                .get(&model())
                .is_some_and(|asking| !asking.has_worked)
            {
                models.note_failure(&model(), true);
            }
        } else if is_whole {
            models.note_success(&model());
        }
    }

    /// `is_inference` says whether the exchange has the form that its route promised.
    fn record_granted(&self, is_inference: bool, span: &SpanHandle) {
        for (key, value) in &self.granted_response_headers {
            if let Some(value) = self.secrets.scrub(value) {
                span.set_fact(key, value);
            }
        }
        let api = self.route.api();
        let request_plan = api
            .map(|api| &api.request)
            .or(self.routes.plain_request.as_ref());
        let response_plan = api
            .map(|api| &api.response)
            .or(self.routes.plain_response.as_ref());
        for (plan, body) in [
            (request_plan, &self.request.scan),
            (response_plan, &self.response),
        ] {
            if let Some(plan) = plan {
                let is_known = api.is_some() && is_inference;
                granted::record_fields(plan, body.scanned(), is_known, &self.secrets, span);
            }
        }
    }

    fn mark_unread_response(&self, outcome: Option<&Outcome>, span: &SpanHandle) {
        if self.transport.end == Some(End::Unseen)
            && outcome.and_then(|outcome| outcome.finished) != Some(true)
        {
            // Mark the span, so that its duration is not mistaken for the request's.
            span.set_attribute(mark::UNFINISHED, true);
            return span.mark_unread(Direction::Response, INCOMPLETE);
        }
        // Do not mark a truncated response, which already has an error, or an error page that does not
        // parse.
        let is_error = self
            .transport
            .status
            .is_some_and(|status| !status.is_success());
        let unread = outcome.and_then(|outcome| outcome.response_unread);
        if let Some(why) =
            unread.filter(|&why| why != INCOMPLETE && (why != MALFORMED || !is_error))
        {
            span.mark_unread(Direction::Response, why);
        }
    }

    fn end_response(&mut self, is_complete: bool) {
        self.response.end(is_complete);
        if let Some(response) = &mut self.kserve_response {
            response.end(is_complete);
        }
    }
}

impl Observer for Exchange {
    fn request_data(&mut self, chunk: &[u8]) {
        self.request.push(chunk);
    }

    fn request_end(&mut self) {
        self.times.received = Some(Timestamp::now()).filter(|_| self.transport.status.is_none());
        self.request.complete();
        self.count_in_flight();
        self.read_copy_early();
    }

    fn response_head(&mut self, head: &response::Parts) {
        let api = self.route.api();
        if let Some(plan) = api
            .map(|api| &api.response)
            .or(self.routes.plain_response.as_ref())
        {
            let role = Role::Response {
                status: head.status,
                is_streamed: matches!(&self.route, Route::Api(endpoint) if endpoint.is_streamed),
            };
            let content_limit = self.route.content_limit(self.detail);
            self.response = Scan::new(
                &plan.declared,
                &head.headers,
                role,
                content_limit,
                &self.limits,
            );
        }
        if let Route::Kserve(call) = &self.route {
            self.kserve_response = Some(kserve::Response::new(
                call,
                head,
                self.detail.has_tensors,
                &self.limits,
            ));
        }
        self.response_headers =
            headers::declared(api.map_or(&[], |api| api.response_headers()), &head.headers);
        self.granted_response_headers =
            granted::header_facts(&self.routes.grants, Part::ResponseHeader, &head.headers);
        self.was_asked = head.status.is_success() && head.extensions.get::<Unasked>().is_some();
        if let Some(guard) = self.in_flight.as_ref().filter(|_| super::is_success(head)) {
            guard.note_served();
        }
        self.transport.status = Some(head.status);
        self.transport.grpc_error = kserve::status_error(&head.headers);
        self.times.responded = Some(Timestamp::now());
    }

    fn response_data(&mut self, chunk: &[u8]) {
        self.response.push(chunk, |_| ());
        if let Some(response) = &mut self.kserve_response {
            response.push(chunk);
        }
    }

    #[cfg(feature = "proxy")]
    fn response_message(&mut self, message: Scan) {
        self.response.push_scanned(message);
    }

    fn response_end(&mut self, end: End, trailers: Option<&HeaderMap>, time: Timestamp) {
        self.uncounted = None;
        self.in_flight = None;
        self.times.ended = Some(time);
        self.transport.end = Some(end);
        if self.transport.grpc_error.is_none() {
            self.transport.grpc_error = trailers.and_then(kserve::status_error);
        }
        self.end_response(end == End::Complete);
    }

    fn has_seen_ending(&mut self) -> bool {
        self.response.has_seen_ending()
    }

    fn finish(self: Box<Self>, span: &SpanHandle) {
        self.record(span);
    }
}
