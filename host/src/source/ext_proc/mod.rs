//! An external processor for Envoy and the gateways that share its API: `spanloom ext-proc`.
//!
//! A gateway opens one gRPC stream for each HTTP request, and sends its parts as messages.
//!
//! | Module | Job |
//! |---|---|
//! | [`stream`] | The gRPC stream: messages in, replies out |
//! | [`frames`], [`messages`] | Their framing and their fields |
//! | [`session`] | What to reply, whatever becomes of the tracing |
//! | [`traced`] | The messages as one traced exchange |
//! | [`parked`] | Exchanges between the filter that sets their context and the one that observes them |

mod frames;
mod messages;
mod parked;
mod session;
mod stream;
mod traced;

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use http::{Request, Response};
use hyper::body::Incoming;
use tokio::net::TcpListener;

use self::parked::Parked;
use self::stream::Replies;
use crate::Host;
use crate::source::http::TraceLayer;
use crate::source::listen::health::{self, Readiness};
use crate::source::listen::{self, Runtimes, Tls, server};
use crate::support::budget::Budget;
use crate::support::throttle::Throttle;

const METHOD: &str = "/envoy.service.ext_proc.v3.ExternalProcessor/Process";
const MAX_ECHOED_BYTES: usize = 256 << 20;
const SWEEP_PERIOD: Duration = Duration::from_secs(1);

struct Processor {
    host: Host,
    layer: TraceLayer,
    parked: Parked,
    /// For the messages that are being gathered.
    body_budget: Arc<Budget>,
    /// The same in full duplex, where a message that we do not send back is lost to the request.
    echo_budget: Arc<Budget>,
    warnings: Throttle,
}

/// Why a request went on untraced.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Untraced {
    Disconnected,
    Full,
    Malformed,
    OutOfOrder,
    TooLarge,
    Unclaimed,
}

/// Serves until `stop` is ready, and then lets open streams finish for `ext_proc.drain_timeout`.
pub(crate) async fn serve(
    host: &Host,
    listener: TcpListener,
    tls: Option<Arc<Tls>>,
    runtimes: &Runtimes,
    stop: impl Future<Output = ()>,
) {
    let settings = &host.config().ext_proc;
    if listen::is_beyond_loopback(&listener) && settings.tls.client_ca_file.is_none() {
        log::warn!(
            "the processor is not on loopback, and traces for anyone who reaches it; set \
             `ext_proc.tls.client_ca_file`"
        );
    }
    let options = server::Options {
        // In full duplex, a stream waits for the client that its body goes to.
        bodies_may_stall: true,
        runtimes: runtimes.handles(),
        ..server::Options::new(tls, settings.drain_timeout.0)
    };
    let (processor, (readiness, stop)) = (Processor::new(host), health::ready_until(stop));
    let shared = processor.clone();
    let service = tower::service_fn(move |request| {
        let response = shared.clone().respond(request, readiness.clone());
        async { Ok::<_, Infallible>(response.await) }
    });
    let sweep = async {
        loop {
            tokio::time::sleep(SWEEP_PERIOD).await;
            processor.give_up_parked(parked::PATIENCE);
        }
    };
    tokio::select! {
        _ = server::serve(listener, service, stop, options) => {}
        () = sweep => {}
    }
    processor.give_up_parked(Duration::ZERO);
}

impl Processor {
    fn new(host: &Host) -> Arc<Self> {
        let [body_budget, _] = host.body_budgets();
        Arc::new(Self {
            body_budget,
            echo_budget: Budget::new(MAX_ECHOED_BYTES),
            host: host.clone(),
            layer: TraceLayer::new(host),
            parked: Parked::default(),
            warnings: Throttle::new(1),
        })
    }

    async fn respond(
        self: Arc<Self>,
        request: Request<Incoming>,
        readiness: Readiness,
    ) -> Response<tonic::body::Body> {
        match request.uri().path() {
            METHOD => listen::grpc::response(Replies::new(&self, request)),
            path if health::has_path(path) => health::respond(request, readiness).await,
            _ => {
                tonic::Status::unimplemented("this is an external processor for Envoy").into_http()
            }
        }
    }

    fn give_up_parked(&self, older_than: Duration) {
        (0..self.parked.discard(older_than)).for_each(|_| self.count(Untraced::Unclaimed));
    }

    fn count(&self, untraced: Untraced) {
        let (reason, cause) = match untraced {
            Untraced::Disconnected => ("disconnected", "the connection to the gateway was lost"),
            Untraced::Full => ("full", "there was no room for it"),
            Untraced::Malformed => (
                "malformed",
                "a message was not one of the external processing API",
            ),
            Untraced::OutOfOrder => (
                "out_of_order",
                "a message came out of order; have the gateway send the headers of requests and of responses",
            ),
            Untraced::TooLarge => ("too_large", "a message was far over `http.max_body_size`"),
            Untraced::Unclaimed => (
                "unclaimed",
                "its context was set, and no observing filter came with that; our reply was late, or the two filters reach different processes",
            ),
        };
        self.host.count_untraced_stream(reason);
        (self.warnings).warn(format_args!(
            "a stream of the gateway could not be followed: {cause}"
        ));
    }
}
