//! Starts the span of an HTTP request, for any source that sees requests pass.

use std::sync::Arc;

use http::{HeaderName, HeaderValue, Method, Version, request};
use opentelemetry::Context;
use opentelemetry::trace::TraceContextExt;

use super::{
    Exchange, Limits, Payload, PendingResponse, Route, Routes, Streamed, granted, headers,
};
use crate::support::budget::{Budget, Lease};
use crate::{Host, SpanHandle, Timestamp, Tracer, config, otlp};

/// Without content, the strings that are recorded of a request are names and ids.
const MAX_NAME_BYTES: usize = 4096;

#[derive(Clone)]
pub(crate) struct HttpTracer {
    tracer: Tracer,
    settings: config::Http,
    routes: Arc<Routes>,
    limits: Limits,
    /// For the bodies of requests that are only measured.
    measured_budget: Arc<Budget>,
    pub(crate) under_current_span: bool,
}

/// A request before its sampling is decided.
pub(crate) struct PendingRequest {
    time: Timestamp,
    /// Absent if it gets no span.
    route: Option<Route>,
    /// The OpenTelemetry context that it came in, if the layer hangs under that.
    pub(crate) current: Option<Context>,
    /// Its body, if the decision needs that.
    pub(crate) ahead: Option<Payload>,
}

/// In a request's extensions, this says that its version is only the default.
#[derive(Clone)]
pub(crate) struct UnknownVersion;

impl PendingRequest {
    /// For a request that gets no span.
    pub(crate) fn untraced() -> Self {
        Self {
            time: Timestamp::now(),
            route: None,
            current: None,
            ahead: None,
        }
    }
}

impl HttpTracer {
    pub(crate) fn new(host: &Host) -> Self {
        let settings = host.config().http.clone();
        let routes = Routes::new(&settings.routes);
        let record = &host.config().record;
        let [budget, measured_budget] = host.body_budgets();
        let limits = Limits {
            grants: Arc::default(),
            max_body: settings.max_body_size.0,
            budget,
            max_string: match record.content {
                true => record.max_value_size.0.max(MAX_NAME_BYTES),
                false => MAX_NAME_BYTES,
            },
        };
        Self {
            tracer: host.tracer(),
            routes: Arc::new(routes),
            settings,
            limits,
            measured_budget,
            under_current_span: false,
        }
    }

    pub(crate) fn arrive(&self, head: &request::Parts) -> PendingRequest {
        let (time, path) = (Timestamp::now(), head.uri.path().trim_end_matches('/'));
        let skipped = self
            .settings
            .skip_paths
            .iter()
            .any(|end| path.ends_with(end));
        let route = Some(Route::of(head, &self.routes))
            .filter(|route| !skipped && (!route.may_be_other() || self.settings.other_routes));
        let waiting = route
            .as_ref()
            .filter(|route| route.hides_model() && self.tracer.needs_model());
        let tensors = || self.tracer.0.sampler.may_record_tensors();
        let ahead = waiting
            .and_then(|route| route.request_payload(&head.headers, &self.limits, tensors()))
            // To wait for a form would be to hold its audio.
            .filter(|payload| !payload.capture.is_form());
        let current = self.under_current_span.then(Context::current);
        PendingRequest {
            time,
            route,
            current,
            ahead,
        }
    }

    /// Returns nothing if the request is not recorded. Its extensions get a span either way.
    pub(crate) fn start(
        &self,
        head: &mut request::Parts,
        mut arrived: PendingRequest,
    ) -> Option<PendingResponse> {
        let sent = headers::extract(&head.headers);
        let current = arrived.current.as_ref();
        let parent = current
            .and_then(|current| otlp::context_from_sdk(current.span().span_context()))
            .or_else(|| sent.clone());
        let route = match arrived.route {
            route @ (None | Some(Route::KserveStream)) => {
                head.extensions.insert(SpanHandle::passing(parent.clone()));
                let stream = route.map(|_| {
                    Streamed::new(
                        self.tracer.clone(),
                        head,
                        parent,
                        granted::request_facts(&self.tracer.0.grants.load(), &head.headers),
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
        let span = request.model(model.as_deref()).at(arrived.time).start();
        if let Some(context) = span.context().filter(|&context| {
            Some(context) != sent.as_ref() || headers::has_invalid_state(context, &head.headers)
        }) {
            headers::inject(context, &mut head.headers);
        }
        head.extensions.insert(span.handle());
        if !span.is_recording() {
            return None;
        }

        span.set_attribute("http.request.method", method.unwrap_or("_OTHER"));
        span.set_attribute("url.path", head.uri.path());
        if head.extensions.get::<UnknownVersion>().is_none() {
            span.set_attribute("network.protocol.version", version(head.version));
        }
        let limits = self.limits_for(&span);
        if let Some(body) = arrived.ahead.as_mut().filter(|_| span.is_measured_only()) {
            body.capture.move_to(&limits.budget);
        }
        for (key, value) in granted::request_facts(&limits.grants, &head.headers) {
            span.set_fact(&key, value);
        }
        let reads_request = route != Route::Other
            && arrived
                .ahead
                .as_ref()
                .is_none_or(|body| body.capture.wants_more());
        let exchange = Exchange::new(route, head, arrived.ahead, &span, arrived.time, limits);
        Some(PendingResponse::new(
            Some(span),
            exchange,
            head,
            reads_request,
            &self.tracer,
        ))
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

    /// For the frames that are read ahead.
    pub(crate) fn lease(&self) -> Lease {
        self.limits.budget.lease()
    }

    /// Keeps a panic in `work` from the request, and counts it.
    pub(crate) fn contain<T>(&self, work: impl FnOnce() -> T) -> Option<T> {
        self.tracer.0.intake.contain(work)
    }

    fn limits_for(&self, span: &SpanHandle) -> Limits {
        Limits {
            budget: match span.is_measured_only() {
                true => self.measured_budget.clone(),
                false => self.limits.budget.clone(),
            },
            grants: self.tracer.0.grants.load_full(),
            ..self.limits
        }
    }
}

/// Any other method would let a client choose the span's name.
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
