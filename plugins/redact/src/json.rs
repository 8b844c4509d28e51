//! Masks text that may be JSON, such as messages, and keeps the JSON valid.
//!
//! Each string is decoded and masked separately, since an escape could hide a match or be split by one. No
//! tree is built, so memory stays a small multiple of the text.

use std::borrow::Cow;
use std::fmt;
use std::ops::Range;

use serde::Deserializer as _;
use serde::de::{IgnoredAny, Visitor};

use crate::finder::Finder;
use crate::mask::{MASK, Rewriter};

/// How deep to follow JSON nested in JSON strings, such as a tool's arguments.
const MAX_DEPTH: u32 = 4;
/// An escape has at most this many bytes.
const MAX_ESCAPE_BYTES: usize = r"\u0000".len();

/// The masked text, or `None` if there is nothing to mask.
pub(crate) fn mask_text(finder: &Finder, text: &str) -> Option<String> {
    mask_at(finder, text, 0)
}

/// Like `mask_text`, for OTLP's JSON encoding of a map or a mixed list. That encoding writes numbers and
/// bytes as strings too, and those are not masked.
pub(crate) fn mask_any_value(finder: &Finder, json: &str) -> Option<String> {
    let mut rewriter = Rewriter::new(json);
    let mut previous = "";
    // The key of the map's entry that the next value belongs to.
    let mut name = "";
    for token in tokens(json) {
        let literal = &json[token.clone()];
        let masked = match previous {
            r#""key""# => {
                name = literal;
                mask_literal(finder, literal, 0)
            }
            r#""stringValue""# => mask_member(finder, std::mem::take(&mut name), literal, 0),
            _ => None,
        };
        if let Some(masked) = masked {
            rewriter.replace(token, &masked);
        }
        previous = literal;
    }
    rewriter.finish()
}

fn mask_at(finder: &Finder, text: &str, depth: u32) -> Option<String> {
    if depth == MAX_DEPTH || !is_json(text) {
        return mask_plain(finder, text);
    }
    let mut rewriter = Rewriter::new(text);
    let mut previous = 0..0;
    for token in tokens(text) {
        let is_member = text[previous.end..token.start].trim() == ":";
        let name = if is_member { &text[previous] } else { "" };
        previous = token.clone();
        let masked = match &text[token.clone()] {
            literal if literal.starts_with('"') => mask_member(finder, name, literal, depth),
            number => (!finder.find(number).is_empty()).then(|| format!("\"{MASK}\"")),
        };
        if let Some(masked) = masked {
            rewriter.replace(token, &masked);
        }
    }
    rewriter.finish()
}

fn mask_plain(finder: &Finder, text: &str) -> Option<String> {
    let mut rewriter = Rewriter::new(text);
    let mut end = 0;
    for range in finder.find(text) {
        // The text may quote JSON, where a match that begins with the `n` of `\n` would leave half
        // an escape behind.
        let backslashes = text[end..range.start]
            .bytes()
            .rev()
            .take_while(|&byte| byte == b'\\');
        rewriter.replace(range.start - backslashes.count() % 2..range.end, MASK);
        end = range.end;
    }
    rewriter.finish()
}

/// Whether the text is JSON objects, arrays or strings. It may be truncated, as the host does to long values.
fn is_json(text: &str) -> bool {
    let mut values = serde_json::Deserializer::from_str(text).into_iter::<IgnoredAny>();
    text.trim_start().starts_with(['{', '[', '"'])
        && values
            .find_map(Result::err)
            .is_none_or(|error| error.is_eof())
}

/// The strings, with their quotes, and the numbers.
fn tokens(json: &str) -> impl Iterator<Item = Range<usize>> {
    let bytes = json.as_bytes();
    let mut next = 0;
    std::iter::from_fn(move || {
        let begins_token = |byte: &u8| matches!(byte, b'"' | b'-' | b'0'..=b'9');
        let start = next + bytes[next..].iter().position(begins_token)?;
        next = start + 1;
        if bytes[start] == b'"' {
            while bytes.get(next).is_some_and(|&byte| byte != b'"') {
                next += if bytes[next] == b'\\' { 2 } else { 1 };
            }
            next = bytes.len().min(next + 1);
        } else {
            let in_number = |byte: &&u8| byte.is_ascii_digit() || b"+-.eE".contains(byte);
            next += bytes[next..].iter().take_while(in_number).count();
        }
        Some(start..next)
    })
}

/// Masks a string literal. `name` is the quoted name of the member that holds it, or empty.
fn mask_member(finder: &Finder, name: &str, literal: &str, depth: u32) -> Option<String> {
    if finder.is_named_key(name, literal) {
        let closing = if literal.ends_with('"') { "\"" } else { "" };
        return Some(format!("\"{MASK}{closing}"));
    }
    mask_literal(finder, literal, depth)
}

