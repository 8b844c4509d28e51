//! The gateway's routes. The layer records each request; the handler adds a span for each attempt.

use std::collections::HashMap;
use std::error::Error;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use axum::body::{Body, Bytes};
use axum::extract::{DefaultBodyLimit, State};
use axum::http::header::{ACCEPT, AUTHORIZATION, CONTENT_TYPE};
use axum::http::uri::{Authority, Scheme};
use axum::http::{HeaderMap, Request, StatusCode, Uri};
use axum::response::{IntoResponse, Response};
use axum::routing::post;
use axum::{Extension, Router};
use http_body_util::{BodyExt, Full};
use hyper_util::client::legacy::Client;
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::rt::TokioExecutor;
use serde_json::{Value, json};
use spanloom::admin::Admin;
use spanloom::http::TraceLayer;
use spanloom::{Host, Span, SpanHandle, SpanKind};

struct Gateway {
    models: HashMap<String, Replicas>,
    client: Client<HttpConnector, Full<Bytes>>,
}

struct Replicas {
    addresses: Vec<Authority>,
    turn: AtomicUsize,
}

/// Each of `models` is `MODEL=URL[,URL]...`.
pub(crate) fn app(host: &Host, models: &[String]) -> Result<Router, Box<dyn Error>> {
    let mut connector = HttpConnector::new();
    connector.set_nodelay(true);
    connector.set_connect_timeout(Some(Duration::from_secs(2)));
    let gateway = Gateway {
        models: (models.iter().map(|text| model(text))).collect::<Result<_, _>>()?,
        client: Client::builder(TokioExecutor::new()).build(connector),
    };
    Ok(Router::new()
        .route("/v1/{*api}", post(forward))
        .layer(DefaultBodyLimit::max(16 << 20))
        .layer(TraceLayer::new(host))
        .nest_service("/admin", Admin::new(host)?)
        .with_state(Arc::new(gateway)))
}

fn model(text: &str) -> Result<(String, Replicas), String> {
    let parsed = text.split_once('=').and_then(|(name, urls)| {
        let address = |url: &str| {
            url.strip_prefix("http://")?
                .trim_end_matches('/')
                .parse()
                .ok()
        };
        let addresses = urls.split(',').map(address).collect::<Option<_>>()?;
        let turn = AtomicUsize::new(0);
        Some((name.into(), Replicas { addresses, turn }))
    });
    parsed.ok_or(format!(
        "`{text}` is not MODEL=http://HOST:PORT[,http://HOST:PORT]..."
    ))
}

async fn forward(
    State(gateway): State<Arc<Gateway>>,
    Extension(request): Extension<SpanHandle>,
    uri: Uri,
    headers: HeaderMap,
    body: Bytes,
) -> Response {
    let json: Value = serde_json::from_slice(&body).unwrap_or_default();
    let Some(replicas) = json["model"]
        .as_str()
        .and_then(|name| gateway.models.get(name))
    else {
        return error(
            StatusCode::NOT_FOUND,
            "model_not_found",
            "no upstream has this model",
        );
    };
    let count = replicas.addresses.len();
    let first = replicas.turn.fetch_add(1, Relaxed) % count;
    for number in 0..count {
        let replica = &replicas.addresses[(first + number) % count];
        let attempt = request.child("attempt").kind(SpanKind::Client).start();
        // Facts are for plugins: ours turns these into attributes and the span's name.
        attempt.set_fact("gateway.attempt", number);
        attempt.set_fact("gateway.replica", replica.as_str());

        let mut outgoing = Request::new(Full::new(body.clone()));
        *outgoing.method_mut() = axum::http::Method::POST;
        *outgoing.uri_mut() = on(replica, &uri);
        for name in [ACCEPT, AUTHORIZATION, CONTENT_TYPE] {
            let value = headers.get(&name).cloned();
            outgoing
                .headers_mut()
                .extend(value.map(|value| (name, value)));
        }
        if let Some(context) = attempt.context() {
            spanloom::http::inject(context, outgoing.headers_mut());
        }
        match gateway.client.request(outgoing).await {
            Ok(response) => {
                let status = response.status();
                attempt.set_attribute("http.response.status_code", status.as_u16());
                if status.is_client_error() || status.is_server_error() {
                    attempt.record_error(status.as_str(), "the replica refused");
                }
                if !matches!(status.as_u16(), 429 | 502..=504) || number + 1 == count {
                    return relay(response.map(Body::new), attempt);
                }
            }
            Err(failure) => attempt.record_error("upstream_unreachable", &failure.to_string()),
        }
    }
    error(
        StatusCode::BAD_GATEWAY,
        "upstream_unreachable",
        "no replica responded",
    )
}

fn on(replica: &Authority, asked: &Uri) -> Uri {
    let mut parts = asked.clone().into_parts();
    (parts.scheme, parts.authority) = (Some(Scheme::HTTP), Some(replica.clone()));
    Uri::from_parts(parts).unwrap_or_default()
}

/// The body owns the attempt's span, which so lasts as long as a stream does.
fn relay(mut response: Response, attempt: Span) -> Response {
    for hop_by_hop in ["connection", "keep-alive", "transfer-encoding"] {
        response.headers_mut().remove(hop_by_hop);
    }
    response.map(|body| {
        Body::new(body.map_err(move |error| {
            attempt.record_error("incomplete_response", "the response broke off");
            error
        }))
    })
}

fn error(status: StatusCode, code: &str, message: &str) -> Response {
    let body = json!({ "error": { "code": code, "message": message } });
    (
        status,
        [(CONTENT_TYPE, "application/json")],
        body.to_string(),
    )
        .into_response()
}
