//! What a request's path says that it is.

use http::{HeaderMap, Method, request};

use super::json::{self, Object};
use super::kserve::{Call, Payload};
use super::llm::Api;
use super::{Capture, Limits};

#[derive(Clone, PartialEq)]
pub(crate) enum Route {
    Llm(Api),
    Image,
    Kserve(Call),
    /// `ModelStreamInfer`, which has no span of its own.
    KserveStream,
    Other,
}

impl Route {
    pub(crate) fn of(request: &request::Parts) -> Self {
        match request.uri.path().trim_end_matches('/') {
            _ if request.method != Method::POST => Self::Other,
            path if path.ends_with(super::image::PATH) => Self::Image,
            path if Call::is_stream(path) => Self::KserveStream,
            path => (Api::of_path(path).map(Self::Llm))
                .or_else(|| Call::of_path(path).map(Self::Kserve))
                .unwrap_or(Self::Other),
        }
    }

    /// Whether the model's name is in the request's body.
    pub(crate) fn hides_model(&self) -> bool {
        matches!(self, Self::Llm(_) | Self::Image | Self::Kserve(Call::Grpc))
    }

    /// Somewhere to copy a body, if it is of interest. `tensors` says whether their data is.
    pub(crate) fn payload(
        &self,
        headers: &HeaderMap,
        limits: &Limits,
        tensors: bool,
    ) -> Option<Payload> {
        match self {
            Self::Llm(_) | Self::Image => Some(Payload::plain(Capture::new(headers, limits))),
            Self::Kserve(call) => Some(call.payload(headers, limits, tensors)),
            Self::KserveStream | Self::Other => None,
        }
    }

    /// The model that is asked for, as far as the path and `body` tell.
    pub(crate) fn model(&self, body: Option<&Payload>) -> Option<String> {
        match self {
            Self::Llm(_) | Self::Image => Some(
                Object::parse(&json::text_of(&body?.capture.body().ok()?))?
                    .get("model")
                    .text()?
                    .into(),
            ),
            Self::Kserve(Call::Http { model, .. }) => Some(model.clone()),
            Self::Kserve(Call::Grpc) => Some(body?.model()),
            Self::KserveStream | Self::Other => None,
        }
    }
}
