//! Truncates the long strings of a JSON body as it passes. Images and long prompts are most of a
//! large body, and none of that is recorded.

pub(super) struct Shortener {
    /// A longer string keeps more than this many bytes, so it is still seen to be longer.
    max_bytes: usize,
    place: Place,
    /// At least this many bytes of the current string have been kept, an escape counting as one.
    kept: usize,
    is_skipping: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum Place {
    Outside,
    Text,
    /// After a backslash.
    Escape,
    /// In `\uXXXX`, with this many digits read, and their value.
    Digits(u8, u32),
    /// After the first half of a surrogate pair, which must not lose its second.
    Surrogate,
}

/// A character that is split at the end of what is kept may lose this many bytes.
const MARGIN: usize = 4;

impl Shortener {
    pub(super) fn new(max_bytes: usize) -> Self {
        Self {
            max_bytes,
            place: Place::Outside,
            kept: 0,
            is_skipping: false,
        }
    }

    /// Gives `keep` the parts of `chunk` that stay.
    pub(super) fn push(&mut self, chunk: &[u8], mut keep: impl FnMut(&[u8])) {
        // While nothing is skipped, `chunk[from..at]` is still to be kept.
        let (mut from, mut at) = (0, 0);
        while at < chunk.len() {
            if self.place == Place::Text && !self.is_skipping && self.room() == 0 {
                keep(&chunk[from..at]);
                self.is_skipping = true;
            }
            at += self.advance(&chunk[at..]);
            if self.is_skipping && self.place == Place::Outside {
                // From the closing quote.
                from = at - 1;
                self.is_skipping = false;
            }
        }
        if !self.is_skipping {
            keep(&chunk[from..]);
        }
    }

    fn room(&self) -> usize {
        (self.max_bytes + MARGIN).saturating_sub(self.kept)
    }

    /// Reads some of `rest`, which is not empty, and returns how much.
    fn advance(&mut self, rest: &[u8]) -> usize {
        self.place = match (self.place, rest[0]) {
            (Place::Outside, b'"') => {
                self.kept = 0;
                Place::Text
            }
            (Place::Outside, _) => return memchr::memchr(b'"', rest).unwrap_or(rest.len()),
            (Place::Text | Place::Surrogate, b'"') => Place::Outside,
            (Place::Text | Place::Surrogate, b'\\') => {
                self.kept += 1;
                Place::Escape
            }
            (Place::Text, _) => {
                let mut run = memchr::memchr2(b'"', b'\\', rest).unwrap_or(rest.len());
                if !self.is_skipping {
                    run = run.min(self.room());
                    self.kept += run;
                }
                return run;
            }
            (Place::Escape, b'u') => Place::Digits(0, 0),
            (Place::Escape | Place::Surrogate, _) => Place::Text,
            (Place::Digits(read, value), digit) => {
                match (
                    read,
                    value << 4 | char::from(digit).to_digit(16).unwrap_or(0),
                ) {
                    (3, 0xd800..0xdc00) => Place::Surrogate,
                    (3, _) => Place::Text,
                    (_, value) => Place::Digits(read + 1, value),
                }
            }
        };
        1
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn shortened(body: &[u8], max_bytes: usize, chunk_size: usize) -> Vec<u8> {
        let (mut shortener, mut kept) = (Shortener::new(max_bytes), Vec::new());
        for chunk in body.chunks(chunk_size) {
            shortener.push(chunk, |part| kept.extend_from_slice(part));
        }
        kept
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn long_strings_keep_their_start_and_the_rest_stays_json(
            texts in prop::collection::vec(r#"["\\aé\n\u{1F600}]{0,40}"#, 1..4),
            (max_bytes, chunk_size, as_python_writes) in (0..30usize, 1..40usize, any::<bool>()),
        ) {
            let mut body = serde_json::to_string(&texts)?;
            if as_python_writes {
                body = body.replace('é', r"\u00e9").replace('\u{1F600}', r"\ud83d\ude00");
            }
            let kept = shortened(body.as_bytes(), max_bytes, chunk_size);
            prop_assert_eq!(&kept, &shortened(body.as_bytes(), max_bytes, body.len()));
            prop_assert!(kept.len() <= texts.len() * (6 * (max_bytes + MARGIN + 1) + 3) + 2);
            let read: Vec<String> = serde_json::from_str(&String::from_utf8_lossy(&kept))?;
            prop_assert_eq!(read.len(), texts.len());
            for (read, text) in read.iter().zip(&texts) {
                let start = read.trim_end_matches('\u{fffd}');
                prop_assert!(read == text || (start.len() > max_bytes && text.starts_with(start)));
            }
        }

        #[test]
        fn noise_never_grows(noise in r#"["\\ud8a]{0,60}"#, max_bytes in 0..9usize, chunk_size in 1..9usize) {
            prop_assert!(shortened(noise.as_bytes(), max_bytes, chunk_size).len() <= noise.len());
        }
    }
}
