//! The messages in one direction of a WebSocket (RFC 6455), with permessage-deflate (RFC 7692).
//!
//! A message is handed on in pieces as its frames pass, and none of it is held.

use std::time::{Duration, Instant};

use flate2::{Decompress, FlushDecompress, Status};

use super::inflate::{FREE_INFLATED_BYTES, MAX_RATIO};
use super::{MALFORMED, TOO_LARGE, Unread};

const FINAL: u8 = 0x80;
const COMPRESSED: u8 = 0x40;
const OTHER_EXTENSIONS: u8 = 0x30;
const MASKED: u8 = 0x80;
const MAX_HEADER_BYTES: usize = 14;
const MAX_CONTROL_BYTES: u64 = 125;
const BUFFER_BYTES: usize = 4 << 10;
/// The sender takes this empty block off the end of each compressed message.
const DEFLATE_TAIL: [u8; 4] = [0, 0, 0xff, 0xff];
/// How often the decompression allowance is refilled. Silent audio compresses far beyond the ratio limit.
const REFILL_PERIOD: Duration = Duration::from_secs(1);

#[derive(Debug, PartialEq)]
pub(crate) enum Event<'a> {
    /// The next bytes of a text or binary message.
    Data(&'a [u8]),
    EndOfMessage,
    Close,
}

pub(crate) struct Deframer {
    may_be_compressed: bool,
    /// The start of a frame's header.
    header: Vec<u8>,
    /// The frame whose payload is passing.
    frame: Option<Frame>,
    /// Present while a message has begun and not ended.
    message: Option<Message>,
    /// It lasts as long as the connection, since a message may refer to earlier ones.
    inflater: Option<Box<Inflater>>,
}

#[derive(Clone, Copy, PartialEq)]
enum Message {
    Plain,
    Compressed,
}

#[derive(Clone, Copy)]
struct Frame {
    is_control: bool,
    is_final: bool,
    bytes_left: u64,
    /// Rotated so that its first byte applies to the next byte of the payload.
    mask: [u8; 4],
}

struct Inflater {
    state: Decompress,
    /// The current message has had a final block, and what follows that is padding.
    has_ended: bool,
    inflatable: usize,
    refilled: Instant,
}

impl Deframer {
    /// `may_be_compressed` says whether the handshake agreed on permessage-deflate.
    pub(crate) fn new(may_be_compressed: bool) -> Self {
        Self {
            may_be_compressed,
            header: Vec::with_capacity(MAX_HEADER_BYTES),
            frame: None,
            message: None,
            inflater: None,
        }
    }

