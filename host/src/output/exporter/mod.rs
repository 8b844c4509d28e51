//! The outputs that send spans away: OTLP over gRPC and HTTP, and the embedder's own exporter.

mod dispatcher;
#[cfg(feature = "otel-0_33")]
mod embedded;
mod endpoint;
mod grpc;
mod http;
mod otlp;
mod request;
mod retry;
mod verdict;
mod window;

use std::time::Duration;

#[cfg(feature = "otel-0_33")]
pub(crate) use embedded::custom;

use self::dispatcher::Reply;
pub(super) use self::grpc::grpc;
pub(super) use self::http::http;
use self::request::Piece;
use super::Sink;
use super::parcel::{Form, Parcel};
use crate::config;

/// An embedder's exporter, with its type erased.
pub(crate) struct Custom(Box<Start>);

type Start = dyn FnOnce(&config::Output) -> Result<Box<dyn Sink>, String> + Send;

/// One way to reach a receiver.
trait Transport: Send + 'static {
    /// Some spans of one trace, in the form in which they wait to be sent.
    type Spans;

    /// Whether a request can have the spans of several resources.
    const MIXES_RESOURCES: bool;

    fn form(&self) -> Form;

    fn pieces(&self, parcel: &Parcel) -> Vec<Piece<Self::Spans>>;

    /// Starts one try, whose verdict goes to its `reply`.
    fn send<'a>(&mut self, spans: impl Iterator<Item = &'a Self::Spans>, attempt: Attempt)
    where
        Self::Spans: 'a;

    /// The connection may have gone silent for good, so later tries get a new one.
    fn disconnect(&mut self) {}

    fn close(self, time_left: Duration) -> Result<(), String>;
}

struct Attempt {
    timeout: Duration,
    /// It needs a connection of its own, since it may be what makes the receiver close one.
    isolated: bool,
    reply: Reply,
}

impl Custom {
    pub(super) fn sink(self, settings: &config::Output) -> Result<Box<dyn Sink>, String> {
        (self.0)(settings)
    }
}
