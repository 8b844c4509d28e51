//! OpenAI's image API, as served by OpenAI and the diffusion engines. No image is ever kept.

use spanloom_plugin::api::{Api, Exchange, Json, Reading, Route, Take};

use crate::fields::{self, Fields};
use crate::usage::{Detail, Usage};
use crate::{error, headers};

/// Each path with its value for the fact `image.operation`.
const PATHS: [(&str, &str); 4] = [
    ("/v1/images/generations", "generation"),
    (
        "/openai/deployments/{model}/images/generations",
        "generation",
    ),
    ("/v1/images/edits", "edit"),
    ("/openai/deployments/{model}/images/edits", "edit"),
];
/// What TensorRT-LLM reports in `Server-Timing`.
const TIMINGS: [&str; 5] = [
    "pre_denoise",
    "denoise",
    "post_denoise",
    "generation",
    "total",
];

pub(crate) fn declaration() -> Api {
    let mut request = Fields::default();
    request
        .add(Take::Scalar, "/model /size")
        .add(
            Take::Number,
            "/width /height /n /num_inference_steps /guidance_scale /seed",
        )
        .add(Take::Text, "/prompt");
    let mut response = Fields::default();
    error::declare(&mut response);
    response
        .add(Take::Scalar, "/id")
        .add(Take::Number, "/inference_time_s /peak_memory_mb")
        .add(Take::Json, "/usage");
    Api {
        routes: PATHS.map(|(path, _)| Route::post(path)).into(),
        request: request.0,
        response: response.0,
        response_headers: headers::names(),
        model: Some("/model".into()),
        content_names: fields::content_names(),
        ..Api::new("images")
    }
}

pub(crate) fn read(exchange: &Exchange<'_>) -> Reading {
    let mut reading = Reading::new();
    reading.set("image.operation", PATHS[exchange.route.unwrap_or(0)].1);
    read_request(exchange.request.json(), &mut reading);
    reading.set("image.request.model", exchange.parameter);
    for name in TIMINGS {
        let seconds = headers::server_time(&exchange.response, name);
        reading.set(&format!("image.time.{name}"), seconds);
    }

    let mut usage = Usage::default();
    for event in exchange.response.events() {
        let body = event.json();
        if exchange.status >= Some(400) || error::is_error(body) {
            reading.fail(error::failure_in(body, exchange.has_content));
            continue;
        }
        let amount = |name| body.get(name).double().filter(|&number| number >= 0.0);
        reading.set("image.response.id", body.get("id").text());
        reading.set("image.time.inference", amount("inference_time_s"));
        reading.set("image.response.peak_memory_mb", amount("peak_memory_mb"));
        usage.update(Usage::openai(body.get("usage")));
    }
    if usage != Usage::default() {
        let mut usage = usage.settled(false);
        // The older models output only images, and do not report image tokens separately.
        if usage.details[Detail::ImageOutput as usize] == 0 {
            usage.set(Detail::ImageOutput, usage.output);
        }
        usage.write(&mut reading);
        reading.set("llm.response.server", headers::server(&exchange.response));
    }
    reading
}

fn read_request(body: Json<'_>, reading: &mut Reading) {
    let size = body.get("size").string();
    let (width, height) = size.split_once(['x', 'X', '*']).unwrap_or_default();
    let pixels = |name, in_size: &str| body.get(name).count().or(in_size.trim().parse().ok());
    reading.set("image.request.model", body.get("model").text());
    reading.set("image.request.width", pixels("width", width));
    reading.set("image.request.height", pixels("height", height));
    reading.set("image.request.count", body.get("n").count());
    reading.set(
        "image.request.steps",
        body.get("num_inference_steps").count(),
    );
    reading.set(
        "image.request.guidance",
        body.get("guidance_scale").double(),
    );
    reading.set("image.request.seed", body.get("seed").int());
    reading.set_content("image.request.prompt", body.get("prompt").text());
}
