//! The types that a [reader](crate::Read) declares, receives and returns.
//!
//! A reader never sees a body. It declares fields as JSON pointers, and the host keeps only those fields as
//! the body passes. The result is the body's *outline*, which [`Json`] reads. In a stream, a run of similar
//! events is folded into one, so a reader's work does not grow with the stream's length.
//!
//! ```
//! use spanloom_plugin::api::{Api, Exchange, Reading, Route, Take};
//! use spanloom_plugin::{Read, Result};
//!
//! struct Acme;
//!
//! impl Read for Acme {
//!     fn apis(&self) -> Vec<Api> {
//!         let api = Api::new("acme").route(Route::post("/v1/ask"));
//!         vec![api.response(Take::Number, &["/meter/read"])]
//!     }
//!
//!     fn read(&mut self, exchange: &Exchange<'_>) -> Result<Option<Reading>> {
//!         let mut reading = Reading::new();
//!         reading.set("llm.operation", "chat");
//!         for event in exchange.response.events() {
//!             reading.set("llm.usage.input_tokens", event.json().get("meter").get("read").count());
//!         }
//!         Ok(Some(reading))
//!     }
//! }
//! ```

mod exchange;
mod json;
mod reading;

pub use exchange::{Event, Exchange, Message};
pub use json::{Document, Json};
pub use reading::{FactValue, Reading};

pub use crate::bindings::spanloom::plugin::exchanges::{
    Api, Claim, Failure, Field, NonJson, Route, Socket, Take,
};

impl Api {
    /// Creates an API with no routes and no fields, whose streams may end in `[DONE]`.
    pub fn new(name: &str) -> Self {
        Self {
            name: name.into(),
            routes: Vec::new(),
            request: Vec::new(),
            response: Vec::new(),
            request_headers: Vec::new(),
            response_headers: Vec::new(),
            model: None,
            markers: vec!["[DONE]".into()],
            non_json: NonJson::Malformed,
            content_names: Vec::new(),
            socket: None,
        }
    }

    /// Adds a route.
    #[must_use]
    pub fn route(mut self, route: Route) -> Self {
        self.routes.push(route);
        self
    }

    /// Declares the request field that names the model. Sampling by model needs it.
    #[must_use]
    pub fn model(mut self, pointer: &str) -> Self {
        self.model = Some(pointer.into());
        self.request(Take::Scalar, &[pointer])
    }

    /// Declares fields of the request.
    #[must_use]
    pub fn request(mut self, take: Take, pointers: &[&str]) -> Self {
        self.request.extend(fields(take, pointers));
        self
    }

    /// Declares fields of the response, or of its events.
    #[must_use]
    pub fn response(mut self, take: Take, pointers: &[&str]) -> Self {
        self.response.extend(fields(take, pointers));
        self
    }
}

fn fields(take: Take, pointers: &[&str]) -> impl Iterator<Item = Field> {
    pointers.iter().map(move |&pointer| Field {
        pointer: pointer.into(),
        take: take.clone(),
    })
}

impl Route {
    /// A POST route that only this API has. `path` is a path suffix, and may contain `{model}` or `{id}`.
    pub fn post(path: &str) -> Self {
        Self {
            method: "POST".into(),
            path: path.into(),
            claim: Claim::Exclusive,
            streamed: false,
        }
    }

    /// Like [`post`](Self::post), for GET.
    pub fn get(path: &str) -> Self {
        Self {
            method: "GET".into(),
            ..Self::post(path)
        }
    }
}
