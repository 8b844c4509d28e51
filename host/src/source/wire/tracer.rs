//! Starts the span of an HTTP request, for any source that sees requests pass.

use std::sync::Arc;

use http::{HeaderName, HeaderValue, Method, Version, request};
use opentelemetry::Context;
use opentelemetry::trace::TraceContextExt;

use super::request::Detail;
use super::unrecorded::Unrecorded;
use super::{
    Exchange, Limits, PendingResponse, RequestBody, Route, SilentModels, Streamed, granted, headers,
};
use crate::host::LiveRoutes;
use crate::plugin::reader::Routes;
use crate::support::budget::{Budget, Lease};
use crate::{Host, SpanHandle, Timestamp, Tracer, codec::otlp, config};

#[derive(Clone)]
pub(crate) struct HttpTracer {
    pub(super) tracer: Tracer,
    settings: config::Http,
    pub(super) routes: LiveRoutes,
    /// The most bytes of one value, if content is recorded.
    pub(super) content_limit: Option<usize>,
    pub(super) limits: Limits,
    /// For the bodies of requests that are only measured.
    measured_budget: Arc<Budget>,
    pub(crate) under_current_span: bool,
    /// Whether a request gets its [`Endpoint`](crate::plugin::reader::Endpoint) among its extensions.
    pub(crate) names_endpoint: bool,
    /// Whether a request for a known WebSocket gets its `Handshake` among its extensions.
    #[cfg(feature = "proxy")]
    pub(crate) reads_sockets: bool,
    /// Learns from each stream without usage.
    pub(crate) silent_models: Option<Arc<SilentModels>>,
}

/// A request before its sampling is decided.
pub(crate) struct PendingRequest {
    time: Timestamp,
    /// Absent if it gets no span.
    route: Option<(Route, Arc<Routes>)>,
    /// The OpenTelemetry context that was current on arrival, if `under_current_span` is set.
    pub(crate) current: Option<Context>,
    /// The body read so far, if sampling needs the model's name from it.
    ahead: Option<RequestBody>,
    /// The budget lease for the bytes that the source holds back until sampling is decided.
    held: Option<Lease>,
    /// The budget is full, or the body cannot be read.
    has_given_up: bool,
}

/// A request extension that says the HTTP version is unknown, and the request's version is only a default.
#[derive(Clone)]
pub(crate) struct UnknownVersion;

impl PendingRequest {
    pub(super) fn new(
        time: Timestamp,
        route: Option<(Route, Arc<Routes>)>,
        ahead: Option<RequestBody>,
    ) -> Self {
        Self {
            time,
            route,
            current: None,
            ahead,
            held: None,
            has_given_up: false,
        }
    }

    /// Whether sampling waits for the model's name in the request's body.
    pub(crate) fn awaits_body(&self) -> bool {
        !self.has_given_up && self.ahead.as_ref().is_some_and(RequestBody::is_awaited)
    }

    /// The next bytes of a body that it awaits.
    pub(crate) fn hold(&mut self, chunk: &[u8], tracer: &HttpTracer) {
        let was_read = (self.ahead.as_mut()).and_then(|body| tracer.contain(|| body.push(chunk)));
        self.has_given_up |= was_read.is_none()
            || !self
                .held
                .as_mut()
                .is_some_and(|held| held.grow(chunk.len()));
    }

    pub(crate) fn complete(&mut self, tracer: &HttpTracer) {
        if let Some(body) = &mut self.ahead {
            tracer.contain(|| body.complete());
        }
    }

    /// Takes the lease, for a source that keeps the held bytes after the span has started.
    pub(crate) fn take_lease(&mut self) -> Option<Lease> {
        self.held.take()
    }
}

