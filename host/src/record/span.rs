//! What can be recorded on a span.

use std::fmt;
use std::ops::Deref;
use std::sync::Arc;

use super::buffer::{Op, Packed, Target, TraceBuffer};
use super::intake::Direction;
use super::slot::Slot;
use super::{InFlightGuard, Recorder, Timestamp, Value};
use crate::config::Level;
use crate::model::{SamplingDecision, SpanContext, SpanId};
use crate::support::fork::Process;

/// A span that ends when it is dropped. It derefs to a [`SpanHandle`], which does the recording.
///
/// It can move to another thread and outlive its parent: the trace is complete when its last span
/// has ended. A span that is dropped by a panic ends with an error.
#[must_use = "a span ends when it is dropped"]
pub struct Span(pub(super) SpanHandle, pub(super) Option<InFlightGuard>);

/// Records on a span without keeping it open. Cloning it is cheap.
///
/// No method blocks, does I/O or fails. On a span that is not recorded, and once the trace is
/// complete, they do nothing.
#[derive(Clone, Default)]
pub struct SpanHandle {
    pub(super) context: Option<SpanContext>,
    pub(super) live: Option<Recording>,
}

#[derive(Clone)]
pub(super) struct Recording {
    pub(super) slot: Arc<Slot>,
    pub(super) generation: u64,
    pub(super) process: Process,
    pub(super) index: u32,
    pub(super) id: SpanId,
    /// The span itself is left out. `index` and `id` are those of its nearest recorded ancestor.
    pub(super) skipped: bool,
    /// Whether the span is a stage or is inside one.
    pub(super) in_stage: bool,
    pub(super) level: Level,
    pub(super) detail: u8,
    pub(super) content: bool,
    /// Tensors keep no data.
    pub(super) statistics_only: bool,
    /// The request is measured but not traced, so its context is propagated unchanged.
    pub(super) measured_only: bool,
}

impl Recording {
    /// Creates the recording of a trace's first span.
    #[inline]
    pub(super) fn new(
        slot: Arc<Slot>,
        generation: u64,
        id: SpanId,
        sampling: &SamplingDecision,
        detail: u8,
        recorder: &Recorder,
    ) -> Self {
        Self {
            slot,
            generation,
            process: recorder.process,
            index: 0,
            id,
            skipped: false,
            in_stage: false,
            statistics_only: false,
            level: sampling.level,
            detail,
            content: recorder.limits.content && !sampling.measured_only,
            measured_only: sampling.measured_only,
        }
    }
}

impl Span {
    /// Ends the span now, as dropping it does.
    #[inline]
    pub fn end(self) {}

    /// Ends the span at the given time.
    pub fn end_at(mut self, time: impl Into<Timestamp>) {
        if let Some(live) = self.0.live.take() {
            end(&live, time.into());
        }
    }

    /// Separate from `drop`, so that only the check for an unrecorded span is inlined.
    fn end_now(&self) {
        if std::thread::panicking() {
            self.record_error("panic", "the thread panicked");
        }
        if let Some(live) = &self.0.live {
            end(live, Timestamp::now());
        }
    }

    /// Whether it counts as a request in flight for its [model](super::RequestBuilder::model). If so,
    /// hold it until the request ends, even if it is not recorded.
    pub fn is_in_flight(&self) -> bool {
        self.1.is_some()
    }

    /// A handle that can be cloned and stored.
    pub fn handle(&self) -> SpanHandle {
        self.0.clone()
    }
}

#[inline]
fn end(live: &Recording, time: Timestamp) {
    if !live.process.is_current() {
        return;
    }
    let mut state = live.slot.state.lock();
    if state.generation != live.generation {
        return;
    }
    if !live.skipped {
        state.buffer.push(live.index, Op::End(Packed(time)));
    }
    state.open -= 1;
    state.has_news = true;
    if state.sealed {
        return;
    }
    if state.open == 0 {
        let sealed = state.seal();
        drop(state);
        live.slot.intake.submit(live.slot.clone(), sealed);
    } else if state.buffer.weight() > state.buffer.split_at {
        live.slot.pass_on_ended_spans(state);
    }
}

impl Drop for Span {
    #[inline]
    fn drop(&mut self) {
        if self.0.live.is_some() {
            self.end_now();
        }
    }
}

