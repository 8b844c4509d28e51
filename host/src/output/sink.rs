//! Where an output's thread puts traces.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use super::queue::OutputQueue;
use super::queued_trace::Representation;

pub(super) trait Sink: Send {
    fn representation(&self) -> Representation;

    /// Takes batches from `queue` and completes each of their traces, until it is closed and empty.
    fn run(self: Box<Self>, queue: &Arc<OutputQueue>);
}

/// The output's thread.
pub(super) fn run(sink: Box<dyn Sink>, queue: &Arc<OutputQueue>) {
    // Sinks contain the panics that a trace can cause. Closing may be the embedder's own code.
    if catch_unwind(AssertUnwindSafe(|| sink.run(queue))).is_err() {
        queue.log.warn(format_args!("it panicked, and has stopped"));
    }
    queue.mark_closed();
}
