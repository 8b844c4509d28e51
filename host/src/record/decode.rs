//! Turns a sealed buffer into a trace, on a worker.

use std::collections::HashMap;
use std::sync::Arc;
use std::vec::Drain;

use super::buffer::{BufferedValue, Op, Packed, Target, TraceBuffer};
use super::clock::Anchor;
use super::slot::{Header, Slot};
use super::span::{Recording, SpanHandle};
use super::value::Kind;
use super::{Recorder, Scope, Timestamp};
use crate::config::Level;
use crate::model::tensor::Tensor;
use crate::model::{
    ERROR_TEXTS, Key, OwnedValue, Place, SPLIT, SpanContext, SpanId, StatusCode, Text, Trace, mark,
};

/// The end time of a span that has not ended. No real timestamp is this large.
const NOT_ENDED: u64 = u64::MAX;
const NO_PARENT: u32 = u32::MAX;

/// Decodes `slot` into `trace`, replacing its contents. Returns `None` only after a panic, and the slot is
/// still reusable then.
pub(super) fn decode(slot: &Arc<Slot>, recorder: &Recorder, trace: &mut Trace) -> Option<()> {
    let recorded_ops = run_deferred(slot, recorder);
    let mut state = slot.state.lock();
    let header = state.header.take()?;
    // Decode outside the lock: a stale handle takes the lock to check the generation, and must not block.
    let mut buffer = std::mem::take(&mut state.buffer);
    drop(state);
    let read = || read(&mut buffer, header, recorded_ops, recorder, trace);
    let result = recorder.intake.contain(read);
    buffer.clear();
    slot.state.lock().buffer = buffer;
    result
}

fn read(
    buffer: &mut TraceBuffer,
    header: Header,
    recorded_ops: usize,
    recorder: &Recorder,
    trace: &mut Trace,
) {
    buffer.prefetch_contents();
    let anchor = Anchor::now();
    trace.clear();
    // Copy the text first, so that the operations' text ranges are valid in the trace too.
    trace.store(&buffer.text);
    let mut decoder = Decoder {
        trace,
        text: &buffer.text,
        values: buffer.values.drain(..),
        links: buffer.links.drain(..),
        has_scopes: !buffer.scopes.is_empty(),
        scopes: buffer.scopes.drain(..),
        tensors: buffer.tensors.drain(..),
        indices: HashMap::new(),
        place: None,
        foreign_spans: Vec::new(),
        header: &header,
        recorder,
        anchor: &anchor,
    };
    for (number, &(span, op)) in buffer.ops.iter().enumerate() {
        let index = if buffer.is_split {
            decoder.index_of(span, op)
        } else {
            Some(span)
        };
        match index {
            Some(index) => decoder.apply(index, op, number < recorded_ops),
            None => decoder.skip(op),
        }
    }
    let mut foreign_spans = std::mem::take(&mut decoder.foreign_spans);
    drop(decoder);
    if buffer.lost_foreign_mark {
        foreign_spans.extend(0..trace.span_count());
    }
    foreign_spans.sort_unstable();
    foreign_spans.dedup();
    for span in foreign_spans {
        trace.mark_foreign(span);
    }

    // Deferred work may add an input after the outputs.
    trace.sort_tensors();
    let sealed_at = (header.sealed_early).map_or(anchor.nanos(), |(_, time)| anchor.nanos_of(time));
    for index in 0..trace.span_count() {
        let span = trace.span_mut(index);
        if span.end == NOT_ENDED {
            span.end = sealed_at.max(span.start);
            trace.attributes_mut(index).set(mark::UNFINISHED, true);
        }
    }
    if !header.sampling.level.contains(Level::TIMESTAMPS) {
        trace.facts_mut(0).set("sampling.timestamps", false);
    }
    trace.id = header.context.trace_id;
    trace.wall_offset = anchor.wall_offset;
    trace.sampling = header.sampling;
    trace.discarded = header.is_discarded;
    let sealed_early = header.sealed_early.map(|(reason, _)| reason);
    if let Some(reason) = sealed_early.or(buffer.overflowed.then_some("size")) {
        trace.mark_partial(reason);
    } else if buffer.is_split {
        trace.partial = Some(SPLIT);
    }
}

