//! OpenTelemetry's sampling threshold: `th` in the member `ot` of `tracestate`.
//!
//! It says that a trace was sampled because its 56 bits of randomness were at least that number, so
//! it tells how many requests the trace stands for. That holds only while every tracer follows it.

use crate::model::SpanContext;

const BITS: u32 = 56;
const DIGITS: usize = 14;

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
