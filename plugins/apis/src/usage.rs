//! Normalises token counts across the servers' field names and ways of counting.

use spanloom_plugin::api::{Json, Reading};

/// The name that OpenAI uses, and then those of DeepSeek, Mistral and Anthropic.
const CACHE_READ_NAMES: [&str; 4] = [
    "cached_tokens",
    "prompt_cache_hit_tokens",
    "num_cached_tokens",
    "cache_read_input_tokens",
];
/// The name that OpenAI uses, and then those of vLLM, LiteLLM and Anthropic.
const CACHE_WRITE_NAMES: [&str; 4] = [
    "cache_write_tokens",
    "created_cache_tokens",
    "cache_creation_tokens",
    "cache_creation_input_tokens",
];

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Usage {
    pub(crate) input: Option<u64>,
    pub(crate) output: Option<u64>,
    pub(crate) cache_read: Option<u64>,
    pub(crate) cache_write: Option<u64>,
    pub(crate) reasoning: Option<u64>,
    pub(crate) total: Option<u64>,
    /// Indexed by [`Detail`]. A count of 0 is not recorded.
    pub(crate) details: [u64; DETAIL_FACTS.len()],
}

/// Usage that has its own price. Each token count here is a subset of one of the main counts.
#[derive(Clone, Copy)]
pub(crate) enum Detail {
    CacheWrite5m,
    CacheWrite1h,
    AudioInput,
    ImageInput,
    VideoInput,
    AudioCacheRead,
    AudioOutput,
    ImageOutput,
    WebSearches,
    /// Calls to other server-side tools that have a fee, such as image generation.
    OtherToolCalls,
}

const DETAIL_FACTS: [&str; 10] = [
    "llm.usage.cache_write_5m_tokens",
    "llm.usage.cache_write_1h_tokens",
    "llm.usage.audio_input_tokens",
    "llm.usage.image_input_tokens",
    "llm.usage.video_input_tokens",
    "llm.usage.audio_cache_read_tokens",
    "llm.usage.audio_output_tokens",
    "llm.usage.image_output_tokens",
    "llm.usage.web_searches",
    "llm.usage.other_tool_calls",
];

/// Adds two counts. The result is `None` only if both are.
pub(crate) fn sum(a: Option<u64>, b: Option<u64>) -> Option<u64> {
    a.into_iter().chain(b).reduce(u64::saturating_add)
}

