//! Buffers a request body, so that it can be resent until the upstream has accepted the request.

use std::collections::VecDeque;
use std::future::poll_fn;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::Bytes;
use http::HeaderMap;
use http_body::{Body, Frame, SizeHint};
use http_body_util::BodyExt;
use hyper::body::Incoming;

use super::BoxError;
use crate::source::http::TracedBody;
use crate::support::budget::Lease;
use crate::support::sync::Mutex;

/// While fewer bytes than this are buffered, the next frame is not charged to the budget. This exceeds
/// HTTP/2's initial window, which is all that nginx lets a stream send before accepting it.
const FREE_BYTES: usize = 96 << 10;
/// The minimum charge for a frame, since a small frame may keep a larger buffer alive.
const MIN_FRAME_BYTES: usize = 256;
/// How long to keep reading a request that cannot be forwarded.
pub(super) const READ_OUT_TIMEOUT: Duration = Duration::from_secs(1);

/// A request body that buffers its frames as they are sent, for retries. Only the latest `Attempt` can read
/// it. If the budget runs out, the buffer is dropped: the current attempt continues, but no retry is
/// possible.
pub(super) struct Replay(Arc<Mutex<State>>);

/// The request body for one attempt. Reading it fails once a later attempt has begun.
pub(super) struct Attempt {
    state: Arc<Mutex<State>>,
    number: u32,
}

struct State {
    /// The client's body. `None` once it has ended.
    source: Option<TracedBody<Incoming>>,
    failed: bool,
    attempt: u32,
    /// The frames sent in this attempt. `None` once they were dropped, and no retry is possible.
    sent: Option<Vec<Kept>>,
    /// Frames that were read ahead or sent by an earlier attempt, and that this attempt has yet to send.
    unsent: VecDeque<Kept>,
    bytes: usize,
    lease: Lease,
}

#[derive(Clone)]
enum Kept {
    Data(Bytes),
    Trailers(HeaderMap),
}

impl Replay {
    pub(super) fn new(source: TracedBody<Incoming>, lease: Lease) -> Self {
        Self::of(Some(source), VecDeque::new(), lease)
    }

    fn of(source: Option<TracedBody<Incoming>>, unsent: VecDeque<Kept>, lease: Lease) -> Self {
        Self(Arc::new(Mutex::new(State {
            source,
            failed: false,
            attempt: 0,
            sent: Some(Vec::new()),
            unsent,
            bytes: 0,
            lease,
        })))
    }

    /// Buffers and returns the whole body. Call it before the first attempt. Returns `None` if the body
    /// exceeds `max_bytes` or the budget, has trailers, or fails. Attempts still get every frame read.
    pub(super) async fn read_ahead(&self, max_bytes: usize) -> Option<Bytes> {
        let mut start = Vec::new();
        let is_whole = poll_fn(|cx| self.0.lock().poll_ahead(&mut start, max_bytes, cx)).await;
        start.shrink_to_fit();
        let start = Bytes::from(start);
        if !start.is_empty() {
            self.0.lock().unsent.push_front(Kept::Data(start.clone()));
        }
        is_whole.then_some(start)
    }

    /// Returns a new body made of `pieces`, which reuse the bytes read ahead. Those bytes stay charged to
    /// this body's lease.
    pub(super) fn replaced_by(&self, pieces: impl IntoIterator<Item = Bytes>) -> Self {
        let unsent = pieces.into_iter().map(Kept::Data).collect();
        Self::of(None, unsent, self.0.lock().lease.split_off(0))
    }

    /// Starts an attempt from the beginning of the body. Returns `None` if the buffer was dropped.
    pub(super) fn attempt(&self) -> Option<Attempt> {
        let state = &mut *self.0.lock();
        for kept in state.sent.as_mut()?.drain(..).rev() {
            state.unsent.push_front(kept);
        }
        Some(self.next_attempt(state))
    }

    /// Drops the buffer, and returns the part of the body that has not been read from the client yet.
    pub(super) fn rest(&self) -> Attempt {
        let state = &mut *self.0.lock();
        state.unsent.clear();
        state.forget();
        self.next_attempt(state)
    }

    fn next_attempt(&self, state: &mut State) -> Attempt {
        state.attempt += 1;
        Attempt {
            state: self.0.clone(),
            number: state.attempt,
        }
    }

    /// Whether reading the client's body failed.
    pub(super) fn has_failed(&self) -> bool {
        self.0.lock().failed
    }
}

