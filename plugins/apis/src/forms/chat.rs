//! OpenAI's chat and text completions, and vLLM's batch of chats.

use spanloom_plugin::api::{Json, NonJson, Take};

use crate::api::{Api, Route};
use crate::fields::Fields;
use crate::forms::llama_cpp;
use crate::headers::seconds_of_millis;
use crate::message::{self, Message};
use crate::request::{self, Request};
use crate::response::{self, Response, name};
use crate::usage::Usage;

/// The proxy checks the outline for this field, to learn which models report usage only on request.
const STREAM_OPTIONS: &str = "/stream_options";

pub(super) static CHAT: Api = Api {
    name: "chat_completions",
    operation: "chat",
    routes: &[
        Route::exclusive("/openai/deployments/{model}/chat/completions"),
        Route::exclusive("/chat/completions"),
    ],
    alternatives: &[],
    declare: |request, response| {
        request::declare_messages(request::declare_openai(request), "/messages");
        request.add(Take::Shape, STREAM_OPTIONS);
        declare_response(response);
    },
    is_request: |body| body.has_all(&["model", "messages"]),
    read_request: |request, body| request.openai(body).input(body.get("messages")),
    is_response: |body| {
        let is_choice = |choice: Json<'_>| {
            choice
                .any(&["index", "delta", "message", "finish_reason"])
                .exists()
        };
        body.get("choices").objects().any(is_choice) || body.has_all(&["choices", "usage"])
    },
    read_response,
    non_json: NonJson::Malformed,
};

pub(super) static BATCH: Api = Api {
    name: "chat_batch",
    routes: &[Route::shared("/chat/completions/batch")],
    declare: |request, response| {
        (CHAT.declare)(request, response);
        request.add(Take::Shape, "/messages/*");
    },
    read_request: read_batch,
    ..CHAT
};

pub(super) static COMPLETIONS: Api = Api {
    name: "completions",
    operation: "completion",
    routes: &[
        Route::exclusive("/v1/completions"),
        Route::exclusive("/openai/deployments/{model}/completions"),
        Route::shared("/completions"),
    ],
    declare: |request, response| {
        request::declare_openai(request).add(Take::Text, "/prompt{,/*}");
        request.add(Take::Shape, STREAM_OPTIONS);
        declare_response(response);
    },
    is_request: |body| body.has_all(&["model", "prompt"]),
    read_request: |request, body| request.openai(body).prompts(body.get("prompt")),
    ..CHAT
};

fn read_batch(request: &mut Request<'_>, body: Json<'_>) {
    let conversations = body.get("messages");
    request.openai(body).shape.prompts = conversations.elements().count() as u64;
    request.items(&mut conversations.elements().flat_map(Json::elements));
}

pub(super) fn declare_response(response: &mut Fields) -> &mut Fields {
    llama_cpp::declare_timings(response);
    response::declare_openai(response)
        .add(Take::Scalar, "/system_fingerprint /choices/*/finish_reason")
        .add(Take::Ending, "/choices/*/finish_reason")
        .add_latest(Take::Json, "/x_groq/usage /choices/*/usage")
        .add(
            Take::Latest,
            "/metrics/{queue_time_ms,time_to_first_token_ms,generation_time_ms}",
        )
        .add(Take::Choice, "/choices/*/index")
        .add(Take::Piece, "/choices/*/text")
        // In Mistral's errors, `message` is an object.
        .add(Take::Content, "/message");
    for message in ["/choices/*/delta", "/choices/*/message"] {
        let at = |pattern: &str| [message, pattern].concat();
        response
            .add(Take::Piece, &at("/{content,refusal,reasoning,reasoning_content,audio/transcript}"))
            .add(Take::Piece, &at("/content{/*,/*/text,/*/refusal,/text}"))
            .add(Take::Number, &at("/tool_calls/*/index"))
            .add(Take::Text, &at("/{tool_calls/*/id,tool_calls/*/function/name,tool_calls/*/custom/name,function_call/name}"));
        let arguments = at(
            "/{tool_calls/*/function/arguments,tool_calls/*/custom/input,function_call/arguments}",
        );
        response
            .add(Take::Content, &arguments)
            .add(Take::Piece, &arguments);
    }
    response
}

pub(super) fn read_response(response: &mut Response<'_>, body: Json<'_>) {
    response.identify(body);
    for (choice, position) in body.get("choices").objects().zip(0..) {
        response.select(choice.get("index").count().unwrap_or(position));
        read_choice(response, choice);
    }

    let groq = body.get("x_groq");
    llama_cpp::read_timings(response, body);
    // In a stream, llama.cpp reports each choice's usage when that choice ends.
    if response.is_stream() && body.get("timings").is_object() {
        response.count_for_choice(Usage::openai(body.get("usage")));
    } else {
        response.count_openai(groq);
        response.count_openai(body);
    }
    if groq.exists() {
        response.server = Some("groq");
    } else if body.get("system_fingerprint").string().starts_with("vllm") {
        response.server = Some("vllm");
    }
    read_vllm_metrics(response, body.get("metrics"));
}

fn read_choice(response: &mut Response<'_>, choice: Json<'_>) {
    // TensorRT-LLM sends `not_finished` as the finish reason of an unfinished choice.
    response.end_choice(name(choice.get("finish_reason")).filter(|own| own != "not_finished"));
    response.count_for_choice(Usage::openai(choice.get("usage")));
    let is_whole = !choice.get("delta").exists() && !response.is_stream();
    let message = choice.any(&["delta", "message"]);
    let content = message.get("content");
    let has_text = |block: Json<'_>| block.any(&["text", "refusal"]).or(block).has_text();
    if content.has_text() {
        response.add_text(content);
    } else if content.elements().any(has_text) {
        response.has_output = true;
        response.add_message(Message::new("", &Message::of_blocks("", content).text));
    } else {
        // Some servers send the same text in both `content` and `text`, so `text` is only a fallback.
        response.add_text(choice.get("text"));
    }
    response.add_text(message.get("refusal"));
    response.add_reasoning(message.any(&["reasoning", "reasoning_content"]));
    if message.get("audio").is_object() {
        response.has_output = true;
        response.add_text(message.get("audio").get("transcript"));
    }
    for (position, call) in message::tool_calls(message).enumerate() {
        let is_next_in_event = position > 0 && call.index.is_none() && call.name.has_text();
        response.add_call(call, is_whole || is_next_in_event);
    }
}

fn read_vllm_metrics(response: &mut Response<'_>, metrics: Json<'_>) {
    if !metrics.is_object() {
        return;
    }
    let seconds = |name| seconds_of_millis(metrics.get(name).double()?);
    let times = &mut response.times;
    times.queue = seconds("queue_time_ms");
    // vLLM measures the time to first token from the end of the queue, not from arrival.
    times.prefill = seconds("time_to_first_token_ms");
    let both = times.queue.zip(times.prefill);
    times.first_token =
        both.and_then(|(queue, prefill)| seconds_of_millis((queue + prefill) * 1e3));
    times.decode = seconds("generation_time_ms");
}
