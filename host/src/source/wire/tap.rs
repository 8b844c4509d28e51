//! Carries the bytes of an exchange to its [`Observer`] as they pass.

use std::sync::Arc;

use http::header::CONTENT_LENGTH;
use http::{HeaderMap, Method, StatusCode, request, response};

use super::{End, Observer};
use crate::codec::INTERNAL_ERROR;
use crate::record::{Direction, Intake};
use crate::support::sync::Mutex;
use crate::{Span, SpanHandle, Timestamp, Tracer};

/// An observer shared by the request's and the response's body. A worker takes it when the trace is
/// complete.
#[derive(Clone)]
struct SharedObserver(Arc<Observed>);

struct Observed {
    /// Gone once a worker has it, or after it has panicked.
    observer: Mutex<Option<Box<dyn Observer>>>,
    intake: Arc<Intake>,
    span: SpanHandle,
}

/// Holds the span open until the response ends. Dropping it before then means that the client left.
pub(crate) struct PendingResponse {
    /// Absent for a request that is not recorded, and for a stream whose requests have their own.
    span: Option<Span>,
    observer: SharedObserver,
    is_head: bool,
    reads_request: bool,
    ended: bool,
}

/// What a body reports to.
pub(crate) struct BodyTap {
    side: Side,
    /// The bytes still to come, where that is known.
    left: Option<u64>,
}

enum Side {
    Request(SharedObserver),
    Response(PendingResponse),
}

fn content_length(headers: &HeaderMap) -> Option<u64> {
    headers.get(CONTENT_LENGTH)?.to_str().ok()?.parse().ok()
}

impl SharedObserver {
    /// Runs `note` on the observer. A panic in it loses this exchange's facts, but never affects the body.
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

impl PendingResponse {
    pub(super) fn new(
        span: Option<Span>,
        observer: impl Observer + 'static,
        head: &request::Parts,
        reads_request: bool,
        tracer: &Tracer,
    ) -> Self {
        let observer = SharedObserver(Arc::new(Observed {
            observer: Mutex::new(Some(Box::new(observer))),
            intake: tracer.0.intake.clone(),
            span: span.as_ref().map(Span::handle).unwrap_or_default(),
        }));
        if let Some(span) = &span {
            let for_worker = observer.clone();
            span.defer(move |span| {
                let observer = for_worker.0.observer.lock().take();
                if let Some(observer) = observer {
                    observer.finish(span);
                }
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
    pub(crate) fn request(&self, headers: &HeaderMap) -> Option<BodyTap> {
        let side = self
            .reads_request
            .then(|| Side::Request(self.observer.clone()))?;
        Some(BodyTap {
            side,
            left: content_length(headers),
        })
    }

    /// Notes the response's head, and becomes the tap for its body.
    pub(crate) fn response(self, head: &response::Parts) -> BodyTap {
        if let Some(span) = &self.span {
            span.set_attribute("http.response.status_code", head.status.as_u16());
        }
        self.observer
            .with(Direction::Response, |observer| observer.response_head(head));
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
        BodyTap {
            side: Side::Response(self),
            left,
        }
    }

    /// Notes that its response comes in a WebSocket's messages. It has no status of its own.
    #[cfg(feature = "proxy")]
    pub(super) fn begin_messages(&self, head: &response::Parts) {
        self.observer
            .with(Direction::Response, |observer| observer.response_head(head));
    }

    #[cfg(feature = "proxy")]
    pub(super) fn message(&self, message: super::scan::Scan) {
        self.observer.with(Direction::Response, |observer| {
            observer.response_message(message)
        });
    }

    pub(crate) fn end(&mut self, end: End, trailers: Option<&HeaderMap>) {
        self.tell_of_end(end, trailers, Timestamp::now());
    }

    /// Ends the response at an earlier `time`, when its end was detected late.
    pub(crate) fn end_at(mut self, end: End, time: Timestamp) {
        self.tell_of_end(end, None, time);
        if let Some(span) = self.span.take() {
            span.end_at(time);
        }
    }

    fn tell_of_end(&mut self, end: End, trailers: Option<&HeaderMap>, time: Timestamp) {
        if !std::mem::replace(&mut self.ended, true) {
            self.observer.with(Direction::Response, |observer| {
                observer.response_end(end, trailers, time)
            });
        }
    }
}

impl Drop for PendingResponse {
    fn drop(&mut self) {
        self.end(End::Abandoned, None);
    }
}

impl BodyTap {
    pub(crate) fn data(&mut self, chunk: &[u8]) {
        self.left = self
            .left
            .map(|left| left.saturating_sub(chunk.len() as u64));
        match &self.side {
            Side::Request(observer) => {
                observer.with(Direction::Request, |observer| observer.request_data(chunk))
            }
            Side::Response(pending) => pending.observer.with(Direction::Response, |observer| {
                observer.response_data(chunk)
            }),
        }
    }

    pub(crate) fn into_pending(self) -> Option<PendingResponse> {
        match self.side {
            Side::Request(_) => None,
            Side::Response(pending) => Some(pending),
        }
    }

    pub(crate) fn has_seen_ending(&self) -> bool {
        let Side::Response(pending) = &self.side else {
            return false;
        };
        let mut has_seen_ending = false;
        pending.observer.with(Direction::Response, |observer| {
            has_seen_ending = observer.has_seen_ending();
        });
        has_seen_ending
    }

    pub(crate) fn has_all(&self) -> bool {
        self.left == Some(0)
    }

    pub(crate) fn end(self, end: End, trailers: Option<&HeaderMap>) {
        match self.side {
            Side::Request(observer) if end == End::Complete => {
                observer.with(Direction::Request, |observer| observer.request_end())
            }
            Side::Request(_) => {}
            Side::Response(mut pending) => pending.end(end, trailers),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Host;

    struct Buggy;

    impl Observer for Buggy {
        fn request_data(&mut self, _: &[u8]) {}
        fn request_end(&mut self) {}
        fn response_head(&mut self, _: &response::Parts) {}
        fn response_data(&mut self, _: &[u8]) {
            panic!("a bug in a reader");
        }
        fn response_end(&mut self, _: End, _: Option<&HeaderMap>, _: Timestamp) {}
    }

    #[test]
    fn a_reader_that_panics_costs_its_facts_and_nothing_else() {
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
        let pending = PendingResponse::new(Some(span), Buggy, &request, false, &tracer);
        let mut tap = pending.response(&http::Response::new(()).into_parts().0);

        tap.data(b"first");
        tap.data(b"second");
        tap.end(End::Complete, None);
        host.flush(std::time::Duration::MAX).unwrap();
        let stats = host.stats();
        assert_eq!(stats.unread_response_bodies, [(INTERNAL_ERROR, 1)].into());
        assert_eq!((stats.panics, stats.outputs[0].delivered), (1, 1));
    }
}
