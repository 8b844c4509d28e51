//! What a request has recorded so far: a list of steps, and one buffer with all their text.

use super::value::Given;
use super::{SpanHandle, Timestamp, Value};
use crate::model::{self, SpanContext, SpanId, SpanKind};
use crate::support::text;
use crate::tensor::Tensor;

/// Names and keys are cut to this many bytes.
pub(super) const MAX_NAME_BYTES: usize = 1024;
/// A log that has grown past this gives its memory back instead of keeping it for the next trace.
const MAX_KEPT_BYTES: usize = 16 << 10;

/// Work that a worker does on a span before the trace is decoded.
pub(super) type Deferred = Box<dyn FnOnce(&SpanHandle) + Send>;

/// A range of the log's text.
#[derive(Clone, Copy)]
pub(super) struct Text(u32, u32);

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Place {
    Attribute,
    Fact,
    /// An attribute of the span's last event.
    Event,
}

pub(super) enum Logged {
    Text(Text),
    Time(Timestamp),
    Owned(model::Value),
}

pub(super) enum Step {
    /// A span's index is the number of starts before its own.
    Start {
        id: SpanId,
        name: Text,
        kind: SpanKind,
        time: Timestamp,
    },
    End(Timestamp),
    Set {
        place: Place,
        key: Text,
        value: Logged,
        sensitive: bool,
    },
    Event {
        name: Text,
        time: Timestamp,
    },
    Name(Text),
    Error(Text),
    Link(Box<SpanContext>),
    Tensor(Box<Tensor>, Timestamp),
    /// A value was cut.
    Truncated,
}

pub(super) struct Log {
    /// Each step, with the index of its span (for a start, of the parent).
    pub(super) steps: Vec<(u32, Step)>,
    pub(super) text: String,
    pub(super) deferred: Vec<(u32, Deferred)>,
    /// Something was refused for lack of room.
    pub(super) overflowed: bool,
    /// The weight of the values that steps own.
    owned: usize,
    max_trace: usize,
    pub(super) max_value: usize,
}

impl Text {
    pub(super) fn of(self, text: &str) -> &str {
        &text[self.0 as usize..self.1 as usize]
    }
}

impl Log {
    pub(super) fn new(max_trace: usize, max_value: usize) -> Self {
        Self {
            steps: Vec::with_capacity(32),
            text: String::with_capacity(512),
            deferred: Vec::new(),
            overflowed: false,
            owned: 0,
            max_trace,
            max_value,
        }
    }

    #[inline]
    pub(super) fn weight(&self) -> usize {
        self.steps.len() * size_of::<(u32, Step)>() + self.text.len() + self.owned
    }

    /// Whether there is room for one more span, event, link or tensor. These stop short of the
    /// limit, so that a request that floods its trace can still record how it ended.
    #[inline]
    pub(super) fn has_room_to_grow(&mut self) -> bool {
        self.has_room(self.max_trace / 8)
    }

    #[inline]
    pub(super) fn has_room(&mut self, bytes: usize) -> bool {
        let fits = self.weight() + bytes <= self.max_trace;
        self.overflowed |= !fits;
        fits
    }

    #[inline]
    pub(super) fn push(&mut self, span: u32, step: Step) {
        self.steps.push((span, step));
    }

    pub(super) fn defer(&mut self, span: u32, work: Deferred) {
        if self.has_room_to_grow() {
            self.owned += size_of_val(&*work);
            self.deferred.push((span, work));
        }
    }

    /// For a step that owns `bytes` on the heap.
    pub(super) fn push_heavy(&mut self, span: u32, step: Step, bytes: usize) {
        self.owned += bytes;
        self.push(span, step);
    }

    #[inline]
    pub(super) fn name(&mut self, span: u32, name: &str) -> Text {
        self.store(span, name, MAX_NAME_BYTES)
    }

    #[inline]
    fn store(&mut self, span: u32, mut text: &str, max: usize) -> Text {
        if text.len() > max {
            text = text::head(text, max);
            self.push(span, Step::Truncated);
        }
        let start = self.text.len() as u32;
        self.text.push_str(text);
        Text(start, self.text.len() as u32)
    }

    #[inline]
    pub(super) fn set(
        &mut self,
        span: u32,
        place: Place,
        key: &str,
        value: Value<'_>,
        sensitive: bool,
    ) {
        let weight = match &value.0 {
            Given::Text(text) => text.len(),
            Given::Time(_) => 0,
            Given::Owned(value) => value.weight(),
        };
        if !self.has_room(weight.min(self.max_value)) {
            return;
        }
        let key = self.name(span, key);
        let value = match value.0 {
            Given::Text(text) => Logged::Text(self.store(span, text, self.max_value)),
            Given::Time(time) => Logged::Time(time),
            Given::Owned(mut value) => {
                if weight > self.max_value {
                    // The copy leaves the whole value's capacity behind.
                    value.truncate(self.max_value);
                    value = value.clone();
                    self.push(span, Step::Truncated);
                }
                self.owned += weight.min(self.max_value);
                Logged::Owned(value)
            }
        };
        self.push(
            span,
            Step::Set {
                place,
                key,
                value,
                sensitive,
            },
        );
    }

    pub(super) fn clear(&mut self) {
        if self.steps.capacity() * size_of::<(u32, Step)>() + self.text.capacity() > MAX_KEPT_BYTES
        {
            *self = Self::new(self.max_trace, self.max_value);
        }
        self.steps.clear();
        self.text.clear();
        self.deferred.clear();
        self.overflowed = false;
        self.owned = 0;
    }
}
