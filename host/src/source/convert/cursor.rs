//! A buffered reader that tracks its line and column, and can rewind to a mark after a parse error.

use std::io::{self, Read};

use super::error::ConvertError;

/// For one span, or one of Triton's records.
pub(super) const MAX_VALUE_BYTES: usize = 256 << 20;
const READ_BYTES: usize = 64 << 10;

pub(super) struct Cursor<R> {
    /// `None` after the end of the input or a read error.
    input: Option<R>,
    bytes: Vec<u8>,
    /// The index and position of the next byte, and those of the mark that `rewind` returns to.
    next: (usize, Position),
    mark: (usize, Position),
    /// How many more bytes may be reread. The limit keeps damaged input from taking quadratic time.
    rewind_allowance: usize,
}

#[derive(Clone, Copy)]
pub(super) struct Position {
    pub(super) line: u64,
    pub(super) column: u64,
}

impl Position {
    pub(super) const START: Self = Self { line: 1, column: 1 };

    pub(super) fn error(self, problem: &str) -> ConvertError {
        ConvertError::Input {
            line: self.line,
            column: self.column,
            problem: problem.into(),
        }
    }
}

impl<R: Read> Cursor<R> {
    pub(super) fn new(input: R) -> Self {
        Self {
            input: Some(input),
            bytes: Vec::new(),
            next: (0, Position::START),
            mark: (0, Position::START),
            rewind_allowance: 0,
        }
    }

    pub(super) fn position(&self) -> Position {
        self.next.1
    }

    /// At least `count` of the next bytes, unless the input ends before.
    #[inline]
    pub(super) fn ahead(&mut self, count: usize) -> io::Result<&[u8]> {
        while self.bytes.len() - self.next.0 < count && self.input.is_some() {
            self.fill()?;
        }
        Ok(&self.bytes[self.next.0..])
    }

    #[cold]
    fn fill(&mut self) -> io::Result<()> {
        if self.next.0 - self.mark.0 > MAX_VALUE_BYTES {
            self.mark();
        }
        self.bytes.drain(..self.mark.0);
        self.next.0 -= std::mem::take(&mut self.mark.0);
        let held = self.bytes.len();
        self.bytes.resize(held + READ_BYTES, 0);
        let read = self
            .input
            .as_mut()
            .map_or(Ok(0), |input| input.read(&mut self.bytes[held..]));
        let count = *read.as_ref().unwrap_or(&0);
        self.bytes.truncate(held + count);
        self.rewind_allowance += 4 * count;
        self.input.take_if(|_| count == 0);
        read.map(drop)
    }

    /// Consumes the first byte that [`ahead`](Self::ahead) returned.
    #[inline]
    pub(super) fn skip(&mut self) {
        let (index, position) = &mut self.next;
        match self.bytes.get(*index) {
            None => return,
            Some(b'\n') => (position.line, position.column) = (position.line + 1, 1),
            Some(_) => position.column += 1,
        }
        *index += 1;
    }

    pub(super) fn mark(&mut self) {
        self.mark = self.next;
    }

    pub(super) fn since_mark(&self) -> &[u8] {
        &self.bytes[self.mark.0..self.next.0]
    }

    pub(super) fn rewind(&mut self) {
        if let Some(left) = self.rewind_allowance.checked_sub(self.since_mark().len()) {
            self.rewind_allowance = left;
            self.next = self.mark;
        }
    }
}

/// serde_json reads a byte at a time.
impl<R: Read> Read for Cursor<R> {
    #[inline]
    fn read(&mut self, bytes: &mut [u8]) -> io::Result<usize> {
        let Some((to, &byte)) = bytes.first_mut().zip(self.ahead(1)?.first()) else {
            return Ok(0);
        };
        *to = byte;
        self.skip();
        Ok(1)
    }
}
