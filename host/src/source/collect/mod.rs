//! An OTLP receiver that feeds a host: what `spanloom collect` runs.
//!
//! It gathers the spans of each trace across requests and processes, so that plugins see them
//! together. Traces skip the rate and the count. If keep rules are set, only the traces that they
//! keep are exported.
//!
//! ```no_run
//! # async fn run() -> Result<(), Box<dyn std::error::Error>> {
//! let host = spanloom::Host::builder().build()?;
//! let collector = spanloom::collect::Collector::new(&host)?;
//! let listener = tokio::net::TcpListener::bind("127.0.0.1:4317").await?;
//! collector.serve(listener, std::future::pending()).await?;
//! collector.drain().await;
//! # Ok(())
//! # }
//! ```

mod body;
mod gatherer;
mod journal;
mod receive;
mod replay;
mod reply;

use std::fmt;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use tokio::net::TcpListener;

use self::gatherer::Gatherer;
use self::receive::Receiver;
use crate::source::listen::{self, Tls, Token, health, server};
use crate::state::Log;
use crate::support::url;
use crate::{Error, Host, config};

/// How long the requests that are open at a stop may take.
const REQUEST_DRAIN: Duration = Duration::from_secs(5);
const DRAIN_STEP: Duration = Duration::from_millis(100);

/// Receives OTLP over gRPC, HTTP/protobuf and HTTP/JSON. Its settings are the host's, under
/// `collect`. Dropping it hands on what it holds, without waiting for room.
pub struct Collector {
    host: Host,
    gatherer: Arc<Gatherer>,
    receiver: Receiver,
    tls: Option<Arc<Tls>>,
    /// When a listener was first told to stop.
    stopped: OnceLock<Instant>,
}

impl Collector {
    /// A collector that feeds `host`. With `state.dir`, it writes each request to a journal before it
    /// acknowledges it, and first takes up what an earlier run left there.
    pub fn new(host: &Host) -> Result<Self, Error> {
        let settings = &host.config().collect;
        let (tls, token) = (Tls::load(&settings.tls, "collect")?, token(settings)?);
        let journal = host.state().journal()?;
        let earlier = journal.as_ref().map(Log::sibling);
        let gatherer = Gatherer::start(host, journal)?;
        if let Some(earlier) = earlier {
            replay::start(host, gatherer.clone(), earlier).inspect_err(|_| gatherer.close())?;
        }
        let receiver = Receiver::new(host, gatherer.clone(), token);
        Ok(Self {
            host: host.clone(),
            gatherer,
            receiver,
            tls,
            stopped: OnceLock::new(),
        })
    }

    /// Serves all three protocols on `listener` until `stop` is ready. It may serve several
    /// listeners at once. It fails only if one of the host's outputs is that listener.
    pub async fn serve(
        &self,
        listener: TcpListener,
        stop: impl Future<Output = ()>,
    ) -> Result<(), Error> {
        for (name, output) in &self.host.config().outputs {
            if url::parse_grpc(&output.target).is_ok_and(|to| {
                listener
                    .local_addr()
                    .is_ok_and(|own| url::is_address(&to, own))
            }) {
                let problem = "it exports to this collector itself, so every span would go round for \
                               ever; name another output, or listen on another port";
                return Err(Error::Output {
                    output: name.clone(),
                    problem: problem.into(),
                });
            }
        }
        let settings = &self.host.config().collect;
        let is_guarded = self.receiver.has_token() || settings.tls.client_ca_file.is_some();
        if listen::is_beyond_loopback(&listener) && !is_guarded {
            log::warn!(
                "the receiver is not on loopback, and takes spans from anyone who reaches it; set \
                 `collect.token_env` or `collect.tls.client_ca_file`"
            );
        }
        let (readiness, stop) = health::ready_until(async {
            stop.await;
            self.stopped.get_or_init(Instant::now);
        });
        let drain = REQUEST_DRAIN.min(settings.drain_timeout.0 / 2);
        let options = server::Options::new(self.tls.clone(), drain);
        server::serve(listener, self.receiver.with(readiness), stop, options).await;
        Ok(())
    }

    /// Waits until every output has delivered all that was accepted, or stored it while its receiver is down, or until
    /// `collect.drain_timeout` has passed since the listeners were told to stop. What is left then
    /// is handed on as if the collector were dropped.
    pub async fn drain(self) {
        let stopped = *self.stopped.get_or_init(Instant::now);
        let settings = &self.host.config().collect;
        let timeout = settings.drain_timeout.0;
        // Nothing more is accepted, so what is gathered can wait in the outputs' queues instead.
        // Each output then drains at its own pace, and a dead one holds back no other.
        self.host.set_extra_room(Some(settings.max_size.0));
        self.gatherer.close();
        while stopped.elapsed() < timeout && !(self.gatherer.is_empty() && self.host.pending() == 0)
        {
            // While a flush lasts, outputs do not wait for their batches to fill.
            let host = self.host.clone();
            let flush = tokio::task::spawn_blocking(move || host.flush(DRAIN_STEP));
            drop(tokio::join!(flush, tokio::time::sleep(DRAIN_STEP)));
        }
    }
}

/// Whether its token and its certificates can be read.
pub(crate) fn check(settings: &config::Collect) -> Result<(), Error> {
    token(settings)
        .and(Tls::load(&settings.tls, "collect"))
        .map(drop)
}

fn token(settings: &config::Collect) -> Result<Option<Token>, Error> {
    Token::read(
        settings.token_env.as_deref(),
        settings.token_file.as_deref(),
        "collect",
    )
}

impl Drop for Collector {
    fn drop(&mut self) {
        self.gatherer.finish();
        self.host.set_extra_room(None);
    }
}

impl fmt::Debug for Collector {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Collector").finish_non_exhaustive()
    }
}
