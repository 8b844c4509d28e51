//! Splits a stream of server-sent events, however its bytes arrive.

use super::{Limits, OVER_BUDGET, TOO_LARGE, Unread};
use crate::support::budget::Lease;

pub(super) struct Splitter {
    /// The start of a line whose end has not come yet.
    line: Vec<u8>,
    /// Whether that line has any bytes, kept or not.
    in_line: bool,
    /// The last byte was a CR, so an LF now ends no line.
    after_cr: bool,
    name: Vec<u8>,
    data: Vec<u8>,
    /// The event has no room, and is passed over.
    skipping: bool,
    /// Why some event was passed over.
    pub(super) skipped: Option<Unread>,
    max: usize,
    /// The most that the buffers have held, which is what they keep allocated.
    leased: usize,
    lease: Lease,
}

impl Splitter {
    pub(super) fn new(limits: &Limits) -> Self {
        Self {
            line: Vec::new(),
            in_line: false,
            after_cr: false,
            name: Vec::new(),
            data: Vec::new(),
            skipping: false,
            skipped: None,
            max: limits.max_body,
            leased: 0,
            lease: limits.budget.lease(),
        }
    }

    /// Calls `event` with the name and data of each event that `chunk` completes.
    pub(super) fn push(&mut self, mut chunk: &[u8], mut event: impl FnMut(&[u8], &[u8])) {
        while let [first, rest @ ..] = chunk {
            if std::mem::take(&mut self.after_cr) && *first == b'\n' {
                chunk = rest;
                continue;
            }
            let end = memchr::memchr2(b'\n', b'\r', chunk);
            self.extend(&chunk[..end.unwrap_or(chunk.len())]);
            let Some(end) = end else { return };
            self.after_cr = chunk[end] == b'\r';
            chunk = &chunk[end + 1..];
            match std::mem::take(&mut self.in_line) {
                true => self.end_line(),
                false => self.end_event(&mut event),
            }
        }
    }

    /// The standard drops an event that lacks its empty line, and clients do read it.
    pub(super) fn finish(&mut self, mut event: impl FnMut(&[u8], &[u8])) {
        self.end_line();
        self.end_event(&mut event);
    }

    fn extend(&mut self, piece: &[u8]) {
        self.in_line |= !piece.is_empty();
        if self.skipping {
            return;
        }
        let size = self.name.len() + self.data.len() + self.line.len() + piece.len();
        if size > self.max || (size > self.leased && !self.lease.grow(size - self.leased)) {
            self.skipping = true;
            self.skipped = Some(if size > self.max {
                TOO_LARGE
            } else {
                OVER_BUDGET
            });
            return self.line.clear();
        }
        self.leased = self.leased.max(size);
        self.line.extend_from_slice(piece);
    }

    fn end_line(&mut self) {
        let bom_length = encoding_rs::Encoding::for_bom(&self.line).map_or(0, |bom| bom.1);
        let line = &self.line[bom_length..];
        let colon = memchr::memchr(b':', line).unwrap_or(line.len());
        let value = line.get(colon + 1..).unwrap_or_default();
        let value = value.strip_prefix(b" ").unwrap_or(value);
        match &line[..colon] {
            b"event" => value.clone_into(&mut self.name),
            // Older llama.cpp servers put an error in a field of that name.
            field @ (b"data" | b"error") => {
                if field == b"error" {
                    field.clone_into(&mut self.name);
                }
                self.data.extend_from_slice(value);
                self.data.push(b'\n');
            }
            _ => {}
        }
        self.line.clear();
    }

    fn end_event(&mut self, event: &mut impl FnMut(&[u8], &[u8])) {
        if !std::mem::take(&mut self.skipping) && self.data.pop().is_some() {
            event(&self.name, &self.data);
        }
        self.name.clear();
        self.data.clear();
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::support::budget::Budget;

    fn split<'a>(chunks: impl IntoIterator<Item = &'a [u8]>, max_body: usize) -> Vec<String> {
        let mut splitter = Splitter::new(&Limits {
            grants: Default::default(),
            max_body,
            max_string: 0,
            budget: Budget::new(1 << 20),
        });
        let mut events = Vec::new();
        let mut note = |name: &[u8], data: &[u8]| {
            events.push(format!("{}|{}", name.escape_ascii(), data.escape_ascii()));
        };
        for chunk in chunks {
            splitter.push(chunk, &mut note);
        }
        splitter.finish(&mut note);
        events
    }

    #[test]
    fn reads_every_form_that_the_standard_allows() {
        let stream =
            "\u{feff}data:a\r\r: ping\n\nevent: e\r\ndata:  b\r\ndata\r\nid: 1\r\n\r\ndata: c";
        assert_eq!(split([stream.as_bytes()], 100), ["|a", "e| b\\n", "|c"]);
    }

    #[test]
    fn an_event_that_is_too_large_costs_only_itself() {
        let stream = format!(
            "data: a\n\ndata: {}\ndata: b\n\ndata: c\n\n",
            "x".repeat(50)
        );
        assert_eq!(split([stream.as_bytes()], 20), ["|a", "|c"]);
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn how_bytes_are_split_changes_nothing(
            stream in "((data|event|error|)(: ?)?[aé:]{0,9}(\r|\n|\r\n){1,2}){0,8}",
            size in 1..9usize,
            max in 8..40usize,
        ) {
            let bytes = stream.as_bytes();
            prop_assert_eq!(split(bytes.chunks(size), max), split([bytes], max));
        }
    }
}
