//! One call's bill, and the attributes and metrics written for it.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use spanloom_plugin::text::printable;
use spanloom_plugin::{Batch, Instrument, key, log, store};

use crate::{Count, Counts, Price};

/// The fact that passes a bill to `list-prices` when pricing it needs the catalogue.
pub const OPEN_BILL: &str = "usage.open_bill";

const LABELS: &[&str] = &[
    "gen_ai.operation.name",
    "gen_ai.provider.name",
    "gen_ai.request.model",
    "gen_ai.response.model",
];
static COST: Instrument = Instrument::counter("gen_ai.usage.cost", "")
    .description(
        "What requests have cost, in the currency of the price list, or else in US dollars.",
    )
    .labels(LABELS);
static ESTIMATED_COST: Instrument = Instrument::counter("gen_ai.estimated.cost", "")
    .description("The same for the requests whose tokens or rates are not all known.")
    .labels(LABELS);
static UNPRICED: Instrument = Instrument::counter("gen_ai.usage.unpriced_requests", "{request}")
    .description("Requests with usage whose model has no price.")
    .labels(LABELS);

/// What one call is billed for.
#[derive(Deserialize, Serialize)]
pub struct Bill {
    /// One item for each model that contributed to the call.
    pub items: Vec<Item>,
    /// The service tier, in lower case. `None` for the standard tier.
    pub tier: Option<String>,
    /// The counts are estimates, or some are missing.
    pub is_estimate: bool,
    /// The server ran tools whose fees are not in the list prices.
    pub has_other_fees: bool,
    /// The provider whose list prices apply to a model with no price in the settings.
    pub cloud: Option<String>,
    /// The currency of the prices in the settings, if configured.
    pub currency: Option<String>,
    /// Input tokens that could have come from the prompt cache.
    pub missed_tokens: Option<f64>,
}

/// One model's part of a bill.
#[derive(Deserialize, Serialize)]
pub struct Item {
    /// The names that the model may be listed under, most specific first.
    pub models: Vec<String>,
    /// The model's usage.
    pub counts: Counts,
    /// The model's price in the settings, if any.
    pub price: Option<Price>,
}

/// The result of pricing an item.
pub struct Priced {
    /// The cost.
    pub amount: f64,
    /// Whether every count that was used had a rate.
    pub is_whole: bool,
    /// Where the rates came from.
    pub source: Source,
}

/// Where a price came from. The strings are the catalogue's version.
#[derive(Clone, PartialEq)]
pub enum Source {
    /// The user's price list.
    Settings,
    /// The user's price list, with missing rates derived from the catalogue's ratios.
    SettingsAndCatalogue(String),
    /// The cost that the response reported.
    Provider,
    /// The list price.
    Catalogue(String),
}

impl Item {
    /// The same item as if `tokens` had been read from the cache rather than written to it.
    fn with_cached(&self, tokens: f64) -> Self {
        let mut counts = self.counts.clone();
        counts.set(Count::CacheRead, counts.get(Count::CacheRead) + tokens);
        counts.set(
            Count::CacheWrite,
            (counts.get(Count::CacheWrite) - tokens).max(0.0),
        );
        Self {
            models: self.models.clone(),
            counts,
            price: self.price.clone(),
        }
    }
}

impl Source {
    fn name(&self) -> String {
        match self {
            Self::Settings => "settings".into(),
            Self::SettingsAndCatalogue(version) => format!("settings, {version}"),
            Self::Provider => "provider".into(),
            Self::Catalogue(version) => version.clone(),
        }
    }
}

impl Bill {
    /// Prices each item, and writes the cost on a span, along with the extra cost of a prompt cache miss.
    pub fn settle_with(
        &self,
        span: u32,
        price: impl Fn(&Item) -> Option<Priced>,
        batch: &mut Batch<'_>,
    ) {
        let priced = Vec::from_iter(self.items.iter().map(&price));
        self.settle(span, &priced, batch);
        if let (Some(tokens), [item], [Some(paid)]) =
            (self.missed_tokens, &self.items[..], &priced[..])
            && let Some(with_hit) = price(&item.with_cached(tokens))
            && with_hit.is_whole
            && with_hit.amount < paid.amount
        {
            batch.set_attribute(
                span,
                key!("prompt_cache.missed_cost"),
                paid.amount - with_hit.amount,
            );
        }
    }

    /// Writes the cost on a span. `priced` has one result for each item, or a single result for the whole
    /// bill.
    pub fn settle(&self, span: u32, priced: &[Option<Priced>], batch: &mut Batch<'_>) {
        let unpriced = self
            .items
            .iter()
            .zip(priced)
            .find(|(_, priced)| priced.is_none());
        if let Some((item, _)) = unpriced {
            batch.measure(span, &UNPRICED, 1.0);
            name_once(item.models.first().map_or("", String::as_str));
        }
        let mut sources = Vec::from_iter(priced.iter().flatten().map(|item| &item.source));
        sources.dedup();
        if sources.is_empty() {
            return;
        }
        let amount: f64 = priced.iter().flatten().map(|item| item.amount).sum();
        let is_whole = !self.is_estimate
            && priced
                .iter()
                .all(|item| item.as_ref().is_some_and(|item| item.is_whole));
        let (key, instrument) = if is_whole {
            (key!("gen_ai.usage.cost"), &COST)
        } else {
            (key!("gen_ai.estimated.cost"), &ESTIMATED_COST)
        };
        batch.set_attribute(span, key, amount);
        batch.measure(span, instrument, amount);
        let names = Vec::from_iter(sources.iter().map(|source| source.name()));
        batch.set_attribute(span, key!("spanloom.cost.source"), &names.join(", "));
        let is_in_dollars = matches!(sources[0], Source::Provider | Source::Catalogue(_));
        if let Some(currency) = self.currency.as_deref().or(is_in_dollars.then_some("USD")) {
            batch.set_attribute(span, key!("spanloom.cost.currency"), currency);
        }
    }
}

fn name_once(model: &str) {
    let model = printable(model, 128);
    if store::insert(&model, [], Duration::MAX) {
        log::warn(format!(
            "the model `{model}` has usage and no price; add one to `plugins.cost.config.prices`"
        ));
    }
}
