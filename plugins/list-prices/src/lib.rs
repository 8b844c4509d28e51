//! Prices the bills that `cost` leaves open, using Pydantic's catalogue of list prices, `genai-prices`.

mod listing;

use std::hash::{DefaultHasher, Hasher};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use billing::{Bill, Item, OPEN_BILL, Priced, Source};
use genai_prices::Calculator;
use serde::Deserialize;
use spanloom_plugin::{Enrich, Result, Selection, TraceMut, export};

use crate::listing::Listing;

/// The version of the `genai-prices` crate, whose prices are built in.
const BUNDLED_VERSION: &str = "genai-prices 0.2.1";

#[derive(Deserialize)]
#[serde(try_from = "Settings")]
struct Catalogue {
    calculator: &'static Calculator,
    version: String,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Settings {
    /// The text of `plugins.list-prices.data_file`.
    data: Option<String>,
}

static BILLS: Selection = Selection::new(&[OPEN_BILL], &[]);

export!(Catalogue: Enrich; prefixes = ["usage.open_bill"]);

impl TryFrom<Settings> for Catalogue {
    type Error = String;

    fn try_from(settings: Settings) -> std::result::Result<Self, String> {
        let Some(data) = settings.data else {
            return Ok(Self {
                calculator: Calculator::bundled(),
                version: BUNDLED_VERSION.into(),
            });
        };
        let calculator = Calculator::from_json(&data).map_err(|error| {
            format!(
                "its `data_file` is not the data of genai-prices ({error}); get {}",
                genai_prices::REMOTE_DATA_URL
            )
        })?;
        // The file has no version of its own.
        let mut hasher = DefaultHasher::new();
        hasher.write(data.as_bytes());
        Ok(Self {
            calculator: Box::leak(Box::new(calculator)),
            version: format!("genai-prices file {:08x}", hasher.finish() as u32),
        })
    }
}

impl Enrich for Catalogue {
    fn enrich(&mut self, trace: TraceMut<'_>) -> Result {
        let mut batch = trace.batch();
        for span in trace.snapshot(&BILLS).spans() {
            let bill: Bill =
                serde_json::from_str(span.facts().text(OPEN_BILL).unwrap_or_default())?;
            let time = UNIX_EPOCH + Duration::from_nanos(trace.unix_nanos(span.start()));
            bill.settle_with(
                span.index(),
                |item| self.price(item, &bill, time),
                &mut batch,
            );
            trace.edit(span.live()).facts().remove(OPEN_BILL);
        }
        Ok(())
    }
}

impl Catalogue {
    fn price(&self, item: &Item, bill: &Bill, time: SystemTime) -> Option<Priced> {
        // Bedrock prices by the model id in the request, whose prefix names the regions, so try that first.
        let is_bedrock = bill.cloud.as_deref() == Some("aws.bedrock");
        let mut models = Vec::from_iter(&item.models);
        models.sort_by_key(|model| is_bedrock && !model.contains('.'));
        let find = |cloud| {
            models
                .iter()
                .find_map(|model| Listing::find(self.calculator, cloud, model, time))
        };
        let tier = bill.tier.as_deref();
        let Some(price) = &item.price else {
            let (amount, is_whole) =
                find(Some(bill.cloud.as_deref()?))?.apply(&item.counts, tier)?;
            let is_whole = is_whole && !bill.has_other_fees;
            let source = Source::Catalogue(self.version.clone());
            return Some(Priced {
                amount,
                is_whole,
                source,
            });
        };
        // Only the ratios between its rates are used, so any provider's listing will do.
        let listing = bill
            .cloud
            .as_deref()
            .and_then(|cloud| find(Some(cloud)))
            .or_else(|| find(None));
        let alone = price.apply(&item.counts, tier, None);
        let (amount, is_whole) = listing.map_or(alone, |listing| {
            price.apply(&item.counts, tier, Some(&listing))
        });
        let source = if (amount, is_whole) == alone {
            Source::Settings
        } else {
            Source::SettingsAndCatalogue(self.version.clone())
        };
        Some(Priced {
            amount,
            is_whole,
            source,
        })
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_version_is_that_of_the_crate() {
        let (_, version) = super::BUNDLED_VERSION.split_once(' ').unwrap();
        assert!(include_str!("../Cargo.toml").contains(&format!("genai-prices = \"={version}\"")));
    }
}
