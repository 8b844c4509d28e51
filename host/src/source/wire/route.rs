//! What a request's path says that it is.

use http::{Method, request};
use percent_encoding::percent_decode_str;

use super::kserve::Call;
use super::request::{Detail, RequestBody};
use crate::plugin::reader::{Api, Claim, Endpoint, Routes};

pub(crate) enum Route {
    Api(Endpoint),
    Kserve(Call),
    /// `ModelStreamInfer`, which has no span of its own.
    KserveStream,
    Other,
}

impl Route {
    pub(crate) fn of(request: &request::Parts, routes: &Routes) -> Self {
        let of_path =
            |path: &str| Self::of_path(&request.method, path.trim_end_matches('/'), routes);
        let path = request.uri.path();
        if !path.contains('%') {
            return of_path(path);
        }
        // Servers decode a path before they route it. A model's name is decoded later, so an escaped
        // `%` stays, and so does an escaped `/` if that can be a part of such a name.
        let path = path.replace("%25", "%2525");
        let with_escaped_slashes = path.replace("%2F", "%252F").replace("%2f", "%252F");
        let of_encoded = |path: &str| of_path(&percent_decode_str(path).decode_utf8_lossy());
        Some(of_encoded(&with_escaped_slashes))
            .filter(Self::is_matched)
            .unwrap_or_else(|| of_encoded(&path))
    }

    fn of_path(method: &Method, path: &str, routes: &Routes) -> Self {
        let is_post = method == Method::POST;
        match routes.mapped(path) {
            Some(None) => return Self::Other,
            Some(Some(endpoint)) if is_post => return Self::Api(endpoint),
            _ => {}
        }
        if is_post && Call::is_stream(path) {
            return Self::KserveStream;
        }
        (is_post
            .then(|| Call::of_path(path))
            .flatten()
            .map(Self::Kserve))
        .or_else(|| routes.declared(method.as_str(), path).map(Self::Api))
        .unwrap_or(Self::Other)
    }

    pub(super) fn api(&self) -> Option<&Api> {
        match self {
            Self::Api(endpoint) => Some(&endpoint.api),
            _ => None,
        }
    }

    /// Whether the bodies are read, because the request may be an inference.
    pub(super) fn is_read(&self) -> bool {
        !matches!(self, Self::Other)
    }

    /// Whether the path matches a protocol's route, other than a fallback.
    fn is_matched(&self) -> bool {
        match self {
            Self::Api(endpoint) => endpoint.claim != Claim::Fallback,
            route => route.is_read(),
        }
    }

    /// Whether the request may be an application's own endpoint instead of an inference.
    pub(crate) fn may_be_other(&self) -> bool {
        match self {
            Self::Api(endpoint) => endpoint.claim != Claim::Exclusive,
            route => !route.is_read(),
        }
    }

    /// Whether its requests name a model, in their path or their body.
    pub(super) fn names_model(&self) -> bool {
        self.hides_model() || self.model(None).is_some()
    }

    /// Whether the model's name is in the request's body.
    pub(crate) fn hides_model(&self) -> bool {
        match self {
            Self::Api(endpoint) => {
                self.is_matched() && endpoint.model().is_none() && endpoint.api.declares_model()
            }
            route => matches!(route, Self::Kserve(Call::Grpc)),
        }
    }

    /// The most bytes of one text of content in an outline, if its reader is given any.
    pub(super) fn content_limit(&self, detail: Detail) -> Option<usize> {
        detail
            .content_limit
            .filter(|_| self.api().is_some_and(Api::takes_content))
    }

    /// The model that is asked for, as far as the path and `body` tell.
    pub(crate) fn model(&self, body: Option<&RequestBody>) -> Option<String> {
        match self {
            Self::Api(endpoint) => endpoint.model().map(String::from).or_else(|| body?.model()),
            Self::Kserve(Call::Http { model, .. }) => Some(model.clone()),
            Self::Kserve(Call::Grpc) => body?.model(),
            Self::KserveStream | Self::Other => None,
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn a_models_name_comes_out_of_its_path_under_any_prefix(
            prefix in "(/[a-z0-9]{1,3}|/v2/models){0,3}",
            name in r"(\PC|/infer|/versions/|/v1/messages){1,6}",
            version in "(-1|[0-9]|v1)?",
            verb in "infer|generate|generate_stream",
            end in "/{0,2}(\\?a=/infer)?",
        ) {
            let encoded = percent_encoding::utf8_percent_encode(&name, percent_encoding::NON_ALPHANUMERIC);
            let versioned = if version.is_empty() { String::new() } else { format!("/versions/{version}") };
            let path = format!("{prefix}/v2/models/{encoded}{versioned}/{verb}{end}");
            let route = |method| {
                let request = http::Request::builder().method(method).uri(&path);
                Route::of(&request.body(()).unwrap().into_parts().0, &Routes::default())
            };
            let expected = Call::Http { model: name, version };
            prop_assert!(matches!(route(Method::POST), Route::Kserve(call) if call == expected));
            prop_assert!(!route(Method::GET).is_read());
        }
    }
}
