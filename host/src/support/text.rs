//! Text for error messages and logs.

use std::borrow::Cow;
use std::error::Error;

/// The longest prefix of `text` that has at most `bytes` bytes.
pub(crate) fn head(text: &str, bytes: usize) -> &str {
    &text[..text.floor_char_boundary(bytes)]
}

/// Makes untrusted text safe for one log line, by truncating it and escaping control characters.
pub(crate) fn printable(text: &str) -> String {
    const MAX_BYTES: usize = 1024;
    let mut out = String::new();
    for c in head(text, MAX_BYTES).chars() {
        match c.is_control() {
            true => out.extend(c.escape_default()),
            false => out.push(c),
        }
    }
    if text.len() > MAX_BYTES {
        out.push('…');
    }
    out
}

/// Escapes the control characters in `text`, except newline. Prometheus's format has an escape only for
/// newline, so the others would reach a terminal unescaped.
pub(crate) fn for_prometheus(text: &str) -> Cow<'_, str> {
    let needs_escape = |c: char| c.is_control() && c != '\n';
    // Nearly all values are printable ASCII, which is far quicker to test for.
    let is_plain = (text.bytes()).fold(true, |all, byte| all & matches!(byte, b' '..=b'~'));
    if is_plain || !text.contains(needs_escape) {
        return text.into();
    }
    let mut escaped = String::new();
    for c in text.chars() {
        if needs_escape(c) {
            escaped.extend(c.escape_default());
        } else {
            escaped.push(c);
        }
    }
    escaped.into()
}

/// An error and its causes, without the repeats that wrappers add.
pub(crate) fn causes(error: &(dyn Error + 'static)) -> String {
    let mut text = error.to_string();
    for cause in std::iter::successors(error.source(), |&error| error.source()) {
        let cause = cause.to_string();
        if !text.contains(&cause) {
            text = format!("{text}: {cause}");
        }
    }
    text
}

/// The known name that is most like a mistyped one.
pub(crate) fn nearest<T: AsRef<str>>(typed: &str, known: impl IntoIterator<Item = T>) -> Option<T> {
    // Also compare the last segments: a correct name in the wrong section is as likely as a misspelling.
    let last = |key: &str| key.rsplit('.').next().unwrap_or(key).to_owned();
    let likeness = |name: &T| {
        strsim::normalized_damerau_levenshtein(typed, name.as_ref())
            + strsim::normalized_damerau_levenshtein(&last(typed), &last(name.as_ref()))
    };
    (known.into_iter()).max_by(|a, b| likeness(a).total_cmp(&likeness(b)))
}

/// The text of a file as editors save it: UTF-8 with or without a byte-order mark, or UTF-16
/// with one.
pub(crate) fn read_file(path: &std::path::Path) -> std::io::Result<String> {
    let bytes = std::fs::read(path)?;
    match encoding_rs::UTF_8.decode(&bytes) {
        (text, _, false) => Ok(text.into_owned()),
        _ => Err(std::io::Error::other(
            "it is not Unicode text; save it as UTF-8",
        )),
    }
}
