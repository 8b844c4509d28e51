//! Starts a request's span, and carries what passes to its [`Exchange`].

use std::sync::Arc;

use http::header::CONTENT_LENGTH;
use http::{HeaderMap, Method, StatusCode, Version, request, response};
use parking_lot::Mutex;

use super::headers;
use crate::model::HEADER_FACT;
use crate::wire::{Capture, End, Exchange, Limits, Route};
use crate::{Host, Span, SpanHandle, Timestamp, Tracer, config};

pub(super) struct Watcher {
    tracer: Tracer,
    settings: config::Http,
    limits: Limits,
}

/// A request before its sampling is decided.
pub(super) struct Arrival {
    time: Timestamp,
    /// Absent if it gets no span.
    route: Option<Route>,
    /// Its body, if the decision needs that.
    pub(super) ahead: Option<Capture>,
}

/// Both bodies write to it, and a worker takes it when the trace goes on.
#[derive(Clone)]
struct Shared(Arc<Mutex<Option<Exchange>>>);

/// Holds the span open until the answer ends. Dropping it before then means that the client left.
pub(super) struct AnswerWatch {
    span: Span,
    exchange: Shared,
    is_head: bool,
    reads_request: bool,
    end: End,
}

/// What a body reports to.
pub(super) struct Tap {
    side: Side,
    /// The bytes still to come, where that is known.
    left: Option<u64>,
}

enum Side {
    Request(Shared),
    Answer(AnswerWatch),
}

impl Watcher {
    pub(super) fn new(host: &Host) -> Self {
        let settings = host.config().http.clone();
        let limits = Limits {
            max_body: settings.max_body_size.0,
            budget: host.body_budget(),
        };
        Self {
            tracer: host.tracer(),
            settings,
            limits,
        }
    }

    pub(super) fn arrive(&self, head: &request::Parts) -> Arrival {
        let (time, route) = (Timestamp::now(), Route::of(head));
        let path = head.uri.path().trim_end_matches('/');
        let skipped = self
            .settings
            .skip_paths
            .iter()
            .any(|end| path.ends_with(end));
        let route = Some(route)
            .filter(|route| !skipped && (route.has_facts() || self.settings.other_routes));
        let waits = route.is_some_and(Route::has_facts) && self.tracer.needs_model();
        let ahead = waits.then(|| Capture::new(&head.headers, &self.limits));
        Arrival { time, route, ahead }
    }

    /// Returns nothing if the request is not recorded. Its extensions get a span either way.
    pub(super) fn start(&self, head: &mut request::Parts, arrival: Arrival) -> Option<AnswerWatch> {
        let parent = headers::extract(&head.headers);
        let Some(route) = arrival.route else {
            head.extensions.insert(SpanHandle::passing(parent));
            return None;
        };
        let model = arrival.ahead.as_ref().and_then(|body| route.model(body));
        let method = known_method(&head.method);
        let request = self
            .tracer
            .request(method.unwrap_or("HTTP"))
            .parent(parent.clone());
        let span = request.model(model.as_deref()).at(arrival.time).start();
        if let Some(context) = span
            .context()
            .filter(|&context| Some(context) != parent.as_ref())
        {
            headers::inject(context, &mut head.headers);
        }
        head.extensions.insert(span.handle());
        if !span.is_recording() {
            return None;
        }

        span.set_attribute("http.request.method", method.unwrap_or("_OTHER"));
        span.set_attribute("url.path", head.uri.path());
        span.set_attribute("network.protocol.version", version(head.version));
        for name in self.tracer.0.request_headers.load().iter() {
            if let Some(value) = headers::joined(&head.headers, name) {
                span.set_fact(&format!("{HEADER_FACT}{name}"), value);
            }
        }
        let mut exchange = Exchange::new(route, head, &span, arrival.time, &self.limits);
        exchange.request = arrival.ahead.or(exchange.request);
        let reads_request = exchange.request.as_ref().is_some_and(Capture::wants_more);
        let exchange = Shared(Arc::new(Mutex::new(Some(exchange))));
        let for_worker = exchange.clone();
        span.defer(move |span| {
            let exchange = for_worker.0.lock().take();
            exchange
                .into_iter()
                .for_each(|exchange| exchange.record(span));
        });
        let is_head = head.method == Method::HEAD;
        Some(AnswerWatch {
            span,
            exchange,
            is_head,
            reads_request,
            end: End::Abandoned,
        })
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

fn content_length(headers: &HeaderMap) -> Option<u64> {
    headers.get(CONTENT_LENGTH)?.to_str().ok()?.parse().ok()
}

impl Shared {
    fn with(&self, note: impl FnOnce(&mut Exchange)) {
        self.0.lock().as_mut().map(note);
    }
}

impl AnswerWatch {
    /// The tap for the request's body, if there is more of it to read.
    pub(super) fn request(&self, headers: &HeaderMap) -> Option<Tap> {
        let side = self
            .reads_request
            .then(|| Side::Request(self.exchange.clone()))?;
        Some(Tap {
            side,
            left: content_length(headers),
        })
    }

    /// Notes the answer's head, and becomes the tap for its body.
    pub(super) fn answer(self, head: &response::Parts) -> Tap {
        self.span
            .set_attribute("http.response.status_code", head.status.as_u16());
        self.exchange.with(|exchange| exchange.answer_head(head));
        let bodiless = self.is_head
            || head.status.is_informational()
            || matches!(
                head.status,
                StatusCode::NO_CONTENT | StatusCode::NOT_MODIFIED
            );
        let left = if bodiless {
            Some(0)
        } else {
            content_length(&head.headers)
        };
        Tap {
            side: Side::Answer(self),
            left,
        }
    }

    pub(super) fn end(mut self, end: End) {
        self.end = end;
    }
}

impl Drop for AnswerWatch {
    fn drop(&mut self) {
        self.exchange.with(|exchange| exchange.answer_end(self.end));
    }
}

impl Tap {
    pub(super) fn data(&mut self, chunk: &[u8]) {
        self.left = self
            .left
            .map(|left| left.saturating_sub(chunk.len() as u64));
        match &self.side {
            Side::Request(exchange) => exchange.with(|exchange| exchange.request_data(chunk)),
            Side::Answer(watch) => watch.exchange.with(|exchange| exchange.answer_data(chunk)),
        }
    }

    pub(super) fn has_all(&self) -> bool {
        self.left == Some(0)
    }

    pub(super) fn end(self, end: End, _trailers: Option<&HeaderMap>) {
        match self.side {
            Side::Request(exchange) if end == End::Complete => exchange.with(Exchange::request_end),
            Side::Request(_) => {}
            Side::Answer(watch) => watch.end(end),
        }
    }
}
