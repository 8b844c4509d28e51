//! Ollama's own API. A stream is JSON lines, and the last has the counts and the times.

use std::time::Duration;

use spanloom_plugin::api::{Json, NonJson, Take};

use crate::api::{Api, Route};
use crate::fields::Fields;
use crate::forms::embeddings;
use crate::message;
use crate::request::{self, Request};
use crate::response::{Response, name};
use crate::usage::Usage;

const FIRST_VECTORS: [&str; 2] = ["/embeddings/0", "/embedding"];

pub(super) static CHAT: Api = Api {
    name: "ollama_chat",
    operation: "chat",
    routes: &[Route::shared("/api/chat")],
    alternatives: &[],
    declare,
    is_request: |body| body.has_all(&["model", "messages"]),
    read_request: |request, body| read_options(request, body).input(body.get("messages")),
    is_response: |body| body.has_all(&["model", "done", "message"]),
    read_response,
    non_json: NonJson::Malformed,
};

pub(super) static GENERATE: Api = Api {
    name: "ollama_generate",
    operation: "completion",
    routes: &[Route::shared("/api/generate")],
    is_request: |body| body.has_all(&["model", "prompt"]),
    read_request: |request, body| read_options(request, body).input(body.get("prompt")),
    is_response: |body| body.has_all(&["model", "done", "response"]),
    ..CHAT
};

pub(super) static EMBED: Api = Api {
    name: "ollama_embed",
    operation: "embeddings",
    routes: &[Route::shared("/api/embed")],
    is_request: |body| body.has_all(&["model", "input"]),
    read_request: |request, body| request.common(body).input(body.any(&["input", "prompt"])),
    is_response: |body| body.has_all(&["model", "embeddings"]),
    ..CHAT
};

/// The older route, which reports no tokens. Gateways serve OpenAI's format on it.
pub(super) static EMBEDDINGS: Api = Api {
    name: "ollama_embeddings",
    routes: &[Route::shared("/api/embeddings")],
    alternatives: &[&embeddings::API],
    is_request: GENERATE.is_request,
    is_response: |body| body.get("embedding").is_array(),
    ..EMBED
};

fn declare(request: &mut Fields, response: &mut Fields) {
    request::declare_sampling(request::declare_common(request), "/options")
        .add(Take::Number, "/options/num_predict")
        .add(Take::Scalar, "/format")
        .add(Take::Content, "/prompt /input");
    request::declare_messages(request, "/messages");
    response
        .add_latest(Take::Scalar, "/id /model")
        .add(
            Take::Piece,
            "/response /thinking /message/{content,thinking}",
        )
        .add(Take::Content, "/message/tool_calls")
        .add(Take::Shape, "/done /message/tool_calls/*/function/name")
        .add(Take::Scalar, "/done_reason")
        .add(Take::Length, &FIRST_VECTORS.join(" "))
        .add(
            Take::Latest,
            "/{prompt_eval,prompt_eval_cached,eval}_count /{load,prompt_eval,eval}_duration",
        );
}

fn read_options<'r, 'a>(request: &'r mut Request<'a>, body: Json<'_>) -> &'r mut Request<'a> {
    let options = body.get("options");
    let format = body.get("format");
    let is_json = format.is_object() || format.string() == "json";
    (request.max_tokens(options.get("num_predict")))
        .set(
            "llm.request.stream",
            (!body.get("stream").exists()).then_some(true),
        )
        .set("llm.request.output_type", is_json.then_some("json"))
        .common(body)
        .sampling(options)
}

fn read_response(response: &mut Response<'_>, body: Json<'_>) {
    response.identify(body);
    let message = body.get("message");
    response.add_text(body.get("response").or(message.get("content")));
    response.add_reasoning(body.get("thinking").or(message.get("thinking")));
    for call in message::tool_calls(message) {
        response.add_call(call, true);
    }
    response.dimensions = FIRST_VECTORS
        .iter()
        .find_map(|pointer| response.length(pointer));
    if body.get("done").boolean() == Some(true) {
        response.done = true;
        response.end_choice(name(body.get("done_reason")));
    }
    response.counts.update(Usage {
        input: body.get("prompt_eval_count").count(),
        output: body.get("eval_count").count(),
        cache_read: body.get("prompt_eval_cached_count").count(),
        ..Usage::default()
    });
    let seconds = |name| Some(Duration::from_nanos(body.get(name).count()?).as_secs_f64());
    response.times.load = seconds("load_duration");
    response.times.prefill = seconds("prompt_eval_duration");
    response.times.decode = seconds("eval_duration");
}
