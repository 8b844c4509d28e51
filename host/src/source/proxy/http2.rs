//! An HTTP/2 connection to the upstream.
//!
//! This uses h2 directly. hyper's client silently queues streams beyond the upstream's limit, and its errors
//! do not always distinguish a stream that was never sent from one that was.

use std::future::poll_fn;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker, ready};

use bytes::Bytes;
use h2::client::{Builder, SendRequest};
use h2::{Reason, RecvStream, SendStream};
use http::{Request, Response};
use http_body::{Body, Frame};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::task::AbortHandle;

use super::ping::Liveness;
use super::pool::StreamPermit;
use super::replay::Attempt;
use super::socket::Traffic;
use super::{BoxError, SendError};
use crate::source::listen::server::MAX_WINDOW;
use crate::support::keep_alive::KeepAlive;

/// How many bytes the upstream may send on a stream whose client has stopped reading.
const STREAM_WINDOW: u32 = 2 << 20;
/// The windows of this many streams add up to a quarter of the connection's window, so stalled streams can
/// never block another stream.
const MAX_STREAMS: usize = 256;
const MAX_HEADER_BYTES: u32 = 256 << 10;

#[derive(Clone)]
pub(super) struct Connection {
    sender: SendRequest<Bytes>,
    traffic: Arc<Traffic>,
    liveness: Arc<Liveness>,
}

pub(super) struct ResponseBody {
    stream: RecvStream,
    liveness: Arc<Liveness>,
    /// The last poll returned `Pending`, so the next frame comes from the network, not from a buffer, and
    /// shows that the upstream is alive.
    waited: bool,
    upload: Upload,
    _permit: Arc<StreamPermit>,
}

/// The task that sends the request body. Dropping this aborts the task, which cancels the stream.
struct Upload(Option<AbortHandle>);

impl Connection {
    /// Performs the handshake, and waits for the upstream's SETTINGS to give its stream limit.
    pub(super) async fn open(
        stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
        traffic: Arc<Traffic>,
        keep_alive: Option<KeepAlive>,
    ) -> Result<Self, BoxError> {
        let (sender, mut connection) = Builder::new()
            .initial_max_send_streams(0)
            .initial_window_size(STREAM_WINDOW)
            .initial_connection_window_size(MAX_WINDOW)
            .max_header_list_size(MAX_HEADER_BYTES)
            .enable_push(false)
            // Frames still in flight to cancelled streams would exhaust this limit. h2 would then close the
            // connection, with every other client's streams.
            .max_local_error_reset_streams(None)
            .handshake(stream)
            .await?;
        let settings = poll_fn(|cx| match Pin::new(&mut connection).poll(cx) {
            Poll::Ready(Ok(())) => Poll::Ready(Err(BoxError::from("it closed the connection"))),
            Poll::Ready(Err(error)) => Poll::Ready(Err(error.into())),
            Poll::Pending if connection.max_concurrent_send_streams() > 0 => Poll::Ready(Ok(())),
            Poll::Pending => Poll::Pending,
        });
        (settings.await).map_err(|cause| format!("it did not speak HTTP/2: {cause}"))?;

        let liveness = Arc::new(Liveness::new());
        let (pings, own) = (connection.ping_pong().zip(keep_alive), liveness.clone());
        // The result can be ignored: the streams get an error if the connection fails or is dropped.
        tokio::spawn(async move {
            tokio::select! {
                biased;
                _ = connection => {}
                () = own.until_dead(pings) => {}
            }
        });
        Ok(Self {
            sender,
            traffic,
            liveness,
        })
    }

    pub(super) fn max_streams(&self) -> usize {
        self.sender.current_max_send_streams().min(MAX_STREAMS)
    }

    /// Returns `false` after a GOAWAY, or once the connection is closed.
    pub(super) fn is_open(&self) -> bool {
        let ready = (self.sender.clone()).poll_ready(&mut Context::from_waker(Waker::noop()));
        matches!(ready, Poll::Ready(Ok(())))
    }

