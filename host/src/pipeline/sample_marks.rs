//! Records on a trace why it was sampled, and its sampling weight.

use crate::model::{Trace, mark};
use crate::sampling::without_threshold;

/// Writes the sampling reason and weight, and returns whether there was a reason to write. `kept_for` is
/// the matching keep rule, if any. A trace kept by a rule has weight 1, since it did not depend on random
/// sampling.
pub(super) fn write(trace: &mut Trace, kept_for: Option<&'static str>) -> bool {
    let (reason, weight) = match (kept_for, trace.sampling.sample) {
        (Some(rule), _) => (rule, Some(1.0)),
        (None, Some(sample)) => (sample.reason, sample.weight),
        (None, None) => return false,
    };
    trace.attributes_mut(0).set(mark::SAMPLING_REASON, reason);
    // An imported trace may already have been sampled upstream, so its weight is unknown.
    if trace.sampling.imported {
        return true;
    }
    if let Some(weight) = weight {
        trace.attributes_mut(0).set(mark::SAMPLING_WEIGHT, weight);
    }
    if kept_for.is_some() {
        remove_threshold(trace);
    }
    true
}

/// Removes the sampling marks, for an output that receives every request.
pub(super) fn remove(trace: &mut Trace) {
    let mut attributes = trace.attributes_mut(0);
    for key in [mark::SAMPLING_REASON, mark::SAMPLING_WEIGHT] {
        if let Some(index) = attributes.read().find(key) {
            attributes.remove(index);
        }
    }
    if !trace.sampling.imported {
        remove_threshold(trace);
    }
}

fn remove_threshold(trace: &mut Trace) {
    if let Some(state) = without_threshold(trace.span(0).trace_state()) {
        let state = trace.store(&state);
        (0..trace.span_count()).for_each(|index| trace.span_mut(index).trace_state = state);
    }
}
