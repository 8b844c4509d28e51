//! Detects engine spans that belong to the same request. An engine may emit one span for each choice, or one
//! each on a prefill and a decode server, and every one reports the whole prompt. Spans without a parent are
//! separate traces, so the first span of each request is remembered in the store.

use std::collections::BTreeSet;
use std::time::Duration;

use spanloom_plugin::{Snapshot, SpanView, Trace, key, store};

use crate::engines;

/// The choices of one request end within this time of each other.
const LIFETIME: Duration = Duration::from_secs(10 * 60);
/// The choices of one request start at the same time, give or take the error of reading two clocks.
const CHOICE_NANOS: u64 = 1_000_000;
/// A decode server starts a request within this time of its prefill.
const HANDOVER_NANOS: u64 = 60_000_000_000;
const MAX_ID_BYTES: usize = 512;

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Part {
    /// The span that counts the request's prompt.
    First,
    /// A further span of the request. Only its output counts.
    Further,
    /// All of this span's tokens are counted on another span.
    Preparation,
}

/// The first span of a request. It is stored in 13 bytes, since values of up to 14 take the least room.
#[derive(Clone, Copy)]
struct Claim {
    start: u64,
    /// The low half of its id, which is enough to tell it from the request's other spans.
    span: u32,
    is_prefill: bool,
}

/// Classifies each span of `snapshot`.
pub(crate) fn of_all(trace: Trace<'_>, snapshot: &Snapshot<'_>) -> Vec<Part> {
    let is_decoding =
        |span: &SpanView<'_>| engines::engine(*span) == Some("vllm") && !asks_for_one_token(*span);
    let decoded = BTreeSet::from_iter(snapshot.spans().filter(is_decoding).filter_map(request_id));
    let part = |span: SpanView<'_>| match (engines::engine(span), prompt_tokens(span)) {
        (None, _) | (_, None) => Part::First,
        // A real prompt is never empty, so an earlier run of this plugin zeroed the count.
        (_, Some(0)) => Part::Further,
        (Some("vllm"), _)
            if asks_for_one_token(span)
                && request_id(span).is_some_and(|id| decoded.contains(id)) =>
        {
            Part::Preparation
        }
        (Some("vllm"), Some(prompt)) => {
            request_id(span).map_or(Part::First, |id| claim(trace, span, id, prompt))
        }
        (Some("sglang"), Some(prompt)) => of_sglang(trace, span, prompt),
        _ => Part::First,
    };
    snapshot.spans().map(part).collect()
}

/// SGLang gives each choice its own id, so the choices of a request are matched by start time.
fn of_sglang(trace: Trace<'_>, span: SpanView<'_>, prompt: i64) -> Part {
    let attributes = span.attributes();
    let choices = (attributes.int(key!("gen_ai.request.n")))
        .or(attributes.int(key!("gen_ai.request.choice.count")));
    if span.name().starts_with("prefill ") {
        Part::Preparation
    } else if choices.is_none_or(|choices| choices < 2) {
        Part::First
    } else if attributes.int(key!("gen_ai.usage.completion_tokens")) == Some(0) {
        // SGLang first warms the cache with a request that has no output.
        Part::Preparation
    } else {
        claim(
            trace,
            span,
            &trace.unix_nanos(span.start()).to_string(),
            prompt,
        )
    }
}

/// Claims the request for the first span with this id and prompt length, across all workers.
fn claim(trace: Trace<'_>, span: SpanView<'_>, id: &str, prompt: i64) -> Part {
    // The prefix is longer than any key made of trace and span ids, so the keys cannot collide.
    let key = [
        &b"the first part of request "[..],
        &prompt.to_le_bytes(),
        &id.as_bytes()[..id.len().min(MAX_ID_BYTES)],
    ]
    .concat();
    let own = Claim {
        start: trace.unix_nanos(span.start()),
        span: span.id() as u32,
        is_prefill: asks_for_one_token(span),
    };
    if store::insert(&key, own.to_bytes(), LIFETIME) {
        return Part::First;
    }
    if let Some(first) = store::get(&key).and_then(|stored| Claim::from_bytes(&stored)) {
        let apart = first.start.abs_diff(own.start);
        let follows_prefill = first.is_prefill && !own.is_prefill && apart < HANDOVER_NANOS;
        if first.span != own.span && (apart < CHOICE_NANOS || follows_prefill) {
            return Part::Further;
        }
    }
    // Treat this as a new request, since a client can choose an id and reuse it.
    store::set(&key, own.to_bytes(), LIFETIME);
    Part::First
}

impl Claim {
    fn from_bytes(bytes: &[u8]) -> Option<Self> {
        let (start, rest) = bytes.split_first_chunk()?;
        let (span, rest) = rest.split_first_chunk()?;
        Some(Self {
            start: u64::from_le_bytes(*start),
            span: u32::from_le_bytes(*span),
            is_prefill: rest == [1],
        })
    }

    fn to_bytes(self) -> Vec<u8> {
        [
            &self.start.to_le_bytes()[..],
            &self.span.to_le_bytes(),
            &[self.is_prefill.into()],
        ]
        .concat()
    }
}

fn request_id(span: SpanView<'_>) -> Option<&str> {
    span.attributes().text(key!("gen_ai.request.id"))
}

fn prompt_tokens(span: SpanView<'_>) -> Option<i64> {
    let attributes = span.attributes();
    (attributes.int(key!("gen_ai.usage.input_tokens")))
        .or_else(|| attributes.int(key!("gen_ai.usage.prompt_tokens")))
}

/// A router requests a prefill from vLLM by setting `max_tokens` to 1.
fn asks_for_one_token(span: SpanView<'_>) -> bool {
    span.attributes().int(key!("gen_ai.request.max_tokens")) == Some(1)
}
