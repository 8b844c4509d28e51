//! Finds where reading can go on after broken JSON.

use std::io::Read;

use super::error::ConvertError;
use super::json::Reader;
use super::otlp::REQUEST_KEYS;
use crate::support::nesting::Nesting;

/// Enough for the start of a record that is deeply indented.
const LOOKAHEAD: usize = 256;

/// Skips to the next Triton record or OTLP request. Returns the last `parent_id` skipped, since a header
/// has that field after its possibly broken request id.
pub(super) fn skip_to_record(input: &mut Reader<impl Read>) -> Result<Option<u64>, ConvertError> {
    let mut parent = None;
    input.rewind();
    loop {
        input.mark();
        let ahead = input.ahead(LOOKAHEAD)?;
        if ahead.is_empty() || (ahead[0] == b'{' && (begins_request(ahead) || begins_record(ahead)))
        {
            return Ok(parent);
        }
        if let Some(rest) = ahead.strip_prefix(b"\"parent_id\"") {
            parent = after(rest, &[":"]).and_then(number).map(|(id, _)| id);
        }
        input.skip();
    }
}

/// Skips a broken object by matching its braces. Returns false if the input ends or another request begins
/// first.
pub(super) fn skip_object(input: &mut Reader<impl Read>) -> Result<bool, ConvertError> {
    let mut nesting = Nesting::default();
    input.rewind();
    loop {
        input.mark();
        let ahead = input.ahead(LOOKAHEAD)?;
        match ahead.first() {
            Some(b'{') if begins_request(ahead) => return Ok(false),
            None => return Ok(false),
            Some(&byte) => nesting.pass(byte),
        }
        input.skip();
        if nesting.depth == 0 {
            return Ok(true);
        }
    }
}

/// Fails if the next object starts a new request, which happens after a truncated line.
pub(super) fn expect_no_request(input: &mut Reader<impl Read>) -> Result<(), ConvertError> {
    input.peek()?;
    input.mark();
    match begins_request(input.ahead(LOOKAHEAD)?) {
        true => Err(input.error("the request before this one is incomplete")),
        false => Ok(()),
    }
}

fn begins_request(bytes: &[u8]) -> bool {
    let Some(rest) = after(bytes, &["{", "\""]) else {
        return false;
    };
    (REQUEST_KEYS.iter())
        .filter_map(|key| rest.strip_prefix(key.as_bytes())?.strip_prefix(b"\""))
        .any(|rest| after(rest, &[":"]).is_some())
}

/// A request's id may be JSON itself, so the second key is looked at too.
fn begins_record(bytes: &[u8]) -> bool {
    let Some((_, rest)) = after(bytes, &["{", "\"id\"", ":"]).and_then(number) else {
        return false;
    };
    let keys = ["\"model_name\"", "\"timestamps\"", "\"activity\""];
    keys.iter().any(|key| after(rest, &[",", key]).is_some())
}

/// What follows these tokens, with any white space before each.
fn after<'a>(bytes: &'a [u8], tokens: &[&str]) -> Option<&'a [u8]> {
    (tokens.iter()).try_fold(bytes, |rest, token| {
        rest.trim_ascii_start().strip_prefix(token.as_bytes())
    })
}

fn number(bytes: &[u8]) -> Option<(u64, &[u8])> {
    let bytes = bytes.trim_ascii_start();
    let (digits, rest) = bytes.split_at(
        bytes
            .iter()
            .take_while(|byte| byte.is_ascii_digit())
            .count(),
    );
    Some((str::from_utf8(digits).ok()?.parse().ok()?, rest))
}
