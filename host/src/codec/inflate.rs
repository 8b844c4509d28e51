//! Decompresses a body a chunk at a time, and holds none of what comes out.

use std::borrow::Cow;
use std::io::Write;

use brotli_decompressor::{BrotliDecompressStream, BrotliResult, BrotliState, StandardAlloc};
use flate2::write::{DeflateDecoder, MultiGzDecoder, ZlibDecoder};
use http::header::CONTENT_ENCODING;
use http::{HeaderMap, HeaderValue};
use zstd::stream::raw::{DParameter, Operation};

use super::{INTERNAL_ERROR, MALFORMED, TOO_LARGE, UNKNOWN_ENCODING, Unread};

/// The window of 8 MiB that RFC 9659 allows a zstd body. The decoder allocates it.
const ZSTD_WINDOW_LOG: u32 = 23;
const BUFFER_BYTES: usize = 8 << 10;
/// Limits on decompression, which runs on the request's thread. A body may inflate to `FREE_INFLATED_BYTES`
/// plus `MAX_RATIO` times its compressed size.
pub(super) const FREE_INFLATED_BYTES: usize = 1 << 20;
pub(super) const MAX_RATIO: usize = 200;

type Sink<'a> = dyn FnMut(&[u8]) -> Result<(), Unread> + 'a;

#[derive(Clone, Copy)]
pub(crate) enum Encoding {
    Identity,
    Gzip,
    Deflate,
    Brotli,
    Zstd,
}

pub(crate) enum Inflater {
    Gzip(MultiGzDecoder<Vec<u8>>),
    /// HTTP's `deflate` means zlib, and some servers send it bare. The first two bytes tell.
    Undecided(Vec<u8>),
    Zlib(ZlibDecoder<Vec<u8>>),
    Bare(DeflateDecoder<Vec<u8>>),
    /// In this variant and `Zstd`, the flag says whether the compressed stream has ended.
    Brotli(
        Box<BrotliState<StandardAlloc, StandardAlloc, StandardAlloc>>,
        bool,
    ),
    Zstd(zstd::stream::raw::Decoder<'static>, bool),
}

impl Encoding {
    pub(crate) fn of(headers: &HeaderMap) -> Result<Self, Unread> {
        let mut values = headers.get_all(CONTENT_ENCODING).iter();
        match (values.next(), values.next()) {
            (None, _) => Ok(Self::Identity),
            (Some(name), None) => Self::named(name.as_bytes()),
            _ => Err(UNKNOWN_ENCODING),
        }
    }

    pub(crate) fn named(name: &[u8]) -> Result<Self, Unread> {
        match name.trim_ascii().to_ascii_lowercase().as_slice() {
            b"" | b"identity" => Ok(Self::Identity),
            b"gzip" | b"x-gzip" => Ok(Self::Gzip),
            b"deflate" => Ok(Self::Deflate),
            b"br" => Ok(Self::Brotli),
            b"zstd" => Ok(Self::Zstd),
            _ => Err(UNKNOWN_ENCODING),
        }
    }
}

impl Inflater {
    /// `max` is the size of the largest body that must be readable in one zstd segment.
    pub(crate) fn new(encoding: Encoding, max: usize) -> Result<Option<Self>, Unread> {
        Ok(Some(match encoding {
            Encoding::Identity => return Ok(None),
            Encoding::Gzip => Self::Gzip(MultiGzDecoder::new(Vec::new())),
            Encoding::Deflate => Self::Undecided(Vec::new()),
            Encoding::Brotli => {
                let alloc = StandardAlloc::default;
                // The other constructors let a body ask for a window of 1 GiB, and not only 16 MiB.
                Self::Brotli(
                    BrotliState::new_strict(alloc(), alloc(), alloc()).into(),
                    false,
                )
            }
            Encoding::Zstd => {
                let mut decoder = zstd::stream::raw::Decoder::new().or(Err(INTERNAL_ERROR))?;
                // A frame of one segment has a window as large as its content.
                let window =
                    DParameter::WindowLogMax((max.max(1).ilog2() + 1).clamp(ZSTD_WINDOW_LOG, 30));
                decoder.set_parameter(window).or(Err(INTERNAL_ERROR))?;
                Self::Zstd(decoder, false)
            }
        }))
    }

    /// Decompresses `chunk` into a `Vec`. Fails if the output exceeds `max` bytes.
    pub(crate) fn collect(&mut self, chunk: &[u8], max: usize) -> Result<Vec<u8>, Unread> {
        let mut all = Vec::new();
        self.push(chunk, &mut |piece| {
            if all.len() + piece.len() > max {
                return Err(TOO_LARGE);
            }
            all.extend_from_slice(piece);
            Ok(())
        })?;
        Ok(all)
    }

