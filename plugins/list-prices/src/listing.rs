//! One model's entry in the catalogue, as of a given time.

use std::time::SystemTime;

use billing::{Catalogue, Count, Counts, Rate};
use genai_prices::{Calculator, PriceRequest, Usage, UsageKey};

/// Prefixes of the conventions' provider names, each with the catalogue's id, where the two differ.
const PROVIDER_IDS: [(&str, &str); 5] = [
    ("aws.", "aws"),
    ("azure.", "azure"),
    ("gcp.", "google"),
    ("mistral_ai", "mistral"),
    ("x_ai", "x-ai"),
];

pub(crate) struct Listing<'a> {
    calculator: &'a Calculator,
    provider: Option<&'a str>,
    model: &'a str,
    time: SystemTime,
}

impl<'a> Listing<'a> {
    /// Finds a model's listing. If `cloud` is `None`, the provider is inferred from the model's name.
    pub(crate) fn find(
        calculator: &'a Calculator,
        cloud: Option<&'a str>,
        model: &'a str,
        time: SystemTime,
    ) -> Option<Self> {
        let id = |cloud: &'a str| {
            PROVIDER_IDS
                .iter()
                .find(|(start, _)| cloud.starts_with(start))
                .map_or(cloud, |(_, id)| id)
        };
        let listing = Self {
            calculator,
            provider: cloud.map(id),
            model: model.trim_start_matches("models/"),
            time,
        };
        listing.total(&[], None).map(|_| listing)
    }

    /// Returns the cost at list price, and whether every count that was used has a rate.
    pub(crate) fn apply(&self, counts: &Counts, tier: Option<&str>) -> Option<(f64, bool)> {
        // A batch's counts are sums over many requests, so scale them down to avoid long-context rates.
        let scale = if tier == Some("batch") {
            counts.get(Count::Input).max(1.0)
        } else {
            1.0
        };
        let known = Count::ALL
            .into_iter()
            .filter(|&(count, ..)| counts.has(count));
        // Before Gemini 3, the search fee is charged once per prompt, however many searches it makes.
        let max_searches = if scale == 1.0 && self.model.starts_with("gemini-2") {
            1.0
        } else {
            f64::INFINITY
        };
        let amount = |count| {
            if count == Count::WebSearches {
                counts.get(count).min(max_searches)
            } else {
                counts.get(count)
            }
        };
        let usage = Vec::from_iter(known.map(|(count, ..)| (count, amount(count) / scale)));
        let amount = self.total(&usage, tier)? * scale;
        let is_listed = |rate| self.rate(rate, 1.0, tier).is_some();
        let is_billed_by_seconds = counts.has(Count::AudioSeconds) && !counts.has(Count::Input);
        let own_rates = [
            (Count::WebSearches, Rate::WebSearch),
            (Count::AudioInput, Rate::AudioInput),
            (Count::AudioOutput, Rate::AudioOutput),
        ];
        // These models run a paid search for each request, which their usage does not report.
        let has_hidden_fee = self.model.contains("-search-");
        let is_whole = own_rates
            .into_iter()
            .all(|(count, rate)| counts.get(count) == 0.0 || is_listed(rate))
            && !has_hidden_fee
            && (!is_billed_by_seconds || is_listed(Rate::AudioSecond))
            && tier.is_none_or(|tier| self.has_tier(tier));
        Some((amount, is_whole))
    }

    /// Whether the tier has its own price. The catalogue silently uses the standard price for an unknown
    /// tier.
    fn has_tier(&self, tier: &str) -> bool {
        let usage = [(Count::Input, 1.0), (Count::Output, 1.0)];
        self.total(&usage, Some(tier)) != self.total(&usage, None)
    }

    fn total(&self, counts: &[(Count, f64)], tier: Option<&str>) -> Option<f64> {
        let mut usage = Usage::new();
        for &(count, amount) in counts {
            for key in keys(count) {
                usage.insert(key.clone(), amount);
            }
        }
        let mut request = PriceRequest::new(self.model, &usage).with_timestamp(self.time);
        request.provider_id = self.provider;
        request.price_context.extend(tier.map(|tier| {
            (
                if tier == "batch" {
                    "processing"
                } else {
                    "service_tier"
                },
                tier,
            )
        }));
        Some(self.calculator.calculate(&request).ok()?.total_price)
    }
}

/// The catalogue does not expose its rates, so each is derived from two totals that differ only in that rate.
impl Catalogue for Listing<'_> {
    fn rate(&self, rate: Rate, input_tokens: f64, tier: Option<&str>) -> Option<f64> {
        if rate.per() > 1.0 && tier.is_some_and(|tier| !self.has_tier(tier)) {
            return None;
        }
        let (counts, is_input): (&[_], _) = match rate {
            Rate::Input => (&[], true),
            Rate::CachedInput => (&[Count::CacheRead], true),
            Rate::CacheWrite => (&[Count::CacheWrite], true),
            Rate::CacheWrite1h => (&[Count::CacheWrite, Count::CacheWrite1h], true),
            Rate::AudioInput => (&[Count::AudioInput], true),
            Rate::Output => (&[Count::Output], false),
            Rate::AudioOutput => (&[Count::Output, Count::AudioOutput], false),
            Rate::ImageOutput => (&[Count::Output, Count::ImageOutput], false),
            Rate::WebSearch => (&[Count::WebSearches], false),
            Rate::AudioSecond => (&[Count::AudioSeconds], false),
        };
        let prompt = [(Count::Input, input_tokens)];
        let amount = if is_input { input_tokens } else { rate.per() };
        let with = Vec::from_iter(counts.iter().map(|&count| (count, amount)).chain(prompt));
        let difference =
            self.total(&with, tier)? - self.total(if is_input { &[] } else { &prompt }, tier)?;
        // Rounding removes the floating-point error of the subtraction.
        let price = (difference / amount * rate.per() * 1e9).round() / 1e9;
        // The catalogue prices audio as text if it has no audio rate. Only Gemini really bills that way.
        let as_text = match rate {
            _ if self.model.contains("gemini") => None,
            Rate::AudioInput => self.rate(Rate::Input, input_tokens, tier),
            Rate::AudioOutput => self.rate(Rate::Output, input_tokens, tier),
            _ => None,
        };
        (price > 0.0 && as_text != Some(price)).then_some(price)
    }
}

fn keys(count: Count) -> &'static [UsageKey] {
    macro_rules! keys {
        ($($name:ident),*) => { const { &[$(UsageKey::$name),*] } };
    }
    match count {
        Count::Input => keys!(INPUT_TOKENS),
        Count::Output => keys!(OUTPUT_TOKENS),
        Count::CacheRead => keys!(CACHE_READ_TOKENS),
        Count::CacheWrite => keys!(CACHE_WRITE_TOKENS),
        Count::CacheWrite1h => keys!(CACHE_WRITE_1H_TOKENS),
        Count::Reasoning => keys!(OUTPUT_REASONING_TOKENS),
        Count::AudioInput => keys!(INPUT_AUDIO_TOKENS),
        Count::AudioCacheRead => keys!(CACHE_AUDIO_READ_TOKENS),
        Count::AudioOutput => keys!(OUTPUT_AUDIO_TOKENS),
        Count::ImageInput => keys!(INPUT_IMAGE_TOKENS),
        Count::ImageOutput => keys!(OUTPUT_IMAGE_TOKENS),
        Count::VideoInput => keys!(INPUT_VIDEO_TOKENS),
        Count::AudioSeconds => keys!(AUDIO_SECONDS, INPUT_AUDIO_SECONDS),
        Count::WebSearches => keys!(WEB_SEARCHES),
    }
}
