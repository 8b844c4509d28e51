//! OpenTelemetry's span limits. They apply after the plugins, to all that is exported.

use crate::config::SpanLimits;
use crate::model::{Key, OwnedValue, Place, TableMut, Trace, Value, mark};

pub(super) fn apply(limits: &SpanLimits, trace: &mut Trace) {
    let or_any = |limit: Option<usize>| limit.unwrap_or(usize::MAX);
    for index in 0..trace.span_count() {
        trace.span_mut(index).truncate_events(or_any(limits.events));
        trace.span_mut(index).truncate_links(or_any(limits.links));
        // Exempt the host's marks from the limits, because they report what is missing.
        let marks = take_marks(&mut trace.attributes_mut(index));
        let mut truncated = false;
        for place in trace.exported_tables(index) {
            let mut table = trace.table_mut(place);
            table.truncate(or_any(match place {
                Place::Event(..) => limits.event_attributes,
                Place::Link(..) => limits.link_attributes,
                _ => limits.attributes,
            }));
            if let Some(length) = limits.attribute_length {
                truncated |= truncate_values(&mut table, length);
            }
        }
        let mut attributes = trace.attributes_mut(index);
        for (key, value, sensitive) in marks.into_iter().rev() {
            attributes.write(None, Key::new(&key), value, sensitive);
        }
        if truncated {
            attributes.set(mark::TRUNCATED, true);
        }
    }
}

/// Removes the host's marks from `table` and returns them in reverse order.
fn take_marks(table: &mut TableMut<'_>) -> Vec<(String, OwnedValue, bool)> {
    let mut marks = Vec::new();
    for index in (0..table.read().len()).rev() {
        let entry = table.read().at(index);
        if entry.has_prefix(mark::PREFIX) {
            marks.push((
                entry.key().as_str().into(),
                entry.value().into_owned(),
                entry.is_sensitive(),
            ));
            table.remove(index);
        }
    }
    marks
}

/// Truncates the values that are longer than `length`. Returns whether any was truncated.
fn truncate_values(table: &mut TableMut<'_>, length: usize) -> bool {
    let mut any = false;
    for index in 0..table.read().len() {
        if let Some(shorter) = truncated(table.read().at(index).value(), length) {
            table.replace_value(index, shorter);
            any = true;
        }
    }
    any
}

fn truncated(value: Value<'_>, length: usize) -> Option<OwnedValue> {
    match value {
        Value::Text(text) => head(text, length).map(|head| OwnedValue::Text(head.into())),
        Value::Texts(texts) if texts.iter().any(|text| head(text, length).is_some()) => {
            let heads = texts
                .iter()
                .map(|text| head(text, length).unwrap_or(text).into());
            Some(OwnedValue::Texts(heads.collect()))
        }
        Value::Bytes(bytes) if bytes.len() > length => {
            Some(OwnedValue::Bytes(bytes[..length].into()))
        }
        _ => None,
    }
}

/// The first `characters` of `text`, or `None` if it already fits. The specification counts characters, not
/// bytes.
fn head(text: &str, characters: usize) -> Option<&str> {
    let (end, _) = text.char_indices().nth(characters)?;
    Some(&text[..end])
}
