//! The future of a traced request.

use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use http::request::Parts;
use http::{Request, Response};
use http_body::Body;
use opentelemetry::trace::TraceContextExt;
use pin_project_lite::pin_project;
use tower_service::Service;

use super::TracedBody;
use super::watch::{AnswerWatch, Arrival, Watcher};
use crate::wire::End;
use crate::{SpanHandle, otlp};

pin_project! {
    /// The future of a [`Trace`](super::Trace). Dropping it records that the client left.
    pub struct ResponseFuture<S, B>
    where
        S: Service<Request<TracedBody<B>>>,
        B: Body,
    {
        ahead: Option<Box<ReadAhead<S, B>>>,
        #[pin]
        inner: Option<S::Future>,
        watch: Option<AnswerWatch>,
        // What is current while the service runs.
        inside: Option<opentelemetry::Context>,
    }
}

/// A request whose sampling waits for the model's name in its body.
struct ReadAhead<S, B: Body> {
    service: S,
    watcher: Arc<Watcher>,
    head: Parts,
    body: TracedBody<B>,
    arrival: Arrival,
}

impl<S, B> ResponseFuture<S, B>
where
    S: Service<Request<TracedBody<B>>> + Clone,
    B: Body<Data = Bytes> + Unpin,
{
    pub(super) fn new(service: &mut S, watcher: &Arc<Watcher>, request: Request<B>) -> Self {
        let (head, body) = request.into_parts();
        let arrival = watcher.contain(|| watcher.arrive(&head));
        let (arrival, body) = (
            arrival.unwrap_or_else(Arrival::untraced),
            TracedBody::new(body),
        );
        if arrival.ahead.is_none() {
            let (inner, watch, inside) = call(service, watcher, head, body, arrival);
            return Self {
                ahead: None,
                inner: Some(inner),
                watch,
                inside,
            };
        }
        // The service that was polled for readiness is the one to call.
        let spare = service.clone();
        let (service, watcher) = (std::mem::replace(service, spare), watcher.clone());
        let ahead = Some(Box::new(ReadAhead {
            service,
            watcher,
            head,
            body,
            arrival,
        }));
        Self {
            ahead,
            inner: None,
            watch: None,
            inside: None,
        }
    }
}

fn call<S: Service<Request<TracedBody<B>>>, B: Body<Data = Bytes>>(
    service: &mut S,
    watcher: &Watcher,
    mut head: Parts,
    body: TracedBody<B>,
    arrival: Arrival,
) -> (
    S::Future,
    Option<AnswerWatch>,
    Option<opentelemetry::Context>,
) {
    let outside = arrival.current.clone();
    let watch = watcher
        .contain(|| watcher.start(&mut head, arrival))
        .unwrap_or_else(|| {
            // Handlers count on finding one.
            head.extensions.insert(SpanHandle::default());
            None
        });
    let inside = outside.and_then(|outside| {
        let ours = otlp::context_to_sdk(head.extensions.get::<SpanHandle>()?.context()?);
        // A request that only passes the current span's context on leaves that span current.
        let is_new = ours.span_id() != outside.span().span_context().span_id();
        is_new.then(|| outside.with_remote_span_context(ours))
    });
    let _current = inside.clone().map(opentelemetry::Context::attach);
    let body = body.watched_by(
        watch
            .as_ref()
            .and_then(|watch| watch.request(&head.headers)),
    );
    (service.call(Request::from_parts(head, body)), watch, inside)
}

impl<S, In, Out> Future for ResponseFuture<S, In>
where
    S: Service<Request<TracedBody<In>>, Response = Response<Out>>,
    In: Body<Data = Bytes> + Unpin,
    Out: Body<Data = Bytes>,
{
    type Output = Result<Response<TracedBody<Out>>, S::Error>;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let mut this = self.project();
        if let Some(ahead) = this.ahead
            && let Some(payload) = &mut ahead.arrival.ahead
        {
            ready!(
                ahead
                    .body
                    .poll_ahead(&mut payload.capture, &ahead.watcher, cx)
            );
        }
        if let Some(ahead) = this.ahead.take() {
            let ReadAhead {
                mut service,
                watcher,
                head,
                body,
                arrival,
            } = *ahead;
            let (inner, watch, inside) = call(&mut service, &watcher, head, body, arrival);
            this.inner.set(Some(inner));
            (*this.watch, *this.inside) = (watch, inside);
        }
        let Some(inner) = this.inner.as_pin_mut() else {
            return Poll::Pending;
        };
        let _current = this.inside.clone().map(opentelemetry::Context::attach);
        let (result, watch) = (ready!(inner.poll(cx)), this.watch.take());
        Poll::Ready(match result {
            Ok(response) => {
                let (head, body) = response.into_parts();
                let body = TracedBody::new(body).watched_by(watch.map(|watch| watch.answer(&head)));
                Ok(Response::from_parts(head, body))
            }
            Err(error) => {
                watch
                    .into_iter()
                    .for_each(|mut watch| watch.end(End::Broken, None));
                Err(error)
            }
        })
    }
}

impl<S: Service<Request<TracedBody<B>>>, B: Body> fmt::Debug for ResponseFuture<S, B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ResponseFuture").finish_non_exhaustive()
    }
}
