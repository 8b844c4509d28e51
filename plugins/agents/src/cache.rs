//! Why the prompt cache missed. Hashes say what changed, and only the usage says that it mattered.

use std::time::Duration;

use spanloom_plugin::{Batch, Instrument, SpanView, TableView, key, store};

use crate::history::Turn;
use crate::prompt::Prompt;

/// Caches hold whole blocks of up to this many tokens, so the end of a prompt is never all found.
const BLOCK_TOKENS: i64 = 128;
const MIN_MISSED_TOKENS: i64 = 16;
/// The clouds cache no shorter prompt.
const MIN_CLOUD_TOKENS: i64 = 1024;
const EVIDENCE_LIFETIME: Duration = Duration::from_secs(86_400);
const UNCHANGED: &str = "expired_or_evicted";

static MISSED: Instrument = Instrument::counter("prompt_cache.missed_tokens", "{token}")
    .description(
        "Input tokens that the turn before had too, and that did not come from the prompt cache.",
    )
    .labels(&["prompt_cache.miss_reason", "gen_ai.request.model"]);

/// Some APIs cache only what the client has marked, and say how much that was.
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

/// `previous` is the turn that this one continues.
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

/// The provider's own, in our words.
fn diagnosis(facts: TableView<'_>) -> Option<&'static str> {
    Some(match facts.text(key!("turn.miss_reason"))? {
        "model_changed" => "model_changed",
        "tools_changed" => "tools_changed",
        "system_changed" => "system_changed",
        "messages_changed" | "input_changed" | "context_compacted" => "messages_changed",
        _ => return None,
    })
}

/// `None` unless the usage shows that much of what could have been reused was not.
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
    // A cache that is off, or that takes no prompt this short, also reports 0.
    let has_written = facts.int(key!("llm.usage.cache_write_tokens")) > Some(0);
    let is_cacheable = has_written
        || smallest_hit.is_some_and(|hit| hit <= reusable)
        || (has_changed
            && (facts.get(key!("usage.cloud")).is_none() || reusable >= MIN_CLOUD_TOKENS));
    (is_large && is_cacheable).then_some(missed)
}

/// Returns the fewest tokens that this model has been seen to take from its cache.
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
