//! OpenAI's Responses, and their compaction.

use spanloom_plugin::api::{Json, NonJson, Take};

use crate::api::{Api, Route};
use crate::fields::Fields;
use crate::forms::llama_cpp;
use crate::response::{Response, name};
use crate::usage::Detail;
use crate::{message, request};

pub(super) static API: Api = Api {
    name: "responses",
    operation: "chat",
    routes: &[
        Route::exclusive("/v1/responses"),
        Route::shared("/responses"),
        Route::exclusive("/v1/responses/{id}").polled_with("GET"),
        Route::shared("/responses/{id}").polled_with("GET"),
        Route::shared("/responses/{id}/cancel").polled_with("POST"),
    ],
    alternatives: &[],
    declare,
    is_request: |body| body.has_all(&["model", "input"]),
    read_request: |request, body| request.openai(body).input(body.get("input")),
    is_response: |body| is_whole(body) || body.get("type").string().starts_with("response."),
    read_response,
    non_json: NonJson::Malformed,
};

pub(super) static COMPACTION: Api = Api {
    name: "responses_compaction",
    routes: &[Route::shared("/responses/compact")],
    read_response: |response, body| {
        response.identify(body);
        response.count_openai(body);
        response.done = true;
    },
    ..API
};

const TOOLS_WITH_FEES: [&str; 3] = [
    "code_interpreter_call",
    "file_search_call",
    "image_generation_call",
];

fn declare(request: &mut Fields, response: &mut Fields) {
    request::declare_openai(request).add(Take::Shape, "/background");
    request::declare_messages(request, "/input");
    llama_cpp::declare_timings(response);
    response
        .add(Take::Piece, "/delta")
        .add(Take::Shape, "{,/response}/background")
        .add(
            Take::Scalar,
            "{,/response}/{id,model,status,service_tier,incomplete_details/reason}",
        )
        .add(Take::Json, "{,/response}/usage")
        .add(Take::Content, "{,/response}/{output,error} /message")
        .add(
            Take::Scalar,
            "{,/response}/output/*/{type,action/type} /response/error/{code,type}",
        );
}

fn is_whole(body: Json<'_>) -> bool {
    body.is("object", "response") || body.is("object", "response.compaction")
}

fn read_response(response: &mut Response<'_>, body: Json<'_>) {
    llama_cpp::read_timings(response, body);
    let kind = body.get("type").string();
    if !response.is_stream() || (kind.is_empty() && is_whole(body)) {
        response.done = true;
        return read_whole(response, body);
    }
    if body.get("response").is_object() {
        read_whole(response, body.get("response"));
    }
    // The last event repeats the whole output. Keep the deltas in case the stream ends before it.
    let delta = body.get("delta");
    match &*kind {
        "response.completed" | "response.incomplete" | "response.failed" | "response.done" => {
            response.done = true;
            // On a WebSocket, an earlier `error` may have been about another of the client's messages.
            response.failure.take_if(|_| kind == "response.completed");
        }
        "response.output_text.delta" | "response.refusal.delta" => response.add_text(delta),
        _ if kind.starts_with("response.reasoning") => response.add_reasoning(delta),
        _ => {}
    }
    response.has_output = kind.ends_with(".delta") && delta.has_text();
}

fn read_whole(response: &mut Response<'_>, object: Json<'_>) {
    response.identify(object);
    response.is_job |= object.get("background").boolean() == Some(true);
    if object.get("error").exists() {
        response.fail(object);
    }
    let output = || object.get("output").objects();
    let is_call =
        |item: Json<'_>| item.is("type", "function_call") || item.is("type", "custom_tool_call");
    // This API has a status where the others have a finish reason.
    let reason = match &*object.get("status").string() {
        "queued" | "in_progress" => return,
        "completed" if output().any(is_call) => Some("tool_calls".into()),
        "completed" => Some("stop".into()),
        "failed" => Some("error".into()),
        "incomplete" => name(object.get("incomplete_details").get("reason"))
            .filter(|reason| reason != "max_output_tokens")
            .or(Some("length".into())),
        // A status that we do not know is final if it comes with usage.
        status if status == "cancelled" || object.get("usage").exists() => {
            name(object.get("status"))
        }
        _ => return,
    };
    response.count_openai(object);
    // Opening a page, or looking in one, is not billed as a search.
    let is_search = |item: &Json<'_>| {
        item.is("type", "web_search_call")
            && matches!(&*item.get("action").get("type").string(), "search" | "")
    };
    let searches = output().filter(is_search).count() as u64;
    response.counts.set(
        Detail::WebSearches,
        Some(searches).filter(|&count| count > 0),
    );
    let has_fee = |item: &Json<'_>| TOOLS_WITH_FEES.contains(&&*item.get("type").string());
    response.counts.set(
        Detail::OtherToolCalls,
        Some(output().filter(has_fee).count() as u64),
    );
    if response.has_content() && output().next().is_some() {
        let mut messages = Vec::new();
        output().for_each(|item| message::add_item(item, &mut messages));
        response.choices.clear();
        for message in messages {
            response.add_message(message);
        }
    }
    response.end_choice(reason);
}
