//! A span's attributes including the pending edits, which a snapshot does not show.

use spanloom_plugin::{Batch, Key, SpanView, ValueRef};

pub(crate) struct Attributes<'a, 'b, 't> {
    pub(crate) span: u32,
    pub(crate) entries: Vec<(Key<'a>, ValueRef<'a>)>,
    pub(crate) batch: &'b mut Batch<'t>,
}

impl<'a, 'b, 't> Attributes<'a, 'b, 't> {
    pub(crate) fn new(span: SpanView<'a>, batch: &'b mut Batch<'t>) -> Self {
        // Reserve space for the attributes that are added to an engine's span.
        let mut entries = Vec::with_capacity(span.attributes().iter().len() + 8);
        entries.extend(
            span.attributes()
                .iter()
                .map(|entry| (entry.key, entry.value)),
        );
        Self {
            span: span.index(),
            entries,
            batch,
        }
    }

    pub(crate) fn get(&self, key: Key<'_>) -> Option<ValueRef<'a>> {
        let entry = self.entries.iter().find(|entry| entry.0 == key)?;
        Some(entry.1)
    }

    pub(crate) fn text(&self, key: Key<'_>) -> Option<&'a str> {
        self.get(key)?.as_text()
    }

    pub(crate) fn count(&self, key: Key<'_>) -> Option<i64> {
        match self.get(key)? {
            ValueRef::Int(count) => Some(count),
            ValueRef::Double(count) => Some(count as i64),
            // `tracing-opentelemetry` writes an unsigned number as text.
            ValueRef::Text(digits) => digits.parse().ok(),
            _ => None,
        }
    }

    pub(crate) fn set(&mut self, key: Key<'a>, value: impl Into<ValueRef<'a>>) {
        self.entries.retain(|(own, _)| *own != key);
        self.fill(key, Some(value));
    }

    /// Sets `key` unless it already has a value.
    pub(crate) fn fill(&mut self, key: Key<'a>, value: Option<impl Into<ValueRef<'a>>>) {
        if let Some(value) = value.filter(|_| self.get(key).is_none()).map(Into::into) {
            self.entries.push((key, value));
            self.batch.set_attribute(self.span, key, value);
        }
    }

    pub(crate) fn remove(&mut self, key: Key<'_>) {
        self.remove_where(|found, _| found == key);
    }

    pub(crate) fn remove_where(&mut self, is_unwanted: impl Fn(Key<'_>, ValueRef<'_>) -> bool) {
        for (key, _) in self
            .entries
            .extract_if(.., |entry| is_unwanted(entry.0, entry.1))
        {
            self.batch.remove_attribute(self.span, key);
        }
    }
}
