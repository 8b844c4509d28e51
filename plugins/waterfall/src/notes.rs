//! The lines under a span: what it did, and what went wrong.

use spanloom_plugin::{Span, StatusCode, Value};

use crate::text::{Style, duration};
use crate::{device, diffusion, inference};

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
    ]
    .iter()
    .filter_map(|part| part(span))
    .collect();
    if !summary.is_empty() {
        notes.push((Style::Plain, summary.join(" · ")));
    }
    notes.extend(diffusion::shares(span).map(|note| (Style::Plain, note)));
    notes.extend(inference::tensors(span));
    notes.extend(diffusion::first_nan(span).map(|note| (Style::Warning, note)));
    notes.extend(inference::first_non_finite(span).map(|note| (Style::Warning, note)));
    notes.extend(error(span).map(|note| (Style::Error, note)));
    let marks = span.attributes().entries("spanloom.").into_iter();
    for mark in marks.filter(|mark| ![device::TIME, device::DELAY].contains(&&*mark.key)) {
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

/// Left out when the span's name says it already.
fn model(span: Span<'_>) -> Option<String> {
    let model = known(span, "llm.response.model", "gen_ai.response.model")
        .or_else(|| known(span, "llm.request.model", "gen_ai.request.model"))?;
    let model = model.as_text()?;
    // A long name is truncated to fit its column.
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

/// Tokens after the first, over the time after the first.
fn speed(span: Span<'_>) -> Option<String> {
    let (tokens, seconds) = (
        output_tokens(span)? - 1,
        span.seconds() - first_token(span)?,
    );
    // Under a millisecond the response came in one piece, and the quotient means nothing.
    (tokens > 0 && seconds > 1e-3).then(|| format!("{:.1} tok/s", tokens as f64 / seconds))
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
