//! Gemini's `generateContent`, on its own host and on Vertex AI.

use spanloom_plugin::api::{Json, NonJson, Take};

use crate::api::{Api, Route};
use crate::fields::Fields;
use crate::message::{self, Message, ToolCall};
use crate::request::{self, Request};
use crate::response::{Response, name};
use crate::usage::{Detail, Usage, sum};

const SEARCHES: &str = "/candidates/0/groundingMetadata/webSearchQueries";
/// Google's clients may request enums as numbers. These lists are numbered from 1, and the finish reasons of
/// Gemini and Vertex AI differ after the fifth.
const GEMINI_REASONS: &str = "STOP MAX_TOKENS SAFETY RECITATION OTHER LANGUAGE BLOCKLIST \
    PROHIBITED_CONTENT SPII MALFORMED_FUNCTION_CALL IMAGE_SAFETY UNEXPECTED_TOOL_CALL";
const VERTEX_REASONS: &str = "STOP MAX_TOKENS SAFETY RECITATION OTHER BLOCKLIST \
    PROHIBITED_CONTENT SPII MALFORMED_FUNCTION_CALL MODEL_ARMOR";
const BLOCK_REASONS: &str = "SAFETY OTHER BLOCKLIST PROHIBITED_CONTENT";
const MODALITIES: &str = "TEXT IMAGE VIDEO AUDIO DOCUMENT";
const TRAFFIC_TYPES: &str = "ON_DEMAND PROVISIONED_THROUGHPUT";

pub(super) static API: Api = Api {
    name: "generate_content",
    operation: "generate_content",
    routes: &[
        Route::shared("/{model}:generateContent"),
        Route::shared("/{model}:streamGenerateContent").streamed(),
    ],
    alternatives: &[],
    declare,
    is_request: |body| body.has_all(&["contents"]),
    read_request,
    is_response: |body| body.any(&["candidates", "usageMetadata"]).exists(),
    read_response,
    non_json: NonJson::Malformed,
};

/// A request may spell each name in camelCase or snake_case, as protobuf's JSON mapping allows.
fn declare(request: &mut Fields, response: &mut Fields) {
    request::declare_common(request).add(
        Take::Content,
        "/contents /systemInstruction /system_instruction",
    );
    request.add(
        Take::Omit,
        "/contents/*/parts/*/{inlineData,inline_data}/data",
    );
    for config in ["/generationConfig", "/generation_config"] {
        let at = |pattern: &str| [config, pattern].concat();
        request::declare_sampling(request, config)
            .add(
                Take::Number,
                &at("/{candidateCount,candidate_count,maxOutputTokens,max_output_tokens}"),
            )
            .add(
                Take::Number,
                &at("/{topP,topK,frequencyPenalty,presencePenalty}"),
            )
            .add(Take::Scalar, &at("/{responseMimeType,response_mime_type}"))
            .add(Take::Content, &at("/stopSequences"));
    }
    let part = |pattern: &str| ["/candidates/*/content/parts/*", pattern].concat();
    response
        .add_latest(Take::Scalar, "/responseId /modelVersion")
        .add_latest(Take::Json, "/usageMetadata")
        .add(
            Take::Scalar,
            "/candidates/*/finishReason /promptFeedback/blockReason",
        )
        .add(Take::Choice, "/candidates/*/index")
        .add(Take::Length, SEARCHES)
        .add(Take::Piece, &part("/text"))
        .add(Take::Content, &part("/{functionCall,function_call}"))
        .add(
            Take::Shape,
            &part("/{thought,inlineData,inline_data,fileData,file_data}"),
        );
}

fn read_request(request: &mut Request<'_>, body: Json<'_>) {
    let config = body.any(&["generationConfig", "generation_config"]);
    let is_json = config
        .any(&["responseMimeType", "response_mime_type"])
        .string()
        == "application/json";
    (request.common(body).sampling(config))
        .choices(config.any(&["candidateCount", "candidate_count"]))
        .max_tokens(config.any(&["maxOutputTokens", "max_output_tokens"]))
        .set("llm.request.top_p", config.get("topP").double())
        .set("llm.request.top_k", config.get("topK").double())
        .set(
            "llm.request.frequency_penalty",
            config.get("frequencyPenalty").double(),
        )
        .set(
            "llm.request.presence_penalty",
            config.get("presencePenalty").double(),
        )
        .set("llm.request.output_type", is_json.then_some("json"))
        .stop(config.get("stopSequences"));
    if !request.has_content {
        return;
    }
    let system = body.any(&["systemInstruction", "system_instruction"]);
    request.system(&message("system", system.get("parts")).text);
    let mut messages = Vec::new();
    for turn in body.get("contents").objects() {
        for part in turn.get("parts").objects() {
            let result = part.any(&["functionResponse", "function_response"]);
            if let Some(value) = result.get("response").raw() {
                messages.push(Message::result(
                    result.any(&["id", "name"]),
                    Message::new("", value),
                ));
            }
        }
        let role = if turn.is("role", "model") {
            "assistant"
        } else {
            "user"
        };
        messages.extend(Some(message(role, turn.get("parts"))).filter(|own| !own.is_empty()));
    }
    request.messages(&messages);
}

