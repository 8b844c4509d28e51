//! A request and its response, as the host has scanned them.

use std::ops::Range;

use super::json::{Document, Json};
use crate::bindings::spanloom::plugin::exchanges as raw;
use crate::bindings::spanloom::plugin::packed::{ListRange, TextRange};

/// A request and its response.
#[non_exhaustive]
pub struct Exchange<'a> {
    /// The index of the API in the list that [`Read::apis`](crate::Read::apis) returned.
    pub api: usize,
    /// The index of the route in that API's routes, or `None` for a path in `http.routes`.
    pub route: Option<usize>,
    /// The request path, without the query.
    pub path: &'a str,
    /// The part of the path that matched the route's `{model}` or `{id}`.
    pub parameter: Option<&'a str>,
    /// The HTTP status, or `None` if no response began.
    pub status: Option<u16>,
    /// Whether the outlines have content.
    pub has_content: bool,
    /// The request.
    pub request: Message<'a>,
    /// The response.
    pub response: Message<'a>,
}

/// A request or a response.
pub struct Message<'a> {
    exchange: &'a raw::Exchange,
    raw: &'a raw::Message,
    events: Vec<Event<'a>>,
}

/// A whole body, an element of a list, an event of a stream, or a folded run of similar events.
pub struct Event<'a> {
    exchange: &'a raw::Exchange,
    pub(super) position: u32,
    raw: &'a raw::Event,
    outline: Document<'a>,
}

fn text(exchange: &raw::Exchange, range: TextRange) -> &str {
    &exchange.text[range.start as usize..range.end as usize]
}

fn indices(range: ListRange) -> Range<usize> {
    range.start as usize..range.end as usize
}

impl<'a> Exchange<'a> {
    #[cfg_attr(
        not(target_arch = "wasm32"),
        allow(dead_code, reason = "only the host makes one")
    )]
    pub(crate) fn new(exchange: &'a raw::Exchange) -> Self {
        let event = |position: usize| Event {
            exchange,
            position: position as u32,
            raw: &exchange.events[position],
            outline: Document::new(text(exchange, exchange.events[position].outline)),
        };
        let message = |raw: &'a raw::Message| Message {
            exchange,
            raw,
            events: indices(raw.events).map(event).collect(),
        };
        Self {
            api: exchange.api as usize,
            route: exchange.route.map(|route| route as usize),
            path: text(exchange, exchange.path),
            parameter: Some(text(exchange, exchange.parameter)).filter(|text| !text.is_empty()),
            status: exchange.status,
            has_content: exchange.has_content,
            request: message(&exchange.request),
            response: message(&exchange.response),
        }
    }
}

impl<'a> Message<'a> {
    /// The value of a declared header. `name` is in lower case.
    pub fn header(&self, name: &str) -> Option<&'a str> {
        let mut headers = self.exchange.headers[indices(self.raw.headers)].iter();
        let header = headers.find(|header| text(self.exchange, header.name) == name)?;
        Some(text(self.exchange, header.value))
    }

    /// The outline of a whole body. It does not [exist](Json::exists) if the body was not read.
    pub fn json(&self) -> Json<'_> {
        self.events.first().map(Event::json).unwrap_or_default()
    }

    /// A whole body is one event, and a list has one for each element.
    pub fn events(&self) -> &[Event<'a>] {
        &self.events
    }

    /// Whether it is a stream.
    pub fn is_stream(&self) -> bool {
        self.raw.is_stream
    }

    /// Why some or all of the body was not read, such as `malformed` or `incomplete`.
    pub fn problem(&self) -> Option<&'a str> {
        Some(text(self.exchange, self.raw.problem)).filter(|text| !text.is_empty())
    }
}

impl<'a> Event<'a> {
    /// The event's outline. For an event that is not JSON, this is a JSON string.
    pub fn json(&self) -> Json<'_> {
        self.outline.root()
    }

    /// The event name from the stream's framing, or empty.
    pub fn name(&self) -> &'a str {
        text(self.exchange, self.raw.name)
    }

    /// Whether the stream's framing marks the event as an error.
    pub fn is_error(&self) -> bool {
        self.raw.is_error
    }

    /// How many stream events were folded into this one.
    pub fn count(&self) -> u32 {
        self.raw.count
    }

    /// The lengths or hashes measured at `pointer`, which must be spelled exactly as it was declared.
    pub fn measures(&self, pointer: &str) -> impl Iterator<Item = u64> {
        (self.exchange.measures[indices(self.raw.measures)].iter())
            .filter(move |measure| text(self.exchange, measure.pointer) == pointer)
            .map(|measure| measure.value)
    }
}
