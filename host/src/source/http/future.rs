//! The future of a traced request.

use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use http::request::Parts;
use http::{HeaderName, HeaderValue};
use http::{Request, Response};
use http_body::Body;
use opentelemetry::trace::TraceContextExt;
use pin_project_lite::pin_project;
use tower_service::Service;

use super::TracedBody;
use crate::source::wire::{End, HttpTracer, PendingRequest, PendingResponse};
use crate::{SpanHandle, codec::otlp};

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
        started: Started,
    }
}

/// What is kept of a request until its response begins.
#[derive(Default)]
struct Started {
    pending: Option<PendingResponse>,
    /// What is current while the service runs.
    inside: Option<opentelemetry::Context>,
    /// For the response, if the settings ask for that.
    trace_id: Option<(HeaderName, HeaderValue)>,
}

/// A request whose sampling waits for the model's name in its body.
struct ReadAhead<S, B: Body> {
    service: S,
    tracer: Arc<HttpTracer>,
    head: Parts,
    body: TracedBody<B>,
    arrived: PendingRequest,
}

impl<S, B> ResponseFuture<S, B>
where
    S: Service<Request<TracedBody<B>>> + Clone,
    B: Body<Data = Bytes> + Unpin,
{
    pub(super) fn new(service: &mut S, tracer: &Arc<HttpTracer>, request: Request<B>) -> Self {
        let (head, body) = request.into_parts();
        let arrived = tracer.arrive(&head);
        let body = TracedBody::new(body);
        if !arrived.awaits_body() {
            let (inner, started) = call(service, tracer, head, body, arrived);
            return Self {
                ahead: None,
                inner: Some(inner),
                started,
            };
        }
        // The service that was polled for readiness is the one to call.
        let spare = service.clone();
        let (service, tracer) = (std::mem::replace(service, spare), tracer.clone());
        let ahead = Some(Box::new(ReadAhead {
            service,
            tracer,
            head,
            body,
            arrived,
        }));
        Self {
            ahead,
            inner: None,
            started: Started::default(),
        }
    }
}

fn call<S: Service<Request<TracedBody<B>>>, B: Body<Data = Bytes>>(
    service: &mut S,
    tracer: &HttpTracer,
    mut head: Parts,
    body: TracedBody<B>,
    arrived: PendingRequest,
) -> (S::Future, Started) {
    let outside = arrived.current.clone();
    let pending = tracer.start(&mut head, arrived);
    let inside = outside.and_then(|outside| {
        let ours = otlp::context_to_sdk(head.extensions.get::<SpanHandle>()?.context()?);
        // A request that only passes the current span's context on leaves that span current.
        let is_new = ours.span_id() != outside.span().span_context().span_id();
        is_new.then(|| outside.with_remote_span_context(ours))
    });
    let _current = inside.clone().map(opentelemetry::Context::attach);
    let body = body.with_tap(
        pending
            .as_ref()
            .and_then(|pending| pending.request(&head.headers)),
    );
    let trace_id = tracer.trace_id_header(&head);
    (
        service.call(Request::from_parts(head, body)),
        Started {
            pending,
            inside,
            trace_id,
        },
    )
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
        if let Some(ahead) = this.ahead {
            ready!(ahead.body.poll_ahead(&mut ahead.arrived, &ahead.tracer, cx));
        }
        if let Some(ahead) = this.ahead.take() {
            let ReadAhead {
                mut service,
                tracer,
                head,
                body,
                arrived,
            } = *ahead;
            let (inner, started) = call(&mut service, &tracer, head, body, arrived);
            this.inner.set(Some(inner));
            *this.started = started;
        }
        let Some(inner) = this.inner.as_pin_mut() else {
            return Poll::Pending;
        };
        let _current = this
            .started
            .inside
            .clone()
            .map(opentelemetry::Context::attach);
        let (result, pending) = (ready!(inner.poll(cx)), this.started.pending.take());
        Poll::Ready(match result {
            Ok(response) => {
                let (mut head, body) = response.into_parts();
                head.headers.extend(this.started.trace_id.take());
                let body =
                    TracedBody::new(body).with_tap(pending.map(|pending| pending.response(&head)));
                Ok(Response::from_parts(head, body))
            }
            Err(error) => {
                if let Some(mut pending) = pending {
                    pending.end(End::Broken, None);
                }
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