    /// After an error, no later frame can be found.
    pub(crate) fn push(
        &mut self,
        mut bytes: &[u8],
        sink: &mut impl FnMut(Event<'_>),
    ) -> Result<(), Unread> {
        while !bytes.is_empty() {
            let mut frame = match self.frame.take() {
                Some(frame) => frame,
                None if self.take_header(&mut bytes) => self.begin_frame(sink)?,
                None => break,
            };
            let length = frame.bytes_left.min(bytes.len() as u64);
            let (payload, rest) = bytes.split_at(length as usize);
            bytes = rest;
            frame.bytes_left -= length;
            if !frame.is_control {
                self.pass_payload(payload, &mut frame.mask, sink)?;
            }
            if frame.bytes_left > 0 {
                self.frame = Some(frame);
            } else if frame.is_final && !frame.is_control {
                self.end_message(sink)?;
            }
        }
        Ok(())
    }

    /// Returns whether the header is whole.
    fn take_header(&mut self, bytes: &mut &[u8]) -> bool {
        let wanted = |header: &[u8]| match header {
            [_, second, ..] => 2 + length_bytes(*second) + if second & MASKED == 0 { 0 } else { 4 },
            _ => 2,
        };
        while self.header.len() < wanted(&self.header) {
            let Some(&byte) = bytes.split_off_first() else {
                return false;
            };
            self.header.push(byte);
        }
        true
    }

    fn begin_frame(&mut self, sink: &mut impl FnMut(Event<'_>)) -> Result<Frame, Unread> {
        let (first, second) = (self.header[0], self.header[1]);
        let (length, mask) = self.header[2..].split_at(length_bytes(second));
        let frame = Frame {
            is_control: first & 0x08 != 0,
            is_final: first & FINAL != 0,
            bytes_left: match length {
                [] => u64::from(second & !MASKED),
                _ => (length.iter()).fold(0, |sum, &byte| sum << 8 | u64::from(byte)),
            },
            mask: mask.try_into().unwrap_or_default(),
        };
        self.header.clear();
        let is_valid_control = frame.is_final && frame.bytes_left <= MAX_CONTROL_BYTES;
        match (
            first & 0x0f,
            first & (COMPRESSED | OTHER_EXTENSIONS),
            self.message,
        ) {
            (0, 0, Some(_)) => {}
            (1 | 2, 0, None) => self.message = Some(Message::Plain),
            (1 | 2, COMPRESSED, None) if self.may_be_compressed => {
                self.message = Some(Message::Compressed);
            }
            (8, 0, _) if is_valid_control => sink(Event::Close),
            (9 | 10, 0, _) if is_valid_control => {}
            _ => return Err(MALFORMED),
        }
        Ok(frame)
    }

    fn pass_payload(
        &mut self,
        payload: &[u8],
        mask: &mut [u8; 4],
        sink: &mut impl FnMut(Event<'_>),
    ) -> Result<(), Unread> {
        if *mask == [0; 4] {
            return self.pass_unmasked(payload, sink);
        }
        let mut buffer = [0; BUFFER_BYTES];
        for piece in payload.chunks(BUFFER_BYTES) {
            for (position, (plain, masked)) in buffer.iter_mut().zip(piece).enumerate() {
                *plain = masked ^ mask[position % 4];
            }
            mask.rotate_left(piece.len() % 4);
            self.pass_unmasked(&buffer[..piece.len()], sink)?;
        }
        Ok(())
    }

    fn pass_unmasked(
        &mut self,
        bytes: &[u8],
        sink: &mut impl FnMut(Event<'_>),
    ) -> Result<(), Unread> {
        if self.message == Some(Message::Compressed) {
            return self
                .inflater
                .get_or_insert_with(Inflater::new)
                .push(bytes, sink);
        }
        sink(Event::Data(bytes));
        Ok(())
    }

    fn end_message(&mut self, sink: &mut impl FnMut(Event<'_>)) -> Result<(), Unread> {
        if let (Some(Message::Compressed), Some(inflater)) =
            (self.message.take(), &mut self.inflater)
        {
            inflater.push(&DEFLATE_TAIL, sink)?;
            if std::mem::take(&mut inflater.has_ended) {
                inflater.state.reset(false);
            }
        }
        sink(Event::EndOfMessage);
        Ok(())
    }
}

/// How many further bytes have the payload's length, by a header's second byte.
fn length_bytes(second: u8) -> usize {
    match second & !MASKED {
        126 => 2,
        127 => 8,
        _ => 0,
    }
}

impl Inflater {
    fn new() -> Box<Self> {
        Box::new(Self {
            state: Decompress::new(false),
            has_ended: false,
            inflatable: FREE_INFLATED_BYTES,
            refilled: Instant::now(),
        })
    }

    fn push(&mut self, mut bytes: &[u8], sink: &mut impl FnMut(Event<'_>)) -> Result<(), Unread> {
        if self.refilled.elapsed() >= REFILL_PERIOD {
            self.refilled = Instant::now();
            self.inflatable = FREE_INFLATED_BYTES;
        }
        self.inflatable = self.inflatable.saturating_add(bytes.len() * MAX_RATIO);
        let mut buffer = [0; BUFFER_BYTES];
        while !self.has_ended {
            let before = (self.state.total_in(), self.state.total_out());
            let status = self
                .state
                .decompress(bytes, &mut buffer, FlushDecompress::None);
            self.has_ended = status.or(Err(MALFORMED))? == Status::StreamEnd;
            let read = (self.state.total_in() - before.0) as usize;
            let written = (self.state.total_out() - before.1) as usize;
            if read == 0 && written == 0 {
                break;
            }
            bytes = &bytes[read..];
            self.inflatable = self.inflatable.checked_sub(written).ok_or(TOO_LARGE)?;
            sink(Event::Data(&buffer[..written]));
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use flate2::write::DeflateEncoder;
    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;

    fn frame(first: u8, mask: Option<[u8; 4]>, payload: &[u8]) -> Vec<u8> {
        let mut frame = match payload.len() {
            length @ ..126 => vec![first, length as u8],
            length @ ..65_536 => [&[first, 126][..], &(length as u16).to_be_bytes()].concat(),
            length => [&[first, 127][..], &(length as u64).to_be_bytes()].concat(),
        };
        frame[1] |= mask.map_or(0, |_| MASKED);
        frame.extend(mask.iter().flatten());
        let key = mask.unwrap_or_default().into_iter().cycle();
        frame.extend(payload.iter().zip(key).map(|(byte, key)| byte ^ key));
        frame
    }

    fn deflate(encoder: &mut DeflateEncoder<Vec<u8>>, message: &[u8]) -> Vec<u8> {
        encoder.write_all(message).unwrap();
        encoder.flush().unwrap();
        let flushed = std::mem::take(encoder.get_mut());
        flushed.strip_suffix(&DEFLATE_TAIL).unwrap().to_vec()
    }

    fn messages(wire: &[u8], chunk_bytes: usize) -> Result<Vec<Vec<u8>>, Unread> {
        let (mut whole, mut open) = (Vec::new(), Vec::new());
        let mut deframer = Deframer::new(true);
        for chunk in wire.chunks(chunk_bytes) {
            deframer.push(chunk, &mut |event| match event {
                Event::Data(piece) => open.extend_from_slice(piece),
                Event::EndOfMessage => whole.push(std::mem::take(&mut open)),
                Event::Close => {}
            })?;
        }
        Ok(whole)
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn messages_come_out_however_they_are_compressed_masked_and_cut(
            sent in vec(("[a-c]{1,40}", prop_oneof![9 => 1..9usize, 1 => 100..2500usize], any::<bool>(), 1..4usize), 1..6),
            mask: Option<[u8; 4]>,
            chunk_bytes in prop_oneof![1..20usize, 20..9000usize],
        ) {
            let mut encoder = DeflateEncoder::new(Vec::new(), Default::default());
            let (mut wire, mut expected) = (Vec::new(), Vec::new());
            for (text, repeats, is_compressed, fragments) in sent {
                let message = text.repeat(repeats).into_bytes();
                let payload = if is_compressed { deflate(&mut encoder, &message) } else { message.clone() };
                let mut first = if is_compressed { 1 | COMPRESSED } else { 1 };
                for fragment in payload.chunks(payload.len().div_ceil(fragments)) {
                    wire.extend(frame(std::mem::take(&mut first), mask, fragment));
                    wire.extend(frame(FINAL | 9, mask, b"ping"));
                }
                wire.extend(frame(FINAL, mask, b""));
                expected.push(message);
            }
            prop_assert_eq!(messages(&wire, chunk_bytes), Ok(expected));
        }

        #[test]
        fn noise_reads_the_same_in_any_chunks(first in 0xc1..0xc3u8, length in 0..9u8, rest in vec(any::<u8>(), 0..40)) {
            let wire = [&[first, length][..], &rest].concat();
            prop_assert_eq!(messages(&wire, 1), messages(&wire, wire.len()));
        }
    }

    #[test]
    fn a_message_may_end_in_a_final_block() {
        // RFC 7692, 7.2.3.4.
        let hello = frame(
            0xc1,
            None,
            &[0xf3, 0x48, 0xcd, 0xc9, 0xc9, 0x07, 0x00, 0x00],
        );
        assert_eq!(
            messages(&hello.repeat(2), 3),
            Ok(vec![b"Hello".to_vec(); 2])
        );
    }

    #[test]
    fn frames_that_break_the_rules_are_refused() {
        for first in [FINAL, FINAL | 3, FINAL | 0x21, 9, FINAL | COMPRESSED | 9] {
            assert_eq!(
                messages(&frame(first, None, b"x"), 9),
                Err(MALFORMED),
                "{first:#x}"
            );
        }
        let mut encoder = DeflateEncoder::new(Vec::new(), Default::default());
        let bomb = frame(0xc1, None, &deflate(&mut encoder, &vec![0; 4 << 20]));
        assert_eq!(messages(&bomb, 8192), Err(TOO_LARGE));
    }
}
