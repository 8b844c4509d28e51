//! Messages, from each API's form to the one that the facts have.

use crate::llm::Message;
use crate::wire::json::{Json, Object};

/// Adds an element of `messages`, or of the Responses API's `input` or `output`.
pub(super) fn item(item: &Object<'_>, messages: &mut Vec<Message>) {
    let text = |name| item.get(name).string();
    match &*text("type") {
        "function_call" | "custom_tool_call" => {
            let arguments = item.any(&["arguments", "input"]).string();
            messages.push(Message::new("assistant").tool_call(
                &text("call_id"),
                &text("name"),
                &arguments,
            ));
        }
        "function_call_output" | "custom_tool_call_output" => {
            messages.push(message("tool", item.get("output")).result_of(&text("call_id")));
        }
        "reasoning" => {
            let thought = |name| message("", item.get(name)).0.text;
            messages.push(
                Message::new("assistant").reasoning(&(thought("summary") + &thought("content"))),
            );
        }
        _ if item.get("role").exists() => {
            // Anthropic puts tools' results among the blocks of a user's message.
            for block in item
                .get("content")
                .objects()
                .filter(|block| block.is("type", "tool_result"))
            {
                let id = block.get("tool_use_id").string();
                messages.push(message("tool", block.get("content")).result_of(&id));
            }
            let mut own = message(&text("role"), item.get("content"))
                .reasoning(&item.any(&["reasoning", "reasoning_content"]).string());
            for call in item.get("tool_calls").objects() {
                let function = call.get("function").object();
                let (name, arguments) = (
                    function.get("name").string(),
                    arguments(function.get("arguments")),
                );
                own = own.tool_call(&call.get("id").string(), &name, &arguments);
            }
            own.0.tool_call_id = item.get("tool_call_id").text().map(String::from);
            if own != Message::new(&text("role")) {
                messages.push(own);
            }
        }
        _ => {}
    }
}

/// A message whose content is text, or a list of blocks.
pub(super) fn message(role: &str, content: Json<'_>) -> Message {
    content
        .elements()
        .into_iter()
        .fold(Message::new(role), |message, element| {
            let block = element.object();
            let kind = block.get("type").string();
            let media = ["image", "audio", "video", "file", "document"];
            if let Some(text) = element
                .text()
                .or_else(|| block.any(&["text", "refusal"]).text())
            {
                let gap = if message.0.text.is_empty() { "" } else { "\n" };
                message.text(gap).text(&text)
            } else if let Some(modality) = media.into_iter().find(|name| kind.contains(name)) {
                message.media(if modality == "document" {
                    "file"
                } else {
                    modality
                })
            } else if kind == "tool_use" {
                let (id, name) = (block.get("id").string(), block.get("name").string());
                message.tool_call(&id, &name, &arguments(block.get("input")))
            } else {
                message.reasoning(&block.get("thinking").string())
            }
        })
}

/// JSON in a string, or JSON itself.
pub(super) fn arguments(json: Json<'_>) -> String {
    json.text()
        .map_or_else(|| json.raw().unwrap_or_default().into(), String::from)
}
