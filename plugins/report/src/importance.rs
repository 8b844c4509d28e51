//! Decides which traces the page must include in full.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, HashMap};

use latency::Request;
use spanloom_plugin::{StatusCode, Trace};

/// How many of the slowest requests are included in full: overall, and for each measure of each model.
const SLOWEST: usize = 100;
const SLOWEST_OF_MODEL: usize = 10;
const MAX_MODELS: usize = 64;
const RECORD_MARGIN: f64 = 1.05;

/// A trace's claim to be included in full, in ascending order.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Importance {
    Ordinary,
    Failed,
    /// Among the slowest so far.
    Slow,
    /// Longer than every earlier trace by a margin, so there can be only a few of these.
    Slowest,
    Nan,
}

/// The longest times so far, in nanoseconds.
#[derive(Default)]
pub(crate) struct Slowest {
    /// The duration in seconds of the last trace that was [`Importance::Slowest`].
    record: f64,
    of_all: Longest,
    /// For each model: the duration, the time to first token and the time per token.
    of_models: HashMap<String, [Longest; 3]>,
}

#[derive(Default)]
struct Longest(BinaryHeap<Reverse<u64>>);

impl Importance {
    /// A trace that is both failed and slow counts as `Failed` while that has room, and otherwise as `Slow`.
    pub(crate) fn of(trace: Trace<'_>, by_time: Self, has_room_for_failed: bool) -> Self {
        let has_failed = trace.spans().any(|span| span.status() == StatusCode::Error);
        match by_time {
            _ if has_nan(trace) => Self::Nan,
            Self::Ordinary if has_failed => Self::Failed,
            Self::Slow if has_failed && has_room_for_failed => Self::Failed,
            _ => by_time,
        }
    }
}

/// Whether the trace has a NaN or an infinity.
pub(crate) fn has_nan(trace: Trace<'_>) -> bool {
    let verdicts = [
        "tensor.first_non_finite.kind",
        "diffusion.first_nan.stage",
        "triton.first_non_finite.candidates",
    ];
    verdicts
        .iter()
        .any(|key| trace.root().attributes().get(key).is_some())
}

pub(crate) fn longest(requests: &[Request]) -> f64 {
    requests
        .iter()
        .map(|request| request.duration)
        .fold(0.0, f64::max)
}

impl Slowest {
    /// Records a trace's requests, and returns its importance by latency alone.
    pub(crate) fn judge(&mut self, requests: &[Request]) -> Importance {
        let slow_ones = requests
            .iter()
            .filter(|request| self.admits(request))
            .count();
        if longest(requests) > RECORD_MARGIN * self.record {
            self.record = longest(requests);
            Importance::Slowest
        } else if slow_ones > 0 {
            Importance::Slow
        } else {
            Importance::Ordinary
        }
    }

    fn admits(&mut self, request: &Request) -> bool {
        let mut is_slow = self.of_all.admits(request.duration, SLOWEST);
        let model = request.model.as_ref().unwrap_or(&request.name);
        // Only a success adds a model, since a client can make up the model name of a failed request.
        if request.error.is_none()
            && self.of_models.len() < MAX_MODELS
            && !self.of_models.contains_key(model)
        {
            self.of_models.insert(model.clone(), Default::default());
        }
        let times = [
            Some(request.duration),
            request.first_token,
            request.per_token,
        ];
        for (longest, seconds) in self
            .of_models
            .get_mut(model)
            .into_iter()
            .flatten()
            .zip(times)
        {
            is_slow |= seconds.is_some_and(|seconds| longest.admits(seconds, SLOWEST_OF_MODEL));
        }
        is_slow
    }
}

impl Longest {
    fn admits(&mut self, seconds: f64, count: usize) -> bool {
        let nanos = (seconds * 1e9) as u64;
        if self.0.len() == count {
            if self.0.peek().is_some_and(|least| nanos <= least.0) {
                return false;
            }
            self.0.pop();
        }
        self.0.push(Reverse(nanos));
        true
    }
}
