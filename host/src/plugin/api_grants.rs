//! Validates the APIs that a reader declares, and removes the headers and fields that it is not granted.

use super::bindings::exchanges::{Api, Field, Socket, Take};
use super::context::PluginContext;
use crate::codec::json::Pointer;
use crate::model::{Grant, Part};
use crate::support::text;

const MAX_APIS: usize = 64;
const MAX_ROUTES: usize = 64;
const MAX_HEADERS: usize = 64;
const MAX_FIELDS: usize = 1024;
const MAX_SEGMENTS: usize = 16;
const MAX_SOCKET_NAMES: usize = 64;
const MAX_MARKERS: usize = 8;
const MAX_MARKER_BYTES: usize = 32;

/// Validates `apis` and restricts them to the plugin's grants. Returns one warning for each setting that
/// lacks a grant.
pub(super) fn settle(apis: &mut [Api], context: &PluginContext) -> Result<Vec<String>, String> {
    if apis.len() > MAX_APIS {
        return Err(format!(
            "it declares {} APIs, and the limit is {MAX_APIS}",
            apis.len()
        ));
    }
    let mut missing = Vec::new();
    for api in apis {
        let outcome = check(api).and_then(|()| restrict(api, context, &mut missing));
        outcome.map_err(|problem| {
            format!(
                "in its API `{}`, {problem}; correct the plugin",
                text::printable(&api.name)
            )
        })?;
    }
    missing.sort();
    missing.dedup();
    let warning = |grants: &[Grant]| {
        let names = Vec::from_iter(grants.iter().map(|grant| text::printable(&grant.name)));
        let setting = grants[0].part.setting();
        format!(
            "it cannot read all that it declares; add {names:?} to `plugins.{}.{setting}` if it may have that",
            context.name
        )
    };
    Ok(missing
        .chunk_by(|a, b| a.part == b.part)
        .map(warning)
        .collect())
}

fn check(api: &Api) -> Result<(), String> {
    let is_in_name = |byte: u8| byte.is_ascii_lowercase() || byte.is_ascii_digit() || byte == b'_';
    if !(1..=64).contains(&api.name.len())
        || !api.name.bytes().all(is_in_name)
        || api.name == "none"
    {
        return Err(
            "the name must have up to 64 lower-case letters, digits and `_`, and not be `none`"
                .into(),
        );
    }
    for (what, count, limit) in [
        ("routes", api.routes.len(), MAX_ROUTES),
        (
            "headers",
            api.request_headers.len() + api.response_headers.len(),
            MAX_HEADERS,
        ),
        ("fields", api.request.len() + api.response.len(), MAX_FIELDS),
        (
            "paths, keys and types of a WebSocket",
            api.socket.as_ref().map_or(0, names_in),
            MAX_SOCKET_NAMES,
        ),
        ("markers", api.markers.len(), MAX_MARKERS),
        (
            "bytes in a marker",
            api.markers.iter().map(String::len).max().unwrap_or(0),
            MAX_MARKER_BYTES,
        ),
    ] {
        if count > limit {
            return Err(format!(
                "there are {count} {what}, and the limit is {limit}"
            ));
        }
    }
    for route in &api.routes {
        let is_path = route.path.is_empty() || route.path.starts_with('/');
        let is_method =
            !route.method.is_empty() && route.method.bytes().all(|byte| byte.is_ascii_uppercase());
        if !is_path || !is_method {
            let route = text::printable(&format!("{} {}", route.method, route.path));
            return Err(format!("`{route}` is not a route, such as `POST /v1/ask`"));
        }
    }
    let fields = api.request.iter().chain(&api.response);
    let of_socket =
        (api.socket.iter()).flat_map(|own| own.keys.iter().chain([&own.kind]).chain(&own.model));
    let mut pointers = fields
        .map(|field| &field.pointer)
        .chain(&api.model)
        .chain(of_socket);
    let is_wrong = |pointer: &&String| {
        !(pointer.is_empty() || pointer.starts_with('/'))
            || pointer.matches('/').count() > MAX_SEGMENTS
    };
    match pointers.find(is_wrong) {
        Some(pointer) => Err(format!(
            "`{}` is not a JSON pointer of up to {MAX_SEGMENTS} segments, such as `/usage/input_tokens`",
            text::printable(pointer)
        )),
        None => Ok(()),
    }
}

fn names_in(socket: &Socket) -> usize {
    let Socket {
        paths,
        keys,
        requests,
        starts,
        ends,
        refusals,
        cues,
        ..
    } = socket;
    [paths, keys, requests, starts, ends, refusals, cues]
        .into_iter()
        .map(Vec::len)
        .sum()
}

/// Removes or downgrades what the plugin is not granted, and lists it in `missing`. Built-ins are granted
/// everything that they declare.
fn restrict(
    api: &mut Api,
    context: &PluginContext,
    missing: &mut Vec<Grant>,
) -> Result<(), String> {
    let is_builtin = context.path.is_none();
    for (part, names) in [
        (Part::RequestHeader, &mut api.request_headers),
        (Part::ResponseHeader, &mut api.response_headers),
    ] {
        for name in std::mem::take(names) {
            let grant = Grant::new(part, &name)?;
            if is_builtin || context.grants.contains(&grant) {
                names.push(grant.name);
            } else {
                missing.push(grant);
            }
        }
    }
    for (part, fields) in [
        (Part::RequestField, &mut api.request),
        (Part::ResponseField, &mut api.response),
    ] {
        for field in fields.iter_mut().filter(|_| !is_builtin) {
            let Some(lesser) = without_grant(field) else {
                continue;
            };
            let grant = Grant::new(part, &field.pointer)?;
            if !context.content && !context.grants.contains(&grant) {
                field.take = lesser;
                missing.push(grant);
            }
        }
    }
    Ok(())
}

/// How a field is read without a grant, or `None` if it needs no grant. Content fields need none, because
/// outlines hold content only if the plugin is granted content.
fn without_grant(field: &Field) -> Option<Take> {
    // The numbers in a list may be a prompt's tokens, or a vector.
    let is_element = Pointer::pattern(&field.pointer).ends_in_element();
    match field.take {
        Take::Number | Take::Scalar | Take::Latest | Take::Sum | Take::Choice if is_element => {
            Some(Take::Shape)
        }
        Take::Scalar => Some(Take::Number),
        Take::Json => Some(Take::Shape),
        _ => None,
    }
}
