//! Which attribute each fact becomes.

use spanloom_plugin::{Batch, Key, SpanView, TableView, ValueRef, key};

use crate::{Options, provider};

/// The value of `gen_ai.operation.name`, or `None` if the span is not a request.
pub(crate) fn operation(span: SpanView<'_>) -> Option<&str> {
    Some(match span.facts().text(key!("llm.operation"))? {
        "completion" => "text_completion",
        same => same,
    })
}

/// Sets the attributes common to all request spans: operation, provider, server and latency.
pub(crate) fn of_request(span: SpanView<'_>, options: &Options, batch: &mut Batch<'_>) {
    let Some(operation) = operation(span) else {
        return;
    };
    let (index, facts) = (span.index(), span.facts());
    let address = facts.text(key!("upstream.address"));
    let provider = provider::of_request(facts, options.provider.as_deref());
    batch.set_attribute(index, key!("gen_ai.operation.name"), operation);
    batch.set_attribute(index, key!("gen_ai.provider.name"), provider);
    if let Some(address) = address {
        batch.set_attribute(index, key!("server.address"), address);
        if let Some(port) = facts.get(key!("upstream.port")) {
            batch.set_attribute(index, key!("server.port"), port);
        }
    }
    if span.attributes().get(key!("spanloom.unfinished")).is_none() {
        batch.set_attribute(index, key!("gen_ai.latency.e2e"), span.seconds());
        if let Some(seconds) = wait(span) {
            batch.set_attribute(index, key!("gen_ai.latency.time_in_wait"), seconds);
        }
    }
    // If the engine reports no time to first token, use the time to the first chunk on the wire.
    if let Some(seconds) = facts.get(key!("llm.time.first_chunk"))
        && facts.get(key!("llm.time.first_token")).is_none()
    {
        batch.set_attribute(index, key!("gen_ai.latency.time_to_first_token"), seconds);
    }
}

/// The time before the first token that is not covered by any phase that the engine reports.
fn wait(span: SpanView<'_>) -> Option<f64> {
    let facts = span.facts();
    facts
        .get(key!("llm.time.prefill"))
        .or(facts.get(key!("llm.time.queue")))?;
    let times = Vec::from_iter(
        (facts.under("llm."))
            .filter(|(fact, _)| fact.starts_with("time."))
            .filter_map(|(fact, value)| Some((name(fact)?, value.as_double()?))),
    );
    let attribute = |wanted: &str| Some(times.iter().find(|(key, _)| key.as_str() == wanted)?.1);
    let phases = latency::phases(span.seconds(), attribute);
    Some(
        phases
            .iter()
            .find(|phase| phase.name == latency::WAIT)?
            .seconds,
    )
}

/// Copies the facts that map to an attribute with the same value. Usage is handled separately.
pub(crate) fn renamed(span: SpanView<'_>, options: &Options, batch: &mut Batch<'_>) {
    for fact in span.facts().iter() {
        let Some(key) = fact
            .key
            .as_str()
            .strip_prefix("llm.")
            .filter(|_| options.content || !fact.sensitive)
        else {
            continue;
        };
        let name = match (key, fact.value) {
            ("request.choices", count) => {
                if options.legacy_names {
                    batch.set_attribute(span.index(), key!("gen_ai.request.n"), count);
                }
                // The conventions omit the choice count and the stream flag when they have their default
                // values.
                Some(key!("gen_ai.request.choice.count")).filter(|_| count != ValueRef::Int(1))
            }
            ("request.stream", ValueRef::Boolean(false)) => None,
            ("response.service_tier", _) => Some(service_tier(span.facts())),
            _ => name(key),
        };
        if let Some(name) = name {
            batch.set_attribute_with_sensitivity(span.index(), name, fact.value, fact.sensitive);
        }
    }
}

