//! JSON strings as they are written: with their escapes, and without their quotes.

use std::borrow::Cow;

/// `\u0041` takes six bytes to write one.
pub(crate) const MAX_WRITTEN_PER_BYTE: usize = 6;
/// A surrogate pair is written as two escapes.
pub(super) const MAX_CHARACTER_BYTES: usize = 12;
/// Stands in an outline for a text that is not empty and may not be shown.
pub(crate) const HIDDEN: &[u8] = br"\u0000";

/// What is not UTF-8 becomes U+FFFD. A text with half of a surrogate pair stays as it is written.
pub(crate) fn unescape(written: &[u8]) -> Cow<'_, str> {
    let written = String::from_utf8_lossy(written);
    let unescaped = written
        .contains('\\')
        .then(|| serde_json::from_str(&format!("\"{written}\"")).ok());
    unescaped.flatten().map_or(written, Cow::Owned)
}

/// Finds the shortest prefix of `written` that ends on a character boundary and decodes to more than
/// `limit` bytes. Returns its written and decoded lengths. Going past the limit lets later code see that
/// the text was too long.
///
/// `written` is the start of a valid string, and may end anywhere.
pub(super) fn head(written: &[u8], limit: usize) -> (usize, usize) {
    let (mut end, mut bytes) = (0, 0);
    while bytes <= limit {
        let rest = &written[end..];
        let (length, decoded) = match rest {
            [] => break,
            [b'\\', b'u', digits @ ..] => match digits.get(..4).and_then(code_unit) {
                Some(..0x80) => (6, 1),
                Some(0x80..0x800) => (6, 2),
                Some(0xd800..0xdc00) if br"\u".starts_with(&rest[6..rest.len().min(8)]) => {
                    (MAX_CHARACTER_BYTES, 4)
                }
                _ => (6, 3),
            },
            [b'\\', ..] => (2, 1),
            [first, after @ ..] => {
                // A character that is not UTF-8 ends before the next escape does.
                let wanted = (first.leading_ones() as usize).clamp(1, 4);
                let length = 1 + after
                    .iter()
                    .take(wanted - 1)
                    .position(u8::is_ascii)
                    .unwrap_or(wanted - 1);
                (length, length)
            }
        };
        if end + length > written.len() {
            break;
        }
        end += length;
        bytes += decoded;
    }
    (end, bytes)
}

fn code_unit(digits: &[u8]) -> Option<u16> {
    u16::from_str_radix(str::from_utf8(digits).ok()?, 16).ok()
}

/// Copies valid JSON, replacing each string or member name for which `change` returns new text.
pub(crate) fn replace_all(
    mut json: &[u8],
    mut change: impl FnMut(&str) -> Option<String>,
) -> Vec<u8> {
    let mut changed = Vec::with_capacity(json.len());
    while let Some(quote) = memchr::memchr(b'"', json) {
        changed.extend_from_slice(&json[..quote]);
        json = &json[quote..];
        let super::blocks::Found::End(length) =
            super::blocks::StringScan::default().advance(&json[1..])
        else {
            break;
        };
        let (quoted, rest) = json.split_at(length + 2);
        match change(&unescape(&quoted[1..=length])) {
            Some(text) => {
                changed.extend_from_slice(serde_json::Value::from(text).to_string().as_bytes())
            }
            None => changed.extend_from_slice(quoted),
        }
        json = rest;
    }
    changed.extend_from_slice(json);
    changed
}
