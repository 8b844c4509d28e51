//! Choosing finished traces: the keep rules, and an output's `only`.

use crate::config::{Keep, Only, Time};
use crate::model::{SpanRef, Trace, Value};

/// The facts that filters read. Plugins set those under `request.`, on spans from other tracers.
const FIRST_TOKEN: [&str; 3] = [
    "llm.time.first_token",
    "llm.time.first_chunk",
    "request.time_to_first_token",
];
const MODEL: [&str; 5] = [
    "llm.request.model",
    "llm.response.model",
    "inference.model",
    "image.request.model",
    "request.model",
];
const REQUEST_ID: [&str; 5] = [
    "llm.request.id",
    "llm.response.id",
    "inference.request_id",
    "image.response.id",
    "request.id",
];

impl Keep {
    pub(crate) fn is_set(&self) -> bool {
        *self != Self::default()
    }

    /// The name of the first rule that holds.
    pub(crate) fn reason(&self, trace: &Trace) -> Option<&'static str> {
        let is_slow = |limit: Time| {
            let start = trace.spans().map(|span| span.start).min().unwrap_or(0);
            let end = trace.spans().map(|span| span.end).max().unwrap_or(0);
            u128::from(end.saturating_sub(start)) > limit.0.as_nanos()
        };
        let mut stats = trace.tensors().iter().filter_map(|tensor| tensor.stats);
        if self.errors && trace.spans().any(|span| span.failed()) {
            Some("errors")
        } else if self.slower_than.is_some_and(is_slow) {
            Some("slower_than")
        } else if self.has_slow_first_token(trace) {
            Some("first_token_slower_than")
        } else {
            (self.non_finite && stats.any(|stats| !stats.all_finite())).then_some("non_finite")
        }
    }

    pub(crate) fn has_slow_first_token(&self, trace: &Trace) -> bool {
        self.first_token_slower_than.is_some_and(|limit| {
            let first_token = |span: SpanRef<'_>| {
                FIRST_TOKEN
                    .iter()
                    .find_map(|key| match span.facts().get(key)? {
                        Value::Double(seconds) => Some(seconds),
                        _ => None,
                    })
            };
            (trace.spans().filter_map(first_token)).any(|seconds| seconds > limit.0.as_secs_f64())
        })
    }
}

impl Only {
    /// It must be of one of the models and ids, and meet one of the other rules, as far as each is set.
    pub(crate) fn admits(&self, trace: &Trace) -> bool {
        let outcome = Keep {
            errors: self.errors,
            slower_than: self.slower_than,
            first_token_slower_than: self.first_token_slower_than,
            non_finite: self.non_finite,
        };
        has_any(trace, &MODEL, &self.models)
            && has_any(trace, &REQUEST_ID, &self.request_ids)
            && (!outcome.is_set() || outcome.reason(trace).is_some())
    }
}

fn has_any(trace: &Trace, keys: &[&str], wanted: &[String]) -> bool {
    let is_wanted =
        |value| matches!(value, Value::Text(text) if wanted.iter().any(|one| one == text));
    wanted.is_empty()
        || (trace.spans()).any(|span| {
            keys.iter()
                .filter_map(|key| span.facts().get(key))
                .any(is_wanted)
        })
}
