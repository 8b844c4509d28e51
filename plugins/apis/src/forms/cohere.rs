//! Cohere's chat, in both of its versions, and its embeddings.

use spanloom_plugin::api::{Json, NonJson, Take};

use crate::api::{Api, Route};
use crate::fields::Fields;
use crate::forms::chat;
use crate::message::{self, CallView, Message};
use crate::request::{self, Request};
use crate::response::{Response, name};
use crate::usage::Usage;

const FIRST_VECTORS: [&str; 4] = [
    "/embeddings/0",
    "/embeddings/float/0",
    "/embeddings/int8/0",
    "/embeddings/uint8/0",
];

pub(super) static CHAT: Api = Api {
    name: "cohere_chat",
    operation: "chat",
    routes: &[Route::shared("/v2/chat")],
    alternatives: &[&chat::CHAT],
    declare: declare_chat,
    is_request: |body| body.has_all(&["model", "messages"]),
    read_request: |request, body| read_options(request, body).input(body.get("messages")),
    is_response: |body| {
        body.has_all(&["finish_reason", "message"]) || body.is("type", "message-start")
    },
    read_response: read_chat,
    non_json: NonJson::Malformed,
};

/// Writer, another provider, serves OpenAI's format on the same path.
pub(super) static CHAT_V1: Api = Api {
    name: "cohere_chat_v1",
    routes: &[Route::shared("/v1/chat")],
    declare: declare_chat_v1,
    is_request: |body| body.has_all(&["model", "message"]),
    read_request: read_request_v1,
    is_response: |body| body.has_all(&["generation_id"]),
    read_response: read_chat_v1,
    ..CHAT
};

pub(super) static EMBED: Api = Api {
    name: "cohere_embed",
    operation: "embeddings",
    routes: &[Route::shared("/v1/embed"), Route::shared("/v2/embed")],
    alternatives: &[],
    declare: |request, response| {
        request::declare_common(request)
            .add(Take::Text, "/texts/*")
            .add(Take::Shape, "/input_type");
        response
            .add(Take::Json, "/meta")
            .add(Take::Length, &FIRST_VECTORS.join(" "));
    },
    is_request: |body| body.has_all(&["model"]) && body.any(&["texts", "input_type"]).exists(),
    read_request: |request, body| request.common(body).input(body.get("texts")),
    is_response: |body| body.has_all(&["embeddings", "meta"]),
    read_response: |response, body| {
        response.identify(body);
        response.dimensions = FIRST_VECTORS
            .iter()
            .find_map(|pointer| response.length(pointer));
        response.counts.update(usage(body.get("meta")));
    },
    non_json: NonJson::Malformed,
};

fn declare_chat(request: &mut Fields, response: &mut Fields) {
    request::declare_openai(request).add(Take::Number, "/p /k");
    request::declare_messages(request, "/messages");
    let delta = |pattern: &str| ["/delta/message", pattern].concat();
    response
        .add(Take::Scalar, "{,/delta}/finish_reason")
        .add(Take::Json, "{,/delta}/usage")
        .add(Take::Content, "/message")
        .add(Take::Number, "/index")
        .add(
            Take::Piece,
            &delta("/{content/text,content/thinking,tool_plan,tool_calls/function/arguments}"),
        )
        .add(Take::Text, &delta("/tool_calls/{id,function/name}"));
}

fn declare_chat_v1(request: &mut Fields, response: &mut Fields) {
    request::declare_openai(request)
        .add(Take::Number, "/p /k")
        .add(
            Take::Text,
            "/message /preamble /chat_history/*/{role,message}",
        );
    response
        .add(Take::Scalar, "{,/response}/{generation_id,finish_reason}")
        .add(Take::Json, "{,/response}/meta")
        .add(Take::Content, "{,/response}/tool_calls")
        .add(Take::Piece, "/text");
}

fn read_options<'r, 'a>(request: &'r mut Request<'a>, body: Json<'_>) -> &'r mut Request<'a> {
    (request.openai(body))
        .set("llm.request.top_p", body.get("p").double())
        .set("llm.request.top_k", body.get("k").double())
}

fn read_request_v1(request: &mut Request<'_>, body: Json<'_>) {
    read_options(request, body).system(&body.get("preamble").string());
    let turns = body
        .get("chat_history")
        .objects()
        .chain([body])
        .map(|turn| {
            let role = match &*turn.get("role").string().to_ascii_lowercase() {
                "chatbot" => "assistant",
                "system" => "system",
                _ => "user",
            };
            Message::new(role, &turn.get("message").string())
        });
    request.messages(&Vec::from_iter(turns.filter(|turn| !turn.is_empty())));
}

fn read_chat(response: &mut Response<'_>, body: Json<'_>) {
    response.identify(body);
    let delta = body.get("delta");
    let mut whole = Vec::new();
    message::add_item(body.get("message"), &mut whole);
    whole
        .into_iter()
        .for_each(|message| response.add_message(message));

    let piece = delta.get("message");
    response.add_text(piece.get("content").get("text"));
    response.add_reasoning(
        piece
            .get("content")
            .get("thinking")
            .or(piece.get("tool_plan")),
    );
    for call in message::tool_calls(piece) {
        let index = body.get("index").count();
        response.add_call(CallView { index, ..call }, false);
    }
    response.end_choice(name(delta.or(body).get("finish_reason")));
    response.counts.update(usage(delta.or(body).get("usage")));
}

fn read_chat_v1(response: &mut Response<'_>, body: Json<'_>) {
    let whole = body.get("response").or(body);
    response.identify_as(whole.get("generation_id"), Json::default());
    if matches!(&*body.get("event_type").string(), "text-generation" | "") {
        response.add_text(body.get("text"));
    }
    let finish_reason = name(body.get("finish_reason"));
    // A stream sends its tool calls twice, so read only the copy in the last event.
    for call in whole
        .get("tool_calls")
        .objects()
        .filter(|_| finish_reason.is_some())
    {
        let call = CallView {
            name: call.get("name"),
            arguments: call.get("parameters"),
            ..CallView::default()
        };
        response.add_call(call, true);
    }
    response.end_choice(finish_reason);
    response.counts.update(usage(whole.get("meta")));
}

/// Cohere does not bill the tokens that it adds to a prompt itself, so `tokens` is only a fallback.
fn usage(json: Json<'_>) -> Usage {
    let count = |name| {
        (json.get("billed_units").get(name))
            .or(json.get("tokens").get(name))
            .count()
    };
    let input = count("input_tokens");
    Usage {
        input,
        output: count("output_tokens"),
        cache_read: json
            .get("cached_tokens")
            .count()
            .filter(|&cached| Some(cached) <= input),
        ..Usage::default()
    }
}
