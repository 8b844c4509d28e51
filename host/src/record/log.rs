//! What a request has recorded so far: a list of steps, and one buffer with all their text.

use super::value::{Given, Scalar};
use super::{SpanHandle, Timestamp, Value};
use crate::config;
use crate::model::{self, SpanContext, SpanId, SpanKind};
use crate::support::budget::Lease;
use crate::support::text;
use crate::tensor::Tensor;

/// Names and keys are cut to this many bytes.
pub(super) const MAX_NAME_BYTES: usize = 1024;
/// What a new log has room for.
const STEPS: usize = 32;
const TEXT_BYTES: usize = 512;
/// A log that has grown past this gives its memory back instead of keeping it for the next trace.
const MAX_KEPT_BYTES: usize = 16 << 10;

/// A log may weigh this much without drawing on the budget of all open traces.
const FREE_BYTES: usize = 4 << 10;
/// What is kept free, when that budget runs out, to record how a request ended.
const ENDING_BYTES: usize = 1 << 10;

/// Set in the span's index of a step that replaces no value which the program has recorded.
pub(super) const YIELDING: u32 = 1 << 31;

/// Work that a worker does on a span before the trace is decoded.
pub(super) type Deferred = Box<dyn FnOnce(&SpanHandle) + Send>;

/// A key that the host itself names. The second reference makes it one word.
pub(super) type Key = &'static &'static str;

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

#[derive(Clone, Copy)]
pub(super) enum Logged {
    Text(Text),
    Scalar(Scalar),
    /// The next of the log's `values`.
    Owned,
}

/// It owns nothing, so it is written straight into the log and never passes over the stack.
#[derive(Clone, Copy)]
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
    /// A fact that is no content.
    Known(Key, Logged),
    Event {
        name: Text,
        time: Timestamp,
    },
    Name(Text),
    Error(Text),
    /// The next of the log's `links`.
    Link,
    /// The next of the log's `tensors`.
    Tensor(Timestamp),
    /// A value was cut.
    Truncated,
}

/// The default has room for nothing.
#[derive(Default)]
pub(super) struct Log {
    /// Each step, with the index of its span (for a start, of the parent).
    pub(super) steps: Vec<(u32, Step)>,
    pub(super) text: String,
    pub(super) values: Vec<model::Value>,
    pub(super) links: Vec<SpanContext>,
    pub(super) tensors: Vec<Tensor>,
    pub(super) deferred: Vec<(u32, Deferred)>,
    /// Something was refused for lack of room.
    pub(super) overflowed: bool,
    /// The weight of all but the steps and the text.
    owned: usize,
    /// How many steps and bytes of text [`warm`](Self::warm) expects.
    last: (usize, usize),
    /// The weight that needs no more of the budget.
    allowed: usize,
    lease: Option<Lease>,
    max_trace: usize,
    pub(super) max_value: usize,
}

impl Text {
    pub(super) fn of(self, text: &str) -> &str {
        &text[self.0 as usize..self.1 as usize]
    }
}

impl Log {
    pub(super) fn new(limits: &config::Record, lease: Lease) -> Self {
        Self::with_limits(
            limits.max_trace_size.0,
            limits.max_value_size.0,
            Some(lease),
        )
    }

