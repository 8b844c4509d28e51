//! Snapshots and batches for native tests, built on the individual reads and edits.

use std::sync::{Mutex, PoisonError};

use super::raw::Trace;
use crate::Entry;
use crate::bindings::spanloom::plugin::packed::{FlatEdit, FlatSnapshot, Selection};
use crate::bindings::spanloom::plugin::types::{Place, Value};
use crate::flat::{self, ABSENT, FlatEntry, FlatSpan, Heap, join, split};

static SELECTIONS: Mutex<Vec<Selection>> = Mutex::new(Vec::new());

/// Assigns no id, because test threads share the `static` keys but each has its own table of ids.
pub(crate) fn declare_key(_: &str) -> Option<u32> {
    None
}

pub(crate) fn declare_selection(selection: &Selection) -> u32 {
    let mut selections = SELECTIONS.lock().unwrap_or_else(PoisonError::into_inner);
    selections.push(selection.clone());
    selections.len() as u32 - 1
}

#[derive(Default)]
struct Packer {
    spans: Vec<FlatSpan>,
    entries: Vec<FlatEntry>,
    events: Vec<[u64; 3]>,
    heap: Heap,
}

impl Packer {
    /// Adds the selected entries of a table, and returns their range.
    fn table(&mut self, trace: &Trace, place: Place, prefixes: &[String]) -> u64 {
        let start = self.entries.len() as u32;
        for entry in trace.entries(place, "") {
            if prefixes.iter().any(|prefix| entry.key.starts_with(prefix)) {
                let key = self.heap.add_text(&entry.key);
                let value = (&entry.value).into();
                (self.entries).push(self.heap.add_entry(key, value, entry.sensitive));
            }
        }
        join(start, self.entries.len() as u32)
    }

    fn events(&mut self, trace: &Trace, span: u32, selection: &Selection) -> u64 {
        let start = self.events.len() as u32;
        for (event, number) in (trace.events(span).iter().zip(0..)).filter(|_| selection.events) {
            let place = Place::Event((span, number));
            let attributes = self.table(trace, place, &selection.event_attributes);
            (self.events).push([self.heap.add_text(&event.name), event.time, attributes]);
        }
        join(start, self.events.len() as u32)
    }
}

impl Trace {
    pub(crate) fn flat_snapshot(&self, id: u32) -> FlatSnapshot {
        let selection =
            SELECTIONS.lock().unwrap_or_else(PoisonError::into_inner)[id as usize].clone();
        let mut packer = Packer::default();
        let mut nearest = Vec::new();
        for index in 0..self.span_count() {
            let info = self.span(index);
            let ancestor = info
                .parent
                .map_or(ABSENT, |parent| nearest[parent as usize]);
            let facts = packer.table(self, Place::Facts(index), &selection.facts);
            let attributes = packer.table(self, Place::Attributes(index), &selection.attributes);
            if split(facts).0 == split(attributes).1 && !selection.every_span {
                nearest.push(ancestor);
                continue;
            }
            nearest.push(packer.spans.len() as u32);
            let span = [
                join(index, ancestor),
                join(info.kind as u32, info.status as u32),
                info.parent.unwrap_or(ABSENT).into(),
                info.id,
                info.parent_id.unwrap_or(0),
                info.start,
                info.end,
                packer.heap.add_text(&self.span_name(index)),
                facts,
                attributes,
                packer.events(self, index, &selection),
            ];
            packer.spans.push(span);
        }
        FlatSnapshot {
            words: [
                packer.spans.as_flattened(),
                packer.entries.as_flattened(),
                packer.events.as_flattened(),
            ]
            .concat(),
            spans: packer.spans.len() as u32,
            entries: packer.entries.len() as u32,
            text: packer.heap.text,
            values: Some(packer.heap.values),
        }
    }

    pub(crate) fn apply_flat(&self, words: &[u64], text: &str, values: &[Value]) {
        use FlatEdit::{
            Measure, RemoveAttribute, SetAttribute, SetFact, SetKind, SetName, SetStatus,
        };

        let edits = [
            SetAttribute,
            SetFact,
            RemoveAttribute,
            SetName,
            SetKind,
            SetStatus,
            Measure,
        ];
        let heap = Heap {
            text: text.into(),
            values: values.into(),
        };
        for &[head, key, flags, value] in words.as_chunks().0 {
            let (edit, span) = split(head);
            let flat = &[key, flags, value];
            let entry = || Entry {
                key: heap.key(flat).as_str().into(),
                value: heap.value(flat).into(),
                sensitive: flat::is_sensitive(flat),
            };
            match edits[edit as usize] {
                SetAttribute => self.set(Place::Attributes(span), &[entry()]),
                SetFact => self.set(Place::Facts(span), &[entry()]),
                RemoveAttribute => self.remove(Place::Attributes(span), heap.key(flat).as_str()),
                SetName => self.set_name(span, heap.text(value)),
                SetKind => self.set_kind(span, flat::KINDS[key as usize]),
                SetStatus => self.set_status(span, flat::CODES[key as usize], heap.text(value)),
                Measure => self.measure(span, key as u32, f64::from_bits(value)),
            }
        }
    }
}
