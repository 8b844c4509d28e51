//! Splits AWS's binary event stream, `application/vnd.amazon.eventstream`.
//!
//! A message is a prelude with two lengths and their checksum, then headers, a payload, and a
//! checksum of it all. Only the headers are held.

use super::sse::{EventSink, MAX_NAME_BYTES};
use super::{MALFORMED, Unread};

const PRELUDE_BYTES: usize = 12;
const CHECKSUM_BYTES: usize = 4;
const MAX_HEADER_BYTES: usize = 8 << 10;

#[derive(Default)]
pub(super) struct Splitter {
    part: Part,
    /// The prelude and the headers, and after the payload the last checksum.
    held: Vec<u8>,
    checksum: crc32fast::Hasher,
}

/// The part of a message that the next byte belongs to, with the lengths that are still needed.
#[derive(Clone, Copy, Default)]
enum Part {
    #[default]
    Prelude,
    Headers {
        end: usize,
        payload: usize,
    },
    Payload {
        left: usize,
    },
    Checksum {
        start: usize,
    },
}

impl Splitter {
    /// After an error, the current event must be thrown away, and nothing more can be read.
    pub(super) fn push(
        &mut self,
        mut chunk: &[u8],
        sink: &mut impl EventSink,
    ) -> Result<(), Unread> {
        loop {
            let part = self.part;
            self.part = match part {
                Part::Prelude if self.fill(PRELUDE_BYTES, &mut chunk) => {
                    read_prelude(&self.held).ok_or(MALFORMED)?
                }
                Part::Headers { end, payload } if self.fill(end, &mut chunk) => {
                    self.checksum.update(&self.held);
                    Part::Payload { left: payload }
                }
                Part::Payload { left: 0 } => Part::Checksum {
                    start: self.held.len(),
                },
                Part::Payload { left } if !chunk.is_empty() => {
                    let (piece, rest) = chunk.split_at(chunk.len().min(left));
                    self.checksum.update(piece);
                    sink.data(piece);
                    chunk = rest;
                    Part::Payload {
                        left: left - piece.len(),
                    }
                }
                Part::Checksum { start } if self.fill(start + CHECKSUM_BYTES, &mut chunk) => {
                    self.end_message(start, sink).ok_or(MALFORMED)?;
                    Part::Prelude
                }
                _ => return Ok(()),
            };
        }
    }

    /// Moves bytes from `chunk` until `length` are held, and says whether they are.
    fn fill(&mut self, length: usize, chunk: &mut &[u8]) -> bool {
        let (taken, rest) = chunk.split_at(chunk.len().min(length - self.held.len()));
        self.held.extend_from_slice(taken);
        *chunk = rest;
        self.held.len() == length
    }

    fn end_message(&mut self, checksum_start: usize, sink: &mut impl EventSink) -> Option<()> {
        let (head, checksum) = self.held.split_at(checksum_start);
        (std::mem::take(&mut self.checksum).finalize().to_be_bytes() == checksum).then_some(())?;
        let mut headers = &head[PRELUDE_BYTES..];
        let mut name = &b""[..];
        let mut is_error = false;
        while !headers.is_empty() {
            match take_header(&mut headers)? {
                (b":event-type" | b":exception-type" | b":error-code", value) => name = value,
                (b":message-type", value) => is_error = value != b"event",
                _ => {}
            }
        }
        sink.end(&name[..name.len().min(MAX_NAME_BYTES)], is_error);
        self.held.clear();
        Some(())
    }
}

fn read_prelude(prelude: &[u8]) -> Option<Part> {
    let (&[total, headers, checksum], _) = prelude.as_chunks::<4>() else {
        return None;
    };
    let is_sound = crc32fast::hash(&prelude[..8]).to_be_bytes() == checksum;
    let headers = u32::from_be_bytes(headers) as usize;
    let end = (is_sound && headers <= MAX_HEADER_BYTES).then(|| PRELUDE_BYTES + headers)?;
    let payload = (u32::from_be_bytes(total) as usize).checked_sub(end + CHECKSUM_BYTES)?;
    Some(Part::Headers { end, payload })
}

/// The next header's name and value.
fn take_header<'a>(headers: &mut &'a [u8]) -> Option<(&'a [u8], &'a [u8])> {
    let name_length = *headers.split_off_first()?;
    let name = headers.split_off(..usize::from(name_length))?;
    // By type: true, false, a byte, three sizes of integer, bytes, a string, a time and a UUID.
    let value_length = match headers.split_off_first()? {
        0 | 1 => 0,
        2 => 1,
        3 => 2,
        4 => 4,
        5 | 8 => 8,
        6 | 7 => u16::from_be_bytes(headers.split_off(..2)?.try_into().ok()?).into(),
        9 => 16,
        _ => return None,
    };
    Some((name, headers.split_off(..value_length)?))
}

#[cfg(test)]
pub(super) mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::codec::sse::tests::Transcript;

    pub(in crate::codec) fn message(kind: &str, name: &str, payload: &[u8]) -> Vec<u8> {
        let mut headers = b"\x01n\x04\0\0\0\x07".to_vec();
        for (name, value) in [(":message-type", kind), (&*format!(":{kind}-type"), name)] {
            headers.extend(
                [
                    &[name.len() as u8],
                    name.as_bytes(),
                    &[7, 0, value.len() as u8],
                    value.as_bytes(),
                ]
                .concat(),
            );
        }
        let total = PRELUDE_BYTES + headers.len() + payload.len() + CHECKSUM_BYTES;
        let mut bytes = [total, headers.len()]
            .map(|length| (length as u32).to_be_bytes())
            .concat();
        bytes.extend(crc32fast::hash(&bytes).to_be_bytes());
        bytes.extend([&headers, payload].concat());
        bytes.extend(crc32fast::hash(&bytes).to_be_bytes());
        bytes
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn any_split_reads_alike_and_a_changed_bit_ends_no_event(
            payload in "[a-z]{0,40}",
            size in 1..70usize,
            damaged in any::<prop::sample::Index>(),
        ) {
            let mut first = message("event", "chunk", payload.as_bytes());
            let stream = [first.clone(), message("exception", "throttled", b"")].concat();
            let (mut splitter, mut events) = <(Splitter, Transcript)>::default();
            for chunk in stream.chunks(size) {
                prop_assert_eq!(splitter.push(chunk, &mut events), Ok(()));
            }
            prop_assert_eq!(events.0, format!("{payload}|chunk;|throttled!;"));

            *damaged.get_mut(&mut first) ^= 1;
            let mut events = Transcript::default();
            prop_assert_eq!(Splitter::default().push(&first, &mut events), Err(MALFORMED));
            prop_assert!(!events.0.contains('|'));
        }
    }
}
