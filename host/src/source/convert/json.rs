//! A streaming reader for the outer levels of JSON, which tracks its position. Inner values are parsed by
//! serde_json.

use std::io::{self, Read};

use encoding_rs_io::{DecodeReaderBytes, DecodeReaderBytesBuilder};
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::Value;

use super::cursor::{Cursor, MAX_VALUE_BYTES, Position};
use super::error::{ConvertError, Faults};
use crate::codec::otlp::json_text;

const ENDS_EARLY: &str = "the input ends in the middle of a record; if it is still being written, convert it again later";

pub(super) struct Reader<R> {
    input: Cursor<DecodeReaderBytes<R, Vec<u8>>>,
    pub(super) faults: Faults,
}

type Result<T = ()> = std::result::Result<T, ConvertError>;

impl Position {
    fn invalid(self, problem: &str) -> ConvertError {
        self.error(&format!(
            "invalid JSON: {problem} (Triton does not escape request ids, nor BYTES, INT8 and UINT8 data); \
             this record is left out"
        ))
    }

    /// The position of `error` in the input, for a value that starts at `self`.
    fn after(self, error: &serde_json::Error) -> Self {
        let (line, column) = (error.line().max(1) as u64, error.column().max(1) as u64);
        Self {
            line: self.line + line - 1,
            column: if line == 1 {
                self.column + column - 1
            } else {
                column
            },
        }
    }
}

impl<R: Read> Reader<R> {
    pub(super) fn new(input: R) -> Self {
        let text = DecodeReaderBytesBuilder::new()
            .utf8_passthru(true)
            .strip_bom(true)
            .build(input);
        Self {
            input: Cursor::new(text),
            faults: Faults::default(),
        }
    }

    pub(super) fn position(&self) -> Position {
        self.input.position()
    }

    pub(super) fn error(&self, problem: &str) -> ConvertError {
        self.position().error(problem)
    }

    /// At least `count` of the next bytes, unless the input ends before.
    pub(super) fn ahead(&mut self, count: usize) -> Result<&[u8]> {
        let position = self.position();
        (self.input.ahead(count)).map_err(|error| position.error(&error.to_string()))
    }

    /// Goes back to the start of the last value, or to the last [`mark`](Self::mark).
    pub(super) fn rewind(&mut self) {
        self.input.rewind();
    }

    pub(super) fn mark(&mut self) {
        self.input.mark();
    }

    fn next_byte(&mut self) -> Result<Option<u8>> {
        Ok(self.ahead(1)?.first().copied())
    }

    /// The next byte that is not white space.
    pub(super) fn peek(&mut self) -> Result<Option<u8>> {
        loop {
            match self.next_byte()? {
                Some(byte) if byte.is_ascii_whitespace() => self.skip(),
                other => return Ok(other),
            }
        }
    }

    /// Consumes the byte that `peek` returned.
    pub(super) fn skip(&mut self) {
        self.input.skip();
    }

    /// Consumes and returns the next byte, which must be in `expected`.
    fn one_of(&mut self, expected: &[u8]) -> Result<u8> {
        match self.peek()? {
            Some(byte) if expected.contains(&byte) => {
                self.skip();
                Ok(byte)
            }
            Some(_) => {
                let expected: Vec<_> = expected
                    .iter()
                    .map(|&byte| format!("`{}`", byte as char))
                    .collect();
                Err(self
                    .position()
                    .invalid(&format!("expected {}", expected.join(" or "))))
            }
            None => Err(self.error(ENDS_EARLY)),
        }
    }

    /// Calls `item` before each item of an array or an object, which it must read.
    fn items(
        &mut self,
        [open, close]: [u8; 2],
        mut item: impl FnMut(&mut Self) -> Result,
    ) -> Result {
        if self.peek()? == Some(b'n') && self.value()?.is_null() {
            return Ok(());
        }
        self.one_of(&[open])?;
        // Going back to this bracket would meet the same fault again.
        self.mark();
        if self.peek()? == Some(close) {
            return self.one_of(&[close]).map(drop);
        }
        loop {
            item(self)?;
            if self.one_of(&[b',', close])? == close {
                return Ok(());
            }
        }
    }

