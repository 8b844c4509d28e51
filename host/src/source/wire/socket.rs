//! Divides a WebSocket's messages into exchanges, as its API's reader has declared.
//!
//! Each message is scanned by itself, since only its outline says which exchange it belongs to. From
//! there on an exchange is read like a request over HTTP whose response is a stream.

use std::sync::Arc;

use http::header::{SEC_WEBSOCKET_EXTENSIONS, UPGRADE};
use http::{HeaderMap, Method, Request, Response, request, response};

use super::request::Detail;
use super::scan::Scan;
use super::{End, HttpTracer, PendingRequest, PendingResponse, RequestBody, Route};
use crate::codec::body::Role;
use crate::codec::json::view::{Json, Object};
use crate::codec::websocket::{Deframer, Event};
use crate::codec::{INTERNAL_ERROR, UNKNOWN_ENCODING, Unread};
use crate::plugin::reader::{Endpoint, Routes, Socket};
use crate::{SpanHandle, Timestamp};

/// The limit for one connection. Further exchanges get no span.
const MAX_OPEN_EXCHANGES: usize = 256;

/// A request for a WebSocket that some reader knows. It travels in that request's extensions.
#[derive(Clone)]
pub(crate) struct Handshake {
    tracer: HttpTracer,
    /// As the client sent it, so each exchange has the client's parent and is sampled by itself.
    head: request::Parts,
    endpoint: Endpoint,
    routes: Arc<Routes>,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Peer {
    Client,
    Server,
}

/// Observes all bytes of one WebSocket. Dropping it ends the exchanges that are still open.
pub(crate) struct SocketReader {
    /// By [`Peer`]. `None` once that direction cannot be read.
    deframers: [Option<Deframer>; 2],
    exchanges: Exchanges,
}

struct Exchanges {
    handshake: Handshake,
    /// Has the headers of the handshake's response, and the status 200.
    response_head: response::Parts,
    describe: Box<dyn Fn(&SpanHandle) + Send>,
    /// The messages that are passing. The client's has the time of its first byte.
    from_client: Option<(Timestamp, RequestBody)>,
    from_server: Option<Scan>,
    /// Oldest first.
    open: Vec<Open>,
    /// The time of the last cue message, used as the start of the next exchange that has no request
    /// message.
    cued: Option<Timestamp>,
    closed_by: Option<Peer>,
}

struct Open {
    key: String,
    /// `None` if the exchange is neither traced nor counted. It stays in the list so that responses are
    /// matched in order.
    pending: Option<PendingResponse>,
    content_limit: Option<usize>,
    has_started: bool,
    /// Its latest message was an error, which ends it unless more follow.
    failed_at: Option<Timestamp>,
}

/// The fields of a message that decide which exchange it belongs to.
struct Label {
    kind: String,
    key: String,
    model: Option<String>,
}

impl Handshake {
    pub(super) fn of(tracer: &HttpTracer, head: &request::Parts) -> Option<Self> {
        if head.method != Method::GET || !is_websocket(&head.headers) || tracer.skips(head) {
            return None;
        }
        let routes = tracer.routes.get();
        let endpoint = routes.socket(head.uri.path().trim_end_matches('/'))?;
        let (mut own_head, ()) = Request::new(()).into_parts();
        own_head.uri = head.uri.clone();
        own_head.headers = head.headers.clone();
        let mut tracer = tracer.clone();
        tracer.reads_sockets = false;
        tracer.silent_models = None;
        Some(Self {
            tracer,
            head: own_head,
            endpoint,
            routes,
        })
    }

