//! Handles requests in OTLP's three protocols. They differ only in framing, so they share one code path.

use std::convert::Infallible;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use http::{HeaderMap, Method, Request, Response, StatusCode};
use hyper::body::Incoming;
use tokio::sync::Semaphore;
use tower_service::Service;

use super::body::{self, Body};
use super::gatherer::{Gatherer, NotAccepted};
use super::reply::{Protocol, Refusal, Rejected};
use crate::Host;
use crate::codec::otlp::{self, DecodeError, GRPC_PATH, Received};
use crate::config::OtherSignals;
use crate::output::relay::{NotRelayed, Relay, Relayed, Signal};
use crate::pipeline::gather::SPAN_OVERHEAD;
use crate::source::listen::Token;
use crate::source::listen::health::{self, Readiness};
use crate::support::budget::Budget;
use crate::support::text;
use crate::support::throttle::Throttle;

const HTTP_PATH: &str = "/v1/traces";
const MAX_REQUESTS: usize = 256;
/// Limits concurrent metrics and logs requests, each of which holds a connection to the output's receiver.
const MAX_OTHER_REQUESTS: usize = 64;
/// Limits concurrent decodes. Each may hold, outside the budget, a decompressed body and one refused span.
const MAX_DECODING: usize = 2;

pub(super) struct Receiver(Arc<Shared>);

/// The service for one listener: the shared receiver and that listener's readiness.
#[derive(Clone)]
pub(super) struct Listening(Arc<Shared>, Readiness);

struct Shared {
    host: Host,
    gatherer: Arc<Gatherer>,
    token: Option<Token>,
    other_signals: [(Signal, Option<Relay>); 2],
    other_requests: Semaphore,
    /// The memory budget for trace request bodies, from reading until decoding ends.
    bodies: Arc<Budget>,
    /// A separate budget for metrics and logs, so that a slow receiver of those cannot starve traces.
    other_bodies: Arc<Budget>,
    requests: Semaphore,
    decoding: Arc<Semaphore>,
    warnings: Throttle,
}

impl Receiver {
    pub(super) fn new(host: &Host, gatherer: Arc<Gatherer>, token: Option<Token>) -> Self {
        let settings = &host.config().collect;
        let two_requests = settings.max_request_size.0.saturating_mul(2);
        Self(Arc::new(Shared {
            host: host.clone(),
            gatherer,
            token,
            other_signals: Signal::RELAYED
                .map(|signal| (signal, Relay::to_first_output(host.config(), signal))),
            other_requests: Semaphore::new(MAX_OTHER_REQUESTS),
            bodies: Budget::new(two_requests.max(settings.max_size.0 / 4)),
            other_bodies: Budget::new(two_requests),
            requests: Semaphore::new(MAX_REQUESTS),
            decoding: Arc::new(Semaphore::new(MAX_DECODING)),
            warnings: Throttle::new(3),
        }))
    }

    pub(super) fn has_token(&self) -> bool {
        self.0.token.is_some()
    }

    pub(super) fn with(&self, readiness: Readiness) -> Listening {
        Listening(self.0.clone(), readiness)
    }
}

impl Service<Request<Incoming>> for Listening {
    type Response = Response<tonic::body::Body>;
    type Error = Infallible;
    type Future = Pin<Box<dyn Future<Output = Result<Self::Response, Infallible>> + Send>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Infallible>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: Request<Incoming>) -> Self::Future {
        if health::has_path(request.uri().path()) {
            let response = health::respond(request, self.1.clone());
            return Box::pin(async { Ok(response.await) });
        }
        let (shared, protocol) = (self.0.clone(), Protocol::of(request.headers()));
        Box::pin(async move {
            let result = shared.receive(request, protocol).await;
            if let Err(refusal) = &result {
                shared
                    .host
                    .collect_counters()
                    .refused
                    .increment(refusal.reason());
                shared.warnings.warn(format_args!(
                    "an export was refused ({}): {}",
                    refusal.status,
                    text::printable(&refusal.message)
                ));
            }
            Ok(protocol.unwrap_or(Protocol::Json).reply(result))
        })
    }
}

