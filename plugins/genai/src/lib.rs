//! The OpenTelemetry GenAI semantic conventions (v1.41), from the host's `llm.*` facts.

mod attributes;
mod engines;
mod errors;
mod events;
mod messages;

use serde::Deserialize;
use spanloom_plugin::{
    Enrich, Entry, Inherited, Name, Result, Span, SpanMut, TraceMut, Value, export,
};

#[derive(Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Genai {
    /// `gen_ai.provider.name`, for spans that do not name their provider.
    provider: Option<String>,
    /// `gen_ai.request.model`, for an engine's spans that do not name their model.
    model: Option<String>,
    /// Whether to write `gen_ai.usage.*`. Off when the engine's own spans carry it.
    usage: bool,
    /// Whether to export the content that the host recorded.
    content: bool,
    /// Whether to add the older names that TensorRT-LLM and vLLM use.
    legacy_names: bool,
    /// The name of each request's span in this trace, by index. `enrich` has the facts at hand, and
    /// asking the host for them again would cost a fifth of the plugin's time.
    #[serde(skip)]
    names: Vec<(u32, String)>,
}

/// A span's `llm.*` facts, fetched in one call.
struct Facts(Vec<Entry>);

export!(Genai: Enrich, Name; prefixes = ["llm.", "gen_ai."]);

impl Default for Genai {
    fn default() -> Self {
        Self {
            provider: None,
            model: None,
            usage: true,
            content: true,
            legacy_names: false,
            names: Vec::new(),
        }
    }
}

impl Enrich for Genai {
    fn enrich(&mut self, trace: TraceMut<'_>) -> Result {
        self.names.clear();
        let collected = trace.spans_with("gen_ai.");
        let mut outer_usage = outer_usage();
        for span in trace.spans_with("llm.") {
            let facts = Facts(span.facts().entries("llm."));
            events::add(span, &facts);
            if let Some(operation) = facts.text("llm.operation").map(attributes::operation) {
                self.names.push((
                    span.index(),
                    span_name(operation, facts.text("llm.request.model")),
                ));
            }
            let usage = self.usage && outer_usage.above(*span).is_none();
            self.describe(span, facts, usage);
        }
        let mut outer = engines::Outer::new();
        for span in collected {
            engines::update(span, self, &mut outer);
            if !self.content {
                errors::remove_status_text(span);
            }
        }
        if !self.content {
            trace.spans().for_each(errors::remove_content);
        }
        Ok(())
    }
}

impl Name for Genai {
    fn name(&mut self, span: Span<'_>) -> Option<String> {
        let found = (self.names).binary_search_by_key(&span.index(), |&(index, _)| index);
        Some(std::mem::take(&mut self.names[found.ok()?].1))
    }
}

fn span_name(operation: &str, model: Option<&str>) -> String {
    match model {
        Some(model) if !model.is_empty() => [operation, " ", model].concat(),
        _ => operation.into(),
    }
}

/// Back ends add up usage over nested spans, so the outermost that has it speaks for the rest.
fn outer_usage() -> Inherited<()> {
    Inherited::new(|span| (!span.attributes().entries("gen_ai.usage.").is_empty()).then_some(()))
}

impl Genai {
    fn describe(&self, span: SpanMut<'_>, facts: Facts, usage: bool) {
        let mut out = Vec::with_capacity(facts.0.len() + 8);
        if let Some(operation) = facts.text("llm.operation") {
            attributes::of_request(*span, operation, &facts, self, &mut out);
        }
        if self.content {
            messages::write(&facts, &mut out);
        }
        attributes::renamed(facts, usage, self, &mut out);
        span.attributes().set_all(&out);
    }
}

impl Facts {
    fn get(&self, key: &str) -> Option<&Value> {
        let entry = self.0.iter().find(|entry| entry.key == key)?;
        Some(&entry.value)
    }

    fn text(&self, key: &str) -> Option<&str> {
        self.get(key)?.as_text()
    }

    fn instant(&self, key: &str) -> Option<u64> {
        self.get(key)?.as_int()?.try_into().ok()
    }
}

#[cfg(test)]
mod tests {
    use spanloom_plugin::testing::{TestTrace, configure};

    use super::*;

    fn chat(span: SpanMut<'_>) {
        span.set_fact("llm.operation", "chat");
        span.set_fact("llm.request.model", "m");
        span.set_fact("llm.usage.input_tokens", 7);
    }

    #[test]
    fn of_nested_spans_only_the_outermost_carries_usage() {
        let trace = TestTrace::new("agent");
        let first = trace.root().add_child("first", 0, 1);
        let second = trace.root().add_child("second", 1, 2);
        let attempt = first.add_child("route", 0, 1).add_child("attempt", 0, 1);
        [first, second, attempt].into_iter().for_each(chat);

        trace.enrich(&mut Genai::default()).unwrap();

        let usage = |span: SpanMut<'_>| span.attributes().int("gen_ai.usage.input_tokens");
        assert_eq!(
            [first, second, attempt].map(usage),
            [Some(7), Some(7), None]
        );
    }

    #[test]
    fn usage_can_be_left_to_the_engine_under_both_names() {
        let trace = TestTrace::new("POST");
        chat(trace.root());
        let mut genai: Genai = configure(r#"{"usage":false,"legacy_names":true}"#).unwrap();
        trace.enrich(&mut genai).unwrap();
        trace.name(&mut genai);
        assert_eq!(trace.root().attributes().entries("gen_ai.usage."), []);
        assert_eq!(trace.root().name(), "chat m");
    }

    #[test]
    fn a_span_that_never_ended_has_no_end_to_end_latency() {
        let trace = TestTrace::new("POST");
        chat(trace.root());
        trace.root().set_attribute("spanloom.unfinished", true);
        trace.enrich(&mut Genai::default()).unwrap();
        assert_eq!(trace.root().attributes().entries("gen_ai.latency."), []);
    }
}
