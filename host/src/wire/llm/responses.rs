//! The answers of `/v1/responses`.

use super::answer::{Answer, Part, name};
use super::{content, openai};
use crate::wire::json::Object;

pub(super) fn absorb(answer: &mut Answer, body: &Object<'_>) -> bool {
    if !answer.streamed {
        response(answer, body);
        return false;
    }
    if body.get("response").is_object() {
        response(answer, &body.get("response").object());
    }
    // The last event repeats the pieces. They are kept for a stream that does not get there.
    let (kind, delta) = (body.get("type").string(), body.get("delta").string());
    match &*kind {
        "response.completed" | "response.incomplete" | "response.failed" => answer.done = true,
        "response.output_text.delta" | "response.refusal.delta" => {
            _ = answer.append(0, Part::Text, &delta)
        }
        _ if kind.starts_with("response.reasoning") => {
            _ = answer.append(0, Part::Reasoning, &delta)
        }
        _ => {}
    }
    kind.ends_with(".delta") && !delta.is_empty()
}

fn response(answer: &mut Answer, response: &Object<'_>) {
    answer.identify(response);
    if response.get("error").exists() {
        answer.fail(response);
    }
    let output = || response.get("output").objects();
    // This API has a status where the others have a finish reason.
    let reason = match &*response.get("status").string() {
        "completed" if output().any(|item| item.is("type", "function_call")) => "tool_calls".into(),
        "completed" => "stop".into(),
        "failed" => "error".into(),
        "cancelled" => "cancelled".into(),
        "incomplete" => name(response.get("incomplete_details").object().get("reason"))
            .filter(|reason| reason != "max_output_tokens")
            .unwrap_or("length".into()),
        _ => return,
    };
    answer.usage.update(openai::usage(response.get("usage")));
    if answer.keeps_content() && output().next().is_some() {
        let mut messages = Vec::new();
        output().for_each(|item| content::item(&item, &mut messages));
        answer.restart_output();
        messages
            .iter()
            .for_each(|message| answer.append_message(message));
    }
    answer.choice(0, Some(reason));
}
