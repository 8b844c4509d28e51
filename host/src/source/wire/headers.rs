//! W3C Trace Context in HTTP headers, and the headers that readers declare.

use http::header::AUTHORIZATION;
use http::{HeaderMap, HeaderName, HeaderValue, request};

use crate::SpanContext;
use crate::support::{credentials, text};

const TRACEPARENT: HeaderName = HeaderName::from_static("traceparent");
const TRACESTATE: HeaderName = HeaderName::from_static("tracestate");

const MAX_DECLARED_BYTES: usize = 4096;

/// The context in `traceparent` and `tracestate`, if there is one valid `traceparent`.
pub fn extract(headers: &HeaderMap) -> Option<SpanContext> {
    let mut parents = headers.get_all(TRACEPARENT).iter();
    let (Some(parent), None) = (parents.next(), parents.next()) else {
        return None;
    };
    SpanContext::parse(
        parent.to_str().ok()?,
        joined(headers, TRACESTATE.as_str()).as_deref(),
    )
}

/// Replaces `traceparent` and `tracestate` with this context's.
pub fn inject(context: &SpanContext, headers: &mut HeaderMap) {
    for (name, text) in [
        (TRACEPARENT, Some(&*context.traceparent())),
        (TRACESTATE, context.tracestate()),
    ] {
        match text.and_then(|text| HeaderValue::from_str(text).ok()) {
            Some(value) => headers.insert(name, value),
            None => headers.remove(name),
        };
    }
}

/// Whether `headers` have a `tracestate` that `context`, which came from them, has left out.
pub(super) fn has_invalid_state(context: &SpanContext, headers: &HeaderMap) -> bool {
    context.tracestate().is_none() && headers.contains_key(TRACESTATE)
}

/// Whether a request's AWS signature covers its trace context, which must then stay as it is.
pub(super) fn is_context_signed(head: &request::Parts) -> bool {
    let authorization = head
        .headers
        .get(AUTHORIZATION)
        .and_then(|value| value.to_str().ok());
    [authorization, head.uri.query()]
        .into_iter()
        .flatten()
        .any(|text| {
            let signed = text
                .split_once("SignedHeaders=")
                .and_then(|(_, rest)| rest.split([',', '&']).next());
            signed.is_some_and(|names| {
                [TRACEPARENT, TRACESTATE]
                    .iter()
                    .any(|name| names.contains(name.as_str()))
            })
        })
}

/// The index and value of each header in `names` that is present in `headers`.
pub(super) fn declared(names: &[String], headers: &HeaderMap) -> Vec<(usize, String)> {
    let found = |(position, name): (usize, &String)| {
        let value = unless_a_credential(headers, name)?;
        Some((position, text::head(&value, MAX_DECLARED_BYTES).into()))
    };
    names.iter().enumerate().filter_map(found).collect()
}

/// Like [`joined`], but a value that begins like a credential is redacted.
pub(super) fn unless_a_credential(headers: &HeaderMap, name: &str) -> Option<String> {
    let value = joined(headers, name)?;
    let is_credential = headers
        .get_all(name)
        .iter()
        .any(|value| credentials::has_scheme(value.as_bytes()));
    Some(if is_credential {
        credentials::REDACTED.into()
    } else {
        value
    })
}

/// All the values of a header, as HTTP combines them.
pub(super) fn joined(headers: &HeaderMap, name: &str) -> Option<String> {
    let values = headers
        .get_all(name)
        .iter()
        .map(|v| String::from_utf8_lossy(v.as_bytes()));
    values
        .map(String::from)
        .reduce(|all, value| all + ", " + &value)
}
