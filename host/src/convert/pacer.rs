//! Hands traces to the host no faster than its outputs take them.

use std::time::Duration;

use super::ConvertError;
use crate::Host;
use crate::model::Trace;

/// How long the outputs may go without finishing a single trace.
const PATIENCE: Duration = Duration::from_secs(30);
const MAX_ROUND_BYTES: usize = 8 << 20;

/// Traces go in rounds that fit in every queue, and a round is flushed before the next begins.
pub(super) struct Pacer {
    host: Host,
    max_traces: usize,
    max_bytes: usize,
    traces: usize,
    bytes: usize,
    total: u64,
}

impl Pacer {
    pub(super) fn new(host: &Host) -> Self {
        let (queue, outputs) = (&host.config().queue, host.config().outputs.values());
        let traces = outputs.clone().map(|output| output.max_queue_traces);
        // Plugins add to a trace's weight.
        let bytes = outputs.map(|output| output.max_queue_size.0 / 8);
        Self {
            host: host.clone(),
            max_traces: traces.fold(queue.max_traces, usize::min),
            max_bytes: bytes.fold(MAX_ROUND_BYTES, usize::min),
            traces: 0,
            bytes: 0,
            total: 0,
        }
    }

    pub(super) fn push(&mut self, mut trace: Trace) -> Result<(), ConvertError> {
        trace.ticket.offline = true;
        let bytes = trace.weight() + trace.tensor_bytes();
        if self.traces == self.max_traces || self.bytes + bytes > self.max_bytes {
            self.flush()?;
        }
        (self.traces, self.bytes, self.total) =
            (self.traces + 1, self.bytes + bytes, self.total + 1);
        self.host.tracer().0.import(trace);
        Ok(())
    }

    pub(super) fn finish(mut self) -> Result<u64, ConvertError> {
        self.flush().map(|()| self.total)
    }

    fn flush(&mut self) -> Result<(), ConvertError> {
        let mut left = self.traces as u64;
        while let Err(unflushed) = self.host.flush(PATIENCE) {
            if unflushed.traces >= std::mem::replace(&mut left, unflushed.traces) {
                return Err(ConvertError::Output);
            }
        }
        (self.traces, self.bytes) = (0, 0);
        // A full disk or a closed pipe will not mend while we go on.
        match self
            .host
            .stats()
            .outputs
            .iter()
            .any(|output| output.dropped.contains_key("write_failed"))
        {
            true => Err(ConvertError::Output),
            false => Ok(()),
        }
    }
}
