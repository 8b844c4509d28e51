//! Turns a `multipart/form-data` body into a JSON object as it passes. A file becomes `{}`, and
//! none of it is held.

use http::HeaderMap;
use http::header::CONTENT_TYPE;
use memchr::memmem;
use serde_json::{Map, Value};

/// RFC 2046's limit.
const MAX_BOUNDARY_BYTES: usize = 70;
const MAX_HEAD_BYTES: usize = 2048;
const MAX_FIELDS: usize = 32;
/// The most that is kept of one field.
const MAX_VALUE_BYTES: usize = 4096;

pub(super) struct Form {
    delimiter: Vec<u8>,
    /// The last bytes, in which a delimiter may have begun.
    tail: Vec<u8>,
    /// The start of the current part, with its headers.
    part: Vec<u8>,
    in_file: bool,
    fields: Map<String, Value>,
}

impl Form {
    /// Returns a parser if the headers declare a multipart form with a valid boundary.
    pub(super) fn new(headers: &HeaderMap) -> Option<Self> {
        let (kind, parameters) = headers.get(CONTENT_TYPE)?.to_str().ok()?.split_once(';')?;
        let boundary = parameter(parameters, "boundary")?;
        let is_form = kind.trim().eq_ignore_ascii_case("multipart/form-data");
        (is_form && boundary.len() <= MAX_BOUNDARY_BYTES).then(|| Self {
            delimiter: format!("\r\n--{boundary}").into(),
            tail: b"\r\n".into(),
            part: Vec::new(),
            in_file: false,
            fields: Map::new(),
        })
    }

    pub(super) fn push(&mut self, chunk: &[u8]) {
        for piece in chunk.chunks(MAX_VALUE_BYTES) {
            let mut bytes = std::mem::take(&mut self.tail);
            bytes.extend_from_slice(piece);
            let mut start = 0;
            while let Some(length) = memmem::find(&bytes[start..], &self.delimiter) {
                self.extend_part(&bytes[start..start + length]);
                self.end_part();
                start += length + self.delimiter.len();
            }
            let settled = bytes.len().saturating_sub(self.delimiter.len()).max(start);
            self.extend_part(&bytes[start..settled]);
            bytes.drain(..settled);
            self.tail = bytes;
        }
    }

    /// `is_atom` says which fields are a number or a boolean, if their text reads as one.
    pub(super) fn into_json(mut self, is_atom: impl Fn(&str) -> bool) -> Vec<u8> {
        for (_, value) in self.fields.iter_mut().filter(|(name, _)| is_atom(name)) {
            let parsed = value
                .as_str()
                .and_then(|text| text.to_lowercase().parse::<Value>().ok());
            if let Some(atom @ (Value::Bool(_) | Value::Number(_))) = parsed {
                *value = atom;
            }
        }
        Value::from(self.fields).to_string().into()
    }

    fn extend_part(&mut self, bytes: &[u8]) {
        if self.in_file {
            return;
        }
        let room = MAX_HEAD_BYTES + MAX_VALUE_BYTES - self.part.len();
        self.part.extend_from_slice(&bytes[..bytes.len().min(room)]);
        if let Some((name, is_file, start)) = head(&self.part)
            && (is_file || name == "file")
        {
            self.part.truncate(start);
            self.in_file = true;
        }
    }

    fn end_part(&mut self) {
        if let Some((name, _, start)) = head(&self.part).filter(|_| self.fields.len() < MAX_FIELDS)
        {
            let bytes = &self.part[start..];
            let text = String::from_utf8_lossy(&bytes[..bytes.len().min(MAX_VALUE_BYTES)]);
            let value = if self.in_file {
                Map::new().into()
            } else {
                text.into()
            };
            self.fields.insert(name, value);
        }
        self.part.clear();
        self.in_file = false;
    }
}

/// A part's name, whether it is a file, and where its value begins.
fn head(part: &[u8]) -> Option<(String, bool, usize)> {
    let end = memmem::find(&part[..part.len().min(MAX_HEAD_BYTES)], b"\r\n\r\n")?;
    let head = String::from_utf8_lossy(&part[..end]);
    let disposition = head.lines().find_map(|line| {
        let (name, value) = line.split_once(':')?;
        name.eq_ignore_ascii_case("content-disposition")
            .then_some(value)
    })?;
    let is_file = parameter(disposition, "filename").is_some();
    Some((parameter(disposition, "name")?.into(), is_file, end + 4))
}

fn parameter<'a>(parameters: &'a str, wanted: &str) -> Option<&'a str> {
    parameters.split(';').find_map(|parameter| {
        let (name, value) = parameter.split_once('=')?;
        (name.trim().eq_ignore_ascii_case(wanted)).then(|| value.trim().trim_matches('"'))
    })
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::json;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn fields_are_read_and_the_file_is_not_held(
            model in "(\\PC|\r\n|\r\n--){0,20}",
            audio in "(A|\r\n|\r\n--){0,3000}",
            size in prop_oneof![1..9usize, 1..9000usize],
        ) {
            prop_assume!(!model.contains("--xyz"));
            let part = |head, value: &str| format!("--xyz\r\nContent-Disposition: form-data; {head}\r\n\r\n{value}\r\n");
            let body = [
                part("name=stream", "True"),
                part("filename=\"a.wav\"; name=\"file\"", &audio),
                part("name=\"model\"", &model),
                "--xyz--\r\n".into(),
            ].concat();
            let kind = "Multipart/Form-Data; charset=utf-8; boundary=\"xyz\"".parse().unwrap();
            let mut form = Form::new(&[(CONTENT_TYPE, kind)].into_iter().collect()).unwrap();
            for chunk in body.as_bytes().chunks(size) {
                form.push(chunk);
                prop_assert!(form.part.len() + form.tail.len() < 200);
            }
            let fields: Value = serde_json::from_slice(&form.into_json(|name| name == "stream")).unwrap();
            prop_assert_eq!(fields, json!({"stream": true, "file": {}, "model": model}));
        }
    }
}
