//! Turns a sealed log into a trace, on a worker.

use std::sync::Arc;
use std::vec::Drain;

use super::clock::Anchor;
use super::log::{Log, Logged, Place, Step, YIELDING};
use super::slot::{Header, Slot};
use super::span::{Live, SpanHandle};
use super::value::{Kind, Scalar};
use super::{Recorder, Timestamp};
use crate::model::{Entry, Event, Link, Span, SpanContext, Status, Table, Trace, Value, mark};
use crate::sampling::Level;
use crate::tensor::Tensor;

/// There is no trace only after a panic, which leaves the slot fit for the next.
pub(super) fn decode(slot: &Arc<Slot>, recorder: &Recorder) -> Option<Trace> {
    let recorded_steps = run_deferred(slot, recorder);
    let mut state = slot.state.lock();
    let (header, count) = (state.header.take()?, state.spans as usize);
    // A handle that has outlived the trace takes the latch to learn that, and must not wait.
    let mut log = std::mem::take(&mut state.log);
    drop(state);
    let read = || read(&mut log, &header, count, recorded_steps, recorder);
    let trace = recorder.intake.contain(read);
    log.clear();
    slot.state.lock().log = log;
    trace
}

fn read(
    log: &mut Log,
    header: &Header,
    count: usize,
    recorded_steps: usize,
    recorder: &Recorder,
) -> Trace {
    let anchor = Anchor::now();
    let wall_offset = anchor.wall_offset;
    let mut decoder = Decoder {
        spans: Vec::with_capacity(count),
        ended: Vec::with_capacity(count),
        values: log.values.drain(..),
        links: log.links.drain(..),
        tensors: log.tensors.drain(..),
        header,
        recorder,
        anchor,
    };

    for (number, &(span, step)) in log.steps.iter().enumerate() {
        let recorded = number < recorded_steps && span & YIELDING == 0;
        decoder.apply(span & !YIELDING, step, &log.text, recorded);
    }

    let Decoder {
        mut spans,
        ended,
        anchor,
        ..
    } = decoder;
    let cut_at = (header.cut).map_or(anchor.nanos(), |(_, time)| anchor.nanos_of(time));
    for (span, _) in spans.iter_mut().zip(ended).filter(|(_, ended)| !ended) {
        span.end = cut_at.max(span.start);
        span.attributes.set(mark::UNFINISHED, true);
    }
    if !header.ticket.level.contains(Level::TIMESTAMPS) {
        spans[0].facts.set("sampling.timestamps", false);
    }
    let mut trace = Trace {
        id: header.context.trace_id,
        spans,
        wall_offset,
        partial: None,
        ticket: header.ticket.clone(),
    };
    if let Some(reason) = header
        .cut
        .map(|cut| cut.0)
        .or(log.overflowed.then_some("size"))
    {
        trace.mark_partial(reason);
    }
    trace
}

/// Does the work that was put off until now, and returns how many steps there were before it.
fn run_deferred(slot: &Arc<Slot>, recorder: &Recorder) -> usize {
    let mut state = slot.state.lock();
    let steps = state.log.steps.len();
    let deferred = std::mem::take(&mut state.log.deferred);
    let Some(header) = state.header.as_ref().filter(|_| !deferred.is_empty()) else {
        return steps;
    };
    let mut handle = SpanHandle {
        context: Some(header.context.clone()),
        live: Some(Live::new(
            slot.clone(),
            state.generation,
            header.ticket.level,
            u8::MAX,
            recorder,
        )),
    };
    drop(state);
    for (span, work) in deferred {
        if let Some(live) = &mut handle.live {
            live.index = span;
        }
        // This work reads bodies that strangers wrote. A bug in it costs facts, not the trace.
        if recorder.intake.contain(|| work(&handle)).is_none() {
            handle.mark_truncated();
        }
    }
    steps
}

