//! `ModelStreamInfer`: one gRPC call that carries many requests, each with a trace of its own.

use std::collections::VecDeque;

use http::{HeaderMap, request, response};

use super::{Message, Payload, grpc};
use crate::codec::Unread;
use crate::codec::grpc::{Deframer, prefix};
use crate::codec::inflate::Encoding;
use crate::codec::protobuf;
use crate::inference::{self as activity, TensorRole};
use crate::record::Direction;
use crate::source::wire::secrets::Secrets;
use crate::source::wire::{End, Limits, Observer};
use crate::support::text;
use crate::{Span, SpanContext, Timestamp, Tracer};

/// With more unanswered requests than this, the oldest is closed.
const MAX_OPEN: usize = 1024;
const MAX_ID_BYTES: usize = 256;

pub(crate) struct Streamed {
    tracer: Tracer,
    parent: Option<SpanContext>,
    /// For each request's first span.
    facts: Vec<(String, String)>,
    secrets: Secrets,
    requests: Splitter,
    responses: Splitter,
    /// Unfinished requests, oldest first. Unrecorded requests are included, so that responses are matched
    /// correctly.
    open: VecDeque<Open>,
}

struct Open {
    id: String,
    front_end: Span,
    model: Span,
    responded: Option<Timestamp>,
}

/// Splits a body into its messages.
struct Splitter {
    encoding: Result<Encoding, Unread>,
    limits: Limits,
    deframer: Deframer,
    /// The message so far, and when it began.
    current: Option<(Payload, Timestamp)>,
}

impl Splitter {
    fn new(encoding: Result<Encoding, Unread>, limits: &Limits) -> Self {
        Self {
            encoding,
            limits: limits.clone(),
            current: None,
            deframer: Deframer::default(),
        }
    }

    /// Takes bytes from `chunk` up to the end of a message, and returns that message.
    fn next(&mut self, chunk: &mut &[u8], tensors: bool) -> Option<(Payload, Timestamp)> {
        let piece = self.deframer.next(chunk)?;
        if let Some((is_compressed, length)) = piece.start {
            let mut payload = grpc::payload(self.encoding, &self.limits, tensors);
            payload.capture.push(&prefix(is_compressed, length));
            self.current = Some((payload, Timestamp::now()));
        }
        self.current.as_mut()?.0.capture.push(piece.data);
        let (mut payload, began) = self.current.take_if(|_| piece.is_last)?;
        payload.capture.complete();
        Some((payload, began))
    }
}

impl Streamed {
    pub(crate) fn new(
        tracer: Tracer,
        head: &request::Parts,
        parent: Option<SpanContext>,
        facts: Vec<(String, String)>,
        limits: &Limits,
    ) -> Self {
        Self {
            tracer,
            parent,
            facts,
            secrets: Secrets::of(head),
            requests: Splitter::new(grpc::encoding(&head.headers), limits),
            responses: Splitter::new(Ok(Encoding::Identity), limits),
            open: VecDeque::new(),
        }
    }

    fn request(&mut self, payload: Payload, began: Timestamp) {
        let (name, id, version, unread) = payload.read(TensorRole::QueueInput, None, |m| {
            (m.model, m.id, m.version, m.unread)
        });
        let front_end = self
            .tracer
            .request("POST")
            .parent(self.parent.clone())
            .model(&*name)
            .at(began)
            .start();
        let received = Timestamp::now();
        self.facts
            .iter()
            .for_each(|(key, value)| front_end.set_fact(key, value));
        if let Some(why) = unread {
            front_end.mark_unread(Direction::Request, why);
        }
        front_end.add_event_at(activity::GRPC_WAITREAD_START, began, []);
        front_end.add_event_at(activity::GRPC_WAITREAD_END, received, []);
        let model = front_end.child("model").at(received).start();
        model.inference(&name).request_id(&id);
        super::record_version(&model, &version);
        model.add_event_at(activity::REQUEST_START, received, []);
        if model.records_tensors() {
            model.defer(move |span| {
                let role = TensorRole::QueueInput;
                payload.read(role, span.tensor_limit(), |message| {
                    message.add_tensors(span, role, received)
                });
            });
        }
        if self.open.len() == MAX_OPEN
            && let Some(oldest) = self.open.pop_front()
        {
            if oldest.responded.is_none() {
                oldest
                    .front_end
                    .set_attribute(crate::model::mark::UNFINISHED, true);
            }
            oldest.close();
        }
        let id = text::head(&id, MAX_ID_BYTES).into();
        self.open.push_back(Open {
            id,
            front_end,
            model,
            responded: None,
        });
    }

