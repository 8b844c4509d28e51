//! The lines under a span: what it did, and what went wrong.

use spanloom_plugin::{Span, StatusCode, Value};

use crate::text::{Style, duration};
use crate::{device, diffusion, inference};

const IN_FLIGHT: &str = "request.others_in_flight";
/// The prefixes of the `spanloom.` attributes that are not warnings about missing data.
const NO_WARNINGS: [&str; 4] = [
    device::TIME,
    device::DELAY,
    "spanloom.cost.currency",
    "spanloom.cost.source",
];

pub(crate) fn of(span: Span<'_>, attributes: bool) -> Vec<(Style, String)> {
    let mut notes = Vec::new();
    let summary: Vec<_> = [
        device::note,
        route,
        inference::version,
        inference::request_id,
        inference::phases,
        diffusion::asked,
        model,
        tokens,
        latency,
        speed,
        finish,
        owner,
        turn,
        cost,
    ]
    .iter()
    .filter_map(|part| part(span))
    .collect();
    if !summary.is_empty() {
        notes.push((Style::Plain, summary.join(" · ")));
    }
    notes.extend(phases(span).map(|note| (Style::Plain, note)));
    notes.extend(cache_miss(span).map(|note| (Style::Warning, note)));
    notes.extend(diffusion::shares(span).map(|note| (Style::Plain, note)));
    notes.extend(inference::tensors(span));
    let verdict = diffusion::first_nan(span).or_else(|| inference::first_non_finite(span));
    notes.extend(verdict.map(|note| (Style::Warning, note)));
    notes.extend(error(span).map(|note| (Style::Error, note)));
    let marks = span.attributes().entries("spanloom.").into_iter();
    for mark in marks.filter(|mark| !NO_WARNINGS.iter().any(|key| mark.key.starts_with(key))) {
        notes.push((
            Style::Warning,
            format!("{}: {}", mark.key, show(&mark.value)),
        ));
    }
    if attributes {
        for entry in span.attributes().entries("") {
            notes.push((
                Style::Dim,
                format!("{} = {}", entry.key, show(&entry.value)),
            ));
        }
    }
    notes
}

/// A recorded span has the fact; one that came from elsewhere may have only the attribute.
fn known(span: Span<'_>, fact: &str, attribute: &str) -> Option<Value> {
    (span.facts().get(fact)).or_else(|| span.attributes().get(attribute))
}

pub(crate) fn first_token(span: Span<'_>) -> Option<f64> {
    (span.facts().get("llm.time.first_chunk"))
        .or_else(|| {
            known(
                span,
                "llm.time.first_token",
                "gen_ai.latency.time_to_first_token",
            )
        })?
        .as_double()
        .filter(|&seconds| seconds >= 0.0)
}

fn output_tokens(span: Span<'_>) -> Option<i64> {
    known(
        span,
        "llm.usage.output_tokens",
        "gen_ai.usage.output_tokens",
    )?
    .as_int()
}

fn route(span: Span<'_>) -> Option<String> {
    let path = span.attributes().text("url.path")?;
    Some(match span.attributes().int("http.response.status_code") {
        Some(status) => format!("{path} {status}"),
        None => path,
    })
}

/// The model, unless the span's name already shows it.
fn model(span: Span<'_>) -> Option<String> {
    let model = known(span, "llm.response.model", "gen_ai.response.model")
        .or_else(|| known(span, "llm.request.model", "gen_ai.request.model"))?;
    let model = model.as_text()?;
    // A long span name is truncated to fit its column, which would hide the model.
    let name = span.name();
    (!name.ends_with(model) || name.len() > 40).then(|| format!("model {model}"))
}

fn tokens(span: Span<'_>) -> Option<String> {
    let count = |fact, attribute| known(span, fact, attribute)?.as_int();
    let cached = count(
        "llm.usage.cache_read_tokens",
        "gen_ai.usage.cache_read.input_tokens",
    );
    let input = count("llm.usage.input_tokens", "gen_ai.usage.input_tokens");
    let input = input.map(|input| match cached {
        Some(cached @ 1..) => format!("{input} in ({cached} cached)"),
        _ => format!("{input} in"),
    });
    let output = output_tokens(span).map(|output| format!("{output} out"));
    let sides: Vec<_> = input.into_iter().chain(output).collect();
    (!sides.is_empty()).then(|| format!("tokens {}", sides.join(", ")))
}

