//! The outputs that send spans away: OTLP over gRPC and HTTP, and the embedder's own exporter.

mod courier;
#[cfg(feature = "otel-0_33")]
mod embedded;
mod endpoint;
mod grpc;
mod http;

use std::borrow::Cow;
use std::sync::Arc;

#[cfg(feature = "otel-0_33")]
pub(crate) use embedded::custom;

use self::courier::{Courier, Verdict};
pub(super) use self::grpc::grpc;
pub(super) use self::http::http;
use super::parcel::{Contents, Form, Parcel};
use super::{Lane, Outcome, Sink};
use crate::config;
use crate::model::Origin;
use crate::otlp::{Encoding, MAX_SPAN_WEIGHT, Run};

/// An embedder's exporter, with its type erased.
pub(crate) struct Custom(Box<Start>);

type Start = dyn FnOnce(&config::Output) -> Result<Box<dyn Sink>, String> + Send;

/// One way to reach an OTLP receiver.
trait Transport: Send {
    /// What is sent, as often as it takes.
    type Request;

    /// The runs are of one origin.
    fn prepare(&self, runs: &[&Run]) -> Self::Request;

    async fn send(&mut self, request: &Self::Request) -> Verdict;
}

struct Otlp<T> {
    transport: T,
    encoding: Encoding,
    courier: Courier,
}

/// Something to export.
struct Item<'a, T> {
    /// The index of its trace in the batch.
    trace: usize,
    origin: &'a Arc<Origin>,
    weight: usize,
    contents: &'a T,
}

impl Custom {
    pub(super) fn sink(self, settings: &config::Output) -> Result<Box<dyn Sink>, String> {
        (self.0)(settings)
    }
}

impl<T: Transport> Sink for Otlp<T> {
    fn form(&self) -> Form {
        match self.encoding {
            Encoding::Protobuf => Form::Protobuf,
            // It takes long to write, and is larger than the trace.
            Encoding::Json => Form::WithoutTensorData,
        }
    }

    fn deliver(&mut self, batch: &[Parcel], lane: &Lane) -> Vec<Outcome> {
        let traces: Vec<Cow<'_, [Run]>> = (batch.iter())
            .map(|parcel| match &parcel.contents {
                Contents::Protobuf(runs) => Cow::Borrowed(&**runs),
                Contents::Trace(trace) => self.encoding.encode(trace).into(),
            })
            .collect();
        let items = traces.iter().enumerate().flat_map(|(trace, runs)| {
            runs.iter().map(move |run| Item {
                trace,
                origin: &run.origin,
                weight: run.bytes.len(),
                contents: run,
            })
        });
        in_requests(batch.len(), items, |items| {
            let runs: Vec<_> = items.iter().map(|item| item.contents).collect();
            let (request, spans) = (
                self.transport.prepare(&runs),
                runs.iter().map(|run| run.spans),
            );
            (self.courier).send(spans.sum(), lane, async || {
                self.transport.send(&request).await
            })
        })
    }

    fn close(self: Box<Self>, _: &Lane) {
        self.courier.stop();
    }
}

/// Gives `send` one request at a time, each of one origin and of a size that receivers take.
/// Returns the outcome of each of the batch's `traces`.
fn in_requests<'a, T: 'a>(
    traces: usize,
    items: impl Iterator<Item = Item<'a, T>>,
    mut send: impl FnMut(&[Item<'a, T>]) -> Outcome,
) -> Vec<Outcome> {
    let mut requests: Vec<(Vec<Item<'a, T>>, usize)> = Vec::new();
    for item in items {
        let weight = item.weight;
        let open = (requests.iter_mut().rev())
            .find(|(items, _)| same(items[0].origin, item.origin))
            .filter(|(_, so_far)| so_far + weight <= MAX_SPAN_WEIGHT);
        match open {
            Some((items, so_far)) => {
                items.push(item);
                *so_far += weight;
            }
            None => requests.push((vec![item], weight)),
        }
    }
    let mut outcomes = vec![Ok(()); traces];
    for (items, _) in requests {
        if let Err(reason) = send(&items) {
            (items.iter()).for_each(|item| outcomes[item.trace] = Err(reason));
        }
    }
    outcomes
}

fn same(a: &Arc<Origin>, b: &Arc<Origin>) -> bool {
    Arc::ptr_eq(a, b) || a == b
}
