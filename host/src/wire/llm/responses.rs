//! The responses of `/v1/responses`.

use super::response_state::{Part, ResponseState, name};
use super::{content, openai};
use crate::wire::json::Object;

pub(super) fn absorb(response: &mut ResponseState, body: &Object<'_>) -> bool {
    if !response.streamed {
        read_response(response, body);
        return false;
    }
    if body.get("response").is_object() {
        read_response(response, &body.get("response").object());
    }
    // The last event repeats the pieces. They are kept for a stream that does not get there.
    let (kind, delta) = (body.get("type").string(), body.get("delta").string());
    match &*kind {
        "response.completed" | "response.incomplete" | "response.failed" => response.done = true,
        "response.output_text.delta" | "response.refusal.delta" => {
            _ = response.append(0, Part::Text, &delta)
        }
        _ if kind.starts_with("response.reasoning") => {
            _ = response.append(0, Part::Reasoning, &delta)
        }
        _ => {}
    }
    kind.ends_with(".delta") && !delta.is_empty()
}

fn read_response(response: &mut ResponseState, object: &Object<'_>) {
    response.identify(object);
    if object.get("error").exists() {
        response.fail(object);
    }
    let output = || object.get("output").objects();
    // This API has a status where the others have a finish reason.
    let reason = match &*object.get("status").string() {
        "completed" if output().any(|item| item.is("type", "function_call")) => "tool_calls".into(),
        "completed" => "stop".into(),
        "failed" => "error".into(),
        "cancelled" => "cancelled".into(),
        "incomplete" => name(object.get("incomplete_details").object().get("reason"))
            .filter(|reason| reason != "max_output_tokens")
            .unwrap_or("length".into()),
        _ => return,
    };
    response.usage.update(openai::usage(object.get("usage")));
    if response.keeps_content() && output().next().is_some() {
        let mut messages = Vec::new();
        output().for_each(|item| content::item(&item, &mut messages));
        response.restart_output();
        messages
            .iter()
            .for_each(|message| response.append_message(message));
    }
    response.choice(0, Some(reason));
}
