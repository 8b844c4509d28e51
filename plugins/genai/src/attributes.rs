//! Which attribute each fact becomes.

use spanloom_plugin::{Entry, Span, Value};

use crate::{Facts, Genai};

/// The conventions define no provider for an engine that you run yourself.
const SELF_HOSTED: &str = "self_hosted";

pub(crate) fn operation(fact: &str) -> &str {
    match fact {
        "completion" => "text_completion",
        same => same,
    }
}

/// What every request's span has, whatever else is known.
pub(crate) fn of_request(
    span: Span<'_>,
    operation_fact: &str,
    facts: &Facts,
    options: &Genai,
    out: &mut Vec<Entry>,
) {
    let address = span.facts().text("upstream.address");
    let provider = (facts.text("llm.provider"))
        .or(options.provider.as_deref())
        .unwrap_or(match address.as_deref() {
            Some("api.openai.com") => "openai",
            Some("api.anthropic.com") => "anthropic",
            _ => SELF_HOSTED,
        });
    out.push(Entry::new(
        "gen_ai.operation.name",
        operation(operation_fact),
    ));
    out.push(Entry::new("gen_ai.provider.name", provider));
    if let Some(address) = address {
        out.push(Entry::new("server.address", address));
        let port = span.facts().get("upstream.port");
        out.extend(port.map(|port| Entry::new("server.port", port)));
    }
    if span.attributes().get("spanloom.unfinished").is_none() {
        out.push(Entry::new("gen_ai.latency.e2e", span.seconds()));
    }
    // Where the engine does not report its first token, the first chunk on the wire stands in.
    if let (None, Some(seconds)) = (
        facts.get("llm.time.first_token"),
        facts.get("llm.time.first_chunk"),
    ) {
        let key = "gen_ai.latency.time_to_first_token";
        out.push(Entry::new(key, seconds.clone()));
    }
}

/// The facts whose value is an attribute's as it stands.
pub(crate) fn renamed(facts: Facts, usage: bool, options: &Genai, out: &mut Vec<Entry>) {
    for fact in facts.0 {
        let key = &fact.key["llm.".len()..];
        if (key.starts_with("usage.") && !usage) || (fact.sensitive && !options.content) {
            continue;
        }
        if let Some(legacy) = legacy_name(key).filter(|_| options.legacy_names) {
            out.push(Entry::new(legacy, fact.value.clone()));
        }
        // The conventions leave these two out when they have their usual value.
        if matches!(
            (key, &fact.value),
            ("request.choices", Value::Int(1)) | ("request.stream", Value::Boolean(false))
        ) {
            continue;
        }
        if let Some(name) = name(key) {
            let key = name.into();
            out.push(Entry { key, ..fact });
        }
    }
}

fn name(fact: &str) -> Option<&'static str> {
    Some(match fact {
        "request.id" => "gen_ai.request.id",
        "request.model" => "gen_ai.request.model",
        "request.max_tokens" => "gen_ai.request.max_tokens",
        "request.temperature" => "gen_ai.request.temperature",
        "request.top_p" => "gen_ai.request.top_p",
        "request.top_k" => "gen_ai.request.top_k",
        "request.frequency_penalty" => "gen_ai.request.frequency_penalty",
        "request.presence_penalty" => "gen_ai.request.presence_penalty",
        "request.seed" => "gen_ai.request.seed",
        "request.choices" => "gen_ai.request.choice.count",
        "request.stream" => "gen_ai.request.stream",
        "request.stop" => "gen_ai.request.stop_sequences",
        "request.encodings" => "gen_ai.request.encoding_formats",
        "request.output_type" => "gen_ai.output.type",
        "request.tools" => "gen_ai.tool.definitions",
        "response.id" => "gen_ai.response.id",
        "response.model" => "gen_ai.response.model",
        "response.finish_reasons" => "gen_ai.response.finish_reasons",
        "response.dimensions" => "gen_ai.embeddings.dimension.count",
        "usage.input_tokens" => "gen_ai.usage.input_tokens",
        "usage.output_tokens" => "gen_ai.usage.output_tokens",
        "usage.cache_read_tokens" => "gen_ai.usage.cache_read.input_tokens",
        "usage.cache_write_tokens" => "gen_ai.usage.cache_creation.input_tokens",
        "usage.reasoning_tokens" => "gen_ai.usage.reasoning.output_tokens",
        "time.first_chunk" => "gen_ai.response.time_to_first_chunk",
        "time.first_token" => "gen_ai.latency.time_to_first_token",
        "time.queue" => "gen_ai.latency.time_in_queue",
        "time.prefill" => "gen_ai.latency.time_in_model_prefill",
        "time.decode" => "gen_ai.latency.time_in_model_decode",
        "time.kv_transfer" => "gen_ai.latency.kv_cache_transfer_time",
        _ => return None,
    })
}

fn legacy_name(fact: &str) -> Option<&'static str> {
    Some(match fact {
        "usage.input_tokens" => "gen_ai.usage.prompt_tokens",
        "usage.output_tokens" => "gen_ai.usage.completion_tokens",
        "request.choices" => "gen_ai.request.n",
        _ => return None,
    })
}
