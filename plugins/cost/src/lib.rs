//! `gen_ai.usage.cost` from a price list, as an attribute and as a metric.

use std::collections::BTreeMap;

use serde::Deserialize;
use spanloom_plugin::{Enrich, Instrument, Need, Selection, TableView, TraceMut, export, key};

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Cost {
    prices: Prices,
    /// A request header whose value becomes `user.id`.
    user_header: Option<String>,
}

/// By the name of the model.
#[derive(Deserialize)]
#[serde(try_from = "BTreeMap<String, serde_json::Value>")]
struct Prices(BTreeMap<String, Price>);

/// For a million tokens.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Price {
    input: f64,
    output: f64,
    /// The same as `input`, if it is left out.
    cached_input: Option<f64>,
}

static USAGE: Selection = Selection::new(
    &[],
    &[
        "gen_ai.usage.",
        "gen_ai.request.model",
        "gen_ai.response.model",
    ],
);

static SPEND: Instrument = Instrument::counter("gen_ai.usage.cost", "")
    .description("What requests have cost, in the currency of the price list.")
    .labels(&[
        "gen_ai.operation.name",
        "gen_ai.provider.name",
        "gen_ai.request.model",
        "gen_ai.response.model",
    ]);

export!(Cost: Enrich; prefixes = ["gen_ai."]);

impl TryFrom<BTreeMap<String, serde_json::Value>> for Prices {
    type Error = String;

    fn try_from(tables: BTreeMap<String, serde_json::Value>) -> Result<Self, String> {
        let read = |(model, table)| match serde_json::from_value::<Price>(table) {
            Ok(price)
                if price
                    .input
                    .min(price.output)
                    .min(price.cached_input.unwrap_or(0.0))
                    >= 0.0 =>
            {
                Ok((model, price))
            }
            Ok(_) => Err(format!("prices.{model:?}: a price is negative")),
            Err(error) => Err(format!("prices.{model:?}: {error}")),
        };
        tables
            .into_iter()
            .map(read)
            .collect::<Result<_, _>>()
            .map(Self)
    }
}

impl Enrich for Cost {
    fn needs(&self) -> Vec<Need> {
        self.user_header
            .iter()
            .cloned()
            .map(Need::RequestHeader)
            .collect()
    }

    fn enrich(&mut self, trace: TraceMut<'_>) -> spanloom_plugin::Result {
        let mut batch = trace.batch();
        // Whether each span, or one above it, has a cost. Other tracers repeat usage on nested spans.
        let mut priced: Vec<bool> = Vec::new();
        for span in trace.snapshot(&USAGE).spans() {
            let is_priced_above = span
                .ancestor()
                .is_some_and(|above| priced[above.position()]);
            let cost = self.of(span.attributes()).filter(|_| !is_priced_above);
            priced.push(is_priced_above || cost.is_some());
            if let Some(cost) = cost {
                batch.set_attribute(span.index(), key!("gen_ai.usage.cost"), cost);
                batch.measure(span.index(), &SPEND, cost);
            }
        }
        if let Some(header) = &self.user_header
            && let Some(user) = (trace.root().facts())
                .text(&format!("http.request.header.{}", header.to_lowercase()))
        {
            batch.set_attribute(0, "user.id", &user);
        }
        Ok(())
    }
}

impl Cost {
    /// A request without usage or without a price has no cost, which is not a cost of 0.
    fn of(&self, attributes: TableView<'_>) -> Option<f64> {
        let price = [key!("gen_ai.response.model"), key!("gen_ai.request.model")]
            .into_iter()
            .find_map(|key| self.prices.0.get(attributes.text(key)?))?;
        let input = attributes.double(key!("gen_ai.usage.input_tokens"))?;
        let cached = attributes.double(key!("gen_ai.usage.cache_read.input_tokens"));
        let cached = cached.unwrap_or(0.0).min(input);
        let output = attributes
            .double(key!("gen_ai.usage.output_tokens"))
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
    fn cached_tokens_have_their_own_price() -> spanloom_plugin::Result {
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
        assert_eq!(trace.measurements("gen_ai.usage.cost"), [2.75]);

        let inner = span.add_child("attempt", 0, 1);
        inner.set_attribute("gen_ai.request.model", "m");
        inner.set_attribute("gen_ai.usage.input_tokens", 1_000_000);
        trace.enrich(&mut cost)?;
        assert_eq!(trace.measurements("gen_ai.usage.cost"), [2.75; 2]);
        Ok(())
    }
}
