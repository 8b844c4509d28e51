//! Distributes a finished trace to a set of outputs.

use std::sync::Arc;

use super::queue::OutputQueue;
use super::queued_trace::{Contents, QueuedTrace, Representation};
use crate::codec::otlp::{EncodedSpans, Encoding};
use crate::model::Trace;

/// One worker's state for sending traces to the output queues.
#[derive(Default)]
pub(crate) struct FanOut {
    encoding_buffer: Vec<u8>,
}

impl FanOut {
    /// Builds each representation once, and shares it between the queues. `trace` may be left empty.
    pub(crate) fn send(&mut self, trace: &mut Trace, queues: &[&OutputQueue]) {
        let is_wanted = |wanted| queues.iter().any(|queue| queue.representation == wanted);
        let spans = trace.spans().len();
        // Build every representation before offering any, so that a panic leaves all ledgers consistent.
        let encoded = is_wanted(Representation::Protobuf)
            .then(|| Encoding::Protobuf.encode(trace, &mut self.encoding_buffer));
        let wants_no_data = is_wanted(Representation::WithoutTensorData);
        let whole =
            (wants_no_data || is_wanted(Representation::Whole)).then(|| Arc::new(trace.take()));
        let without_data = whole
            .as_ref()
            .filter(|_| wants_no_data)
            .map(without_tensor_data);

        for queue in queues {
            let shared = |trace: &Arc<Trace>| (Contents::Trace(trace.clone()), trace.footprint());
            let queued = match queue.representation {
                Representation::Whole => whole.as_ref().map(shared),
                Representation::WithoutTensorData => without_data.as_ref().map(shared),
                Representation::Protobuf => encoded.as_ref().map(|encoded| {
                    let bytes = encoded.iter().map(EncodedSpans::footprint).sum();
                    (Contents::Encoded(encoded.clone()), bytes)
                }),
            };
            if let Some((contents, bytes)) = queued {
                queue.offer(QueuedTrace {
                    contents,
                    spans,
                    bytes,
                });
            }
        }
    }
}

fn without_tensor_data(trace: &Arc<Trace>) -> Arc<Trace> {
    let mut trace = trace.clone();
    if trace.tensor_bytes() > 0 {
        for tensor in Arc::make_mut(&mut trace).tensors_mut() {
            tensor.data = None;
        }
    }
    trace
}
