//! Google's embeddings: Gemini's `embedContent` with its batch, and Vertex AI's `predict`.

use spanloom_plugin::api::{Json, NonJson, Take};

use crate::api::{Api, Route};
use crate::fields::Fields;
use crate::forms::gemini;
use crate::message::Message;
use crate::request::Request;
use crate::response::Response;
use crate::usage::Usage;

const FIRST_VECTORS: [&str; 3] = [
    "/embedding/values",
    "/embeddings/0/values",
    "/predictions/0/embeddings/values",
];

pub(super) static API: Api = Api {
    name: "embed_content",
    operation: "embeddings",
    routes: &[
        Route::shared("/{model}:embedContent"),
        Route::shared("/{model}:batchEmbedContents"),
        Route::shared("/publishers/google/models/{model}:predict"),
    ],
    alternatives: &[],
    declare,
    is_request: |body| {
        body.get("requests")
            .first()
            .or(body)
            .get("content")
            .has_all(&["parts"])
            || body.get("instances").first().get("content").is_text()
    },
    read_request,
    is_response: |body| {
        let holder = body.get("predictions").first().or(body);
        holder
            .any(&["embedding", "embeddings"])
            .first()
            .has_all(&["values"])
    },
    read_response,
    non_json: NonJson::Malformed,
};

fn declare(request: &mut Fields, response: &mut Fields) {
    request
        .add(Take::Content, "{,/requests/*}/content/parts")
        .add(Take::Text, "/instances/*/content");
    response
        .add(Take::Length, &FIRST_VECTORS.join(" "))
        .add(Take::Json, "/usageMetadata")
        .add(
            Take::Number,
            "/predictions/*/embeddings/statistics/token_count",
        );
}

fn read_request(request: &mut Request<'_>, body: Json<'_>) {
    if request.has_content {
        let message = |content: Json<'_>| match content.text() {
            Some(text) => Message::new("user", &text),
            None => gemini::message("user", content.get("parts")),
        };
        let all = body.any(&["requests", "instances"]).or(body).objects();
        request.messages(&Vec::from_iter(all.map(|one| message(one.get("content")))));
    }
}

fn read_response(response: &mut Response<'_>, body: Json<'_>) {
    response.dimensions = FIRST_VECTORS
        .iter()
        .find_map(|pointer| response.length(pointer));
    let of_prediction = |prediction: Json<'_>| Usage {
        input: prediction
            .get("embeddings")
            .get("statistics")
            .get("token_count")
            .count(),
        ..Usage::default()
    };
    let predictions = body.get("predictions").objects().map(of_prediction);
    response
        .counts
        .update(predictions.fold(Usage::default(), Usage::plus));
    response
        .counts
        .update(gemini::usage(body.get("usageMetadata")));
    response.done = true;
}
