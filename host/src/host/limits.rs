//! OpenTelemetry's span limits. They apply after the plugins, to all that is exported.

use crate::config::SpanLimits;
use crate::model::{Span, Table, Value, mark};

pub(super) fn apply(limits: &SpanLimits, span: &mut Span) {
    keep_first(&mut span.events, limits.events, &mut span.dropped_events);
    keep_first(&mut span.links, limits.links, &mut span.dropped_links);

    // The host's marks say what is missing, so they stay whole.
    let own = &mut span.attributes.entries;
    let marks: Vec<_> = own
        .extract_if(.., |entry| entry.has_prefix(mark::PREFIX))
        .collect();
    let length = limits.attribute_length;
    let mut truncated = limit(&mut span.attributes, limits.attributes, length);
    for event in &mut span.events {
        truncated |= limit(&mut event.attributes, limits.event_attributes, length);
    }
    for link in &mut span.links {
        truncated |= limit(&mut link.attributes, limits.link_attributes, length);
    }
    span.attributes.entries.extend(marks);
    if truncated {
        span.attributes.set(mark::TRUNCATED, true);
    }
}

fn keep_first<T>(items: &mut Vec<T>, count: Option<usize>, dropped: &mut u32) {
    if let Some(count) = count.filter(|&count| count < items.len()) {
        *dropped = dropped.saturating_add((items.len() - count) as u32);
        items.truncate(count);
    }
}

/// Says whether a value was truncated.
fn limit(table: &mut Table, count: Option<usize>, length: Option<usize>) -> bool {
    keep_first(&mut table.entries, count, &mut table.dropped);
    let Some(length) = length else { return false };
    let mut truncated = false;
    for entry in &mut table.entries {
        match &mut entry.value {
            Value::Text(text) => truncated |= truncate(text, length),
            Value::Texts(texts) => {
                for text in texts {
                    truncated |= truncate(text, length);
                }
            }
            Value::Bytes(bytes) if bytes.len() > length => {
                bytes.truncate(length);
                truncated = true;
            }
            _ => {}
        }
    }
    truncated
}

/// The specification counts characters, not bytes.
fn truncate(text: &mut String, characters: usize) -> bool {
    let end = text.char_indices().nth(characters).map(|(end, _)| end);
    end.map(|end| text.truncate(end)).is_some()
}
