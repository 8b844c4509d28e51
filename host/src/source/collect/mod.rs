//! The OTLP receiver behind `spanloom collect`. It passes the traces it receives to a host.
//!
//! It gathers the spans of each trace across requests and processes, so that plugins see them together. The
//! sampling rate and count do not apply. If keep rules are set, only the traces that they keep are exported.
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

/// How long open requests may take to finish after shutdown begins.
const REQUEST_DRAIN: Duration = Duration::from_secs(5);
const DRAIN_STEP: Duration = Duration::from_millis(100);

/// Receives OTLP over gRPC, HTTP/protobuf and HTTP/JSON. It uses the host's `collect` settings. Dropping it
/// passes all buffered traces to the host, without waiting for queue capacity.
pub struct Collector {
    host: Host,
    gatherer: Arc<Gatherer>,
    receiver: Receiver,
    tls: Option<Arc<Tls>>,
    /// When a listener was first told to stop.
    stopped: OnceLock<Instant>,
}

impl Collector {
    /// Creates a collector that feeds `host`. With `state.dir`, it writes each request to a journal before
    /// acknowledging it, and starts by replaying the journals of earlier runs.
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

    /// Waits until every output has delivered all accepted spans, or stored them because its receiver is
    /// down. Gives up `collect.drain_timeout` after the listeners were told to stop. Any remaining traces are
    /// then passed to the host, as on drop.
    pub async fn drain(self) {
        let stopped = *self.stopped.get_or_init(Instant::now);
        let settings = &self.host.config().collect;
        let timeout = settings.drain_timeout.0;
        // No more spans are accepted, so the gathered traces can move to the output queues. Each output then
        // drains at its own pace, and a dead output does not block the others.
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

/// Checks that the token and the certificates can be read.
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
