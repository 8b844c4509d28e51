//! The error in a body or an event.

use spanloom_plugin::api::{Failure, Json, Take};

use crate::fields::Fields;

pub(crate) fn declare(response: &mut Fields) {
    response
        .add(
            Take::Scalar,
            "/object {,/error}/{code,type,error_type,status}",
        )
        .add(Take::Content, "/error /detail")
        .add(Take::Text, "/message");
}

pub(crate) fn is_error(body: Json<'_>) -> bool {
    body.get("error")
        .raw()
        .is_some_and(|error| error != "false")
        || body.is("object", "error")
        || body.is("type", "error")
}

/// Extracts the error, which is an object under `error`, a string under `error`, or the body itself.
pub(crate) fn failure_in(body: Json<'_>, has_content: bool) -> Failure {
    let nested = body.get("error");
    let error = if nested.is_object() { nested } else { body };
    let is_identifier = |kind: &String| {
        (1..=64).contains(&kind.len())
            && kind != "error"
            && (kind.bytes()).all(|byte| byte.is_ascii_alphanumeric() || b"_.-".contains(&byte))
    };
    // Prefer the code to the type, unless the code is a number, which only repeats the HTTP status.
    let code = error.get("code");
    let kind = error.any(&["type", "error_type", "status"]);
    let kinds = [
        code.text().map(String::from),
        kind.or(body.get("error_type")).text().map(String::from),
        code.count().map(|code| code.to_string()),
    ];
    let message = error.any(&["message", "detail", "error"]).or(body);
    let message = if message.is_text() {
        message.text().map(String::from)
    } else {
        error
            .any(&["message", "detail", "error"])
            .raw()
            .map(String::from)
    };
    Failure {
        kind: kinds.into_iter().flatten().find(is_identifier),
        message: message.filter(|message| has_content && !message.is_empty()),
    }
}
