//! A body that is observed as it passes.

use std::collections::VecDeque;
use std::fmt;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use http_body::{Body, Frame, SizeHint};
use pin_project_lite::pin_project;

use crate::source::wire::{BodyTap, End, HttpTracer, PendingRequest};
use crate::support::budget::Lease;

/// Reading ahead stops at this many frames, since each may pin a buffer larger than itself.
const MAX_FRAMES_AHEAD: usize = 4096;

pin_project! {
    /// The body of a traced request or response. It yields the frames of `B` as they come.
    pub struct TracedBody<B>
    where
        B: Body,
    {
        #[pin]
        inner: B,
        // What was read ahead. `None` is the end.
        ahead: VecDeque<Option<Result<Frame<Bytes>, B::Error>>>,
        // For those frames, until the last has been yielded.
        lease: Option<Lease>,
        tap: Option<BodyTap>,
    }
}

impl<B: Body<Data = Bytes>> TracedBody<B> {
    pub(super) fn new(inner: B) -> Self {
        Self {
            inner,
            ahead: VecDeque::new(),
            lease: None,
            tap: None,
        }
    }

    pub(super) fn with_tap(mut self, tap: Option<BodyTap>) -> Self {
        self.tap = tap;
        // Nobody polls a body that is known to be empty.
        let ended = self.is_end_stream();
        if let Some(tap) = self.tap.take_if(|tap| ended || tap.has_all()) {
            tap.end(End::Complete, None);
        }
        self
    }

    /// Whether it is a stream whose output has ended, and whose last bytes have not come yet.
    #[cfg(feature = "proxy")]
    pub(crate) fn awaits_only_usage(&self) -> bool {
        self.tap.as_ref().is_some_and(BodyTap::has_seen_ending)
    }

    /// For a client that left at `time`.
    #[cfg(feature = "proxy")]
    pub(crate) fn abandon_at(self, time: crate::Timestamp) {
        if let Some(pending) = self.tap.and_then(BodyTap::into_pending) {
            pending.end_at(End::Abandoned, time);
        }
    }

    /// Reads as much of the body as `request` awaits, and keeps its frames to yield them later.
    pub(super) fn poll_ahead(
        &mut self,
        request: &mut PendingRequest,
        tracer: &HttpTracer,
        cx: &mut Context<'_>,
    ) -> Poll<()>
    where
        B: Unpin,
    {
        let mut has_failed = false;
        while !has_failed && request.awaits_body() && self.ahead.len() < MAX_FRAMES_AHEAD {
            let frame = ready!(Pin::new(&mut self.inner).poll_frame(cx));
            match &frame {
                Some(Ok(frame)) => frame
                    .data_ref()
                    .map_or((), |data| request.hold(data, tracer)),
                Some(Err(_)) => has_failed = true,
                None => request.complete(tracer),
            }
            self.ahead.push_back(frame);
        }
        self.lease = request.take_lease();
        Poll::Ready(())
    }
}

impl<B: Body<Data = Bytes>> Body for TracedBody<B> {
    type Data = Bytes;
    type Error = B::Error;

    fn poll_frame(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, B::Error>>> {
        let mut this = self.project();
        if let Some(frame) = this.ahead.pop_front() {
            this.lease.take_if(|_| this.ahead.is_empty());
            return Poll::Ready(frame);
        }
        let frame = ready!(this.inner.as_mut().poll_frame(cx));
        if let Some(mut tap) = this.tap.take() {
            match frame
                .as_ref()
                .map(|frame| frame.as_ref().map(|frame| (frame.data_ref(), frame)))
            {
                Some(Ok((Some(data), _))) => {
                    tap.data(data);
                    // A server that has sent the last byte does not ask for the end.
                    match tap.has_all() || this.inner.is_end_stream() {
                        true => tap.end(End::Complete, None),
                        false => *this.tap = Some(tap),
                    }
                }
                Some(Ok((None, frame))) => tap.end(End::Complete, frame.trailers_ref()),
                Some(Err(_)) => tap.end(End::Broken, None),
                None => tap.end(End::Complete, None),
            }
        }
        Poll::Ready(frame)
    }

    fn is_end_stream(&self) -> bool {
        self.ahead
            .front()
            .map_or_else(|| self.inner.is_end_stream(), Option::is_none)
    }

    fn size_hint(&self) -> SizeHint {
        let data = self
            .ahead
            .iter()
            .flatten()
            .flatten()
            .filter_map(Frame::data_ref);
        let (ahead, rest) = (
            data.map(|data| data.len() as u64).sum(),
            self.inner.size_hint(),
        );
        let mut hint = SizeHint::new();
        hint.set_lower(rest.lower().saturating_add(ahead));
        if let Some(upper) = rest.upper() {
            hint.set_upper(upper.saturating_add(ahead));
        }
        hint
    }
}

impl<B: Body> fmt::Debug for TracedBody<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("TracedBody").finish_non_exhaustive()
    }
}
