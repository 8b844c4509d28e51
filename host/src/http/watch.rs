//! Starts a request's span, and carries what passes to its [`Observer`].

use std::sync::Arc;

use http::header::CONTENT_LENGTH;
use http::{HeaderMap, Method, StatusCode, Version, request, response};
use opentelemetry::Context;
use opentelemetry::trace::TraceContextExt;
use parking_lot::Mutex;

use super::headers;
use crate::model::HEADER_FACT;
use crate::record::{Direction, Intake};
use crate::support::budget::Lease;
use crate::support::credentials;
use crate::wire::{End, Exchange, INTERNAL_ERROR, Limits, Observer, Payload, Route, Streamed};
use crate::{Host, Span, SpanHandle, Timestamp, Tracer, config, otlp};

/// Without content, the strings that are recorded of a request are names and ids.
const MAX_NAME_BYTES: usize = 4096;

#[derive(Clone)]
pub(super) struct Watcher {
    tracer: Tracer,
    settings: config::Http,
    limits: Limits,
    pub(super) under_current_span: bool,
}

/// A request before its sampling is decided.
pub(super) struct Arrival {
    time: Timestamp,
    /// Absent if it gets no span.
    route: Option<Route>,
    /// The OpenTelemetry context that it came in, if the layer hangs under that.
    pub(super) current: Option<Context>,
    /// Its body, if the decision needs that.
    pub(super) ahead: Option<Payload>,
}

impl Arrival {
    /// For a request that gets no span.
    pub(super) fn untraced() -> Self {
        Self {
            time: Timestamp::now(),
            route: None,
            current: None,
            ahead: None,
        }
    }
}

/// Both bodies write to it, and a worker takes it when the trace goes on.
#[derive(Clone)]
struct Shared(Arc<Observed>);

struct Observed {
    /// Gone once a worker has it, or after it has panicked.
    observer: Mutex<Option<Box<dyn Observer>>>,
    intake: Arc<Intake>,
    span: SpanHandle,
}

/// Holds the span open until the answer ends. Dropping it before then means that the client left.
pub(super) struct AnswerWatch {
    /// Absent for a stream whose requests have their own.
    span: Option<Span>,
    observer: Shared,
    is_head: bool,
    reads_request: bool,
    ended: bool,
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
        let record = &host.config().record;
        let limits = Limits {
            max_body: settings.max_body_size.0,
            budget: host.body_budget(),
            max_string: match record.content {
                true => record.max_value_size.0.max(MAX_NAME_BYTES),
                false => MAX_NAME_BYTES,
            },
        };
        Self {
            tracer: host.tracer(),
            settings,
            limits,
            under_current_span: false,
        }
    }

    pub(super) fn arrive(&self, head: &request::Parts) -> Arrival {
        let (time, path) = (Timestamp::now(), head.uri.path().trim_end_matches('/'));
        let skipped = self
            .settings
            .skip_paths
            .iter()
            .any(|end| path.ends_with(end));
        let route = Some(Route::of(head))
            .filter(|route| !skipped && (*route != Route::Other || self.settings.other_routes));
        let waiting = route
            .as_ref()
            .filter(|route| route.hides_model() && self.tracer.needs_model());
        let tensors = || self.tracer.0.sampler.may_record_tensors();
        let ahead =
            waiting.and_then(|route| route.request_payload(&head.headers, &self.limits, tensors()));
        let current = self.under_current_span.then(Context::current);
        Arrival {
            time,
            route,
            current,
            ahead,
        }
    }

    /// Returns nothing if the request is not recorded. Its extensions get a span either way.
    pub(super) fn start(&self, head: &mut request::Parts, arrival: Arrival) -> Option<AnswerWatch> {
        let sent = headers::extract(&head.headers);
        let current = arrival.current.as_ref();
        let parent = current
            .and_then(|current| otlp::context_from_sdk(current.span().span_context()))
            .or_else(|| sent.clone());
        let route = match arrival.route {
            route @ (None | Some(Route::KserveStream)) => {
                head.extensions.insert(SpanHandle::passing(parent.clone()));
                let stream = route.map(|_| {
                    Streamed::new(
                        self.tracer.clone(),
                        head,
                        parent,
                        self.header_facts(head),
                        &self.limits,
                    )
                });
                return Some(AnswerWatch::new(None, stream?, head, true, &self.tracer));
            }
            Some(route) => route,
        };
        let model = || route.model(arrival.ahead.as_ref());
        let model = self.contain(model).flatten();
        let method = known_method(&head.method);
        let request = self.tracer.request(method.unwrap_or("HTTP")).parent(parent);
        let span = request.model(model.as_deref()).at(arrival.time).start();
        if let Some(context) = span
            .context()
            .filter(|&context| Some(context) != sent.as_ref())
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
        self.header_facts(head)
            .into_iter()
            .for_each(|(key, value)| span.set_fact(&key, value));
        let reads_request = route != Route::Other
            && arrival
                .ahead
                .as_ref()
                .is_none_or(|body| body.capture.wants_more());
        let exchange = Exchange::new(
            route,
            head,
            arrival.ahead,
            &span,
            arrival.time,
            &self.limits,
        );
        Some(AnswerWatch::new(
            Some(span),
            exchange,
            head,
            reads_request,
            &self.tracer,
        ))
    }

    /// For the frames that are read ahead.
    pub(super) fn lease(&self) -> Lease {
        self.limits.budget.lease()
    }

    /// Keeps a panic in `work` from the request, and counts it.
    pub(super) fn contain<T>(&self, work: impl FnOnce() -> T) -> Option<T> {
        self.tracer.0.intake.contain(work)
    }

    fn header_facts(&self, head: &request::Parts) -> Vec<(String, String)> {
        let fact = |name: &String| {
            let mut values = head.headers.get_all(name).iter();
            let value = match values.any(|value| credentials::has_scheme(value.as_bytes())) {
                true => credentials::REDACTED.into(),
                false => headers::joined(&head.headers, name)?,
            };
            Some((format!("{HEADER_FACT}{name}"), value))
        };
        self.tracer
            .0
            .request_headers
            .load()
            .iter()
            .filter_map(fact)
            .collect()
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
    /// A bug in a reader costs this exchange's facts, and never the body that is passing.
    fn with(&self, body: Direction, note: impl FnOnce(&mut dyn Observer)) {
        let Observed {
            observer,
            intake,
            span,
        } = &*self.0;
        let mut observer = observer.lock();
        if let Some(reader) = &mut *observer
            && intake.contain(|| note(&mut **reader)).is_none()
        {
            intake.contain(|| *observer = None);
            span.mark_unread(body, INTERNAL_ERROR);
        }
    }
}

