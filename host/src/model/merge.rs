//! Makes one trace of spans that arrived apart.

use std::collections::HashMap;

use super::list::offset;
use super::table::{StoredKey, StoredValue};
use super::trace::{MAX_REUSED_BYTES, Trace};
use super::value::Value;
use super::{INHERITED_FACT, mark};

impl Trace {
    /// Replaces this trace with `other`. A small trace is copied into the existing buffers, whose spare
    /// capacity serves later edits.
    pub(crate) fn refill(&mut self, mut other: Self) {
        if other.footprint() > MAX_REUSED_BYTES {
            *self = other;
            return;
        }
        self.clear();
        self.id = other.id;
        self.wall_offset = other.wall_offset;
        self.partial = other.partial;
        self.sampling = std::mem::take(&mut other.sampling);
        self.append(other);
    }

    /// Adds the spans of `other`. Call [`link_spans`](Self::link_spans) after the last.
    pub(crate) fn append(&mut self, mut other: Self) {
        let text = offset(self.arena.text.len());
        let owned = offset(self.arena.owned.len());
        let origins = offset(self.origins.len());
        let tensors = offset(self.tensors.len());
        let entries = self.arena.entries.len();
        let events = self.events.len();
        let links = self.links.len();
        let tensor_indices = self.tensor_indices.len();

        self.store(&other.arena.text);
        self.arena.owned.append(&mut other.arena.owned);
        self.origins.append(&mut other.origins);
        self.tensors.append(&mut other.tensors);
        (self.tensor_indices).append(&other.tensor_indices, |index| *index += tensors);
        self.arena.entries.append(&other.arena.entries, |entry| {
            if let StoredKey::Text(key) = &mut entry.key {
                key.rebase(text);
            }
            match &mut entry.value {
                StoredValue::Text(value) => value.rebase(text),
                StoredValue::Owned(index) => *index += owned,
                StoredValue::Bool(_) | StoredValue::Int(_) | StoredValue::Double(_) => {}
            }
        });
        self.events.append(&other.events, |event| {
            event.name.rebase(text);
            event.attributes.entries.rebase(entries);
        });
        self.links.append(&other.links, |link| {
            link.trace_state.rebase(text);
            link.attributes.entries.rebase(entries);
        });
        for mut span in other.spans {
            span.name.rebase(text);
            span.trace_state.rebase(text);
            span.status_message.rebase(text);
            span.origin += origins;
            span.attributes.entries.rebase(entries);
            span.facts.entries.rebase(entries);
            span.events.rebase(events);
            span.links.rebase(links);
            span.tensors.rebase(tensor_indices);
            self.spans.push(span);
        }
    }

    /// Moves spans with Unix times to the monotonic clock that has this offset.
    pub(crate) fn rebase_clock(&mut self, wall_offset: i64) {
        for span in &mut self.spans {
            let events = self.events.get_mut(&mut span.events);
            let event_times = events.iter_mut().map(|event| &mut event.time);
            for time in event_times.chain([&mut span.start, &mut span.end]) {
                *time = time.saturating_sub_signed(wall_offset);
            }
        }
        self.wall_offset = wall_offset;
    }

    /// Resolves each span's parent by id, and sorts the spans by start time with parents before children.
    /// Also sets `partial` from a mark left by an upstream host.
    pub(crate) fn link_spans(&mut self) {
        if self.spans.len() > 1 {
            self.order_spans();
        }
        let reason = |mark| match mark {
            Value::Text("age") => Some("age"),
            Value::Text("size") => Some("size"),
            Value::Text("shutdown") => Some("shutdown"),
            Value::Text(_) => Some("input"),
            _ => None,
        };
        let partial = (self.spans()).find_map(|span| reason(span.attributes().get(mark::PARTIAL)?));
        self.partial = partial;
    }

    /// Copies the inherited owner facts to the attributes of a split trace's top spans.
    pub(crate) fn inherit_owners(&mut self) {
        for index in 0..self.span_count() {
            let span = self.span(index);
            let missing = span.facts().iter().filter_map(|fact| {
                let key = fact.key().as_str().strip_prefix(INHERITED_FACT)?;
                (span.parent.is_none() && span.attributes().get(key).is_none())
                    .then(|| (key.to_owned(), fact.value().into_owned()))
            });
            for (key, value) in Vec::from_iter(missing) {
                let mut attributes = self.attributes_mut(index);
                attributes.set(&key, value);
                // The value's author is unknown here, so treat it as foreign.
                attributes.mark_foreign(attributes.read().len() - 1);
            }
        }
    }

    fn order_spans(&mut self) {
        self.spans.sort_by_key(|span| span.start);
        let ids = self.spans.iter().map(|span| span.id);
        let by_id: HashMap<_, _> = ids.zip(0usize..).collect();
        let parents: Vec<_> = (self.spans.iter())
            .map(|span| by_id.get(&span.parent_id?).copied())
            .collect();

        let mut waiting: Vec<_> = self.spans.drain(..).map(Some).collect();
        let mut new_indices = vec![None; waiting.len()];
        let mut chain = Vec::new();
        for first in 0..waiting.len() {
            // Taking a span marks it as visited, so a cycle of parents ends where it began.
            let mut next = Some(first);
            while let Some((at, span)) = next.and_then(|at| Some((at, waiting[at].take()?))) {
                chain.push((at, span));
                next = parents[at];
            }
            while let Some((at, mut span)) = chain.pop() {
                span.parent = parents[at].and_then(|parent| new_indices[parent]);
                new_indices[at] = Some(self.span_count());
                self.spans.push(span);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use proptest::prelude::*;

    use super::*;
    use crate::model::SpanId;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn every_span_is_kept_and_follows_its_parent(links in prop::collection::vec((1..9u64, 0..9u64), 1..12)) {
            let mut trace = Trace::default();
            for &(id, parent) in &links {
                let mut part = Trace::default();
                let name = part.store(&id.to_string());
                part.add_span(SpanId::nonzero(id), name, id * 7 % 5, &Arc::default());
                part.span_mut(0).parent_id = SpanId::new(parent);
                trace.append(part);
            }
            trace.link_spans();
            prop_assert_eq!(trace.spans().len(), links.len());
            for (span, index) in trace.spans().zip(0..) {
                prop_assert_eq!(span.name(), span.id.0.to_string());
                if let Some(parent) = span.parent {
                    prop_assert!(parent < index && Some(trace.span(parent).id) == span.parent_id);
                }
            }
        }
    }
}
