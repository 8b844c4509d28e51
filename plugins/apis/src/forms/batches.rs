//! Batch usage, which arrives when a batch is polled or its results are fetched.

use spanloom_plugin::api::{Json, NonJson, Take};

use crate::api::{Api, Route};
use crate::forms::messages;
use crate::response::{self, Response, name};

const FINAL_STATUSES: [&str; 4] = ["completed", "expired", "cancelled", "failed"];

pub(super) static OPENAI: Api = Api {
    name: "batches",
    operation: "chat",
    routes: &[
        Route::exclusive("/v1/batches/{id}").polled_with("GET"),
        Route::shared("/batches/{id}").polled_with("GET"),
    ],
    alternatives: &[],
    declare: |_, response| {
        response::declare_openai(response).add(Take::Scalar, "/endpoint");
    },
    is_request: |_| false,
    read_request: |_, _| {},
    is_response: |body| body.is("object", "batch"),
    read_response: read_batch,
    non_json: NonJson::Malformed,
};

/// The results are JSON lines, one for each request.
pub(super) static ANTHROPIC: Api = Api {
    name: "message_batches",
    routes: &[Route::exclusive("/messages/batches/{id}/results")
        .streamed()
        .polled_with("GET")],
    declare: |_, response| {
        let at = |pattern: &str| ["/result/message/usage", pattern].concat();
        response
            .add(Take::Scalar, "/result/message/model")
            .add(
                Take::Sum,
                &at("/{input,output,cache_read_input,cache_creation_input}_tokens"),
            )
            .add(
                Take::Sum,
                &at("/cache_creation/ephemeral_{5m,1h}_input_tokens"),
            )
            .add(Take::Sum, &at("/server_tool_use/web_search_requests"));
    },
    is_response: |body| body.has_all(&["result"]),
    read_response: read_result,
    ..OPENAI
};

fn read_batch(response: &mut Response<'_>, body: Json<'_>) {
    if !FINAL_STATUSES.contains(&&*body.get("status").string()) {
        return;
    }
    response.is_job = true;
    response.identify(body);
    response.count_openai(body);
    response.service_tier = Some("batch".into());
    response.operation = match body.get("endpoint").string().rsplit("/v1").next() {
        Some("/embeddings") => "embeddings",
        Some("/completions") => "completion",
        _ => "chat",
    };
}

fn read_result(response: &mut Response<'_>, body: Json<'_>) {
    let message = body.get("result").get("message");
    response.is_job = true;
    response.input_excludes_cache = true;
    response.service_tier = Some("batch".into());
    // An interrupted download must not count: it would undercount, and the retry would then be skipped.
    response.done = response.exchange.response.problem().is_none();
    if message.exists() {
        let usage = messages::counts(message.get("usage"));
        response.model = response.model.take().or(name(message.get("model")));
        response.counts = response.counts.plus(usage);
        response.count_for_model(message.get("model"), usage);
    }
}
