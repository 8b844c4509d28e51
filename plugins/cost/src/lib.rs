//! Prices each call whose usage counts. In order of preference, it uses the price in the settings, the cost
//! that the provider reported, or the cloud provider's list price (through the plugin `list-prices`).

mod models;

use std::collections::BTreeMap;

use billing::{Bill, Count, Counts, Item, OPEN_BILL, Price, Priced, Source};
use serde::Deserialize;
use serde_json::{Map, Value};
use spanloom_plugin::{
    Batch, Enrich, Need, Result, Selection, SpanView, TableView, TraceMut, export, key,
};

/// The service tiers that are billed at the standard price.
const USUAL_TIERS: [&str; 6] = [
    "auto",
    "default",
    "on_demand",
    "scale",
    "standard",
    "unspecified",
];

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Cost {
    #[serde(default)]
    prices: Prices,
    /// The currency of `prices`. If there are `prices`, other models are priced only if this is `USD`.
    currency: Option<String>,
    /// A request header whose value becomes `user.id`.
    user_header: Option<String>,
}

/// The configured prices, by model name.
#[derive(Default, Deserialize)]
#[serde(try_from = "BTreeMap<String, Value>")]
struct Prices(BTreeMap<String, Price>);

static USAGE: Selection = Selection::new(
    &["usage."],
    &[
        "gen_ai.usage.",
        "gen_ai.estimated.",
        "gen_ai.operation.name",
        "gen_ai.openai.response.service_tier",
        "gen_ai.provider.name",
        "gen_ai.request.model",
        "gen_ai.response.model",
        "gen_ai.response.service_tier",
        "openai.response.service_tier",
        "prompt_cache.missed_tokens",
        "spanloom.cost.",
    ],
);

export!(Cost: Enrich; prefixes = ["gen_ai."]);

impl TryFrom<BTreeMap<String, Value>> for Prices {
    type Error = String;

