//! Anthropic's Messages, also as Bedrock and Vertex AI serve them.

use spanloom_plugin::api::{Json, NonJson, Take};

use crate::api::{Api, Route};
use crate::fields::Fields;
use crate::forms::llama_cpp;
use crate::message::{CallView, Message};
use crate::request;
use crate::response::{Response, name};
use crate::usage::Usage;

pub(super) static API: Api = Api {
    name: "messages",
    operation: "chat",
    routes: &[
        Route::exclusive("/v1/messages"),
        Route::shared("/messages"),
        Route::shared("/models/{model}:rawPredict"),
        Route::shared("/models/{model}:streamRawPredict"),
    ],
    alternatives: &[],
    declare,
    is_request: |body| {
        body.has_all(&["messages", "max_tokens"])
            && body.any(&["model", "anthropic_version"]).exists()
    },
    read_request: |request, body| request.openai(body).input(body.get("messages")),
    is_response: |body| {
        body.is("type", "message_start") || (body.is("type", "message") && body.has_all(&["usage"]))
    },
    read_response,
    non_json: NonJson::Malformed,
};

fn declare(request: &mut Fields, response: &mut Fields) {
    request::declare_openai(request).add(Take::Shape, "/anthropic_version");
    request::declare_messages(request, "/messages");
    llama_cpp::declare_timings(response);
    response
        .add_latest(Take::Scalar, "{,/message}/{id,model}")
        .add_latest(Take::Json, "{,/message}/usage")
        .add(
            Take::Scalar,
            "{,/message,/delta}/stop_reason /content_block/{type,to/model}",
        )
        .add(Take::Content, "{,/message}/content")
        .add(Take::Number, "/index")
        .add(Take::Text, "/content_block/{text,id,name}")
        .add(Take::Piece, "/delta/{text,thinking,partial_json}");
}

fn read_response(response: &mut Response<'_>, body: Json<'_>) {
    response.input_excludes_cache = true;
    llama_cpp::read_timings(response, body);
    let index = Some(body.get("index").count().unwrap_or(0));
    let delta = body.get("delta");
    match &*body.get("type").string() {
        kind if kind == "message" || !response.is_stream() => {
            response.done = true;
            read_message(response, body);
        }
        "message_start" => read_message(response, body.get("message")),
        "content_block_start" => begin_block(response, index, body.get("content_block")),
        "content_block_delta" if response.server_block == index => {
            response.has_output = delta.get("partial_json").has_text();
        }
        "content_block_delta" => {
            response.add_text(delta.get("text"));
            response.add_reasoning(delta.get("thinking"));
            let piece = CallView {
                index,
                arguments: delta.get("partial_json"),
                ..CallView::default()
            };
            response.add_call(piece, false);
        }
        "message_delta" => {
            response.end_choice(name(delta.get("stop_reason")));
            let usage = read_usage(response, body.get("usage"));
            response.counts.update(usage);
        }
        "message_stop" => response.done = true,
        _ => {}
    }
}

fn begin_block(response: &mut Response<'_>, index: Option<u64>, block: Json<'_>) {
    let kind = block.get("type").string();
    // The server runs its own tools and MCP servers' tools, so these are not calls for the client to make.
    response.server_block = index.filter(|_| kind.ends_with("_tool_use"));
    if response.server_block.is_some() {
        response.has_output = true;
    } else if kind == "fallback" {
        response.model = name(block.get("to").get("model")).or(response.model.take());
    } else {
        response.add_text(block.get("text"));
        let call = CallView {
            index,
            id: block.get("id"),
            name: block.get("name"),
            ..CallView::default()
        };
        response.add_call(call, false);
    }
}

fn read_message(response: &mut Response<'_>, message: Json<'_>) {
    response.identify(message);
    response.end_choice(name(message.get("stop_reason")));
    let mut usage = read_usage(response, message.get("usage"));
    // At the start of a stream, the output count is a placeholder.
    usage.output.take_if(|_| !response.done);
    response.counts.update(usage);
    if response.has_content() {
        response.add_message(Message::of_blocks("assistant", message.get("content")));
    }
}

pub(super) fn counts(json: Json<'_>) -> Usage {
    let mut usage = Usage {
        input: json.get("input_tokens").count(),
        output: json.get("output_tokens").count(),
        cache_read: json.get("cache_read_input_tokens").count(),
        cache_write: json.get("cache_creation_input_tokens").count(),
        reasoning: json
            .get("output_tokens_details")
            .get("thinking_tokens")
            .count(),
        ..Usage::default()
    };
    usage.add_anthropic_details(json);
    usage
}

/// Returns the counts, and records the service tier and the per-model counts in `response`.
fn read_usage(response: &mut Response<'_>, json: Json<'_>) -> Usage {
    // Fast mode is billed as its own tier, and may be named only in the first event.
    let speed = json.get("speed");
    if speed.string() == "fast" {
        response.set_service_tier(speed);
    } else if response.service_tier.as_deref() != Some("fast") {
        response.set_service_tier(json.get("service_tier"));
    }
    // The top-level counts omit compaction and advisor passes, which are billed. An attempt that declined
    // before any output and fell back to another model is not billed.
    let passes = || json.get("iterations").objects();
    let has_fallback = passes().any(|pass| pass.is("type", "fallback_message"));
    let has_declined = |pass: &Json<'_>| {
        has_fallback
            && pass.get("type").string().ends_with("message")
            && pass.get("output_tokens").count() == Some(0)
    };
    if passes().next().is_some() {
        response.model_counts.clear();
    }
    let mut of_passes = Usage::default();
    for pass in passes().filter(|pass| !has_declined(pass)) {
        response.count_for_model(pass.get("model"), counts(pass));
        of_passes = of_passes.plus(counts(pass));
    }
    of_passes.or(counts(json))
}