/// The attribute key for the service tier. The conventions define one only for OpenAI's APIs.
fn service_tier(facts: TableView<'_>) -> Key<'static> {
    match facts.text(key!("llm.api")) {
        Some("chat_completions" | "completions" | "responses" | "batches") => {
            key!("openai.response.service_tier")
        }
        _ => key!("gen_ai.response.service_tier"),
    }
}

/// Converts the `llm.usage.*` facts to attributes.
pub(crate) fn amounts(facts: TableView<'_>, legacy_names: bool) -> Vec<(Key<'_>, ValueRef<'_>)> {
    let mut amounts = Vec::new();
    for (name, value) in facts.under("llm.usage.") {
        if value.as_double().is_none_or(|amount| amount >= 0.0) {
            let keys = [usage_name(name), legacy_name(name).filter(|_| legacy_names)];
            amounts.extend(keys.into_iter().flatten().map(|key| (key, value)));
        }
    }
    amounts
}

fn usage_name(fact: &str) -> Option<Key<'static>> {
    Some(match fact {
        "input_tokens" => key!("gen_ai.usage.input_tokens"),
        "output_tokens" => key!("gen_ai.usage.output_tokens"),
        "cache_read_tokens" => key!("gen_ai.usage.cache_read.input_tokens"),
        "cache_write_tokens" => key!("gen_ai.usage.cache_creation.input_tokens"),
        "cache_write_1h_tokens" => key!("gen_ai.usage.cache_creation_1h.input_tokens"),
        "reasoning_tokens" => key!("gen_ai.usage.reasoning.output_tokens"),
        "total_tokens" => key!("gen_ai.usage.total_tokens"),
        "audio_input_tokens" => key!("gen_ai.usage.audio.input_tokens"),
        "audio_cache_read_tokens" => key!("gen_ai.usage.audio.cache_read.input_tokens"),
        "audio_output_tokens" => key!("gen_ai.usage.audio.output_tokens"),
        "image_input_tokens" => key!("gen_ai.usage.image.input_tokens"),
        "image_output_tokens" => key!("gen_ai.usage.image.output_tokens"),
        "video_input_tokens" => key!("gen_ai.usage.video.input_tokens"),
        "audio_seconds" => key!("gen_ai.usage.audio_seconds"),
        "web_searches" => key!("gen_ai.usage.web_searches"),
        "other_tool_calls" => key!("gen_ai.usage.other_tool_calls"),
        "reported_cost" => key!("gen_ai.usage.reported_cost"),
        "by_model" => key!("gen_ai.usage.by_model"),
        _ => return None,
    })
}

fn name(fact: &str) -> Option<Key<'static>> {
    Some(match fact {
        "request.id" => key!("gen_ai.request.id"),
        "request.model" => key!("gen_ai.request.model"),
        "request.max_tokens" => key!("gen_ai.request.max_tokens"),
        "request.temperature" => key!("gen_ai.request.temperature"),
        "request.top_p" => key!("gen_ai.request.top_p"),
        "request.top_k" => key!("gen_ai.request.top_k"),
        "request.frequency_penalty" => key!("gen_ai.request.frequency_penalty"),
        "request.presence_penalty" => key!("gen_ai.request.presence_penalty"),
        "request.seed" => key!("gen_ai.request.seed"),
        "request.stream" => key!("gen_ai.request.stream"),
        "request.stop" => key!("gen_ai.request.stop_sequences"),
        "request.encodings" => key!("gen_ai.request.encoding_formats"),
        "request.output_type" => key!("gen_ai.output.type"),
        "response.id" => key!("gen_ai.response.id"),
        "response.model" => key!("gen_ai.response.model"),
        "response.finish_reasons" => key!("gen_ai.response.finish_reasons"),
        "response.dimensions" => key!("gen_ai.embeddings.dimension.count"),
        "time.load" => key!("gen_ai.latency.time_in_model_load"),
        "time.first_chunk" => key!("gen_ai.response.time_to_first_chunk"),
        "time.first_token" => key!("gen_ai.latency.time_to_first_token"),
        "time.per_output_token" => key!("gen_ai.latency.time_per_output_token"),
        "time.longest_gap" => key!("gen_ai.latency.longest_gap"),
        "time.longest_gap_start" => key!("gen_ai.latency.longest_gap_start"),
        "response.chunks" => key!("gen_ai.response.chunks"),
        "partial.chunks" => key!("gen_ai.partial.chunks"),
        "partial.input_tokens" => key!("gen_ai.partial.input_tokens"),
        "partial.output_tokens" => key!("gen_ai.partial.output_tokens"),
        "time.queue" => key!("gen_ai.latency.time_in_queue"),
        "time.prefill" => key!("gen_ai.latency.time_in_model_prefill"),
        "time.decode" => key!("gen_ai.latency.time_in_model_decode"),
        "time.kv_transfer" => key!("gen_ai.latency.kv_cache_transfer_time"),
        _ => return None,
    })
}

fn legacy_name(fact: &str) -> Option<Key<'static>> {
    Some(match fact {
        "input_tokens" => key!("gen_ai.usage.prompt_tokens"),
        "output_tokens" => key!("gen_ai.usage.completion_tokens"),
        _ => return None,
    })
}
