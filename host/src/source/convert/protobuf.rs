//! OTLP in protobuf: one request, or several one after another, a `ResourceSpans` at a time.

use std::io::{self, Read};
use std::sync::Arc;

use super::error::{ConvertError, Faults, Feed};
use super::otlp::Window;
use crate::codec::otlp::{DecodeError, Received, read_protobuf};
use crate::support::budget::Budget;

/// For the spans of one `ResourceSpans`, encoded or decoded.
const MAX_BYTES: usize = 256 << 20;
const TOO_LARGE: &str = "a batch of spans takes more than 256 MiB; export smaller ones";
const MAX_VARINT_BYTES: usize = 10;

pub(super) fn read(
    input: &mut dyn Read,
    window: &mut Window,
    feed: &mut Feed<'_>,
) -> Result<(), ConvertError> {
    let (mut faults, mut offset) = (Faults::default(), 0);
    loop {
        let fault = |problem: &str| ConvertError::Input {
            line: 1,
            column: offset + 1,
            problem: format!("OTLP protobuf: {problem}"),
        };
        let field = match next_field(input) {
            Ok(field) if field.is_empty() => break,
            Ok(field) => field,
            Err(error) => {
                faults.note(fault(&error.to_string()))?;
                break;
            }
        };
        match read_protobuf(&field, Received::new(&Budget::new(MAX_BYTES), 0)) {
            Ok(received) => {
                if let Some((_, problem)) = &received.rejected {
                    faults.note(fault(problem))?;
                }
                let mut last_origin = None;
                for span in received.spans {
                    let origin = span.span(0).origin().clone();
                    let is_borne = last_origin.is_some_and(|last| Arc::ptr_eq(&last, &origin));
                    let shared_bytes = origin.footprint() + origin.resource.footprint();
                    window.add(span, if is_borne { 0 } else { shared_bytes }, feed)?;
                    last_origin = Some(origin);
                }
            }
            Err(DecodeError::Malformed(problem)) => {
                faults.note(fault(&format!(
                    "{problem}; only traces can be converted, and not metrics or logs"
                )))?;
            }
            Err(DecodeError::Full | DecodeError::TooLarge) => faults.note(fault(TOO_LARGE))?,
        }
        offset += field.len() as u64;
    }
    faults.into_result()
}

/// Reads the next field, including its tag and length. Returns no bytes at the end of the input.
fn next_field(input: &mut dyn Read) -> io::Result<Vec<u8>> {
    let mut field = Vec::new();
    if input.take(1).read_to_end(&mut field)? == 0 {
        return Ok(field);
    }
    while field.len() <= MAX_VARINT_BYTES
        && input.take(1).read_to_end(&mut field)? == 1
        && field[field.len() - 1] >= 0x80
    {}
    let length = prost::decode_length_delimiter(&field[1..])
        .ok()
        .filter(|_| field[0] == 0x0a);
    let length = length.ok_or_else(|| io::Error::other("no batch of spans begins here"))?;
    if length > MAX_BYTES {
        return Err(io::Error::other(TOO_LARGE));
    }
    match input.take(length as u64).read_to_end(&mut field)? == length {
        true => Ok(field),
        false => Err(io::Error::other("the input ends in the middle of a batch")),
    }
}
