//! Groups an output's queued traces into batches, and decides when a batch is due.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use super::queued_trace::QueuedTrace;
use crate::config;

/// A batch is closed at this size, whatever its number of spans.
const MAX_BATCH_BYTES: usize = 2 << 20;

pub(super) struct Batcher {
    traces: VecDeque<QueuedTrace>,
    spans: usize,
    bytes: usize,
    /// When a trace was last pushed into an empty batcher.
    waiting_since: Instant,
    delay: Duration,
    max_spans: usize,
    /// A batch is also due immediately once the batcher holds half of the queue's limit, in traces or bytes.
    half_queue_traces: usize,
    half_queue_bytes: usize,
}

impl Batcher {
    pub(super) fn new(settings: &config::Output) -> Self {
        Self {
            traces: VecDeque::new(),
            spans: 0,
            bytes: 0,
            waiting_since: Instant::now(),
            delay: settings.batch_delay.0,
            max_spans: settings.max_batch_spans,
            half_queue_traces: settings.max_queue_traces / 2,
            half_queue_bytes: settings.max_queue_size.0 / 2,
        }
    }

    /// Returns whether the push changed when the next batch is due.
    pub(super) fn push(&mut self, trace: QueuedTrace) -> bool {
        let (was_empty, was_full) = (self.is_empty(), self.is_full());
        if was_empty {
            self.waiting_since = Instant::now();
        }
        self.spans += trace.spans;
        self.bytes += trace.bytes;
        self.traces.push_back(trace);
        was_empty || (self.is_full() && !was_full)
    }

    pub(super) fn is_empty(&self) -> bool {
        self.traces.is_empty()
    }

    fn is_full(&self) -> bool {
        self.spans >= self.max_spans
            || self.bytes >= MAX_BATCH_BYTES.min(self.half_queue_bytes)
            || self.traces.len() >= self.half_queue_traces
    }

    /// When the next batch may be taken, if there is one.
    pub(super) fn due(&self, hurried: bool) -> Option<Instant> {
        let delay = match hurried || self.is_full() {
            true => Duration::ZERO,
            false => self.delay,
        };
        (!self.is_empty()).then(|| self.waiting_since + delay)
    }

    pub(super) fn take(&mut self) -> Vec<QueuedTrace> {
        let mut batch = Vec::with_capacity(self.traces.len().min(self.max_spans));
        let (mut spans, mut bytes) = (0, 0);
        while spans < self.max_spans
            && bytes < MAX_BATCH_BYTES
            && let Some(trace) = self.traces.pop_front()
        {
            spans += trace.spans;
            bytes += trace.bytes;
            batch.push(trace);
        }
        self.spans -= spans;
        self.bytes -= bytes;
        batch
    }
}
