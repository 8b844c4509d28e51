//! Remembers the keep rules' verdicts on a trace's earlier parts, so that its later parts are kept too.

use indexmap::IndexMap;

use crate::model::{Trace, TraceId};
use crate::support::sync::Mutex;

/// At least this many traces are remembered, and at most twice as many.
const REMEMBERED: usize = 8192;

#[derive(Default)]
pub(crate) struct KeptTraces(Mutex<IndexMap<TraceId, Earlier>>);

#[derive(Clone, Copy, Default)]
struct Earlier {
    kept_for: Option<&'static str>,
    /// A part was not exported.
    has_gap: bool,
}

impl KeptTraces {
    /// The rule that has kept an earlier part of this trace.
    pub(super) fn reason(&self, trace: &Trace) -> Option<&'static str> {
        trace.partial?;
        self.0.lock().get(&trace.id)?.kept_for
    }

    /// Records the verdict on a tentative trace. Marks the trace as partial if it is kept after an earlier
    /// part was dropped.
    pub(super) fn note(&self, trace: &mut Trace, kept_for: Option<&'static str>) {
        if kept_for.is_none() && trace.partial.is_none() {
            return;
        }
        let mut traces = self.0.lock();
        if traces.len() >= 2 * REMEMBERED {
            traces.drain(..REMEMBERED);
        }
        let earlier = traces.entry(trace.id).or_default();
        if kept_for.is_some() && earlier.kept_for.is_none() && earlier.has_gap {
            trace.mark_partial("size");
        }
        earlier.kept_for = earlier.kept_for.or(kept_for);
        earlier.has_gap |= kept_for.is_none();
    }
}