    /// Decompresses `chunk` and passes the output to `sink` in small pieces. Stops if `sink` fails.
    pub(crate) fn push(&mut self, chunk: &[u8], sink: &mut Sink<'_>) -> Result<(), Unread> {
        match self {
            Self::Gzip(decoder) => through(decoder, MultiGzDecoder::get_mut, chunk, sink),
            Self::Zlib(decoder) => through(decoder, ZlibDecoder::get_mut, chunk, sink),
            Self::Bare(decoder) => through(decoder, DeflateDecoder::get_mut, chunk, sink),
            Self::Brotli(state, has_ended) => in_steps(chunk, sink, |input, output| {
                let (mut read, mut written) = (0, 0);
                let result = BrotliDecompressStream(
                    &mut input.len(),
                    &mut read,
                    input,
                    &mut output.len(),
                    &mut written,
                    output,
                    &mut 0,
                    state,
                );
                *has_ended = matches!(result, BrotliResult::ResultSuccess);
                (!matches!(result, BrotliResult::ResultFailure)).then_some((read, written))
            }),
            Self::Zstd(decoder, has_ended) => in_steps(chunk, sink, |input, output| {
                let step = decoder.run_on_buffers(input, output).ok()?;
                if step.bytes_read + step.bytes_written > 0 {
                    *has_ended = step.remaining == 0;
                }
                Some((step.bytes_read, step.bytes_written))
            }),
            Self::Undecided(held) => {
                let start = [held, chunk].concat();
                *self = match start[..] {
                    [] | [_] => {
                        *held = start;
                        return Ok(());
                    }
                    [a, b, ..]
                        if a & 0x0f == 8 && u16::from_be_bytes([a, b]).is_multiple_of(31) =>
                    {
                        Self::Zlib(ZlibDecoder::new(Vec::new()))
                    }
                    _ => Self::Bare(DeflateDecoder::new(Vec::new())),
                };
                self.push(&start, sink)
            }
        }
    }
}

/// Each write to one of flate2's decoders adds at most its own small buffer to `output`.
fn through<D: Write>(
    decoder: &mut D,
    output: fn(&mut D) -> &mut Vec<u8>,
    mut input: &[u8],
    sink: &mut Sink<'_>,
) -> Result<(), Unread> {
    loop {
        let is_last = input.is_empty();
        if is_last {
            decoder.flush().or(Err(MALFORMED))?;
        } else {
            let read = decoder.write(input).ok().filter(|&read| read > 0);
            input = &input[read.ok_or(MALFORMED)?..];
        }
        sink(output(decoder))?;
        output(decoder).clear();
        if is_last {
            return Ok(());
        }
    }
}

/// Runs `step`, which says how much it read and wrote, until it does neither.
fn in_steps(
    mut input: &[u8],
    sink: &mut Sink<'_>,
    mut step: impl FnMut(&[u8], &mut [u8]) -> Option<(usize, usize)>,
) -> Result<(), Unread> {
    let mut buffer = [0; BUFFER_BYTES];
    loop {
        let (read, written) = step(input, &mut buffer).ok_or(MALFORMED)?;
        if read + written == 0 {
            return Ok(());
        }
        sink(&buffer[..written])?;
        input = &input[read..];
    }
}

/// A whole body in the encoding that a header names, if that comes to at most `max` bytes.
pub(crate) fn decompress<'a>(
    encoding: Option<&HeaderValue>,
    bytes: &'a [u8],
    max: usize,
) -> Result<Cow<'a, [u8]>, Unread> {
    let encoding = Encoding::named(encoding.map_or(&[], HeaderValue::as_bytes))?;
    let Some(mut inflater) = Inflater::new(encoding, max)? else {
        return Ok(bytes.into());
    };
    let inflated = inflater.collect(bytes, max)?;
    // A stream that is cut short may well inflate to the start of a valid message.
    match inflater {
        Inflater::Gzip(mut decoder) => decoder.try_finish().or(Err(MALFORMED))?,
        Inflater::Undecided(_) | Inflater::Brotli(_, false) | Inflater::Zstd(_, false) => {
            return Err(MALFORMED);
        }
        _ => {}
    }
    Ok(inflated.into())
}

#[cfg(test)]
mod tests {
    use std::io;

    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn any_split_inflates_alike_and_noise_stays_bounded(
            text in "[ab]{1,20000}",
            name in "gzip|br|zstd",
            size in 2..40usize,
            noise in any::<Vec<u8>>(),
        ) {
            let mut packed = Vec::new();
            let plain = text.as_bytes();
            match &*name {
                "gzip" => io::copy(&mut flate2::read::GzEncoder::new(plain, Default::default()), &mut packed),
                "br" => io::copy(&mut brotli::CompressorReader::new(plain, 4096, 1, 16), &mut packed),
                _ => io::copy(&mut zstd::stream::read::Encoder::new(plain, 1)?, &mut packed),
            }?;
            let header = HeaderValue::from_str(&name)?;
            prop_assert_eq!(decompress(Some(&header), &packed, text.len()), Ok(plain.into()));
            prop_assert_eq!(decompress(Some(&header), &packed[..packed.len() - 1], text.len()), Err(MALFORMED));
            let inflater = || Inflater::new(Encoding::named(name.as_bytes()).unwrap(), 0).unwrap().unwrap();
            let (mut whole, mut read) = (inflater(), Vec::new());
            for chunk in packed.chunks(size) {
                read.extend(whole.collect(chunk, text.len()).unwrap());
            }
            prop_assert_eq!(read, text.as_bytes());
            prop_assert_eq!(inflater().collect(&packed, text.len() - 1), Err(TOO_LARGE));
            let damaged = [&packed[..packed.len().min(10)], &noise].concat();
            prop_assert!(inflater().collect(&damaged, 64).unwrap_or_default().len() <= 64);
        }
    }
}