/// Frees the buffer. The current attempt continues without buffering.
impl Drop for Replay {
    fn drop(&mut self) {
        self.0.lock().forget();
    }
}

/// Drains a short unread remainder of the body. The upstream may respond and disconnect before the body has
/// arrived, and leaving it unread would close the client's connection without warning.
impl Drop for State {
    fn drop(&mut self) {
        let is_short = |source: &TracedBody<Incoming>| {
            (source.size_hint().upper()).is_some_and(|left| (1..=FREE_BYTES as u64).contains(&left))
        };
        if let Some(mut rest) = self.source.take().filter(is_short)
            && let Ok(runtime) = tokio::runtime::Handle::try_current()
        {
            let read_out = async move { while matches!(rest.frame().await, Some(Ok(_))) {} };
            runtime.spawn(tokio::time::timeout(READ_OUT_TIMEOUT, read_out));
        }
    }
}

impl State {
    fn poll_source(&mut self, cx: &mut Context<'_>) -> Poll<Option<hyper::Result<Frame<Bytes>>>> {
        let Some(source) = &mut self.source else {
            return Poll::Ready(None);
        };
        let frame = ready!(Pin::new(source).poll_frame(cx));
        match frame {
            Some(Ok(_)) => {}
            Some(Err(_)) => self.failed = true,
            None => self.source = None,
        }
        Poll::Ready(frame)
    }

    /// Reads frames into `start`, and returns whether it holds the whole body.
    fn poll_ahead(
        &mut self,
        start: &mut Vec<u8>,
        max_bytes: usize,
        cx: &mut Context<'_>,
    ) -> Poll<bool> {
        while let Some(Ok(frame)) = ready!(self.poll_source(cx)) {
            let fits = |data: &&Bytes| {
                let length = start.len() + data.len();
                length <= max_bytes
                    && (length <= FREE_BYTES || self.lease.reserve(start, data.len(), max_bytes))
            };
            let Some(data) = frame.data_ref().filter(fits) else {
                self.unsent.extend(Kept::of(&frame));
                return Poll::Ready(false);
            };
            start.extend_from_slice(data);
        }
        Poll::Ready(!self.failed)
    }

    fn forget(&mut self) {
        self.sent = None;
        self.lease.shrink_to(0);
    }

    fn keep(&mut self, frame: &Frame<Bytes>) {
        let Some(sent) = &mut self.sent else { return };
        let bytes = frame.data_ref().map_or(0, Bytes::len).max(MIN_FRAME_BYTES);
        if self.bytes >= FREE_BYTES && !self.lease.grow(bytes) {
            return self.forget();
        }
        self.bytes += bytes;
        sent.extend(Kept::of(frame));
    }
}

impl Kept {
    fn of(frame: &Frame<Bytes>) -> Option<Self> {
        let data = frame.data_ref().cloned().map(Self::Data);
        data.or_else(|| frame.trailers_ref().cloned().map(Self::Trailers))
    }
}

impl Body for Attempt {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, BoxError>>> {
        let state = &mut *self.state.lock();
        if state.attempt != self.number || state.failed {
            return Poll::Ready(Some(
                Err("the request's body is no longer available".into()),
            ));
        }
        if let Some(kept) = state.unsent.pop_front() {
            if let Some(sent) = &mut state.sent {
                sent.push(kept.clone());
            }
            return Poll::Ready(Some(Ok(match kept {
                Kept::Data(data) => Frame::data(data),
                Kept::Trailers(trailers) => Frame::trailers(trailers),
            })));
        }
        let frame = ready!(state.poll_source(cx));
        if let Some(Ok(frame)) = &frame {
            state.keep(frame);
        }
        Poll::Ready(frame.map(|frame| frame.map_err(Into::into)))
    }

    fn is_end_stream(&self) -> bool {
        let state = self.state.lock();
        let is_sound = state.attempt == self.number && !state.failed;
        is_sound && state.unsent.is_empty() && state.source.as_ref().is_none_or(Body::is_end_stream)
    }

    fn size_hint(&self) -> SizeHint {
        let state = self.state.lock();
        let unsent = state.unsent.iter().map(|kept| match kept {
            Kept::Data(data) => data.len() as u64,
            Kept::Trailers(_) => 0,
        });
        match (state.source.as_ref()).map_or(Some(0), |source| source.size_hint().exact()) {
            Some(rest) => SizeHint::with_exact(rest + unsent.sum::<u64>()),
            None => SizeHint::default(),
        }
    }
}
