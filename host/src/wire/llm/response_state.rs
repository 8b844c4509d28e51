//! What is known of a response so far. A whole body and a stream's events add to it alike.

use std::collections::BTreeMap;
use std::time::Duration;

use super::{Api, anthropic, openai, responses};
use crate::SpanHandle;
use crate::llm::Message;
use crate::record::llm::ToolCall;
use crate::support::text;
use crate::wire::json::{Json, Object};
use crate::wire::reading::ApiError;
use crate::wire::server_timing::{ServerTiming, from_millis};

/// Of choices, and of one choice's tool calls.
const MAX_PARTS: usize = 128;
const MAX_NAME_BYTES: usize = 256;
/// The finish reasons with which engines say that they gave up.
const FAILED_REASONS: [&str; 5] = [
    "error",
    "abort",
    "timeout",
    "cancelled",
    "server_interrupted",
];

pub(super) struct ResponseState {
    api: Api,
    pub(super) streamed: bool,
    id: Option<String>,
    model: Option<String>,
    choices: BTreeMap<u64, Choice>,
    pub(super) usage: Usage,
    /// llama.cpp's counts, for a stream that was not asked for its usage.
    counted: Usage,
    times: Times,
    pub(super) dimensions: Option<u64>,
    pub(super) error: Option<ApiError>,
    /// The stream's last event has come.
    pub(super) done: bool,
    /// How many more bytes of content to keep, if content is recorded.
    room: Option<usize>,
    truncated: bool,
}

#[derive(Default)]
struct Choice {
    finish_reason: Option<String>,
    message: Message,
    tool_calls: BTreeMap<u64, ToolCall>,
}

#[derive(Clone, Copy, Default, PartialEq)]
pub(super) struct Usage {
    pub(super) input: Option<u64>,
    pub(super) output: Option<u64>,
    pub(super) cache_read: Option<u64>,
    pub(super) cache_write: Option<u64>,
    pub(super) reasoning: Option<u64>,
}

#[derive(Default)]
struct Times {
    queue: Option<Duration>,
    first_token: Option<Duration>,
    prefill: Option<Duration>,
    decode: Option<Duration>,
}

/// Where a piece of output goes.
#[derive(Clone, Copy)]
pub(super) enum Part {
    Text,
    Reasoning,
    CallId(u64),
    CallName(u64),
    CallArguments(u64),
}

impl ResponseState {
    pub(super) fn new(api: Api, streamed: bool, room: Option<usize>) -> Self {
        Self {
            api,
            streamed,
            id: None,
            model: None,
            choices: BTreeMap::new(),
            usage: Usage::default(),
            counted: Usage::default(),
            times: Times::default(),
            dimensions: None,
            error: None,
            done: !streamed,
            room,
            truncated: false,
        }
    }

    /// Takes in a body or an event, and says whether it had output in it.
    pub(super) fn absorb(&mut self, body: &Object<'_>, is_error: bool) -> bool {
        if is_error
            || body.get("error").exists()
            || body.is("object", "error")
            || body.is("type", "error")
        {
            self.fail(body);
            // A failed response has its id and usage beside its error.
            if !body.is("object", "response") {
                return false;
            }
        }
        self.engine_figures(body);
        match self.api {
            Api::Chat | Api::Completions | Api::Embeddings => openai::absorb(self, body),
            Api::Responses => responses::absorb(self, body),
            Api::Messages => anthropic::absorb(self, body),
        }
    }

    pub(super) fn fail(&mut self, body: &Object<'_>) {
        let error = error_in(body, self.keeps_content());
        self.error.get_or_insert(error);
    }

    /// llama.cpp's `timings` and vLLM's `metrics`.
    fn engine_figures(&mut self, body: &Object<'_>) {
        let millis = |json: Json<'_>| from_millis(json.read()?);
        if body.get("timings").is_object() {
            let timings = body.get("timings").object();
            let cache_read = timings.get("cache_n").count();
            let evaluated = timings.get("prompt_n").count();
            self.counted = Usage {
                input: evaluated.map(|count| count.saturating_add(cache_read.unwrap_or(0))),
                output: timings.get("predicted_n").count(),
                cache_read,
                ..Usage::default()
            };
            self.times.prefill = millis(timings.get("prompt_ms"));
            self.times.decode = millis(timings.get("predicted_ms"));
        }
        if body.get("metrics").is_object() {
            let metrics = body.get("metrics").object();
            let queue = millis(metrics.get("queue_time_ms"));
            // vLLM counts to the first token from the end of the queue, not from arrival.
            let prefill = millis(metrics.get("time_to_first_token_ms"));
            self.times = Times {
                queue,
                first_token: queue.zip(prefill).map(|(a, b)| a.saturating_add(b)),
                prefill,
                decode: millis(metrics.get("generation_time_ms")),
            };
        }
    }