fn call_in(part: Json<'_>) -> Json<'_> {
    part.any(&["functionCall", "function_call"])
}

fn data_in(part: Json<'_>) -> Json<'_> {
    part.any(&["inlineData", "inline_data", "fileData", "file_data"])
}

pub(super) fn message(role: &str, parts: Json<'_>) -> Message {
    let mut message = Message::new(role, "");
    for part in parts.objects() {
        let call = call_in(part);
        if call.get("name").is_text() {
            (message.tool_calls).push(ToolCall::new(
                call.get("id"),
                call.get("name"),
                call.get("args"),
            ));
        } else if data_in(part).exists() {
            let mime_type = data_in(part).any(&["mimeType", "mime_type"]).string();
            message
                .media
                .push(message::modality(&mime_type).unwrap_or("file"));
        } else if part.get("thought").boolean() == Some(true) {
            message.reasoning += &part.get("text").string();
        } else {
            message.text += &part.get("text").string();
        }
    }
    message
}

/// The name of an enum value that was sent as a name or a number. An unknown number is returned as digits.
fn enum_name(json: Json<'_>, names: &str) -> Option<String> {
    let Some(number) = json.count() else {
        return name(json);
    };
    let known = names
        .split(' ')
        .nth(usize::try_from(number.checked_sub(1)?).ok()?);
    Some(known.map_or_else(|| number.to_string(), String::from))
}

fn read_response(response: &mut Response<'_>, body: Json<'_>) {
    response.identify_as(body.get("responseId"), body.get("modelVersion"));
    let is_vertex = ["/publishers/", "/locations/"]
        .iter()
        .any(|own| response.exchange.path.contains(own));
    let reasons = if is_vertex {
        VERTEX_REASONS
    } else {
        GEMINI_REASONS
    };
    for (candidate, position) in body.get("candidates").objects().zip(0..) {
        response.select(candidate.get("index").count().unwrap_or(position));
        let parts = candidate.get("content").get("parts");
        response.has_output |= (parts.objects())
            .any(|part| part.get("text").has_text() || call_in(part).or(data_in(part)).exists());
        if response.has_content() {
            response.add_message(message("", parts));
        }
        response.end_choice(enum_name(candidate.get("finishReason"), reasons));
    }
    if let Some(reason) = enum_name(body.get("promptFeedback").get("blockReason"), BLOCK_REASONS) {
        response.end_choice(Some(reason));
        response.done = true;
    }
    let metadata = body.get("usageMetadata");
    let tier =
        name(metadata.get("serviceTier")).or(enum_name(metadata.get("trafficType"), TRAFFIC_TYPES));
    response.service_tier = tier.or(response.service_tier.take());
    let mut usage = usage(metadata);
    usage.set(Detail::WebSearches, response.length(SEARCHES));
    response.counts.update(usage);
}

pub(super) fn usage(metadata: Json<'_>) -> Usage {
    let count = |name| metadata.get(name).count();
    // Thoughts and the results of Google's own tools are reported separately, so add them. Do not add the
    // thoughts if the total shows that the candidates' count already includes them.
    let input = sum(count("promptTokenCount"), count("toolUsePromptTokenCount"));
    let candidates = count("candidatesTokenCount");
    let total = count("totalTokenCount");
    let thoughts_apart = count("thoughtsTokenCount").filter(|_| sum(input, candidates) != total);
    let mut usage = Usage {
        input,
        output: sum(candidates, thoughts_apart),
        total,
        cache_read: count("cachedContentTokenCount"),
        reasoning: count("thoughtsTokenCount"),
        ..Usage::default()
    };
    let lists = [
        "promptTokensDetails",
        "cacheTokensDetails",
        "candidatesTokensDetails",
    ];
    add_modalities(&mut usage, lists.map(|name| metadata.get(name)));
    usage
}

/// Reads the counts by modality from the input, cached and output lists.
pub(super) fn add_modalities(usage: &mut Usage, [input, cached, output]: [Json<'_>; 3]) {
    for (detail, list, modality) in [
        (Detail::AudioInput, input, "AUDIO"),
        (Detail::ImageInput, input, "IMAGE"),
        (Detail::VideoInput, input, "VIDEO"),
        (Detail::AudioCacheRead, cached, "AUDIO"),
        (Detail::AudioOutput, output, "AUDIO"),
        (Detail::ImageOutput, output, "IMAGE"),
    ] {
        let is_wanted = |entry: &Json<'_>| {
            enum_name(entry.get("modality"), MODALITIES)
                .is_some_and(|own| own.eq_ignore_ascii_case(modality))
        };
        let entry = list.objects().find(is_wanted).unwrap_or_default();
        usage.set(detail, entry.any(&["tokenCount", "tokens"]).count());
    }
}
