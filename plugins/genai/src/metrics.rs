//! The conventions' four histograms, and a counter of the tokens that were only estimated.

use spanloom_plugin::{Batch, Instrument, Snapshot, SpanView, StatusCode, key};

use crate::call::Call;
use crate::counting::Verdict;
use crate::served::ServedModels;

const LABELS_OF_FAILURE: [&str; 8] = [
    // `error.type` differs between servers, so only the status code reliably identifies a client error.
    "http.response.status_code",
    "error.type",
    "gen_ai.operation.name",
    "gen_ai.provider.name",
    "server.address",
    "server.port",
    "gen_ai.request.model",
    "gen_ai.response.model",
];
const LABELS_AND_ERROR: &[&str] = LABELS_OF_FAILURE.split_at(1).1;
const LABELS: &[&str] = LABELS_OF_FAILURE.split_at(2).1;
const LABELS_WITHOUT_MODEL: &[&str] = LABELS_OF_FAILURE.split_at(6).0;

const fn duration() -> Instrument {
    const BUCKETS: &[f64] = &[
        0.01, 0.02, 0.04, 0.08, 0.16, 0.32, 0.64, 1.28, 2.56, 5.12, 10.24, 20.48, 40.96, 81.92,
    ];
    Instrument::histogram("gen_ai.server.request.duration", "s", BUCKETS)
        .description("The time from a request's start to its last byte.")
        .labels(LABELS_AND_ERROR)
}

const fn tokens(kind: &'static [(&str, &str)]) -> Instrument {
    const BUCKETS: &[f64] = &[
        1.0,
        4.0,
        16.0,
        64.0,
        256.0,
        1024.0,
        4096.0,
        16_384.0,
        65_536.0,
        262_144.0,
        1_048_576.0,
        4_194_304.0,
        16_777_216.0,
        67_108_864.0,
    ];
    Instrument::histogram("gen_ai.client.token.usage", "{token}", BUCKETS)
        .description("The input or output tokens of a request.")
        .labels(LABELS)
        .fixed_labels(kind)
}

static DURATION: Instrument = duration();
/// The fixed label is a default, since another tracer's failed span may have no `error.type`.
static FAILED_DURATION: Instrument = duration()
    .labels(&LABELS_OF_FAILURE)
    .fixed_labels(&[("error.type", "_OTHER")]);
/// Has no model labels: a client can make up model names, and each would create a series.
static REFUSED_DURATION: Instrument = duration()
    .labels(LABELS_WITHOUT_MODEL)
    .fixed_labels(&[("error.type", "_OTHER")]);
static INPUT_TOKENS: Instrument = tokens(&[("gen_ai.token.type", "input")]);
static OUTPUT_TOKENS: Instrument = tokens(&[("gen_ai.token.type", "output")]);
static FIRST_TOKEN: Instrument = Instrument::histogram(
    "gen_ai.server.time_to_first_token",
    "s",
    &[
        0.001, 0.005, 0.01, 0.02, 0.04, 0.06, 0.08, 0.1, 0.25, 0.5, 0.75, 1.0, 2.5, 5.0, 7.5, 10.0,
        20.0, 40.0, 80.0, 160.0,
    ],
)
.description("The time to the first token of a request that got one.")
.labels(LABELS);
static PER_TOKEN: Instrument = Instrument::histogram(
    "gen_ai.server.time_per_output_token",
    "s",
    &[
        0.01, 0.025, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.75, 1.0, 2.5,
    ],
)
.description("The time for each token after the first, of a request that succeeded.")
.labels(LABELS);

const fn estimates(kind: &'static [(&str, &str)]) -> Instrument {
    Instrument::counter("gen_ai.estimated.tokens", "{token}")
        .description("The estimated tokens of the streams that gave no usage.")
        .labels(LABELS)
        .fixed_labels(kind)
}

static ESTIMATED_INPUT: Instrument = estimates(&[("gen_ai.token.type", "input")]);
static ESTIMATED_OUTPUT: Instrument = estimates(&[("gen_ai.token.type", "output")]);

