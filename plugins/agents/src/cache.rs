//! Explains prompt cache misses. The hashes show what changed, and the usage shows whether it caused a miss.

use std::time::Duration;

use spanloom_plugin::{Batch, Instrument, SpanView, TableView, key, store};

use crate::history::Turn;
use crate::prompt::Prompt;

/// Caches hold whole blocks of up to this many tokens, so a prompt's last partial block always misses.
const BLOCK_TOKENS: i64 = 128;
const MIN_MISSED_TOKENS: i64 = 16;
/// Cloud providers do not cache shorter prompts.
const MIN_CLOUD_TOKENS: i64 = 1024;
const EVIDENCE_LIFETIME: Duration = Duration::from_secs(86_400);
const UNCHANGED: &str = "expired_or_evicted";

static MISSED: Instrument = Instrument::counter("prompt_cache.missed_tokens", "{token}")
    .description(
        "Input tokens that the turn before had too, and that did not come from the prompt cache.",
    )
    .labels(&["prompt_cache.miss_reason", "gen_ai.request.model"]);

/// The input tokens that the next turn could read from the cache. Some APIs cache only what the client marks,
/// and report how much that was.
pub(crate) fn reusable_tokens(facts: TableView<'_>) -> Option<i64> {
    let is_explicit = matches!(facts.text(key!("llm.api")), Some("messages" | "converse"));
    match facts
        .int(key!("llm.usage.cache_write_tokens"))
        .filter(|_| is_explicit)
    {
        Some(written) => Some(written.saturating_add(cached_tokens(facts).unwrap_or(0))),
        None => facts.int(key!("llm.usage.input_tokens")),
    }
}

fn cached_tokens(facts: TableView<'_>) -> Option<i64> {
    facts.int(key!("llm.usage.cache_read_tokens"))
}

/// Records the reason for a cache miss and the missed tokens. `previous` is the turn that this one continues.
pub(crate) fn explain_miss(
    span: SpanView<'_>,
    prompt: &Prompt,
    previous: Option<&Turn>,
    batch: &mut Batch<'_>,
) {
    let (index, facts) = (span.index(), span.facts());
    let change = previous.and_then(|previous| prompt.change_from(&previous.prompt, facts));
    let missed = previous.and_then(|previous| missed_tokens(facts, previous, change.is_some()));
    let ours = missed.map(|_| change.as_ref().map_or(UNCHANGED, |change| change.reason));
    let Some(reason) = diagnosis(facts).or(ours) else {
        return;
    };
    batch.set_attribute(index, key!("prompt_cache.miss_reason"), reason);
    if let Some(change) = change.filter(|change| change.reason == reason) {
        batch.set_attribute(index, key!("prompt_cache.changed"), &change.pointer);
    }
    if let Some(tokens) = missed {
        batch.set_attribute(index, key!("prompt_cache.missed_tokens"), tokens);
        if facts.get(key!("request.is_repeat")).is_none() {
            batch.measure(index, &MISSED, tokens as f64);
        }
    }
}

/// The miss reason that the provider reported, mapped to this plugin's values.
fn diagnosis(facts: TableView<'_>) -> Option<&'static str> {
    Some(match facts.text(key!("turn.miss_reason"))? {
        "model_changed" => "model_changed",
        "tools_changed" => "tools_changed",
        "system_changed" => "system_changed",
        "messages_changed" | "input_changed" | "context_compacted" => "messages_changed",
        _ => return None,
    })
}

/// The reusable tokens that did not come from the cache, or `None` unless the usage shows a large miss.
fn missed_tokens(facts: TableView<'_>, previous: &Turn, has_changed: bool) -> Option<i64> {
    let (input, cached) = (
        facts.int(key!("llm.usage.input_tokens"))?,
        cached_tokens(facts)?,
    );
    let reusable = previous.reusable_tokens?.min(input);
    let smallest_hit = note_hit(facts, cached);
    let missed = reusable.saturating_sub(cached);
    let is_large =
        missed >= MIN_MISSED_TOKENS.max(reusable / 2) || missed > BLOCK_TOKENS.max(reusable / 10);
    // A disabled cache also reports 0, as does one whose minimum is longer than this prompt.
    let has_written = facts.int(key!("llm.usage.cache_write_tokens")) > Some(0);
    let is_cacheable = has_written
        || smallest_hit.is_some_and(|hit| hit <= reusable)
        || (has_changed
            && (facts.get(key!("usage.cloud")).is_none() || reusable >= MIN_CLOUD_TOKENS));
    (is_large && is_cacheable).then_some(missed)
}

/// Records a cache hit, and returns the smallest hit seen for this model, in tokens.
fn note_hit(facts: TableView<'_>, cached: i64) -> Option<i64> {
    let model = facts.text(key!("llm.request.model")).unwrap_or_default();
    let key = format!(
        "smallest hit of {}",
        &model[..model.floor_char_boundary(256)]
    );
    let known = store::get(&key).and_then(|bytes| Some(i64::from_le_bytes(bytes.try_into().ok()?)));
    if cached > 0 && known.is_none_or(|known| cached < known) {
        store::set(key, cached.to_le_bytes(), EVIDENCE_LIFETIME);
        return Some(cached);
    }
    known
}
