//! Typed setters for the facts of an LLM request.
//!
//! Each setter records one fact at once, and takes a value or an `Option`: `None` records
//! nothing, because an unknown number must be absent and not 0.
//!
//! ```
//! use spanloom::llm::{Message, Operation};
//! # let span = spanloom::SpanHandle::default();
//!
//! span.llm_request(Operation::Chat)
//!     .model("smollm2")
//!     .max_tokens(40)
//!     .messages(&[Message::new("user").text("What is 2 plus 2?")]);
//! span.llm_response().finish_reasons(&["stop"]);
//! span.llm_usage().input_tokens(41).output_tokens(8);
//! ```

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{SpanHandle, Timestamp};
use crate::support::text;

/// What a request asks of a model.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Operation {
    /// The next message of a conversation.
    Chat,
    /// The continuation of a text.
    Completion,
    /// Vectors for texts.
    Embeddings,
    /// Gemini's operation, whose input and output may be of any modality.
    GenerateContent,
    /// How well each of some documents fits a query.
    Rerank,
    /// The text of some speech.
    Transcription,
    /// Speech for a text.
    Speech,
}

/// One message of a conversation. It is content.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Message(pub(crate) Parts);

/// An element of the facts `llm.request.messages` and `llm.response.messages`.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize)]
#[serde(default)]
pub(crate) struct Parts {
    pub(crate) role: String,
    #[serde(skip_serializing_if = "String::is_empty")]
    pub(crate) text: String,
    #[serde(skip_serializing_if = "String::is_empty")]
    pub(crate) reasoning: String,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub(crate) media: Vec<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub(crate) tool_calls: Vec<ToolCall>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) tool_call_id: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize)]
#[serde(default)]
pub(crate) struct ToolCall {
    #[serde(skip_serializing_if = "String::is_empty")]
    pub(crate) id: String,
    pub(crate) name: String,
    pub(crate) arguments: String,
}

impl Message {
    /// An empty message from `system`, `user`, `assistant` or `tool`.
    pub fn new(role: &str) -> Self {
        let role = role.into();
        Self(Parts {
            role,
            ..Parts::default()
        })
    }

    /// Adds to its text.
    pub fn text(mut self, text: &str) -> Self {
        self.0.text.push_str(text);
        self
    }

    /// Adds to the model's reasoning.
    pub fn reasoning(mut self, text: &str) -> Self {
        self.0.reasoning.push_str(text);
        self
    }

    /// Notes that it has an `image`, `audio`, `video` or `file`. The data is never recorded.
    pub fn media(mut self, modality: &str) -> Self {
        self.0.media.push(modality.into());
        self
    }

    /// Adds a call of a tool. `arguments` is usually JSON.
    pub fn tool_call(mut self, id: &str, name: &str, arguments: &str) -> Self {
        let (id, name, arguments) = (id.into(), name.into(), arguments.into());
        self.0.tool_calls.push(ToolCall {
            id,
            name,
            arguments,
        });
        self
    }

    /// Makes its text the result of the tool call with this id.
    pub fn result_of(mut self, tool_call_id: &str) -> Self {
        self.0.tool_call_id = Some(tool_call_id.into());
        self
    }
}

/// Declares a group of setters, each for one fact.
macro_rules! setters {
    ($(#[$doc:meta])* $group:ident {
        $($(#[$about:meta])* $name:ident: $type:ty => $key:literal $(by $convert:expr)?;)*
    }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug)]
        pub struct $group<'a>(&'a SpanHandle);

        impl<'a> $group<'a> {$(
            $(#[$about])*
            #[doc = concat!("\n\nThe fact `", $key, "`.")]
            #[inline]
            pub fn $name(self, value: impl Into<Option<$type>>) -> Self {
                if let Some(value) = value.into() {
                    self.0.set_known_fact(&$key, $($convert)?(value));
                }
                self
            }
        )*}
    };
}

pub(super) use setters;

fn seconds(time: Duration) -> f64 {
    time.as_secs_f64()
}

setters! {
    /// Sets what was asked. It comes from [`SpanHandle::llm_request`].
    Request {
        /// Who runs the model, such as `openai`.
        provider: &'a str => "llm.provider";
        /// The server's or the caller's id of the request.
        id: &'a str => "llm.request.id";
        /// The model asked for.
        model: &'a str => "llm.request.model";
        /// The most tokens to generate.
        max_tokens: u64 => "llm.request.max_tokens";
        /// The sampling temperature.
        temperature: f64 => "llm.request.temperature";
        /// Nucleus sampling's share.
        top_p: f64 => "llm.request.top_p";
        /// How many of the likeliest tokens are sampled from.
        top_k: f64 => "llm.request.top_k";
        /// The penalty on frequent tokens.
        frequency_penalty: f64 => "llm.request.frequency_penalty";
        /// The penalty on tokens that have appeared.
        presence_penalty: f64 => "llm.request.presence_penalty";
        /// The random seed.
        seed: i64 => "llm.request.seed";
        /// How many choices are wanted.
        choices: u64 => "llm.request.choices";
        /// Whether the response is streamed.
        stream: bool => "llm.request.stream";
        /// The kind of response asked for: `text`, `json` or `image`.
        output_type: &'a str => "llm.request.output_type";
    }
}

