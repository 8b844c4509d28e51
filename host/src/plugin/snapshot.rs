//! Packs the selected part of a trace for `trace.snapshot`.

use super::bindings::packed::{self, ListRange, PackedKey, PackedValue, TextRange};
use super::context::PluginContext;
use super::declared::{Declared, Selection};
use crate::model::{OVERHEAD, PrefixFilter, SpanRef, TableRef, Trace, Value};

struct Packer<'a> {
    context: &'a PluginContext,
    declared: &'a Declared,
    entries: Vec<packed::PackedEntry>,
    events: Vec<packed::PackedEvent>,
    text: String,
    unpacked_weight: usize,
}

/// Returns the snapshot and its weight. It is no larger than the trace, so it is safe to build it before
/// charging the call.
pub(super) fn pack(
    trace: &Trace,
    selection: &Selection,
    context: &PluginContext,
    declared: &Declared,
) -> (packed::Snapshot, usize) {
    let mut packer = Packer {
        context,
        declared,
        entries: Vec::with_capacity(16),
        events: Vec::new(),
        text: String::with_capacity(512),
        unpacked_weight: 0,
    };
    let mut spans = Vec::new();
    // For each span, its position in `spans`, or that of its nearest selected ancestor.
    let mut nearest = smallvec::SmallVec::<[Option<u32>; 16]>::new();
    for (span, index) in trace.spans().zip(0..) {
        let ancestor = span.parent.and_then(|parent| nearest[parent as usize]);
        let facts = packer.table(span.facts(), &selection.facts);
        let attributes = packer.table(span.attributes(), &selection.attributes);
        if facts.start == attributes.end && !selection.every_span {
            nearest.push(ancestor);
            continue;
        }
        nearest.push(Some(spans.len() as u32));
        spans.push(packed::PackedSpan {
            index,
            info: (&*span).into(),
            ancestor,
            name: packer.text(span.name()),
            facts,
            attributes,
            events: packer.events(span, selection.event_attributes.as_ref()),
        });
    }
    let records = 2 * spans.len() + packer.entries.len() + packer.events.len();
    let weight = records * OVERHEAD + packer.text.len() + packer.unpacked_weight;
    let snapshot = packed::Snapshot {
        spans,
        entries: packer.entries,
        events: selection
            .event_attributes
            .is_some()
            .then_some(packer.events),
        text: packer.text,
    };
    (snapshot, weight)
}

impl Packer<'_> {
    fn text(&mut self, text: &str) -> TextRange {
        let start = self.text.len() as u32;
        self.text.push_str(text);
        let end = self.text.len() as u32;
        TextRange { start, end }
    }

    fn table(&mut self, table: TableRef<'_>, filter: &PrefixFilter) -> ListRange {
        let start = self.entries.len() as u32;
        for entry in table.iter() {
            if !filter.matches(entry.key()) || !self.context.shows(entry) {
                continue;
            }
            let key = match self.declared.id_of(entry.key()) {
                Some(id) => PackedKey::Declared(id),
                None => PackedKey::Text(self.text(entry.key().as_str())),
            };
            let value = match entry.value() {
                Value::Text(text) => PackedValue::Text(self.text(text)),
                Value::Bool(boolean) => PackedValue::Boolean(boolean),
                Value::Int(number) => PackedValue::Int(number),
                Value::Double(number) => PackedValue::Double(number),
                rare => {
                    self.unpacked_weight += rare.weight();
                    PackedValue::Unpacked(rare.into_owned().into())
                }
            };
            let sensitive = entry.is_sensitive();
            self.entries.push(packed::PackedEntry {
                key,
                value,
                sensitive,
            });
        }
        let end = self.entries.len() as u32;
        ListRange { start, end }
    }

    fn events(&mut self, span: SpanRef<'_>, attributes: Option<&PrefixFilter>) -> ListRange {
        let start = self.events.len() as u32;
        if let Some(filter) = attributes {
            for event in span.events() {
                let packed = packed::PackedEvent {
                    name: self.text(event.name()),
                    time: event.time,
                    attributes: self.table(event.attributes(), filter),
                };
                self.events.push(packed);
            }
        }
        let end = self.events.len() as u32;
        ListRange { start, end }
    }
}
