//! The upstream's response body, as it is relayed to the client.

use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::Bytes;
use http_body::{Body, Frame, SizeHint};
use http_body_util::Either;
use hyper::body::Incoming;
use tokio::time::Sleep;

use super::pool::Checkin;
use super::{BoxError, http2};

/// On a body error, hyper closes the connection without flushing its buffer. Delaying the error by this long
/// lets the client receive what the upstream sent before it failed.
const ERROR_DELAY: Duration = Duration::from_millis(20);

pub(super) struct Relayed {
    inner: Either<Incoming, http2::ResponseBody>,
    failure: Option<(BoxError, Pin<Box<Sleep>>)>,
    _checkin: Option<Checkin>,
}

impl Relayed {
    pub(super) fn http1(body: Incoming, checkin: Option<Checkin>) -> Self {
        Self {
            inner: Either::Left(body),
            failure: None,
            _checkin: checkin,
        }
    }

    pub(super) fn http2(body: http2::ResponseBody) -> Self {
        Self {
            inner: Either::Right(body),
            failure: None,
            _checkin: None,
        }
    }
}

impl Body for Relayed {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, BoxError>>> {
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
