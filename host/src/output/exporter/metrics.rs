//! Exports the metrics at an interval.

use std::time::Instant;

use crossbeam_channel::{RecvTimeoutError, Sender};

use super::client::Compressed;
use super::relay::Relay;
use crate::Error;
use crate::config;
use crate::metrics::OtlpEncoder;
use crate::support::throttle::Throttle;
use crate::support::{text, thread};

/// A handle to the thread that exports metrics. Dropping it stops the thread.
pub(crate) struct MetricsExporter {
    /// Each message triggers an immediate export. The thread drops the message when that export ends.
    flushes: Sender<Sender<()>>,
}

impl MetricsExporter {
    pub(crate) fn start(settings: &config::Metrics, encoder: OtlpEncoder) -> Result<Self, Error> {
        let relay = Relay::to_metrics_target(settings)
            .map_err(|problem| Error::config(format!("metrics.target: {problem}")))?;
        let runtime = thread::runtime("metrics")?;
        let (flushes, requests) = crossbeam_channel::bounded::<Sender<()>>(16);
        let (interval, gzip) = (settings.interval.0, settings.gzip);
        thread::spawn("metrics", move || {
            let warnings = Throttle::new(1);
            while let _flush @ (Ok(_) | Err(RecvTimeoutError::Timeout)) =
                requests.recv_timeout(interval)
            {
                if let Err(problem) = runtime.block_on(export(&relay, &encoder, gzip)) {
                    warnings.warn(format_args!(
                        "the metrics did not reach {}: {}",
                        relay.client.destination(),
                        text::printable(&problem)
                    ));
                }
            }
            // A name lookup that hangs must not hold up the exit.
            runtime.shutdown_background();
        })?;
        Ok(Self { flushes })
    }

    /// Exports now, and waits for that until `deadline`. A failure is logged.
    pub(crate) fn flush(&self, deadline: Instant) {
        let (done, wait) = crossbeam_channel::bounded(0);
        if self.flushes.send_deadline(done, deadline).is_ok() {
            let _ = wait.recv_deadline(deadline);
        }
    }
}

/// A failed request does not stop the remaining ones, unless the export has already taken longer than one
/// request's timeout.
async fn export(relay: &Relay, encoder: &OtlpEncoder, gzip: bool) -> Result<(), String> {
    let began = Instant::now();
    let mut result = Ok(());
    for request in encoder.requests() {
        if let Err(failure) = relay
            .send_as(&request, Compressed::if_wanted(gzip), false)
            .await
        {
            result = Err(failure.cause);
            if began.elapsed() >= relay.timeout {
                break;
            }
        }
    }
    result
}