struct Decoder<'a> {
    spans: Vec<Span>,
    ended: Vec<bool>,
    values: Drain<'a, Value>,
    links: Drain<'a, SpanContext>,
    tensors: Drain<'a, Tensor>,
    header: &'a Header,
    recorder: &'a Recorder,
    anchor: Anchor,
}

impl Decoder<'_> {
    /// What the program recorded itself (`recorded`) wins over what deferred work adds.
    fn apply(&mut self, index: u32, step: Step, text: &str, recorded: bool) {
        if let Step::Start {
            id,
            name,
            kind,
            time,
        } = step
        {
            let (name, start) = (name.of(text).into(), self.anchor.nanos_of(time));
            let span = match self.spans.get(index as usize) {
                Some(parent) => parent.child(index, id, name, start),
                None => Span {
                    parent_id: self.header.parent_id,
                    remote_parent: self.header.remote_parent,
                    // A tentative trace that gets this far is exported as a sampled one.
                    flags: self.header.context.flags | SpanContext::SAMPLED,
                    trace_state: self.header.context.state.clone(),
                    ..Span::new(id, name, start, self.recorder.origin.load_full())
                },
            };
            self.spans.push(Span { kind, ..span });
            self.ended.push(false);
            return;
        }
        let mut set = |place, key: &str, value, sensitive| {
            let Some(value) = self.value(value, text) else {
                return;
            };
            let span = &mut self.spans[index as usize];
            let table = match (place, span.events.last_mut()) {
                (Place::Fact, _) => &mut span.facts,
                (Place::Event, Some(event)) => &mut event.attributes,
                _ => &mut span.attributes,
            };
            if recorded || table.get(key).is_none() {
                table.put(Entry::new(key, value, sensitive));
            }
        };
        match step {
            Step::Known(key, value) => set(Place::Fact, key, value, false),
            Step::Set {
                place,
                key,
                value,
                sensitive,
            } => set(place, key.of(text), value, sensitive),
            other => self.change(index, other, text),
        }
    }

    fn value(&mut self, logged: Logged, text: &str) -> Option<Value> {
        Some(match logged {
            Logged::Text(range) => range.of(text).into(),
            Logged::Scalar(Scalar(Kind::Bool, bits)) => Value::Bool(bits != 0),
            Logged::Scalar(Scalar(Kind::Int, bits)) => Value::Int(bits as i64),
            Logged::Scalar(Scalar(Kind::Double, bits)) => Value::Double(f64::from_bits(bits)),
            Logged::Scalar(Scalar(Kind::Time, bits)) => {
                Value::Int(self.anchor.nanos_of(Timestamp(bits)) as i64)
            }
            Logged::Owned => self.values.next()?,
        })
    }

    fn change(&mut self, index: u32, step: Step, text: &str) {
        let span = &mut self.spans[index as usize];
        match step {
            Step::Start { .. } | Step::Known(..) | Step::Set { .. } => {}
            Step::End(time) => {
                span.end = self.anchor.nanos_of(time).max(span.start);
                self.ended[index as usize] = true;
            }
            Step::Event { name, time } => {
                (span.events).push(Event::new(name.of(text), self.anchor.nanos_of(time)));
            }
            Step::Name(name) => span.name = name.of(text).into(),
            Step::Error(message) => span.status = Status::Error(message.of(text).into()),
            Step::Link => span.links.extend(self.links.next().map(|context| Link {
                context,
                attributes: Table::default(),
            })),
            Step::Tensor(time) => {
                let Some(mut tensor) = self.tensors.next() else {
                    return;
                };
                tensor.time = self.anchor.nanos_of(time);
                // Deferred work may add an input after the outputs.
                let at = span
                    .tensors
                    .iter()
                    .rposition(|earlier| earlier.time <= tensor.time);
                span.tensors.insert(at.map_or(0, |at| at + 1), tensor);
            }
            Step::Truncated => span.attributes.set(mark::TRUNCATED, true),
        }
    }
}
