//! Snapshots and batches for native tests, built on the individual reads and edits.

use std::sync::{Mutex, PoisonError};

use super::raw::Trace;
use crate::Entry;
use crate::bindings::spanloom::plugin::packed::{
    Edit, ListRange, PackedEntry, PackedEvent, PackedKey, PackedSpan, PackedValue, Selection,
    Snapshot, TextRange,
};
use crate::bindings::spanloom::plugin::types::{Place, Value};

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

impl Trace {
    pub(crate) fn snapshot(&self, id: u32) -> Snapshot {
        let selection =
            SELECTIONS.lock().unwrap_or_else(PoisonError::into_inner)[id as usize].clone();
        let mut out = Snapshot {
            spans: Vec::new(),
            entries: Vec::new(),
            events: None,
            text: String::new(),
        };
        let mut events = Vec::new();
        let mut nearest = Vec::new();
        for index in 0..self.span_count() {
            let info = self.span(index);
            let ancestor = info.parent.and_then(|parent| nearest[parent as usize]);
            let facts = self.pack(Place::Facts(index), &selection.facts, &mut out);
            let attributes = self.pack(Place::Attributes(index), &selection.attributes, &mut out);
            if facts.start == attributes.end && !selection.every_span {
                nearest.push(ancestor);
                continue;
            }
            let start = events.len() as u32;
            for (event, number) in self
                .events(index)
                .iter()
                .zip(0..)
                .filter(|_| selection.events)
            {
                let place = Place::Event((index, number));
                events.push(PackedEvent {
                    name: store(&event.name, &mut out),
                    time: event.time,
                    attributes: self.pack(place, &selection.event_attributes, &mut out),
                });
            }
            let events = ListRange {
                start,
                end: events.len() as u32,
            };
            let name = store(&self.span_name(index), &mut out);
            nearest.push(Some(out.spans.len() as u32));
            out.spans.push(PackedSpan {
                index,
                info,
                ancestor,
                name,
                facts,
                attributes,
                events,
            });
        }
        out.events = selection.events.then_some(events);
        out
    }

    fn pack(&self, place: Place, prefixes: &[String], out: &mut Snapshot) -> ListRange {
        let start = out.entries.len() as u32;
        for Entry {
            key,
            value,
            sensitive,
        } in self.entries(place, "")
        {
            if prefixes.iter().any(|prefix| key.starts_with(prefix)) {
                let key = PackedKey::Text(store(&key, out));
                let value = PackedValue::Unpacked(value);
                out.entries.push(PackedEntry {
                    key,
                    value,
                    sensitive,
                });
            }
        }
        ListRange {
            start,
            end: out.entries.len() as u32,
        }
    }

    pub(crate) fn apply(&self, edits: &[Edit], text: &str) {
        let text = |range: TextRange| &text[range.start as usize..range.end as usize];
        let key = |key| match key {
            PackedKey::Text(range) => text(range),
            PackedKey::Declared(_) => unreachable!("no key is declared natively"),
        };
        for edit in edits.iter().cloned() {
            match edit {
                Edit::Set((place, entry)) => {
                    let value = match entry.value {
                        PackedValue::Text(range) => text(range).into(),
                        PackedValue::Boolean(boolean) => Value::Boolean(boolean),
                        PackedValue::Int(number) => Value::Int(number),
                        PackedValue::Double(number) => Value::Double(number),
                        PackedValue::Unpacked(value) => value,
                    };
                    let (key, sensitive) = (key(entry.key).into(), entry.sensitive);
                    self.set(
                        place,
                        &[Entry {
                            key,
                            value,
                            sensitive,
                        }],
                    );
                }
                Edit::Remove((place, name)) => self.remove(place, key(name)),
                Edit::SetName((span, name)) => self.set_name(span, text(name)),
                Edit::Measure((span, id, value)) => self.measure(span, id, value),
                Edit::SetKind((span, kind)) => self.set_kind(span, kind),
                Edit::SetStatus((span, code, message)) => {
                    self.set_status(span, code, text(message))
                }
            }
        }
    }
}

fn store(text: &str, out: &mut Snapshot) -> TextRange {
    let start = out.text.len() as u32;
    out.text.push_str(text);
    TextRange {
        start,
        end: out.text.len() as u32,
    }
}
