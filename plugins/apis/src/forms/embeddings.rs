//! OpenAI's embeddings.

use spanloom_plugin::api::{Json, NonJson, Take};

use crate::api::{Api, Route};
use crate::request::{self, Request};
use crate::response::{self, Response};

const FIRST: &str = "/data/0/embedding";

pub(super) static API: Api = Api {
    name: "embeddings",
    operation: "embeddings",
    routes: &[
        Route::exclusive("/v1/embeddings"),
        Route::exclusive("/openai/deployments/{model}/embeddings"),
        Route::shared("/embeddings"),
    ],
    alternatives: &[],
    declare: |request, response| {
        request::declare_openai(request)
            .add(Take::Scalar, "/embed_dtype /output_dtype")
            .add(Take::Content, "/input");
        response::declare_openai(response).add(Take::Content, "/message");
        response::declare_embedding(response, FIRST);
    },
    is_request: |body| body.has_all(&["model", "input"]),
    read_request,
    is_response: |body| body.get("data").first().has_all(&["embedding"]),
    read_response,
    non_json: NonJson::Malformed,
};

fn read_request(request: &mut Request<'_>, body: Json<'_>) {
    request.openai(body).input(body.get("input"));
    // vLLM uses `embed_dtype`. Voyage and Mistral use `output_dtype`.
    request.shape.bits_per_dimension = match &*body.any(&["embed_dtype", "output_dtype"]).string() {
        "float16" | "bfloat16" => 16,
        "fp8_e4m3" | "fp8_e5m2" | "int8" | "uint8" => 8,
        "binary" | "ubinary" => 1,
        _ => 32,
    };
}

fn read_response(response: &mut Response<'_>, body: Json<'_>) {
    response.identify(body);
    response.count_openai(body);
    response.measure_embedding(body.get("data").first().get("embedding"), FIRST);
    response.done = true;
}
