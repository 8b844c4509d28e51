//! What a plugin changed, as lines that begin with `+`, `-` or `~`.

use std::fmt::Debug;

use crate::model::{Event, Span, Table, Trace, Value};
use crate::support::text;

const MAX_VALUE_BYTES: usize = 160;

pub(super) fn between(before: &Trace, after: &Trace) -> Vec<String> {
    let mut all = Vec::new();
    for (index, new) in after.spans.iter().enumerate() {
        let mut lines = Vec::new();
        match before.spans.get(index) {
            Some(old) => span(old, new, &mut lines),
            None => {
                lines.push(format!(
                    "+ span under span {}",
                    new.parent.unwrap_or_default()
                ));
                span(
                    &Span::new(new.id, new.name.clone(), 0, new.origin.clone()),
                    new,
                    &mut lines,
                );
            }
        }
        let place = if index == 0 {
            String::new()
        } else {
            format!("  (span {index}, {})", new.name)
        };
        all.extend(
            lines
                .into_iter()
                .map(|line| text::printable(&(line + &place))),
        );
    }
    all
}

fn span(old: &Span, new: &Span, lines: &mut Vec<String>) {
    fn field<T: Debug + PartialEq>(what: &str, old: T, new: T) -> Option<String> {
        (old != new).then(|| format!("~ {what} = {new:?}, was {old:?}"))
    }
    lines.extend(field("name", &old.name, &new.name));
    lines.extend(field("kind", old.kind, new.kind));
    lines.extend(field("status", &old.status, &new.status));
    table("attribute", &old.attributes, &new.attributes, lines);
    table("fact", &old.facts, &new.facts, lines);

    let mut gone: Vec<_> = old.events.iter().collect();
    for event in &new.events {
        let same = gone
            .iter()
            .position(|old: &&Event| (&old.name, old.time) == (&event.name, event.time));
        lines.extend(same.is_none().then(|| format!("+ event {}", event.name)));
        let before = same.map_or_else(Table::default, |at| gone.remove(at).attributes.clone());
        table(
            &format!("event {}:", event.name),
            &before,
            &event.attributes,
            lines,
        );
    }
    lines.extend(gone.iter().map(|event| format!("- event {}", event.name)));
    for (old, new) in old.links.iter().zip(&new.links) {
        table(
            &format!("link {}:", new.context.span_id),
            &old.attributes,
            &new.attributes,
            lines,
        );
    }
    let emptied = old
        .tensors
        .iter()
        .zip(&new.tensors)
        .filter(|(old, new)| old.data.is_some() && new.data.is_none());
    lines.extend(emptied.map(|(_, tensor)| format!("- data of tensor {}", tensor.name)));
}

fn table(what: &str, old: &Table, new: &Table, lines: &mut Vec<String>) {
    for entry in &new.entries {
        let (key, value) = (&entry.key, shown(&entry.value));
        match old.get(key) {
            None => lines.push(format!("+ {what} {key} = {value}")),
            Some(was) if shown_whole(was) != shown_whole(&entry.value) => {
                lines.push(format!("~ {what} {key} = {value}, was {}", shown(was)));
            }
            Some(_) => {}
        }
    }
    let removed = old
        .entries
        .iter()
        .filter(|entry| new.get(&entry.key).is_none());
    lines.extend(removed.map(|entry| format!("- {what} {}", entry.key)));
}

/// Values are compared in this form too, in which a NaN equals itself.
fn shown_whole(value: &Value) -> String {
    match value {
        Value::Text(text) => format!("{text:?}"),
        Value::Other(json) => json.clone(),
        Value::Bool(boolean) => boolean.to_string(),
        Value::Int(number) => number.to_string(),
        Value::Double(number) => format!("{number:?}"),
        Value::Bytes(bytes) => format!("b\"{}\"", bytes.escape_ascii()),
        Value::Texts(items) => format!("{items:?}"),
        Value::Bools(items) => format!("{items:?}"),
        Value::Ints(items) => format!("{items:?}"),
        Value::Doubles(items) => format!("{items:?}"),
    }
}

fn shown(value: &Value) -> String {
    match shown_whole(value) {
        whole if whole.len() <= MAX_VALUE_BYTES => whole,
        whole => format!("{}…", text::head(&whole, MAX_VALUE_BYTES)),
    }
}