/// `literal` is a quoted string. In truncated text, the last literal has no closing quote.
fn mask_literal(finder: &Finder, literal: &str, depth: u32) -> Option<String> {
    let (text, is_closed) = match decode(literal) {
        Some(text) => (text, true),
        None => (decode_truncated(literal).into(), false),
    };
    let mut masked = serde_json::Value::from(mask_at(finder, &text, depth + 1)?).to_string();
    if !is_closed {
        masked.pop();
    }
    Some(masked)
}

/// Decodes a literal that has no closing quote, and drops an incomplete escape at its end.
fn decode_truncated(literal: &str) -> String {
    let shortest = literal.len().saturating_sub(MAX_ESCAPE_BYTES);
    (shortest..=literal.len())
        .rev()
        .find_map(|end| Some(decode(&format!("{}\"", literal.get(..end)?))?.into_owned()))
        .unwrap_or_else(|| literal.into())
}

/// Decodes as bytes, so that serde_json accepts the lone surrogates that Python may write.
fn decode(literal: &str) -> Option<Cow<'_, str>> {
    struct Lossy;

    impl<'de> Visitor<'de> for Lossy {
        type Value = Cow<'de, str>;

        fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
            f.write_str("a string")
        }

        fn visit_borrowed_bytes<E>(self, bytes: &'de [u8]) -> Result<Self::Value, E> {
            Ok(String::from_utf8_lossy(bytes))
        }

        fn visit_bytes<E>(self, bytes: &[u8]) -> Result<Self::Value, E> {
            Ok(String::from_utf8_lossy(bytes).into_owned().into())
        }
    }

    (serde_json::Deserializer::from_str(literal).deserialize_bytes(Lossy)).ok()
}

#[cfg(test)]
mod tests {
    use std::sync::LazyLock;

    use proptest::prelude::*;
    use proptest::test_runner::{Config, RngSeed};
    use serde_json::{Value, json};

    use super::*;

    static FINDER: LazyLock<Finder> = LazyLock::new(|| Finder::new(&[]).unwrap());

    #[test]
    fn escapes_hide_nothing_and_stay_whole() {
        for (text, expected) in [
            (
                r#"{"a":"hi\nann\u0040example.com\"","b":"\u00e9"}"#,
                r#"{"a":"hi\n[redacted]\"","b":"\u00e9"}"#,
            ),
            (r#"[4111111111111111, -1.5e3]"#, r#"["[redacted]", -1.5e3]"#),
            (r#"{"ann@example.com":1}"#, r#"{"[redacted]":1}"#),
            (
                r#"["\ud83d ann@example.com"]"#,
                "[\"\u{fffd}\u{fffd}\u{fffd} [redacted]\"]",
            ),
            (r#"["a\nann@example.com \u00"#, r#"["a\n[redacted] "#),
            (
                r#"{"a": NaN, "b": "\nann@example.com"}"#,
                r#"{"a": NaN, "b": "[redacted]"}"#,
            ),
            (
                r#"{"api_key": "0123456789abcdef0123456789", "id": "0123456789abcdef0123456789"}"#,
                r#"{"api_key": "[redacted]", "id": "0123456789abcdef0123456789"}"#,
            ),
            ("[INST] ann@example.com", "[INST] [redacted]"),
        ] {
            assert_eq!(mask_text(&FINDER, text).as_deref(), Some(expected));
        }
        let any = r#"{"arrayValue":{"values":[{"intValue":"4111111111111111"},{"stringValue":"a@example.com"}]}}"#;
        assert_eq!(
            mask_any_value(&FINDER, any),
            Some(any.replace("a@example.com", MASK))
        );
        let map = r#"{"kvlistValue":{"values":[{"key":"password","value":{"stringValue":"§"}}]}}"#;
        assert_eq!(
            mask_any_value(&FINDER, &map.replace('§', "0123456789abcdef0123456789")),
            Some(map.replace('§', MASK))
        );
    }

    proptest! {
        #![proptest_config(Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

        #[test]
        fn any_text_can_be_masked(text in r#"(a@b\.co|4111|\\u00|[{}\[\]":,\\ né1-]){0,20}"#) {
            mask_text(&FINDER, &text);
        }

        #[test]
        fn nested_json_stays_json_and_no_start_of_it_shows_an_address(
            around in r#"[ "\\\n\t,é😀]{0,4}[ "\n]"#,
            depth in 0..6u32,
            cut in any::<prop::sample::Index>(),
        ) {
            let mut text = json!([format!("{around}ann@example.com {around}"), 1]).to_string();
            for _ in 0..depth {
                text = json!({"arguments": text}).to_string();
            }
            let start = &text[..text.floor_char_boundary(cut.index(text.len()))];
            let masked_start = mask_text(&FINDER, start).unwrap_or(start.into());
            prop_assert!(!masked_start.contains("@example.com"));

            let mut value: Value = mask_text(&FINDER, &text).unwrap().parse().unwrap();
            for _ in 0..depth.min(MAX_DEPTH) {
                value = value["arguments"].as_str().unwrap().parse().unwrap();
            }
            prop_assert!(!value.to_string().contains("ann") && value.to_string().contains(MASK));
        }
    }
}