setters! {
    /// Sets what the response was. It comes from [`SpanHandle::llm_response`].
    Response {
        /// The response's id.
        id: &'a str => "llm.response.id";
        /// The model that responded.
        model: &'a str => "llm.response.model";
        /// The length of each embedding.
        dimensions: u64 => "llm.response.dimensions";
    }
}

setters! {
    /// Sets token counts. It comes from [`SpanHandle::llm_usage`].
    Usage {
        /// All of the prompt, cached tokens included.
        input_tokens: u64 => "llm.usage.input_tokens";
        /// All that was generated, reasoning included.
        output_tokens: u64 => "llm.usage.output_tokens";
        /// The part of the prompt that was read from a cache.
        cache_read_tokens: u64 => "llm.usage.cache_read_tokens";
        /// The part of the prompt that was written to a cache.
        cache_write_tokens: u64 => "llm.usage.cache_write_tokens";
        /// The part of the output that was reasoning.
        reasoning_tokens: u64 => "llm.usage.reasoning_tokens";
    }
}

setters! {
    /// Sets where the time went. It comes from [`SpanHandle::llm_timing`].
    Timing {
        /// From the request's start to the first chunk of a stream that had output in it.
        first_chunk: Duration => "llm.time.first_chunk" by seconds;
        /// From the request's arrival at the engine to its first token.
        first_token: Duration => "llm.time.first_token" by seconds;
        /// In the engine's queue.
        queue: Duration => "llm.time.queue" by seconds;
        /// Reading the prompt.
        prefill: Duration => "llm.time.prefill" by seconds;
        /// Generating.
        decode: Duration => "llm.time.decode" by seconds;
        /// Moving the KV cache. [`Timing::kv_transfer_between`] sets this too.
        kv_transfer: Duration => "llm.time.kv_transfer" by seconds;
    }
}

impl SpanHandle {
    /// Marks this span as an LLM request, and returns the setters for what was asked.
    #[inline]
    pub fn llm_request(&self, operation: Operation) -> Request<'_> {
        let name = match operation {
            Operation::Chat => "chat",
            Operation::Completion => "completion",
            Operation::Embeddings => "embeddings",
            Operation::GenerateContent => "generate_content",
            Operation::Rerank => "rerank",
            Operation::Transcription => "transcription",
            Operation::Speech => "speech",
        };
        self.set_known_fact(&"llm.operation", name);
        Request(self)
    }

    /// The setters for an LLM's response.
    #[inline]
    pub fn llm_response(&self) -> Response<'_> {
        Response(self)
    }

    /// The setters for an LLM request's token counts.
    #[inline]
    pub fn llm_usage(&self) -> Usage<'_> {
        Usage(self)
    }

    /// The setters for an LLM request's times.
    #[inline]
    pub fn llm_timing(&self) -> Timing<'_> {
        Timing(self)
    }

    fn set_texts(&self, key: &str, texts: &[impl AsRef<str>], content: bool) {
        if !texts.is_empty() && self.is_recording() && (!content || self.records_content()) {
            let texts: Vec<String> = texts.iter().map(|text| text.as_ref().into()).collect();
            match content {
                true => self.set_content_fact(key, texts),
                false => self.set_fact(key, texts),
            }
        }
    }

    /// The most bytes of one value, if content is recorded.
    pub(crate) fn content_limit(&self) -> Option<usize> {
        self.write(|buffer, _| buffer.max_value)
            .filter(|_| self.records_content())
    }

    /// Like [`set_content_fact`](Self::set_content_fact), but the facts that are JSON stay valid.
    pub(crate) fn set_content_text(&self, key: &str, text: &str) {
        let is_too_long = self.content_limit().is_some_and(|limit| text.len() > limit);
        match key {
            "llm.request.messages" | "llm.response.messages" if is_too_long => {
                let messages: Vec<Parts> = serde_json::from_str(text).unwrap_or_default();
                self.mark_truncated();
                self.set_messages(key, &Vec::from_iter(messages.into_iter().map(Message)));
            }
            // Drop the value, since truncated JSON would be invalid.
            "llm.request.tools" if is_too_long => self.mark_truncated(),
            _ => self.set_content_fact(key, text),
        }
    }

    /// Messages that are too long stay valid JSON: their texts are truncated, and if that is not enough
    /// the oldest are left out.
    fn set_messages(&self, key: &str, mut messages: &[Message]) {
        let Some(limit) = self.content_limit() else {
            return;
        };
        let mut each = limit;
        while !messages.is_empty() {
            let mut whole = true;
            let parts: Vec<_> = messages
                .iter()
                .map(|m| m.0.truncate(each, &mut whole))
                .collect();
            let json = serde_json::to_string(&parts).unwrap_or_default();
            if !whole || json.len() > limit {
                self.mark_truncated();
            }
            if json.len() <= limit {
                return self.set_content_fact(key, json);
            } else if each > 256 {
                each /= 2;
            } else {
                messages = &messages[messages.len().div_ceil(2)..];
            }
        }
    }
}

