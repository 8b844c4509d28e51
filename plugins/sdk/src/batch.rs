//! Editing a trace in one call.

use crate::bindings::spanloom::plugin::packed::{
    Edit, PackedEntry, PackedKey, PackedValue, TextRange,
};
use crate::bindings::spanloom::plugin::types::Place;
use crate::{Instrument, Key, SpanKind, StatusCode, TraceMut, Value, ValueRef, raw};

/// A batch is sent when it reaches either limit, which keeps it well under the host's limit for one call.
const MAX_EDITS: usize = 1024;
const MAX_BYTES: usize = 64 << 10;

/// Collects edits and sends them to the host in one call, in order. See [`Snapshot`](crate::Snapshot).
///
/// The edits are sent when the batch is dropped or [flushed](Self::flush), or earlier if it fills up. Spans
/// are identified by index.
pub struct Batch<'a> {
    raw: &'a raw::Edits,
    edits: Vec<Edit>,
    text: String,
    /// The total size of the byte and list values in `edits`.
    unpacked_bytes: usize,
}

impl<'a> TraceMut<'a> {
    /// An empty batch of edits to this trace.
    pub fn batch(&self) -> Batch<'a> {
        Batch {
            raw: self.edits,
            edits: Vec::with_capacity(32),
            text: String::with_capacity(256),
            unpacked_bytes: 0,
        }
    }
}

impl Batch<'_> {
    /// Adds or replaces an attribute.
    #[inline]
    pub fn set_attribute<'k, 'v>(
        &mut self,
        span: u32,
        key: impl Into<Key<'k>>,
        value: impl Into<ValueRef<'v>>,
    ) {
        self.set(Place::Attributes(span), key.into(), value.into(), false);
    }

    /// Adds or replaces an attribute, and marks it as content if `sensitive` is set.
    #[inline]
    pub fn set_attribute_with_sensitivity<'k, 'v>(
        &mut self,
        span: u32,
        key: impl Into<Key<'k>>,
        value: impl Into<ValueRef<'v>>,
        sensitive: bool,
    ) {
        self.set(Place::Attributes(span), key.into(), value.into(), sensitive);
    }

    /// Adds or replaces a fact, for the plugins and formatters after this one.
    pub fn set_fact<'k, 'v>(
        &mut self,
        span: u32,
        key: impl Into<Key<'k>>,
        value: impl Into<ValueRef<'v>>,
    ) {
        self.set(Place::Facts(span), key.into(), value.into(), false);
    }

    /// Removes an attribute, even one that is hidden from this plugin.
    pub fn remove_attribute<'k>(&mut self, span: u32, key: impl Into<Key<'k>>) {
        let key = self.key(key.into());
        self.push(Edit::Remove((Place::Attributes(span), key)));
    }

    /// Renames a span.
    pub fn set_name(&mut self, span: u32, name: &str) {
        let name = self.text(name);
        self.push(Edit::SetName((span, name)));
    }

    /// Changes a span's kind.
    pub fn set_kind(&mut self, span: u32, kind: SpanKind) {
        self.push(Edit::SetKind((span, kind)));
    }

    /// Changes a span's status.
    pub fn set_status(&mut self, span: u32, code: StatusCode, message: &str) {
        let message = self.text(message);
        self.push(Edit::SetStatus((span, code, message)));
    }

    /// See [`SpanMut::measure`](crate::SpanMut::measure).
    pub fn measure(&mut self, span: u32, instrument: &Instrument, value: f64) {
        if let Some(id) = instrument.id() {
            self.push(Edit::Measure((span, id, value)));
        }
    }

    /// Sends the pending edits, so that later reads see them and later edits apply after them.
    pub fn flush(&mut self) {
        if !self.edits.is_empty() {
            self.raw.apply(&self.edits, &self.text);
            self.edits.clear();
            self.text.clear();
            self.unpacked_bytes = 0;
        }
    }

    fn set(&mut self, place: Place, key: Key<'_>, value: ValueRef<'_>, sensitive: bool) {
        let key = self.key(key);
        let value = match value {
            ValueRef::Text(text) => PackedValue::Text(self.text(text)),
            ValueRef::Boolean(boolean) => PackedValue::Boolean(boolean),
            ValueRef::Int(number) => PackedValue::Int(number),
            ValueRef::Double(number) => PackedValue::Double(number),
            ValueRef::Compound(value) => {
                self.unpacked_bytes += size(value);
                PackedValue::Unpacked(value.clone())
            }
        };
        self.push(Edit::Set((
            place,
            PackedEntry {
                key,
                value,
                sensitive,
            },
        )));
    }

    #[inline]
    fn key(&mut self, key: Key<'_>) -> PackedKey {
        match key.id {
            Some(id) => PackedKey::Declared(id),
            None => PackedKey::Text(self.text(key.text)),
        }
    }

    fn text(&mut self, text: &str) -> TextRange {
        let start = self.text.len() as u32;
        self.text.push_str(text);
        let end = self.text.len() as u32;
        TextRange { start, end }
    }

    #[inline]
    fn push(&mut self, edit: Edit) {
        self.edits.push(edit);
        if self.edits.len() >= MAX_EDITS || self.text.len() + self.unpacked_bytes >= MAX_BYTES {
            self.flush();
        }
    }
}

/// The bytes that the host allocates for `value`.
fn size(value: &Value) -> usize {
    match value {
        Value::Boolean(_) | Value::Int(_) | Value::Double(_) => 0,
        Value::Text(text) | Value::Other(text) => text.len(),
        Value::Bytes(bytes) => bytes.len(),
        Value::Texts(texts) => texts.iter().map(|text| text.len() + 24).sum(),
        Value::Booleans(items) => items.len(),
        Value::Ints(items) => 8 * items.len(),
        Value::Doubles(items) => 8 * items.len(),
    }
}

impl Drop for Batch<'_> {
    fn drop(&mut self) {
        self.flush();
    }
}

#[cfg(test)]
mod tests {
    use crate::testing::TestTrace;
    use crate::{Enrich, Result, TraceMut, Value};

    struct Large;

    impl Enrich for Large {
        fn enrich(&mut self, trace: TraceMut<'_>) -> Result {
            let mut batch = trace.batch();
            for (key, bytes, is_sent) in [("small", 10, false), ("large", super::MAX_BYTES, true)] {
                batch.set_attribute(0, key, &Value::Bytes(vec![0; bytes]));
                assert_eq!(trace.root().attributes().get(key).is_some(), is_sent);
            }
            Ok(())
        }
    }

    #[test]
    fn bytes_and_lists_fill_a_batch_as_text_does() -> Result {
        TestTrace::new("request").enrich(&mut Large)
    }
}
