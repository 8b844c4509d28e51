//! The consecutive parts of a request's time, as far as its engine reports them.

/// The time before the first token that the engine's own phases do not cover. It is spent in an unreported
/// queue, on the network, and in tokenizing.
pub const WAIT: &str = "wait";
pub(crate) const QUEUE: &str = "queue";
/// All of the time before the first token, when the engine reports neither queue nor prefill time.
pub(crate) const UNDIVIDED: &str = "first token";
pub(crate) const DECODE: &str = "decode";
const PREFILL: &str = "prefill";

const BEFORE_FIRST_TOKEN: [(&str, &str); 4] = [
    (QUEUE, "gen_ai.latency.time_in_queue"),
    ("model load", "gen_ai.latency.time_in_model_load"),
    (PREFILL, "gen_ai.latency.time_in_model_prefill"),
    ("KV transfer", "gen_ai.latency.kv_cache_transfer_time"),
];

const OF_TENSOR_MODEL: [(&str, &str); 4] = [
    (QUEUE, "triton.duration.queue"),
    ("input", "triton.duration.input"),
    ("infer", "triton.duration.infer"),
    ("output", "triton.duration.output"),
];

/// A part of a request's time. Each begins where the one before it ends.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Phase {
    /// Such as `queue`, `prefill` or [`WAIT`].
    pub name: &'static str,
    /// Its length.
    pub seconds: f64,
}

/// Seconds to the first token of a span that took `duration`. `attribute` looks up a numeric attribute.
pub fn first_token(duration: f64, attribute: impl Fn(&'static str) -> Option<f64>) -> Option<f64> {
    let seconds = |key| attribute(key).filter(|seconds| (0.0..=f64::MAX).contains(seconds));
    seconds("gen_ai.response.time_to_first_chunk")
        .or_else(|| seconds("gen_ai.latency.time_to_first_token"))
        // A response that is not streamed ends when its decoding does.
        .or_else(|| Some(duration - seconds("gen_ai.latency.time_in_model_decode")?))
        .map(|seconds| seconds.clamp(0.0, duration))
}

/// Seconds for each token after the first. `tokens` is the total of all `choices`, which are decoded side
/// by side in `decode_seconds`.
pub fn per_token(decode_seconds: f64, tokens: f64, choices: Option<f64>) -> Option<f64> {
    let later_tokens = tokens / choices.unwrap_or(1.0).max(1.0) - 1.0;
    // Under a millisecond of decoding means that the response came in one piece.
    (later_tokens >= 1.0 && decode_seconds > 1e-3).then(|| decode_seconds / later_tokens)
}

/// The phases of a span that took `duration`. They add up to no more than that.
pub fn phases(duration: f64, attribute: impl Fn(&'static str) -> Option<f64>) -> Vec<Phase> {
    let Some(first_token) = first_token(duration, &attribute) else {
        return reported(&OF_TENSOR_MODEL, duration, attribute);
    };
    let mut phases = reported(&BEFORE_FIRST_TOKEN, first_token, attribute);
    let rest = (first_token - phases.iter().map(|phase| phase.seconds).sum::<f64>()).max(0.0);
    let has = |name| phases.iter().any(|phase| phase.name == name);
    let (position, name) = if has(PREFILL) {
        (0, WAIT)
    } else if has(QUEUE) {
        (phases.len(), WAIT)
    } else {
        (phases.len(), UNDIVIDED)
    };
    phases.insert(
        position,
        Phase {
            name,
            seconds: rest,
        },
    );
    phases.push(Phase {
        name: DECODE,
        seconds: duration - first_token,
    });
    phases
}

/// The phases that the span reports, truncated to fit in `room` seconds.
fn reported(
    keys: &[(&'static str, &'static str)],
    mut room: f64,
    attribute: impl Fn(&'static str) -> Option<f64>,
) -> Vec<Phase> {
    let phase = |&(name, key): &(_, _)| {
        let seconds = attribute(key).filter(|&seconds| seconds >= 0.0)?.min(room);
        room -= seconds;
        Some(Phase { name, seconds })
    };
    keys.iter().filter_map(phase).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn of(attributes: &[(&str, f64)]) -> Vec<(&'static str, f64)> {
        let find = |key: &str| attributes.iter().find(|(end, _)| key.ends_with(end));
        let phases = phases(16.0, |key| find(key).map(|&(_, seconds)| seconds));
        phases
            .iter()
            .map(|phase| (phase.name, phase.seconds))
            .collect()
    }

    #[test]
    fn what_the_engine_does_not_account_for_is_the_wait() {
        let divided = [("wait", 13.0), ("prefill", 0.5), ("decode", 2.5)];
        assert_eq!(of(&[("first_chunk", 13.5), ("prefill", 0.5)]), divided);
        assert_eq!(of(&[("decode", 2.5), ("prefill", 0.5)]), divided);
        assert_eq!(
            of(&[("first_token", 4.0), ("in_queue", 3.0)]),
            [("queue", 3.0), ("wait", 1.0), ("decode", 12.0)]
        );
        assert_eq!(
            of(&[("first_chunk", 4.0)]),
            [("first token", 4.0), ("decode", 12.0)]
        );
    }

    #[test]
    fn times_that_cannot_be_true_stay_within_the_request() {
        assert_eq!(
            of(&[
                ("first_chunk", 99.0),
                ("prefill", f64::INFINITY),
                ("in_queue", f64::NAN)
            ]),
            [("wait", 0.0), ("prefill", 16.0), ("decode", 0.0)]
        );
        assert_eq!(of(&[("first_chunk", -1.0)]), []);
    }
}
