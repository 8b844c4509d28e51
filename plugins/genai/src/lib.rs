//! The OpenTelemetry GenAI semantic conventions (v1.41), from the host's `llm.*` facts.

mod attributes;
mod call;
mod collected;
mod counting;
mod earlier;
mod edited;
mod engines;
mod errors;
mod estimate;
mod events;
mod messages;
mod metrics;
mod other_names;
mod parts;
mod provider;
mod served;
mod sglang;
mod tools;

use serde::Deserialize;
use spanloom_plugin::{Batch, Enrich, Result, Selection, SpanView, TraceMut, export, key};

use crate::call::Call;
use crate::earlier::Earlier;

#[derive(Default, Deserialize)]
#[serde(transparent)]
struct Genai {
    options: Options,
    #[serde(skip)]
    estimator: estimate::Estimator,
    #[serde(skip)]
    served: served::ServedModels,
}

#[derive(Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Options {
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
}

/// The host's facts and the engines' attributes that this plugin reads.
static SELECTION: Selection = Selection::new(
    &["llm.", "upstream.", "image.operation", "request.is_repeat"],
    &[
        "gen_ai.",
        "spanloom.unfinished",
        "spanloom.cost.",
        "module",
        "rid",
        "openinference.span.kind",
        "llm.token_count.",
        "llm.usage.total_tokens",
        "llm.model_name",
        "llm.provider",
        "llm.system",
        "embedding.model_name",
    ],
);

export!(Genai: Enrich; prefixes = ["llm.", "gen_ai.", "image.operation", "openinference."]);

impl Default for Options {
    fn default() -> Self {
        Self {
            provider: None,
            model: None,
            usage: true,
            content: true,
            legacy_names: false,
        }
    }
}

impl Enrich for Genai {
    fn enrich(&mut self, trace: TraceMut<'_>) -> Result {
        let snapshot = trace.snapshot(&SELECTION);
        let mut batch = trace.batch();
        let mut has_described = false;
        let mut calls = Vec::with_capacity(snapshot.spans().len());
        for span in snapshot.spans() {
            has_described |= self.options.describe(trace, span, &mut batch);
            let mut call = Call::of_facts(
                span,
                provider::cloud(span.facts(), self.options.provider.as_deref()),
                self.options.legacy_names,
            );
            self.estimator.visit(span, &mut call);
            calls.push(call);
        }
        let described;
        let has_collected = snapshot.spans().any(collected::is_collected);
        if has_collected {
            // An engine's span inherits from its ancestors, so apply the edits to them first.
            batch.flush();
            described = has_described.then(|| trace.snapshot(&SELECTION));
            let now = described.as_ref().unwrap_or(&snapshot);
            let parts = parts::of_all(*trace, &snapshot);
            collected::update_all(
                *trace,
                &snapshot,
                now,
                &parts,
                &self.options,
                &mut calls,
                &mut batch,
            );
        }
        let earlier = (has_collected || trace.partial().is_some())
            .then(|| Earlier::recall(*trace, &snapshot, &mut calls));
        let verdicts = counting::decide(&snapshot, &calls);
        if let Some(earlier) = earlier {
            earlier.remember(&snapshot, &calls, &verdicts);
        }
        counting::apply(
            &snapshot,
            &mut calls,
            &verdicts,
            self.options.usage,
            &mut batch,
        );
        for call in calls.iter().filter(|call| !call.amounts.is_empty()) {
            if let Some(cloud) = call.cloud {
                batch.set_fact(call.span, key!("usage.cloud"), cloud);
            }
        }
        for span in snapshot.spans() {
            if let Some(operation) = attributes::operation(span) {
                let model = span.facts().text(key!("llm.request.model"));
                batch.set_name(span.index(), &span_name(operation, model));
            }
        }
        metrics::measure(&snapshot, &calls, &verdicts, &mut self.served, &mut batch);
        drop(batch);
        if !self.options.content {
            for span in snapshot
                .spans()
                .filter(|&span| collected::is_collected(span))
            {
                errors::remove_status_text(trace.edit(span.live()));
            }
            trace.spans().for_each(errors::remove_content);
        }
        Ok(())
    }
}

fn span_name(operation: &str, model: Option<&str>) -> String {
    match model {
        Some(model) if !model.is_empty() => [operation, " ", model].concat(),
        _ => operation.into(),
    }
}

impl Options {
    /// Turns a span's `llm.*` facts, except usage, into attributes and events. Returns whether it had any.
    fn describe(&self, trace: TraceMut<'_>, span: SpanView<'_>, batch: &mut Batch<'_>) -> bool {
        if !span.facts().has_prefix("llm.") {
            return false;
        }
        events::add(trace.edit(span.live()), span.facts());
        attributes::of_request(span, self, batch);
        if self.content {
            messages::write(span, batch);
        }
        attributes::renamed(span, self, batch);
        true
    }
}

#[cfg(test)]
mod tests {
    use spanloom_plugin::SpanMut;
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
