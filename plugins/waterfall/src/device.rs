//! Draws a GPU-timed span at the time that the device ran it.

use std::ops::Range;

use spanloom_plugin::Span;

use crate::text::duration;

pub(crate) const TIME: &str = "spanloom.device_time";
pub(crate) const DELAY: &str = "spanloom.device_delay";

/// The device's interval, or else the host's.
pub(crate) fn shown_time(span: Span<'_>) -> Range<u64> {
    let nanos = |key| Some((span.attributes().double(key)? * 1e9).round() as u64);
    let Some(length) = nanos(TIME) else {
        return span.start()..span.end().max(span.start());
    };
    let start = span.start().saturating_add(nanos(DELAY).unwrap_or(0));
    start..start.saturating_add(length)
}

pub(crate) fn note(span: Span<'_>) -> Option<String> {
    let on_host = || format!("device time; {} on the host", duration(span.seconds()));
    span.attributes().double(TIME).map(|_| on_host())
}
