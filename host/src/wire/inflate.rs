//! Decompresses a copy of a body, a chunk at a time and within a limit.

use std::borrow::Cow;
use std::io::{self, Write};

use flate2::write::{DeflateDecoder, MultiGzDecoder, ZlibDecoder};
use http::header::CONTENT_ENCODING;
use http::{HeaderMap, HeaderValue};

use super::{MALFORMED, TOO_LARGE, UNKNOWN_ENCODING, Unread};

#[derive(Clone, Copy)]
pub(super) enum Encoding {
    Identity,
    Gzip,
    Deflate,
}

pub(super) enum Inflater {
    Gzip(MultiGzDecoder<Bounded>),
    /// HTTP's `deflate` means zlib, and some servers send it bare. The first two bytes tell.
    Undecided(Vec<u8>),
    Zlib(ZlibDecoder<Bounded>),
    Bare(DeflateDecoder<Bounded>),
}

#[derive(Default)]
pub(super) struct Bounded {
    bytes: Vec<u8>,
    max: usize,
}

impl Encoding {
    pub(super) fn of(headers: &HeaderMap) -> Result<Self, Unread> {
        let mut values = headers.get_all(CONTENT_ENCODING).iter();
        match (values.next(), values.next()) {
            (None, _) => Ok(Self::Identity),
            (Some(name), None) => Self::named(name.as_bytes()),
            _ => Err(UNKNOWN_ENCODING),
        }
    }

    pub(super) fn named(name: &[u8]) -> Result<Self, Unread> {
        match name.trim_ascii().to_ascii_lowercase().as_slice() {
            b"" | b"identity" => Ok(Self::Identity),
            b"gzip" | b"x-gzip" => Ok(Self::Gzip),
            b"deflate" => Ok(Self::Deflate),
            _ => Err(UNKNOWN_ENCODING),
        }
    }
}

impl Inflater {
    pub(super) fn new(encoding: Encoding) -> Option<Self> {
        match encoding {
            Encoding::Identity => None,
            Encoding::Gzip => Some(Self::Gzip(MultiGzDecoder::new(Bounded::default()))),
            Encoding::Deflate => Some(Self::Undecided(Vec::new())),
        }
    }

    /// What `chunk` adds, if that is at most `max` bytes.
    pub(super) fn push(&mut self, chunk: &[u8], max: usize) -> Result<Vec<u8>, Unread> {
        macro_rules! inflate {
            ($decoder:expr) => {{
                $decoder.get_mut().max = max;
                match $decoder.write_all(chunk).and_then(|()| $decoder.flush()) {
                    Ok(()) => Ok(std::mem::take(&mut $decoder.get_mut().bytes)),
                    Err(error) if error.kind() == io::ErrorKind::FileTooLarge => Err(TOO_LARGE),
                    Err(_) => Err(MALFORMED),
                }
            }};
        }
        match self {
            Self::Gzip(decoder) => inflate!(decoder),
            Self::Zlib(decoder) => inflate!(decoder),
            Self::Bare(decoder) => inflate!(decoder),
            Self::Undecided(held) => {
                let start = [held, chunk].concat();
                *self = match start[..] {
                    [] | [_] => {
                        *held = start;
                        return Ok(Vec::new());
                    }
                    [a, b, ..]
                        if a & 0x0f == 8 && u16::from_be_bytes([a, b]).is_multiple_of(31) =>
                    {
                        Self::Zlib(ZlibDecoder::new(Bounded::default()))
                    }
                    _ => Self::Bare(DeflateDecoder::new(Bounded::default())),
                };
                self.push(&start, max)
            }
        }
    }
}

/// A whole body in the encoding that a header names, if that comes to at most `max` bytes.
pub(crate) fn decompress<'a>(
    encoding: Option<&HeaderValue>,
    bytes: &'a [u8],
    max: usize,
) -> Result<Cow<'a, [u8]>, Unread> {
    let Some(mut inflater) = Inflater::new(Encoding::named(
        encoding.map_or(&[], HeaderValue::as_bytes),
    )?) else {
        return Ok(bytes.into());
    };
    let inflated = inflater.push(bytes, max)?;
    // A stream that is cut short may well inflate to the start of a valid message.
    match inflater {
        Inflater::Gzip(mut decoder) => decoder.try_finish().or(Err(MALFORMED))?,
        Inflater::Undecided(_) => return Err(MALFORMED),
        Inflater::Zlib(_) | Inflater::Bare(_) => {}
    }
    Ok(inflated.into())
}

impl Write for Bounded {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.bytes.len() + bytes.len() > self.max {
            return Err(io::ErrorKind::FileTooLarge.into());
        }
        self.bytes.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn any_split_inflates_alike_and_noise_stays_bounded(text in "[ab]{1,2000}", size in 2..40usize, noise in any::<Vec<u8>>()) {
            let mut packed = Vec::new();
            std::io::Read::read_to_end(&mut flate2::read::GzEncoder::new(text.as_bytes(), Default::default()), &mut packed)?;
            let inflater = || Inflater::new(Encoding::named(b"gzip").unwrap()).unwrap();
            let (mut whole, mut read) = (inflater(), Vec::new());
            for chunk in packed.chunks(size) {
                read.extend(whole.push(chunk, text.len()).unwrap());
            }
            prop_assert_eq!(read, text.as_bytes());
            prop_assert_eq!(inflater().push(&packed, text.len() - 1), Err(TOO_LARGE));
            let damaged = [&packed[..10], &noise].concat();
            prop_assert!(inflater().push(&damaged, 64).unwrap_or_default().len() <= 64);
        }
    }
}
