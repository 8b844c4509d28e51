//! Cuts a gRPC stream into its messages.

use std::sync::Arc;

use bytes::Bytes;

use super::Untraced;
use crate::codec::grpc::Deframer;
use crate::support::budget::{Budget, Lease};

/// Messages up to this size are buffered outside the budget, so that a full budget never blocks a small
/// message.
const FREE_BYTES: usize = 64 << 10;

#[derive(Default)]
pub(super) struct Frames {
    /// What has come and has not been looked at.
    unread: Bytes,
    deframer: Deframer,
    /// The start of a message that spans several chunks, and its whole length.
    partial: Vec<u8>,
    length: usize,
    lease: Option<Lease>,
}

/// How large a message may be.
#[derive(Clone, Copy)]
pub(super) struct Limit<'a> {
    pub(super) bytes: usize,
    pub(super) budget: &'a Arc<Budget>,
}

impl Frames {
    /// Call it only once [`next`](Self::next) has returned nothing.
    pub(super) fn push(&mut self, chunk: Bytes) {
        self.unread = chunk;
    }

    pub(super) fn next(&mut self, limit: Limit<'_>) -> Result<Option<Bytes>, Untraced> {
        let chunk = std::mem::take(&mut self.unread);
        let mut rest = &chunk[..];
        let Some(piece) = self.deframer.next(&mut rest) else {
            return Ok(None);
        };
        match piece.start {
            // We have offered no compression.
            Some((true, _)) => return Err(Untraced::Malformed),
            Some((_, length)) if length > limit.bytes => return Err(Untraced::TooLarge),
            Some((_, length)) => self.length = length,
            None => {}
        }
        // If `rest` is empty, this releases the connection's buffer while the stream is idle.
        self.unread = chunk.slice_ref(rest);
        if piece.is_last && self.partial.is_empty() {
            return Ok(Some(chunk.slice_ref(piece.data)));
        }
        if self.length > FREE_BYTES
            && !(self.lease.get_or_insert_with(|| limit.budget.lease())).grow(piece.data.len())
        {
            return Err(Untraced::Full);
        }
        self.partial.extend_from_slice(piece.data);
        self.lease.take_if(|_| piece.is_last);
        Ok(piece
            .is_last
            .then(|| std::mem::take(&mut self.partial).into()))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::codec::grpc;

    fn read(
        stream: &[u8],
        chunk: usize,
        budget: usize,
        max: usize,
    ) -> Result<Vec<Bytes>, Untraced> {
        let (mut frames, mut messages) = (Frames::default(), Vec::new());
        let limit = Limit {
            bytes: max,
            budget: &Budget::new(budget),
        };
        for chunk in stream.chunks(chunk) {
            frames.push(Bytes::copy_from_slice(chunk));
            while let Some(message) = frames.next(limit)? {
                messages.push(message);
            }
        }
        Ok(messages)
    }

    #[test]
    fn a_message_is_refused_by_its_prefix_or_by_the_budget() {
        let large = grpc::frame(&[0; 2 * FREE_BYTES]);
        assert_eq!(
            read(&large[..5], 1, usize::MAX, FREE_BYTES),
            Err(Untraced::TooLarge)
        );
        assert_eq!(
            read(&large, 4096, FREE_BYTES, usize::MAX),
            Err(Untraced::Full)
        );
        assert_eq!(
            read(&large.repeat(3), 4096, 3 * FREE_BYTES, usize::MAX)
                .unwrap()
                .len(),
            3
        );
        assert_eq!(read(&[1, 0, 0, 0, 0], 5, 0, 9), Err(Untraced::Malformed));
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn messages_read_back_however_they_are_split(
            messages in prop::collection::vec(prop::collection::vec(any::<u8>(), 0..20), 0..6), chunk in 1..40usize,
        ) {
            let stream: Vec<u8> = messages.iter().flat_map(|message| grpc::frame(message)).collect();
            prop_assert_eq!(read(&stream, chunk, 0, 20).unwrap(), messages);
        }
    }
}
