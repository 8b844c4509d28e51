//! The admin routes over plain HTTP.

use std::sync::Arc;

use bytes::Bytes;
use http::header::{CONTENT_TYPE, HeaderValue, WWW_AUTHENTICATE};
use http::{Method, Request, Response, StatusCode};
use http_body::Body;
use http_body_util::{BodyExt, Full, Limited};
use serde_json::{Value, json};
use tokio::sync::{Mutex, oneshot};

use super::settings::{self, KEYS, Refusal, Setting};
use super::{Admin, AdminBody, BoxError, MAX_REQUEST_BYTES, traces};
use crate::support::thread;

const JSON: &str = "application/json";

pub(super) async fn respond<B: Body<Data = Bytes, Error: Into<BoxError>>>(
    admin: &Admin,
    request: Request<B>,
) -> Response<AdminBody> {
    let is_for_browser = request.uri().path() == traces::PATH;
    let response = if is_for_browser {
        let (head, _) = request.into_parts();
        traces::respond(admin, &head).await
    } else {
        let routed = route(admin, request).await;
        routed.map(|(content_type, text)| with_body(StatusCode::OK, content_type, text))
    };
    response.unwrap_or_else(|Refusal(status, message)| {
        let mut response = with_body(status, JSON, json!({ "error": message }).to_string());
        if status == StatusCode::UNAUTHORIZED {
            // A browser asks its user for a password, and cannot ask for a bearer token.
            let scheme = if is_for_browser {
                "Basic realm=\"Spanloom\""
            } else {
                "Bearer"
            };
            (response.headers_mut()).insert(WWW_AUTHENTICATE, HeaderValue::from_static(scheme));
        }
        response
    })
}

pub(super) fn with_body(
    status: StatusCode,
    content_type: &'static str,
    text: String,
) -> Response<AdminBody> {
    let mut response = Response::new(AdminBody(tonic::body::Body::new(Full::<Bytes>::from(text))));
    *response.status_mut() = status;
    response
        .headers_mut()
        .insert(CONTENT_TYPE, HeaderValue::from_static(content_type));
    response
}

async fn route<B: Body<Data = Bytes, Error: Into<BoxError>>>(
    admin: &Admin,
    request: Request<B>,
) -> Result<(&'static str, String), Refusal> {
    let (head, body) = request.into_parts();
    let model = match head.uri.path() {
        "/healthz" => return Ok(("text/plain", "ok\n".into())),
        "/readyz" if admin.is_ready() => return Ok(("text/plain", "ok\n".into())),
        "/readyz" => {
            return Err(Refusal(
                StatusCode::SERVICE_UNAVAILABLE,
                "it is starting or stopping".into(),
            ));
        }
        "/metrics" => {
            let host = admin.host.clone();
            let page = off_runtime(&admin.scraping, move || host.prometheus_metrics()).await?;
            return Ok(("text/plain; version=0.0.4", page));
        }
        "/set_trace_level" => {
            return admin
                .admit(&head.headers)
                .and_then(|()| detail(admin, &head));
        }
        "/v2/trace/setting" => None,
        path => {
            let model = path
                .strip_prefix("/v2/models/")
                .and_then(|rest| rest.strip_suffix("/trace/setting"));
            // A name may have slashes, as Hugging Face's do. Settings have no versions.
            let model = model
                .filter(|model| !model.is_empty() && !model.contains("/versions/"))
                .ok_or_else(|| {
                    let routes =
                        "/v2/trace/setting, /v2/models/NAME/trace/setting, /set_trace_level, /healthz, /readyz, /metrics and /traces";
                    Refusal(
                        StatusCode::NOT_FOUND,
                        format!("no such route; there are {routes}"),
                    )
                })?;
            Some(percent_encoding::percent_decode_str(model).decode_utf8_lossy())
        }
    };
    admin.admit(&head.headers)?;
    let changes = match head.method {
        Method::GET => None,
        Method::POST => {
            let body = Limited::new(body, MAX_REQUEST_BYTES)
                .collect()
                .await
                .map_err(|_| {
                    Refusal(
                        StatusCode::PAYLOAD_TOO_LARGE,
                        "the body was cut short or is over 64 KiB".into(),
                    )
                })?;
            Some(changes(&body.to_bytes()).map_err(Refusal::bad)?)
        }
        _ => {
            return Err(Refusal(
                StatusCode::METHOD_NOT_ALLOWED,
                "use GET or POST".into(),
            ));
        }
    };
    // Written by hand, since Triton's response repeats the key `resource`.
    let members = settings::exchange(&admin.host, model.as_deref(), changes)?
        .into_iter()
        .map(|(key, values)| match key {
            "trace_level" => format!("\"{key}\":{}", json!(values)),
            _ => format!("\"{key}\":{}", json!(values.concat())),
        });
    Ok((
        JSON,
        format!("{{{}}}", members.collect::<Vec<_>>().join(",")),
    ))
}

/// A page can have tens of megabytes, and this runtime may be the one that carries inference. So a
/// thread of its own writes it, one page at a time.
pub(super) async fn off_runtime<T: Send + 'static>(
    turns: &Arc<Mutex<()>>,
    write_page: impl FnOnce() -> T + Send + 'static,
) -> Result<T, Refusal> {
    let turn = turns.clone().lock_owned().await;
    let (done, page) = oneshot::channel();
    // If the thread cannot start, the sender is dropped.
    _ = thread::spawn("scrape", move || {
        _ = done.send(write_page());
        drop(turn);
    });
    page.await.map_err(|_| {
        let message = "the page could not be made; ask again";
        Refusal(StatusCode::SERVICE_UNAVAILABLE, message.into())
    })
}

/// SGLang's route, which takes GET as well as POST. Without `level` it only reads.
fn detail(admin: &Admin, head: &http::request::Parts) -> Result<(&'static str, String), Refusal> {
    if !matches!(head.method, Method::GET | Method::POST) {
        return Err(Refusal(
            StatusCode::METHOD_NOT_ALLOWED,
            "use GET or POST".into(),
        ));
    }
    if let Some(query) = head.uri.query() {
        let level = query
            .strip_prefix("level=")
            .and_then(|level| level.parse().ok());
        admin.host.set_detail(
            level.ok_or_else(|| Refusal::bad("write `?level=N`, with N from 0 to 255".into()))?,
        );
    }
    Ok((JSON, json!({ "level": admin.host.detail() }).to_string()))
}

fn changes(body: &[u8]) -> Result<Vec<Setting>, String> {
    let body: Value =
        serde_json::from_str(&encoding_rs::UTF_8.decode(body).0).map_err(|error| {
            format!(
                "the body is not JSON: {error}; send an object such as {{\"trace_rate\":\"100\"}}"
            )
        })?;
    let mut changes = Vec::new();
    for key in KEYS {
        let values = match (key, body.get(key)) {
            (_, None) => continue,
            ("trace_level", Some(Value::Array(levels))) if levels.is_empty() => continue,
            (_, Some(Value::Null)) | ("trace_file", _) => Vec::new(),
            ("trace_level", Some(levels)) => serde_json::from_value(levels.clone()).or(Err(
                "trace_level must be null or a list of strings, such as [\"TIMESTAMPS\"]",
            ))?,
            (_, Some(Value::String(text))) => vec![text.clone()],
            _ => {
                return Err(format!(
                    "{key} must be null or a number in a string, such as \"100\""
                ));
            }
        };
        changes.push((key, values));
    }
    Ok(changes)
}
