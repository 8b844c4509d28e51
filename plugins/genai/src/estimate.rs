//! Estimates, without a tokenizer, the tokens of a stream that reported no usage.
//!
//! The ratio of tokens to bytes is learnt from each model's other requests. The fit is a line with an
//! intercept, since a chat template adds the same few tokens to every prompt.

use std::collections::BTreeMap;
use std::time::Duration;

use spanloom_plugin::{SpanView, TableView, ValueRef, key, store};

use crate::call::{Call, Role};

const LIFETIME: Duration = Duration::from_secs(7 * 86_400);
/// The prior for a model that has not been seen. It is about right for English.
const USUAL_TOKENS_PER_BYTE: f64 = 0.25;
/// The prior has as much weight as samples whose sizes spread by this fraction of their mean.
const PRIOR_SPREAD: f64 = 0.1;
/// Each new sample multiplies the weight of earlier samples by this factor.
const DECAY: f64 = 0.995;
/// After this many requests for a model, only every sixteenth is sampled.
const EAGER_SAMPLES: u32 = 64;
const MAX_MODELS: usize = 4096;
const MAX_NAME_BYTES: usize = 256;

/// How many requests of each model this instance has seen.
#[derive(Default)]
pub(crate) struct Estimator(BTreeMap<String, u32>);

/// The weighted sums of a least-squares fit of tokens to bytes: of 1, x, y, x² and xy.
#[derive(Clone, Copy, Default)]
struct Fit([f64; 5]);

impl Estimator {
    /// Learns from a call that has usage, or adds an estimate to one that has none.
    pub(crate) fn visit(&mut self, span: SpanView<'_>, call: &mut Call<'_>) {
        let facts = span.facts();
        let Some(output_bytes) = facts
            .double(key!("llm.response.text_bytes"))
            .filter(|_| call.role == Role::Model(Some("chat")))
        else {
            return;
        };
        let input_bytes = facts.double(key!("llm.request.text_bytes"));
        let model = call.models[0].or(call.models[1]).unwrap_or_default();
        let model = &model[..model.floor_char_boundary(MAX_NAME_BYTES)];
        // A job keeps running without its client, and its usage comes with a later poll.
        let is_job = facts.get(key!("llm.response.is_job")).is_some();
        if call.has_usage() {
            if self.wants_sample(model) {
                // Reasoning tokens often have no text in the response, which would skew the fit.
                let is_all_shown = facts
                    .int(key!("llm.usage.reasoning_tokens"))
                    .is_none_or(|tokens| tokens == 0);
                learn(
                    model,
                    [
                        input_bytes.zip(call.input()),
                        call.output()
                            .filter(|_| is_all_shown)
                            .map(|tokens| (output_bytes, tokens)),
                    ],
                );
            }
        } else if call.amounts.is_empty() && has_begun_to_stream(span) && !is_job {
            let [input_fit, output_fit] = recall(model);
            let input = (facts.double(key!("llm.partial.input_tokens")))
                .or(input_bytes.map(|bytes| input_fit.tokens(bytes)));
            let estimates = [
                (
                    key!("gen_ai.estimated.cache_creation_1h.input_tokens"),
                    facts.double(key!("llm.partial.cache_write_1h_tokens")),
                ),
                (key!("gen_ai.estimated.input_tokens"), input),
                (
                    key!("gen_ai.estimated.output_tokens"),
                    Some(output_tokens(facts, output_fit, output_bytes)),
                ),
                (
                    key!("gen_ai.estimated.cache_read.input_tokens"),
                    facts.double(key!("llm.partial.cache_read_tokens")),
                ),
                (
                    key!("gen_ai.estimated.cache_creation.input_tokens"),
                    facts.double(key!("llm.partial.cache_write_tokens")),
                ),
            ];
            let known = estimates
                .into_iter()
                .filter_map(|(key, tokens)| Some((key, ValueRef::Int(tokens?.round() as i64))));
            call.amounts.extend(known);
        }
    }

    fn wants_sample(&mut self, model: &str) -> bool {
        let Some(seen) = self.0.get_mut(model) else {
            if self.0.len() == MAX_MODELS {
                self.0.clear();
            }
            self.0.insert(model.into(), 1);
            return true;
        };
        *seen = seen.wrapping_add(1);
        *seen <= EAGER_SAMPLES || seen.is_multiple_of(16)
    }
}

