//! Adds `gen_ai.usage.cost` from a price list, and `user.id` from a request header.
//! `spanloom.toml` beside this project has its settings.

use std::collections::BTreeMap;

use serde::Deserialize;
use spanloom_plugin::{Enrich, Result, Span, TraceMut, export};

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Cost {
    /// By the name of the model.
    prices: BTreeMap<String, Price>,
    /// The plugin must be granted this header too.
    user_header: Option<String>,
}

/// For a million tokens.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Price {
    input: f64,
    output: f64,
    /// The same as `input`, if it is left out.
    cached_input: Option<f64>,
}

export!(Cost: Enrich; prefixes = ["gen_ai."]);

impl Enrich for Cost {
    fn enrich(&mut self, trace: TraceMut<'_>) -> Result {
        for span in trace.spans() {
            if let Some(cost) = self.of(*span) {
                span.set_attribute("gen_ai.usage.cost", cost);
            }
        }
        if let Some(header) = &self.user_header
            && let Some(user) = trace
                .root()
                .facts()
                .text(&format!("http.request.header.{}", header.to_lowercase()))
        {
            trace.root().set_attribute("user.id", user);
        }
        Ok(())
    }
}

impl Cost {
    /// This reads what `genai` wrote, so the cost stands on the one span that has the usage. A
    /// request without usage or without a price has no cost, which is not a cost of 0.
    fn of(&self, span: Span<'_>) -> Option<f64> {
        let attributes = span.attributes();
        let price = ["gen_ai.response.model", "gen_ai.request.model"]
            .iter()
            .find_map(|key| self.prices.get(&attributes.text(key)?))?;
        let input = attributes.double("gen_ai.usage.input_tokens")?;
        let cached = attributes
            .double("gen_ai.usage.cache_read.input_tokens")
            .unwrap_or(0.0);
        let output = attributes
            .double("gen_ai.usage.output_tokens")
            .unwrap_or(0.0);
        let total = (input - cached) * price.input
            + cached * price.cached_input.unwrap_or(price.input)
            + output * price.output;
        Some(total / 1e6)
    }
}

#[cfg(test)]
mod tests {
    use spanloom_plugin::testing::{TestTrace, configure};

    use super::*;

    #[test]
    fn cached_tokens_have_their_own_price() -> Result {
        let mut cost: Cost =
            configure(r#"{"prices":{"m":{"input":2,"cached_input":1,"output":10}}}"#)?;
        let trace = TestTrace::new("chat m");
        let span = trace.root();
        span.set_attribute("gen_ai.request.model", "m");
        trace.enrich(&mut cost)?;
        assert_eq!(span.attributes().get("gen_ai.usage.cost"), None);

        span.set_attribute("gen_ai.usage.input_tokens", 1_000_000);
        span.set_attribute("gen_ai.usage.cache_read.input_tokens", 250_000);
        span.set_attribute("gen_ai.usage.output_tokens", 100_000);
        trace.enrich(&mut cost)?;
        assert_eq!(span.attributes().double("gen_ai.usage.cost"), Some(2.75));
        Ok(())
    }
}