    pub(super) async fn send(
        &self,
        request: Request<Attempt>,
        is_grpc: bool,
        permit: Arc<StreamPermit>,
    ) -> Result<Response<ResponseBody>, SendError> {
        if is_grpc {
            self.liveness.ping_sparingly();
        }
        let (position, (head, body)) = (self.traffic.position(), request.into_parts());
        let is_empty = body.is_end_stream();
        let opened = (self.sender.clone()).send_request(Request::from_parts(head, ()), is_empty);
        let (response, stream) = opened.map_err(|error| SendError {
            unprocessed: !self.is_open(),
            cause: error.into(),
        })?;
        let upload = Upload((!is_empty).then(|| {
            let permit = permit.clone();
            let task = tokio::spawn(async move {
                upload(body, stream).await;
                drop(permit);
            });
            task.abort_handle()
        }));

        match response.await {
            Ok(response) => {
                self.liveness.heard();
                permit.responded();
                Ok(response.map(|stream| ResponseBody {
                    stream,
                    liveness: self.liveness.clone(),
                    waited: false,
                    upload,
                    _permit: permit,
                }))
            }
            Err(error) => {
                // RFC 9113, 8.7 guarantees that a stream was not processed if it got REFUSED_STREAM, or if
                // its id is above a GOAWAY's last stream id. h2 reports a GOAWAY error only to those streams.
                let is_refused =
                    error.is_go_away() || error.reason() == Some(Reason::REFUSED_STREAM);
                let unprocessed = (error.is_remote() && is_refused)
                    || (error.is_io() && self.traffic.closed_before(position).await);
                let cause = self.liveness.explain(error);
                Err(SendError { cause, unprocessed })
            }
        }
    }
}

/// Sends the request body. Errors are not reported: either the response fails too, or it is already complete.
async fn upload(mut body: Attempt, mut stream: SendStream<Bytes>) -> Option<()> {
    loop {
        let next = poll_fn(|cx| match stream.poll_reset(cx) {
            Poll::Ready(_) => Poll::Ready(None),
            Poll::Pending => Pin::new(&mut body).poll_frame(cx).map(Some),
        });
        let mut data = match next.await?.map(|frame| frame.map(Frame::into_data)) {
            Some(Ok(Ok(data))) => data,
            Some(Ok(Err(frame))) => return stream.send_trailers(frame.into_trailers().ok()?).ok(),
            Some(Err(_)) => {
                stream.send_reset(Reason::CANCEL);
                return None;
            }
            None => return stream.send_data(Bytes::new(), true).ok(),
        };
        let is_last = body.is_end_stream();
        while !data.is_empty() {
            stream.reserve_capacity(data.len());
            while stream.capacity() == 0 {
                poll_fn(|cx| stream.poll_capacity(cx)).await?.ok()?;
            }
            let piece = data.split_to(stream.capacity().min(data.len()));
            let ends = is_last && data.is_empty();
            stream.send_data(piece, ends).ok()?;
            if ends {
                return Some(());
            }
        }
    }
}

impl Drop for Upload {
    fn drop(&mut self) {
        if let Some(task) = &self.0 {
            task.abort();
        }
    }
}

impl Body for ResponseBody {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, BoxError>>> {
        let waited = std::mem::replace(&mut self.waited, true);
        let frame = match ready!(self.stream.poll_data(cx)) {
            Some(data) => Some(data.map(|data| {
                // This fails only if the stream is gone, which the next poll reports.
                let _ = self.stream.flow_control().release_capacity(data.len());
                Frame::data(data)
            })),
            None => (ready!(self.stream.poll_trailers(cx)).transpose())
                .map(|end| end.map(Frame::trailers)),
        };
        self.waited = false;
        if waited {
            self.liveness.heard();
        }
        Poll::Ready(frame.map(|frame| frame.map_err(|error| self.liveness.explain(error))))
    }

    fn is_end_stream(&self) -> bool {
        self.stream.is_end_stream()
    }
}

impl Drop for ResponseBody {
    fn drop(&mut self) {
        // An upstream may finish its response and still read the request.
        if self.stream.is_end_stream() {
            self.upload.0 = None;
        }
    }
}
