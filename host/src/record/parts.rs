//! Splits ended spans off an open trace and queues them, so that a long trace uses bounded memory.
//!
//! They move to a slot of their own, which is queued like any other. A span keeps its index, so
//! its handles stay valid, and an [`Op::Place`] tells the decoder where each span belongs.

use std::collections::HashMap;
use std::mem::take;

use lock_api::MutexGuard;
use serde::{Deserialize, Serialize};

use super::Timestamp;
use super::buffer::{BufferedValue, Op, Packed, Target, TraceBuffer};
use super::slot::{Header, Slot, State};
use super::spin_lock::RawSpinLock;
use super::value::Kind;
use crate::model::{INHERITED_FACT, OwnedValue, SpanId, Text};

/// The first span of a trace that a process has not sent yet, because the trace is open or queued.
#[derive(Deserialize, Serialize)]
pub(crate) struct HeldSpan {
    pub(crate) trace_id: u128,
    pub(crate) id: u64,
    /// 0 if it has none.
    pub(crate) parent_id: u64,
    /// The span's attributes that identify the request's owner.
    pub(crate) owners: Vec<(String, OwnedValue)>,
}

/// A span of the buffer that is being split.
struct Started {
    parent: Option<u32>,
    parent_id: Option<SpanId>,
    id: SpanId,
    /// Whether the span moves to the part that is split off.
    moves: bool,
    /// The owner attributes, both the span's own and those inherited from its ancestors.
    owners: Vec<(Text, BufferedValue)>,
}

impl Slot {
    /// Moves the ended spans to a new slot and queues it. If no slot is free, they stay until the next
    /// attempt.
    #[cold]
    pub(super) fn pass_on_ended_spans(&self, mut guard: MutexGuard<'_, RawSpinLock, State>) {
        let (intake, state) = (&self.intake, &mut *guard);
        let Some((header, pool)) = state.header.as_ref().zip(intake.pool.upgrade()) else {
            return;
        };
        state.has_news = false;
        let spans = survey(&state.buffer, header, &intake.owner_keys);
        let has_part = spans.values().any(|span| span.moves);
        let part = has_part
            .then(|| pool.acquire_for_part())
            .flatten()
            .map(|slot| {
                let mut part = slot.state.lock();
                split(&mut state.buffer, &mut part.buffer, &spans);
                let mut header = header.clone();
                // Only the last part carries the quota, so that the trace counts once against a count
                // limit.
                header.sampling.quota = None;
                header.joins = header.joins && intake.announce(header.context.trace_id);
                if !header.joins {
                    intake.counters.sampled.increment();
                }
                part.header = Some(header);
                part.spans = state.spans;
                let sealed = part.seal();
                drop(part);
                (slot, sealed)
            });
        if let Some(header) = state.header.as_mut().filter(|_| part.is_some()) {
            header.opened = Timestamp::now();
        }
        let buffer = &mut state.buffer;
        buffer.split_at = (buffer.max_trace / 2).max(buffer.weight() + buffer.max_trace / 8);
        drop(guard);
        if let Some((slot, sealed)) = part {
            intake.submit(slot, sealed);
        }
    }
}

impl State {
    /// The first span in this slot. `None` if the slot is free or a worker has taken it.
    pub(super) fn first_span(&self, owner_keys: &[String]) -> Option<HeldSpan> {
        let (header, buffer) = (self.header.as_ref()?, &self.buffer);
        let (index, id, parent_id) = match *buffer.ops {
            [
                (index, Op::Place(Packed(parent_id))),
                (_, Op::Start { id: Packed(id), .. }),
                ..,
            ] => (index, id, parent_id),
            _ => (0, header.context.span_id, header.parent_id),
        };
        let own_ops = buffer.ops.iter().filter(|&&(span, _)| span == index);
        let owners = own_ops.filter_map(|&(_, op)| {
            let (key, value) = op.owner(owner_keys, &buffer.text)?;
            let value = match value {
                BufferedValue::Text(Packed(text)) => OwnedValue::Text(text.of(&buffer.text).into()),
                BufferedValue::Scalar(Kind::Int, Packed(bits)) => OwnedValue::Int(bits as i64),
                _ => return None,
            };
            Some((plain_key(key, &buffer.text).into(), value))
        });
        Some(HeldSpan {
            trace_id: header.context.trace_id.0.get(),
            id: id.0.get(),
            parent_id: parent_id.map_or(0, |id| id.0.get()),
            owners: owners.collect(),
        })
    }
}

/// The buffer's spans, by their indices.
fn survey(buffer: &TraceBuffer, header: &Header, owner_keys: &[String]) -> HashMap<u32, Started> {
    let mut spans = HashMap::<u32, Started>::new();
    let (mut next, mut placed_under) = (0, header.parent_id);
    let mut order = Vec::new();
    for &(span, op) in &buffer.ops {
        match (op, spans.get_mut(&span)) {
            (Op::Place(Packed(parent_id)), _) => (next, placed_under) = (span, parent_id),
            (Op::Start { id: Packed(id), .. }, parent) => {
                let started = Started {
                    parent: parent.is_some().then_some(span),
                    parent_id: parent.map(|parent| parent.id).or(placed_under),
                    id,
                    moves: false,
                    owners: Vec::new(),
                };
                spans.insert(next, started);
                order.push(next);
                next += 1;
            }
            (Op::End(_), Some(started)) => started.moves = !buffer.awaiting.contains(&span),
            (_, Some(started)) => started.owners.extend(op.owner(owner_keys, &buffer.text)),
            _ => {}
        }
    }
    for index in &order {
        let above = spans[index]
            .parent
            .map(|parent| spans[&parent].owners.clone());
        if let Some((above, span)) = above.zip(spans.get_mut(index)) {
            let is_set = |key: Text| {
                let key = plain_key(key, &buffer.text);
                (span.owners.iter()).any(|&(own, _)| plain_key(own, &buffer.text) == key)
            };
            let inherited = Vec::from_iter(above.into_iter().filter(|&(key, _)| !is_set(key)));
            span.owners.splice(..0, inherited);
        }
    }
    // Keep one span back, so that the last part is never empty.
    if spans.values().all(|span| span.moves)
        && let Some(first) = order.first().and_then(|index| spans.get_mut(index))
    {
        first.moves = false;
    }
    spans
}

