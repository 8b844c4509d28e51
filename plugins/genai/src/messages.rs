//! Converts the recorded messages to the conventions' JSON format.

use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use spanloom_plugin::{Batch, SpanView, Value, ValueRef, key};

use crate::tools;

/// An element of `llm.request.messages` or `llm.response.messages`.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Recorded {
    role: String,
    text: Option<String>,
    reasoning: Option<String>,
    media: Vec<String>,
    tool_calls: Vec<RecordedCall>,
    tool_call_id: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct RecordedCall {
    id: Option<String>,
    name: String,
    arguments: String,
}

#[derive(Serialize)]
struct Message<'a> {
    role: &'a str,
    parts: Vec<Part<'a>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    finish_reason: Option<&'a str>,
}

#[derive(Serialize)]
#[serde(tag = "type", rename_all = "snake_case")]
enum Part<'a> {
    Text {
        content: &'a str,
    },
    Reasoning {
        content: &'a str,
    },
    /// An image, audio or a file. The host records only that it was present.
    Omitted {
        modality: &'a str,
    },
    ToolCall {
        id: Option<&'a str>,
        name: &'a str,
        arguments: Arguments<'a>,
    },
    ToolCallResponse {
        id: &'a str,
        response: &'a str,
    },
}

/// A tool call's arguments. They may be invalid JSON, because of the model or because a stream ended early.
#[derive(Serialize)]
#[serde(untagged)]
enum Arguments<'a> {
    Json(&'a RawValue),
    Text(&'a str),
}

pub(crate) fn write(span: SpanView<'_>, batch: &mut Batch<'_>) {
    let facts = span.facts();
    let mut set = |key: &str, json: serde_json::Result<String>| {
        if let Ok(json) = json {
            batch.set_attribute_with_sensitivity(span.index(), key, &json, true);
        }
    };
    if let Some(content) = facts.text(key!("llm.request.system")) {
        set(
            "gen_ai.system_instructions",
            serde_json::to_string(&[Part::Text { content }]),
        );
    }
    if let Some(tools) = facts
        .text(key!("llm.request.tools"))
        .and_then(tools::definitions)
    {
        set("gen_ai.tool.definitions", serde_json::to_string(&tools));
    }
    if let Some(recorded) = facts.text(key!("llm.request.messages")).and_then(read) {
        let messages: Vec<_> = recorded.iter().map(|m| message(m, None)).collect();
        set("gen_ai.input.messages", serde_json::to_string(&messages));
    }
    if let Some(recorded) = facts.text(key!("llm.response.messages")).and_then(read) {
        let reasons = match facts.get(key!("llm.response.finish_reasons")) {
            Some(ValueRef::Compound(Value::Texts(reasons))) => &reasons[..],
            _ => &[],
        };
        let messages: Vec<_> = (recorded.iter().enumerate())
            .map(|(choice, m)| message(m, Some(finish_reason(reasons.get(choice)))))
            .collect();
        set("gen_ai.output.messages", serde_json::to_string(&messages));
    }
}

fn read(json: &str) -> Option<Vec<Recorded>> {
    serde_json::from_str(json).ok()
}

fn message<'a>(recorded: &'a Recorded, finish_reason: Option<&'a str>) -> Message<'a> {
    let mut parts = Vec::new();
    let reasoning = recorded.reasoning.as_deref();
    parts.extend(reasoning.map(|content| Part::Reasoning { content }));
    match (recorded.tool_call_id.as_deref(), recorded.text.as_deref()) {
        (Some(id), text) => {
            let response = text.unwrap_or_default();
            parts.push(Part::ToolCallResponse { id, response });
        }
        (None, text) => parts.extend(text.map(|content| Part::Text { content })),
    }
    parts.extend((recorded.media.iter()).map(|modality| Part::Omitted { modality }));
    parts.extend(recorded.tool_calls.iter().map(|call| {
        Part::ToolCall {
            id: call.id.as_deref(),
            name: &call.name,
            arguments: serde_json::from_str(&call.arguments)
                .map_or(Arguments::Text(&call.arguments), Arguments::Json),
        }
    }));
    Message {
        role: &recorded.role,
        parts,
        finish_reason,
    }
}

/// Maps a server's finish reason to the conventions' value. Every output message must have one.
fn finish_reason(wire: Option<&String>) -> &str {
    match wire.map(String::as_str) {
        None => "error",
        Some("end_turn" | "stop_sequence" | "STOP" | "eos" | "eos_token" | "word") => "stop",
        Some("max_tokens" | "MAX_TOKENS" | "limit") => "length",
        Some("SAFETY" | "BLOCKLIST" | "PROHIBITED_CONTENT" | "SPII") => "content_filter",
        Some("tool_calls" | "tool_use" | "function_call") => "tool_call",
        Some(same) => same,
    }
}