    pub(super) fn identify(&mut self, body: &Object<'_>) {
        for (known, key) in [(&mut self.id, "id"), (&mut self.model, "model")] {
            if known.is_none() {
                *known = name(body.get(key));
            }
        }
    }

    pub(super) fn keeps_content(&self) -> bool {
        self.room.is_some()
    }

    /// Notes that a choice exists, and how it ended if it has.
    pub(super) fn choice(&mut self, index: u64, finish_reason: Option<String>) {
        if let Some(choice) = entry(&mut self.choices, index) {
            choice.finish_reason = finish_reason.or(choice.finish_reason.take());
        }
    }

    /// Adds output to a choice, and says whether there was any.
    pub(super) fn append(&mut self, choice: u64, part: Part, piece: &str) -> bool {
        if let Some(room) = self.room.as_mut().filter(|_| !piece.is_empty())
            && let Some(Choice {
                message,
                tool_calls,
                ..
            }) = entry(&mut self.choices, choice)
            && let Some(whole) = match part {
                Part::Text => Some(&mut message.0.text),
                Part::Reasoning => Some(&mut message.0.reasoning),
                // Some servers repeat these two in every piece of a call.
                Part::CallId(n) => entry(tool_calls, n)
                    .map(|c| &mut c.id)
                    .filter(|id| *id != piece),
                Part::CallName(n) => entry(tool_calls, n)
                    .map(|c| &mut c.name)
                    .filter(|n| *n != piece),
                Part::CallArguments(n) => entry(tool_calls, n).map(|call| &mut call.arguments),
            }
        {
            self.truncated |= piece.len() > *room;
            whole.push_str(text::head(piece, *room));
            *room = room.saturating_sub(piece.len());
        }
        !piece.is_empty()
    }

    /// Adds all of a message to the first choice.
    pub(super) fn append_message(&mut self, message: &Message) {
        self.append(0, Part::Reasoning, &message.0.reasoning);
        self.append(0, Part::Text, &message.0.text);
        for call in &message.0.tool_calls {
            let n = self
                .choices
                .get(&0)
                .map_or(0, |choice| choice.tool_calls.len() as u64);
            self.append(0, Part::CallId(n), &call.id);
            self.append(0, Part::CallName(n), &call.name);
            self.append(0, Part::CallArguments(n), &call.arguments);
        }
    }

    /// Forgets the pieces so far, because the whole output follows.
    pub(super) fn restart_output(&mut self) {
        for choice in std::mem::take(&mut self.choices).into_values() {
            let calls = choice
                .tool_calls
                .values()
                .map(|c| c.id.len() + c.name.len() + c.arguments.len());
            let held = choice.message.0.text.len()
                + choice.message.0.reasoning.len()
                + calls.sum::<usize>();
            self.room = self.room.map(|room| room + held);
        }
    }

    /// Some servers send no last event, and some clients do not wait for it.
    pub(super) fn is_finished(&self, choices_asked: u64) -> bool {
        let all_ended = self
            .choices
            .values()
            .all(|choice| choice.finish_reason.is_some());
        self.done
            || (all_ended && self.choices.len() as u64 >= choices_asked.clamp(1, MAX_PARTS as u64))
    }

    pub(super) fn failed_choice(&self) -> Option<ApiError> {
        let mut reasons = self
            .choices
            .values()
            .filter_map(|choice| choice.finish_reason.as_ref());
        let kind = reasons.find(|reason| FAILED_REASONS.contains(&reason.as_str()))?;
        Some(ApiError {
            kind: Some(kind.clone()),
            message: None,
        })
    }

