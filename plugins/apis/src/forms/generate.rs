//! `/generate`, which SGLang and Text Generation Inference (TGI) each serve in their own format.

use spanloom_plugin::api::{Json, NonJson, Take};

use crate::api::{Api, Route};
use crate::fields::Fields;
use crate::request::{self, Request};
use crate::response::{Response, name};
use crate::usage::Usage;

const OUTPUT_IDS: &str = "/output_ids";

pub(super) static API: Api = Api {
    name: "generate",
    operation: "completion",
    routes: &[
        Route::shared("/generate"),
        Route::shared("/generate_stream").streamed(),
    ],
    alternatives: &[],
    declare,
    is_request: |body| {
        (body.has_all(&["sampling_params"]) && body.any(&["text", "input_ids"]).exists())
            || (body.get("inputs").is_text() && body.has_all(&["parameters"]))
    },
    read_request,
    is_response: |body| {
        body.get("meta_info").has_all(&["prompt_tokens"])
            || body.get("token").has_all(&["id", "text"])
            || body.get("details").has_all(&["generated_tokens"])
    },
    read_response: |response, body| {
        if body.get("meta_info").is_object() {
            read_sglang(response, body);
        } else {
            read_tgi(response, body);
        }
    },
    non_json: NonJson::Malformed,
};

fn declare(request: &mut Fields, response: &mut Fields) {
    request::declare_common(request).add(Take::Text, "/{text,inputs,input_ids}{,/*}");
    // A batch may have parameters for each prompt.
    for parameters in ["/sampling_params", "/sampling_params/0", "/parameters"] {
        request::declare_sampling(request, parameters)
            .add(Take::Number, &format!("{parameters}/max_new_tokens"));
    }
    response
        .add(Take::Piece, "/text /token/text")
        .add(Take::Length, OUTPUT_IDS)
        // TGI's index counts tokens, and not choices.
        .add(Take::Choice, "/index")
        .add(Take::EnablesChoice, "/meta_info")
        .add_latest(Take::Scalar, "/meta_info/{id,model}")
        .add(
            Take::Scalar,
            "/meta_info/finish_reason{,/type} /details/finish_reason",
        )
        .add(
            Take::Latest,
            "/meta_info/{prompt,completion,cached,reasoning}_tokens",
        )
        .add(Take::Shape, "/token/{id,special}")
        .add(Take::Text, "/generated_text")
        .add(Take::Number, "/details/{input_length,generated_tokens}");
}

fn read_request(request: &mut Request<'_>, body: Json<'_>) {
    let parameters = body.any(&["sampling_params", "parameters"]).first();
    (request.max_tokens(parameters.get("max_new_tokens")))
        .common(body)
        .sampling(parameters)
        .prompts(body.any(&["text", "inputs", "input_ids"]));
}

fn read_sglang(response: &mut Response<'_>, body: Json<'_>) {
    let meta = body.get("meta_info");
    response.server = Some("sglang");
    response.identify(meta);
    response.select(body.get("index").count().unwrap_or(response.position));
    // Each event repeats all the output so far, unless the server is configured to send deltas.
    let ids = response.length(OUTPUT_IDS);
    if ids.is_some() && ids < meta.get("completion_tokens").count() {
        response.add_text(body.get("text"));
    } else {
        response.replace_text(body.get("text"));
    }
    let reason = meta.get("finish_reason");
    response.end_choice(name(reason.get("type")).or(name(reason)));
    response.count_for_choice(Usage::openai(meta));
}

/// A non-streaming response also has its counts in headers.
fn read_tgi(response: &mut Response<'_>, body: Json<'_>) {
    let token = body.get("token");
    if body.get("generated_text").is_text() {
        response.replace_text(body.get("generated_text"));
        response.done = true;
    } else if token.get("special").boolean() != Some(true) {
        response.add_text(token.get("text"));
    }
    let details = body.get("details");
    response.end_choice(name(details.get("finish_reason")));
    response.counts.update(Usage {
        input: details.get("input_length").count(),
        output: details.get("generated_tokens").count(),
        ..Usage::default()
    });
}