impl fmt::Debug for Span {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Span").field(&self.0).finish()
    }
}

impl Deref for Span {
    type Target = SpanHandle;

    #[inline]
    fn deref(&self) -> &SpanHandle {
        &self.0
    }
}

impl SpanHandle {
    /// Whether this span is recorded. Ask before doing work only to record its result. While
    /// metrics are on, that includes the spans of requests that are not sampled.
    #[inline]
    pub fn is_recording(&self) -> bool {
        self.recording().is_some()
    }

    /// Whether this span is recorded, and content with it (`record.content`).
    #[inline]
    pub fn records_content(&self) -> bool {
        self.recording().is_some_and(|live| live.content)
    }

    /// What to send to another process, so that its spans hang under this one.
    ///
    /// A span that is not recorded passes on the context that it was given. There is none only if
    /// the request brought none and tracing is off.
    pub fn context(&self) -> Option<&SpanContext> {
        self.context.as_ref()
    }

    /// Whether this span's trace accepts no more spans, because it is complete or belongs to the parent of
    /// this forked process. Record later work as a new request, with this span's context as its parent.
    pub fn is_trace_closed(&self) -> bool {
        self.live.as_ref().is_some_and(|live| {
            !live.process.is_current() || live.slot.state.lock().generation != live.generation
        })
    }

    /// Renames the span. Plugins may rename it again.
    pub fn set_name(&self, name: &str) {
        self.write(|buffer, span| {
            if buffer.has_room(0) {
                let name = buffer.name(span, name);
                buffer.push(span, Op::Name(name));
            }
        });
    }