    fn with_limits(max_trace: usize, max_value: usize, lease: Option<Lease>) -> Self {
        Self {
            steps: Vec::with_capacity(STEPS),
            text: String::with_capacity(TEXT_BYTES),
            allowed: FREE_BYTES.min(max_trace),
            lease,
            max_trace,
            max_value,
            ..Self::default()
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
        let reserve = self.max_trace / 8;
        if self.weight() + reserve > self.max_trace {
            self.overflowed = true;
            return false;
        }
        self.has_room(reserve.min(ENDING_BYTES))
    }

    #[inline]
    pub(super) fn has_room(&mut self, bytes: usize) -> bool {
        let wanted = self.weight() + bytes;
        wanted <= self.allowed || self.allow(wanted)
    }

    /// Draws on the budget in doubling steps, as the buffers grow.
    #[cold]
    fn allow(&mut self, wanted: usize) -> bool {
        let next = wanted.next_power_of_two().min(self.max_trace);
        let more = next.saturating_sub(self.allowed);
        let fits = wanted <= next && self.lease.as_mut().is_some_and(|lease| lease.grow(more));
        match fits {
            true => self.allowed = next,
            false => self.overflowed = true,
        }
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

    pub(super) fn link(&mut self, span: u32, to: &SpanContext) {
        if self.has_room_to_grow() {
            self.owned += size_of_val(to) + to.tracestate().map_or(0, str::len);
            self.links.push(to.clone());
            self.push(span, Step::Link);
        }
    }

    /// Returns its index in `tensors`.
    pub(super) fn tensor(&mut self, span: u32, tensor: Tensor, time: Timestamp) -> Option<usize> {
        self.has_room_to_grow().then(|| {
            self.owned += size_of_val(&tensor) + tensor.weight();
            self.tensors.push(tensor);
            self.push(span, Step::Tensor(time));
            self.tensors.len() - 1
        })
    }

    #[inline]
    pub(super) fn name(&mut self, span: u32, name: &str) -> Text {
        self.store(span, name, MAX_NAME_BYTES)
    }

    #[inline]
    fn store(&mut self, span: u32, mut text: &str, max: usize) -> Text {
        if text.len() > max {
            text = self.cut(span, text, max);
        }
        let start = self.text.len() as u32;
        self.text.push_str(text);
        Text(start, self.text.len() as u32)
    }

    #[cold]
    fn cut<'a>(&mut self, span: u32, text: &'a str, max: usize) -> &'a str {
        self.push(span, Step::Truncated);
        text::head(text, max)
    }

    /// Each caller gives one kind of value, and keeps only the code for that.
    #[inline(always)]
    pub(super) fn set(
        &mut self,
        span: u32,
        place: Place,
        key: &str,
        value: Value<'_>,
        sensitive: bool,
    ) {
        let value = match value.0 {
            Given::Scalar(scalar) => self.has_room(0).then_some(Logged::Scalar(scalar)),
            Given::Text(text) => self.text_value(span, text),
            Given::Owned(value) => self.own(span, value),
        };
        let Some(value) = value else { return };
        let key = self.name(span, key);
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

    #[inline]
    pub(super) fn text_value(&mut self, span: u32, text: &str) -> Option<Logged> {
        (self.has_room(text.len().min(self.max_value)))
            .then(|| Logged::Text(self.store(span, text, self.max_value)))
    }

    fn own(&mut self, span: u32, mut value: model::Value) -> Option<Logged> {
        let weight = size_of_val(&value) + value.weight().min(self.max_value);
        if !self.has_room(weight) {
            return None;
        }
        if value.truncate(self.max_value) {
            // The copy leaves the whole value's capacity behind.
            value = value.clone();
            self.push(span, Step::Truncated);
        }
        self.owned += weight;
        self.values.push(value);
        Some(Logged::Owned)
    }

    /// Writes to the memory that the last trace took, which a worker's core has now. These cache
    /// misses overlap. Met one by one, each would stall the unlock that follows it.
    #[inline]
    pub(super) fn warm(&mut self) {
        const BLANK: &str = match str::from_utf8(&[0; TEXT_BYTES]) {
            Ok(blank) => blank,
            Err(_) => "",
        };
        for step in self.steps.spare_capacity_mut().iter_mut().take(self.last.0) {
            step.write((0, Step::Truncated));
        }
        self.text.push_str(&BLANK[..self.last.1]);
        self.text.clear();
    }

    pub(super) fn clear(&mut self) {
        if self.steps.is_empty() {
            return;
        }
        self.last = (self.steps.len().min(STEPS), self.text.len().min(TEXT_BYTES));
        let kept = self.steps.capacity() * size_of::<(u32, Step)>()
            + self.text.capacity()
            + self.values.capacity() * size_of::<model::Value>()
            + self.links.capacity() * size_of::<SpanContext>()
            + self.tensors.capacity() * size_of::<Tensor>();
        if let Some(lease) = self.lease.as_mut().filter(|_| self.allowed > FREE_BYTES) {
            lease.shrink_to(0);
            self.allowed = FREE_BYTES;
        }
        if kept > MAX_KEPT_BYTES {
            *self = Self::with_limits(self.max_trace, self.max_value, self.lease.take());
        }
        self.steps.clear();
        self.text.clear();
        self.values.clear();
        self.links.clear();
        self.tensors.clear();
        self.deferred.clear();
        self.overflowed = false;
        self.owned = 0;
    }
}