    fn response(&mut self, payload: Payload, began: Timestamp) {
        let (id, version, error, is_final) =
            read_response(&payload, None, |m| (m.id, m.version, m.error, m.is_final));
        let id = text::head(&id, MAX_ID_BYTES);
        let at = match self.open.iter().position(|open| open.id == id) {
            // An error may lack its request's id. Errors come in order.
            None if id.is_empty() => self.open.iter().position(|open| open.responded.is_none()),
            found => found,
        };
        let Some(at) = at else { return };
        let open = &mut self.open[at];
        open.responded = Some(began);
        open.front_end
            .add_event_at(activity::GRPC_SEND_START, began, []);
        open.front_end.add_event(activity::GRPC_SEND_END);
        super::record_version(&open.model, &version);
        if let Some(message) = &error {
            open.fail(
                "_OTHER",
                "the server reported an error in its answer",
                self.secrets.scrub(message).as_deref(),
            );
        }
        if open.model.records_tensors() {
            open.model.defer(move |span| {
                read_response(&payload, span.tensor_limit(), |m| {
                    m.add_tensors(span, TensorRole::BackendOutput, began)
                });
            });
        }
        // A decoupled model marks responses that are not final. Other models respond once.
        if is_final != Some(false)
            && let Some(open) = self.open.remove(at)
        {
            open.close();
        }
    }
}

/// Reads a `ModelStreamInferResponse`: an error's text, and a response.
fn read_response<T>(
    payload: &Payload,
    max_tensor: Option<usize>,
    then: impl FnOnce(Message<'_>) -> T,
) -> T {
    let (bytes, incomplete) = payload.capture.body_or_head();
    let super::Framing::Grpc(encoding) = payload.framing else {
        return then(Message::default());
    };
    let (bytes, incomplete) =
        grpc::message_of(&bytes, incomplete, encoding, payload.capture.limit());
    let inner = protobuf::field(&bytes, 2).map_or(&[][..], protobuf::Field::bytes);
    let error = Some(protobuf::text(&bytes, 1)).filter(|error| !error.is_empty());
    then(Message {
        error,
        ..grpc::read(inner, incomplete, TensorRole::BackendOutput, max_tensor)
    })
}

impl Open {
    fn fail(&self, kind: &str, summary: &str, content: Option<&str>) {
        for span in [&self.front_end, &self.model] {
            span.fail(kind, summary, content, None);
        }
    }

    /// Ends the spans at the time of the last response, even if it was only later known to be the last.
    fn close(self) {
        let end = self.responded.unwrap_or_else(Timestamp::now);
        self.model.add_event_at(activity::REQUEST_END, end, []);
        self.model.end_at(end);
        self.front_end.end_at(end);
    }
}

impl Observer for Streamed {
    fn request_data(&mut self, mut chunk: &[u8]) {
        while let Some((payload, began)) = self
            .requests
            .next(&mut chunk, self.tracer.0.sampler.may_record_tensors())
        {
            self.request(payload, began);
        }
    }

    fn request_end(&mut self) {}

    fn response_head(&mut self, head: &response::Parts) {
        self.responses.encoding = grpc::encoding(&head.headers);
        if !head.status.is_success() || head.headers.contains_key("grpc-status") {
            self.response_end(End::Broken, Some(&head.headers), Timestamp::now());
        }
    }

    fn response_data(&mut self, mut chunk: &[u8]) {
        let tensors = self.open.iter().any(|open| open.model.records_tensors());
        while let Some((payload, began)) = self.responses.next(&mut chunk, tensors) {
            self.response(payload, began);
        }
    }

    fn response_end(&mut self, end: End, trailers: Option<&HeaderMap>, _: Timestamp) {
        let status = trailers.and_then(grpc::status_error).unwrap_or_default();
        let message = status
            .message
            .and_then(|message| self.secrets.scrub(&message));
        let failure = match (&status.kind, end) {
            (Some(kind), _) => Some((&**kind, "the stream ended with an error")),
            (None, End::Broken) => Some(("incomplete_response", "the stream was cut short")),
            (None, End::Abandoned) => Some(("cancelled", "the client left before an answer came")),
            (None, End::Interrupted) => Some(crate::source::wire::INTERRUPTED),
            (None, End::Complete | End::Unseen) => None,
        };
        for open in self.open.drain(..) {
            // Do not fail a decoupled request that already has responses, since it may have received them
            // all.
            if let Some((kind, summary)) = failure.filter(|_| open.responded.is_none()) {
                open.fail(kind, summary, message.as_deref());
            }
            open.close();
        }
    }
}
