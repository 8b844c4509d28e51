//! Checks one JSON value against the grammar, however its bytes arrive, and reports its tokens.
//!
//! It also takes the bare `NaN` and `Infinity` that Python and Triton write, and reports them as
//! strings. It does not check UTF-8.

use smallvec::SmallVec;

use super::blocks::{self, Found, StringScan};
use crate::codec::{MALFORMED, TOO_LARGE, Unread};

/// Each level costs one bit.
const MAX_DEPTH: usize = 1 << 17;
const MAX_NUMBER_BYTES: usize = 4096;
const MAX_NAME_BYTES: usize = 4096;

/// A value that is reported in several steps.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Kind {
    Object,
    Array,
    String,
}

/// Names and strings come as they are written, with their escapes and without their quotes.
pub(crate) trait Visitor {
    /// A member's name, or `None` if it is too long.
    fn name(&mut self, name: Option<&[u8]>);
    /// Returns whether to report what is inside the value, and its end.
    fn open(&mut self, kind: Kind) -> bool;
    /// The next bytes of a string. They may end in the middle of a character.
    fn piece(&mut self, piece: &[u8]);
    fn close(&mut self, kind: Kind);
    /// A number, `true`, `false` or `null`.
    fn atom(&mut self, text: &[u8]);
}

#[derive(Debug, PartialEq)]
pub(crate) enum Progress {
    Unfinished,
    /// The value has ended after this many of the bytes, and the scanner is ready for another.
    Finished(usize),
    /// The scanner has given up at this position, and is ready for another value.
    Failed(usize, Unread),
}

#[derive(Default)]
pub(crate) struct Scanner {
    state: State,
    depth: usize,
    /// A bit for each open container, which is set for an object.
    objects: SmallVec<[u64; 2]>,
    /// How many of the open values the visitor has declined.
    declined: usize,
    string: StringScan,
    /// The start of a name or an atom that the last chunk ended in.
    held: Vec<u8>,
}

#[derive(Clone, Copy, Default, PartialEq)]
enum State {
    #[default]
    BeforeValue,
    BeforeFirstElement,
    BeforeFirstName,
    BeforeName,
    BeforeColon,
    AfterValue,
    InName,
    InString,
    InAtom,
}

impl Scanner {
    pub(crate) fn push(&mut self, bytes: &[u8], visitor: &mut impl Visitor) -> Progress {
        let mut rest = bytes;
        let outcome = self.advance(&mut rest, visitor);
        let position = bytes.len() - rest.len();
        match outcome {
            Ok(false) => Progress::Unfinished,
            Ok(true) => {
                self.state = State::BeforeValue;
                Progress::Finished(position)
            }
            Err(why) => {
                self.reset();
                Progress::Failed(position, why)
            }
        }
    }

    /// Forgets a value that has not ended.
    pub(crate) fn reset(&mut self) {
        *self = Self::default();
    }

    /// Takes bytes from `rest`, and says whether the value has ended.
    #[inline]
    fn advance(&mut self, rest: &mut &[u8], visitor: &mut impl Visitor) -> Result<bool, Unread> {
        use State::*;
        while let Some((&byte, after)) = rest.split_first() {
            self.state = match (self.state, byte) {
                (InName, _) => self.continue_name(rest, visitor)?,
                (InString, _) => self.continue_string(rest, visitor)?,
                (InAtom, _) => self.continue_atom(rest, visitor)?,
                (state, b' ' | b'\n' | b'\r' | b'\t') => {
                    *rest = after;
                    state
                }
                (BeforeFirstName | BeforeName, b'"') => {
                    *rest = after;
                    self.continue_name(rest, visitor)?
                }
                (BeforeColon, b':') => {
                    *rest = after;
                    BeforeValue
                }
                (AfterValue, b',') => {
                    *rest = after;
                    if self.is_in_object() {
                        BeforeName
                    } else {
                        BeforeValue
                    }
                }
                (BeforeFirstName | AfterValue, b'}') if self.is_in_object() => {
                    *rest = after;
                    self.leave(Kind::Object, visitor)
                }
                (BeforeFirstElement | AfterValue, b']') if !self.is_in_object() => {
                    *rest = after;
                    self.leave(Kind::Array, visitor)
                }
                (BeforeValue | BeforeFirstElement, _) => self.begin_value(rest, visitor)?,
                _ => return Err(MALFORMED),
            };
            if self.depth == 0 && self.state == AfterValue {
                return Ok(true);
            }
        }
        Ok(false)
    }

    #[inline]
    fn begin_value(
        &mut self,
        rest: &mut &[u8],
        visitor: &mut impl Visitor,
    ) -> Result<State, Unread> {
        let kind = match rest[0] {
            b'"' => Kind::String,
            b'{' => Kind::Object,
            b'[' => Kind::Array,
            _ => return self.begin_atom(rest, visitor),
        };
        *rest = &rest[1..];
        if self.declined > 0 || !visitor.open(kind) {
            self.declined += 1;
        }
        match kind {
            Kind::String => self.continue_string(rest, visitor),
            Kind::Object => self.enter(true).map(|()| State::BeforeFirstName),
            Kind::Array => self.enter(false).map(|()| State::BeforeFirstElement),
        }
    }

    #[inline]
    fn enter(&mut self, is_object: bool) -> Result<(), Unread> {
        if self.depth == MAX_DEPTH {
            return Err(TOO_LARGE);
        }
        let (word, bit) = (self.depth / 64, self.depth % 64);
        if word == self.objects.len() {
            self.objects.push(0);
        }
        self.objects[word] = self.objects[word] & !(1 << bit) | u64::from(is_object) << bit;
        self.depth += 1;
        Ok(())
    }