fn latency(span: Span<'_>) -> Option<String> {
    Some(format!("first token {}", duration(first_token(span)?)))
}

/// The decode speed of one choice.
fn speed(span: Span<'_>) -> Option<String> {
    let seconds = latency::per_token(
        span.seconds() - first_token(span)?,
        output_tokens(span)? as f64,
        span.facts().double("llm.request.choices"),
    )?;
    Some(format!("{:.1} tok/s", 1.0 / seconds))
}

/// The request's phases, if the engine reported them, and the load when it began.
fn phases(span: Span<'_>) -> Option<String> {
    let mut phases = latency::phases(span.seconds(), |key| span.attributes().double(key));
    if phases.iter().all(|phase| phase.name != latency::WAIT) {
        phases.clear();
    }
    let others = span
        .attributes()
        .int(IN_FLIGHT)
        .filter(|&others| others > 0);
    let load = others.map(|others| format!("began with {others} more in flight"));
    let phases = phases
        .iter()
        .map(|phase| format!("{} {}", phase.name, duration(phase.seconds)));
    phases.chain(load).reduce(|all, part| all + " · " + &part)
}

fn turn(span: Span<'_>) -> Option<String> {
    if span.attributes().get("tool.inferred").is_some() {
        return Some("inferred from the turns".into());
    }
    let number = span
        .attributes()
        .int("conversation.turn")
        .filter(|&number| number > 1)?;
    Some(format!(
        "turn {number} of {}",
        span.attributes().text("conversation.id")?
    ))
}

fn cache_miss(span: Span<'_>) -> Option<String> {
    let attributes = span.attributes();
    let reason = attributes
        .text("prompt_cache.miss_reason")?
        .replace('_', " ");
    let tokens = attributes
        .int("prompt_cache.missed_tokens")
        .map(|tokens| format!(" {tokens} tokens"));
    let place = attributes
        .text("prompt_cache.changed")
        .map(|pointer| format!(" at {pointer}"));
    Some(format!(
        "the prompt cache missed{}: {reason}{}",
        tokens.unwrap_or_default(),
        place.unwrap_or_default()
    ))
}

fn owner(span: Span<'_>) -> Option<String> {
    Some(format!(
        "tenant {}",
        show(&span.attributes().get("tenant.id")?)
    ))
}

fn cost(span: Span<'_>) -> Option<String> {
    let attributes = span.attributes();
    let (label, amount) = match attributes.double("gen_ai.usage.cost") {
        Some(amount) => ("cost", amount),
        None => (
            "estimated cost",
            attributes.double("gen_ai.estimated.cost")?,
        ),
    };
    // Three significant digits, since a request often costs a small part of a cent.
    let decimals = (2.0 - amount.log10().floor()).clamp(2.0, 9.0) as usize;
    let decimals = if amount > 0.0 { decimals } else { 0 };
    let currency = attributes
        .text("spanloom.cost.currency")
        .unwrap_or_default();
    Some(
        format!("{label} {amount:.decimals$} {currency}")
            .trim_end()
            .into(),
    )
}

fn finish(span: Span<'_>) -> Option<String> {
    let reasons = known(
        span,
        "llm.response.finish_reasons",
        "gen_ai.response.finish_reasons",
    )?;
    Some(show(&reasons))
}

fn error(span: Span<'_>) -> Option<String> {
    if span.status() != StatusCode::Error {
        return None;
    }
    let exception = span.events().into_iter().find(|e| e.name == "exception");
    let mut parts = vec!["error".to_owned()];
    for part in [
        span.attributes().text("error.type"),
        Some(span.status_message()),
        exception.and_then(|event| event.attributes.text("exception.message")),
    ] {
        parts.extend(part.filter(|part| !part.is_empty() && !parts.contains(part)));
    }
    Some(parts.join(": "))
}

fn show(value: &Value) -> String {
    fn list<T: ToString>(items: &[T]) -> String {
        items
            .iter()
            .map(T::to_string)
            .collect::<Vec<_>>()
            .join(", ")
    }
    match value {
        Value::Text(text) | Value::Other(text) => text.clone(),
        Value::Boolean(boolean) => boolean.to_string(),
        Value::Int(number) => number.to_string(),
        Value::Double(number) => number.to_string(),
        Value::Bytes(bytes) => format!("{} bytes", bytes.len()),
        Value::Texts(items) => list(items),
        Value::Booleans(items) => list(items),
        Value::Ints(items) => list(items),
        Value::Doubles(items) => list(items),
    }
}
