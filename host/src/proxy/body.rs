//! The bodies on their way to and from the upstream.

use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::Bytes;
use http_body::{Body, Frame, SizeHint};
use hyper::body::Incoming;
use tokio::sync::oneshot;
use tokio::time::Sleep;

use crate::http::TracedBody;

/// hyper closes a connection on a body's error without sending what it has buffered. Holding the
/// error back for this long lets the client have what the upstream sent before it broke off.
const ERROR_DELAY: Duration = Duration::from_millis(20);

type Polled = Poll<Option<Result<Frame<Bytes>, hyper::Error>>>;

/// A request's body that comes back if the upstream did not take all of it.
pub(super) struct Lent(Option<(TracedBody<Incoming>, oneshot::Sender<TracedBody<Incoming>>)>);

/// The upstream's body.
pub(super) struct Relayed {
    inner: Incoming,
    failure: Option<(hyper::Error, Pin<Box<Sleep>>)>,
}

impl Lent {
    pub(super) fn new(
        body: TracedBody<Incoming>,
    ) -> (Self, oneshot::Receiver<TracedBody<Incoming>>) {
        let (back, returned) = oneshot::channel();
        (Self(Some((body, back))), returned)
    }
}

impl Body for Lent {
    type Data = Bytes;
    type Error = hyper::Error;

    fn poll_frame(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Polled {
        let Some((body, _)) = &mut self.0 else {
            return Poll::Ready(None);
        };
        let frame = ready!(Pin::new(body).poll_frame(cx));
        self.0.take_if(|_| !matches!(frame, Some(Ok(_))));
        Poll::Ready(frame)
    }

    fn is_end_stream(&self) -> bool {
        self.0.as_ref().is_none_or(|(body, _)| body.is_end_stream())
    }

    fn size_hint(&self) -> SizeHint {
        self.0
            .as_ref()
            .map_or(SizeHint::with_exact(0), |(body, _)| body.size_hint())
    }
}

impl Drop for Lent {
    fn drop(&mut self) {
        if let Some((body, back)) = self.0.take() {
            drop(back.send(body));
        }
    }
}

impl Relayed {
    pub(super) fn new(inner: Incoming) -> Self {
        Self {
            inner,
            failure: None,
        }
    }
}

impl Body for Relayed {
    type Data = Bytes;
    type Error = hyper::Error;

    fn poll_frame(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Polled {
        loop {
            if let Some((_, delay)) = &mut self.failure {
                ready!(delay.as_mut().poll(cx));
                return Poll::Ready(self.failure.take().map(|(error, _)| Err(error)));
            }
            match ready!(Pin::new(&mut self.inner).poll_frame(cx)) {
                Some(Err(error)) => {
                    self.failure = Some((error, Box::pin(tokio::time::sleep(ERROR_DELAY))))
                }
                frame => return Poll::Ready(frame),
            }
        }
    }

    fn is_end_stream(&self) -> bool {
        self.failure.is_none() && self.inner.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.inner.size_hint()
    }
}
