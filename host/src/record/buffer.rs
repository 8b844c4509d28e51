//! What a request has recorded so far: a list of operations, and one buffer with all their text.

use super::value::{Kind, Repr, Scalar};
use super::{Scope, SpanHandle, Timestamp, Value, prefetch};
use crate::config;
use crate::model::tensor::Tensor;
use crate::model::{OwnedValue, SpanContext, SpanId, SpanKind, Text};
use crate::support::budget::Lease;
use crate::support::text;

/// Names and keys are truncated to this many bytes.
pub(super) const MAX_NAME_BYTES: usize = 1024;
/// What a new buffer has room for.
const OPS: usize = 48;
const TEXT_BYTES: usize = 512;
/// A buffer that has grown past this gives its memory back instead of keeping it for the next trace.
const MAX_KEPT_BYTES: usize = 16 << 10;

/// A buffer may use this many bytes without drawing on the budget shared by all open traces.
const FREE_BYTES: usize = 4 << 10;
/// Bytes reserved for recording how a request ended, in case the shared budget runs out.
const ENDING_BYTES: usize = 1 << 10;

/// Work that a worker does on a span before the trace is decoded.
pub(super) type Deferred = Box<dyn FnOnce(&SpanHandle) + Send>;

/// A key defined by the host. The double reference makes it a thin pointer.
pub(super) type StaticKey = &'static &'static str;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Target {
    Attribute,
    Fact,
    /// An attribute of the span's last event.
    Event,
    /// The span's last link.
    Link,
}

#[derive(Clone, Copy)]
pub(super) enum BufferedValue {
    Text(Packed<Text>),
    Scalar(Kind, Packed<u64>),
    /// The next of the buffer's `values`.
    Owned,
}

/// A value without alignment, so that an [`Op`] has no padding.
#[derive(Clone, Copy)]
#[repr(Rust, packed)]
pub(super) struct Packed<T: Copy>(pub(super) T);

/// One recorded operation. It is `Copy` and owns no memory, so it is written straight into the buffer
/// without a copy on the stack.
#[derive(Clone, Copy)]
pub(super) enum Op {
    /// A span's index is the number of starts before its own. Its [`Name`](Self::Name) follows.
    Start {
        id: Packed<SpanId>,
        kind: SpanKind,
        time: Packed<Timestamp>,
    },
    /// Precedes each start in a buffer that has been [split](super::parts). Gives the new span's index and
    /// its parent's id.
    Place(Packed<Option<SpanId>>),
    End(Packed<Timestamp>),
    Set {
        place: Target,
        key: Text,
        value: BufferedValue,
        sensitive: bool,
    },
    /// Sets a non-sensitive fact with a static key.
    Known(Packed<StaticKey>, BufferedValue),
    Event {
        name: Text,
        time: Packed<Timestamp>,
    },
    Name(Text),
    Error(Text),
    SensitiveError(Text),
    Ok,
    /// Takes the next of `scopes`.
    Scope,
    /// Another tracer writes on the span.
    Foreign,
    /// The next of the buffer's `links`.
    Link,
    /// The next of the buffer's `tensors`.
    Tensor(Packed<Timestamp>),
    /// When the GPU began the span's work.
    #[cfg(feature = "cuda")]
    DeviceStart(Packed<Timestamp>),
    /// A value was truncated.
    Truncated,
}

// Keep operations small: most of a buffer's cost is moving its cache lines to a worker's core and back.
const _: () = assert!(size_of::<(u32, Op)>() <= 24);

/// The operations and data recorded for one trace. Writes beyond the size limit or the shared budget are
/// refused and set `overflowed`. The default buffer refuses everything.
#[derive(Default)]
pub(super) struct TraceBuffer {
    /// Each operation, with the index of its span (for a start, of the parent).
    pub(super) ops: Vec<(u32, Op)>,
    pub(super) text: String,
    pub(super) values: Vec<OwnedValue>,
    pub(super) links: Vec<SpanContext>,
    pub(super) scopes: Vec<Scope>,
    /// Each tensor has a number that stays the same when the buffer is split.
    pub(super) tensors: Vec<(u32, Tensor)>,
    pub(super) next_tensor: u32,
    /// Indices of the spans that wait for a GPU, with one entry per pending result.
    pub(super) awaiting: Vec<u32>,
    /// Some of the trace's spans are in other buffers.
    pub(super) is_split: bool,
    /// When the buffer reaches this size, its ended spans are split off and queued.
    pub(super) split_at: usize,
    pub(super) deferred: Vec<(u32, Deferred)>,
    /// Something was refused for lack of room.
    pub(super) overflowed: bool,
    /// There was no room to mark a span as foreign, so every span must be treated as foreign.
    pub(super) lost_foreign_mark: bool,
    /// Bytes used by everything except `ops` and `text`.
    pub(super) owned: usize,
    /// How many operations and bytes of text the last trace had.
    last: (usize, usize),
    /// The size that the buffer can reach without taking more from the budget.
    allowed: usize,
    lease: Option<Lease>,
    pub(super) max_trace: usize,
    pub(super) max_value: usize,
}

impl From<Scalar> for BufferedValue {
    #[inline]
    fn from(Scalar(kind, bits): Scalar) -> Self {
        Self::Scalar(kind, Packed(bits))
    }
}

impl TraceBuffer {
    pub(super) fn new(limits: &config::Record, lease: Lease) -> Self {
        Self::with_limits(
            limits.max_trace_size.0,
            limits.max_value_size.0,
            Some(lease),
        )
    }

