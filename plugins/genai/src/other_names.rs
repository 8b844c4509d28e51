//! Adds the conventions' usage attributes to another tracer's span, alongside the tracer's own names.

use spanloom_plugin::{Key, ValueRef, key};

use crate::call::USAGE_PREFIX;
use crate::edited::Attributes;

pub(crate) fn translate(attributes: &mut Attributes<'_, '_, '_>) {
    let found = Vec::from_iter(
        attributes
            .entries
            .iter()
            .filter_map(|&(key, _)| Some((key, usual_name(key.as_str())?))),
    );
    for (theirs, usual) in found {
        // If the tracer already uses the standard name, this converts the value to an integer.
        let count = attributes.count(theirs).filter(|&count| count >= 0);
        match count {
            Some(count)
                if theirs == usual && attributes.get(usual) != Some(ValueRef::Int(count)) =>
            {
                attributes.set(usual, count)
            }
            count => attributes.fill(usual, count),
        }
    }
    attributes.remove_where(|key, value| {
        key.as_str().starts_with(USAGE_PREFIX)
            && value.as_double().is_some_and(|amount| amount < 0.0)
    });
    include_the_cache(attributes);

    let operation = match attributes.text(key!("openinference.span.kind")) {
        Some("LLM") => "chat",
        Some("EMBEDDING") => "embeddings",
        _ => return,
    };
    let model = attributes
        .text(key!("llm.model_name"))
        .or(attributes.text(key!("embedding.model_name")));
    attributes.fill(key!("gen_ai.operation.name"), Some(operation));
    attributes.fill(key!("gen_ai.request.model"), model);
}

pub(crate) fn is_agent(attributes: &Attributes<'_, '_, '_>) -> bool {
    matches!(
        attributes.text(key!("openinference.span.kind")),
        Some("AGENT" | "CHAIN" | "TOOL")
    )
}

/// The provider that the span names, which may be only the vendor of the client's SDK.
pub(crate) fn provider<'a>(attributes: &Attributes<'a, '_, '_>) -> Option<&'a str> {
    let keys = [
        key!("gen_ai.provider.name"),
        key!("gen_ai.system"),
        key!("llm.provider"),
        key!("llm.system"),
    ];
    keys.into_iter().find_map(|key| attributes.text(key))
}

fn usual_name(key: &str) -> Option<Key<'static>> {
    let name = key
        .strip_prefix(USAGE_PREFIX)
        .or_else(|| key.strip_prefix("llm.token_count."))?;
    Some(match name.strip_prefix("details.").unwrap_or(name) {
        "input_tokens" | "prompt_tokens" | "prompt" => key!("gen_ai.usage.input_tokens"),
        "output_tokens" | "completion_tokens" | "completion" => key!("gen_ai.usage.output_tokens"),
        "cache_read.input_tokens"
        | "cache_read_input_tokens"
        | "cache_read_tokens"
        | "cached_tokens"
        | "input_cached_tokens"
        | "input_tokens.cached"
        | "prompt_details.cache_read" => key!("gen_ai.usage.cache_read.input_tokens"),
        "cache_creation.input_tokens"
        | "cache_creation_input_tokens"
        | "cache_write.input_tokens"
        | "cache_write_input_tokens"
        | "cache_write_tokens"
        | "input_tokens.cache_write"
        | "prompt_details.cache_write" => key!("gen_ai.usage.cache_creation.input_tokens"),
        "reasoning_tokens" | "output_tokens.reasoning" | "completion_details.reasoning" => {
            key!("gen_ai.usage.reasoning.output_tokens")
        }
        "prompt_details.audio" | "input_audio_tokens" => key!("gen_ai.usage.audio.input_tokens"),
        "completion_details.audio" | "output_audio_tokens" => {
            key!("gen_ai.usage.audio.output_tokens")
        }
        _ => return None,
    })
}

/// Adds cached tokens to an input count that excludes them, as when a tracer copies Anthropic's count. That
/// is detected when the cache count exceeds the input, or the total includes both.
fn include_the_cache(attributes: &mut Attributes<'_, '_, '_>) {
    let count = |key| attributes.count(key).unwrap_or(0);
    let cache = count(key!("gen_ai.usage.cache_read.input_tokens"))
        .saturating_add(count(key!("gen_ai.usage.cache_creation.input_tokens")));
    let Some(input) = attributes
        .count(key!("gen_ai.usage.input_tokens"))
        .filter(|_| cache > 0)
    else {
        return;
    };
    let with_cache = input.saturating_add(cache);
    let total = count(key!("gen_ai.usage.total_tokens"))
        .max(count(key!("llm.token_count.total")))
        .max(count(key!("llm.usage.total_tokens")));
    if cache > input
        || total == with_cache.saturating_add(count(key!("gen_ai.usage.output_tokens")))
    {
        attributes.set(key!("gen_ai.usage.input_tokens"), with_cache);
    }
}
