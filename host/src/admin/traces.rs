//! `GET /traces`: the report of the recent traces.

use std::net::IpAddr;

use http::header::{
    CACHE_CONTROL, CONTENT_SECURITY_POLICY, ETAG, HOST, HeaderValue, IF_NONE_MATCH,
};
use http::uri::Authority;
use http::{Method, Response, StatusCode, request};

use super::http::{off_runtime, with_body};
use super::settings::Refusal;
use super::{Access, Admin, AdminBody};
use crate::host::report::Page;

pub(super) const PATH: &str = "/traces";

pub(super) async fn respond(
    admin: &Admin,
    head: &request::Parts,
) -> Result<Response<AdminBody>, Refusal> {
    admit(admin, head)?;
    if !matches!(head.method, Method::GET | Method::HEAD) {
        return Err(Refusal(StatusCode::METHOD_NOT_ALLOWED, "use GET".into()));
    }
    let recent = admin.host.recent_traces();
    if !recent.is_on() {
        let message = "the host keeps no recent traces, since `recent.enabled` is false";
        return Err(Refusal(StatusCode::NOT_FOUND, message.into()));
    }
    let version = format!("\"{:x}-{}\"", admin.run_id, recent.version());
    let mut response = if (head.headers.get(IF_NONE_MATCH)).is_some_and(|known| *known == version) {
        with_body(StatusCode::NOT_MODIFIED, "text/html", String::new())
    } else {
        let host = admin.host.clone();
        let page = off_runtime(&admin.reporting, move || host.recent_report(Page::Live)).await?;
        let page =
            page.map_err(|error| Refusal(StatusCode::INTERNAL_SERVER_ERROR, error.to_string()))?;
        with_body(StatusCode::OK, "text/html; charset=utf-8", page)
    };
    let headers = response.headers_mut();
    headers.extend(HeaderValue::try_from(version).map(|version| (ETAG, version)));
    headers.insert(CACHE_CONTROL, HeaderValue::from_static("no-store"));
    // The page's own policy cannot say this.
    let no_frames = HeaderValue::from_static("frame-ancestors 'none'");
    headers.insert(CONTENT_SECURITY_POLICY, no_frames);
    Ok(response)
}

fn admit(admin: &Admin, head: &request::Parts) -> Result<(), Refusal> {
    let (status, message) = match &*admin.access {
        Access::Token(token)
            if token.is_in(&head.headers) || token.is_password_in(&head.headers) =>
        {
            return Ok(());
        }
        Access::Token(_) => (
            StatusCode::UNAUTHORIZED,
            "give the admin token as the password, or as `Authorization: Bearer TOKEN`",
        ),
        Access::Nobody => (
            StatusCode::FORBIDDEN,
            "the traces need a token here; set `admin.token_env`",
        ),
        Access::Loopback if !names_loopback(head) => (
            StatusCode::FORBIDDEN,
            "ask for the traces at localhost or 127.0.0.1, or set `admin.token_env`",
        ),
        Access::Loopback | Access::Anyone => return Ok(()),
    };
    Err(Refusal(status, message.into()))
}

/// A web site can point its own name at loopback, and could then read the page as its own.
fn names_loopback(head: &request::Parts) -> bool {
    let in_header = || Authority::try_from(head.headers.get(HOST)?.as_bytes()).ok();
    (head.uri.authority().cloned().or_else(in_header)).is_some_and(|authority| {
        let host = authority.host();
        let address = host.trim_matches(['[', ']']).parse::<IpAddr>();
        host.eq_ignore_ascii_case("localhost") || address.is_ok_and(|address| address.is_loopback())
    })
}