/// Runs the deferred work, and returns how many operations the buffer had before that.
fn run_deferred(slot: &Arc<Slot>, recorder: &Recorder) -> usize {
    let mut state = slot.state.lock();
    let ops = state.buffer.ops.len();
    let deferred = std::mem::take(&mut state.buffer.deferred);
    let Some(header) = state.header.as_ref().filter(|_| !deferred.is_empty()) else {
        return ops;
    };
    let mut handle = SpanHandle {
        context: Some(header.context.clone()),
        live: Some(Recording::new(
            slot.clone(),
            state.generation,
            header.context.span_id,
            &header.sampling,
            u8::MAX,
            recorder,
        )),
    };
    drop(state);
    for (span, work) in deferred {
        if let Some(live) = &mut handle.live {
            live.index = span;
        }
        // Deferred work parses untrusted bodies. A panic in it loses some facts, but not the trace.
        if recorder.intake.contain(|| work(&handle)).is_none() {
            handle.mark_truncated();
        }
    }
    ops
}

struct Decoder<'a> {
    trace: &'a mut Trace,
    text: &'a str,
    values: Drain<'a, OwnedValue>,
    links: Drain<'a, SpanContext>,
    has_scopes: bool,
    scopes: Drain<'a, Scope>,
    tensors: Drain<'a, (u32, Tensor)>,
    /// For a split trace, maps each span's original index to its index in this part.
    indices: HashMap<u32, u32>,
    /// The span index and parent id from the last [`Op::Place`].
    place: Option<(u32, Option<SpanId>)>,
    foreign_spans: Vec<u32>,
    header: &'a Header,
    recorder: &'a Recorder,
    anchor: &'a Anchor,
}