pub(crate) fn measure(
    snapshot: &Snapshot<'_>,
    calls: &[Call<'_>],
    verdicts: &[Verdict],
    served: &mut ServedModels,
    batch: &mut Batch<'_>,
) {
    if !DURATION.is_on() {
        return;
    }
    for ((span, call), verdict) in snapshot.spans().zip(calls).zip(verdicts) {
        if verdict.is_request {
            call.measure_times(span, served, batch);
        }
        for (counts, instrument, key) in [
            (
                verdict.counts_usage,
                &INPUT_TOKENS,
                key!("gen_ai.usage.input_tokens"),
            ),
            (
                verdict.counts_usage,
                &OUTPUT_TOKENS,
                key!("gen_ai.usage.output_tokens"),
            ),
            (
                verdict.counts_estimate,
                &ESTIMATED_INPUT,
                key!("gen_ai.estimated.input_tokens"),
            ),
            (
                verdict.counts_estimate,
                &ESTIMATED_OUTPUT,
                key!("gen_ai.estimated.output_tokens"),
            ),
        ] {
            if let Some(tokens) = call.amount(key).filter(|_| counts) {
                batch.measure(span.index(), instrument, tokens);
            }
        }
    }
}

impl Call<'_> {
    fn measure_times(&self, span: SpanView<'_>, served: &mut ServedModels, batch: &mut Batch<'_>) {
        let (index, seconds) = (span.index(), span.seconds());
        // Measure failed requests too. Clients cancel the slowest streams, so omitting them would hide the
        // tail.
        if let Some(first_token) = self.first_token {
            batch.measure(index, &FIRST_TOKEN, first_token);
        }
        if span.attributes().get(key!("spanloom.unfinished")).is_some() {
            return;
        }
        if span.status() == StatusCode::Error {
            let is_refused = self.first_token.is_none() && served.was_refused(span);
            let instrument = if is_refused {
                &REFUSED_DURATION
            } else {
                &FAILED_DURATION
            };
            return batch.measure(index, instrument, seconds);
        }
        served.note(span);
        batch.measure(index, &DURATION, seconds);
        let Some(first_token) = self.first_token else {
            return;
        };
        // The output count is summed over the choices, which are generated in parallel.
        let tokens = self.output().unwrap_or(0.0) / self.choices.unwrap_or(1.0).max(1.0);
        if tokens >= 2.0 {
            batch.measure(index, &PER_TOKEN, (seconds - first_token) / (tokens - 1.0));
        }
    }
}

#[cfg(test)]
mod tests {
    use spanloom_plugin::testing::TestTrace;

    use crate::Genai;

    #[test]
    fn a_request_with_attempts_counts_once_with_the_tokens_of_the_one_that_has_them() {
        let trace = TestTrace::new("POST");
        let attempts = [(); 2].map(|()| trace.root().add_child("attempt", 0, 1));
        for span in [trace.root(), attempts[0], attempts[1]] {
            span.set_fact("llm.operation", "chat");
        }
        attempts[1].set_fact("llm.usage.input_tokens", 7);
        trace.enrich(&mut Genai::default()).unwrap();
        assert_eq!(trace.measurements("gen_ai.server.request.duration"), [1.0]);
        assert_eq!(trace.measurements("gen_ai.client.token.usage"), [7.0]);
    }

    #[test]
    fn time_per_token_needs_two_tokens_in_a_choice_and_a_success() {
        for (tokens, choices, fails, expected) in [
            (4, 1, false, &[0.25][..]),
            (8, 2, false, &[0.25]),
            (1, 1, false, &[]),
            (2, 2, false, &[]),
            (4, 1, true, &[]),
        ] {
            let trace = TestTrace::new("POST");
            let span = trace.root();
            span.set_fact("llm.operation", "chat");
            span.set_fact("llm.time.first_chunk", 0.25);
            span.set_fact("llm.usage.output_tokens", tokens);
            span.set_fact("llm.request.choices", choices);
            if fails {
                span.set_status(spanloom_plugin::StatusCode::Error, "");
            }
            trace.enrich(&mut Genai::default()).unwrap();
            assert_eq!(
                trace.measurements("gen_ai.server.time_per_output_token"),
                expected
            );
        }
    }
}
