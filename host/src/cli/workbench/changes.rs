//! What a plugin changed, as lines that begin with `+`, `-` or `~`.

use std::fmt::Debug;

use crate::model::{OwnedTable, SpanRef, StatusCode, TableRef, Text, Trace, Value};
use crate::support::text;

const MAX_VALUE_BYTES: usize = 160;

pub(super) fn between(before: &Trace, after: &Trace) -> Vec<String> {
    let mut all = Vec::new();
    for (new, index) in after.spans().zip(0..) {
        let mut lines = Vec::new();
        if index < before.span_count() {
            span(before.span(index), new, &mut lines);
        } else {
            lines.push(format!(
                "+ span under span {}",
                new.parent.unwrap_or_default()
            ));
            let mut blank = Trace::default();
            blank.add_span(new.id, Text::default(), 0, new.origin());
            blank.set_name(0, new.name());
            span(blank.span(0), new, &mut lines);
        }
        let place = if index == 0 {
            String::new()
        } else {
            format!("  (span {index}, {})", new.name())
        };
        all.extend(
            lines
                .into_iter()
                .map(|line| text::printable(&(line + &place))),
        );
    }
    all
}

/// Lists the name, error status, facts and attributes of a trace's first span as additions.
pub(super) fn from_nothing(trace: &Trace) -> Vec<String> {
    let (span, nothing) = (trace.span(0), OwnedTable::default());
    let mut lines = vec![format!("+ span {:?}", span.name())];
    lines.extend(
        span.failed()
            .then(|| format!("+ status Error({:?})", span.status_message())),
    );
    table("fact", nothing.read(), span.facts(), &mut lines);
    table("attribute", nothing.read(), span.attributes(), &mut lines);
    lines.iter().map(|line| text::printable(line)).collect()
}

fn span(old: SpanRef<'_>, new: SpanRef<'_>, lines: &mut Vec<String>) {
    fn field<T: Debug + PartialEq>(what: &str, old: T, new: T) -> Option<String> {
        (old != new).then(|| format!("~ {what} = {new:?}, was {old:?}"))
    }
    let status = |span: SpanRef<'_>| match span.status {
        StatusCode::Error => format!("Error({:?})", span.status_message()),
        code => format!("{code:?}"),
    };
    lines.extend(field("name", old.name(), new.name()));
    lines.extend(field("kind", old.kind, new.kind));
    if status(old) != status(new) {
        lines.push(format!("~ status = {}, was {}", status(new), status(old)));
    }
    table("attribute", old.attributes(), new.attributes(), lines);
    table("fact", old.facts(), new.facts(), lines);

    let empty = OwnedTable::default();
    let mut gone: Vec<_> = old.events().collect();
    for event in new.events() {
        let same =
            (gone.iter()).position(|old| old.name() == event.name() && old.time == event.time);
        lines.extend(same.is_none().then(|| format!("+ event {}", event.name())));
        let before = same.map_or(empty.read(), |at| gone.remove(at).attributes());
        table(
            &format!("event {}:", event.name()),
            before,
            event.attributes(),
            lines,
        );
    }
    lines.extend(gone.iter().map(|event| format!("- event {}", event.name())));
    for (old, new) in old.links().zip(new.links()) {
        table(
            &format!("link {}:", new.span_id),
            old.attributes(),
            new.attributes(),
            lines,
        );
    }
    let tensors = old.tensors().zip(new.tensors());
    let emptied = tensors.filter(|(old, new)| old.data.is_some() && new.data.is_none());
    lines.extend(emptied.map(|(_, tensor)| format!("- data of tensor {}", tensor.name)));
}

fn table(what: &str, old: TableRef<'_>, new: TableRef<'_>, lines: &mut Vec<String>) {
    for entry in new.iter() {
        let (key, value) = (entry.key().as_str(), shown(entry.value()));
        match old.get(key) {
            None => lines.push(format!("+ {what} {key} = {value}")),
            Some(was) if shown_whole(was) != shown_whole(entry.value()) => {
                lines.push(format!("~ {what} {key} = {value}, was {}", shown(was)));
            }
            Some(_) => {}
        }
    }
    let old_keys = old.iter().map(|entry| entry.key().as_str());
    let removed = old_keys.filter(|key| new.get(key).is_none());
    lines.extend(removed.map(|key| format!("- {what} {key}")));
}

/// Formats a value without truncation. Values are also compared in this form, so that NaN equals NaN.
fn shown_whole(value: Value<'_>) -> String {
    match value {
        Value::Text(text) => format!("{text:?}"),
        Value::Other(json) => json.into(),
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

fn shown(value: Value<'_>) -> String {
    match shown_whole(value) {
        whole if whole.len() <= MAX_VALUE_BYTES => whole,
        whole => format!("{}…", text::head(&whole, MAX_VALUE_BYTES)),
    }
}
