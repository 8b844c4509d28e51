//! One gRPC stream. Its response's body reads the request's, so a reply needs no other task.

use std::convert::Infallible;
use std::error::Error;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker, ready};
use std::time::Duration;

use bytes::Bytes;
use http::Request;
use http_body::{Body, Frame};
use http_body_util::BodyExt;
use hyper::body::Incoming;
use prost::Message;
use tonic::Code;

use super::frames::Frames;
use super::messages::ProcessingRequest;
use super::session::Session;
use super::{Processor, Untraced};
use crate::codec::grpc;
use crate::source::listen;

/// How long a gateway gets to notice that we have ended a stream.
const LINGER: Duration = Duration::from_secs(10);

pub(super) struct Replies(Option<Open>);

struct Open {
    incoming: Incoming,
    frames: Frames,
    session: Session,
}

enum Next {
    Reply(Bytes),
    /// End the stream with this status. After `Ok`, the gateway continues the request without us.
    Close(Code),
    GatewayClosed,
}

impl Replies {
    pub(super) fn new(processor: &Arc<Processor>, request: Request<Incoming>) -> Self {
        Self(Some(Open {
            frames: Frames::default(),
            session: Session::new(processor.clone(), request.headers()),
            incoming: request.into_body(),
        }))
    }
}

impl Open {
    fn poll_next(&mut self, cx: &mut Context<'_>) -> Poll<Next> {
        while !self.session.is_done() {
            let message = self.frames.next(self.session.limit());
            match message.and_then(|message| message.map(ProcessingRequest::read).transpose()) {
                Ok(Some(message)) => {
                    if let Some(reply) = self.session.handle(message) {
                        return Poll::Ready(Next::Reply(
                            grpc::frame(&reply.encode_to_vec()).into(),
                        ));
                    }
                }
                Ok(None) => match ready!(Pin::new(&mut self.incoming).poll_frame(cx)) {
                    Some(Ok(frame)) => self.frames.push(frame.into_data().unwrap_or_default()),
                    Some(Err(error)) if !is_reset(&error) => {
                        // The request may continue after the connection is lost, so its outcome is unknown.
                        self.session.stop_tracing(Untraced::Disconnected);
                        return Poll::Ready(Next::GatewayClosed);
                    }
                    Some(Err(_)) | None => return Poll::Ready(Next::GatewayClosed),
                },
                Err(why) => return Poll::Ready(Next::Close(self.session.give_up(why))),
            }
        }
        Poll::Ready(Next::Close(Code::Ok))
    }
}

fn is_reset(error: &hyper::Error) -> bool {
    let cause = error
        .source()
        .and_then(|cause| cause.downcast_ref::<h2::Error>());
    cause.is_some_and(h2::Error::is_reset)
}

impl Body for Replies {
    type Data = Bytes;
    type Error = Infallible;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Infallible>>> {
        let Some(open) = &mut self.0 else {
            return Poll::Ready(None);
        };
        let code = match ready!(open.poll_next(cx)) {
            Next::Reply(reply) => return Poll::Ready(Some(Ok(Frame::data(reply)))),
            Next::Close(code) => {
                if let Some(Open { mut incoming, .. }) = self.0.take() {
                    // Drain the request body instead of dropping it, which would reset the stream. h2
                    // counts frames that arrive after a reset as errors, and closes the connection after
                    // 1,024 of them.
                    let read_out = async move { while let Some(Ok(_)) = incoming.frame().await {} };
                    tokio::spawn(tokio::time::timeout(LINGER, read_out));
                }
                code
            }
            Next::GatewayClosed => Code::Ok,
        };
        self.0 = None;
        let trailers = listen::grpc::trailers(code);
        Poll::Ready(Some(Ok(Frame::trailers(trailers))))
    }
}

impl Drop for Replies {
    /// hyper drops the body when the stream is reset. Process the messages that arrived before the reset.
    fn drop(&mut self) {
        if let Some(open) = &mut self.0 {
            let mut cx = Context::from_waker(Waker::noop());
            while let Poll::Ready(Next::Reply(_)) = open.poll_next(&mut cx) {}
        }
    }
}
