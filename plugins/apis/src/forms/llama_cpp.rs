//! llama.cpp's own `/completion`, and the `timings` that it adds to every API.

use spanloom_plugin::api::{Json, NonJson, Take};

use crate::api::{Api, Route};
use crate::fields::Fields;
use crate::headers::seconds_of_millis;
use crate::request::{self, Request};
use crate::response::{Response, name};
use crate::usage::{Usage, sum};

pub(super) static API: Api = Api {
    name: "llama_cpp_completion",
    operation: "completion",
    routes: &[Route::shared("/completion")],
    alternatives: &[],
    declare,
    is_request: |body| body.has_all(&["prompt", "n_predict"]),
    read_request,
    is_response: |body| body.has_all(&["content", "stop", "tokens_predicted"]),
    read_response,
    non_json: NonJson::Malformed,
};

fn declare(request: &mut Fields, response: &mut Fields) {
    request::declare_openai(request)
        .add(Take::Number, "/n_predict /n_cmpl")
        .add(Take::Text, "/prompt{,/*}");
    declare_timings(response);
    response
        .add_latest(Take::Scalar, "/id /model")
        .add(Take::Choice, "/index")
        .add(Take::Piece, "/content")
        .add(Take::Shape, "/stop")
        .add(Take::Scalar, "/stop_type")
        .add(Take::Latest, "/tokens_evaluated /tokens_predicted");
}

fn read_request(request: &mut Request<'_>, body: Json<'_>) {
    (request.max_tokens(body.get("n_predict")))
        .openai(body)
        .choices(body.get("n_cmpl"))
        .prompts(body.get("prompt"));
}

fn read_response(response: &mut Response<'_>, body: Json<'_>) {
    response.identify(body);
    response.select(body.get("index").count().unwrap_or(response.position));
    response.add_text(body.get("content"));
    let is_last = body.get("stop").boolean() == Some(true);
    response.end_choice(is_last.then(|| name(body.get("stop_type")).unwrap_or("stop".into())));
    read_timings(response, body);
    response.count_for_choice(Usage {
        input: body.get("tokens_evaluated").count(),
        output: body.get("tokens_predicted").count(),
        ..Usage::default()
    });
}

pub(super) fn declare_timings(response: &mut Fields) {
    response.add(
        Take::Latest,
        "/timings/{cache_n,prompt_n,predicted_n,prompt_ms,predicted_ms}",
    );
}

/// `timings` has the current choice's counts, even in a stream whose request did not ask for usage.
pub(super) fn read_timings(response: &mut Response<'_>, body: Json<'_>) {
    let timings = body.get("timings");
    if !timings.is_object() {
        return;
    }
    let cache_read = timings.get("cache_n").count();
    let evaluated = timings.get("prompt_n").count();
    response.count_for_choice(Usage {
        input: evaluated.and(sum(evaluated, cache_read)),
        output: timings.get("predicted_n").count(),
        cache_read,
        ..Usage::default()
    });
    // Choices are generated in parallel, so keep the longest time.
    let times = &mut response.times;
    for (time, name) in [
        (&mut times.prefill, "prompt_ms"),
        (&mut times.decode, "predicted_ms"),
    ] {
        let seconds = timings.get(name).double().and_then(seconds_of_millis);
        if seconds > *time {
            *time = seconds;
        }
    }
}
