//! Bedrock's `InvokeModel`. The bodies are in each model's own format, and Bedrock adds the token counts in
//! headers or in a stream's last event.

use spanloom_plugin::api::{Json, NonJson, Take};

use crate::api::{Api, Route};
use crate::fields::Fields;
use crate::forms::{chat, converse, messages, rerank};
use crate::request::{self, Request};
use crate::response::{Response, name};
use crate::usage::Usage;

pub(super) const SERVER: &str = "aws.bedrock";
/// The event names in `InvokeModel` and Converse streams.
pub(crate) const EVENT_NAMES: [&str; 7] = [
    "chunk",
    "messageStart",
    "contentBlockStart",
    "contentBlockDelta",
    "contentBlockStop",
    "messageStop",
    "metadata",
];
const METRICS: &str = "amazon-bedrock-invocationMetrics";
const FIRST_VECTORS: [&str; 4] = [
    "/embedding",
    "/embeddings/0/embedding",
    "/embeddings/0",
    "/embeddings/float/0",
];

/// Covers the models that do not use another API's format: Titan, Llama, Mistral, Cohere and older Claudes.
pub(super) static INVOKE: Api = Api {
    name: "invoke_model",
    operation: "completion",
    routes: &[
        Route::shared("/model/{model}/invoke"),
        Route::shared("/model/{model}/invoke-with-response-stream").streamed(),
    ],
    alternatives: &[
        &messages::API,
        &chat::CHAT,
        &converse::API,
        &rerank::API,
        &EMBEDDINGS,
    ],
    declare,
    is_request: |body| {
        body.has_all(&["inputText", "textGenerationConfig"])
            || (body.has_all(&["prompt"]) && max_tokens(body).exists())
    },
    read_request,
    is_response: |body| {
        body.any(&[
            METRICS,
            "generation_token_count",
            "inputTextTokenCount",
            "outputText",
        ])
        .exists()
            || body.get("outputs").first().has_all(&["text"])
    },
    read_response,
    non_json: NonJson::Malformed,
};

static EMBEDDINGS: Api = Api {
    name: "invoke_model",
    operation: "embeddings",
    routes: &[],
    alternatives: &[],
    declare: |request, response| {
        request.add(Take::Text, "/inputText /texts/*");
        response.add(Take::Length, &FIRST_VECTORS.join(" "));
    },
    is_request: |body| {
        body.any(&["inputText", "texts"]).exists() && !body.has_all(&["textGenerationConfig"])
    },
    read_request: |request, body| request.input(body.any(&["inputText", "texts"])),
    is_response: |body| body.any(&["embedding", "embeddings"]).exists(),
    read_response: |response, body| {
        response.identify(body);
        response.dimensions = FIRST_VECTORS
            .iter()
            .find_map(|pointer| response.length(pointer));
        response.counts.input = body.get("inputTextTokenCount").count();
    },
    non_json: NonJson::Malformed,
};

fn declare(request: &mut Fields, response: &mut Fields) {
    request::declare_openai(request)
        .add(Take::Number, "/{max_gen_len,max_tokens_to_sample,p,k}")
        .add(
            Take::Number,
            "/textGenerationConfig/{maxTokenCount,temperature,topP}",
        )
        .add(Take::Content, "/textGenerationConfig/stopSequences")
        .add(Take::Text, "/prompt /inputText /message");
    response
        .add(Take::Unwrap, "/bytes")
        .add(Take::Json, &format!("/{METRICS}"))
        .add(
            Take::Latest,
            "/{prompt_token_count,generation_token_count,inputTextTokenCount}",
        )
        .add(
            Take::Latest,
            "/totalOutputTextTokenCount /results/0/tokenCount",
        )
        .add(
            Take::Piece,
            "/{generation,completion,outputText,text} /{outputs,generations}/0/text",
        )
        .add(Take::Text, "/results/0/outputText")
        .add(
            Take::Scalar,
            "{,/outputs/0}/stop_reason {,/generations/0}/finish_reason",
        )
        .add(Take::Scalar, "{,/results/0}/completionReason");
}

fn max_tokens(body: Json<'_>) -> Json<'_> {
    (body.any(&["max_tokens", "max_gen_len", "max_tokens_to_sample"]))
        .or(body.get("textGenerationConfig").get("maxTokenCount"))
}

fn read_request(request: &mut Request<'_>, body: Json<'_>) {
    let titan = body.get("textGenerationConfig");
    (request.openai(body).max_tokens(max_tokens(body)))
        .set("llm.request.temperature", titan.get("temperature").double())
        .set(
            "llm.request.top_p",
            titan.get("topP").or(body.get("p")).double(),
        )
        .set("llm.request.top_k", body.get("k").double())
        .stop(titan.get("stopSequences"))
        .input(body.any(&["prompt", "inputText", "message", "messages"]));
}

fn read_response(response: &mut Response<'_>, body: Json<'_>) {
    let output = body
        .any(&["results", "outputs", "generations"])
        .first()
        .or(body);
    response.identify(body);
    response.add_text(output.any(&["generation", "completion", "outputText", "text"]));
    response.end_choice(name(output.any(&[
        "stop_reason",
        "finish_reason",
        "completionReason",
    ])));
    let generated = body.any(&["generation_token_count", "totalOutputTextTokenCount"]);
    response.counts.update(Usage {
        input: body
            .any(&["prompt_token_count", "inputTextTokenCount"])
            .count(),
        output: generated.or(output.get("tokenCount")).count(),
        ..Usage::default()
    });
}

/// Reads the metrics that Bedrock adds to a stream's last event, whatever the model's format.
pub(crate) fn read_invocation_metrics(response: &mut Response<'_>, body: Json<'_>) {
    let metrics = body.get(METRICS);
    if metrics.exists() {
        response.server = Some(SERVER);
        response.done = true;
        response.count_unless_known(Usage {
            input: metrics.get("inputTokenCount").count(),
            output: metrics.get("outputTokenCount").count(),
            cache_read: metrics.get("cacheReadInputTokenCount").count(),
            cache_write: metrics.get("cacheWriteInputTokenCount").count(),
            ..Usage::default()
        });
    }
}
