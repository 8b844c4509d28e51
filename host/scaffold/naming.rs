//! Puts a service's name before the names of LLM spans.

use spanloom_plugin::{Name, Span, export};

/// The fields are its settings: `--set plugins.NAME.config.service=support`.
#[derive(serde::Deserialize)]
#[serde(deny_unknown_fields)]
struct Plugin {
    service: Option<String>,
}

impl Name for Plugin {
    fn name(&mut self, span: Span<'_>) -> Option<String> {
        span.facts().get("llm.operation")?;
        let service = self.service.as_deref().unwrap_or("llm");
        Some(format!("{service}: {}", span.name()))
    }
}

export!(Plugin: Name; prefixes = ["llm."]);

#[cfg(test)]
mod tests {
    use spanloom_plugin::testing::{TestTrace, configure};

    #[test]
    fn the_service_comes_first() -> spanloom_plugin::Result {
        let trace = TestTrace::new("chat m");
        trace.root().set_fact("llm.operation", "chat");
        trace.name(&mut configure::<super::Plugin>(r#"{"service":"a"}"#)?);
        assert_eq!(trace.root().name(), "a: chat m");
        Ok(())
    }
}