impl Parts {
    fn truncate(&self, bytes: usize, whole: &mut bool) -> Self {
        let mut truncate = |text: &String| {
            *whole &= text.len() <= bytes;
            text::head(text, bytes).to_owned()
        };
        Self {
            role: truncate(&self.role),
            text: truncate(&self.text),
            reasoning: truncate(&self.reasoning),
            media: self.media.clone(),
            tool_call_id: self.tool_call_id.as_ref().map(&mut truncate),
            tool_calls: (self.tool_calls.iter())
                .map(|call| ToolCall {
                    id: truncate(&call.id),
                    name: truncate(&call.name),
                    arguments: truncate(&call.arguments),
                })
                .collect(),
        }
    }
}

impl Request<'_> {
    /// The encodings asked for embeddings, such as `base64`: the fact `llm.request.encodings`.
    pub fn encodings(self, encodings: &[impl AsRef<str>]) -> Self {
        self.0.set_texts("llm.request.encodings", encodings, false);
        self
    }

    /// The stop sequences, which are content: the fact `llm.request.stop`.
    pub fn stop(self, sequences: &[impl AsRef<str>]) -> Self {
        self.0.set_texts("llm.request.stop", sequences, true);
        self
    }

    /// Instructions given apart from the messages, which are content: the fact
    /// `llm.request.system`.
    pub fn system(self, instructions: &str) -> Self {
        self.0.set_content_fact("llm.request.system", instructions);
        self
    }

    /// The tools' definitions as a JSON array, which is content: the fact `llm.request.tools`.
    pub fn tools(self, json: &str) -> Self {
        self.0.set_content_text("llm.request.tools", json);
        self
    }

    /// The conversation, which is content: the fact `llm.request.messages`.
    pub fn messages(self, messages: &[Message]) -> Self {
        self.0.set_messages("llm.request.messages", messages);
        self
    }
}

impl Response<'_> {
    /// Why each choice ended, in their order: the fact `llm.response.finish_reasons`.
    pub fn finish_reasons(self, reasons: &[impl AsRef<str>]) -> Self {
        self.0
            .set_texts("llm.response.finish_reasons", reasons, false);
        self
    }

    /// One message for each choice, which is content: the fact `llm.response.messages`.
    pub fn messages(self, messages: &[Message]) -> Self {
        self.0.set_messages("llm.response.messages", messages);
        self
    }
}

impl Timing<'_> {
    /// The KV cache was moved between two servers: the facts `llm.kv_transfer.*`.
    pub fn kv_transfer_between(
        self,
        start: impl Into<Timestamp>,
        end: impl Into<Timestamp>,
        bytes: impl Into<Option<u64>>,
    ) -> Self {
        if !self.0.is_recording() {
            return self;
        }
        let (start, end) = (start.into(), end.into());
        self.0.set_fact("llm.kv_transfer.start", start);
        self.0.set_fact("llm.kv_transfer.end", end);
        if let Some(bytes) = bytes.into() {
            self.0.set_fact("llm.kv_transfer.bytes", bytes);
        }
        self.kv_transfer(end.since(start))
    }

    /// A router has just chosen the server that reads the prompt: the facts
    /// `llm.prefill_server.*`.
    pub fn prefill_server_selected(self, address: &str) -> Self {
        self.0.set_fact("llm.prefill_server.address", address);
        self.0.set_fact("llm.prefill_server.time", Timestamp::now());
        self
    }

    /// A router has just chosen the server that generates: the facts `llm.decode_server.*`.
    pub fn decode_server_selected(self, address: &str) -> Self {
        self.0.set_fact("llm.decode_server.address", address);
        self.0.set_fact("llm.decode_server.time", Timestamp::now());
        self
    }
}
