//! The responses of `/v1/chat/completions`, `/v1/completions` and `/v1/embeddings`.

use serde::de::IgnoredAny;

use super::content;
use super::response_state::{Part, ResponseState, Usage, name};
use crate::wire::json::{Json, Object};

pub(super) fn absorb(response: &mut ResponseState, body: &Object<'_>) -> bool {
    response.identify(body);
    response.usage.update(usage(body.get("usage")));
    if let Some(first) = body.get("data").objects().next() {
        response.dimensions = dimensions(first.get("embedding"));
    }

    let mut has_output = false;
    for (choice, position) in body.get("choices").objects().zip(0..) {
        let index = choice.get("index").count().unwrap_or(position);
        // TensorRT-LLM has a reason for not having finished.
        response.choice(
            index,
            name(choice.get("finish_reason")).filter(|r| r != "not_finished"),
        );
        let mut add = |part, piece: &str| has_output |= response.append(index, part, piece);
        let message = choice.any(&["delta", "message"]).object();
        add(Part::Text, &choice.get("text").string());
        add(
            Part::Text,
            &content::message("", message.get("content")).0.text,
        );
        add(Part::Text, &message.get("refusal").string());
        add(
            Part::Reasoning,
            &message.any(&["reasoning", "reasoning_content"]).string(),
        );
        for (call, position) in message.get("tool_calls").objects().zip(0..) {
            let number = call.get("index").count().unwrap_or(position);
            let function = call.get("function").object();
            add(Part::CallId(number), &call.get("id").string());
            add(Part::CallName(number), &function.get("name").string());
            add(
                Part::CallArguments(number),
                &content::arguments(function.get("arguments")),
            );
        }
        has_output |= message.get("audio").exists();
    }
    has_output
}

/// The Responses API has other names for the same things.
pub(super) fn usage(json: Json<'_>) -> Usage {
    let usage = json.object();
    let input = usage
        .any(&["prompt_tokens_details", "input_tokens_details"])
        .object();
    let output = usage
        .any(&["completion_tokens_details", "output_tokens_details"])
        .object();
    Usage {
        input: usage.any(&["prompt_tokens", "input_tokens"]).count(),
        output: usage.any(&["completion_tokens", "output_tokens"]).count(),
        cache_read: input.get("cached_tokens").count(),
        cache_write: input.get("cache_write_tokens").count(),
        // SGLang has this one at the top.
        reasoning: (output.get("reasoning_tokens").count())
            .or(usage.get("reasoning_tokens").count()),
    }
}

/// An embedding is an array, or the base64 of 32-bit floats.
fn dimensions(embedding: Json<'_>) -> Option<u64> {
    let length = match embedding.text() {
        Some(base64) => base64.trim_end_matches('=').len() * 3 / 4 / size_of::<f32>(),
        None => embedding.read::<Vec<IgnoredAny>>()?.len(),
    };
    Some(length as u64)
}
