//! Finds the JSON objects of a body that has no other framing: one object, a list of them, or a
//! sequence of them in lines.

use super::payload::Payloads;
use crate::codec::json::Progress;
use crate::codec::{MALFORMED, Unread};

/// A stream is read leniently, so that a broken line costs only itself. Any other body must be valid
/// JSON, unless a second line shows that it is a stream under the wrong content type.
pub(super) struct Objects {
    place: Place,
    in_list: bool,
    /// The last byte was a line feed.
    at_line_start: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum Place {
    BeforeValue,
    InObject,
    /// In an element of a list that is not an object.
    InOtherValue,
    AfterElement,
    AfterBody,
    InBrokenLine,
}

impl Objects {
    pub(super) fn new() -> Self {
        Self {
            place: Place::BeforeValue,
            in_list: false,
            at_line_start: false,
        }
    }

    /// With `allows_several`, an array of objects or one object per line is accepted too.
    pub(super) fn push(
        &mut self,
        chunk: &[u8],
        payloads: &mut Payloads,
        allows_several: bool,
    ) -> Result<(), Unread> {
        let mut position = 0;
        while let Some(&byte) = chunk.get(position) {
            let at_line_start = position
                .checked_sub(1)
                .map_or(self.at_line_start, |last| chunk[last] == b'\n');
            let is_in_value = matches!(self.place, Place::InObject | Place::InOtherValue);
            position += if is_in_value {
                self.scan(&chunk[position..], payloads)?
            } else if payloads.is_stream {
                // After a broken line, only the start of a line is surely not inside another object.
                let begins = byte == b'{' && (self.place != Place::InBrokenLine || at_line_start);
                self.place = if begins { Place::InObject } else { self.place };
                usize::from(!begins)
            } else if self.place == Place::AfterBody
                && byte == b'{'
                && at_line_start
                && !self.in_list
                && allows_several
            {
                payloads.is_stream = true;
                0
            } else {
                self.step(byte, allows_several)?
            };
        }
        self.at_line_start = chunk
            .last()
            .map_or(self.at_line_start, |&last| last == b'\n');
        Ok(())
    }

    /// Returns how many of the bytes belong to the current value.
    fn scan(&mut self, bytes: &[u8], payloads: &mut Payloads) -> Result<usize, Unread> {
        match payloads.scan(bytes) {
            Progress::Unfinished => Ok(bytes.len()),
            Progress::Finished(length) => {
                if self.place == Place::InObject {
                    payloads.keep_document(b"", false);
                } else {
                    payloads.discard();
                }
                self.place = if self.in_list {
                    Place::AfterElement
                } else {
                    Place::AfterBody
                };
                Ok(length)
            }
            Progress::Failed(length, why) if payloads.is_stream => {
                payloads.discard();
                payloads.unread.get_or_insert(why);
                self.place = Place::InBrokenLine;
                Ok(length)
            }
            Progress::Failed(_, why) => Err(why),
        }
    }

    /// Takes a byte between the values of a whole body. Returns 0 if a value begins with it.
    fn step(&mut self, byte: u8, allows_list: bool) -> Result<usize, Unread> {
        self.place = match (self.place, byte) {
            (place, b' ' | b'\n' | b'\r' | b'\t') => place,
            (Place::BeforeValue, b'{') => Place::InObject,
            (Place::BeforeValue, _) if self.in_list => Place::InOtherValue,
            (Place::BeforeValue, b'[') if allows_list => {
                self.in_list = true;
                Place::BeforeValue
            }
            (Place::AfterElement, b',') => Place::BeforeValue,
            (Place::AfterElement, b']') => Place::AfterBody,
            _ => return Err(MALFORMED),
        };
        Ok(usize::from(!matches!(
            self.place,
            Place::InObject | Place::InOtherValue
        )))
    }

    /// Whether a body that is not a stream has come to its end.
    pub(super) fn is_whole(&self) -> bool {
        self.place == Place::AfterBody
    }
}