    #[inline]
    fn is_in_object(&self) -> bool {
        let level = self.depth - 1;
        self.objects[level / 64] >> (level % 64) & 1 == 1
    }

    #[inline]
    fn leave(&mut self, kind: Kind, visitor: &mut impl Visitor) -> State {
        self.depth -= usize::from(kind != Kind::String);
        match self.declined {
            0 => visitor.close(kind),
            _ => self.declined -= 1,
        }
        State::AfterValue
    }

    /// Takes the next bytes of a name or a string, and says whether its closing quote came.
    #[inline]
    fn take_quoted<'a>(&mut self, rest: &mut &'a [u8]) -> Result<(&'a [u8], bool), Unread> {
        match self.string.advance(rest) {
            Found::End(end) => {
                let piece = &rest[..end];
                *rest = &rest[end + 1..];
                Ok((piece, true))
            }
            Found::Nothing => Ok((std::mem::take(rest), false)),
            Found::Invalid(position) => {
                *rest = &rest[position..];
                Err(MALFORMED)
            }
        }
    }

    #[inline]
    fn continue_string(
        &mut self,
        rest: &mut &[u8],
        visitor: &mut impl Visitor,
    ) -> Result<State, Unread> {
        let (piece, has_ended) = self.take_quoted(rest)?;
        if self.declined == 0 && !piece.is_empty() {
            visitor.piece(piece);
        }
        Ok(if has_ended {
            self.leave(Kind::String, visitor)
        } else {
            State::InString
        })
    }

    #[inline]
    fn continue_name(
        &mut self,
        rest: &mut &[u8],
        visitor: &mut impl Visitor,
    ) -> Result<State, Unread> {
        let (mut name, has_ended) = self.take_quoted(rest)?;
        if self.declined == 0 {
            if !has_ended || !self.held.is_empty() {
                let room = MAX_NAME_BYTES + 1 - self.held.len();
                self.held.extend_from_slice(&name[..name.len().min(room)]);
                name = &self.held;
            }
            if has_ended {
                visitor.name(Some(name).filter(|name| name.len() <= MAX_NAME_BYTES));
                self.held.clear();
            }
        }
        Ok(if has_ended {
            State::BeforeColon
        } else {
            State::InName
        })
    }

    #[inline]
    fn begin_atom(
        &mut self,
        rest: &mut &[u8],
        visitor: &mut impl Visitor,
    ) -> Result<State, Unread> {
        let ends_at = |length: &usize| {
            *length <= MAX_NUMBER_BYTES && rest.get(*length).is_some_and(|&byte| !is_in_atom(byte))
        };
        let word = || rest.starts_with(b"null").then_some(4);
        let Some(length) = number_length(rest).or_else(word).filter(ends_at) else {
            return self.continue_atom(rest, visitor);
        };
        if self.declined == 0 {
            visitor.atom(&rest[..length]);
        }
        *rest = &rest[length..];
        Ok(State::AfterValue)
    }

    /// The slower way, for rare words and for an atom that lies across two chunks.
    fn continue_atom(
        &mut self,
        rest: &mut &[u8],
        visitor: &mut impl Visitor,
    ) -> Result<State, Unread> {
        let length = rest.iter().take_while(|&&byte| is_in_atom(byte)).count();
        let (piece, after) = rest.split_at(length);
        let room = MAX_NUMBER_BYTES + 1 - self.held.len();
        self.held.extend_from_slice(&piece[..length.min(room)]);
        *rest = after;
        if self.held.len() > MAX_NUMBER_BYTES {
            return Err(MALFORMED);
        } else if after.is_empty() {
            return Ok(State::InAtom);
        }
        let atom = &self.held[..];
        let is_non_finite = matches!(atom, b"NaN" | b"-NaN" | b"Infinity" | b"-Infinity");
        let is_word = matches!(atom, b"true" | b"false" | b"null");
        if !is_non_finite && !is_word && number_length(atom) != Some(atom.len()) {
            return Err(MALFORMED);
        }
        if self.declined == 0 && !is_non_finite {
            visitor.atom(atom);
        } else if self.declined == 0 && visitor.open(Kind::String) {
            visitor.piece(atom);
            visitor.close(Kind::String);
        }
        self.held.clear();
        Ok(State::AfterValue)
    }
}

#[inline]
fn is_in_atom(byte: u8) -> bool {
    byte.is_ascii_alphanumeric() || matches!(byte, b'+' | b'-' | b'.')
}

/// The length of the number that `bytes` begins with, if it begins with one.
#[inline]
fn number_length(bytes: &[u8]) -> Option<usize> {
    let after_digits = |start: usize| {
        let count = blocks::leading_digits(&bytes[start..]);
        (count > 0).then_some(start + count)
    };
    let mut end = usize::from(bytes.first() == Some(&b'-'));
    end = match bytes.get(end)? {
        b'0' => end + 1,
        b'1'..=b'9' => after_digits(end)?,
        _ => return None,
    };
    if bytes.get(end) == Some(&b'.') {
        end = after_digits(end + 1)?;
    }
    if let Some(b'e' | b'E') = bytes.get(end) {
        let has_sign = matches!(bytes.get(end + 1), Some(b'+' | b'-'));
        end = after_digits(end + 1 + usize::from(has_sign))?;
    }
    Some(end)
}
