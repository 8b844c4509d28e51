//! Detects formats that users mistake for OTLP traces, so that an error can name them.

/// Only this much of the start is looked at.
pub(crate) const START_BYTES: usize = 4096;

/// A sender may forget its `Content-Encoding`.
const BY_START: [(&[u8], &str); 2] = [
    (b"\x1f\x8b", "compressed with gzip"),
    (b"\x28\xb5\x2f\xfd", "compressed with zstd"),
];

const BY_MARK: [(&str, &str); 8] = [
    ("\"resourceMetrics\"", "OTLP metrics"),
    ("\"resourceLogs\"", "OTLP logs"),
    ("\"resourceSpans\"", "OTLP/JSON"),
    ("\"traceID\"", "Jaeger's JSON"),
    ("\"localEndpoint\"", "Zipkin's JSON"),
    ("\"traceEvents\"", "a Chrome trace"),
    ("\"ph\"", "a Chrome trace"),
    (
        "\"trace_id\": \"0x",
        "the output of OpenTelemetry's console exporter",
    ),
];

/// The detected format, phrased to follow "it is" in an error message.
pub(crate) fn name_of(bytes: &[u8]) -> Option<&'static str> {
    let start = &bytes[..bytes.len().min(START_BYTES)];
    let text = String::from_utf8_lossy(start);
    let by_start = BY_START.iter().find(|(magic, _)| start.starts_with(magic));
    let by_mark = || BY_MARK.iter().find(|(mark, _)| text.contains(mark));
    (by_start.map(|row| row.1))
        .or_else(|| by_mark().map(|row| row.1))
        .or(is_protobuf(start).then_some("protobuf"))
}

/// Whether `start` looks like an OTLP protobuf request. Its first tag, 0x0a, is also a line feed, so
/// require the tag 0x12 too, which text does not contain.
pub(crate) fn is_protobuf(start: &[u8]) -> bool {
    let is_text = matches!(
        start,
        [_, 0, ..] | [_, b'{', b'"', ..] | [_, b'[', b'{', ..]
    );
    start.starts_with(&[0x0a]) && start.contains(&0x12) && !is_text
}
