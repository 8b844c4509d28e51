//! Marks LLM requests whose prompt is long.

use spanloom_plugin::{Enrich, Result, TraceMut, export};

/// The fields are its settings: `--set plugins.NAME.config.long_from=1000`.
#[derive(serde::Deserialize)]
#[serde(deny_unknown_fields)]
struct Plugin {
    long_from: Option<i64>,
}

impl Enrich for Plugin {
    fn enrich(&mut self, trace: TraceMut<'_>) -> Result {
        for span in trace.spans() {
            if let Some(tokens) = span.facts().int("llm.usage.input_tokens") {
                let long = tokens >= self.long_from.unwrap_or(4096);
                span.set_attribute("prompt.size", if long { "long" } else { "short" });
            }
        }
        Ok(())
    }
}

export!(Plugin: Enrich; prefixes = ["llm."]);

#[cfg(test)]
mod tests {
    use spanloom_plugin::testing::{TestTrace, configure};

    #[test]
    fn a_prompt_at_the_limit_is_long() -> spanloom_plugin::Result {
        let trace = TestTrace::new("chat");
        trace.root().set_fact("llm.usage.input_tokens", 10);
        trace.enrich(&mut configure::<super::Plugin>(r#"{"long_from":10}"#)?)?;
        let size = trace.root().attributes().text("prompt.size");
        assert_eq!(size.as_deref(), Some("long"));
        Ok(())
    }
}