    /// The counts so far. The input includes what was cached.
    pub(super) fn usage(&self) -> Usage {
        let mut usage = if self.usage == Usage::default() {
            self.counted
        } else {
            self.usage
        };
        if self.api == Api::Messages {
            let cached = usage
                .cache_read
                .unwrap_or(0)
                .saturating_add(usage.cache_write.unwrap_or(0));
            usage.input = usage.input.map(|input| input.saturating_add(cached));
        }
        usage
    }

    pub(super) fn record(self, span: &SpanHandle, finished: bool, header: &ServerTiming) {
        let response = span.llm_response();
        response
            .id(self.id.as_deref())
            .model(self.model.as_deref())
            .dimensions(self.dimensions);
        if self
            .choices
            .values()
            .any(|choice| choice.finish_reason.is_some())
        {
            // A choice that did not end still holds its place.
            let reasons = self
                .choices
                .values()
                .map(|c| c.finish_reason.as_deref().unwrap_or("error"));
            response.finish_reasons(&reasons.collect::<Vec<_>>());
        }
        let usage = self.usage();
        if finished {
            span.llm_usage()
                .input_tokens(usage.input)
                .output_tokens(usage.output.filter(|_| self.api != Api::Embeddings))
                .cache_read_tokens(usage.cache_read)
                .cache_write_tokens(usage.cache_write)
                .reasoning_tokens(usage.reasoning);
        } else {
            // Under the usual names, a running count would pass for the whole.
            for (key, count) in [
                ("llm.partial.input_tokens", usage.input),
                ("llm.partial.output_tokens", usage.output),
            ] {
                if let Some(count) = count.and_then(|count| i64::try_from(count).ok()) {
                    span.set_fact(key, count);
                }
            }
        }
        span.llm_timing()
            .queue(self.times.queue.or_else(|| header.get("server_queue")))
            .first_token(self.times.first_token.or_else(|| header.get("server_ttft")))
            .kv_transfer(header.get("server_kv_transfer"))
            .prefill(self.times.prefill)
            .decode(self.times.decode);
        if self.truncated {
            span.mark_truncated();
        }
        if self.keeps_content() {
            let message = |mut choice: Choice| {
                choice.message.0.role = "assistant".into();
                choice.message.0.tool_calls = choice.tool_calls.into_values().collect();
                choice.message
            };
            response.messages(&self.choices.into_values().map(message).collect::<Vec<_>>());
        }
    }
}

impl Usage {
    /// Running counts are totals so far, so a newer one replaces an older one.
    pub(super) fn update(&mut self, newer: Self) {
        *self = Self {
            input: newer.input.or(self.input),
            output: newer.output.or(self.output),
            cache_read: newer.cache_read.or(self.cache_read),
            cache_write: newer.cache_write.or(self.cache_write),
            reasoning: newer.reasoning.or(self.reasoning),
        };
    }
}

/// The error is nested under `error`, is the text there, or is the body itself.
pub(in crate::wire) fn error_in(body: &Object<'_>, with_message: bool) -> ApiError {
    let nested = body.get("error");
    let inner = nested.object();
    let error = if nested.is_object() { &inner } else { body };
    let is_identifier = |kind: &String| {
        (1..=64).contains(&kind.len())
            && kind != "error"
            && kind
                .bytes()
                .all(|b| b.is_ascii_alphanumeric() || b"_.-".contains(&b))
    };
    // A code is more exact than a type, unless it is only the status again.
    let (code, kind) = (error.get("code"), error.any(&["type", "error_type"]));
    let kinds = [
        code.text(),
        kind.text(),
        code.count().map(|code| code.to_string().into()),
    ];
    let message = error.any(&["message", "detail", "error"]);
    let message = message
        .text()
        .or(message.raw().map(Into::into))
        .filter(|_| with_message);
    ApiError {
        kind: kinds
            .into_iter()
            .flatten()
            .map(String::from)
            .find(is_identifier),
        message: message.map(String::from),
    }
}

/// A short text that is not empty.
pub(super) fn name(json: Json<'_>) -> Option<String> {
    let text = json.text().filter(|text| !text.is_empty())?;
    Some(text::head(&text, MAX_NAME_BYTES).into())
}

fn entry<T: Default>(parts: &mut BTreeMap<u64, T>, index: u64) -> Option<&mut T> {
    (parts.len() < MAX_PARTS || parts.contains_key(&index)).then(|| parts.entry(index).or_default())
}