impl HttpTracer {
    pub(crate) fn new(host: &Host) -> Self {
        let settings = host.config().http.clone();
        let record = &host.config().record;
        let [budget, measured_budget] = host.body_budgets();
        let limits = Limits {
            max_body: settings.max_body_size.0,
            budget,
        };
        Self {
            tracer: host.tracer(),
            routes: host.live_routes(),
            content_limit: record.content.then_some(record.max_value_size.0),
            names_endpoint: false,
            #[cfg(feature = "proxy")]
            reads_sockets: false,
            silent_models: None,
            settings,
            limits,
            measured_budget,
            under_current_span: false,
        }
    }

    /// Routes a request before it is sampled. A panic here or in [`start`](Self::start) loses only the
    /// request's span.
    pub(crate) fn arrive(&self, head: &request::Parts) -> PendingRequest {
        self.contain(|| self.route(head))
            .unwrap_or_else(|| PendingRequest::new(Timestamp::now(), None, None))
    }

    fn route(&self, head: &request::Parts) -> PendingRequest {
        let time = Timestamp::now();
        let skipped = self.skips(head);
        let routes = self.routes.get();
        let route = Some(Route::of(head, &routes))
            .filter(|route| !skipped && (!route.may_be_other() || self.settings.other_routes));
        let waiting = route
            .as_ref()
            .filter(|route| route.hides_model() && self.tracer.needs_model());
        let ahead = waiting.map(|route| {
            let detail = Detail {
                content_limit: self.content_limit,
                has_tensors: self.tracer.0.sampler.may_record_tensors(),
            };
            RequestBody::new(route, &routes, head, detail, &self.limits)
        });
        let ahead = ahead.filter(RequestBody::is_awaited);
        let current = self.under_current_span.then(Context::current);
        PendingRequest {
            time,
            route: route.map(|route| (route, routes)),
            current,
            held: ahead.as_ref().map(|_| self.limits.budget.lease()),
            has_given_up: false,
            ahead,
        }
    }

    pub(super) fn skips(&self, head: &request::Parts) -> bool {
        let path = head.uri.path().trim_end_matches('/');
        self.settings
            .skip_paths
            .iter()
            .any(|end| path.ends_with(end))
    }

    /// Returns nothing if the request is neither recorded nor counted as in flight. Its extensions get a span either way.
    pub(crate) fn start(
        &self,
        head: &mut request::Parts,
        arrived: PendingRequest,
    ) -> Option<PendingResponse> {
        self.contain(|| self.start_span(head, arrived))
            .unwrap_or_else(|| {
                // Handlers expect a span handle in the extensions.
                head.extensions.insert(SpanHandle::default());
                None
            })
    }

