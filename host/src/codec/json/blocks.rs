//! Finds the end of a JSON string, 64 bytes at a time, and checks its escapes on the way.
//!
//! A block becomes masks with one bit for each byte, so a text full of escapes costs about as much as
//! prose. `wide` uses SSE2 or NEON, and plain arithmetic on other processors.

use wide::u8x16;

const BLOCK_BYTES: usize = 64;
const LANE_BYTES: usize = 16;
const ODD_BITS: u64 = 0xaaaa_aaaa_aaaa_aaaa;

/// An escape that the bytes so far have left unfinished.
#[derive(Default)]
pub(super) struct StringScan {
    /// The last byte was a backslash that escapes the next.
    is_escaped: bool,
    /// Which of the next bytes are the digits of a `\u`.
    hex_digits: u64,
}

pub(super) enum Found {
    /// The position of the closing quote.
    End(usize),
    /// The position of a control character or of a wrong escape.
    Invalid(usize),
    Nothing,
}

struct Block([u8x16; BLOCK_BYTES / LANE_BYTES]);

impl StringScan {
    /// `bytes` are the next ones inside a string.
    #[inline]
    pub(super) fn advance(&mut self, bytes: &[u8]) -> Found {
        // Most strings are short names, for which one lane is enough.
        if !self.is_in_escape()
            && let Some(start) = bytes.first_chunk::<LANE_BYTES>()
        {
            let position = special(u8x16::from_array(*start))
                .to_bitmask()
                .trailing_zeros() as usize;
            if start.get(position) == Some(&b'"') {
                return Found::End(position);
            }
        }
        self.advance_by_blocks(bytes)
    }

    fn advance_by_blocks(&mut self, bytes: &[u8]) -> Found {
        let (blocks, rest) = bytes.as_chunks::<BLOCK_BYTES>();
        for (index, block) in blocks.iter().enumerate() {
            match self.pass(&Block::new(block), BLOCK_BYTES, index * BLOCK_BYTES) {
                Found::Nothing => {}
                found => return found,
            }
        }
        if rest.is_empty() {
            return Found::Nothing;
        }
        let mut padded = [b' '; BLOCK_BYTES];
        padded[..rest.len()].copy_from_slice(rest);
        self.pass(&Block::new(&padded), rest.len(), bytes.len() - rest.len())
    }

    #[inline]
    fn is_in_escape(&self) -> bool {
        self.is_escaped || self.hex_digits != 0
    }

    /// The first `length` bytes of `block` count. It begins at `offset`.
    #[inline(always)]
    fn pass(&mut self, block: &Block, length: usize, offset: usize) -> Found {
        if !self.is_in_escape() && !block.has(special) {
            return Found::Nothing;
        }
        let quotes = block.equal_to(b'"');
        let backslashes = block.equal_to(b'\\');
        let (escaping, escaped) = escapes(backslashes, self.is_escaped);
        let ends = quotes & !escaped;
        // All bits up to the first closing quote, or all if there is none.
        let inside = (ends ^ ends.wrapping_sub(1)) & (u64::MAX >> (BLOCK_BYTES - length));

        let mut invalid = block.mask(|lane| at_most(lane, 0x1f));
        let mut hex_digits = u128::from(self.hex_digits);
        let rare = escaped & inside & !(quotes | backslashes | block.equal_to(b'n'));
        if rare != 0 {
            let unicode = rare & block.equal_to(b'u');
            invalid |= rare & !unicode & !block.mask(|lane| one_of(lane, *b"tr/bf"));
            hex_digits |= (1..=4).fold(0, |all, shift| all | u128::from(unicode) << shift);
        }
        if hex_digits != 0 {
            invalid |= hex_digits as u64 & !block.mask(hex_digit);
        }

        invalid &= inside;
        if invalid != 0 {
            Found::Invalid(offset + invalid.trailing_zeros() as usize)
        } else if ends != 0 {
            *self = Self::default();
            Found::End(offset + ends.trailing_zeros() as usize)
        } else {
            self.is_escaped = escaping >> (length - 1) & 1 == 1;
            self.hex_digits = (hex_digits >> length) as u64;
            Found::Nothing
        }
    }
}

/// The backslashes that escape a byte, and the bytes that are escaped.
///
/// In a run of backslashes every second one escapes. The subtraction borrows through each run, which
/// makes the alternating pattern start at the run's own first bit.
#[inline(always)]
fn escapes(backslashes: u64, first_is_escaped: bool) -> (u64, u64) {
    let carried = u64::from(first_is_escaped);
    let runs = backslashes & !carried;
    let alternating = (runs << 1 | ODD_BITS).wrapping_sub(runs) ^ ODD_BITS;
    let escaping = alternating & runs;
    (escaping, escaping << 1 | carried)
}

impl Block {
    #[inline(always)]
    fn new(bytes: &[u8; BLOCK_BYTES]) -> Self {
        let (lanes, _) = bytes.as_chunks::<LANE_BYTES>();
        Self([lanes[0], lanes[1], lanes[2], lanes[3]].map(u8x16::from_array))
    }

    #[inline(always)]
    fn has(&self, test: impl Fn(u8x16) -> u8x16) -> bool {
        let [a, b, c, d] = self.0;
        (test(a) | test(b) | test(c) | test(d)).to_bitmask() != 0
    }

    #[inline(always)]
    fn mask(&self, test: impl Fn(u8x16) -> u8x16) -> u64 {
        let bits = |lane: usize| u64::from(test(self.0[lane]).to_bitmask()) << (lane * LANE_BYTES);
        bits(0) | bits(1) | bits(2) | bits(3)
    }

    #[inline(always)]
    fn equal_to(&self, byte: u8) -> u64 {
        self.mask(|lane| one_of(lane, [byte]))
    }
}

#[inline(always)]
fn one_of<const N: usize>(lane: u8x16, bytes: [u8; N]) -> u8x16 {
    let mut found = u8x16::splat(0);
    for byte in bytes {
        found |= lane.simd_eq(u8x16::splat(byte));
    }
    found
}

#[inline(always)]
fn at_most(lane: u8x16, limit: u8) -> u8x16 {
    lane.min(u8x16::splat(limit)).simd_eq(lane)
}

#[inline(always)]
fn special(lane: u8x16) -> u8x16 {
    one_of(lane, *b"\"\\") | at_most(lane, 0x1f)
}

#[inline(always)]
fn digit(lane: u8x16) -> u8x16 {
    at_most(lane - u8x16::splat(b'0'), 9)
}

#[inline(always)]
fn hex_digit(lane: u8x16) -> u8x16 {
    digit(lane) | at_most((lane | u8x16::splat(0x20)) - u8x16::splat(b'a'), 5)
}

/// How many decimal digits `bytes` begins with.
#[inline]
pub(super) fn leading_digits(bytes: &[u8]) -> usize {
    let mut count = 0;
    while let Some(lane) = bytes[count..].first_chunk::<LANE_BYTES>() {
        let digits = digit(u8x16::from_array(*lane)).to_bitmask().trailing_ones() as usize;
        count += digits;
        if digits < LANE_BYTES {
            return count;
        }
    }
    let rest = bytes[count..].iter();
    count + rest.take_while(|byte| byte.is_ascii_digit()).count()
}
