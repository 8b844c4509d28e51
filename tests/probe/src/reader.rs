//! An API that declares one field of each kind, and reports the outlines that it is given.

use spanloom_plugin::api::{Api, Exchange, Reading, Route, Take};
use spanloom_plugin::{Read, Result};

use crate::{Probe, misbehave};

impl Read for Probe {
    fn apis(&self) -> Vec<Api> {
        let api = |path: &String| {
            let api = Api {
                request_headers: self.headers.clone(),
                ..Api::new("probe")
            };
            api.route(Route::post(path))
                .model("/model")
                .request(Take::Scalar, &["/user", "/ids/*"])
                .request(Take::Json, &["/options"])
                .request(Take::Content, &["/prompt"])
                .response(Take::Number, &["/read"])
        };
        self.route.iter().map(api).collect()
    }

    fn read(&mut self, exchange: &Exchange<'_>) -> Result<Option<Reading>> {
        let request = exchange.request.json();
        misbehave(&request.get("model").string())?;
        let mut reading = Reading::new();
        reading.set("llm.operation", "chat");
        reading.set(
            "llm.usage.input_tokens",
            exchange.response.json().get("read").count(),
        );
        reading.set("probe.request", request.raw());
        for name in &self.headers {
            reading.set("probe.header", exchange.request.header(name));
        }
        Ok(Some(reading))
    }
}