fn plain_key(key: Text, text: &str) -> &str {
    let key = key.of(text);
    key.strip_prefix(INHERITED_FACT).unwrap_or(key)
}

/// Leaves in `rest` the spans that do not move, and puts the others in the empty `part`.
fn split(rest: &mut TraceBuffer, part: &mut TraceBuffer, spans: &HashMap<u32, Started>) {
    let (ops, text) = (take(&mut rest.ops), take(&mut rest.text));
    let mut values = take(&mut rest.values).into_iter();
    let mut links = take(&mut rest.links).into_iter();
    let mut scopes = take(&mut rest.scopes).into_iter();
    let mut tensors = take(&mut rest.tensors).into_iter();
    let deferred = take(&mut rest.deferred);
    (rest.is_split, part.is_split, rest.owned) = (true, true, 0);
    part.lost_foreign_mark = rest.lost_foreign_mark;
    // Receives and discards operations on spans that were already sent in an earlier part.
    let mut nowhere = TraceBuffer::default();

    let mut next = 0;
    for (span, mut op) in ops {
        let owner = match op {
            Op::Place(_) => {
                next = span;
                continue;
            }
            Op::Start { .. } => {
                next += 1;
                next - 1
            }
            _ => span,
        };
        let started = spans.get(&owner);
        let to = match started {
            Some(started) if started.moves => &mut *part,
            Some(_) => &mut *rest,
            None => &mut nowhere,
        };
        op.move_text(&text, &mut to.text);
        match op {
            Op::Set {
                value: BufferedValue::Owned,
                ..
            }
            | Op::Known(_, BufferedValue::Owned) => {
                to.owned += values
                    .as_slice()
                    .first()
                    .map_or(0, |value| size_of_val(value) + value.weight());
                to.values.extend(values.next());
            }
            Op::Link => {
                to.owned += links.as_slice().first().map_or(0, size_of_val);
                to.links.extend(links.next());
            }
            Op::Scope => {
                to.owned += scopes.as_slice().first().map_or(0, size_of_val);
                to.scopes.extend(scopes.next());
            }
            Op::Tensor(_) => {
                let first = tensors.as_slice().first();
                to.owned += first.map_or(0, |(_, tensor)| {
                    size_of_val(tensor) + crate::model::tensor_weight(tensor)
                });
                to.tensors.extend(tensors.next());
            }
            _ => {}
        }
        let Some(started) = started.filter(|_| matches!(op, Op::Start { .. })) else {
            to.push(span, op);
            continue;
        };
        to.push(owner, Op::Place(Packed(started.parent_id)));
        to.push(span, op);
        let parent = started.parent.map(|parent| &spans[&parent]);
        if let Some(parent) = parent.filter(|parent| parent.moves != started.moves) {
            for &(key, mut value) in &parent.owners {
                value.move_text(&text, &mut to.text);
                let key = Text::push(
                    &mut to.text,
                    &[INHERITED_FACT, plain_key(key, &text)].concat(),
                );
                to.push(
                    owner,
                    Op::Set {
                        place: Target::Fact,
                        key,
                        value,
                        sensitive: false,
                    },
                );
            }
        }
    }
    for (span, work) in deferred {
        match spans.get(&span) {
            Some(started) if started.moves => part.deferred.push((span, work)),
            Some(_) => rest.deferred.push((span, work)),
            None => {}
        }
    }
}

impl Op {
    /// The key and value that this operation sets, if the key is one of `owner_keys`.
    fn owner(self, owner_keys: &[String], text: &str) -> Option<(Text, BufferedValue)> {
        match self {
            Self::Set {
                place: Target::Attribute | Target::Fact,
                key,
                value: value @ (BufferedValue::Text(_) | BufferedValue::Scalar(..)),
                sensitive: false,
            } if owner_keys.iter().any(|own| own == plain_key(key, text)) => Some((key, value)),
            _ => None,
        }
    }

    fn move_text(&mut self, from: &str, to: &mut String) {
        match self {
            Self::Set { key, value, .. } => {
                *key = Text::push(to, key.of(from));
                value.move_text(from, to);
            }
            Self::Known(_, value) => value.move_text(from, to),
            Self::Event { name: text, .. }
            | Self::Name(text)
            | Self::Error(text)
            | Self::SensitiveError(text) => *text = Text::push(to, text.of(from)),
            _ => {}
        }
    }
}

impl BufferedValue {
    fn move_text(&mut self, from: &str, to: &mut String) {
        if let Self::Text(Packed(text)) = *self {
            *self = Self::Text(Packed(Text::push(to, text.of(from))));
        }
    }
}
