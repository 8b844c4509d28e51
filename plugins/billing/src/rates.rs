//! A model's price from the settings, and how it applies to a call's counts.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::{Count, Counts};

/// No catalogue has long-context rates for a prompt shorter than this.
const MIN_LONG_PROMPT: f64 = 32_000.0;

/// A kind of rate. `WebSearch` is per search, `AudioSecond` per second, and the others per million tokens.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
#[allow(missing_docs, reason = "these are the names of the settings")]
pub enum Rate {
    Input,
    Output,
    CachedInput,
    CacheWrite,
    #[serde(rename = "cache_write_1h")]
    CacheWrite1h,
    AudioInput,
    AudioOutput,
    ImageOutput,
    WebSearch,
    AudioSecond,
}

type Rates = BTreeMap<Rate, f64>;

/// One model's rates from the settings.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Price {
    base: Rates,
    /// A threshold, and the rates that replace the base rates for a whole request with more input tokens.
    long: Option<(f64, Rates)>,
    tiers: BTreeMap<String, Rates>,
}

/// A model's list price. The ratios between its rates fill the gaps in the user's price.
pub trait Catalogue {
    /// The rate for a request with this many input tokens on this tier, or `None` if it is not listed.
    fn rate(&self, rate: Rate, input_tokens: f64, tier: Option<&str>) -> Option<f64>;
}

impl Rate {
    /// The number of units that the rate is quoted for.
    pub fn per(self) -> f64 {
        if matches!(self, Self::WebSearch | Self::AudioSecond) {
            1.0
        } else {
            1e6
        }
    }

    /// The rate that this one is derived from when the settings omit it.
    fn parent(self) -> Option<Self> {
        match self {
            Self::Input | Self::Output => None,
            Self::AudioOutput | Self::ImageOutput => Some(Self::Output),
            _ => Some(Self::Input),
        }
    }
}

impl Price {
    /// Parses a model's table in the settings.
    pub fn parse(mut table: Map<String, Value>) -> Result<Self, String> {
        let long = table.remove("long").map(|long| {
            let mut long: Map<_, _> = read(long)?;
            let above = long
                .remove("above")
                .ok_or("`long` needs `above`, a number of input tokens")?;
            Ok::<_, String>((read(above)?, rates(long.into())?))
        });
        let tiers: Map<_, _> = table
            .remove("tiers")
            .map(read)
            .transpose()?
            .unwrap_or_default();
        let tiers = tiers
            .into_iter()
            .map(|(name, own)| Ok((name.to_lowercase(), rates(own)?)));
        let base = rates(table.into())?;
        for (rate, name) in [(Rate::Input, "input"), (Rate::Output, "output")] {
            base.get(&rate).ok_or(format!("missing field `{name}`"))?;
        }
        Ok(Self {
            base,
            long: long.transpose()?,
            tiers: tiers.collect::<Result<_, String>>()?,
        })
    }

    /// Whether the catalogue's ratios could change the cost of these counts.
    pub fn may_lack_a_rate(&self, counts: &Counts, tier: Option<&str>) -> bool {
        self.used(counts)
            .any(|(rate, _)| !self.base.contains_key(&rate))
            || tier.is_some_and(|tier| !self.tiers.contains_key(tier))
            || (self.long.is_none() && prompt_size(counts, tier) > MIN_LONG_PROMPT)
    }

    /// Returns the cost, and whether every count that was used had a rate.
    pub fn apply(
        &self,
        counts: &Counts,
        tier: Option<&str>,
        catalogue: Option<&dyn Catalogue>,
    ) -> (f64, bool) {
        let mut is_whole = true;
        let (mut for_tokens, mut fees) = (0.0, 0.0);
        for (rate, amount) in self.used(counts) {
            let (price, is_known) = self.rate(rate, prompt_size(counts, tier), tier, catalogue);
            is_whole &= is_known;
            *(if rate.per() == 1.0 {
                &mut fees
            } else {
                &mut for_tokens
            }) += amount * price;
        }
        (for_tokens / 1e6 + fees, is_whole)
    }

    /// The amounts to bill. A transcription with token counts is not billed for its seconds, unless the
    /// settings have a rate for seconds.
    fn used(&self, counts: &Counts) -> impl Iterator<Item = (Rate, f64)> {
        let ignores_seconds =
            counts.has(Count::Input) && !self.base.contains_key(&Rate::AudioSecond);
        counts
            .by_rate()
            .filter(move |&(rate, _)| rate != Rate::AudioSecond || !ignores_seconds)
    }

    /// Returns the rate, and whether it is known rather than guessed.
    fn rate(
        &self,
        rate: Rate,
        input_tokens: f64,
        tier: Option<&str>,
        catalogue: Option<&dyn Catalogue>,
    ) -> (f64, bool) {
        let listed = |rate, input_tokens, tier| catalogue?.rate(rate, input_tokens, tier);
        let proportion = |part: Option<f64>, whole: Option<f64>| {
            Some(part? / whole.filter(|&whole| whole > 0.0)?)
        };
        let long = self
            .long
            .as_ref()
            .filter(|(above, _)| input_tokens > *above)
            .and_then(|(_, own)| own.get(&rate));
        let own_tier = tier.and_then(|tier| self.tiers.get(tier));
        let Some(&base) = self.base.get(&rate) else {
            if let Some(&stated) = own_tier.and_then(|own| own.get(&rate)).or(long) {
                return (stated, true);
            }
            let parent = rate.parent().unwrap_or(Rate::Input);
            // A fee does not depend on the tier or the prompt's length.
            let (size, tier) = if rate.per() == 1.0 {
                (1.0, None)
            } else {
                (input_tokens, tier)
            };
            let (parents, is_known) = self.rate(parent, size, tier, catalogue);
            return match proportion(listed(rate, size, tier), listed(parent, size, tier)) {
                Some(share) => (parents * share, is_known),
                None if rate.per() == 1.0 => (0.0, false),
                None => (
                    parents,
                    is_known && matches!(rate, Rate::CachedInput | Rate::ImageOutput),
                ),
            };
        };
        let for_length = match long {
            Some(&long) => long,
            None if self.long.is_some() => base,
            None => {
                base * proportion(listed(rate, input_tokens, None), listed(rate, 1.0, None))
                    .unwrap_or(1.0)
            }
        };
        match (tier, own_tier.map(|own| own.get(&rate))) {
            (None, _) | (_, Some(None)) => (for_length, true),
            (_, Some(Some(&own))) if for_length == base || base == 0.0 => (own, true),
            (_, Some(Some(&own))) => (own * for_length / base, true),
            (Some(_), None) if rate.per() == 1.0 => (for_length, true),
            (Some(_), None) => {
                let share = proportion(
                    listed(rate, input_tokens, tier),
                    listed(rate, input_tokens, None),
                );
                (for_length * share.unwrap_or(1.0), share.is_some())
            }
        }
    }
}

/// The prompt length that selects the rates. A batch's counts are sums over many requests, so its prompts are
/// assumed to be short.
fn prompt_size(counts: &Counts, tier: Option<&str>) -> f64 {
    if tier == Some("batch") {
        1.0
    } else {
        counts.get(Count::Input).max(1.0)
    }
}

fn read<T: serde::de::DeserializeOwned>(json: Value) -> Result<T, String> {
    serde_json::from_value(json).map_err(|error| error.to_string().replace("variant", "field"))
}

fn rates(json: Value) -> Result<Rates, String> {
    let rates: Rates = read(json)?;
    if rates.values().any(|&rate| rate < 0.0) {
        return Err("a price is negative".into());
    }
    Ok(rates)
}
