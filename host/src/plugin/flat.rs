//! Converts snapshots to the words of `packed.flat-snapshot`, and the words of `edits.apply-flat` to edits.

use wasmtime::{Result, bail, ensure, format_err};

use super::bindings::packed::{
    Edit, FlatSnapshot, ListRange, PackedEntry, PackedKey, PackedValue, Snapshot, TextRange,
};
use super::bindings::types::{Place, SpanKind, StatusCode, Value};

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

pub(super) fn edits(words: &[u64], values: &[Value]) -> Result<impl Iterator<Item = Result<Edit>>> {
    let (edits, rest) = words.as_chunks();
    ensure!(
        rest.is_empty(),
        "its edits have {} words, and each edit needs 4",
        words.len()
    );
    Ok(edits.iter().map(|&words| edit(words, values)))
}

#[inline]
fn edit([head, key, flags, value]: [u64; 4], values: &[Value]) -> Result<Edit> {
    use SpanKind::{Client, Consumer, Internal, Producer, Server};

    let (operation, span) = split(head);
    let set = |place| Ok(Edit::Set((place, entry([key, flags, value], values)?)));
    match operation {
        0 => set(Place::Attributes(span)),
        1 => set(Place::Facts(span)),
        2 => Ok(Edit::Remove((Place::Attributes(span), packed_key(key)))),
        3 => Ok(Edit::SetName((span, text_range(value)))),
        4 => {
            let kinds = [Internal, Server, Client, Producer, Consumer];
            Ok(Edit::SetKind((span, nth("span kind", key, &kinds)?)))
        }
        5 => {
            let codes = [StatusCode::Unset, StatusCode::Ok, StatusCode::Error];
            let code = nth("status code", key, &codes)?;
            Ok(Edit::SetStatus((span, code, text_range(value))))
        }
        6 => Ok(Edit::Measure((span, split(key).0, f64::from_bits(value)))),
        _ => bail!("it made an edit of kind {operation}, and there are 7 kinds"),
    }
}

#[inline]
fn entry([key, flags, value]: [u64; 3], values: &[Value]) -> Result<PackedEntry> {
    let (case, sensitive) = split(flags);
    let value = match case {
        0 => PackedValue::Text(text_range(value)),
        1 => PackedValue::Boolean(value != 0),
        2 => PackedValue::Int(value.cast_signed()),
        3 => PackedValue::Double(f64::from_bits(value)),
        4 => PackedValue::Unpacked(nth("value", value, values)?),
        _ => bail!("its edit has a value of case {case}, and there are 5 cases"),
    };
    Ok(PackedEntry {
        key: packed_key(key),
        value,
        sensitive: sensitive != 0,
    })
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
