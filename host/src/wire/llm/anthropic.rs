//! The responses of `/v1/messages`.

use super::content;
use super::response_state::{Part, ResponseState, Usage, name};
use crate::wire::json::{Json, Object};

pub(super) fn absorb(response: &mut ResponseState, body: &Object<'_>) -> bool {
    let (block, delta) = (
        body.get("index").count().unwrap_or(0),
        body.get("delta").object(),
    );
    match &*body.get("type").string() {
        _ if !response.streamed => message(response, body),
        "message_start" => message(response, &body.get("message").object()),
        "content_block_start" => {
            let start = body.get("content_block").object();
            response.append(0, Part::CallId(block), &start.get("id").string());
            return response.append(0, Part::CallName(block), &start.get("name").string())
                | response.append(0, Part::Text, &start.get("text").string());
        }
        "content_block_delta" => {
            return response.append(0, Part::Text, &delta.get("text").string())
                | response.append(0, Part::Reasoning, &delta.get("thinking").string())
                | response.append(
                    0,
                    Part::CallArguments(block),
                    &delta.get("partial_json").string(),
                );
        }
        "message_delta" => {
            response.choice(0, name(delta.get("stop_reason")));
            response.usage.update(usage(body.get("usage")));
        }
        "message_stop" => response.done = true,
        _ => {}
    }
    false
}

fn message(response: &mut ResponseState, message: &Object<'_>) {
    response.identify(message);
    response.choice(0, name(message.get("stop_reason")));
    let mut usage = usage(message.get("usage"));
    // At the start of a stream this is a placeholder.
    usage.output.take_if(|_| response.streamed);
    response.usage.update(usage);
    if response.keeps_content() {
        response.append_message(&content::message("assistant", message.get("content")));
    }
}

/// `input_tokens` leaves out the cached tokens here. They are added when the response is recorded.
fn usage(json: Json<'_>) -> Usage {
    let usage = json.object();
    Usage {
        input: usage.get("input_tokens").count(),
        output: usage.get("output_tokens").count(),
        cache_read: usage.get("cache_read_input_tokens").count(),
        cache_write: usage.get("cache_creation_input_tokens").count(),
        reasoning: None,
    }
}