/// Whether generation had started. A server that reports an error before any output has nothing to bill.
fn has_begun_to_stream(span: SpanView<'_>) -> bool {
    let facts = span.facts();
    let was_cancelled = || {
        span.live()
            .attributes()
            .text("error.type")
            .is_some_and(|kind| kind == "cancelled")
    };
    chunks(facts).is_some()
        || facts.get(key!("llm.partial.input_tokens")).is_some()
        || (facts.boolean(key!("llm.request.stream")) == Some(true) && was_cancelled())
}

fn chunks(facts: TableView<'_>) -> Option<f64> {
    facts
        .double(key!("llm.response.chunks"))
        .or(facts.double(key!("llm.partial.chunks")))
}

fn output_tokens(facts: TableView<'_>, fit: Fit, bytes: f64) -> f64 {
    let chunks = chunks(facts).unwrap_or(0.0);
    let counted = facts
        .double(key!("llm.partial.output_tokens"))
        .unwrap_or(0.0);
    let by_bytes = fit.tokens(bytes);
    // Most servers send one token in each chunk, and some send a running count.
    if counted >= chunks {
        counted
    } else if by_bytes < 1.5 * chunks {
        chunks
    } else {
        by_bytes
    }
}

fn store_key(model: &str) -> String {
    format!("tokens for the bytes of model {model}")
}

/// The fits of the input and of the output.
fn recall(model: &str) -> [Fit; 2] {
    let stored = store::get(store_key(model)).unwrap_or_default();
    let mut sums = stored
        .as_chunks()
        .0
        .iter()
        .map(|&bytes| f64::from_le_bytes(bytes));
    [(); 2].map(|()| Fit([(); 5].map(|()| sums.next().unwrap_or(0.0))))
}

fn learn(model: &str, samples: [Option<(f64, f64)>; 2]) {
    let mut fits = recall(model);
    for (fit, sample) in fits.iter_mut().zip(samples) {
        if let Some((bytes, tokens)) = sample {
            fit.add(bytes, tokens);
        }
    }
    let bytes = Vec::from_iter(fits.iter().flat_map(|fit| fit.0).flat_map(f64::to_le_bytes));
    store::set(store_key(model), bytes, LIFETIME);
}

impl Fit {
    fn add(&mut self, bytes: f64, tokens: f64) {
        // Skip outliers: their tokens come from images, a stored conversation or repetitive text.
        if tokens < 1.0 || tokens > 2.0 * bytes + 200.0 || bytes > 12.0 * tokens + 200.0 {
            return;
        }
        // This weight makes the fit minimise the relative error.
        let weight = tokens.powi(-2);
        for (sum, term) in
            self.0
                .iter_mut()
                .zip([1.0, bytes, tokens, bytes * bytes, bytes * tokens])
        {
            *sum = *sum * DECAY + weight * term;
        }
    }

    fn tokens(self, bytes: f64) -> f64 {
        let [weight, sums @ ..] = self.0;
        if weight == 0.0 || bytes == 0.0 {
            return USUAL_TOKENS_PER_BYTE * bytes;
        }
        let [x, y, xx, xy] = sums.map(|sum| sum / weight);
        let prior = (PRIOR_SPREAD * x).powi(2) + 1.0;
        let slope = ((xy - x * y + prior * USUAL_TOKENS_PER_BYTE) / (xx - x * x + prior)).max(0.0);
        // Far below the sampled sizes the line may be negative, so apply a floor.
        (y + slope * (bytes - x)).max(y / x.max(1.0) * bytes.min(x) / 2.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_fit_finds_the_template_and_the_ratio_despite_an_image() {
        let mut fit = Fit::default();
        assert_eq!(fit.tokens(400.0), 100.0);
        for bytes in [60.0, 300.0, 150.0, 4000.0, 900.0] {
            fit.add(bytes, 30.0 + bytes / 3.0);
        }
        fit.add(80.0, 1500.0);
        for bytes in [30.0, 600.0, 90_000.0] {
            let error = fit.tokens(bytes) / (30.0 + bytes / 3.0) - 1.0;
            assert!(error.abs() < 0.01, "{bytes}: {error}");
        }
    }
}
