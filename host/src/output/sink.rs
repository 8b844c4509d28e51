//! The destination to which an output's thread delivers traces.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use super::queue::OutputQueue;
use super::queued_trace::Representation;

pub(super) trait Sink: Send {
    fn representation(&self) -> Representation;

    /// Takes batches from `queue` and completes each of their traces, until the queue is closed and empty.
    fn run(self: Box<Self>, queue: &Arc<OutputQueue>);
}

/// The body of an output's thread.
pub(super) fn run(sink: Box<dyn Sink>, queue: &Arc<OutputQueue>) {
    // Sinks catch the panics that a trace can cause, but closing a sink may run the embedder's code.
    if catch_unwind(AssertUnwindSafe(|| sink.run(queue))).is_err() {
        queue.log.warn(format_args!("it panicked, and has stopped"));
    }
    queue.mark_closed();
}
