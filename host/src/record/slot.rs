//! A slot: reusable storage for one open trace.

use std::sync::Arc;

use super::buffer::TraceBuffer;
use super::intake::Intake;
use super::spin_lock::SpinLock;
use super::{Timestamp, prefetch};
use crate::model::{SamplingDecision, SpanContext, SpanId, TraceId};

pub(crate) struct Slot {
    /// Held for a few instructions at a time, and only the spans of one request compete for it.
    pub(super) state: SpinLock<State>,
    pub(super) intake: Arc<Intake>,
}

pub(super) struct State {
    /// A handle is valid only while its generation equals this one. Sealing increments it, so a handle that
    /// outlives its trace can never write into the next trace.
    pub(super) generation: u64,
    /// Present from the start of the trace until it is decoded.
    pub(super) header: Option<Header>,
    pub(super) sealed: bool,
    /// Spans that have not ended.
    pub(super) open: u32,
    pub(super) spans: u32,
    /// A span has ended since the last part was passed on.
    pub(super) has_news: bool,
    /// The most recently started outermost stage, in this process or in the one that handed off to it.
    pub(super) last_stage: Option<SpanId>,
    pub(super) buffer: TraceBuffer,
}

#[derive(Clone)]
pub(super) struct Header {
    /// The context of the trace's first span.
    pub(super) context: SpanContext,
    pub(super) parent_id: Option<SpanId>,
    pub(super) remote_parent: bool,
    /// Whether the trace was announced to the joiner, and so must be sent there.
    pub(super) joins: bool,
    pub(super) sampling: SamplingDecision,
    /// The trace turned out not to be a request, so no plugin, metric or output receives it.
    pub(super) is_discarded: bool,
    /// When recording began, or when the last part was split off. A start time given by the caller does not
    /// affect it.
    pub(super) opened: Timestamp,
    /// Why and when it was sealed with spans still open.
    pub(super) sealed_early: Option<(&'static str, Timestamp)>,
}

/// What is needed of a sealed slot to queue it.
pub(super) struct Sealed {
    pub(super) weight: usize,
    /// The trace and its number of spans, if it goes to the joiner.
    pub(super) joins: Option<(TraceId, u32)>,
}

impl Slot {
    #[inline]
    pub(crate) fn prefetch_state(&self) {
        prefetch::for_writing(self, 1);
    }

    /// Prefetches the buffer. This reads the state, so call it some time after `prefetch_state`.
    pub(crate) fn prefetch_buffer(&self) {
        self.state.lock().buffer.prefetch_contents();
    }
}

impl State {
    pub(super) fn new(buffer: TraceBuffer) -> Self {
        Self {
            generation: 0,
            header: None,
            sealed: false,
            open: 0,
            spans: 0,
            has_news: false,
            last_stage: None,
            buffer,
        }
    }

    /// Ends the recording.
    #[inline]
    pub(super) fn seal(&mut self) -> Sealed {
        self.generation += 1;
        self.sealed = true;
        let joining = self.header.as_ref().filter(|header| header.joins);
        Sealed {
            weight: self.buffer.weight(),
            joins: joining.map(|header| (header.context.trace_id, self.spans)),
        }
    }

    pub(super) fn reset(&mut self) {
        self.generation += 1;
        self.header = None;
        self.sealed = false;
        self.open = 0;
        self.spans = 0;
        self.has_news = false;
        self.buffer.clear();
    }
}
