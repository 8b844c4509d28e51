//! The description of one language model API.

use spanloom_plugin::api::{self as sdk, Claim, Json, NonJson, Take};

use crate::fields::{self, Fields};
use crate::request::Request;
use crate::response::Response;
use crate::{error, forms, headers, socket, turn};

pub(crate) struct Api {
    /// The fact `llm.api`, and its name in `http.routes`.
    pub(crate) name: &'static str,
    /// The fact `llm.operation`.
    pub(crate) operation: &'static str,
    pub(crate) routes: &'static [Route],
    /// Other APIs whose bodies may appear on these routes. They are tried first.
    pub(crate) alternatives: &'static [&'static Api],
    /// Declares every request and response field that the functions below read.
    pub(crate) declare: fn(&mut Fields, &mut Fields),
    /// Whether a request body clearly belongs to this API. Decides on a shared route if the response cannot.
    pub(crate) is_request: fn(Json<'_>) -> bool,
    pub(crate) read_request: fn(&mut Request<'_>, Json<'_>),
    /// Whether a response body, event or list element belongs to this API.
    pub(crate) is_response: fn(Json<'_>) -> bool,
    pub(crate) read_response: fn(&mut Response<'_>, Json<'_>),
    pub(crate) non_json: NonJson,
}

pub(crate) struct Route {
    method: &'static str,
    path: &'static str,
    pub(crate) claim: Claim,
    /// The path, rather than the body, requests a stream.
    pub(crate) is_streamed: bool,
    /// The route reports on a job that an earlier request started.
    pub(crate) is_poll: bool,
}

impl Route {
    pub(crate) const FALLBACK: Self = Self {
        claim: Claim::Fallback,
        ..Self::exclusive("")
    };

    pub(crate) const fn exclusive(path: &'static str) -> Self {
        Self {
            method: "POST",
            path,
            claim: Claim::Exclusive,
            is_streamed: false,
            is_poll: false,
        }
    }

    pub(crate) const fn shared(path: &'static str) -> Self {
        Self {
            claim: Claim::Shared,
            ..Self::exclusive(path)
        }
    }

    pub(crate) const fn streamed(self) -> Self {
        Self {
            is_streamed: true,
            ..self
        }
    }

    pub(crate) const fn polled_with(self, method: &'static str) -> Self {
        Self {
            method,
            is_poll: true,
            ..self
        }
    }

    pub(crate) fn is_fallback(&self) -> bool {
        self.claim == Claim::Fallback
    }
}

impl Api {
    /// The body formats that this API's routes may carry, in the order they are tried.
    pub(crate) fn forms(&'static self) -> impl Iterator<Item = &'static Self> {
        self.alternatives.iter().copied().chain([self])
    }

    pub(crate) fn declaration(&'static self) -> sdk::Api {
        let mut request = Fields::default();
        let mut response = Fields::default();
        error::declare(&mut response);
        // These fields distinguish an API's own events from a gateway's.
        response.add(Take::Scalar, "/event_type");
        response.add(Take::Shape, "/choices");
        for form in self.forms().chain([&forms::any::API]) {
            (form.declare)(&mut request, &mut response);
            turn::declare(form.name, &mut request, &mut response);
        }
        let route = |route: &Route| sdk::Route {
            method: route.method.into(),
            path: route.path.into(),
            claim: route.claim,
            streamed: route.is_streamed,
        };
        sdk::Api {
            routes: self.routes.iter().map(route).collect(),
            response_headers: headers::names(),
            model: Some("/model".into()),
            non_json: self.non_json,
            content_names: fields::content_names(),
            socket: socket::declare(self.name, &mut request, &mut response),
            request: request.0,
            response: response.0,
            ..sdk::Api::new(self.name)
        }
    }
}