    fn try_from(tables: BTreeMap<String, Value>) -> std::result::Result<Self, String> {
        let read = |(model, table): (String, Value)| {
            let table = serde_json::from_value(table).map_err(|error| error.to_string());
            let price = table
                .and_then(Price::parse)
                .map_err(|problem| format!("prices.{model:?}: {problem}"))?;
            Ok((model, price))
        };
        tables
            .into_iter()
            .map(read)
            .collect::<std::result::Result<_, _>>()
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

    fn enrich(&mut self, trace: TraceMut<'_>) -> Result {
        let mut batch = trace.batch();
        for span in trace.snapshot(&USAGE).spans() {
            if span.facts().get(key!("usage.is_repeat")).is_none()
                && let Some(bill) = self.bill(span)
            {
                self.price(span, bill, &mut batch)?;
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
    /// Whether costs in US dollars may be written. They must never be summed with costs in another currency.
    fn allows_dollars(&self) -> bool {
        (self.currency.as_ref()).map_or(self.prices.0.is_empty(), |own| {
            own.eq_ignore_ascii_case("USD")
        })
    }

    /// Returns `None` for a request without usage, whose cost is unknown rather than 0.
    fn bill(&self, span: SpanView<'_>) -> Option<Bill> {
        let attributes = span.attributes();
        let measured = Counts::of_attributes(attributes, "gen_ai.usage.");
        let is_measured = !measured.is_empty();
        let counts = if is_measured {
            measured
        } else {
            Counts::of_attributes(attributes, "gen_ai.estimated.")
        };
        if counts.is_empty() && attributes.get(key!("gen_ai.usage.reported_cost")).is_none() {
            return None;
        }
        let tier = (attributes.text(key!("openai.response.service_tier")))
            .or(attributes.text(key!("gen_ai.response.service_tier")));
        let tier = tier.or(attributes.text(key!("gen_ai.openai.response.service_tier")));
        let generates = matches!(
            attributes.text(key!("gen_ai.operation.name")),
            Some("chat" | "text_completion" | "realtime_inference")
        );
        let lacks_input = counts.has(Count::Output) && !counts.has(Count::Input);
        let lacks_output = generates && !counts.has(Count::Output);
        Some(Bill {
            is_estimate: !is_measured || lacks_input || lacks_output,
            has_other_fees: attributes
                .get(key!("gen_ai.usage.other_tool_calls"))
                .is_some(),
            items: self.items(attributes, counts),
            tier: tier
                .map(str::to_lowercase)
                .filter(|tier| !USUAL_TIERS.contains(&tier.as_str())),
            cloud: span
                .facts()
                .text(key!("usage.cloud"))
                .filter(|_| self.allows_dollars())
                .map(String::from),
            currency: self.currency.as_deref().map(str::to_uppercase),
            missed_tokens: attributes.double(key!("prompt_cache.missed_tokens")),
        })
    }

    fn items(&self, attributes: TableView<'_>, counts: Counts) -> Vec<Item> {
        let own_models = [key!("gen_ai.response.model"), key!("gen_ai.request.model")]
            .map(|key| attributes.text(key));
        let item = |model: Option<&str>, counts| {
            let is_own = model.is_none() || model == own_models[0];
            let models = models::names(&if is_own { own_models } else { [model, None] });
            let price = models
                .iter()
                .find_map(|name| self.prices.0.get(name))
                .cloned();
            Item {
                models,
                counts,
                price,
            }
        };
        let by_model = attributes.text(key!("gen_ai.usage.by_model"));
        let parts: Vec<Map<String, Value>> = by_model
            .and_then(|json| serde_json::from_str(json).ok())
            .unwrap_or_default();
        let mut items = Vec::from_iter(parts.iter().map(|part| {
            let counts = part
                .iter()
                .filter_map(|(name, count)| Some((name.as_str(), count.as_f64()?)));
            item(part.get("model").and_then(Value::as_str), counts.collect())
        }));
        let has_searches = items.iter().any(|item| item.counts.has(Count::WebSearches));
        match items.first_mut() {
            None => items.push(item(None, counts)),
            Some(first) if !has_searches => first
                .counts
                .set(Count::WebSearches, counts.get(Count::WebSearches)),
            Some(_) => {}
        }
        items
    }

    fn price(&self, span: SpanView<'_>, mut bill: Bill, batch: &mut Batch<'_>) -> Result {
        let (index, attributes) = (span.index(), span.attributes());
        let has_own_price = bill.items.iter().any(|item| item.price.is_some());
        let earlier_keys = [
            key!("gen_ai.usage.cost"),
            key!("gen_ai.estimated.cost"),
            key!("spanloom.cost.source"),
            key!("spanloom.cost.currency"),
        ];
        if earlier_keys
            .iter()
            .any(|&key| attributes.get(key).is_some())
        {
            // Another host or tracer has already priced the span. Other tracers' costs are in dollars.
            let is_a_tracers = attributes.get(key!("spanloom.cost.source")).is_none();
            let currency = attributes
                .text(key!("spanloom.cost.currency"))
                .or(is_a_tracers.then_some("USD"));
            let is_in_other_currency = match (currency, &bill.currency) {
                (Some(theirs), Some(ours)) => theirs != ours,
                (theirs, None) => theirs == Some("USD") && !self.allows_dollars(),
                (None, Some(_)) => false,
            };
            if !has_own_price && !is_in_other_currency {
                if is_a_tracers {
                    batch.set_attribute(index, key!("spanloom.cost.source"), "tracer");
                    batch.set_attribute(index, key!("spanloom.cost.currency"), "USD");
                }
                return Ok(());
            }
            earlier_keys
                .into_iter()
                .for_each(|key| batch.remove_attribute(index, key));
        }

        let tier = bill.tier.clone();
        let tier = tier.as_deref();
        let reported = attributes
            .double(key!("gen_ai.usage.reported_cost"))
            .filter(|_| self.allows_dollars());
        let needs_catalogue = |item: &Item| match &item.price {
            Some(price) => {
                let provider = attributes.text(key!("gen_ai.provider.name"));
                let may_be_listed = span.facts().get(key!("usage.cloud")).is_some()
                    || models::may_be_listed(&item.models, provider);
                may_be_listed && price.may_lack_a_rate(&item.counts, tier)
            }
            None => bill.cloud.is_some(),
        };
        if let Some(amount) =
            reported.filter(|_| bill.items.iter().any(|item| item.price.is_none()))
        {
            let source = Source::Provider;
            bill.is_estimate = false;
            bill.settle(
                index,
                &[Some(Priced {
                    amount,
                    is_whole: true,
                    source,
                })],
                batch,
            );
        } else if bill.items.iter().any(needs_catalogue) {
            batch.set_fact(index, OPEN_BILL, &serde_json::to_string(&bill)?);
        } else if !self.prices.0.is_empty() {
            let price = |item: &Item| {
                let (amount, is_whole) = item.price.as_ref()?.apply(&item.counts, tier, None);
                let source = Source::Settings;
                Some(Priced {
                    amount,
                    is_whole,
                    source,
                })
            };
            bill.settle_with(index, price, batch);
        }
        Ok(())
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
        inner.set_fact("usage.is_repeat", true);
        inner.set_attribute("gen_ai.usage.input_tokens", 1_000_000);
        trace.enrich(&mut cost)?;
        assert_eq!(trace.measurements("gen_ai.usage.cost"), [2.75; 2]);
        Ok(())
    }
}
