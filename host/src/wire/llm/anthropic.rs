//! The answers of `/v1/messages`.

use super::answer::{Answer, Part, Usage, name};
use super::content;
use crate::wire::json::{Json, Object};

pub(super) fn absorb(answer: &mut Answer, body: &Object<'_>) -> bool {
    let (block, delta) = (
        body.get("index").count().unwrap_or(0),
        body.get("delta").object(),
    );
    match &*body.get("type").string() {
        _ if !answer.streamed => message(answer, body),
        "message_start" => message(answer, &body.get("message").object()),
        "content_block_start" => {
            let start = body.get("content_block").object();
            answer.append(0, Part::CallId(block), &start.get("id").string());
            return answer.append(0, Part::CallName(block), &start.get("name").string())
                | answer.append(0, Part::Text, &start.get("text").string());
        }
        "content_block_delta" => {
            return answer.append(0, Part::Text, &delta.get("text").string())
                | answer.append(0, Part::Reasoning, &delta.get("thinking").string())
                | answer.append(
                    0,
                    Part::CallArguments(block),
                    &delta.get("partial_json").string(),
                );
        }
        "message_delta" => {
            answer.choice(0, name(delta.get("stop_reason")));
            answer.usage.update(usage(body.get("usage")));
        }
        "message_stop" => answer.done = true,
        _ => {}
    }
    false
}

fn message(answer: &mut Answer, message: &Object<'_>) {
    answer.identify(message);
    answer.choice(0, name(message.get("stop_reason")));
    let mut usage = usage(message.get("usage"));
    // At the start of a stream this is a placeholder.
    usage.output.take_if(|_| answer.streamed);
    answer.usage.update(usage);
    if answer.keeps_content() {
        answer.append_message(&content::message("assistant", message.get("content")));
    }
}

/// `input_tokens` leaves out the cached tokens here. They are added when the answer is recorded.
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
