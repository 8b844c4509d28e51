//! Writes a parsed response as facts.

use serde_json::{Map, Value as JsonValue};
use spanloom_plugin::Value;
use spanloom_plugin::api::{Event, Exchange, Failure, Reading};

use crate::choice::Choice;
use crate::headers;
use crate::response::Response;
use crate::usage::{Detail, Usage};

/// The finish reasons that mean the engine gave up. Compared case-insensitively.
const FAILED_REASONS: [&str; 5] = [
    "error",
    "abort",
    "timeout",
    "cancelled",
    "server_interrupted",
];
/// No provider charges long-context rates for a prompt shorter than this.
const MIN_LONG_PROMPT: u64 = 32_000;
const KEEP_ALIVES: [&str; 4] = ["ping", "keepalive", "keep-alive", "heartbeat"];

/// Records whether the request failed, and whether its stream finished.
pub(crate) fn write_outcome(
    response: &mut Response<'_>,
    exchange: &Exchange<'_>,
    reading: &mut Reading,
) {
    let has_failed = |reason: &&String| {
        FAILED_REASONS
            .iter()
            .any(|own| own.eq_ignore_ascii_case(reason))
    };
    let mut reasons =
        (response.choices.values()).filter_map(|choice| choice.finish_reason.as_ref());
    let by_reason = reasons.find(has_failed).map(|reason| Failure {
        kind: Some(reason.clone()),
        message: None,
    });
    if let Some(failure) = response.failure.take().or(by_reason) {
        reading.fail(failure);
    }
    if !response.is_stream() {
        return;
    }
    if response.is_finished() {
        reading.set_finished(true);
        let choices = response.shape.all_choices();
        reading.set_tokens_per_choice(response.usage().output.map(|all| all / choices));
    // If part of the stream was unread or in an unknown format, its end may be there, so leave this unset.
    } else if exchange.response.problem().is_none() && !has_only_unknown_events(response) {
        reading.set_finished(false);
    }
}

fn has_only_unknown_events(response: &Response<'_>) -> bool {
    let events = response.exchange.response.events();
    let is_known = |event: &Event<'_>| {
        (response.api.is_response)(event.json()) || event.json().get("choices").exists()
    };
    let is_keep_alive = |event: &Event<'_>| {
        KEEP_ALIVES.contains(&event.name())
            || KEEP_ALIVES.contains(&&*event.json().get("type").string())
    };
    !events.iter().any(is_known) && !events.iter().all(is_keep_alive)
}

pub(crate) fn write(response: Response<'_>, exchange: &Exchange<'_>, reading: &mut Reading) {
    let server_time = |name| headers::server_time(&exchange.response, name);
    reading.set("llm.operation", response.operation);
    reading.set("llm.api", response.api.name);
    reading.set("llm.response.id", response.id.as_deref());
    reading.set("llm.response.model", response.model.as_deref());
    reading.set("llm.response.dimensions", response.dimensions);
    let by_headers = headers::server(&exchange.response)
        .or(server_time("server_ttft").and(Some("tensorrt_llm")));
    reading.set("llm.response.server", response.server.or(by_headers));
    if response
        .server
        .is_some_and(|by_form| Some(by_form) != by_headers)
    {
        reading.set("llm.response.is_server_guessed", true);
    }
    reading.set(
        "llm.response.service_tier",
        response.service_tier.as_deref(),
    );
    if response
        .choices
        .values()
        .any(|choice| choice.finish_reason.is_some())
    {
        // An unfinished choice still needs an entry, to keep the positions aligned.
        let reason = |choice: &Choice| choice.finish_reason.clone().unwrap_or("error".into());
        let reasons = response.choices.values().map(reason).collect();
        reading.set("llm.response.finish_reasons", Value::Texts(reasons));
    }
    write_usage(&response, reading);

    let times = &response.times;
    reading.set(
        "llm.time.queue",
        times.queue.or_else(|| server_time("server_queue")),
    );
    let first_token = times.first_token.or_else(|| server_time("server_ttft"));
    reading.set("llm.time.first_token", first_token);
    reading.set("llm.time.kv_transfer", server_time("server_kv_transfer"));
    reading.set("llm.time.prefill", times.prefill);
    reading.set("llm.time.decode", times.decode);
    reading.set("llm.time.load", times.load);

    if exchange.has_content && !response.choices.is_empty() {
        if response.choices.values().any(|choice| choice.is_truncated) {
            reading.mark_truncated();
        }
        let messages = Vec::from_iter(response.choices.into_values().map(Choice::into_message));
        reading.set_content(
            "llm.response.messages",
            serde_json::to_string(&messages).ok(),
        );
    }
}

fn write_usage(response: &Response<'_>, reading: &mut Reading) {
    let usage = response.usage();
    if !response.is_finished() {
        // Use `llm.partial.*`, since under `llm.usage.*` a running count would look like the final one.
        reading.set("llm.partial.input_tokens", usage.input);
        let is_some = |count: &u64| *count > 0;
        reading.set(
            "llm.partial.cache_read_tokens",
            usage.cache_read.filter(is_some),
        );
        reading.set(
            "llm.partial.cache_write_tokens",
            usage.cache_write.filter(is_some),
        );
        let for_an_hour = usage.details[Detail::CacheWrite1h as usize];
        reading.set(
            "llm.partial.cache_write_1h_tokens",
            Some(for_an_hour).filter(is_some),
        );
        return reading.set("llm.partial.output_tokens", usage.output);
    }
    usage.write(reading);
    let is_amount = |amount: &f64| *amount >= 0.0;
    reading.set(
        "llm.usage.audio_seconds",
        response.audio_seconds.filter(is_amount),
    );
    reading.set(
        "llm.usage.reported_cost",
        response.reported_cost.filter(is_amount),
    );
    reading.set("llm.usage.by_model", by_model(response));
}

/// A JSON list of each model's counts, or `None` if it would have only one entry. Passes of the same model
/// are not summed if the sum could be mistaken for one long prompt.
fn by_model(response: &Response<'_>) -> Option<String> {
    let mut models = Vec::<(Option<&str>, Usage)>::new();
    let sums_passes = response.is_job || response.usage().input < Some(MIN_LONG_PROMPT);
    for (model, usage) in &response.model_counts {
        let model = model.as_deref().or(response.model.as_deref());
        match models
            .iter_mut()
            .find(|(known, _)| sums_passes && *known == model)
        {
            Some((_, sum)) => *sum = sum.plus(*usage),
            None => models.push((model, *usage)),
        }
    }
    let entry = |(model, usage): &(Option<&str>, Usage)| {
        let counts = usage.settled(response.input_excludes_cache).facts();
        let counts =
            counts.map(|(key, count)| (key.trim_start_matches("llm.usage."), count.into()));
        let members = counts.chain([("model", JsonValue::from(*model))]);
        Map::from_iter(members.map(|(name, value)| (name.into(), value)))
    };
    (models.len() > 1).then(|| JsonValue::from_iter(models.iter().map(entry)).to_string())
}
