//! Writes the words of `packed.flat-snapshot`, and carries out those of `edits.apply-flat`.

use wasmtime::{Result, bail, ensure, format_err};

use super::bindings::packed::{
    FlatSnapshot, ListRange, PackedKey, PackedValue, Snapshot, TextRange,
};
use super::bindings::types::{self, Place, SpanKind, StatusCode};
use super::editor::Editor;
use super::unpacker::Unpacker;
use crate::model::Value;

const ABSENT: u32 = u32::MAX;
const SPAN_WORDS: usize = 11;
const ENTRY_WORDS: usize = 3;
const EVENT_WORDS: usize = 3;

pub(super) fn flatten(snapshot: Snapshot) -> FlatSnapshot {
    let text = |range: TextRange| join(range.start, range.end);
    let list = |range: ListRange| join(range.start, range.end);
    let (spans, entries) = (snapshot.spans.len(), snapshot.entries.len());
    let events = snapshot.events.unwrap_or_default();
    let mut words =
        Vec::with_capacity(spans * SPAN_WORDS + entries * ENTRY_WORDS + events.len() * EVENT_WORDS);
    let mut values = Vec::new();
    for span in snapshot.spans {
        words.extend([
            join(span.index, span.ancestor.unwrap_or(ABSENT)),
            join(span.info.kind as u32, span.info.status as u32),
            span.info.parent.unwrap_or(ABSENT).into(),
            span.info.id,
            span.info.parent_id.unwrap_or(0),
            span.info.start,
            span.info.end,
            text(span.name),
            list(span.facts),
            list(span.attributes),
            list(span.events),
        ]);
    }
    for entry in snapshot.entries {
        let key = match entry.key {
            PackedKey::Declared(id) => join(id, ABSENT),
            PackedKey::Text(range) => text(range),
        };
        let (case, value) = match entry.value {
            PackedValue::Text(range) => (0, text(range)),
            PackedValue::Boolean(boolean) => (1, boolean.into()),
            PackedValue::Int(number) => (2, number.cast_unsigned()),
            PackedValue::Double(number) => (3, number.to_bits()),
            PackedValue::Unpacked(value) => {
                values.push(value);
                (4, values.len() as u64 - 1)
            }
        };
        words.extend([key, join(case, entry.sensitive.into()), value]);
    }
    for event in events {
        words.extend([text(event.name), event.time, list(event.attributes)]);
    }
    FlatSnapshot {
        words,
        spans: spans as u32,
        entries: entries as u32,
        text: snapshot.text,
        values: (!values.is_empty()).then_some(values),
    }
}

pub(super) fn apply(
    words: &[u64],
    values: &[types::Value],
    unpacker: &Unpacker<'_>,
    editor: &mut Editor<'_>,
) -> Result<()> {
    use SpanKind::{Client, Consumer, Internal, Producer, Server};

    let (edits, rest) = words.as_chunks();
    ensure!(
        rest.is_empty(),
        "its edits have {} words, and each edit needs 4",
        words.len()
    );
    for &[head, key, flags, value] in edits {
        let (operation, span) = split(head);
        let text = || unpacker.text(text_range(value));
        match operation {
            0 | 1 => {
                let place = [Place::Attributes(span), Place::Facts(span)][operation as usize];
                let (key, (case, sensitive)) = (unpacker.key(packed_key(key))?, split(flags));
                let value = match case {
                    0 => Value::Text(text()?),
                    1 => Value::Bool(value != 0),
                    2 => Value::Int(value.cast_signed()),
                    3 => Value::Double(f64::from_bits(value)),
                    4 => {
                        let value = nth("value", value, values)?;
                        editor.set_unpacked(place, key, value, sensitive != 0)?;
                        continue;
                    }
                    _ => bail!("its edit has a value of case {case}, and there are 5 cases"),
                };
                editor.set(place, key, value, value.weight(), sensitive != 0)?;
            }
            2 => {
                let key = unpacker.key(packed_key(key))?;
                editor.remove(Place::Attributes(span), key.as_str())?;
            }
            3 => editor.set_name(span, text()?)?,
            4 => {
                let kinds = [Internal, Server, Client, Producer, Consumer];
                editor.set_kind(span, nth("span kind", key, &kinds)?)?;
            }
            5 => {
                let codes = [StatusCode::Unset, StatusCode::Ok, StatusCode::Error];
                editor.set_status(span, nth("status code", key, &codes)?, text()?)?;
            }
            6 => {
                let instrument = unpacker.declared.instrument(split(key).0)?;
                editor.measure(span, instrument, f64::from_bits(value))?;
            }
            _ => bail!("it made an edit of kind {operation}, and there are 7 kinds"),
        }
    }
    Ok(())
}

fn nth<T: Clone>(what: &str, index: u64, items: &[T]) -> Result<T> {
    let item = usize::try_from(index).ok().and_then(|at| items.get(at));
    let count = items.len();
    (item.cloned())
        .ok_or_else(|| format_err!("its edit names {what} {index}, and there are {count}"))
}

fn packed_key(word: u64) -> PackedKey {
    match split(word) {
        (id, ABSENT) => PackedKey::Declared(id),
        _ => PackedKey::Text(text_range(word)),
    }
}

fn text_range(word: u64) -> TextRange {
    let (start, end) = split(word);
    TextRange { start, end }
}

fn join(low: u32, high: u32) -> u64 {
    u64::from(high) << 32 | u64::from(low)
}

fn split(word: u64) -> (u32, u32) {
    (word as u32, (word >> 32) as u32)
}
