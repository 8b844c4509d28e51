//! A stream's latest chunks, which wait to be scanned together.
//!
//! Tokens come milliseconds apart, so each finds the scanner's code and state gone from the processor's
//! caches. Scanning a dozen in a row costs little more than scanning two that way.

use crate::Timestamp;

const MAX_BYTES: usize = 4096;
const MAX_CHUNKS: usize = 32;

#[derive(Default)]
pub(super) struct Batch {
    bytes: Vec<u8>,
    /// Each chunk's length and arrival time.
    chunks: Vec<(usize, Timestamp)>,
}

impl Batch {
    /// Copies the chunk, unless there is no room for it.
    #[inline]
    pub(super) fn try_push(&mut self, chunk: &[u8], now: Timestamp) -> bool {
        if self.bytes.len() + chunk.len() > MAX_BYTES || self.chunks.len() == MAX_CHUNKS {
            return false;
        }
        if self.chunks.is_empty() {
            self.bytes.reserve_exact(MAX_BYTES);
            self.chunks.reserve_exact(MAX_CHUNKS);
        }
        self.bytes.extend_from_slice(chunk);
        self.chunks.push((chunk.len(), now));
        true
    }

    pub(super) fn chunks(&self) -> impl Iterator<Item = (&[u8], Timestamp)> {
        let mut rest = &self.bytes[..];
        (self.chunks.iter())
            .filter_map(move |&(length, time)| Some((rest.split_off(..length)?, time)))
    }

    pub(super) fn clear(&mut self) {
        self.bytes.clear();
        self.chunks.clear();
    }
}
