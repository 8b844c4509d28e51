//! Hands traces to the host no faster than its outputs take them.

use std::time::Duration;

use super::error::ConvertError;
use crate::Host;
use crate::model::Trace;
use crate::output::Capacity;

/// How long the outputs may go without finishing a single trace.
const PATIENCE: Duration = Duration::from_secs(30);

/// Traces go in rounds that fit in every queue, and a round is flushed before the next begins.
pub(super) struct Pacer {
    host: Host,
    room: Capacity,
    total: u64,
}

impl Pacer {
    pub(super) fn new(host: &Host) -> Self {
        Self {
            host: host.clone(),
            room: host.room(),
            total: 0,
        }
    }

    pub(super) fn push(&mut self, mut trace: Trace) -> Result<(), ConvertError> {
        trace.sampling.offline = true;
        let bytes = trace.footprint() + trace.tensor_bytes();
        if !self.room.admit(bytes) {
            self.flush()?;
            // The flush has drained the queues, so admit the trace even if it exceeds their limits.
            self.room = Capacity {
                is_idle: true,
                ..self.host.room()
            };
            self.room.admit(bytes);
        }
        self.total += 1;
        self.host.tracer().0.import(trace);
        Ok(())
    }

    pub(super) fn finish(self) -> Result<u64, ConvertError> {
        self.flush().map(|()| self.total)
    }

    fn flush(&self) -> Result<(), ConvertError> {
        let mut left = self.host.pending();
        while let Err(unflushed) = self.host.flush(PATIENCE) {
            if unflushed.traces >= std::mem::replace(&mut left, unflushed.traces) {
                return Err(ConvertError::Output);
            }
        }
        // Stop on a write failure, since a full disk or a closed pipe will not recover.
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
