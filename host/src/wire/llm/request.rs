//! What a request's body asks for. The APIs' names for things do not clash, so one reader serves.

use super::{Api, content};
use crate::llm::{Message, Request};
use crate::wire::json::{Json, Object};

pub(super) fn record(facts: Request<'_>, api: Api, body: &Object<'_>, with_content: bool) {
    let max_tokens = body.any(&["max_completion_tokens", "max_output_tokens", "max_tokens"]);
    facts
        .model(body.get("model").text().as_deref())
        .id(body.any(&["request_id", "rid"]).text().as_deref())
        .max_tokens(max_tokens.count())
        .temperature(body.get("temperature").read::<f64>())
        .top_p(body.get("top_p").read::<f64>())
        // -1 turns it off.
        .top_k(body.get("top_k").read::<f64>().filter(|&k| k >= 0.0))
        .frequency_penalty(body.get("frequency_penalty").read::<f64>())
        .presence_penalty(body.get("presence_penalty").read::<f64>())
        .seed(body.get("seed").read::<i64>())
        .choices(body.get("n").count())
        .stream(body.get("stream").read::<bool>())
        .output_type(output_type(body))
        .encodings(&texts(body.get("encoding_format")));
    if !with_content {
        return;
    }

    facts.stop(&texts(body.any(&["stop", "stop_sequences"])));
    let system = content::message("system", body.any(&["system", "instructions"]))
        .0
        .text;
    if !system.is_empty() {
        facts.system(&system);
    }
    if let Some(tools) = body.any(&["tools", "functions"]).raw() {
        facts.tools(tools);
    }
    let mut messages = Vec::new();
    let input = match api {
        Api::Chat | Api::Messages => "messages",
        Api::Completions => "prompt",
        Api::Embeddings | Api::Responses => "input",
    };
    for item in body.get(input).elements() {
        match item.text() {
            Some(text) => messages.push(Message::new("user").text(&text)),
            // A prompt of token ids has no text to record.
            None if item.is_object() => content::item(&item.object(), &mut messages),
            None => {}
        }
    }
    facts.messages(&messages);
}

fn texts(json: Json<'_>) -> Vec<String> {
    json.elements()
        .into_iter()
        .filter_map(|item| Some(item.text()?.into()))
        .collect()
}

fn output_type(body: &Object<'_>) -> Option<&'static str> {
    let format = match body.any(&["response_format", "output_format"]) {
        format if format.exists() => format,
        _ => body.any(&["text", "output_config"]).object().get("format"),
    };
    match &*format.object().get("type").text()? {
        "text" => Some("text"),
        "json_object" | "json_schema" => Some("json"),
        _ => None,
    }
}