    /// `headers` are those of the response that has accepted it. `describe` is given each span.
    pub(crate) fn accept(
        self,
        headers: &HeaderMap,
        describe: impl Fn(&SpanHandle) + Send + 'static,
    ) -> Result<SocketReader, Unread> {
        let mut is_compressed = false;
        for value in headers.get_all(SEC_WEBSOCKET_EXTENSIONS) {
            for extension in value.to_str().or(Err(UNKNOWN_ENCODING))?.split(',') {
                match extension.split(';').next().map(str::trim) {
                    Some("permessage-deflate") => is_compressed = true,
                    Some("") => {}
                    _ => return Err(UNKNOWN_ENCODING),
                }
            }
        }
        let (mut response_head, ()) = Response::new(()).into_parts();
        response_head.headers = headers.clone();
        Ok(SocketReader {
            deframers: [(); 2].map(|()| Some(Deframer::new(is_compressed))),
            exchanges: Exchanges {
                handshake: self,
                response_head,
                describe: Box::new(describe),
                from_client: None,
                from_server: None,
                open: Vec::new(),
                cued: None,
                closed_by: None,
            },
        })
    }
}

fn is_websocket(headers: &HeaderMap) -> bool {
    (headers.get(UPGRADE)).is_some_and(|name| name.as_bytes().eq_ignore_ascii_case(b"websocket"))
}

impl SocketReader {
    /// Reads bytes sent by one peer. After an error, that peer's bytes are ignored. An error on the
    /// client's side leaves responses readable, but one on the server's side stops both directions.
    pub(crate) fn push(&mut self, from: Peer, bytes: &[u8]) -> Result<(), Unread> {
        let Some(deframer) = &mut self.deframers[from as usize] else {
            return Ok(());
        };
        let exchanges = &mut self.exchanges;
        let intake = exchanges.handshake.tracer.tracer.0.intake.clone();
        let outcome =
            intake.contain(|| deframer.push(bytes, &mut |event| exchanges.note(from, event)));
        outcome.unwrap_or(Err(INTERNAL_ERROR)).inspect_err(|_| {
            self.deframers[Peer::Client as usize] = None;
            if from == Peer::Server {
                self.deframers[Peer::Server as usize] = None;
                self.exchanges.end_all(End::Unseen);
            }
        })
    }

    pub(crate) fn note_close(&mut self, by: Peer) {
        self.exchanges.note(by, Event::Close);
    }
}

impl Drop for SocketReader {
    fn drop(&mut self) {
        self.exchanges.end_all(match self.exchanges.closed_by {
            Some(Peer::Client) => End::Abandoned,
            Some(Peer::Server) | None => End::Broken,
        });
    }
}

impl Exchanges {
    fn note(&mut self, from: Peer, event: Event<'_>) {
        match (from, event) {
            (_, Event::Close) => self.closed_by = self.closed_by.or(Some(from)),
            (Peer::Client, Event::Data(piece)) => {
                let scan = || (Timestamp::now(), self.handshake.scan_client_message());
                self.from_client.get_or_insert_with(scan).1.push(piece);
            }
            (Peer::Server, Event::Data(piece)) => {
                let content_limit = || self.open.iter().find_map(|open| open.content_limit);
                let scan = || self.handshake.scan_server_message(content_limit());
                self.from_server
                    .get_or_insert_with(scan)
                    .push(piece, |_| ());
            }
            (Peer::Client, Event::EndOfMessage) => drop(self.end_client_message()),
            (Peer::Server, Event::EndOfMessage) => drop(self.end_server_message()),
        }
    }

    fn end_client_message(&mut self) -> Option<()> {
        let (time, mut body) = self.from_client.take()?;
        body.complete();
        let socket = self.handshake.endpoint.api.socket()?;
        let label = Label::of(&body.scan, socket)?;
        if socket.cues.contains(&label.kind) {
            self.cued = Some(time);
        }
        if socket.requests.contains(&label.kind) {
            self.begin(label.key, time, Some(body))?;
        }
        Some(())
    }

    fn end_server_message(&mut self) -> Option<()> {
        let mut message = self.from_server.take()?;
        message.end(true);
        let api = self.handshake.endpoint.api.clone();
        let socket = api.socket()?;
        let Label { kind, key, model } = Label::of(&message, socket)?;
        if let Some(model) = model {
            self.handshake.endpoint.set_model(model);
        }
        if socket.cues.contains(&kind) {
            self.cued = Some(Timestamp::now());
        }
        let is_refusal = socket.refusals.contains(&kind);
        let refused = || {
            self.open
                .iter()
                .position(|open| !open.has_started && (open.key == key || key.is_empty()))
        };
        let position = if let Some(position) = is_refusal.then(refused).flatten() {
            position
        } else if socket.starts.contains(&kind) {
            self.start_response(key)?
        } else {
            self.oldest(&key)
                .filter(|&found| self.open[found].has_started)?
        };
        let open = &mut self.open[position];
        if let Some(pending) = &open.pending {
            pending.message(message);
        }
        open.failed_at = is_refusal.then(Timestamp::now);
        if socket.ends.contains(&kind) || !open.has_started {
            self.open.remove(position).end(End::Complete);
        }
        Some(())
    }

