//! Takes credentials out of the values that the host did not write itself.

use super::span::StatusCode;
use super::table::TableMut;
use super::trace::Trace;
use super::value::{OwnedValue, Value};
use crate::support::credentials::{self, REDACTED};

impl TableMut<'_> {
    pub(crate) fn redact_credentials(&mut self, index: usize) {
        let entry = self.read().at(index);
        let redacted = match entry.value() {
            Value::Bool(_) | Value::Int(_) | Value::Double(_) => None,
            _ if entry.key().is_safe() => None,
            Value::Texts(texts) if credentials::is_credential_key(entry.key().as_str()) => {
                Some(OwnedValue::Texts(vec![REDACTED.into(); texts.len()]))
            }
            _ if credentials::is_credential_key(entry.key().as_str()) => {
                Some(OwnedValue::Text(REDACTED.into()))
            }
            Value::Text(text) => credentials::redact(text).map(OwnedValue::Text),
            Value::Other(json) => credentials::redact(json).map(OwnedValue::Other),
            Value::Texts(texts) => redact_list(texts).map(OwnedValue::Texts),
            Value::Bytes(_) | Value::Bools(_) | Value::Ints(_) | Value::Doubles(_) => None,
        };
        if let Some(value) = redacted {
            self.replace_value(index, value);
        }
    }
}

/// Redacts the credentials in a list, or returns `None` if it has none. The list may be a command line, so
/// the item after a credential flag is redacted too.
fn redact_list(texts: &[String]) -> Option<Vec<String>> {
    let mut redacted = None;
    let mut follows_flag = false;
    for (index, text) in texts.iter().enumerate() {
        let replacement = if follows_flag {
            Some(REDACTED.into())
        } else {
            credentials::redact(text)
        };
        follows_flag = replacement.is_none()
            && text.starts_with("--")
            && credentials::is_credential_member(text);
        if let Some(replacement) = replacement {
            redacted.get_or_insert_with(|| texts.to_vec())[index] = replacement;
        }
    }
    redacted
}

impl Trace {
    /// Fails a span with another program's message, which may echo a prompt or a credential.
    pub(crate) fn set_foreign_error(&mut self, span: u32, message: &str) {
        let redacted = credentials::redact(message);
        self.set_status(
            span,
            StatusCode::Error,
            redacted.as_deref().unwrap_or(message),
        );
        self.span_mut(span).sensitive_status = true;
    }
}
