//! Scans an HTTP body as it passes, and keeps only the outlines of its JSON.
//!
//! The bytes go through decompression, then a framing, then the JSON scanner. Only a stream's last few
//! events are ever copied, so memory does not grow with a body's size.

#[cfg(feature = "http")]
mod batch;
mod events;
mod objects;
mod payload;
#[cfg(feature = "http")]
mod scanner;
#[cfg(test)]
#[cfg(feature = "http")]
mod tests;

use std::sync::Arc;

pub(crate) use events::Event;
#[cfg(feature = "http")]
pub(crate) use scanner::{BodyScanner, Options, Role};

use super::Unread;
use super::json::{Allowance, Pointers};

/// What is wanted of one kind of body.
pub(crate) struct Declared {
    pub(crate) pointers: Arc<Pointers>,
    /// The events that are neither JSON nor content, such as `[DONE]`.
    pub(crate) markers: Vec<String>,
    pub(crate) non_json: NonJson,
}

/// What a successful response, or one of its events, is if it is not JSON.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum NonJson {
    Malformed,
    Text,
    Binary,
}

/// The result of scanning a body.
#[derive(Default)]
pub(crate) struct Scanned {
    /// In order. A whole body is one event, and a list has one for each element.
    pub(crate) events: Vec<Event>,
    /// The last value of each capture, by its number, as JSON.
    pub(crate) captured: Vec<(usize, Vec<u8>)>,
    /// Why some or all of it was not read.
    pub(crate) unread: Option<Unread>,
    pub(crate) is_stream: bool,
    /// Whether the body's last byte arrived.
    pub(crate) is_complete: bool,
    pub(crate) is_empty: bool,
    /// Some content was left out for want of room.
    pub(crate) is_truncated: bool,
    /// The memory allowance that `events` are charged to.
    allowance: Option<Allowance>,
}

impl Declared {
    /// For JSON with no markers.
    pub(crate) fn new(pointers: Pointers) -> Self {
        Self {
            pointers: Arc::new(pointers),
            markers: Vec::new(),
            non_json: NonJson::Malformed,
        }
    }
}

impl Scanned {
    pub(crate) fn capture(&self, number: usize) -> Option<&[u8]> {
        let found = self.captured.iter().find(|(own, _)| *own == number);
        found.map(|(_, json)| &json[..])
    }

    /// Charges the outlines to another budget, and discards them if that budget is full.
    pub(crate) fn move_to(&mut self, budget: &Arc<crate::support::budget::Budget>) {
        if self
            .allowance
            .as_mut()
            .is_some_and(|own| !own.move_to(budget))
        {
            self.events = Vec::new();
            self.unread = Some(super::OVER_BUDGET);
        }
    }
}
