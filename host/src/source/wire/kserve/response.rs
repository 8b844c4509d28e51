//! A response as it passes: a copy of a whole one, or the outlines of Triton's `generate_stream`.

use std::sync::{Arc, LazyLock};

use http::header::CONTENT_TYPE;
use http::response;

use super::{Call, Message, Payload};
use crate::codec::MALFORMED;
use crate::codec::body::{Declared, Role, Scanned};
use crate::codec::json::view::Object;
use crate::codec::json::{Pointer, Pointers, Use};
use crate::source::wire::scan::Scan;
use crate::source::wire::{Capture, Limits};

static EVENT: LazyLock<Arc<Declared>> = LazyLock::new(|| {
    let fields =
        ["/model_version", "/error"].map(|pointer| (Pointer::literal(pointer), Use::Scalar));
    Arc::new(Declared::new(
        Pointers::new(&fields).expect("two pointers are within the limit"),
    ))
});

pub(in crate::source::wire) enum Response {
    Whole(Payload),
    Streamed(Scan),
}

impl Response {
    /// `has_tensors` says whether their data is wanted.
    pub(in crate::source::wire) fn new(
        call: &Call,
        head: &response::Parts,
        has_tensors: bool,
        limits: &Limits,
    ) -> Self {
        let content_type = head
            .headers
            .get(CONTENT_TYPE)
            .map_or(&[][..], |value| value.as_bytes());
        if !head.status.is_success() {
            // An error page is not in the route's own framing.
            Self::Whole(Payload::plain(Capture::new(&head.headers, limits)))
        } else if content_type
            .to_ascii_lowercase()
            .starts_with(b"text/event-stream")
        {
            let role = Role::Response {
                status: head.status,
                is_streamed: true,
            };
            Self::Streamed(Scan::new(&EVENT, &head.headers, role, None, limits))
        } else {
            Self::Whole(call.payload(&head.headers, limits, has_tensors))
        }
    }

    pub(in crate::source::wire) fn push(&mut self, chunk: &[u8]) {
        match self {
            Self::Whole(payload) => payload.capture.push(chunk),
            Self::Streamed(scan) => scan.push(chunk, |_| ()),
        }
    }

    pub(in crate::source::wire) fn end(&mut self, is_complete: bool) {
        match self {
            Self::Whole(payload) if is_complete => payload.capture.complete(),
            Self::Whole(_) => {}
            Self::Streamed(scan) => scan.end(is_complete),
        }
    }
}

pub(super) fn message_of_stream(stream: &Scanned) -> Message<'static> {
    let first = |name| {
        stream.events.iter().find_map(|event| {
            let outline = String::from_utf8_lossy(&event.outline.json);
            Some(Object::parse(&outline)?.get(name).text()?.into_owned())
        })
    };
    Message {
        version: first("model_version").unwrap_or_default(),
        error: first("error"),
        unread: stream.unread.filter(|&why| why != MALFORMED),
        ..Message::default()
    }
}
