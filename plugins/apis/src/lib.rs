//! Reads the HTTP APIs of model providers and engines into the `llm.*`, `turn.*`, `image.*` and `mcp.*` facts.
//!
//! `forms` has the code specific to each language model API, and the other modules are shared.

mod api;
mod choice;
mod error;
mod facts;
mod fields;
mod forms;
mod headers;
mod image;
mod jobs;
mod mcp;
mod message;
mod recognition;
mod request;
mod response;
mod socket;
mod turn;
mod usage;

use spanloom_plugin::api::{Api, Exchange, Reading};
use spanloom_plugin::{Read, Result, export};

use crate::forms::APIS;
use crate::request::Request;
use crate::response::Response;

#[derive(serde::Deserialize)]
struct Apis;

export!(Apis: Read);

impl Read for Apis {
    fn apis(&self) -> Vec<Api> {
        let of_language_models = APIS.iter().map(|api| api.declaration());
        of_language_models
            .chain([image::declaration(), mcp::declaration()])
            .collect()
    }

    fn read(&mut self, exchange: &Exchange<'_>) -> Result<Option<Reading>> {
        Ok(match APIS.get(exchange.api) {
            Some(api) => read_call(api, exchange),
            None if exchange.api == APIS.len() => Some(image::read(exchange)),
            None => mcp::read(exchange),
        })
    }
}

fn read_call(routed: &'static api::Api, exchange: &Exchange<'_>) -> Option<Reading> {
    let route = exchange.route.map(|index| &routed.routes[index]);
    let api = recognition::form_of(routed, route, exchange)?;
    let is_poll = route.is_some_and(|route| route.is_poll);

    let mut reading = Reading::new();
    let mut request = Request::new(&mut reading, exchange.has_content);
    if exchange.request.json().is_object() {
        (api.read_request)(&mut request, exchange.request.json());
    }
    let shape = request.shape;
    // The first value of a fact wins, so the model in the body takes precedence over the one in the path.
    if !is_poll {
        reading.set("llm.request.model", exchange.parameter);
        let is_streamed = route.is_some_and(|route| route.is_streamed);
        reading.set("llm.request.stream", is_streamed.then_some(true));
    }

    let mut response = Response::new(api, shape, exchange);
    for event in exchange.response.events() {
        if response.absorb(event) && !is_poll {
            reading.mark_output(event);
        }
    }
    response.absorb_headers(&exchange.response);
    if is_poll {
        jobs::count_poll(&response, exchange, &mut reading)?;
    } else {
        if route.is_some_and(api::Route::is_fallback) {
            recognition::is_new_usage(&response, exchange).then_some(())?;
        }
        jobs::note_start(&mut response, exchange, &mut reading);
        facts::write_outcome(&mut response, exchange, &mut reading);
        turn::read(api.name, exchange, &mut reading);
    }
    facts::write(response, exchange, &mut reading);
    Some(reading)
}

#[cfg(test)]
fn seeded() -> proptest::test_runner::Config {
    proptest::test_runner::Config {
        rng_seed: proptest::test_runner::RngSeed::Fixed(1),
        failure_persistence: None,
        ..Default::default()
    }
}