impl AnswerWatch {
    fn new(
        span: Option<Span>,
        observer: impl Observer + 'static,
        head: &request::Parts,
        reads_request: bool,
        tracer: &Tracer,
    ) -> Self {
        let observer = Shared(Arc::new(Observed {
            observer: Mutex::new(Some(Box::new(observer))),
            intake: tracer.0.intake.clone(),
            span: span.as_ref().map(Span::handle).unwrap_or_default(),
        }));
        if let Some(span) = &span {
            let for_worker = observer.clone();
            span.defer(move |span| {
                let observer = for_worker.0.observer.lock().take();
                observer
                    .into_iter()
                    .for_each(|observer| observer.finish(span));
            });
        }
        Self {
            span,
            observer,
            is_head: head.method == Method::HEAD,
            reads_request,
            ended: false,
        }
    }

    /// The tap for the request's body, if there is more of it to read.
    pub(super) fn request(&self, headers: &HeaderMap) -> Option<Tap> {
        let side = self
            .reads_request
            .then(|| Side::Request(self.observer.clone()))?;
        Some(Tap {
            side,
            left: content_length(headers),
        })
    }

    /// Notes the answer's head, and becomes the tap for its body.
    pub(super) fn answer(self, head: &response::Parts) -> Tap {
        if let Some(span) = &self.span {
            span.set_attribute("http.response.status_code", head.status.as_u16());
        }
        self.observer
            .with(Direction::Response, |observer| observer.answer_head(head));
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

    pub(super) fn end(&mut self, end: End, trailers: Option<&HeaderMap>) {
        if !std::mem::replace(&mut self.ended, true) {
            self.observer.with(Direction::Response, |observer| {
                observer.answer_end(end, trailers)
            });
        }
    }
}

impl Drop for AnswerWatch {
    fn drop(&mut self) {
        self.end(End::Abandoned, None);
    }
}

impl Tap {
    pub(super) fn data(&mut self, chunk: &[u8]) {
        self.left = self
            .left
            .map(|left| left.saturating_sub(chunk.len() as u64));
        match &self.side {
            Side::Request(observer) => {
                observer.with(Direction::Request, |observer| observer.request_data(chunk))
            }
            Side::Answer(watch) => watch
                .observer
                .with(Direction::Response, |observer| observer.answer_data(chunk)),
        }
    }

    pub(super) fn has_all(&self) -> bool {
        self.left == Some(0)
    }

    pub(super) fn end(self, end: End, trailers: Option<&HeaderMap>) {
        match self.side {
            Side::Request(observer) if end == End::Complete => {
                observer.with(Direction::Request, |observer| observer.request_end())
            }
            Side::Request(_) => {}
            Side::Answer(mut watch) => watch.end(end, trailers),
        }
    }
}

#[cfg(test)]
mod tests {
    use bytes::Bytes;
    use http_body_util::{BodyExt, Full};

    use super::*;
    use crate::http::TracedBody;

    struct Buggy;

    impl Observer for Buggy {
        fn request_data(&mut self, _: &[u8]) {}
        fn request_end(&mut self) {}
        fn answer_head(&mut self, _: &response::Parts) {}
        fn answer_data(&mut self, _: &[u8]) {
            panic!("a bug in a reader");
        }
        fn answer_end(&mut self, _: End, _: Option<&HeaderMap>) {}
    }

    #[test]
    fn a_reader_that_panics_costs_its_facts_and_not_the_body() {
        let builder = Host::builder().output("otlp-json", "/dev/null");
        let turn_off =
            |builder: crate::Builder, name| builder.set(&format!("plugins.{name}.enabled"), false);
        let host = ["genai", "triton", "diffusion"]
            .into_iter()
            .fold(builder, turn_off)
            .build()
            .unwrap();
        let (tracer, request) = (host.tracer(), http::Request::new(()).into_parts().0);
        let span = tracer.request("POST").start();
        let watch = AnswerWatch::new(Some(span), Buggy, &request, false, &tracer);
        let tap = watch.answer(&http::Response::new(()).into_parts().0);

        let body = TracedBody::new(Full::<Bytes>::from("whole")).watched_by(Some(tap));
        let passed = futures_executor::block_on(body.collect()).unwrap();
        host.flush(std::time::Duration::MAX).unwrap();
        let stats = host.stats();
        assert_eq!(passed.to_bytes(), "whole");
        assert_eq!(stats.unread_response_bodies, [(INTERNAL_ERROR, 1)].into());
        assert_eq!((stats.panics, stats.outputs[0].delivered), (1, 1));
    }
}
