//! Bedrock's Converse. Amazon's Nova models use the same format through `InvokeModel`, where each event is
//! wrapped in a member named after the event.

use spanloom_plugin::api::{Json, NonJson, Take};

use crate::api::{Api, Route};
use crate::fields::Fields;
use crate::forms::bedrock;
use crate::message::{self, CallView, Message, ToolCall};
use crate::request::{self, Request};
use crate::response::{Response, name};
use crate::usage::{Detail, Usage};

const WRAPPERS: [&str; 5] = [
    "messageStart",
    "contentBlockStart",
    "contentBlockDelta",
    "messageStop",
    "metadata",
];

pub(super) static API: Api = Api {
    name: "converse",
    operation: "chat",
    routes: &[
        Route::exclusive("/model/{model}/converse"),
        Route::exclusive("/model/{model}/converse-stream").streamed(),
    ],
    alternatives: &[],
    declare,
    is_request: |body| body.has_all(&["messages", "inferenceConfig"]),
    read_request,
    is_response: |body| {
        body.any(&[
            "stopReason",
            "role",
            "contentBlockIndex",
            "messageStart",
            "contentBlockDelta",
        ])
        .exists()
            && !body.get("type").exists()
    },
    read_response,
    non_json: NonJson::Malformed,
};

fn declare(request: &mut Fields, response: &mut Fields) {
    request
        .add(
            Take::Number,
            "/inferenceConfig/{maxTokens,max_new_tokens,temperature,topP,topK}",
        )
        .add(Take::Scalar, "/outputConfig/textFormat/type")
        .add(
            Take::Content,
            "/system /toolConfig/tools /inferenceConfig/stopSequences",
        );
    request::declare_messages(request, "/messages");
    response
        .add(Take::Ending, "/stopReason")
        .add(Take::Shape, "/role /messageStart")
        .add(Take::Content, "/output/message")
        .add(
            Take::Scalar,
            "{,/messageStop}/stopReason {,/metadata}/serviceTier/type",
        )
        .add(
            Take::Scalar,
            "{,/metadata}/trace/promptRouter/invokedModelId",
        )
        .add(Take::Json, "{,/metadata}/usage")
        .add(
            Take::Number,
            "{,/contentBlockStart,/contentBlockDelta}/contentBlockIndex",
        )
        .add(
            Take::Text,
            "{,/contentBlockStart}/start/toolUse/{toolUseId,name}",
        )
        .add(Take::Scalar, "{,/contentBlockStart}/start/toolUse/type")
        .add(
            Take::Piece,
            "{,/contentBlockDelta}/delta/{text,toolUse/input,reasoningContent/text}",
        );
}

fn read_request(request: &mut Request<'_>, body: Json<'_>) {
    let config = body.get("inferenceConfig");
    let is_json = body
        .get("outputConfig")
        .get("textFormat")
        .is("type", "json_schema");
    (request.max_tokens(config.any(&["maxTokens", "max_new_tokens"])))
        .set(
            "llm.request.temperature",
            config.get("temperature").double(),
        )
        .set("llm.request.top_p", config.get("topP").double())
        .set("llm.request.top_k", config.get("topK").double())
        .set("llm.request.output_type", is_json.then_some("json"))
        .stop(config.get("stopSequences"));
    if !request.has_content {
        return;
    }
    request.system(&message_of("", body.get("system")).text);
    request.tools(body.get("toolConfig").get("tools"));
    let mut messages = Vec::new();
    for turn in body.get("messages").objects() {
        let results = turn
            .get("content")
            .objects()
            .map(|block| block.get("toolResult"));
        for result in results.filter(|result| result.exists()) {
            let content = message_of("", result.get("content"));
            messages.push(Message::result(result.get("toolUseId"), content));
        }
        let own = message_of(&turn.get("role").string(), turn.get("content"));
        messages.extend(Some(own).filter(|own| !own.is_empty()));
    }
    request.messages(&messages);
}

/// Builds a message from content blocks. Each block has one member, whose name is the block's type.
fn message_of(role: &str, blocks: Json<'_>) -> Message {
    let mut message = Message::new(role, "");
    for block in blocks.objects() {
        let call = block.get("toolUse");
        let mut media = ["image", "audio", "video", "document"].into_iter();
        if block.any(&["text", "json"]).exists() {
            message.add_paragraph(&message::text_or_json(block.any(&["text", "json"])));
        } else if call.exists() && !is_servers(call) {
            (message.tool_calls).push(ToolCall::new(
                call.get("toolUseId"),
                call.get("name"),
                call.get("input"),
            ));
        } else if let Some(kind) = media.find(|kind| block.get(kind).exists()) {
            message.media.extend(message::modality(kind));
        } else {
            message.reasoning += &block
                .get("reasoningContent")
                .get("reasoningText")
                .get("text")
                .string();
            let cited = block.get("citationsContent").get("content").objects();
            cited.for_each(|part| message.text += &part.get("text").string());
        }
    }
    message
}

fn is_servers(call: Json<'_>) -> bool {
    call.is("type", "server_tool_use")
}

fn read_response(response: &mut Response<'_>, event: Json<'_>) {
    let body = event.any(&WRAPPERS).or(event);
    response.server = Some(bedrock::SERVER);
    response.input_excludes_cache = true;
    response.add_message(message_of(
        "",
        body.get("output").get("message").get("content"),
    ));

    let index = body.get("contentBlockIndex").count();
    let start = body.get("start").get("toolUse");
    let delta = body.get("delta");
    response.add_text(delta.get("text"));
    response.add_reasoning(delta.get("reasoningContent").get("text"));
    let call = CallView {
        index,
        id: start.get("toolUseId"),
        name: start.get("name"),
        arguments: delta.get("toolUse").get("input"),
    };
    if is_servers(start) {
        response.server_block = index;
    }
    if index.is_some() && response.server_block == index {
        response.has_output |= call.is_output();
    } else {
        response.add_call(call, false);
    }

    response.end_choice(name(body.get("stopReason")));
    response.identify_as(
        Json::default(),
        body.get("trace").get("promptRouter").get("invokedModelId"),
    );
    response.set_service_tier(body.get("serviceTier").get("type"));
    response.counts.update(usage(body.get("usage")));
}

fn usage(json: Json<'_>) -> Usage {
    let mut usage = Usage {
        input: json.get("inputTokens").count(),
        output: json.get("outputTokens").count(),
        cache_read: json
            .any(&["cacheReadInputTokens", "cacheReadInputTokenCount"])
            .count(),
        cache_write: json
            .any(&["cacheWriteInputTokens", "cacheWriteInputTokenCount"])
            .count(),
        ..Usage::default()
    };
    for write in json.get("cacheDetails").objects() {
        let detail = if write.is("ttl", "1h") {
            Detail::CacheWrite1h
        } else {
            Detail::CacheWrite5m
        };
        usage.set(detail, write.get("inputTokens").count());
    }
    usage
}