    pub(super) fn elements(&mut self, element: impl FnMut(&mut Self) -> Result) -> Result {
        self.items(*b"[]", element)
    }

    pub(super) fn members(
        &mut self,
        mut member: impl FnMut(&mut Self, String) -> Result,
    ) -> Result {
        self.items(*b"{}", |reader| {
            let name = reader.key()?;
            member(reader, name)
        })
    }

    fn key(&mut self) -> Result<String> {
        let Value::String(name) = self.value()? else {
            return Err(self.position().invalid("a key must be a string"));
        };
        self.one_of(b":").map(|_| name)
    }

    /// A number, `true`, `false` or `null`.
    fn word(&mut self) -> Result<Vec<u8>> {
        let mut word = Vec::new();
        let in_word = |byte: &u8| byte.is_ascii_alphanumeric() || b"+-.".contains(byte);
        while let Some(byte) = self
            .next_byte()?
            .filter(|byte| in_word(byte) && word.len() < 64)
        {
            word.push(byte);
            self.skip();
        }
        Ok(word)
    }

    pub(super) fn value(&mut self) -> Result<Value> {
        self.value_by(|input| Value::deserialize(&mut serde_json::Deserializer::from_reader(input)))
    }

    /// Reads a value, repairing invalid UTF-8 and lone surrogates. Do not use it for tensor data, which the
    /// repair would change.
    pub(super) fn mended_value(&mut self) -> Result<Value> {
        self.value_by(|input| {
            IgnoredAny::deserialize(&mut serde_json::Deserializer::from_reader(&mut *input))?;
            serde_json::from_str(&json_text::mend(input.get_ref().since_mark()))
        })
    }

    fn value_by(
        &mut self,
        parse: impl FnOnce(
            &mut io::Take<&mut Cursor<DecodeReaderBytes<R, Vec<u8>>>>,
        ) -> serde_json::Result<Value>,
    ) -> Result<Value> {
        let mut left = MAX_VALUE_BYTES as u64;
        let (first, start) = (self.peek()?, self.position());
        self.mark();
        let parsed = match first {
            Some(b'{' | b'[' | b'"') => {
                let mut input = Read::take(&mut self.input, left);
                let parsed = parse(&mut input);
                left = input.limit();
                parsed
            }
            // serde_json would read one byte past the end of a number, and that byte would be lost.
            _ => {
                let word = self.word()?;
                if word.is_empty() && self.next_byte()?.is_some() {
                    return Err(self.position().invalid("expected a value"));
                }
                serde_json::from_slice(&word)
            }
        };
        parsed.map_err(|error| match error.to_string() {
            _ if left == 0 => self.error("a record is larger than 256 MiB, and is left out"),
            _ if error.is_eof() => self.error(ENDS_EARLY),
            text if error.is_io() => self.error(&text),
            text => start.after(&error).invalid(
                text.rsplit_once(" at line ")
                    .map_or(&text, |(cause, _)| cause),
            ),
        })
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::support::testing::json;

    fn walk(reader: &mut Reader<&[u8]>) -> Result<Value> {
        let (mut items, mut members) = (Vec::new(), serde_json::Map::new());
        match reader.peek()? {
            Some(b'[') => (reader.elements(|reader| walk(reader).map(|item| items.push(item))))
                .map(|()| items.into()),
            Some(b'{') => {
                reader.members(|reader, name| {
                    walk(reader).map(|value| drop(members.insert(name, value)))
                })?;
                Ok(members.into())
            }
            _ => reader.value(),
        }
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn it_agrees_with_serde_json_and_refuses_every_cut(value in json(), is_incomplete in any::<prop::sample::Index>()) {
            let text = format!("{:#}", Value::from(vec![value.clone()]));
            prop_assert_eq!(&walk(&mut Reader::new(text.as_bytes()))?[0], &value);
            prop_assert!(walk(&mut Reader::new(&text.as_bytes()[..is_incomplete.index(text.len())])).is_err());
        }
    }
}
