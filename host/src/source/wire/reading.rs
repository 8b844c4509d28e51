//! Passes an exchange to its API's reader, and records the resulting facts.

use super::failure::{ApiError, Outcome};
use super::kserve::Times;
use super::pace::Pace;
use crate::SpanHandle;
use crate::codec::INTERNAL_ERROR;
use crate::codec::body::Event;
use crate::plugin::reader::{Claim, Endpoint, Exchange, ReadFailed};
use crate::record::Direction;

/// What a reader has made of an exchange.
pub(super) struct Read {
    pub(super) outcome: Outcome,
    /// Whether this is a successful LLM response without token counts.
    pub(super) lacks_usage: bool,
}

/// Returns nothing if the exchange is not the API's, or the reader has failed.
pub(super) fn record(
    span: &SpanHandle,
    endpoint: &Endpoint,
    exchange: &Exchange<'_>,
    times: &Times,
) -> Option<Read> {
    let (request, response) = (exchange.request.body, exchange.response.body);
    // Most responses on a fallback route are not JSON, so skip the call to the reader.
    if endpoint.claim == Claim::Fallback && response.events.is_empty() {
        return None;
    }
    let mut reading = endpoint.read(exchange).unwrap_or_else(|ReadFailed| {
        span.mark_unread(Direction::Response, INTERNAL_ERROR);
        span.count_unmeasured();
        None
    })?;

    let is_of_language_model = reading.keys().any(|key| key == "llm.operation");
    let is_success = exchange.status.is_some_and(|status| status / 100 == 2);
    let lacks_usage = is_of_language_model
        && is_success
        && !(response.is_empty && response.is_complete)
        && reading.failure.is_none()
        && !reading.keys().any(|key| key.starts_with("llm.usage."));
    reading.record_facts(span);
    if is_of_language_model {
        span.set_fact("llm.api", endpoint.api.name());
        for (key, time) in [
            ("http.time.received", times.received),
            ("http.time.answered", times.responded),
        ] {
            if let Some(time) = time {
                span.set_fact(key, time);
            }
        }
    }
    let chunks = reading
        .output_events
        .iter()
        .map(|&position| &response.events[position]);
    if is_of_language_model && (is_success || exchange.status.is_none()) {
        // Tokens are estimated from these where no usage comes.
        if request.unread.is_none() && !request.events.is_empty() {
            span.set_fact("llm.request.text_bytes", text_bytes(&request.events));
        }
        let bytes = if response.is_stream {
            text_bytes(chunks.clone())
        } else {
            text_bytes(&response.events)
        };
        span.set_fact("llm.response.text_bytes", bytes);
    }
    if let Some(pace) = Pace::of(chunks).filter(|_| response.is_stream) {
        let is_finished = reading
            .finished
            .unwrap_or(response.is_complete && response.unread.is_none());
        pace.record(span, times.started, is_finished, reading.tokens_per_choice);
    }
    if exchange.has_content
        && (reading.is_truncated || request.is_truncated || response.is_truncated)
    {
        span.mark_truncated();
    }
    // Some calls, such as a cancellation, have no body.
    if let Some(why) = request
        .unread
        .filter(|_| !(request.is_empty && request.is_complete))
    {
        span.mark_unread(Direction::Request, why);
    }
    let outcome = Outcome {
        error: reading.failure.map(|failure| ApiError {
            kind: failure.kind,
            message: failure.message,
        }),
        finished: reading.finished,
        response_unread: response.unread,
        inner: None,
    };
    Some(Read {
        outcome,
        lacks_usage,
    })
}

fn text_bytes<'a>(events: impl IntoIterator<Item = &'a Event>) -> u64 {
    events
        .into_iter()
        .map(|event| event.outline.text_bytes as u64)
        .sum()
}
