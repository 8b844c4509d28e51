//! Masks email addresses, card and phone numbers, keys and the user's own patterns, wherever a trace
//! has text.

mod cards;
mod finder;
mod json;
mod mask;

use serde::Deserialize;
use spanloom_plugin::{
    Enrich, Event, Need, Result, Selection, SpanMut, SpanView, StatusCode, TableMut, TableView,
    TraceMut, Value, ValueRef, export,
};

use crate::finder::Finder;

#[derive(Deserialize)]
#[serde(try_from = "Settings")]
struct Redact(Finder);

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Settings {
    /// Regular expressions, in addition to the built-in kinds.
    patterns: Vec<String>,
}

static EVERYTHING: Selection = Selection::new(&[""], &[""]).every_span().events(&[""]);

export!(Redact: Enrich);

impl TryFrom<Settings> for Redact {
    type Error = String;

    fn try_from(settings: Settings) -> std::result::Result<Self, String> {
        Finder::new(&settings.patterns).map(Self)
    }
}

impl Enrich for Redact {
    fn needs(&self) -> Vec<Need> {
        vec![Need::Content]
    }

    fn enrich(&mut self, trace: TraceMut<'_>) -> Result {
        for span in trace.snapshot(&EVERYTHING).spans() {
            self.mask_span(span, trace.edit(span.live()));
        }
        Ok(())
    }
}

impl Redact {
    fn mask_span(&self, span: SpanView<'_>, edits: SpanMut<'_>) {
        self.mask_table(span.facts(), edits.facts());
        self.mask_table(span.attributes(), edits.attributes());
        for event in span.events() {
            self.mask_table(event.attributes, edits.event_attributes(event.index));
        }
        if span.events().any(|event| self.mask(event.name).is_some()) {
            self.rename_events(edits);
        }
        for ((_, attributes), index) in edits.links().into_iter().zip(0..) {
            for entry in attributes.entries("") {
                if let Some(masked) = self.masked_value((&entry.value).into()) {
                    edits.link_attributes(index).set(&entry.key, masked);
                }
            }
        }
        if let Some(name) = self.mask(span.name()) {
            edits.set_name(&name);
        }
        if span.status() == StatusCode::Error
            && let Some(message) = self.mask(&edits.status_message())
        {
            edits.set_status(StatusCode::Error, &message);
        }
        // A tensor of strings cannot be edited, so drop its data.
        for tensor in edits.tensors() {
            if tensor.dtype == "BYTES" && tensor.size > 0 {
                edits.drop_tensor_data(tensor.index);
            }
        }
    }

    /// An entry that was sensitive stays so.
    fn mask_table(&self, table: TableView<'_>, edits: TableMut<'_>) {
        for entry in table.iter() {
            if let Some(masked) = self.masked_value(entry.value) {
                edits.set(entry.key.as_str(), masked);
            }
        }
    }

    /// Masks event names, where loggers put their messages. An event cannot be renamed, so it is replaced by
    /// a copy. The copied attributes are marked sensitive, since they no longer show who wrote them.
    fn rename_events(&self, span: SpanMut<'_>) {
        for Event {
            index,
            name,
            time,
            attributes,
            ..
        } in span.events().into_iter().rev()
        {
            let Some(name) = self.mask(&name) else {
                continue;
            };
            let mut entries = attributes.entries("");
            entries.iter_mut().for_each(|entry| entry.sensitive = true);
            span.add_event(&name, time).set_all(&entries);
            span.remove_event(index);
        }
    }

    /// The masked value, or `None` if there is nothing to mask.
    fn masked_value(&self, value: ValueRef<'_>) -> Option<Value> {
        match value {
            ValueRef::Text(text) => self.mask(text).map(Value::Text),
            ValueRef::Compound(Value::Other(any)) => {
                json::mask_any_value(&self.0, any).map(Value::Other)
            }
            ValueRef::Compound(Value::Bytes(bytes)) => {
                let masked = self.mask(&String::from_utf8_lossy(bytes))?;
                Some(Value::Bytes(masked.into()))
            }
            ValueRef::Compound(Value::Texts(texts)) => {
                let mut masked: Option<Vec<String>> = None;
                for (index, text) in texts.iter().enumerate() {
                    if let Some(text) = self.mask(text) {
                        masked.get_or_insert_with(|| texts.clone())[index] = text;
                    }
                }
                masked.map(Value::Texts)
            }
            _ => None,
        }
    }

    fn mask(&self, text: &str) -> Option<String> {
        json::mask_text(&self.0, text)
    }
}
