//! Makes a span small enough for a receiver.

use crate::model::{Key, Place, Text, Trace, mark};
use crate::support::text;

/// Receivers refuse a request over 4 MiB, so neither a request nor a span is larger than this.
pub(crate) const MAX_SPAN_BYTES: usize = 3 << 20;

/// Shortens the longest texts first. Only if that is not enough are things left out.
pub(crate) fn truncate_span(trace: &mut Trace, index: u32, max_weight: usize) {
    let mut longest = max_weight;
    while trace.span(index).exported_weight() > max_weight {
        if longest > 1024 {
            longest /= 2;
            shorten_texts(trace, index, longest);
        } else {
            halve_lists(trace, index, max_weight);
        }
        trace.attributes_mut(index).set(mark::TRUNCATED, true);
    }
}

fn shorten_texts(trace: &mut Trace, index: u32, longest: usize) {
    let mut span = *trace.span(index);
    span.name = trace.head(span.name, longest);
    span.status_message = trace.head(span.status_message, longest);
    if trace.span(index).trace_state().len() > longest {
        span.trace_state = Text::default();
    }
    *trace.span_mut(index) = span;
    let events = trace.span(index).events().len();
    for event in 0..events {
        let name = trace.head(trace.span(index).event(event as u32).name, longest);
        trace.events_mut(index)[event].name = name;
    }
    for place in trace.exported_tables(index) {
        shorten_entries(trace, place, longest);
    }
}

fn shorten_entries(trace: &mut Trace, place: Place, longest: usize) {
    let mut table = trace.table_mut(place);
    for position in 0..table.read().len() {
        let entry = table.read().at(position);
        if entry.key().as_str().len().max(entry.value().weight()) > longest {
            let key = text::head(entry.key().as_str(), longest).to_owned();
            let sensitive = entry.is_sensitive();
            let mut value = entry.value().into_owned();
            value.truncate(longest);
            table.write(Some(position), Key::new(&key), value, sensitive);
        }
    }
}

fn halve_lists(trace: &mut Trace, index: u32, max_weight: usize) {
    let span = trace.span(index);
    let mut halved = *span;
    halved.truncate_events(span.events().len() / 2);
    halved.truncate_tensors(span.tensors().len() / 2);
    halved.truncate_links(span.links().len() / 2);
    *trace.span_mut(index) = halved;

    let mut attributes = trace.attributes_mut(index);
    if attributes.read().weight() > max_weight / 2 {
        attributes.truncate(attributes.read().len() / 2);
    }
}
