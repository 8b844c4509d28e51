//! The response body that the client receives. It wraps the tracing layer's body, because that layer must see
//! the usage even when it is hidden from the client.

use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::Bytes;
use http::Response;
use http::header::{CONTENT_ENCODING, CONTENT_LENGTH};
use http_body::{Body, Frame, SizeHint};
use http_body_util::BodyExt;
use tokio::runtime::Handle;
use tokio::sync::watch;

use super::BoxError;
use super::forward::ProxyBody;
use crate::Timestamp;
use crate::source::http::TracedBody;
use crate::source::wire::Unasked;
use crate::source::wire::stream_usage::UsageFilter;

/// How long to wait for a stream's usage after its output has ended and its client has disconnected.
const USAGE_TIMEOUT: Duration = Duration::from_secs(1);

type NextFrame = Option<Result<Frame<Bytes>, BoxError>>;

pub(super) struct ClientBody {
    /// Always `Some`, until `drop` takes it.
    inner: Option<TracedBody<ProxyBody>>,
    hiding: Option<Box<Hiding>>,
    background: watch::Sender<()>,
}

/// Removes the usage that the client did not request from the stream.
#[derive(Default)]
struct Hiding {
    filter: UsageFilter,
    /// The stream's final poll result, held back until the filter's remaining bytes have been sent.
    end: Option<NextFrame>,
}

impl ClientBody {
    /// If the body is still read after the client disconnects, that task holds a receiver of `background`.
    pub(super) fn wrap(
        response: Response<TracedBody<ProxyBody>>,
        background: watch::Sender<()>,
    ) -> Response<Self> {
        let (mut head, inner) = response.into_parts();
        // The content type is not checked: clients parse any 2xx response as the stream they requested.
        let hides = head.extensions.get::<Unasked>().is_some()
            && head.status.is_success()
            && (head.headers.get(CONTENT_ENCODING)).is_none_or(|encoding| encoding == "identity");
        if hides {
            head.headers.remove(CONTENT_LENGTH);
        }
        let body = Self {
            inner: Some(inner),
            hiding: hides.then(Box::default),
            background,
        };
        Response::from_parts(head, body)
    }
}

impl Body for ClientBody {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<NextFrame> {
        let Self {
            inner: Some(inner),
            hiding,
            ..
        } = self.get_mut()
        else {
            return Poll::Ready(None);
        };
        let Some(hiding) = hiding else {
            return Pin::new(inner).poll_frame(cx);
        };
        loop {
            if let Some(end) = hiding.end.take() {
                return Poll::Ready(end);
            }
            let frame = ready!(Pin::new(&mut *inner).poll_frame(cx));
            let passed = match frame
                .as_ref()
                .and_then(|frame| frame.as_ref().ok()?.data_ref())
            {
                Some(data) => hiding.filter.push(data),
                None => {
                    hiding.end = Some(frame);
                    hiding.filter.finish().into()
                }
            };
            if !passed.is_empty() {
                return Poll::Ready(Some(Ok(Frame::data(passed))));
            }
        }
    }

    fn is_end_stream(&self) -> bool {
        self.hiding.is_none() && self.inner.as_ref().is_none_or(Body::is_end_stream)
    }

    fn size_hint(&self) -> SizeHint {
        let unchanged = self.inner.as_ref().filter(|_| self.hiding.is_none());
        unchanged.map(Body::size_hint).unwrap_or_default()
    }
}

/// Reads the usage in the background if nothing else remains. Many clients disconnect at the finish reason,
/// which comes just before the usage.
impl Drop for ClientBody {
    fn drop(&mut self) {
        if let Some(mut rest) = self.inner.take_if(|inner| inner.awaits_only_usage())
            && let Ok(runtime) = Handle::try_current()
        {
            let (left, running) = (Timestamp::now(), self.background.subscribe());
            runtime.spawn(async move {
                let read_out = async { while let Some(Ok(_)) = rest.frame().await {} };
                drop(tokio::time::timeout(USAGE_TIMEOUT, read_out).await);
                rest.abandon_at(left);
                drop(running);
            });
        }
    }
}