    fn start_span(
        &self,
        head: &mut request::Parts,
        mut arrived: PendingRequest,
    ) -> Option<PendingResponse> {
        #[cfg(feature = "proxy")]
        if self.reads_sockets
            && let Some(handshake) = super::socket::Handshake::of(self, head)
        {
            head.extensions.insert(handshake);
        }
        let sent = headers::extract(&head.headers);
        let current = arrived.current.as_ref();
        let parent = current
            .and_then(|current| otlp::context_from_sdk(current.span().span_context()))
            .or_else(|| sent.clone());
        let (route, routes) = match arrived.route {
            route @ (None | Some((Route::KserveStream, _))) => {
                head.extensions.insert(SpanHandle::passing(parent.clone()));
                let stream = route.map(|(_, routes)| {
                    Streamed::new(
                        self.tracer.clone(),
                        head,
                        parent,
                        granted::request_facts(&routes.grants, head),
                        &self.limits,
                    )
                });
                return Some(PendingResponse::new(
                    None,
                    stream?,
                    head,
                    true,
                    &self.tracer,
                ));
            }
            Some(route) => route,
        };
        let model = || route.model(arrived.ahead.as_ref());
        let model = self.contain(model).flatten();
        let method = known_method(&head.method);
        let request = self.tracer.request(method.unwrap_or("HTTP")).parent(parent);
        let span = request
            .model(model.as_deref())
            .at(arrived.time)
            .start_uncounted();
        if let Some(context) = span.context().filter(|&context| {
            Some(context) != sent.as_ref() || headers::has_invalid_state(context, &head.headers)
        }) && !headers::is_context_signed(head)
        {
            headers::inject(context, &mut head.headers);
        }
        head.extensions.insert(span.handle());
        if !span.is_recording() {
            let is_counted = span.may_be_counted() && route.names_model();
            return is_counted.then(|| self.only_count(head, (route, &routes), arrived.ahead));
        }

        span.set_attribute("http.request.method", method.unwrap_or("_OTHER"));
        span.set_attribute("url.path", head.uri.path());
        if head.extensions.get::<UnknownVersion>().is_none() {
            span.set_attribute("network.protocol.version", version(head.version));
        }
        let limits = self.limits_for(&span);
        if let Some(body) = arrived.ahead.as_mut().filter(|_| span.is_measured_only()) {
            body.move_to(&limits.budget);
        }
        for (key, value) in granted::request_facts(&routes.grants, head) {
            span.set_fact(&key, value);
        }
        if let (true, Route::Api(endpoint)) = (self.names_endpoint, &route) {
            head.extensions.insert(endpoint.clone());
        }
        let mut exchange = Exchange::new(
            (route, routes),
            head,
            arrived.ahead,
            (&self.tracer, &span),
            arrived.time,
            limits,
        );
        exchange.keeps_plain_span = self.settings.other_routes;
        exchange.silent_models.clone_from(&self.silent_models);
        let reads_request = exchange.reads_request();
        Some(PendingResponse::new(
            Some(span),
            exchange,
            head,
            reads_request,
            &self.tracer,
        ))
    }

    fn only_count(
        &self,
        head: &request::Parts,
        (route, routes): (Route, &Routes),
        ahead: Option<RequestBody>,
    ) -> PendingResponse {
        let new_body = || {
            let detail = Detail {
                content_limit: None,
                has_tensors: false,
            };
            let limits = self.limits_with(&self.measured_budget);
            RequestBody::new(&route, routes, head, detail, &limits)
        };
        let body = route.hides_model().then(|| ahead.unwrap_or_else(new_body));
        let unrecorded = Unrecorded::new(&self.tracer, route, body);
        let reads_request = unrecorded.reads_request();
        PendingResponse::new(None, unrecorded, head, reads_request, &self.tracer)
    }

    /// The header that tells the client its trace, for a request that has been started.
    pub(crate) fn trace_id_header(
        &self,
        head: &request::Parts,
    ) -> Option<(HeaderName, HeaderValue)> {
        let name = self.settings.trace_id_header.as_ref()?.parse().ok()?;
        let id = head.extensions.get::<SpanHandle>()?.context()?.trace_id;
        Some((name, id.to_string().parse().ok()?))
    }

    /// Keeps a panic in `work` from the request, and counts it.
    pub(crate) fn contain<T>(&self, work: impl FnOnce() -> T) -> Option<T> {
        self.tracer.0.intake.contain(work)
    }

    fn limits_for(&self, span: &SpanHandle) -> Limits {
        self.limits_with(if span.is_measured_only() {
            &self.measured_budget
        } else {
            &self.limits.budget
        })
    }

    fn limits_with(&self, budget: &Arc<Budget>) -> Limits {
        Limits {
            budget: budget.clone(),
            ..self.limits
        }
    }
}

/// The method's name if it is standard. Other methods are excluded so that a client cannot choose the
/// span's name.
fn known_method(method: &Method) -> Option<&'static str> {
    let known = [
        "POST", "GET", "HEAD", "PUT", "DELETE", "PATCH", "OPTIONS", "CONNECT", "TRACE", "QUERY",
    ];
    known.into_iter().find(|known| method == known)
}

fn version(version: Version) -> &'static str {
    match version {
        Version::HTTP_09 => "0.9",
        Version::HTTP_10 => "1.0",
        Version::HTTP_2 => "2",
        Version::HTTP_3 => "3",
        _ => "1.1",
    }
}
