//! Splits JSON objects that come one after another, as lines or in an array, however their bytes
//! arrive.

use super::{Limits, MALFORMED, OVER_BUDGET, TOO_LARGE, Unread};
use crate::support::budget::Lease;
use crate::support::nesting::Nesting;

pub(super) struct Splitter {
    /// The start of an object whose end has not come yet.
    held: Vec<u8>,
    nesting: Nesting,
    /// The object has no room, and is passed over.
    skipping: bool,
    /// Why some object was passed over.
    pub(super) skipped: Option<Unread>,
    max: usize,
    lease: Lease,
}

impl Splitter {
    pub(super) fn new(limits: &Limits) -> Self {
        Self {
            held: Vec::new(),
            nesting: Nesting::default(),
            skipping: false,
            skipped: None,
            max: limits.max_body,
            lease: limits.budget.lease(),
        }
    }

    /// Calls `object` with each one that `chunk` completes.
    pub(super) fn push(&mut self, mut chunk: &[u8], mut object: impl FnMut(&[u8])) {
        loop {
            if self.nesting.depth == 0 {
                let Some(start) = memchr::memchr(b'{', chunk) else {
                    return;
                };
                chunk = &chunk[start..];
            }
            let Some(last) = chunk.iter().position(|&byte| self.ends_object(byte)) else {
                return self.hold(chunk);
            };
            self.hold(&chunk[..=last]);
            if !std::mem::take(&mut self.skipping) {
                object(&self.held);
            }
            self.held.clear();
            chunk = &chunk[last + 1..];
        }
    }

    /// A line that broke off outside a string has taken the later ones with it.
    pub(super) fn finish(&mut self) {
        if memchr::memmem::find(&self.held, b"\n{").is_some() {
            self.skip(MALFORMED);
        }
    }

    fn ends_object(&mut self, byte: u8) -> bool {
        // No string has a line feed, so the line was broken, and the next may be sound.
        if byte == b'\n' && self.nesting.in_string {
            self.nesting = Nesting::default();
            self.skip(MALFORMED);
        }
        self.nesting.pass(byte);
        self.nesting.depth == 0
    }

    fn hold(&mut self, piece: &[u8]) {
        if self.skipping {
            return;
        }
        if self.held.len() + piece.len() > self.max {
            self.skip(TOO_LARGE);
        } else if self.lease.reserve(&mut self.held, piece.len(), self.max) {
            self.held.extend_from_slice(piece);
        } else {
            self.skip(OVER_BUDGET);
        }
    }

    fn skip(&mut self, why: Unread) {
        self.skipping = true;
        self.skipped.get_or_insert(why);
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::{Value, json};

    use super::*;
    use crate::support::budget::Budget;
    use crate::support::testing;

    fn split(text: &str, size: usize, max_body: usize) -> (Vec<Value>, Option<Unread>) {
        let mut splitter = Splitter::new(&Limits {
            grants: Default::default(),
            max_body,
            max_string: 0,
            budget: Budget::new(1 << 20),
        });
        let mut objects = Vec::new();
        for chunk in text.as_bytes().chunks(size) {
            splitter.push(chunk, |object| {
                objects.push(serde_json::from_slice(object).unwrap())
            });
        }
        (objects, splitter.skipped)
    }

    #[test]
    fn a_line_that_is_broken_or_too_long_costs_only_itself() {
        for (line, why) in [
            (r#"{"a":"b"#, MALFORMED),
            (r#"{"a":"bcdefghijkl"}"#, TOO_LARGE),
        ] {
            let expected = (vec![json!({}), json!({"c": 1})], Some(why));
            assert_eq!(
                split(&format!("{{}}\n{line}\n{{\"c\":1}}\n"), 3, 12),
                expected
            );
        }
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn lines_and_arrays_split_alike(values in prop::collection::vec(testing::json(), 0..4), size in 1..40usize) {
            let objects: Vec<_> = values.into_iter().map(|value| json!({"}\"\\": value})).collect();
            let lines: String = objects.iter().map(|object| format!("{object}\r\n")).collect();
            for text in [lines, format!("{:#}", json!(objects))] {
                prop_assert_eq!(split(&text, size, 1 << 19), (objects.clone(), None));
            }
        }
    }
}
