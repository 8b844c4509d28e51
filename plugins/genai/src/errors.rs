//! Removes an upstream's error text from a span, since it may echo a prompt.

use spanloom_plugin::{SpanMut, StatusCode};

const MESSAGE: &str = "exception.message";

/// Replaces an error status message with the error type. Another tracer's span may have the error text in its
/// status even if no event has it.
pub(crate) fn remove_status_text(span: SpanMut<'_>) {
    if span.status() == StatusCode::Error {
        let kind = span.attributes().text("error.type").unwrap_or_default();
        span.set_status(StatusCode::Error, &kind);
    }
}

/// Replaces each sensitive exception message with the exception's type.
pub(crate) fn remove_content(span: SpanMut<'_>) {
    for event in span
        .events()
        .iter()
        .filter(|event| event.name == "exception")
    {
        // Without the content grant, a sensitive message appears to be absent.
        let mut entries = event.attributes.entries(MESSAGE).into_iter();
        let message = entries.find(|entry| entry.key == MESSAGE);
        if message.as_ref().is_some_and(|message| !message.sensitive) {
            continue;
        }
        let kind = event.attributes.text("exception.type").unwrap_or_default();
        let attributes = span.event_attributes(event.index);
        attributes.remove("exception.stacktrace");
        attributes.remove(MESSAGE);
        attributes.set(MESSAGE, &*kind);

        // The host's own status never contains the message, but another tracer's status repeats it.
        let (status, text) = (
            span.status_message(),
            message.as_ref().and_then(|m| m.value.as_text()),
        );
        if span.status() == StatusCode::Error
            && text.map_or(status.is_empty(), |text| status.contains(text))
        {
            span.set_status(StatusCode::Error, &kind);
        }
    }
}
