//! Whether a process takes requests, and gRPC's health service, which tells of that.

use std::convert::Infallible;
use std::future::{pending, ready};
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use http::Response;
use http_body::{Body, Frame};
use tokio::sync::watch;

use super::grpc;

/// A `HealthCheckResponse` with its prefix.
const SERVING: &[u8] = &[0, 0, 0, 0, 2, 8, 1];
const NOT_SERVING: &[u8] = &[0, 0, 0, 0, 2, 8, 2];

/// False while it starts and while it drains.
pub(crate) type Readiness = watch::Receiver<bool>;

/// The status now, and for `Watch` each later one until the drain, which it must not hold up.
struct Statuses {
    /// It gives nothing when the trailers are due.
    next: Option<Pin<Box<dyn Future<Output = Option<Readiness>> + Send>>>,
    is_watch: bool,
    was_serving: bool,
}

/// A readiness that holds until `stop`, and what to wait for in place of `stop`.
pub(crate) fn ready_until(stop: impl Future<Output = ()>) -> (Readiness, impl Future<Output = ()>) {
    let (is_ready, readiness) = watch::channel(true);
    (readiness, async move {
        stop.await;
        is_ready.send_replace(false);
    })
}

/// Nothing, for another path. Every service's name has the status of the process.
pub(crate) fn respond(path: &str, readiness: &Readiness) -> Option<Response<tonic::body::Body>> {
    let is_watch = match path.strip_prefix("/grpc.health.v1.Health/")? {
        "Check" => false,
        "Watch" => true,
        _ => return None,
    };
    Some(grpc::response(Statuses {
        next: Some(Box::pin(ready(Some(readiness.clone())))),
        is_watch,
        was_serving: false,
    }))
}

impl Body for Statuses {
    type Data = Bytes;
    type Error = Infallible;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Infallible>>> {
        let Some(next) = &mut self.next else {
            return Poll::Ready(None);
        };
        let Some(mut readiness) = ready!(next.as_mut().poll(cx)) else {
            self.next = None;
            let trailers = grpc::trailers(tonic::Code::Ok);
            return Poll::Ready(Some(Ok(Frame::trailers(trailers))));
        };
        let is_serving = *readiness.borrow_and_update();
        let has_more = self.is_watch && (is_serving || !self.was_serving);
        self.was_serving = is_serving;
        self.next = Some(Box::pin(async move {
            if has_more && readiness.changed().await.is_err() {
                pending::<()>().await;
            }
            has_more.then_some(readiness)
        }));
        let status = if is_serving { SERVING } else { NOT_SERVING };
        Poll::Ready(Some(Ok(Frame::data(status.into()))))
    }
}
