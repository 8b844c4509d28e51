//! Reads Acme's `POST /v1/ask`, of which `exchange.json` has an example.

use spanloom_plugin::api::{Api, Exchange, Reading, Route, Take};
use spanloom_plugin::{Read, Result, export};

#[derive(serde::Deserialize)]
struct Plugin {}

impl Read for Plugin {
    fn apis(&self) -> Vec<Api> {
        let api = Api::new("acme")
            .route(Route::post("/v1/ask"))
            .model("/engine")
            .response(Take::Piece, &["/answer"])
            .response(Take::Number, &["/meter/read", "/meter/wrote"]);
        vec![api]
    }

    fn read(&mut self, exchange: &Exchange<'_>) -> Result<Option<Reading>> {
        let mut reading = Reading::new();
        reading.set("llm.operation", "chat");
        let request = exchange.request.json();
        reading.set("llm.request.model", request.get("engine").text());
        // A whole body is one event, so this reads streams too.
        for event in exchange.response.events() {
            if event.json().get("answer").has_text() {
                reading.mark_output(event);
            }
            let meter = event.json().get("meter");
            reading.set("llm.usage.input_tokens", meter.get("read").count());
            reading.set("llm.usage.output_tokens", meter.get("wrote").count());
        }
        Ok(Some(reading))
    }
}

export!(Plugin: Read);
