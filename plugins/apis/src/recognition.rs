//! Decides which API's format an exchange has, if any.

use spanloom_plugin::api::{Claim, Event, Exchange, NonJson};

use crate::api::{Api, Route};
use crate::response::Response;
use crate::usage::Usage;
use crate::{error, forms, headers};

/// An event's role in an API's response.
#[derive(PartialEq)]
pub(crate) enum Role {
    Body,
    Error,
    /// An event that a gateway or an application inserted into the API's stream.
    Foreign,
}

pub(crate) fn role(api: &Api, event: &Event<'_>, exchange: &Exchange<'_>) -> Role {
    let body = event.json();
    let name = event.name();
    // An API's own events have no name, or are named for their type.
    let is_own = matches!(name, "" | "message")
        || body.any(&["choices", "error"]).exists()
        || body.any(&["type", "event_type"]).string() == name
        || forms::bedrock::EVENT_NAMES.contains(&name);
    let is_refusal = exchange.status.is_some_and(|status| status >= 400);
    if event.is_error() || (is_own && (is_refusal || error::is_error(body))) {
        Role::Error
    } else if is_own && (body.is_object() || api.non_json == NonJson::Text) {
        Role::Body
    } else {
        Role::Foreign
    }
}

/// The API whose format the exchange has, if any. `routed` is the API whose route matched the path.
pub(crate) fn form_of(
    routed: &'static Api,
    route: Option<&Route>,
    exchange: &Exchange<'_>,
) -> Option<&'static Api> {
    let claim = route.map_or(Claim::Exclusive, |route| route.claim);
    if claim == Claim::Exclusive && routed.alternatives.is_empty() {
        return Some(routed);
    }
    let has_response_of = |api: &&Api| {
        exchange.response.events().iter().any(|event| {
            let body = event.json();
            (api.is_response)(body)
                && (role(api, event, exchange) == Role::Body || body.is("object", "response"))
        })
    };
    if let Some(api) = routed.forms().find(has_response_of) {
        return Some(api);
    }
    let request = exchange.request.json();
    let by_request = || routed.forms().find(|api| (api.is_request)(request));
    if claim == Claim::Exclusive || headers::usage(&exchange.response) != Usage::default() {
        by_request().or(Some(routed))
    } else if route.is_some_and(|route| route.is_poll) {
        None
    } else if has_other_form(routed, exchange) {
        Some(&forms::any::API).filter(has_response_of)
    } else {
        by_request().filter(|_| claim == Claim::Shared)
    }
}

/// Given a response that did not match the API's format, whether that proves it belongs to something else. An
/// error, audio, a transcript, an empty stream or an unread body proves nothing.
fn has_other_form(api: &Api, exchange: &Exchange<'_>) -> bool {
    let response = &exchange.response;
    let has = |wanted| (response.events().iter()).any(|event| role(api, event, exchange) == wanted);
    let is_empty_stream = response.is_stream()
        && response.events().is_empty()
        && response.problem() != Some("malformed");
    let was_read = match response.problem() {
        None => api.non_json != NonJson::Binary || response.is_stream() || has(Role::Body),
        Some("incomplete") => response.is_stream(),
        Some(problem) => problem == "malformed",
    };
    exchange
        .status
        .is_some_and(|status| (200..300).contains(&status))
        && was_read
        && !is_empty_stream
        && api.non_json != NonJson::Text
        && (has(Role::Body) || !has(Role::Error))
}

/// Whether a response on a path that no API claims is a call that used tokens. If the path contains the
/// response's id, the request fetched a stored response, whose usage was counted when it was created.
pub(crate) fn is_new_usage(response: &Response<'_>, exchange: &Exchange<'_>) -> bool {
    let is_in_path = |id: &str| exchange.path.split('/').any(|segment| segment == id);
    response.usage() != Usage::default() && !response.id.as_deref().is_some_and(is_in_path)
}
