//! The host's counters, as its threads write them.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64};

use crate::support::budget::Budget;
use crate::support::counter::{ByReason, Counter};

/// Counters shared by all workers.
#[derive(Default)]
pub(crate) struct WorkerCounters {
    /// Tentative traces that no keep rule kept.
    pub(crate) not_kept: Counter,
    pub(crate) discarded: Counter,
    pub(crate) partial: Counter,
    pub(crate) without_usage: Counter,
    /// The last `request.number`.
    pub(crate) requests: Counter,
}

/// The counters behind [`CollectStats`](crate::CollectStats).
pub(crate) struct CollectCounters {
    pub(crate) accepted_spans: Counter,
    pub(crate) rejected_spans: Counter,
    pub(crate) refused: ByReason,
    pub(crate) begun_traces: Counter,
    pub(crate) released_traces: Counter,
    pub(crate) released_spans: Counter,
    pub(crate) replayed_spans: Counter,
    pub(crate) journal_bytes: AtomicU64,
    pub(crate) budget: Arc<Budget>,
}

/// How many losses of each kind have been logged.
#[derive(Default)]
pub(crate) struct Reported {
    pub(crate) losses: [AtomicU64; 8],
    pub(crate) ignored_context: AtomicBool,
}

impl CollectCounters {
    pub(crate) fn new(max_size: usize) -> Self {
        Self {
            accepted_spans: Counter::default(),
            rejected_spans: Counter::default(),
            refused: ByReason::default(),
            begun_traces: Counter::default(),
            released_traces: Counter::default(),
            released_spans: Counter::default(),
            replayed_spans: Counter::default(),
            journal_bytes: AtomicU64::new(0),
            budget: Budget::new(max_size),
        }
    }
}
