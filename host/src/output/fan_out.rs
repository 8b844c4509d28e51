//! Hands a finished trace to every output.

use std::sync::Arc;

use super::queue::OutputQueue;
use super::queued_trace::{Contents, QueuedTrace, Representation};
use crate::model::Trace;
use crate::otlp::{EncodedSpans, Encoding};

/// One worker's way to the outputs.
pub(crate) struct FanOut {
    queues: Vec<Arc<OutputQueue>>,
    encoding_buffer: Vec<u8>,
}

impl FanOut {
    pub(crate) fn new(queues: Vec<Arc<OutputQueue>>) -> Self {
        Self {
            queues,
            encoding_buffer: Vec::new(),
        }
    }

    /// Each representation is made once, and shared. `trace` may be left empty.
    pub(crate) fn send(&mut self, trace: &mut Trace) {
        let is_wanted = |wanted| (self.queues.iter()).any(|queue| queue.representation == wanted);
        let spans = trace.spans().len();
        // All are made before any is offered, so that a panic here leaves every ledger right.
        let encoded = is_wanted(Representation::Protobuf)
            .then(|| Encoding::Protobuf.encode(trace, &mut self.encoding_buffer));
        let wants_no_data = is_wanted(Representation::WithoutTensorData);
        let whole =
            (wants_no_data || is_wanted(Representation::Whole)).then(|| Arc::new(trace.take()));
        let without_data = whole
            .as_ref()
            .filter(|_| wants_no_data)
            .map(without_tensor_data);

        for queue in &self.queues {
            let shared = |trace: &Arc<Trace>| (Contents::Trace(trace.clone()), trace.footprint());
            let queued = match queue.representation {
                Representation::Whole => whole.as_ref().map(shared),
                Representation::WithoutTensorData => without_data.as_ref().map(shared),
                Representation::Protobuf => encoded.as_ref().map(|encoded| {
                    let bytes = encoded.iter().map(EncodedSpans::footprint).sum();
                    (Contents::Protobuf(encoded.clone()), bytes)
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
