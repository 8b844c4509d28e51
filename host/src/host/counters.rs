//! The host's counters, as its threads write them.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64};

use crate::support::budget::Budget;
use crate::support::counter::{ByReason, Counter};

/// Of all workers together.
#[derive(Default)]
pub(super) struct WorkerCounters {
    /// Tentative traces that no keep rule kept.
    pub(super) not_kept: Counter,
    pub(super) discarded: Counter,
    pub(super) partial: Counter,
    pub(super) without_usage: Counter,
    /// The last `request.number`.
    pub(super) requests: Counter,
}

/// The counters behind [`CollectStats`](crate::CollectStats).
pub(crate) struct CollectCounters {
    pub(crate) accepted_spans: Counter,
    pub(crate) rejected_spans: Counter,
    pub(crate) refused: ByReason,
    pub(crate) begun_traces: Counter,
    pub(crate) released_traces: Counter,
    pub(crate) released_spans: Counter,
    pub(crate) budget: Arc<Budget>,
}

/// How many losses of each kind have been logged.
#[derive(Default)]
pub(super) struct Reported {
    pub(super) losses: [AtomicU64; 8],
    pub(super) ignored_context: AtomicBool,
}

impl CollectCounters {
    pub(super) fn new(max_size: usize) -> Self {
        Self {
            accepted_spans: Counter::default(),
            rejected_spans: Counter::default(),
            refused: ByReason::default(),
            begun_traces: Counter::default(),
            released_traces: Counter::default(),
            released_spans: Counter::default(),
            budget: Budget::new(max_size),
        }
    }
}
