//! gRPC's length-prefixed messages.

use smallvec::SmallVec;

/// A flag for compression and a 32-bit length come before each message.
pub(crate) const PREFIX_BYTES: usize = 5;

/// The first message of a body, or as much of it as has arrived.
#[derive(Debug, PartialEq)]
pub(crate) struct Frame<'a> {
    pub(crate) is_compressed: bool,
    pub(crate) message: &'a [u8],
    /// How many bytes of the message are still to come.
    pub(crate) missing: usize,
    /// What follows the message.
    pub(crate) rest: &'a [u8],
}

/// Returns nothing if `body` is shorter than a prefix.
pub(crate) fn unframe(body: &[u8]) -> Option<Frame<'_>> {
    let ([flag, length @ ..], after) = body.split_first_chunk::<PREFIX_BYTES>()?;
    let length = u32::from_be_bytes(*length) as usize;
    let (message, rest) = after.split_at(length.min(after.len()));
    Some(Frame {
        is_compressed: *flag != 0,
        message,
        missing: length - message.len(),
        rest,
    })
}

/// Splits a stream into its messages as it passes, and holds none of them.
#[derive(Default)]
pub(crate) struct Deframer {
    /// The start of the next prefix.
    prefix: SmallVec<[u8; PREFIX_BYTES]>,
    /// How many bytes of the current message are still to come.
    missing: usize,
    whole_messages: u64,
}

/// The next part of a message.
pub(crate) struct Piece<'a> {
    /// Present in a message's first piece: whether it is compressed, and its length.
    pub(crate) start: Option<(bool, usize)>,
    pub(crate) data: &'a [u8],
    pub(crate) is_last: bool,
}

impl Deframer {
    /// Takes bytes from `chunk`, up to the end of a message.
    pub(crate) fn next<'a>(&mut self, chunk: &mut &'a [u8]) -> Option<Piece<'a>> {
        let mut start = None;
        if self.missing == 0 {
            let wanted = chunk.len().min(PREFIX_BYTES - self.prefix.len());
            self.prefix.extend_from_slice(chunk.split_off(..wanted)?);
            let frame = unframe(&self.prefix)?;
            self.missing = frame.missing;
            start = Some((frame.is_compressed, frame.missing));
            self.prefix.clear();
        } else if chunk.is_empty() {
            return None;
        }
        let data = chunk.split_off(..chunk.len().min(self.missing))?;
        self.missing -= data.len();
        let is_last = self.missing == 0;
        self.whole_messages += u64::from(is_last);
        Some(Piece {
            start,
            data,
            is_last,
        })
    }

    /// Only counts the messages of `chunk`.
    pub(crate) fn push(&mut self, mut chunk: &[u8]) {
        while self.next(&mut chunk).is_some() {}
    }

    /// `None` in the middle of a message.
    pub(crate) fn whole_messages(&self) -> Option<u64> {
        (self.missing == 0 && self.prefix.is_empty()).then_some(self.whole_messages)
    }
}

pub(crate) fn prefix(is_compressed: bool, length: usize) -> [u8; PREFIX_BYTES] {
    let [a, b, c, d] = (length as u32).to_be_bytes();
    [is_compressed.into(), a, b, c, d]
}

/// An uncompressed message with its prefix.
pub(crate) fn frame(message: &[u8]) -> Vec<u8> {
    [&prefix(false, message.len()), message].concat()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn messages_are_counted_however_they_are_split(
            lengths in prop::collection::vec(0..9usize, 1..5),
            chunk in 1..12usize,
        ) {
            let body: Vec<u8> = lengths.iter().flat_map(|&length| frame(&vec![0; length])).collect();
            let mut counter = Deframer::default();
            let (last, start) = body.split_last().unwrap();
            start.chunks(chunk).for_each(|chunk| counter.push(chunk));
            prop_assert_eq!(counter.whole_messages(), None);
            counter.push(&[*last]);
            prop_assert_eq!(counter.whole_messages(), Some(lengths.len() as u64));
        }

        #[test]
        fn any_start_of_a_body_gives_that_much_of_its_message(
            message in any::<Vec<u8>>(), rest in any::<Vec<u8>>(), end in any::<prop::sample::Index>(),
        ) {
            let body = [frame(&message), rest].concat();
            let start = &body[..end.index(body.len() + 1)];
            let expected = start.get(PREFIX_BYTES..).map(|after| {
                let arrived = after.len().min(message.len());
                let missing = message.len() - arrived;
                Frame { is_compressed: false, message: &message[..arrived], missing, rest: &after[arrived..] }
            });
            prop_assert_eq!(unframe(start), expected);
        }
    }
}
