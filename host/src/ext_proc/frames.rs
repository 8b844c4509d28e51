//! Cuts a gRPC stream into its messages.

use std::sync::Arc;

use bytes::Bytes;

use super::Untraced;
use crate::support::budget::{Budget, Lease};
use crate::wire::grpc::{self, PREFIX_BYTES};

/// Gathering this much needs no room in the budget, so that a full budget stops no small message.
const FREE_BYTES: usize = 64 << 10;

#[derive(Default)]
pub(super) struct Frames {
    /// What has come and has not been looked at.
    unread: Bytes,
    /// The start of a message that spans several chunks.
    partial: Vec<u8>,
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
        if self.partial.is_empty()
            && let Some(length) =
                length(&self.unread, limit)?.filter(|&length| length <= self.unread.len())
        {
            return Ok(Some(self.unread.split_to(length).split_off(PREFIX_BYTES)));
        }
        loop {
            let length = length(&self.partial, limit)?;
            if length == Some(self.partial.len()) {
                self.lease = None;
                return Ok(Some(
                    Bytes::from(std::mem::take(&mut self.partial)).split_off(PREFIX_BYTES),
                ));
            }
            if self.unread.is_empty() {
                // It would keep the connection's buffer while the stream is quiet.
                self.unread = Bytes::new();
                return Ok(None);
            }
            let wanted = length.unwrap_or(PREFIX_BYTES) - self.partial.len();
            let piece = self.unread.split_to(wanted.min(self.unread.len()));
            if length > Some(FREE_BYTES)
                && !(self.lease.get_or_insert_with(|| limit.budget.lease())).grow(piece.len())
            {
                return Err(Untraced::Full);
            }
            self.partial.extend_from_slice(&piece);
        }
    }
}

/// That of the first message with its prefix, once the prefix is whole.
fn length(start: &[u8], limit: Limit<'_>) -> Result<Option<usize>, Untraced> {
    let Some(frame) = grpc::unframe(start) else {
        return Ok(None);
    };
    match frame.message.len() + frame.missing {
        // We have offered no compression.
        _ if frame.is_compressed => Err(Untraced::Malformed),
        length if length > limit.bytes => Err(Untraced::TooLarge),
        length => Ok(Some(PREFIX_BYTES + length)),
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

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
