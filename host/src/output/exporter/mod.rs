//! The outputs that hand spans to a `SpanExporter`: OTLP over gRPC and HTTP, and the embedder's own.
//!
//! This part plans requests and tries them again. The exporters' own retries last about a second,
//! and ours last as long as the queue does.

#[cfg(feature = "otel-0_33")]
mod embedded;
mod endpoint;
mod grpc;
mod http;

use std::sync::Arc;
use std::time::Duration;

#[cfg(feature = "otel-0_33")]
pub(crate) use embedded::custom;
use opentelemetry_sdk::error::{OTelSdkError, OTelSdkResult};
use opentelemetry_sdk::trace::SpanExporter;
use tokio::runtime::Runtime;

pub(super) use self::grpc::grpc;
pub(super) use self::http::http;
use super::{Lane, Outcome, Sink, loss};
use crate::model::{Origin, Span, Trace};
use crate::otlp::{Converter, MAX_SPAN_WEIGHT};

const FIRST_PAUSE: Duration = Duration::from_millis(100);
const LONGEST_PAUSE: Duration = Duration::from_secs(5);

/// An embedder's exporter, with its type erased.
pub(crate) struct Custom(Box<dyn FnOnce() -> Result<Box<dyn Sink>, String> + Send>);

/// What a receiver made of one request.
#[derive(Debug)]
enum Verdict {
    Accepted,
    /// It rejected this many spans, for this reason, and took the rest.
    Partly(u64, String),
    /// It may work later, perhaps after a pause that the receiver asked for.
    Later(String, Option<Duration>),
    Never(String),
}

struct Exporter<E> {
    exporter: E,
    runtime: Runtime,
    /// Where the spans go, for messages.
    destination: String,
    timeout: Duration,
    /// The heaviest request that stays under a receiver's limit once it is encoded.
    max_weight: usize,
    judge: Box<dyn Fn(OTelSdkResult) -> Verdict + Send>,
    /// An exporter has one resource at a time.
    origin: Option<(Arc<Origin>, Converter)>,
}

/// Spans of one origin, each with the index of its trace in the batch.
struct Request<'a> {
    spans: Vec<(usize, &'a Span)>,
    weight: usize,
}

impl Custom {
    pub(super) fn sink(self) -> Result<Box<dyn Sink>, String> {
        (self.0)()
    }
}

/// Connections need a thread that answers pings and notices hang-ups between exports.
fn runtime() -> Result<Runtime, String> {
    crate::support::thread::runtime("export").map_err(|error| error.to_string())
}

/// The SDK's own wording adds nothing to the cause.
fn cause(error: OTelSdkError) -> String {
    match error {
        OTelSdkError::InternalFailure(cause) => cause,
        other => other.to_string(),
    }
}

impl<E: SpanExporter> Exporter<E> {
    fn new(
        exporter: E,
        runtime: Runtime,
        destination: String,
        timeout: Duration,
        judge: impl Fn(OTelSdkResult) -> Verdict + Send + 'static,
    ) -> Self {
        Self {
            exporter,
            runtime,
            destination,
            timeout,
            max_weight: MAX_SPAN_WEIGHT,
            judge: Box::new(judge),
            origin: None,
        }
    }

    fn plan<'a>(&self, batch: &'a [Arc<Trace>]) -> Vec<Request<'a>> {
        let mut requests: Vec<Request<'a>> = Vec::new();
        for (index, trace) in batch.iter().enumerate() {
            for span in &trace.spans {
                let weight = span.exported_weight().min(self.max_weight);
                let open = (requests.iter_mut().rev())
                    .find(|request| same(&request.spans[0].1.origin, &span.origin))
                    .filter(|request| request.weight + weight <= self.max_weight);
                match open {
                    Some(request) => {
                        request.spans.push((index, span));
                        request.weight += weight;
                    }
                    None => requests.push(Request {
                        spans: vec![(index, span)],
                        weight,
                    }),
                }
            }
        }
        requests
    }

    fn send(&mut self, request: &Request<'_>, batch: &[Arc<Trace>], lane: &Lane) -> Outcome {
        let (mut pause, count) = (FIRST_PAUSE, request.spans.len() as u64);
        loop {
            let verdict = self.try_once(request, batch, lane);
            let destination = &self.destination;
            match verdict {
                Verdict::Accepted => {
                    if pause > FIRST_PAUSE {
                        log::info!("output {}: export to {destination} works again", lane.name);
                    }
                    return Ok(());
                }
                Verdict::Partly(rejected, reason) => {
                    lane.count_rejected_spans(rejected.min(count));
                    lane.warn(format_args!(
                        "{destination} rejected {rejected} of {count} spans: {reason}"
                    ));
                    return if rejected < count {
                        Ok(())
                    } else {
                        Err(loss::REJECTED)
                    };
                }
                Verdict::Never(cause) => {
                    lane.warn(format_args!(
                        "export to {destination} failed: {cause}; {count} spans are dropped"
                    ));
                    return Err(loss::REJECTED);
                }
                Verdict::Later(cause, asked) => {
                    lane.warn(format_args!(
                        "export to {destination} failed: {cause}; trying again"
                    ));
                    // Jitter keeps replicas from coming back at the same moment.
                    let own = pause.mul_f64(0.5 + fastrand::f64() / 2.0);
                    if !lane.pause(own.max(asked.unwrap_or_default()), asked.is_some()) {
                        return Err(loss::SHUTDOWN);
                    }
                    pause = (pause * 2).min(LONGEST_PAUSE);
                }
            }
        }
    }

    fn try_once(&mut self, request: &Request<'_>, batch: &[Arc<Trace>], lane: &Lane) -> Verdict {
        let origin = &request.spans[0].1.origin;
        self.origin.take_if(|(current, _)| !same(current, origin));
        let (_, converter) = self.origin.get_or_insert_with(|| {
            let (converter, resource) = Converter::new(origin);
            self.exporter.set_resource(&resource);
            (origin.clone(), converter)
        });
        let spans = (request.spans.iter())
            .map(|&(trace, span)| converter.convert(&batch[trace], span, self.max_weight))
            .collect();
        let timeout = lane
            .time_left()
            .map_or(self.timeout, |left| left.min(self.timeout));
        let export = async { tokio::time::timeout(timeout, self.exporter.export(spans)).await };
        match self.runtime.block_on(export) {
            Ok(result) => (self.judge)(result),
            Err(_) => Verdict::Later(format!("no answer in {timeout:.1?}"), None),
        }
    }
}

fn same(a: &Arc<Origin>, b: &Arc<Origin>) -> bool {
    Arc::ptr_eq(a, b) || a == b
}

impl<E: SpanExporter> Sink for Exporter<E> {
    fn deliver(&mut self, batch: &[Arc<Trace>], lane: &Lane) -> Vec<Outcome> {
        let mut outcomes = vec![Ok(()); batch.len()];
        for request in self.plan(batch) {
            if let Err(reason) = self.send(&request, batch, lane) {
                request
                    .spans
                    .iter()
                    .for_each(|&(trace, _)| outcomes[trace] = Err(reason));
            }
        }
        outcomes
    }

    fn close(self: Box<Self>, lane: &Lane) {
        let entered = self.runtime.enter();
        if let Err(error) = self
            .exporter
            .shutdown_with_timeout(lane.time_left().unwrap_or_default())
        {
            lane.warn(format_args!(
                "its exporter did not shut down: {}",
                cause(error)
            ));
        }
        drop(entered);
        // A name lookup that hangs must not hold up the exit.
        self.runtime.shutdown_background();
    }
}
