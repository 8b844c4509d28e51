//! Editing a trace in one call.

use crate::bindings::spanloom::plugin::packed::FlatEdit;
use crate::flat::{self, Heap};
use crate::{Instrument, Key, SpanKind, StatusCode, TraceMut, Value, ValueRef, raw};

/// A batch is sent when it reaches either limit, which keeps it well under the host's limit for one call.
const MAX_EDITS: usize = 1024;
const MAX_BYTES: usize = 64 << 10;
/// The value of an edit that has none.
const NOTHING: ValueRef<'_> = ValueRef::Int(0);

/// Collects edits and sends them to the host in one call, in order. See [`Snapshot`](crate::Snapshot).
///
/// The edits are sent when the batch is dropped or [flushed](Self::flush), or earlier if it fills up. Spans
/// are identified by index.
pub struct Batch<'a> {
    raw: &'a raw::Edits,
    edits: Vec<[u64; 4]>,
    heap: Heap,
    /// The total size of the byte and list values in `heap`.
    unpacked_bytes: usize,
}

impl<'a> TraceMut<'a> {
    /// An empty batch of edits to this trace.
    pub fn batch(&self) -> Batch<'a> {
        Batch {
            raw: self.edits,
            edits: Vec::with_capacity(32),
            heap: Heap {
                text: String::with_capacity(256),
                values: Vec::new(),
            },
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
        self.set(
            FlatEdit::SetAttribute,
            span,
            key.into(),
            value.into(),
            false,
        );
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
        self.set(
            FlatEdit::SetAttribute,
            span,
            key.into(),
            value.into(),
            sensitive,
        );
    }

    /// Adds or replaces a fact, for the plugins and formatters after this one.
    pub fn set_fact<'k, 'v>(
        &mut self,
        span: u32,
        key: impl Into<Key<'k>>,
        value: impl Into<ValueRef<'v>>,
    ) {
        self.set(FlatEdit::SetFact, span, key.into(), value.into(), false);
    }

    /// Removes an attribute, even one that is hidden from this plugin.
    pub fn remove_attribute<'k>(&mut self, span: u32, key: impl Into<Key<'k>>) {
        let key = self.heap.add_key(key.into());
        self.push(FlatEdit::RemoveAttribute, span, key, NOTHING, false);
    }

    /// Renames a span.
    pub fn set_name(&mut self, span: u32, name: &str) {
        self.push(FlatEdit::SetName, span, 0, name.into(), false);
    }

    /// Changes a span's kind.
    pub fn set_kind(&mut self, span: u32, kind: SpanKind) {
        self.push(FlatEdit::SetKind, span, kind as u64, NOTHING, false);
    }

    /// Changes a span's status.
    pub fn set_status(&mut self, span: u32, code: StatusCode, message: &str) {
        self.push(
            FlatEdit::SetStatus,
            span,
            code as u64,
            message.into(),
            false,
        );
    }

    /// See [`SpanMut::measure`](crate::SpanMut::measure).
    pub fn measure(&mut self, span: u32, instrument: &Instrument, value: f64) {
        if let Some(id) = instrument.id() {
            self.push(FlatEdit::Measure, span, id.into(), value.into(), false);
        }
    }

    /// Sends the pending edits, so that later reads see them and later edits apply after them.
    pub fn flush(&mut self) {
        if !self.edits.is_empty() {
            let Heap { text, values } = &mut self.heap;
            self.raw.apply_flat(self.edits.as_flattened(), text, values);
            self.edits.clear();
            text.clear();
            values.clear();
            self.unpacked_bytes = 0;
        }
    }

    #[inline]
    fn set(
        &mut self,
        edit: FlatEdit,
        span: u32,
        key: Key<'_>,
        value: ValueRef<'_>,
        sensitive: bool,
    ) {
        let key = self.heap.add_key(key);
        self.push(edit, span, key, value, sensitive);
    }

    fn push(&mut self, edit: FlatEdit, span: u32, key: u64, value: ValueRef<'_>, sensitive: bool) {
        if let ValueRef::Compound(value) = value {
            self.unpacked_bytes += size(value);
        }
        let [key, flags, value] = self.heap.add_entry(key, value, sensitive);
        self.edits
            .push([flat::join(edit as u32, span), key, flags, value]);
        let bytes = self.heap.text.len() + self.unpacked_bytes;
        if self.edits.len() >= MAX_EDITS || bytes >= MAX_BYTES {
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
