//! Finds what a model's slow requests have in common, compared with the rest.
//!
//! Requests are split into slow and other at several thresholds, and each trait is tested at each split. A
//! trait is reported only if the difference is large and passes Fisher's exact test, corrected for the number
//! of tests. The requests with that trait are then removed, and the search repeats on the others.

mod contrast;
mod explain;
mod load;
mod ranking;
mod sample;
mod stages;
#[cfg(test)]
mod tests;

use serde::Serialize;

use self::sample::{Names, Sample};
use crate::Request;

/// Further models are not analysed. Together with the size of a sample, this bounds the memory.
const MAX_MODELS: usize = 32;

/// Keeps a bounded random sample of each model's successful requests.
#[derive(Default)]
pub struct Analysis {
    samples: Vec<Sample>,
    names: Names,
    /// The number of load intervals stored across all models.
    intervals: usize,
    has_left_out_models: bool,
}

/// The findings for one model.
#[derive(Debug, Serialize)]
pub struct Explanation {
    /// The model, or the span name for requests without a model.
    pub model: String,
    /// The number of successful requests seen for the model.
    pub requests: u64,
    /// Empty if nothing stands out.
    pub groups: Vec<SlowGroup>,
    /// The sentence to show if `groups` is empty.
    pub otherwise: String,
}

/// Requests that were slow in the same way.
#[derive(Debug, Serialize)]
pub struct SlowGroup {
    /// What was slow.
    pub measure: Measure,
    /// The fixed part of the slowness threshold: each request took at least this many seconds.
    pub at_least: f64,
    /// The seconds added to the threshold for each output token.
    pub and_per_token: f64,
    /// A sentence that says how many requests were slow, and how slow.
    pub text: String,
    /// What the requests have in common.
    pub causes: Vec<Cause>,
}

/// One finding.
#[derive(Debug, Serialize)]
pub struct Cause {
    /// A sentence, with its numbers.
    pub text: String,
    /// The condition met by the requests that `text` describes.
    pub condition: Option<Condition>,
    /// Whether `text` describes the requests that the slow ones waited for.
    pub is_about_others: bool,
}

/// The time that requests are compared by. Time to first token and time per token are used when known, so
/// that a long answer does not count as slow.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub enum Measure {
    /// The time to the first token.
    FirstToken,
    /// The time for each later token.
    PerToken,
    /// The whole time of a request with output tokens, scaled to an answer of the usual length.
    DurationForLength,
    /// The whole time of any other request.
    Duration,
}

/// Something that a request has or lacks.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[serde(rename_all = "camelCase", tag = "kind", content = "value")]
pub enum Condition {
    /// This key has this value.
    Attribute(String, String),
    /// At least this many input tokens.
    InputTokens(f64),
    /// At least this many others were in flight.
    InFlight(f64),
    /// Less than half of the prompt came from the cache.
    CacheMiss,
}

impl Analysis {
    /// Adds a request. Returns its model's index, for [`explain`](Self::explain), and the number of requests
    /// seen for that model. Returns `None` if the request failed or does not count, or if there are too many
    /// models.
    pub fn add(&mut self, request: &Request) -> Option<(usize, u64)> {
        if request.is_repeat {
            return None;
        }
        let model = request.model.as_ref().unwrap_or(&request.name);
        let known = self
            .samples
            .iter()
            .position(|sample| sample.model == *model);
        if request.error.is_some() || request.is_unfinished {
            self.samples[known?].load.add(request, &mut self.intervals);
            return None;
        }
        let number = known.unwrap_or(self.samples.len());
        if number == MAX_MODELS {
            self.has_left_out_models = true;
            return None;
        }
        self.samples
            .extend(known.is_none().then(|| Sample::new(model)));
        let sample = &mut self.samples[number];
        sample.load.add(request, &mut self.intervals);
        sample.add(request, &mut self.names);
        Some((number, sample.seen))
    }

    /// The findings for a model, given the index that [`add`](Self::add) returned.
    pub fn explain(&self, model: usize) -> Explanation {
        explain::explain(&self.samples[model], &self.names)
    }

    /// The findings for each model, in the order of their first requests.
    pub fn explain_all(&self) -> impl Iterator<Item = Explanation> {
        (0..self.samples.len()).map(|model| self.explain(model))
    }

    /// A notice for the user, if some models were left out because there were too many.
    pub fn left_out(&self) -> Option<String> {
        (self.has_left_out_models)
            .then(|| format!("Only the first {MAX_MODELS} models are analysed."))
    }
}
