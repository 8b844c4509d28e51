//! An OTLP receiver that feeds a host: what `spanloom collect` runs.
//!
//! It gathers the spans of each trace across requests and processes, so that plugins see them
//! together. Traces skip the rate and the count. If keep rules are set, only the traces that they
//! keep go on.
//!
//! ```no_run
//! # async fn run() -> Result<(), Box<dyn std::error::Error>> {
//! let host = spanloom::Host::builder().build()?;
//! let collector = spanloom::collect::Collector::new(&host)?;
//! let listener = tokio::net::TcpListener::bind("127.0.0.1:4317").await?;
//! collector.serve(listener, std::future::pending()).await?;
//! collector.finish(std::time::Duration::from_secs(5));
//! # Ok(())
//! # }
//! ```

mod gatherer;
mod receive;

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use tokio::net::TcpListener;

use self::gatherer::Gatherer;
use self::receive::Receiver;
use crate::support::{server, url};
use crate::{Error, Host};

/// Receives OTLP over gRPC, HTTP/protobuf and HTTP/JSON. Its settings are the host's, under
/// `collect`. Dropping it hands on what it holds, without waiting for room.
pub struct Collector {
    host: Host,
    gatherer: Arc<Gatherer>,
    receiver: Receiver,
}

impl Collector {
    /// A collector that feeds `host`.
    pub fn new(host: &Host) -> Result<Self, Error> {
        let gatherer = Gatherer::start(host)?;
        let receiver = Receiver::new(gatherer.clone(), host.config().collect.max_request_size.0);
        Ok(Self {
            host: host.clone(),
            gatherer,
            receiver,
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
            if url::parse(&output.target).is_ok_and(|to| {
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
        server::serve(
            listener,
            self.receiver.clone(),
            stop,
            Duration::from_secs(5),
        )
        .await;
        Ok(())
    }

    /// Hands every trace that is being gathered to the host. It blocks for at most `timeout` while
    /// the outputs have no room; what they then drop is counted.
    pub fn finish(self, timeout: Duration) {
        self.gatherer.finish(timeout);
    }
}

impl Drop for Collector {
    fn drop(&mut self) {
        self.gatherer.finish(Duration::ZERO);
    }
}

impl fmt::Debug for Collector {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Collector").finish_non_exhaustive()
    }
}
