//! Any other call whose response has a `usage` in OpenAI's or Anthropic's form.

use spanloom_plugin::api::{Json, NonJson, Take};

use super::{chat, embeddings, messages, responses};
use crate::api::{Api, Route};
use crate::response::{self, Response};
use crate::usage::Usage;

pub(crate) static API: Api = Api {
    name: "other",
    operation: "completion",
    routes: &[Route::FALLBACK],
    alternatives: &[
        &chat::CHAT,
        &messages::API,
        &responses::API,
        &embeddings::API,
    ],
    declare: |request, response| {
        request
            .add(Take::Scalar, "/model")
            .add(Take::Shape, "/stream /messages");
        response::declare_openai(response);
    },
    is_request: |_| false,
    read_request: |request, body| {
        request
            .set("llm.request.model", body.get("model").text())
            .set("llm.request.stream", body.get("stream").boolean());
    },
    is_response: |body| {
        let usage = Usage::openai(body.get("usage"));
        usage.input.or(usage.output).is_some()
    },
    read_response,
    non_json: NonJson::Malformed,
};

fn read_response(response: &mut Response<'_>, body: Json<'_>) {
    if response.exchange.request.json().get("messages").exists() {
        response.operation = "chat";
    }
    response.identify(body);
    response.count_openai(body);
    if (API.is_response)(body) {
        let usage = body.get("usage");
        // Only Anthropic's format uses these cache names without a total.
        response.input_excludes_cache = !usage.any(&["prompt_tokens", "total_tokens"]).exists()
            && usage
                .any(&["cache_read_input_tokens", "cache_creation_input_tokens"])
                .exists();
        response.done = true;
    }
}
