//! OpenTelemetry's sampling threshold: `th` in the member `ot` of `tracestate`.
//!
//! It says that a trace was sampled because its 56 bits of randomness were at least that number, so
//! it tells how many requests the trace stands for. That holds only while every tracer follows it.

use crate::model::{SpanContext, TraceId};

const BITS: u32 = 56;
const DIGITS: usize = 14;

/// Which threshold is true of a recorded request.
#[derive(Clone, Copy)]
pub(crate) enum Threshold {
    Unknown,
    Inherited,
    OfRatio(f64),
}

impl Threshold {
    /// Updates the threshold in the context's `tracestate`, and removes it if it is unknown.
    #[inline]
    pub(crate) fn write(self, context: &mut SpanContext) {
        let changed = match self {
            Self::Unknown => context.tracestate().and_then(without_threshold),
            Self::Inherited => None,
            Self::OfRatio(ratio) => Some(of_ratio(ratio, context.trace_id)),
        };
        if let Some(state) = changed {
            context.state = (!state.is_empty()).then(|| state.into());
        }
    }
}

/// How many requests a sampled context stands for, if it has a threshold that agrees with its randomness.
pub(super) fn weight(context: &SpanContext) -> Option<f64> {
    let values = context
        .tracestate()?
        .split(',')
        .find_map(|member| member.strip_prefix("ot="))?;
    let number = |key| {
        let digits = values
            .split(';')
            .find_map(|value| value.strip_prefix(key))?;
        let is_hex = digits
            .bytes()
            .all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'));
        let number = u64::from_str_radix(digits, 16).ok().filter(|_| is_hex)?;
        // Zeros at the end are left out.
        Some(number << (4 * DIGITS.checked_sub(digits.len())?))
    };
    let threshold = number("th:")?;
    let randomness = number("rv:").unwrap_or(context.trace_id.0.get() as u64 & ((1 << BITS) - 1));
    (randomness >= threshold).then(|| (1u64 << BITS) as f64 / ((1 << BITS) - threshold) as f64)
}

/// Whether a ratio samples the trace. This is the test of OpenTelemetry's SDKs for Go and Rust.
#[inline]
pub(super) fn is_within(ratio: f64, trace_id: TraceId) -> bool {
    (trace_id.0.get() as u64 >> 1) < bound(ratio)
}

#[inline]
fn bound(ratio: f64) -> u64 {
    (ratio * (1u64 << 63) as f64) as u64
}

/// The `tracestate` of a new trace that [`is_within`] a ratio.
///
/// The ratio test uses different bits of the trace id than a threshold does, and samples low values instead
/// of high ones. So the bits that it used are inverted and written as explicit randomness (`rv`).
fn of_ratio(ratio: f64, trace_id: TraceId) -> String {
    let threshold = (1 << BITS) - bound(ratio).div_ceil(1 << (63 - BITS));
    let randomness = !(trace_id.0.get() as u64) >> (64 - BITS);
    let digits = format!("{threshold:0DIGITS$x}");
    let length = digits.trim_end_matches('0').len().max(1);
    format!("ot=th:{};rv:{randomness:0DIGITS$x}", &digits[..length])
}

/// `state` without its threshold, if it has one.
pub(crate) fn without_threshold(state: &str) -> Option<String> {
    let values = state
        .split(',')
        .find_map(|member| member.strip_prefix("ot="))?;
    let (thresholds, rest): (Vec<_>, Vec<_>) = values
        .split(';')
        .partition(|value| value.starts_with("th:"));
    // A member that has been changed comes first.
    let changed = (!rest.is_empty()).then(|| format!("ot={}", rest.join(";")));
    let others = state.split(',').filter(|member| !member.starts_with("ot="));
    let members: Vec<_> = changed.as_deref().into_iter().chain(others).collect();
    (!thresholds.is_empty()).then(|| members.join(","))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn context(randomness: u64, state: &str) -> SpanContext {
        SpanContext::parse(
            &format!("00-ff{:016x}{randomness:014x}-00000000000000ab-01", 1),
            Some(state),
        )
        .unwrap()
    }

    #[test]
    fn a_threshold_counts_only_if_the_randomness_reaches_it() {
        const HIGH: u64 = (1 << BITS) - 1;
        for (randomness, state, expected) in [
            (0, "ot=th:0", Some(1.0)),
            (HIGH, "a=b,ot=x:y;th:c", Some(4.0)),
            (1, "ot=th:c", None),
            (1, "ot=th:8;rv:90000000000000", Some(2.0)),
            (HIGH, "ot=th:+8", None),
            (HIGH, "ot=th:000000000000000", None),
            (HIGH, "not=th:8", None),
        ] {
            assert_eq!(weight(&context(randomness, state)), expected, "{state}");
        }
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn a_ratios_threshold_is_true_of_all_that_it_samples(ratio in 1e-6..1.0f64, share in 0.0..1.0f64, is_last: bool) {
            let low = if is_last { 2 * bound(ratio) - 1 } else { 2 * bound(ratio * share) };
            let trace_id = TraceId::nonzero(1 << 64 | u128::from(low));
            prop_assert!(is_within(ratio, trace_id));
            let weight = weight(&context(0, &of_ratio(ratio, trace_id))).unwrap();
            prop_assert!((weight * ratio - 1.0).abs() < 1e-9);
        }

        #[test]
        fn only_the_threshold_is_taken_out(before in "(a=th:1,)?", digits in "[0-9a-g]{0,16}", rest in "(;rv:[0-9a-f]{0,15})?", randomness in 0..1u64 << BITS) {
            let state = format!("{before}ot=th:{digits}{rest}");
            prop_assert!(weight(&context(randomness, &state)).is_none_or(|weight| weight >= 1.0));
            let kept = [rest.replacen(';', "ot=", 1), before.replace(',', "")];
            let expected: Vec<_> = kept.into_iter().filter(|member| !member.is_empty()).collect();
            let stripped = without_threshold(&state).unwrap();
            prop_assert_eq!(without_threshold(&stripped), None);
            prop_assert_eq!(stripped, expected.join(","));
        }
    }
}
