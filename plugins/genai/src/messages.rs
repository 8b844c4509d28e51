//! The host's messages, in the conventions' JSON.

use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use spanloom_plugin::{Entry, Value};

use crate::Facts;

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
    /// An image, a sound or a file. The host records only that there was one.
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

/// Models do write arguments that are not JSON, and a stream can end in the middle of them.
#[derive(Serialize)]
#[serde(untagged)]
enum Arguments<'a> {
    Json(&'a RawValue),
    Text(&'a str),
}

pub(crate) fn write(facts: &Facts, out: &mut Vec<Entry>) {
    if let Some(content) = facts.text("llm.request.system") {
        out.extend(json(
            "gen_ai.system_instructions",
            &[Part::Text { content }],
        ));
    }
    if let Some(recorded) = read(facts, "llm.request.messages") {
        let messages: Vec<_> = recorded.iter().map(|m| message(m, None)).collect();
        out.extend(json("gen_ai.input.messages", &messages));
    }
    if let Some(recorded) = read(facts, "llm.response.messages") {
        let reasons = match facts.get("llm.response.finish_reasons") {
            Some(Value::Texts(reasons)) => &reasons[..],
            _ => &[],
        };
        let messages: Vec<_> = (recorded.iter().enumerate())
            .map(|(choice, m)| message(m, Some(finish_reason(reasons.get(choice)))))
            .collect();
        out.extend(json("gen_ai.output.messages", &messages));
    }
}

fn read(facts: &Facts, key: &str) -> Option<Vec<Recorded>> {
    serde_json::from_str(facts.text(key)?).ok()
}

fn json(key: &str, value: &impl Serialize) -> Option<Entry> {
    Some(Entry::sensitive(key, serde_json::to_string(value).ok()?))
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

/// An output message must have a reason, and the conventions have their own words for them.
fn finish_reason(wire: Option<&String>) -> &str {
    match wire.map(String::as_str) {
        None => "error",
        Some("end_turn" | "stop_sequence") => "stop",
        Some("max_tokens") => "length",
        Some("tool_calls" | "tool_use" | "function_call") => "tool_call",
        Some(same) => same,
    }
}