    fn with_limits(max_trace: usize, max_value: usize, lease: Option<Lease>) -> Self {
        Self {
            ops: Vec::with_capacity(OPS),
            text: String::with_capacity(TEXT_BYTES),
            allowed: FREE_BYTES.min(max_trace),
            split_at: max_trace / 2,
            lease,
            max_trace,
            max_value,
            ..Self::default()
        }
    }

    #[inline]
    pub(super) fn weight(&self) -> usize {
        self.ops.len() * size_of::<(u32, Op)>() + self.text.len() + self.owned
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
    pub(super) fn push(&mut self, span: u32, op: Op) {
        self.ops.push((span, op));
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
            self.push(span, Op::Link);
        }
    }

    pub(super) fn scope(&mut self, span: u32, scope: &Scope) {
        if self.has_room_to_grow() {
            self.owned += size_of_val(scope);
            self.scopes.push(scope.clone());
            self.push(span, Op::Scope);
        } else {
            self.mark_foreign(span);
        }
    }

    pub(super) fn mark_foreign(&mut self, span: u32) {
        if self.has_room(0) {
            self.push(span, Op::Foreign);
        } else {
            self.lost_foreign_mark = true;
        }
    }

    /// Adds a tensor and returns its number, or `None` if there is no room.
    pub(super) fn tensor(&mut self, span: u32, tensor: Tensor, time: Timestamp) -> Option<u32> {
        self.has_room_to_grow().then(|| {
            let number = self.next_tensor;
            self.next_tensor += 1;
            self.owned += size_of_val(&tensor) + crate::model::tensor_weight(&tensor);
            self.tensors.push((number, tensor));
            self.push(span, Op::Tensor(Packed(time)));
            number
        })
    }

    #[inline]
    pub(super) fn name(&mut self, span: u32, name: &str) -> Text {
        self.store(span, name, MAX_NAME_BYTES)
    }

    #[inline]
    fn store(&mut self, span: u32, mut text: &str, max: usize) -> Text {
        if text.len() > max {
            text = self.truncate(span, text, max);
        }
        Text::push(&mut self.text, text)
    }

    #[cold]
    fn truncate<'a>(&mut self, span: u32, text: &'a str, max: usize) -> &'a str {
        self.push(span, Op::Truncated);
        text::head(text, max)
    }

    /// Inlined so that each caller, which passes one kind of value, keeps only that branch.
    #[inline(always)]
    pub(super) fn set(
        &mut self,
        span: u32,
        place: Target,
        key: &str,
        value: Value<'_>,
        sensitive: bool,
    ) {
        let value = match value.0 {
            Repr::Scalar(scalar) => self.has_room(0).then_some(scalar.into()),
            Repr::Text(text) => self.text_value(span, text),
            Repr::Owned(value) => self.own(span, value),
        };
        let Some(value) = value else { return };
        let key = self.name(span, key);
        self.push(
            span,
            Op::Set {
                place,
                key,
                value,
                sensitive,
            },
        );
    }

    #[inline]
    pub(super) fn text_value(&mut self, span: u32, text: &str) -> Option<BufferedValue> {
        (self.has_room(text.len().min(self.max_value)))
            .then(|| BufferedValue::Text(Packed(self.store(span, text, self.max_value))))
    }

    fn own(&mut self, span: u32, mut value: OwnedValue) -> Option<BufferedValue> {
        let weight = size_of_val(&value) + value.weight().min(self.max_value);
        if !self.has_room(weight) {
            return None;
        }
        if value.truncate(self.max_value) {
            // Clone to release the capacity of the untruncated value.
            value = value.clone();
            self.push(span, Op::Truncated);
        }
        self.owned += weight;
        self.values.push(value);
        Some(BufferedValue::Owned)
    }

    /// Prefetches as many bytes as the previous trace used.
    #[inline]
    pub(super) fn prefetch_room(&self) {
        prefetch::for_writing(self.ops.as_ptr(), self.last.0);
        prefetch::for_writing(self.text.as_ptr(), self.last.1);
    }

    /// Prefetches the first operations and text in the buffer.
    pub(super) fn prefetch_contents(&self) {
        prefetch::for_writing(self.ops.as_ptr(), self.ops.len().min(OPS));
        prefetch::for_writing(self.text.as_ptr(), self.text.len().min(TEXT_BYTES));
    }

    pub(super) fn clear(&mut self) {
        if self.ops.is_empty() {
            return;
        }
        self.last = (self.ops.len().min(OPS), self.text.len().min(TEXT_BYTES));
        let kept = self.ops.capacity() * size_of::<(u32, Op)>()
            + self.text.capacity()
            + self.values.capacity() * size_of::<OwnedValue>()
            + self.links.capacity() * size_of::<SpanContext>()
            + self.scopes.capacity() * size_of::<Scope>()
            + self.tensors.capacity() * size_of::<Tensor>();
        if let Some(lease) = self.lease.as_mut().filter(|_| self.allowed > FREE_BYTES) {
            lease.shrink_to(0);
            self.allowed = FREE_BYTES;
        }
        if kept > MAX_KEPT_BYTES {
            *self = Self::with_limits(self.max_trace, self.max_value, self.lease.take());
        }
        self.ops.clear();
        self.text.clear();
        self.values.clear();
        self.links.clear();
        self.scopes.clear();
        self.tensors.clear();
        self.next_tensor = 0;
        self.awaiting.clear();
        self.is_split = false;
        self.split_at = self.max_trace / 2;
        self.deferred.clear();
        self.overflowed = false;
        self.lost_foreign_mark = false;
        self.owned = 0;
    }
}
