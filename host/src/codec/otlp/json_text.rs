//! JSON as exporters write it, made into JSON that serde_json reads.

use std::borrow::Cow;

const ESCAPE_BYTES: usize = r"\u0000".len();

/// Replaces what is not UTF-8, and the half of a surrogate pair that JavaScript and Python leave
/// where they truncate a string.
pub(crate) fn mend(bytes: &[u8]) -> Cow<'_, str> {
    let mut text = encoding_rs::UTF_8.decode(bytes).0;
    let mut at = 0;
    while let Some(found) = text[at..].find('\\') {
        at += found;
        let unit = |at: usize| {
            let digits = text.get(at..at + ESCAPE_BYTES)?.strip_prefix(r"\u")?;
            u16::from_str_radix(digits, 16).ok()
        };
        at += match unit(at) {
            Some(0xd800..0xdc00) if matches!(unit(at + ESCAPE_BYTES), Some(0xdc00..0xe000)) => {
                2 * ESCAPE_BYTES
            }
            Some(0xd800..0xe000) => {
                text.to_mut()
                    .replace_range(at..at + ESCAPE_BYTES, r"\ufffd");
                ESCAPE_BYTES
            }
            _ if text[at..].starts_with(r"\\") => 2,
            _ => 1,
        };
    }
    text
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn any_units_read_as_they_do_in_utf_16(
            units in prop::collection::vec(prop::sample::select(&[0x5c, 0xe9, 0xd83d, 0xde00u16][..]), 0..8),
        ) {
            let escaped = units.iter().map(|&unit| match unit {
                0x5c => r"\\ud83d".into(),
                _ => format!(r"\u{unit:04x}"),
            });
            let json = format!("\"{}\"", escaped.collect::<String>());
            let expected = String::from_utf16_lossy(&units).replace('\\', r"\ud83d");
            prop_assert_eq!(serde_json::from_str::<String>(&mend(json.as_bytes()))?, expected);
        }
    }
}
