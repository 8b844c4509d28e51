//! The buffered writer that sends a formatter's bytes to the host.

use std::io;

use crate::raw;

/// Large enough to amortise the cost of a host call, small enough to stay in cache.
const BUFFER_BYTES: usize = 32 * 1024;

/// Where a formatter writes, with `write!` or as an [`io::Write`]. Writes never fail.
pub struct Output<'a> {
    raw: &'a raw::Output,
    buffer: Vec<u8>,
}

impl<'a> Output<'a> {
    pub(crate) fn new(raw: &'a raw::Output) -> Self {
        let buffer = Vec::new();
        Self { raw, buffer }
    }

    /// The terminal's width, if the output is a terminal.
    pub fn columns(&self) -> Option<u32> {
        self.raw.columns()
    }

    /// Whether to write ANSI colours.
    pub fn color(&self) -> bool {
        self.raw.color()
    }

    fn send(&mut self) {
        for piece in self.buffer.chunks(2 * BUFFER_BYTES) {
            self.raw.write(piece);
        }
        self.buffer.clear();
    }
}

impl io::Write for Output<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.buffer.extend_from_slice(bytes);
        if self.buffer.len() >= BUFFER_BYTES {
            self.send();
        }
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        self.send();
        Ok(())
    }
}

impl Drop for Output<'_> {
    fn drop(&mut self) {
        self.send();
    }
}
