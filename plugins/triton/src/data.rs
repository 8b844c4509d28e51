//! Writes a tensor's elements as the text of the `data` field, in fixed-size pieces.

use std::io::{self, Write};

use base64::Engine;
use half::{bf16, f16};
use spanloom_plugin::{Output, Tensor};

/// A multiple of every element's size, and of base64's three bytes.
const PIECE: u64 = 24 * 2048;

/// Writes the contents of a JSON string. Returns the `encoding` field, if a reader needs one.
pub(crate) fn write(tensor: &Tensor<'_>, out: &mut Output<'_>) -> io::Result<Option<&'static str>> {
    let mut digits = itoa::Buffer::new();
    macro_rules! integers {
        ($type:ty) => {
            numbers(tensor, out, |bytes, text| {
                text.push_str(digits.format(<$type>::from_le_bytes(bytes)))
            })
        };
    }
    match &*tensor.dtype {
        "BOOL" => numbers(tensor, out, |[byte], text| {
            text.push(if byte == 0 { '0' } else { '1' })
        }),
        // Triton writes these two as raw bytes, among which a digit would be ambiguous.
        "UINT8" => return integers!(u8).map(|()| Some("decimal")),
        "INT8" => return integers!(i8).map(|()| Some("decimal")),
        "UINT16" => integers!(u16),
        "UINT32" => integers!(u32),
        "UINT64" => integers!(u64),
        "INT16" => integers!(i16),
        "INT32" => integers!(i32),
        "INT64" => integers!(i64),
        "FP16" => numbers(tensor, out, |bytes, text| {
            single(f16::from_le_bytes(bytes).to_f32(), text)
        }),
        "BF16" => numbers(tensor, out, |bytes, text| {
            single(bf16::from_le_bytes(bytes).to_f32(), text)
        }),
        "FP32" => numbers(tensor, out, |bytes, text| {
            single(f32::from_le_bytes(bytes), text)
        }),
        "FP64" => numbers(tensor, out, |bytes, text| {
            let number = f64::from_le_bytes(bytes);
            float(
                zmij::Buffer::new().format(number),
                number.is_sign_negative(),
                text,
            );
        }),
        "BYTES" => return strings(tensor, out),
        _ => Ok(()),
    }
    .map(|()| None)
}

fn single(number: f32, text: &mut String) {
    float(
        zmij::Buffer::new().format(number),
        number.is_sign_negative(),
        text,
    );
}

/// Writes a float as C++ spells it: `3`, `-0`, `nan`, `inf`. `shortest` is its shortest round-trip form.
fn float(shortest: &str, negative: bool, text: &mut String) {
    text.push_str(match shortest {
        "NaN" if negative => "-nan",
        "NaN" => "nan",
        _ => shortest.strip_suffix(".0").unwrap_or(shortest),
    });
}

/// Writes every complete element in the data, regardless of the shape.
fn numbers<const N: usize>(
    tensor: &Tensor<'_>,
    out: &mut Output<'_>,
    mut element: impl FnMut([u8; N], &mut String),
) -> io::Result<()> {
    let mut text = String::new();
    for offset in (0..tensor.size).step_by(PIECE as usize) {
        text.clear();
        for &bytes in tensor
            .read(offset, PIECE.min(tensor.size - offset) as u32)
            .as_chunks()
            .0
        {
            text.push(',');
            element(bytes, &mut text);
        }
        out.write_all(
            text.as_bytes()
                .get(usize::from(offset == 0)..)
                .unwrap_or_default(),
        )?;
    }
    Ok(())
}

/// Each element is a quoted CSV field. If one is not UTF-8, all are base64.
fn strings(tensor: &Tensor<'_>, out: &mut Output<'_>) -> io::Result<Option<&'static str>> {
    let mut is_text = true;
    walk(tensor, |step| {
        let Step::Piece(bytes, is_last) = step else {
            return Ok(0);
        };
        let valid = text_start(bytes).len();
        // A piece may end inside a character, and the next piece then starts with that character.
        is_text &= valid == bytes.len() || (!is_last && bytes.len() - valid < 4);
        Ok(if is_text { valid } else { bytes.len() })
    })?;

    let mut comma = "";
    walk(tensor, |step| match step {
        Step::Begin => write!(out, "{}\\\"", std::mem::replace(&mut comma, ",")).map(|()| 0),
        Step::End => out.write_all(b"\\\"").map(|()| 0),
        Step::Piece(bytes, _) if is_text => {
            let text = text_start(bytes);
            let json = crate::records::quoted(&text.replace('"', "\"\""));
            out.write_all(&json.as_bytes()[1..json.len() - 1])
                .map(|()| text.len())
        }
        Step::Piece(bytes, _) => {
            let encoded = base64::engine::general_purpose::STANDARD.encode(bytes);
            out.write_all(encoded.as_bytes()).map(|()| bytes.len())
        }
    })?;
    Ok((!is_text).then_some("base64"))
}

fn text_start(bytes: &[u8]) -> &str {
    bytes.utf8_chunks().next().map_or("", |chunk| chunk.valid())
}

enum Step<'a> {
    Begin,
    /// Part of an element, and whether it is the last part. The visitor returns how many bytes it consumed.
    Piece(&'a [u8], bool),
    End,
}

/// Visits the elements of a `BYTES` tensor, and stops at a truncated one.
fn walk(
    tensor: &Tensor<'_>,
    mut visit: impl FnMut(Step<'_>) -> io::Result<usize>,
) -> io::Result<()> {
    let mut window = Window {
        tensor,
        start: 0,
        bytes: Vec::new(),
    };
    let mut at = 0;
    while at + 4 <= tensor.size {
        let length = window
            .get(at, 4)
            .first_chunk()
            .map_or(0, |&bytes| u32::from_le_bytes(bytes));
        at += 4;
        let end = at + u64::from(length);
        if end > tensor.size {
            break;
        }
        visit(Step::Begin)?;
        while at < end {
            at += visit(Step::Piece(
                window.get(at, PIECE.min(end - at)),
                end - at <= PIECE,
            ))? as u64;
        }
        visit(Step::End)?;
    }
    Ok(())
}

/// A read buffer that avoids a host call for each short element.
struct Window<'a> {
    tensor: &'a Tensor<'a>,
    start: u64,
    bytes: Vec<u8>,
}

impl Window<'_> {
    /// `offset` must never decrease between calls.
    fn get(&mut self, offset: u64, length: u64) -> &[u8] {
        if offset + length > self.start + self.bytes.len() as u64 {
            self.start = offset;
            self.bytes = self
                .tensor
                .read(offset, (2 * PIECE).min(self.tensor.size - offset) as u32);
        }
        &self.bytes[(offset - self.start) as usize..][..length as usize]
    }
}
