//! The layer and its service.

use std::fmt;
use std::sync::Arc;
use std::task::{Context, Poll};

use bytes::Bytes;
use http::{Request, Response};
use http_body::Body;
use tower_layer::Layer;
use tower_service::Service;

use super::{ResponseFuture, TracedBody};
use crate::Host;
use crate::source::wire::HttpTracer;

/// Wraps a service in a [`Trace`]. Its settings are the host's, under `http`.
///
/// It does not keep the host running: keep the [`Host`] for as long as you serve.
#[derive(Clone)]
pub struct TraceLayer(pub(crate) Arc<HttpTracer>);

/// A service whose requests are traced. See the [module](super).
#[derive(Clone, Debug)]
pub struct Trace<S> {
    inner: S,
    layer: TraceLayer,
}

impl TraceLayer {
    /// A layer that records on `host`.
    pub fn new(host: &Host) -> Self {
        Self(Arc::new(HttpTracer::new(host)))
    }

    /// Joins each request's span to the tree of OpenTelemetry's spans, such as those that
    /// `tracing-opentelemetry` makes.
    ///
    /// Its parent is the current span, and `traceparent` counts only if there is none. Until your
    /// service has returned its response's head it is the current span itself, so the spans that your
    /// service starts hang under it.
    #[cfg(feature = "otel-0_33")]
    #[must_use]
    pub fn under_current_span(mut self) -> Self {
        Arc::make_mut(&mut self.0).under_current_span = true;
        self
    }
}

impl<S> Layer<S> for TraceLayer {
    type Service = Trace<S>;

    fn layer(&self, inner: S) -> Trace<S> {
        let layer = self.clone();
        Trace { inner, layer }
    }
}

impl<S, In, Out> Service<Request<In>> for Trace<S>
where
    S: Service<Request<TracedBody<In>>, Response = Response<Out>> + Clone,
    In: Body<Data = Bytes> + Unpin,
    Out: Body<Data = Bytes>,
{
    type Response = Response<TracedBody<Out>>;
    type Error = S::Error;
    type Future = ResponseFuture<S, In>;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), S::Error>> {
        self.inner.poll_ready(cx)
    }

    fn call(&mut self, request: Request<In>) -> Self::Future {
        ResponseFuture::new(&mut self.inner, &self.layer.0, request)
    }
}

impl fmt::Debug for TraceLayer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("TraceLayer").finish_non_exhaustive()
    }
}