impl Usage {
    /// Parses a `usage` object from OpenAI's APIs or a compatible server.
    pub(crate) fn openai(usage: Json<'_>) -> Self {
        if !usage.is_object() {
            return Self::default();
        }
        let input = usage.any(&[
            "prompt_tokens_details",
            "input_tokens_details",
            "prompt_token_details",
            "input_token_details",
        ]);
        let output = usage.any(&[
            "completion_tokens_details",
            "output_tokens_details",
            "output_token_details",
        ]);
        // Take the maximum: a gateway may write 0 under OpenAI's name and the real count under the
        // provider's.
        let most = |details: Json<'_>, names: &[&str]| {
            let counts = names
                .iter()
                .flat_map(|name| [details.get(name), usage.get(name)]);
            counts.filter_map(Json::count).max()
        };
        let mut counts = Self {
            input: usage.any(&["prompt_tokens", "input_tokens"]).count(),
            output: usage.any(&["completion_tokens", "output_tokens"]).count(),
            cache_read: most(input, &CACHE_READ_NAMES),
            cache_write: most(input, &CACHE_WRITE_NAMES),
            reasoning: most(output, &["reasoning_tokens", "thinking_tokens"]),
            total: usage.get("total_tokens").count(),
            ..Self::default()
        };
        if input.is_object() || output.is_object() {
            counts.set(Detail::AudioInput, input.get("audio_tokens").count());
            counts.set(Detail::ImageInput, input.get("image_tokens").count());
            counts.set(Detail::VideoInput, input.get("video_tokens").count());
            let cached = input.get("cached_tokens_details");
            counts.set(Detail::AudioCacheRead, cached.get("audio_tokens").count());
            counts.set(Detail::AudioOutput, output.get("audio_tokens").count());
            counts.set(Detail::ImageOutput, output.get("image_tokens").count());
        }
        // Perplexity's search count, and then Anthropic's details, which gateways forward.
        counts.set(Detail::WebSearches, usage.get("num_search_queries").count());
        counts.add_anthropic_details(usage);
        // Mistral includes a prompt's audio tokens only in the total.
        let rest = counts.unexplained();
        if rest > 0
            && (usage.has_all(&["prompt_audio_seconds"])
                || input.get("audio_tokens").count() == Some(rest))
        {
            counts.input = sum(counts.input, Some(rest));
        }
        counts
    }

    pub(crate) fn add_anthropic_details(&mut self, usage: Json<'_>) {
        let writes = usage.get("cache_creation");
        self.set(
            Detail::CacheWrite5m,
            writes.get("ephemeral_5m_input_tokens").count(),
        );
        self.set(
            Detail::CacheWrite1h,
            writes.get("ephemeral_1h_input_tokens").count(),
        );
        let searches = usage.get("server_tool_use").get("web_search_requests");
        self.set(Detail::WebSearches, searches.count());
    }

    pub(crate) fn set(&mut self, detail: Detail, count: Option<u64>) {
        let own = &mut self.details[detail as usize];
        *own = count.unwrap_or(*own);
    }

    /// Each known count, with the key of its fact.
    pub(crate) fn facts(self) -> impl Iterator<Item = (&'static str, u64)> {
        let main = [
            ("llm.usage.input_tokens", self.input),
            ("llm.usage.output_tokens", self.output),
            ("llm.usage.cache_read_tokens", self.cache_read),
            ("llm.usage.cache_write_tokens", self.cache_write),
            ("llm.usage.reasoning_tokens", self.reasoning),
            ("llm.usage.total_tokens", self.total),
        ];
        let details = DETAIL_FACTS.into_iter().zip(self.details);
        (main
            .into_iter()
            .filter_map(|(key, count)| Some((key, count?))))
        .chain(details.filter(|&(_, count)| count > 0))
    }

    pub(crate) fn write(self, reading: &mut Reading) {
        self.facts()
            .for_each(|(key, count)| reading.set(key, count));
    }

    /// The part of the total that is neither input nor output.
    fn unexplained(&self) -> u64 {
        self.total
            .unwrap_or(0)
            .saturating_sub(sum(self.input, self.output).unwrap_or(0))
    }

    /// Merges in newer counts. Running counts are cumulative, so a newer one replaces an older one. A 0 does
    /// not replace anything, since some servers write 0 for a count that they do not repeat.
    pub(crate) fn update(&mut self, newer: Self) {
        // If the cache count grew, accept even an input of 0: a gateway may learn only at the end that the
        // whole prompt was cached.
        if sum(newer.cache_read, newer.cache_write)
            > sum(self.cache_read, self.cache_write).max(Some(0))
        {
            self.input = newer.input.or(self.input);
        }
        *self = newer.combine(*self, |newer, older| {
            newer.filter(|&count| count > 0).or(older).or(newer)
        });
    }

    /// Fills the unknown counts from `other`.
    pub(crate) fn or(self, other: Self) -> Self {
        Self {
            details: self.combine(other, Option::max).details,
            ..self.combine(other, Option::or)
        }
    }

    pub(crate) fn plus(self, other: Self) -> Self {
        self.combine(other, sum)
    }

    /// The usage that another choice of the same prompt adds.
    pub(crate) fn output_only(self) -> Self {
        Self {
            output: self.output,
            reasoning: self.reasoning,
            ..Self::default()
        }
    }

    fn combine(self, other: Self, with: fn(Option<u64>, Option<u64>) -> Option<u64>) -> Self {
        Self {
            input: with(self.input, other.input),
            output: with(self.output, other.output),
            cache_read: with(self.cache_read, other.cache_read),
            cache_write: with(self.cache_write, other.cache_write),
            reasoning: with(self.reasoning, other.reasoning),
            total: with(self.total, other.total),
            details: std::array::from_fn(|index| {
                with(Some(self.details[index]), Some(other.details[index])).unwrap_or(0)
            }),
        }
    }

    /// Normalises the counts so that the input includes cached tokens and the output includes reasoning. Few
    /// servers say whether theirs do, so this is inferred from the numbers. The total is kept only if the
    /// input and the output are both unknown.
    pub(crate) fn settled(mut self, input_excludes_cache: bool) -> Self {
        let cached = sum(self.cache_read, self.cache_write).unwrap_or(0);
        let reasoning = self.reasoning.unwrap_or(0);
        if let Some(input) = self.input {
            let extra = self.unexplained();
            let total_has_it = self.output.is_some()
                && ((extra == cached && extra != reasoning)
                    || extra == cached.saturating_add(reasoning));
            // The same tokens may be both written and read.
            let is_over_input = self.cache_read.max(self.cache_write) > Some(input);
            if input_excludes_cache || is_over_input || total_has_it {
                self.input = Some(input.saturating_add(cached));
            }
        }
        let extra = self.unexplained();
        match (self.input, self.output) {
            (None, None) => return self,
            (None, Some(_)) => self.input = self.total.and(Some(extra)),
            (Some(_), None) => self.output = self.total.and(Some(extra)),
            (Some(_), Some(output)) if extra > 0 => {
                self.output = Some(output.saturating_add(extra));
                self.reasoning = self.reasoning.max(Some(extra));
            }
            (Some(_), Some(_)) => {}
        }
        if self.output.is_some_and(|output| output < reasoning) {
            self.output = sum(self.output, self.reasoning);
        }
        self.total = None;
        self
    }

    /// Counts all tokens as input, for an operation that generates none.
    pub(crate) fn all_input(self) -> Self {
        Self {
            input: self.input.max(self.total),
            cache_read: self.cache_read,
            cache_write: self.cache_write,
            details: self.details,
            ..Self::default()
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn a_total_shows_what_was_counted_apart(
            [fresh, cached, answer, reasoning] in prop::array::uniform4(1..500u64),
            [cache_apart, reasoning_apart]: [bool; 2],
        ) {
            prop_assume!(cached != reasoning);
            let expected = Usage {
                input: Some(fresh + cached),
                output: Some(answer + reasoning),
                cache_read: Some(cached),
                reasoning: Some(reasoning),
                ..Usage::default()
            };
            let on_the_wire = Usage {
                input: if cache_apart { Some(fresh) } else { expected.input },
                output: if reasoning_apart { Some(answer) } else { expected.output },
                total: sum(expected.input, expected.output),
                ..expected
            };
            prop_assert_eq!(on_the_wire.settled(false), expected);
        }
    }
}