    /// Sets an attribute, which is exported as it is.
    #[inline]
    pub fn set_attribute<'v>(&self, key: &str, value: impl Into<Value<'v>>) {
        self.set(Target::Attribute, key, value, false);
    }

    /// Sets a fact, which plugins can read and which is not exported.
    #[inline]
    pub fn set_fact<'v>(&self, key: &str, value: impl Into<Value<'v>>) {
        self.set(Target::Fact, key, value, false);
    }

    /// Sets a fact that holds content. It is recorded only if `record.content` is on, and only
    /// plugins granted content can read it.
    pub fn set_content_fact<'v>(&self, key: &str, value: impl Into<Value<'v>>) {
        if self.records_content() {
            self.set(Target::Fact, key, value, true);
        }
    }

    /// Adds an event that happens now.
    #[inline]
    pub fn add_event(&self, name: &str) {
        if self.is_recording() {
            self.add_event_now(name);
        }
    }

    fn add_event_now(&self, name: &str) {
        self.add_event_at(name, Timestamp::now(), []);
    }

    /// Adds an event with a time, and with attributes in an array, a slice or a `Vec`.
    ///
    /// ```
    /// # use spanloom::{SpanHandle, Timestamp};
    /// # let span = SpanHandle::default();
    /// span.add_event_at("retry", Timestamp::now(), [("attempt", 2.into())]);
    /// ```
    #[inline]
    pub fn add_event_at<'v>(
        &self,
        name: &str,
        time: impl Into<Timestamp>,
        attributes: impl AsRef<[(&'v str, Value<'v>)]>,
    ) {
        if !self.is_recording() {
            return;
        }
        let (time, attributes) = (Packed(time.into()), attributes.as_ref());
        self.write(|buffer, span| {
            if buffer.has_room_to_grow() {
                let name = buffer.name(span, name);
                buffer.push(span, Op::Event { name, time });
                for (key, value) in attributes {
                    buffer.set(span, Target::Event, key, value.clone(), false);
                }
            }
        });
    }

    /// Links the span to another one, of any trace.
    pub fn add_link(&self, context: &SpanContext) {
        self.write(|buffer, span| buffer.link(span, context));
    }

    /// Marks the span as failed, with an `exception` event.
    ///
    /// `kind` becomes `error.type`, so it should be one of few values, such as `timeout`.
    /// `message` is exported: for text that may echo a prompt, use
    /// [`record_upstream_error`](Self::record_upstream_error).
    pub fn record_error(&self, kind: &str, message: &str) {
        self.fail(kind, message, None, None);
    }

    /// Like [`record_error`](Self::record_error), for a message that another server wrote. The
    /// message is content, so it is recorded only if `record.content` is on.
    pub fn record_upstream_error(&self, kind: &str, message: &str) {
        self.fail(kind, kind, Some(message), None);
    }

    /// Records an error. `summary` is written by the host or the caller. `content` is third-party text,
    /// which is recorded only if content is on.
    pub(crate) fn fail(
        &self,
        kind: &str,
        summary: &str,
        content: Option<&str>,
        time: Option<Timestamp>,
    ) {
        let content = content.filter(|_| self.records_content());
        self.write(|buffer, span| {
            if !buffer.has_room(0) {
                return;
            }
            let (status, name) = (buffer.name(span, summary), buffer.name(span, "exception"));
            buffer.push(span, Op::Error(status));
            buffer.set(span, Target::Attribute, "error.type", kind.into(), false);
            let time = Packed(time.unwrap_or_else(Timestamp::now));
            buffer.push(span, Op::Event { name, time });
            buffer.set(span, Target::Event, "exception.type", kind.into(), false);
            let message = content.unwrap_or(summary).into();
            buffer.set(
                span,
                Target::Event,
                "exception.message",
                message,
                content.is_some(),
            );
        });
    }

    /// Leaves `work` to a worker, which runs it once the trace is complete. It does not replace
    /// what was recorded before. The caller bounds the memory that `work` holds.
    pub(crate) fn defer(&self, work: impl FnOnce(&SpanHandle) + Send + 'static) {
        if self.is_recording() {
            let work = Box::new(work);
            self.write(|buffer, span| buffer.defer(span, work));
        }
    }

    /// Asks a worker to run `work` while the trace is still open, which may never happen.
    pub(crate) fn run_early(&self, work: impl FnOnce() + Send + 'static) {
        if let Some(live) = self.recording() {
            live.slot.intake.run_early(Box::new(work));
        }
    }

    /// Counts a request whose usage was lost: its reader failed, or its response could not be read.
    pub(crate) fn count_unmeasured(&self) {
        if let Some(live) = self.recording() {
            live.slot.intake.counters.unread_usage.increment();
        }
    }

    /// Discards this span's whole trace, so that no plugin, metric or output receives it.
    pub(crate) fn discard_trace(&self) {
        let Some(live) = self.recording() else { return };
        let mut state = live.slot.state.lock();
        if state.generation == live.generation
            && let Some(header) = &mut state.header
        {
            header.is_discarded = true;
        }
    }

    pub(crate) fn is_measured_only(&self) -> bool {
        self.live.as_ref().is_some_and(|live| live.measured_only)
    }

    /// Whether what is recorded now still reaches the trace.
    pub(crate) fn is_open(&self) -> bool {
        self.write(|_, _| ()).is_some()
    }

    /// Records on the span why a body was not fully read, and counts the reason.
    pub(crate) fn mark_unread(&self, body: Direction, reason: &'static str) {
        if let Some(live) = self.recording() {
            live.slot.intake.counters.unread[body as usize].increment(reason);
            let key = match body {
                Direction::Request => "spanloom.request_body",
                Direction::Response => "spanloom.response_body",
            };
            self.set_attribute(key, reason);
        }
    }

    /// Records nothing, and passes `context` on.
    #[inline]
    pub(crate) fn passing(context: Option<SpanContext>) -> Self {
        Self {
            context,
            live: None,
        }
    }

    /// Whether this span has an error status. It scans the whole buffer, so call it only in deferred work.
    pub(crate) fn has_failed(&self) -> bool {
        let failed = |buffer: &mut TraceBuffer, span| {
            (buffer.ops.iter()).any(|op| matches!(op, (of, Op::Error(_)) if *of == span))
        };
        self.write(failed).unwrap_or(false)
    }

    pub(crate) fn mark_truncated(&self) {
        self.write(|buffer, span| {
            if buffer.has_room(0) {
                buffer.push(span, Op::Truncated);
            }
        });
    }
}

impl fmt::Debug for SpanHandle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        (f.debug_struct("SpanHandle"))
            .field("context", &self.context)
            .field("recording", &self.is_recording())
            .finish()
    }
}
