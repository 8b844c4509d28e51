//! Splits a stream of server-sent events, however its bytes arrive. It holds none of their data.

use smallvec::SmallVec;

/// A longer name of an event is cut off.
pub(super) const MAX_NAME_BYTES: usize = 256;
/// One more than the longest field that is read.
const MAX_FIELD_BYTES: usize = 6;

/// Takes the events of a framing.
pub(crate) trait EventSink {
    /// The next bytes of the current event.
    fn data(&mut self, piece: &[u8]);
    fn end(&mut self, name: &[u8], is_error: bool);
}

#[derive(Default)]
pub(crate) struct Splitter {
    line: Line,
    /// The current line up to its colon.
    field: SmallVec<[u8; MAX_FIELD_BYTES]>,
    /// The last byte was a CR, so an LF now ends no line.
    after_cr: bool,
    name: SmallVec<[u8; 32]>,
    has_data: bool,
}

/// Where in its line the splitter is.
#[derive(Clone, Copy, Default, PartialEq)]
enum Line {
    #[default]
    InField,
    AfterColon(Field),
    InValue(Field),
}

#[derive(Clone, Copy, PartialEq)]
enum Field {
    Data,
    Name,
    Other,
}

/// `chunk` in pieces that each have at most one CR or LF, as their last byte.
pub(crate) fn line_pieces(mut chunk: &[u8]) -> impl Iterator<Item = &[u8]> {
    std::iter::from_fn(move || {
        let length = match chunk.first()? {
            b'\n' => 1,
            _ => memchr::memchr2(b'\n', b'\r', chunk).map_or(chunk.len(), |end| end + 1),
        };
        chunk.split_off(..length)
    })
}

impl Splitter {
    pub(crate) fn push(&mut self, chunk: &[u8], sink: &mut impl EventSink) {
        for piece in line_pieces(chunk) {
            let after_cr = std::mem::replace(&mut self.after_cr, piece.ends_with(b"\r"));
            match piece {
                b"\n" if after_cr => {}
                [text @ .., b'\n' | b'\r'] => {
                    self.extend_line(text, sink);
                    self.end_line(sink);
                }
                text => self.extend_line(text, sink),
            }
        }
    }

    /// The standard drops a last event that lacks its empty line, but clients do read it.
    pub(crate) fn finish(&mut self, sink: &mut impl EventSink) {
        self.end_line(sink);
        self.end_line(sink);
    }

    fn extend_line(&mut self, mut text: &[u8], sink: &mut impl EventSink) {
        while let [byte, rest @ ..] = text {
            match self.line {
                Line::InField if *byte == b':' => {
                    self.line = Line::AfterColon(self.begin_value(sink))
                }
                Line::InField if self.field.len() == MAX_FIELD_BYTES => {
                    self.line = Line::InValue(Field::Other)
                }
                Line::InField => self.field.push(*byte),
                Line::AfterColon(field) => {
                    self.line = Line::InValue(field);
                    if *byte != b' ' {
                        continue;
                    }
                }
                Line::InValue(Field::Data) => return sink.data(text),
                Line::InValue(Field::Name) => {
                    let room = MAX_NAME_BYTES - self.name.len();
                    return self.name.extend_from_slice(&text[..text.len().min(room)]);
                }
                Line::InValue(Field::Other) => return,
            }
            text = rest;
        }
    }

    fn begin_value(&mut self, sink: &mut impl EventSink) -> Field {
        match &self.field[..] {
            b"event" => {
                self.name.clear();
                return Field::Name;
            }
            b"data" => {}
            // Older llama.cpp servers put an error in a field of that name.
            b"error" => self.name = SmallVec::from_slice(b"error"),
            _ => return Field::Other,
        }
        if std::mem::replace(&mut self.has_data, true) {
            sink.data(b"\n");
        }
        Field::Data
    }

    fn end_line(&mut self, sink: &mut impl EventSink) {
        if self.line == Line::InField && self.field.is_empty() {
            if std::mem::take(&mut self.has_data) {
                sink.end(&self.name, &self.name[..] == b"error");
            }
            self.name.clear();
        } else if self.line == Line::InField {
            self.begin_value(sink);
        }
        self.line = Line::InField;
        self.field.clear();
    }
}

#[cfg(test)]
pub(super) mod tests {
    use proptest::prelude::*;

    use super::*;

    /// Each event as `data|name`, with `!` after an error's.
    #[derive(Default)]
    pub(in crate::codec) struct Transcript(pub(in crate::codec) String);

    impl EventSink for Transcript {
        fn data(&mut self, piece: &[u8]) {
            self.0 += &piece.escape_ascii().to_string();
        }

        fn end(&mut self, name: &[u8], is_error: bool) {
            self.0 += &format!(
                "|{}{};",
                name.escape_ascii(),
                if is_error { "!" } else { "" }
            );
        }
    }

    fn split<'a>(chunks: impl IntoIterator<Item = &'a [u8]>) -> String {
        let (mut splitter, mut events) = <(Splitter, Transcript)>::default();
        for chunk in chunks {
            splitter.push(chunk, &mut events);
        }
        splitter.finish(&mut events);
        events.0
    }

    #[test]
    fn reads_every_form_that_the_standard_allows() {
        let stream = "data:a\r\r: ping\n\nevent: e\r\ndata:  b\r\ndata\r\nid: 1\r\n\r\nerror: x\n\ndatabase: y\ndata: c";
        assert_eq!(split([stream.as_bytes()]), "a|; b\\n|e;x|error!;c|;");
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn how_bytes_are_split_changes_nothing(
            stream in "((data|event|error|)(: ?)?[aé:]{0,9}(\r|\n|\r\n){1,2}){0,8}",
            size in 1..9usize,
        ) {
            let bytes = stream.as_bytes();
            prop_assert_eq!(split(bytes.chunks(size)), split([bytes]));
        }
    }
}