impl Decoder<'_> {
    /// Applies one operation. `replaces` is false for deferred work, which must not overwrite values that
    /// the program recorded.
    fn apply(&mut self, span: u32, op: Op, replaces: bool) {
        let (trace, anchor) = (&mut *self.trace, self.anchor);
        match op {
            Op::Start {
                id: Packed(id),
                kind,
                time: Packed(time),
            } => {
                let name = Text::default();
                let start = anchor.nanos_of(time);
                let is_top = span >= trace.span_count();
                let index = if is_top {
                    trace.add_span(id, name, start, &self.recorder.origin.load())
                } else {
                    trace.add_child(span, id, name, start)
                };
                if self.has_scopes {
                    trace.set_origin(index, &self.recorder.origin.load());
                }
                trace.span_mut(index).kind = kind;
                trace.span_mut(index).end = NOT_ENDED;
                if let Some((own, _)) = self.place {
                    self.indices.insert(own, index);
                }
                if is_top {
                    self.describe_top(index);
                }
            }
            Op::Place(Packed(parent_id)) => self.place = Some((span, parent_id)),
            Op::End(Packed(time)) => {
                let span = trace.span_mut(span);
                span.end = anchor.nanos_of(time).max(span.start);
            }
            Op::Known(Packed(key), value) => {
                self.set(Place::Facts(span), key, value, false, replaces)
            }
            Op::Set {
                place,
                key,
                value,
                sensitive,
            } => {
                let place = match (place, trace.span(span).events().len() as u32) {
                    (Target::Fact, _) => Place::Facts(span),
                    (Target::Event, count @ 1..) => Place::Event(span, count - 1),
                    (Target::Link, _) => {
                        Place::Link(span, trace.span(span).links().len() as u32 - 1)
                    }
                    _ => Place::Attributes(span),
                };
                self.set(place, key.of(self.text), value, sensitive, replaces);
            }
            Op::Event { name, time } => _ = trace.add_event(span, name, anchor.nanos_of(time.0)),
            Op::Name(name) => trace.span_mut(span).name = name,
            Op::Error(message) => trace.set_status(span, StatusCode::Error, message.of(self.text)),
            Op::SensitiveError(message) => trace.set_foreign_error(span, message.of(self.text)),
            Op::Ok => trace.set_status(span, StatusCode::Ok, ""),
            Op::Foreign => self.foreign_spans.push(span),
            Op::Scope => {
                self.foreign_spans.push(span);
                if let Some(scope) = self.scopes.next() {
                    trace.set_origin(span, &scope.under(&self.recorder.origin.load()));
                }
            }
            Op::Link => {
                if let Some(to) = self.links.next() {
                    let state = to.tracestate().unwrap_or_default();
                    trace.add_link(span, (to.trace_id, to.span_id), to.flags, None, state);
                }
            }
            Op::Tensor(Packed(time)) => {
                if let Some((_, mut tensor)) = self.tensors.next() {
                    tensor.time = anchor.nanos_of(time);
                    trace.add_tensor(span, tensor);
                }
            }
            #[cfg(feature = "cuda")]
            Op::DeviceStart(Packed(time)) => {
                let nanos = anchor.nanos_of(time).saturating_sub(trace.span(span).start);
                trace
                    .attributes_mut(span)
                    .set(mark::DEVICE_DELAY, nanos as f64 / 1e9);
            }
            Op::Truncated => trace.attributes_mut(span).set(mark::TRUNCATED, true),
        }
    }

    /// For a split trace, the index to [apply](Self::apply) `op` with. `None` if its span was already sent
    /// in an earlier part.
    fn index_of(&self, span: u32, op: Op) -> Option<u32> {
        match (op, self.indices.get(&span)) {
            (Op::Place(_), _) => Some(span),
            (_, Some(&index)) => Some(index),
            (Op::Start { .. }, None) => Some(NO_PARENT),
            (_, None) => None,
        }
    }

    /// Discards the value, link, scope or tensor that belongs to a skipped `op`.
    fn skip(&mut self, op: Op) {
        match op {
            Op::Set {
                value: BufferedValue::Owned,
                ..
            } => drop(self.values.next()),
            Op::Link => drop(self.links.next()),
            Op::Scope => drop(self.scopes.next()),
            Op::Tensor(_) => drop(self.tensors.next()),
            _ => {}
        }
    }

    /// Sets the parent id, flags and trace state of a span whose parent is not in this buffer.
    fn describe_top(&mut self, index: u32) {
        let header = self.header;
        let (own, parent_id) = self.place.unwrap_or((0, header.parent_id));
        let trace_state = self
            .trace
            .store(header.context.tracestate().unwrap_or_default());
        let top = self.trace.span_mut(index);
        top.parent_id = parent_id;
        top.remote_parent = own == 0 && header.remote_parent;
        // A tentative trace that gets this far is exported as a sampled one.
        top.flags = header.context.flags | SpanContext::SAMPLED;
        top.trace_state = trace_state;
    }

    fn set(
        &mut self,
        place: Place,
        key: &str,
        value: BufferedValue,
        sensitive: bool,
        replaces: bool,
    ) {
        let key = Key::new(key);
        let mut table = self.trace.table_mut(place);
        if !replaces && table.read().position(key).is_some() {
            if let BufferedValue::Owned = value {
                self.values.next();
            }
            return;
        }
        match value {
            BufferedValue::Text(Packed(text)) => table.put(key, text, sensitive),
            BufferedValue::Scalar(kind, Packed(bits)) => match kind {
                Kind::Bool => table.put(key, bits != 0, sensitive),
                Kind::Int => table.put(key, bits as i64, sensitive),
                Kind::Double => table.put(key, f64::from_bits(bits), sensitive),
                Kind::Time => {
                    table.put(key, self.anchor.nanos_of(Timestamp(bits)) as i64, sensitive)
                }
            },
            BufferedValue::Owned => {
                if let Some(value) = self.values.next() {
                    table.put(key, value, sensitive);
                }
            }
        }
        // An error may echo a whole request, and an MCP tool's definition has its server's token.
        if sensitive
            && (key.as_str() == "llm.request.tools" || ERROR_TEXTS.contains(&key.as_str()))
            && let Some(index) = table.read().position(key)
        {
            table.redact_credentials(index);
        }
    }
}
