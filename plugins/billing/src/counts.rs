//! The quantities that a call is billed for.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use spanloom_plugin::TableView;

use crate::Rate;

/// A billable quantity. Every other token count is a subset of `Input` or `Output`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[allow(missing_docs, reason = "the table below names each")]
pub enum Count {
    Input,
    Output,
    CacheRead,
    CacheWrite,
    CacheWrite1h,
    Reasoning,
    AudioInput,
    AudioCacheRead,
    AudioOutput,
    ImageInput,
    ImageOutput,
    VideoInput,
    AudioSeconds,
    WebSearches,
}

/// A call's counts, keyed by their names in the usage log.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
pub struct Counts(BTreeMap<String, f64>);

impl Count {
    /// Each count, with its name in the usage log and its attribute suffix after `gen_ai.usage.` or
    /// `gen_ai.estimated.`.
    pub const ALL: [(Self, &str, &str); 14] = [
        (Self::Input, "input_tokens", "input_tokens"),
        (Self::Output, "output_tokens", "output_tokens"),
        (
            Self::CacheRead,
            "cache_read_tokens",
            "cache_read.input_tokens",
        ),
        (
            Self::CacheWrite,
            "cache_write_tokens",
            "cache_creation.input_tokens",
        ),
        (
            Self::CacheWrite1h,
            "cache_write_1h_tokens",
            "cache_creation_1h.input_tokens",
        ),
        (
            Self::Reasoning,
            "reasoning_tokens",
            "reasoning.output_tokens",
        ),
        (Self::AudioInput, "audio_input_tokens", "audio.input_tokens"),
        (
            Self::AudioCacheRead,
            "audio_cache_read_tokens",
            "audio.cache_read.input_tokens",
        ),
        (
            Self::AudioOutput,
            "audio_output_tokens",
            "audio.output_tokens",
        ),
        (Self::ImageInput, "image_input_tokens", "image.input_tokens"),
        (
            Self::ImageOutput,
            "image_output_tokens",
            "image.output_tokens",
        ),
        (Self::VideoInput, "video_input_tokens", "video.input_tokens"),
        (Self::AudioSeconds, "audio_seconds", "audio_seconds"),
        (Self::WebSearches, "web_searches", "web_searches"),
    ];

    fn name(self) -> &'static str {
        Self::ALL[self as usize].1
    }
}

impl Counts {
    /// Reads the counts from the attributes whose keys begin with `prefix`.
    pub fn of_attributes(attributes: TableView<'_>, prefix: &str) -> Self {
        let amounts = attributes.iter().filter_map(|entry| {
            let key = entry.key.as_str().strip_prefix(prefix)?;
            let (_, name, _) = Count::ALL
                .iter()
                .find(|(_, _, attribute)| *attribute == key)?;
            Some((*name, entry.value.as_double()?))
        });
        Self::from_iter(amounts)
    }

    /// Whether no count is known. A count of 0 is known.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Whether the count is known.
    pub fn has(&self, count: Count) -> bool {
        self.0.contains_key(count.name())
    }

    /// The count, or 0 if it is unknown.
    pub fn get(&self, count: Count) -> f64 {
        self.0.get(count.name()).copied().unwrap_or(0.0)
    }

    /// Adds or replaces a count.
    pub fn set(&mut self, count: Count, amount: f64) {
        self.0.insert(count.name().into(), amount);
    }

    /// The amount to bill at each rate, omitting zero amounts. No token is billed at two rates.
    pub(crate) fn by_rate(&self) -> impl Iterator<Item = (Rate, f64)> {
        let take = |from: &mut f64, amount: f64| {
            let taken = amount.clamp(0.0, *from);
            *from -= taken;
            taken
        };
        let (mut input, mut output) = (self.get(Count::Input), self.get(Count::Output));
        let cache_read = take(&mut input, self.get(Count::CacheRead));
        let mut cache_write = take(&mut input, self.get(Count::CacheWrite));
        let cache_write_1h = take(&mut cache_write, self.get(Count::CacheWrite1h));
        let audio_input = take(
            &mut input,
            self.get(Count::AudioInput) - self.get(Count::AudioCacheRead),
        );
        let audio_output = take(&mut output, self.get(Count::AudioOutput));
        let image_output = take(&mut output, self.get(Count::ImageOutput));
        let amounts = [
            (Rate::Input, input),
            (Rate::Output, output),
            (Rate::CachedInput, cache_read),
            (Rate::CacheWrite, cache_write),
            (Rate::CacheWrite1h, cache_write_1h),
            (Rate::AudioInput, audio_input),
            (Rate::AudioOutput, audio_output),
            (Rate::ImageOutput, image_output),
            (Rate::WebSearch, self.get(Count::WebSearches)),
            (Rate::AudioSecond, self.get(Count::AudioSeconds)),
        ];
        amounts.into_iter().filter(|&(_, amount)| amount > 0.0)
    }
}

/// An amount that is negative or not finite is left out.
impl<'a> FromIterator<(&'a str, f64)> for Counts {
    fn from_iter<T: IntoIterator<Item = (&'a str, f64)>>(amounts: T) -> Self {
        let sound = amounts
            .into_iter()
            .filter(|(_, amount)| amount.is_finite() && *amount >= 0.0);
        Self(sound.map(|(name, amount)| (name.into(), amount)).collect())
    }
}
