//! Reranking, as Cohere and Jina define it and vLLM, SGLang, llama.cpp and TEI serve it.

use spanloom_plugin::api::{Json, NonJson, Take};

use crate::api::{Api, Route};
use crate::fields::Fields;
use crate::request;
use crate::response::{self, Response};
use crate::usage::Usage;

pub(super) static API: Api = Api {
    name: "rerank",
    operation: "rerank",
    routes: &[Route::shared("/rerank"), Route::shared("/reranking")],
    alternatives: &[],
    declare,
    is_request: |body| {
        body.has_all(&["model", "query"]) && body.any(&["documents", "texts"]).exists()
    },
    read_request: |request, body| request.common(body).input(body.get("query")),
    is_response: |body| {
        body.any(&["results", "data"])
            .first()
            .has_all(&["index", "relevance_score"])
            || body.has_all(&["index", "score"])
    },
    read_response,
    non_json: NonJson::Malformed,
};

fn declare(request: &mut Fields, response: &mut Fields) {
    request::declare_common(request)
        .add(Take::Content, "/query")
        .add(Take::Shape, "/documents /texts");
    response::declare_openai(response)
        .add(
            Take::Shape,
            "/{results,data}/0/{index,relevance_score} /index /score",
        )
        .add(Take::Json, "/meta/tokens")
        .add(Take::Number, "/meta_info/prompt_tokens");
}

fn read_response(response: &mut Response<'_>, body: Json<'_>) {
    response.identify(body);
    response
        .counts
        .update(Usage::openai(body.get("meta").get("tokens")));
    response.count_openai(body);
    // SGLang gives a list, with the tokens of each document.
    response.counts = response.counts.plus(Usage {
        input: body.get("meta_info").get("prompt_tokens").count(),
        ..Usage::default()
    });
    response.done = true;
}
