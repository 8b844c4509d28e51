//! The outputs that export spans: OTLP over gRPC and HTTP, and the embedder's own exporter.

mod client;
mod concurrency;
mod dispatcher;
#[cfg(feature = "otel-0_33")]
mod embedded;
mod endpoint;
mod metrics;
mod otlp;
pub(crate) mod relay;
mod request;
mod response;
mod result;
mod retry;

use std::time::Duration;

#[cfg(feature = "otel-0_33")]
pub(crate) use embedded::custom;

use self::dispatcher::ResultSender;
pub(crate) use self::metrics::MetricsExporter;
pub(super) use self::otlp::OtlpOutput;
use self::request::Chunks;
use super::queued_trace::{QueuedTrace, Representation};
use super::sink::Sink;
use crate::config;

/// An embedder's exporter, with its type erased.
pub(crate) struct EmbeddedExporter(Box<Start>);

type Start = dyn FnOnce(&config::Output) -> Result<Box<dyn Sink>, String> + Send;

/// One way to reach a receiver.
trait Transport: Send + 'static {
    /// Some spans of one trace, in the form in which they wait to be sent.
    type Spans;

    /// Whether a request can have the spans of several resources.
    const MIXES_RESOURCES: bool;

    fn representation(&self) -> Representation;

    fn chunks(&mut self, queued: QueuedTrace) -> Chunks<Self::Spans>;

    /// Starts one attempt. The result goes to `attempt.reply`.
    fn send<'a>(&mut self, spans: impl Iterator<Item = &'a Self::Spans>, attempt: Attempt)
    where
        Self::Spans: 'a;

    /// Drops the connection, which may be dead, so that later attempts open a new one.
    fn disconnect(&mut self) {}

    fn close(self, time_left: Duration) -> Result<(), String>;
}

struct Attempt {
    timeout: Duration,
    /// Use a separate connection, because this request may be what makes the receiver close connections.
    isolated: bool,
    reply: ResultSender,
}

impl EmbeddedExporter {
    pub(super) fn sink(self, settings: &config::Output) -> Result<Box<dyn Sink>, String> {
        (self.0)(settings)
    }
}
