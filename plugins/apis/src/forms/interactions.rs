//! Gemini's Interactions. The output is a list of steps, which earlier revisions call `outputs`.

use spanloom_plugin::api::{Json, NonJson, Take};

use crate::api::{Api, Route};
use crate::fields::Fields;
use crate::forms::gemini;
use crate::message::{self, CallView, Message};
use crate::request::{self, Request};
use crate::response::{Response, name};
use crate::usage::{Detail, Usage, sum};

pub(super) static API: Api = Api {
    name: "interactions",
    operation: "generate_content",
    routes: &[
        Route::shared("/interactions"),
        Route::shared("/interactions/{id}").polled_with("GET"),
        Route::shared("/interactions/{id}/cancel").polled_with("POST"),
    ],
    alternatives: &[],
    declare,
    is_request: |body| body.has_all(&["input"]) && body.any(&["model", "agent"]).exists(),
    read_request,
    is_response: |body| {
        body.get("usage").has_all(&["total_input_tokens"])
            || body.is("object", "interaction")
            || (body.has_all(&["id", "status"]) && body.any(&["model", "agent"]).exists())
            || body.get("event_type").string().starts_with("interaction.")
    },
    read_response,
    non_json: NonJson::Malformed,
};

fn declare(request: &mut Fields, response: &mut Fields) {
    request::declare_sampling(request::declare_common(request), "/generation_config")
        .add(Take::Scalar, "/agent /response_mime_type")
        .add(Take::Shape, "/background")
        .add(Take::Number, "/generation_config/max_output_tokens")
        .add(Take::Content, "/input /system_instruction");
    response
        .add(
            Take::Scalar,
            "{,/interaction}/{id,model,agent,status,service_tier}",
        )
        .add(Take::Json, "{,/interaction}/usage")
        .add(Take::Content, "/steps /outputs /step /delta/arguments")
        .add(Take::Scalar, "/{step,delta}/type")
        .add(Take::Number, "/index")
        .add(Take::Text, "/delta/{id,name}")
        .add(Take::Piece, "/delta/{text,arguments,content/text}");
}

fn read_request(request: &mut Request<'_>, body: Json<'_>) {
    let config = body.get("generation_config");
    let is_json = body.is("response_mime_type", "application/json");
    (request.common(body).sampling(config))
        .max_tokens(config.get("max_output_tokens"))
        .set("llm.request.model", body.get("agent").text())
        .set("llm.request.output_type", is_json.then_some("json"))
        .system(&body.get("system_instruction").string());
    if request.has_content {
        request.messages(&messages_of("user", body.get("input")));
    }
}

/// Converts steps to messages. A bare string or block among the steps gets `role`.
fn messages_of(role: &str, steps: Json<'_>) -> Vec<Message> {
    let mut messages = Vec::new();
    for step in steps.elements() {
        let content = step.get("content");
        match &*step.any(&["type", "role"]).string() {
            "user_input" | "user" => messages.push(Message::of_blocks("user", content)),
            "model_output" | "model" => messages.push(Message::of_blocks("assistant", content)),
            "function_call" | "thought" => message::add_item(step, &mut messages),
            "function_result" => {
                let result = Message::new("", &message::text_or_json(step.get("result")));
                messages.push(Message::result(step.get("call_id"), result));
            }
            _ => messages.push(Message::of_blocks(role, step)),
        }
    }
    messages.retain(|message| !message.is_empty());
    messages
}

fn read_response(response: &mut Response<'_>, body: Json<'_>) {
    let index = body.get("index").count();
    let piece = body.any(&["delta", "step"]);
    let call = CallView {
        index,
        id: piece.get("id"),
        name: piece.get("name"),
        // A call's first event has `{}` as a placeholder for the arguments that follow.
        arguments: Some(piece.get("arguments"))
            .filter(|own| own.raw() != Some("{}"))
            .unwrap_or_default(),
    };
    match &*piece.get("type").string() {
        "text" => response.add_text(piece.get("text")),
        "thought_summary" => response.add_reasoning(piece.get("content").get("text")),
        "function_call" | "arguments_delta" => response.add_call(call, false),
        "image" | "audio" | "video" => response.has_output = true,
        _ => {}
    }
    if body.get("interaction").exists() || !body.get("event_type").exists() {
        read_interaction(response, body.get("interaction").or(body));
    }
}

fn read_interaction(response: &mut Response<'_>, interaction: Json<'_>) {
    response.identify_as(interaction.get("id"), interaction.any(&["model", "agent"]));
    response.set_service_tier(interaction.get("service_tier"));
    let status = interaction.get("status");
    // This API has a status where the others have a finish reason.
    let reason = match &*status.string() {
        "queued" | "in_progress" | "" => return,
        "completed" => Some("stop".into()),
        "requires_action" => Some("tool_calls".into()),
        "incomplete" => Some("length".into()),
        "failed" => Some("error".into()),
        _ => name(status),
    };
    for message in messages_of("assistant", interaction.any(&["steps", "outputs"])) {
        if message.role == "assistant" {
            response.add_message(message);
        }
    }
    response.end_choice(reason);
    response.counts.update(usage(interaction.get("usage")));
    response.done = true;
}

fn usage(json: Json<'_>) -> Usage {
    let count = |name| json.get(name).count();
    let reasoning = count("total_thought_tokens").or(count("total_reasoning_tokens"));
    let mut usage = Usage {
        input: sum(count("total_input_tokens"), count("total_tool_use_tokens")),
        output: sum(count("total_output_tokens"), reasoning),
        cache_read: count("total_cached_tokens"),
        reasoning,
        ..Usage::default()
    };
    let lists = [
        "input_tokens_by_modality",
        "cached_tokens_by_modality",
        "output_tokens_by_modality",
    ];
    gemini::add_modalities(&mut usage, lists.map(|name| json.get(name)));
    let searches =
        (json.get("grounding_tool_count").objects()).find(|tool| tool.is("type", "google_search"));
    usage.set(
        Detail::WebSearches,
        searches.and_then(|tool| tool.get("count").count()),
    );
    usage
}
