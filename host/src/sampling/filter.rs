//! Choosing finished traces: the keep rules, and an output's `only`.

use crate::config::{Keep, Only, Time};
use crate::model::facts::{self, Kind};
use crate::model::{SpanRef, Trace, Value};

impl Keep {
    pub(crate) fn is_set(&self) -> bool {
        *self != Self::default()
    }

    /// The name of the first rule that holds.
    pub(crate) fn reason(&self, trace: &Trace) -> Option<&'static str> {
        let is_slow = |limit: Time| {
            let end = trace.spans().map(|span| span.end).max().unwrap_or(0);
            u128::from(end.saturating_sub(request_start(trace))) > limit.0.as_nanos()
                && trace.span(0).facts().get("request.only_listens").is_none()
        };
        let stats = || trace.tensors().iter().filter_map(|tensor| tensor.stats);
        if self.errors && trace.spans().any(|span| span.failed()) {
            Some("errors")
        } else if self.slower_than.is_some_and(is_slow) {
            Some("slower_than")
        } else if self.has_slow_first_token(trace) {
            Some("first_token_slower_than")
        } else if self.nan && stats().any(|stats| stats.nans > 0) {
            Some("nan")
        } else {
            (self.non_finite && stats().any(|stats| !stats.all_finite())).then_some("non_finite")
        }
    }

    pub(crate) fn has_slow_first_token(&self, trace: &Trace) -> bool {
        self.first_token_slower_than.is_some_and(|limit| {
            let first_token = |span: SpanRef<'_>| {
                facts::names(Kind::FirstToken).find_map(|key| match span.facts().get(key)? {
                    Value::Double(seconds) => Some(seconds),
                    _ => None,
                })
            };
            (trace.spans().filter_map(first_token)).any(|seconds| seconds > limit.0.as_secs_f64())
        })
    }
}

impl Only {
    /// Whether `trace` passes every filter that is set. It must match one of the models and ids, start
    /// within the period, have each attribute, and meet at least one of the error, latency or NaN rules.
    pub(crate) fn admits(&self, trace: &Trace) -> bool {
        let outcome = Keep {
            errors: self.errors,
            slower_than: self.slower_than,
            first_token_slower_than: self.first_token_slower_than,
            non_finite: self.non_finite,
            nan: self.nan,
        };
        let is_listed = || self.trace_ids.iter().any(|id| id.0 == trace.id.0.get());
        let start = || i128::from(trace.unix_nanos(request_start(trace)));
        (self.trace_ids.is_empty() || is_listed())
            && (self.since).is_none_or(|since| start() >= since.0.as_nanosecond())
            && (self.until).is_none_or(|until| start() < until.0.as_nanosecond())
            && has_any(trace, Kind::Model, &self.models)
            && has_any(trace, Kind::RequestId, &self.request_ids)
            && (self.attributes.iter()).all(|(key, wanted)| has_attribute(trace, key, wanted))
            && (!outcome.is_set() || outcome.reason(trace).is_some())
    }
}

/// The request's start time. Ignores spans that ended before their parent began, such as inferred tool
/// calls.
fn request_start(trace: &Trace) -> u64 {
    let is_within = |span: &SpanRef<'_>| {
        span.parent
            .is_none_or(|parent| span.end > trace.span(parent).start)
    };
    trace
        .spans()
        .filter(is_within)
        .map(|span| span.start)
        .min()
        .unwrap_or(0)
}

/// Whether some span, or its resource, has one of the `wanted` values under `key`.
fn has_attribute(trace: &Trace, key: &str, wanted: &[String]) -> bool {
    let has = |text: &str| wanted.iter().any(|one| one == text);
    let is_wanted = |value| match value {
        Value::Text(text) => has(text),
        Value::Texts(texts) => texts.iter().any(|text| has(text)),
        Value::Int(number) => has(itoa::Buffer::new().format(number)),
        Value::Bool(boolean) => has(if boolean { "true" } else { "false" }),
        _ => false,
    };
    trace.spans().any(|span| {
        let resource = span.origin().resource.attributes.read();
        (span.attributes().get(key).or_else(|| resource.get(key))).is_some_and(is_wanted)
    })
}

fn has_any(trace: &Trace, kind: Kind, wanted: &[String]) -> bool {
    let is_wanted =
        |value| matches!(value, Value::Text(text) if wanted.iter().any(|one| one == text));
    wanted.is_empty()
        || (trace.spans()).any(|span| {
            facts::names(kind)
                .filter_map(|key| span.facts().get(key))
                .any(is_wanted)
        })
}
