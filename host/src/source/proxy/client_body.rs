//! A response's body as the client gets it. It lies outside the tracing layer, which has to see the
//! usage even if the client does not.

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

/// How long a stream's usage is waited for, once its output has ended and its client has left.
const USAGE_TIMEOUT: Duration = Duration::from_secs(1);

type NextFrame = Option<Result<Frame<Bytes>, BoxError>>;

pub(super) struct ClientBody {
    /// Present until it is dropped.
    inner: Option<TracedBody<ProxyBody>>,
    hiding: Option<Box<Hiding>>,
    background: watch::Sender<()>,
}

/// Takes out the usage that the client did not ask for.
#[derive(Default)]
struct Hiding {
    filter: UsageFilter,
    /// What ended the stream, while the bytes before it are passed on.
    end: Option<NextFrame>,
}

impl ClientBody {
    /// A body that outlasts its client holds a receiver of `background`.
    pub(super) fn wrap(
        response: Response<TracedBody<ProxyBody>>,
        background: watch::Sender<()>,
    ) -> Response<Self> {
        let (mut head, inner) = response.into_parts();
        // Clients read a success as the stream that they asked for, whatever its content type.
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

/// Many clients leave at the finish reason, which comes just before the usage.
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
