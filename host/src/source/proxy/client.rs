//! Sends one request to the upstream, and retries only if the request provably was not processed.

use std::sync::Arc;
use std::time::Duration;

use http::header::{CONTENT_LENGTH, CONTENT_TYPE, HOST, HeaderValue, TRANSFER_ENCODING};
use http::{Method, Request, Response, Uri, Version, request};
use http_body::Body;

use super::SendError;
use super::body::Relayed;
use super::connect::{Connector, Protocol};
use super::pool::{Checkout, Pool, Sharing};
use super::replay::{Attempt, Replay};
use crate::config;
use crate::support::{text, url};

const MAX_ATTEMPTS: u32 = 10;
/// The backoff step. The first retry is immediate, and each later one waits this much longer than the last.
const PAUSE_STEP: Duration = Duration::from_millis(10);
/// How long a connection stays unused after an event stream. llama.cpp closes it without sending
/// `Connection: close`, and late on a busy machine. A request sent in between would fail.
const PROBATION_AFTER_STREAM: Duration = Duration::from_secs(1);

pub(super) struct Client {
    pub(super) pool: Arc<Pool>,
    host: HeaderValue,
}

/// A request's requirements for its upstream connection.
#[derive(Clone, Copy)]
pub(super) struct Needs {
    pub(super) protocol: Protocol,
    pub(super) sharing: Sharing,
    pub(super) is_grpc: bool,
}

/// Why a request got no response. Each variant holds the error message.
pub(super) enum Failure {
    Unreachable(String),
    NoResponse(String),
}

impl Client {
    pub(super) fn new(upstream: &Uri, settings: &config::Proxy) -> Result<Self, String> {
        let authority = upstream
            .authority()
            .map_or("", |authority| authority.as_str());
        let usual_port = if url::is_https(upstream) {
            ":443"
        } else {
            ":80"
        };
        let host = authority.strip_suffix(usual_port).unwrap_or(authority);
        Ok(Self {
            pool: Pool::new(Connector::new(upstream, settings)?, settings.idle_timeout.0),
            host: host.parse().or(Err("its host cannot stand in a header"))?,
        })
    }

    /// `head` must have an absolute URI and no `Host` header.
    pub(super) async fn send(
        &self,
        head: &request::Parts,
        body: &Replay,
        needs: Needs,
    ) -> Result<Response<Relayed>, Failure> {
        let mut cause = String::new();
        for number in 0..MAX_ATTEMPTS {
            if body.has_failed() {
                break;
            }
            let Some(body) = body.attempt() else {
                cause += "; the request was not processed, and `proxy.max_replay_size` had no room to keep it";
                break;
            };
            if number >= 2 {
                tokio::time::sleep(PAUSE_STEP * (number - 1)).await;
            }
            let checkout = self
                .pool
                .checkout(needs.protocol, needs.sharing, number > 0)
                .await;
            let request = Request::from_parts(head.clone(), body);
            let failure = match self
                .send_once(checkout.map_err(Failure::Unreachable)?, request, needs)
                .await
            {
                Ok(response) => return Ok(response),
                Err(failure) => failure,
            };
            cause = text::causes(&*failure.cause);
            if !failure.unprocessed {
                break;
            }
            log::debug!("a request that the upstream did not process is sent again: {cause}");
        }
        Err(Failure::NoResponse(cause))
    }

    async fn send_once(
        &self,
        checkout: Checkout,
        mut request: Request<Attempt>,
        needs: Needs,
    ) -> Result<Response<Relayed>, SendError> {
        match checkout {
            Checkout::Http1(mut connection) => {
                self.prepare_for_http1(&mut request);
                let response = connection.send(request).await?;
                // After an exception, uvicorn sends the error and then closes the connection without a
                // `Connection: close`. A request sent in between would be reset.
                let is_reusable = !response.status().is_server_error();
                let is_stream = (response.headers().get(CONTENT_TYPE))
                    .is_some_and(|value| value.as_bytes().starts_with(b"text/event-stream"));
                let probation = if is_stream {
                    PROBATION_AFTER_STREAM
                } else {
                    Duration::ZERO
                };
                let checkin = is_reusable.then(|| self.pool.checkin_later(connection, probation));
                Ok(response.map(|body| Relayed::http1(body, checkin)))
            }
            Checkout::Http2(connection, permit) => {
                *request.version_mut() = Version::HTTP_2;
                let sent = connection
                    .send(request, needs.is_grpc, permit.clone())
                    .await;
                if sent.as_ref().is_err_and(|failure| failure.unprocessed) {
                    permit.retire();
                }
                Ok(sent?.map(Relayed::http2))
            }
        }
    }

    fn prepare_for_http1(&self, request: &mut Request<Attempt>) {
        // hyper sends a GET body of unknown length only if `Transfer-Encoding` is set explicitly.
        if request.method() == Method::GET
            && !request.body().is_end_stream()
            && !request.headers().contains_key(CONTENT_LENGTH)
        {
            let chunked = HeaderValue::from_static("chunked");
            request.headers_mut().insert(TRANSFER_ENCODING, chunked);
        }
        request.headers_mut().insert(HOST, self.host.clone());
        *request.version_mut() = Version::HTTP_11;
        if let Some(path) = request.uri().path_and_query() {
            *request.uri_mut() = path.clone().into();
        }
    }
}
