//! A model's request, queue and compute times.

use std::collections::BTreeSet;

use spanloom_plugin::{Batch, Instrument, SpanView, StatusCode, key};

use crate::spans::Activities;

const BUCKETS: &[f64] = &[
    0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5,
    5.0, 10.0,
];
const LABELS: &[&str] = &["triton.model_name", "triton.model_version"];

/// The `error.type` values that a server may return for an unknown model or version.
const REFUSALS: [&str; 6] = ["400", "401", "403", "404", "NOT_FOUND", "UNAVAILABLE"];
const MAX_SERVED_MODELS: usize = 4096;

const fn request_duration(labels: &'static [&'static str]) -> Instrument {
    Instrument::histogram("triton.request.duration", "s", BUCKETS)
        .description("The time that a model has a request.")
        .labels(labels)
}

static REQUEST: Instrument =
    request_duration(&["triton.model_name", "triton.model_version", "error.type"]);
/// Has no model labels: a client can make up model names, and each would create a series.
static REFUSED_REQUEST: Instrument = request_duration(&["error.type"]);
static QUEUE: Instrument = Instrument::histogram("triton.queue.duration", "s", BUCKETS)
    .description("The time that a request waits for a model.")
    .labels(LABELS);
static COMPUTE: Instrument = Instrument::histogram("triton.compute.duration", "s", BUCKETS)
    .description("The time that a model computes a request, with its inputs and outputs.")
    .labels(LABELS);

/// Measures requests, and remembers the names and versions that have been served.
#[derive(Default)]
pub(crate) struct RequestMeter(BTreeSet<(String, Option<i64>)>);

impl RequestMeter {
    pub(crate) fn measure(&mut self, span: SpanView<'_>, batch: &mut Batch<'_>) {
        if !REQUEST.is_on() || span.attributes().get("spanloom.unfinished").is_some() {
            return;
        }
        let name = (span.facts().text(key!("inference.model")))
            .or_else(|| span.attributes().text(key!("triton.model_name")))
            .unwrap_or_default();
        // A request that names no version gets one only if it is served.
        let version = span.facts().int(key!("inference.version"));
        let mut instrument = &REQUEST;
        if span.status() != StatusCode::Error {
            if self.0.len() >= MAX_SERVED_MODELS {
                self.0.clear();
            }
            self.0.extend([(name.into(), None), (name.into(), version)]);
        } else if !self.0.contains(&(name.into(), version))
            && (span.live().attributes().text("error.type"))
                .is_some_and(|kind| REFUSALS.contains(&&*kind))
        {
            instrument = &REFUSED_REQUEST;
        }
        batch.measure(span.index(), instrument, span.seconds());
    }
}

pub(crate) fn measure_phases(activities: Activities<'_>, batch: &mut Batch<'_>) {
    if !QUEUE.is_on() {
        return;
    }
    for (instrument, from, to) in [
        (&QUEUE, "QUEUE_START", "COMPUTE_START"),
        (&COMPUTE, "COMPUTE_START", "COMPUTE_END"),
    ] {
        if let Some(seconds) = activities.seconds_between(from, to) {
            batch.measure(activities.0.index(), instrument, seconds);
        }
    }
}
