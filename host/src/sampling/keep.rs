//! The rules that keep a trace for how it turned out.

use crate::config::Keep;
use crate::model::Trace;

impl Keep {
    pub(crate) fn is_set(&self) -> bool {
        self.errors || self.non_finite || self.slower_than.is_some()
    }

    pub(crate) fn keeps(&self, trace: &Trace) -> bool {
        let start = trace.spans().map(|span| span.start).min().unwrap_or(0);
        let end = trace.spans().map(|span| span.end).max().unwrap_or(0);
        let nanos = u128::from(end.saturating_sub(start));
        let mut stats = trace.tensors().iter().filter_map(|tensor| tensor.stats);
        (self.errors && trace.spans().any(|span| span.failed()))
            || self
                .slower_than
                .is_some_and(|limit| nanos > limit.0.as_nanos())
            || (self.non_finite && stats.any(|stats| !stats.all_finite()))
    }
}
