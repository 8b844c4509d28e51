//! gRPC's length-prefixed messages.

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

/// An uncompressed message with its prefix.
pub(crate) fn frame(message: &[u8]) -> Vec<u8> {
    [&[0][..], &(message.len() as u32).to_be_bytes(), message].concat()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded())]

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