    fn oldest(&self, key: &str) -> Option<usize> {
        self.open.iter().position(|open| open.key == key)
    }

    /// Returns the position of the response's exchange.
    fn start_response(&mut self, key: String) -> Option<usize> {
        // Exchanges with one key run in order. If an earlier one is still open, its last message was
        // unreadable.
        if let Some(position) = self
            .oldest(&key)
            .filter(|&found| self.open[found].has_started)
        {
            self.open.remove(position).end(End::Unseen);
        }
        let position = self.oldest(&key).or_else(|| {
            let time = self.cued.take().unwrap_or_else(Timestamp::now);
            self.begin(key, time, None)
        })?;
        self.open[position].has_started = true;
        Some(position)
    }

    fn begin(&mut self, key: String, time: Timestamp, body: Option<RequestBody>) -> Option<usize> {
        if self.open.len() == MAX_OPEN_EXCHANGES {
            return None;
        }
        let Handshake {
            tracer,
            head,
            endpoint,
            routes,
        } = &self.handshake;
        let mut head = head.clone();
        let route = (Route::Api(endpoint.clone()), routes.clone());
        let pending = tracer.start(&mut head, PendingRequest::new(time, Some(route), body));
        let span: SpanHandle = head.extensions.remove().unwrap_or_default();
        span.set_attribute("network.protocol.name", "websocket");
        span.set_fact("llm.request.stream", true);
        (self.describe)(&span);
        if let Some(pending) = &pending {
            pending.begin_messages(&self.response_head);
        }
        self.open.push(Open {
            key,
            pending,
            content_limit: span
                .content_limit()
                .filter(|_| endpoint.api.takes_content()),
            has_started: false,
            failed_at: None,
        });
        Some(self.open.len() - 1)
    }

    fn end_all(&mut self, end: End) {
        for open in self.open.drain(..) {
            open.end(end);
        }
    }
}

impl Open {
    fn end(self, end: End) {
        match (self.pending, self.failed_at) {
            (Some(pending), Some(time)) => pending.end_at(End::Complete, time),
            (Some(mut pending), None) => pending.end(end, None),
            (None, _) => {}
        }
    }
}

impl Handshake {
    fn scan_client_message(&self) -> RequestBody {
        let has_requests = (self.endpoint.api.socket()).is_some_and(|own| !own.requests.is_empty());
        let detail = Detail {
            content_limit: self.tracer.content_limit.filter(|_| has_requests),
            has_tensors: false,
        };
        let route = Route::Api(self.endpoint.clone());
        RequestBody::with_headers(
            &route,
            &self.routes,
            &HeaderMap::new(),
            detail,
            &self.tracer.limits,
        )
    }

    fn scan_server_message(&self, content_limit: Option<usize>) -> Scan {
        let declared = &self.endpoint.api.response.declared;
        // Like a request's body, a message is one JSON object.
        Scan::new(
            declared,
            &HeaderMap::new(),
            Role::Request,
            content_limit,
            &self.tracer.limits,
        )
    }
}

impl Label {
    fn of(message: &Scan, socket: &Socket) -> Option<Self> {
        let outline = String::from_utf8_lossy(&message.scanned().events.first()?.outline.json);
        let top = Object::parse(&outline)?;
        let text_at = |pointer: &String| {
            let mut names = pointer.split('/').skip(1);
            let first = top.get(names.next()?);
            let value: Json<'_> = names.fold(first, |json, name| json.object().get(name));
            value.text().map(String::from)
        };
        Some(Self {
            kind: text_at(&socket.kind)?,
            key: socket.keys.iter().find_map(text_at).unwrap_or_default(),
            model: socket.model.as_ref().and_then(text_at),
        })
    }
}
