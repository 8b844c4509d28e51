//! Replaces parts of a text.

use std::ops::Range;

pub(crate) const MASK: &str = "[redacted]";

/// A text with some ranges replaced. Nothing is copied until the first replacement.
pub(crate) struct Rewriter<'a> {
    text: &'a str,
    rewritten: Option<String>,
    /// Where the last replacement ended.
    copied: usize,
}

impl<'a> Rewriter<'a> {
    pub(crate) fn new(text: &'a str) -> Self {
        Self {
            text,
            rewritten: None,
            copied: 0,
        }
    }

    /// Each range must come after the one before.
    pub(crate) fn replace(&mut self, range: Range<usize>, with: &str) {
        let rewritten =
            (self.rewritten).get_or_insert_with(|| String::with_capacity(self.text.len()));
        rewritten.push_str(&self.text[self.copied..range.start]);
        rewritten.push_str(with);
        self.copied = range.end;
    }

    /// `None` if nothing was replaced.
    pub(crate) fn finish(self) -> Option<String> {
        Some(self.rewritten? + &self.text[self.copied..])
    }
}
