//! Copies headers, baggage and fields into attributes, and then sets, maps, renames and removes
//! attributes.

mod settings;

use spanloom_plugin::{
    Batch, Enrich, Need, Result, Selection, SpanView, TraceMut, ValueRef, export,
};

use crate::settings::Attributes;

static GRANTED: Selection = Selection::new(&["http.request.header.", "exchange."], &[]);
static ALL: Selection = Selection::new(&[], &[""]);

export!(Attributes: Enrich);

impl Enrich for Attributes {
    fn needs(&self) -> Vec<Need> {
        self.copy
            .values()
            .map(|source| source.need.clone())
            .collect()
    }

    fn enrich(&mut self, trace: TraceMut<'_>) -> Result {
        let mut batch = trace.batch();
        if !self.copy.is_empty() {
            for span in trace.snapshot(&GRANTED).spans() {
                for (key, source) in &self.copy {
                    if let Some(fact) = span
                        .facts()
                        .iter()
                        .find(|fact| fact.key.as_str() == source.fact)
                    {
                        batch.set_attribute_with_sensitivity(
                            span.index(),
                            key,
                            fact.value,
                            fact.sensitive,
                        );
                    }
                }
            }
        }
        for (key, value) in &self.set {
            batch.set_attribute(0, key, value);
        }
        if !self.map.is_empty() {
            batch.flush();
            for span in trace.snapshot(&ALL).spans() {
                self.map_values(span, &mut batch);
            }
        }
        if self.rename.is_empty() && self.remove.is_empty() {
            return Ok(());
        }
        batch.flush();
        for span in trace.snapshot(&ALL).spans() {
            // Remove all the old keys before setting the new ones, so that two keys can be swapped.
            let new_key = |key: &str| self.rename.get(key);
            for entry in span.attributes().iter() {
                if new_key(entry.key.as_str()).is_some() || self.removes(entry.key.as_str()) {
                    batch.remove_attribute(span.index(), entry.key);
                }
            }
            for entry in span.attributes().iter() {
                if let Some(key) = new_key(entry.key.as_str()).filter(|key| !self.removes(key)) {
                    batch.set_attribute_with_sensitivity(
                        span.index(),
                        key,
                        entry.value,
                        entry.sensitive,
                    );
                }
            }
        }
        Ok(())
    }
}

impl Attributes {
    /// Replaces values according to `map`. A value that is not in its key's table is left unchanged.
    fn map_values(&self, span: SpanView<'_>, batch: &mut Batch<'_>) {
        for (key, table) in &self.map {
            let new = match span.attributes().get(key.as_str()) {
                Some(ValueRef::Text(text)) => table.get(text),
                Some(ValueRef::Int(number)) => table.get(&number.to_string()),
                _ => None,
            };
            if let Some(new) = new {
                batch.set_attribute(span.index(), key, new);
            }
        }
    }

    fn removes(&self, key: &str) -> bool {
        self.remove
            .iter()
            .any(|pattern| match pattern.strip_suffix('*') {
                Some(prefix) => key.starts_with(prefix),
                None => key == pattern,
            })
    }
}

#[cfg(test)]
mod tests {
    use spanloom_plugin::Entry;
    use spanloom_plugin::testing::{TestTrace, configure};

    use super::*;

    #[test]
    fn a_key_becomes_its_team_and_an_unknown_one_stays_a_hash() -> Result {
        let mut plugin: Attributes = configure(
            r#"{"copy": {"tenant.id": "key-hash"}, "map": {"tenant": {"id": {"3f.a": "support"}}}}"#,
        )?;
        for (hash, tenant) in [("3f.a", "support"), ("77", "77")] {
            let trace = TestTrace::new("request");
            trace.root().set_fact("http.request.header.:key-hash", hash);
            trace.enrich(&mut plugin)?;
            assert_eq!(
                trace.root().attributes().entries(""),
                [Entry::new("tenant.id", tenant)]
            );
        }
        Ok(())
    }

    #[test]
    fn it_copies_and_sets_and_then_renames_and_removes() -> Result {
        let mut plugin: Attributes = configure(
            r#"{"copy": {"tenant": {"id": "header:X-Tenant"}, "absent": "baggage:k"}, "set": {"zone": 3},
                "rename": {"a": "b", "b": "a", "zone": "cloud.zone"}, "remove": ["url.*", "c"]}"#,
        )?;
        let trace = TestTrace::new("request");
        trace
            .root()
            .set_fact("http.request.header.x-tenant", "acme");
        for key in ["a", "b", "c", "cc", "url.path"] {
            trace.root().set_attribute(key, key);
        }
        trace.enrich(&mut plugin)?;
        let expected = [
            Entry::new("cc", "cc"),
            Entry::new("tenant.id", "acme"),
            Entry::new("b", "a"),
            Entry::new("a", "b"),
            Entry::new("cloud.zone", 3),
        ];
        assert_eq!(trace.root().attributes().entries(""), expected);
        Ok(())
    }
}
