//! Takes the text of an upstream's error out of a span, since it may echo a prompt.

use spanloom_plugin::{SpanMut, StatusCode};

const MESSAGE: &str = "exception.message";

/// For another tracer's span, whose status may have the text though no event does.
pub(crate) fn remove_status_text(span: SpanMut<'_>) {
    if span.status() == StatusCode::Error {
        let kind = span.attributes().text("error.type").unwrap_or_default();
        span.set_status(StatusCode::Error, &kind);
    }
}

/// Leaves the error's type in place of each such text.
pub(crate) fn remove_content(span: SpanMut<'_>) {
    for event in span
        .events()
        .iter()
        .filter(|event| event.name == "exception")
    {
        // Without the grant of content, a sensitive message is not seen.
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

        // The host's own status has none of the text. Another tracer's repeats it.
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