impl Shared {
    async fn receive(
        self: &Arc<Self>,
        request: Request<Incoming>,
        protocol: Option<Protocol>,
    ) -> Result<Rejected, Refusal> {
        let (head, body) = request.into_parts();
        if self
            .token
            .as_ref()
            .is_some_and(|token| !token.is_in(&head.headers))
        {
            body::discard(body);
            let message = "send the collector's token as `Authorization: Bearer TOKEN`";
            return Err(Refusal::new(StatusCode::UNAUTHORIZED, message));
        }
        let is_at = |grpc, http| {
            head.uri.path().trim_end_matches('/')
                == if protocol == Some(Protocol::Grpc) {
                    grpc
                } else {
                    http
                }
        };
        let other_signal = (self.other_signals.iter())
            .find(|(signal, _)| is_at(signal.grpc_path, signal.http_path));
        if other_signal.is_none() && !is_at(GRPC_PATH, HTTP_PATH) {
            let message = format!("traces are received at {HTTP_PATH} or over gRPC");
            return Err(Refusal::new(StatusCode::NOT_FOUND, message));
        }
        if head.method != Method::POST {
            return Err(Refusal::new(StatusCode::METHOD_NOT_ALLOWED, "use POST"));
        }
        let Some(protocol) = protocol else {
            let message = "the content type must be application/x-protobuf or application/json";
            return Err(Refusal::new(StatusCode::UNSUPPORTED_MEDIA_TYPE, message));
        };

        let max_bytes = self.host.config().collect.max_request_size.0;
        if let Some(signal) = other_signal {
            let passed_on = async {
                let body = Body::read(body, &self.other_bodies, max_bytes).await?;
                self.pass_on(signal, &head.headers, &body, protocol).await
            };
            return passed_on
                .await
                .map(|()| None)
                .map_err(Refusal::of_other_signal);
        }
        let _open = self.requests.try_acquire().map_err(|_| Refusal::full())?;
        let body = Body::read(body, &self.bodies, max_bytes).await?;
        let (permit, shared) = (self.decoding.clone().acquire_owned().await, self.clone());
        let decoded = tokio::task::spawn_blocking(move || {
            // This task keeps running if the sender disconnects, so it owns the permit and the body's lease.
            let _permit = permit;
            let accept = || shared.accept(&head.headers, &body, protocol);
            shared.host.tracer().0.intake.contain(accept)
        });
        let bug = || Refusal::new(StatusCode::INTERNAL_SERVER_ERROR, "the request met a bug");
        let decoded = decoded.await.map_err(|_| Refusal::full())?;
        decoded.unwrap_or_else(|| Err(bug()))
    }

    async fn pass_on(
        &self,
        (signal, relay): &(Signal, Option<Relay>),
        headers: &HeaderMap,
        body: &Body,
        protocol: Protocol,
    ) -> Result<(), Refusal> {
        if self.host.config().collect.other_signals == OtherSignals::Discard {
            return Ok(());
        }
        let fix = "or set `collect.other_signals = \"discard\"`";
        if signal.may_have_content && self.host.guards_content() {
            let message = format!(
                "logs may hold prompts, and no plugin can redact them; send them elsewhere, {fix}"
            );
            return Err(Refusal::new(StatusCode::NOT_FOUND, message));
        }
        let Some(relay) = relay else {
            let message = format!(
                "no output can take {}; add an OTLP output, {fix}",
                signal.http_path
            );
            return Err(Refusal::new(StatusCode::NOT_FOUND, message));
        };
        let _open = (self.other_requests.try_acquire()).map_err(|_| Refusal::full())?;
        let (bytes, encoding) = body.unframe(protocol, headers)?;
        let is_json = protocol == Protocol::Json;
        let sent = relay
            .send(Relayed {
                bytes,
                encoding,
                is_json,
            })
            .await;
        sent.map_err(
            |NotRelayed {
                 is_retryable,
                 cause,
             }| {
                let status = match is_retryable {
                    true => StatusCode::SERVICE_UNAVAILABLE,
                    false => StatusCode::NOT_IMPLEMENTED,
                };
                Refusal::new(
                    status,
                    format!(
                        "{} could not be passed on: {cause}; mend that, {fix}",
                        signal.http_path
                    ),
                )
            },
        )
    }

    fn accept(
        &self,
        headers: &HeaderMap,
        body: &Body,
        protocol: Protocol,
    ) -> Result<Rejected, Refusal> {
        if !self.gatherer.wait_for_replay() {
            let message = "the collector is replaying its journal; try again";
            return Err(Refusal::new(StatusCode::SERVICE_UNAVAILABLE, message));
        }
        let (bytes, counters) = (
            body.unpack(protocol, headers)?,
            self.host.collect_counters(),
        );
        let received = Received::new(&counters.budget, SPAN_OVERHEAD);
        let decoded = match protocol {
            Protocol::Json => otlp::read_json(&bytes, received),
            Protocol::Protobuf | Protocol::Grpc => otlp::read_protobuf(&bytes, received),
        };
        let mut received = decoded.map_err(|error| match error {
            DecodeError::Malformed(problem) => malformed(&problem, &bytes, protocol),
            DecodeError::TooLarge => Refusal::too_large("collect.max_size", counters.budget.max()),
            DecodeError::Full => {
                self.gatherer.note_pressure();
                Refusal::full()
            }
        })?;
        let rejected = received.rejected.take();
        (self.gatherer.add(received)).map_err(|why| match why {
            NotAccepted::Closed => Refusal::full(),
            NotAccepted::Journal(error) => Refusal::new(
                StatusCode::SERVICE_UNAVAILABLE,
                format!(
                    "the collector cannot write to its journal in `state.dir`: {error}; try again"
                ),
            ),
        })?;
        if let Some((count, reason)) = &rejected {
            counters.rejected_spans.add(*count);
            let reason = text::printable(reason);
            (self.warnings).warn(format_args!(
                "{count} spans of an export were rejected: {reason}"
            ));
        }
        Ok(rejected)
    }
}

fn malformed(problem: &str, body: &[u8], protocol: Protocol) -> Refusal {
    let problem = text::head(problem, 512);
    let announced = match protocol {
        Protocol::Json => "OTLP/JSON",
        Protocol::Protobuf | Protocol::Grpc => "protobuf",
    };
    match otlp::other_formats::name_of(body).filter(|&name| name != announced) {
        Some(name) => Refusal::malformed(format!(
            "{problem}; it is {name}, and its headers announce traces in {announced}"
        )),
        None => Refusal::malformed(problem),
    }
}
