//! Finds credentials in text by the names next to them.
//!
//! The text may be JSON, JSON in a JSON string, Python's `repr`, a URL, a command line or an error
//! that quotes one of those, and it may be truncated. So nothing is parsed: the search stops at each
//! `:` and `=`, and looks at both sides. It takes linear time, and valid JSON stays valid.

use std::ops::Range;

use super::{REDACTED, has_scheme, is_credential, is_credential_member};

const MAX_NAME_BYTES: usize = 64;
const BEARER: &str = "Bearer ";
/// A shorter word after `Bearer` is more likely prose than a token.
const MIN_BEARER_BYTES: usize = 16;
const MIN_BARE_BYTES: usize = 8;
/// The text between the key and the string value of a map entry in OTLP/JSON.
const OTLP_ENTRY: &str = r#"","value":{"stringValue""#;
/// A tool may have a parameter called `headers`, whose schema has these members.
const SCHEMA_MEMBERS: [&str; 5] = ["$ref", "description", "format", "title", "type"];

/// `text` with its credentials replaced, or `None` if it has none.
pub(crate) fn redact(text: &str) -> Option<String> {
    let found = find_in(text);
    if found.is_empty() {
        return None;
    }
    let mut redacted = String::with_capacity(text.len());
    let mut copied = 0;
    for range in found {
        redacted.push_str(&text[copied..range.start]);
        redacted.push_str(REDACTED);
        copied = range.end;
    }
    Some(redacted + &text[copied..])
}

/// The byte ranges of the credentials, sorted and non-overlapping.
pub(crate) fn find_in(text: &str) -> Vec<Range<usize>> {
    let mut found = named_values(text);
    found.extend(bearer_tokens(text));
    found.extend(flag_arguments(text));
    found.sort_unstable_by_key(|range| range.start);
    found.dedup_by(|next, earlier| {
        let overlaps = next.start < earlier.end;
        if overlaps {
            earlier.end = earlier.end.max(next.end);
        }
        overlaps
    });
    found
}

fn bearer_tokens(text: &str) -> impl Iterator<Item = Range<usize>> {
    let is_token = |byte: u8| byte.is_ascii_alphanumeric() || b"-._~+/=".contains(&byte);
    text.match_indices(BEARER)
        .map(move |(at, _)| run(text, at + BEARER.len(), is_token))
        .filter(|token| token.len() >= MIN_BEARER_BYTES)
}

/// The word or the list element after a flag such as `--api-key`.
fn flag_arguments(text: &str) -> impl Iterator<Item = Range<usize>> {
    let is_name = |byte: u8| byte.is_ascii_alphanumeric() || b"_-".contains(&byte);
    text.match_indices("--").filter_map(move |(at, _)| {
        // Checked first, so that a long run of hyphens is scanned only once.
        let before = &text[..at];
        if before.bytes().next_back().is_some_and(is_name) {
            return None;
        }
        let flag = Some(run(text, at, is_name))
            .filter(|flag| is_credential_member(&text[flag.clone()]))?;
        let start = run(text, flag.end, |byte| byte == b' ').end;
        if start == flag.end {
            let argument = opens_element(before).then(|| next_element(text, flag.end))?;
            return argument.filter(|argument| {
                !argument.is_empty() && !text[argument.clone()].starts_with('-')
            });
        }
        if text[start..].starts_with('-') {
            return None;
        }
        let quote = run(text, start, |byte| b"\\\"'".contains(&byte));
        // In JSON, an unescaped double quote closes the string that contains the flag.
        let is_closing = text[quote.clone()].starts_with('"') && text.starts_with(['{', '[', '"']);
        unquoted(text, quote.end).filter(|argument| !argument.is_empty() && !is_closing)
    })
}

/// Whether `before` ends with the opening quote of a list's element, as in a printed `argv`.
fn opens_element(before: &str) -> bool {
    (before.strip_suffix(['"', '\''])).is_some_and(|ahead| {
        ahead
            .trim_end_matches(['\\', ' '])
            .ends_with(['[', '(', ','])
    })
}

fn named_values(text: &str) -> Vec<Range<usize>> {
    let mut found = Vec::new();
    // Any member of an object of headers may be a credential, whatever it is called.
    let mut in_headers = false;
    let mut next = 0;
    while let Some(offset) = memchr::memchr3(b':', b'=', b'}', &text.as_bytes()[next..]) {
        let (before, rest) = text.split_at(next + offset);
        next += offset + 1;
        let (ahead, name) = split_name(before);
        let value = if rest.starts_with('}') {
            in_headers = false;
            None
        } else if rest.starts_with("://") {
            url_password(text, next + 2)
        } else if name.ends_with("headers") && text[next..].trim_start().starts_with('{') {
            in_headers = true;
            None
        } else if rest.starts_with('=') && is_credential_parameter(ahead, name) {
            quoted(text, next).or_else(|| unquoted(text, next))
        } else if is_credential_member(name) || (in_headers && !SCHEMA_MEMBERS.contains(&name)) {
            (quoted(text, next))
                .or_else(|| after_scheme(text, next))
                .or_else(|| bare_key(text, next).filter(|_| before.ends_with(name)))
        } else {
            None
        };
        if let Some(value) = value.filter(|value| !value.is_empty()) {
            next = value.end;
            found.push(value);
            let is_list = rest[1..].trim_start().starts_with('[');
            while let Some(further) = is_list.then(|| next_element(text, next)).flatten() {
                next = further.end;
                found.push(further);
            }
        }
    }
    found
}

/// In a list of strings, the contents of the next string, given that the current one's contents end at `end`.
fn next_element(text: &str, end: usize) -> Option<Range<usize>> {
    let quote = run(text, end, |byte| byte == b'\\').end;
    let comma = text.get(quote + 1..)?.starts_with(',');
    comma.then(|| quoted(text, quote + 2))?
}

/// Splits the text before a `:` or `=` into what is ahead of the name, and the name without quotes.
fn split_name(before: &str) -> (&str, &str) {
    let before = before.strip_suffix(OTLP_ENTRY).unwrap_or(before);
    let before = before.trim_end_matches([' ', '"', '\'', '\\']);
    let is_name = |byte: &u8| byte.is_ascii_alphanumeric() || b"_-$".contains(byte);
    let bytes = before.bytes().rev().take(MAX_NAME_BYTES);
    before.split_at(before.len() - bytes.take_while(is_name).count())
}

/// Whether `NAME=VALUE` is a credential in a URL's query or on a command line, where values need no quotes.
fn is_credential_parameter(ahead: &str, name: &str) -> bool {
    if ahead.is_empty() || ahead.ends_with(['?', '&']) {
        let name = name.to_ascii_lowercase();
        is_credential(&name) || name == "key" || name == "sig" || name.ends_with("signature")
    } else {
        // A flag, an environment variable, or part of a connection string.
        let is_variable = !name.contains(|letter: char| letter.is_ascii_lowercase());
        (name.starts_with("--") || is_variable || ahead.ends_with(';'))
            && is_credential_member(name)
    }
}

fn is_unquoted(byte: u8) -> bool {
    byte.is_ascii_graphic() && !b"&#\"'\\,;)]}".contains(&byte)
}

/// The longest run of accepted bytes from `start`. `accepts` must treat all non-ASCII bytes alike.
fn run(text: &str, start: usize, accepts: impl Fn(u8) -> bool) -> Range<usize> {
    let bytes = text[start..].bytes();
    start..start + bytes.take_while(|&byte| accepts(byte)).count()
}

/// The password in `user:password@`, if the authority that begins at `start` has one.
fn url_password(text: &str, start: usize) -> Option<Range<usize>> {
    let authority = &text[run(text, start, |byte| {
        is_unquoted(byte) && !b"/?".contains(&byte)
    })];
    let (user_info, _) = authority.rsplit_once('@')?;
    Some(start + user_info.find(':')? + 1..start + user_info.len())
}

/// The token of `Bearer TOKEN` or `Basic TOKEN`, if one follows `start`.
fn after_scheme(text: &str, start: usize) -> Option<Range<usize>> {
    let start = run(text, start, |byte| byte == b' ').end;
    unquoted(text, start + scheme_length(&text[start..])?)
}

/// The word after an unquoted name, as in a dump of headers, unless it looks like prose.
fn bare_key(text: &str, start: usize) -> Option<Range<usize>> {
    let word = unquoted(text, run(text, start, |byte| byte == b' ').end)?;
    let has_digit = text[word.clone()].contains(|letter: char| letter.is_ascii_digit());
    (word.len() >= MIN_BEARER_BYTES || (has_digit && word.len() >= MIN_BARE_BYTES)).then_some(word)
}

/// The word at `start`, unless an earlier pass has redacted it.
fn unquoted(text: &str, start: usize) -> Option<Range<usize>> {
    (!text[start..].starts_with(REDACTED)).then(|| run(text, start, is_unquoted))
}

fn scheme_length(value: &str) -> Option<usize> {
    has_scheme(value.as_bytes()).then(|| value.find(' ').map_or(0, |space| space + 1))
}

/// The contents of the quoted string after `start`, which may be the first of a list. Excludes a leading
/// `Bearer` or `Basic`.
fn quoted(text: &str, start: usize) -> Option<Range<usize>> {
    let lead = run(text, start, |byte| {
        byte.is_ascii_whitespace() || byte == b'['
    });
    // Each level of JSON nesting turns n backslashes before the quote into 2n + 1.
    let escapes = run(text, lead.end, |byte| byte == b'\\');
    let quote = *text.as_bytes().get(escapes.end)?;
    // In `"password: ",` the quote closes the string that contains the name, and opens no value.
    let inside = escapes.end + 1;
    if !b"\"'".contains(&quote)
        || text[inside..]
            .trim_start()
            .starts_with([',', ':', '}', ']'])
    {
        return None;
    }
    let start = inside + scheme_length(&text[inside..]).unwrap_or(0);
    for offset in memchr::memchr2_iter(quote, b'"', &text.as_bytes()[start..]) {
        let value = &text[start..start + offset];
        let backslashes = value.len() - value.trim_end_matches('\\').len();
        // A single-quoted string cannot extend past the end of the enclosing JSON string.
        if text.as_bytes()[start + offset] != quote {
            return Some(start..start + offset - backslashes);
        }
        let escaping_the_quote = backslashes % (2 * escapes.len() + 2);
        if escaping_the_quote <= escapes.len() {
            return Some(start..start + offset - escaping_the_quote);
        }
    }
    Some(start..text.len())
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::{Value, json};

    use super::*;

    #[test]
    fn a_credential_is_found_in_each_form_that_tracers_and_servers_write() {
        for form in [
            r#"{"type":"mcp","authorization":"§","server_label":"s"}"#,
            r#"{"authorization_token" : "§"}"#,
            r#"{"headers": {"X-Acme": "§", "Authorization": "Bearer §"}, "x": "y"}"#,
            r#""{\"api_key\":\"§\"}""#,
            "[{'loc': ('body',), 'input': {'authorization': '§'}}]",
            "Mcp(authorization='§', type='mcp')",
            r#"{"cookie":["§", "§"],"a":"b"}"#,
            "vllm serve m --api-key § --port 80",
            "vllm serve m --hf-token '§'",
            "--api-key § --port 80",
            r#"{"args":"--api-key §"}"#,
            r#"["vllm","--api-key","§","--port","80"]"#,
            "Command '['vllm', '--hf-token', '§']' failed",
            "env OPENAI_API_KEY=§ python",
            "env HF_TOKEN=§ GITHUB_TOKEN=§ vllm serve",
            r#"{"HUGGING_FACE_HUB_TOKEN": "§"}"#,
            "Namespace(model='m', hf_token='§')",
            "Server=x;Password=§;Pooling=true",
            "accept: */*\nx-api-key: §\n",
            r#"{"key":"x-api-key","value":{"stringValue":"§"}}"#,
            "https://user:§@host/v1?alt=sse&key=§#top",
            "key=§&alt=sse",
            "vllm serve --api-key=§ --port=80",
            "Authorization: Basic §\nHost: h",
            "[('authorization', 'Bearer §')]",
            r#"{"truncated": true, "password": "§"#,
        ] {
            let redacted = redact(&form.replace('§', "dummy-credential-0123"));
            assert_eq!(redacted, Some(form.replace('§', REDACTED)), "{form}");
            assert!(redact(redacted.as_ref().unwrap()).is_none_or(|again| Some(again) == redacted));
        }
    }

    #[test]
    fn schemas_and_prose_stay() {
        for text in [
            r#"{"password":{"type":"string"},"headers":{"type":"object","description":"d"}}"#,
            r#"{"prompt_cache_key":"k","eos_token":"</s>","max_tokens":3}"#,
            r#"["Enter your password: ", "next"]"#,
            r#"{"a":"use --api-key ","password":12345678,"b":"--api-key --port"}"#,
            r#"{"flag":"--api-key","b":["--api-key","--port"]}"#,
            "The secret: a Bearer bond. See http://host:80/a?b=c",
        ] {
            assert_eq!(redact(text), None, "{text}");
        }
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn any_text_can_be_searched(
            text in r#"(password|headers|key|Bearer |://|--|--api-key|[:=?&@{}\[\]"'\\ a,é]){0,24}"#
        ) {
            redact(&text);
        }

        #[test]
        fn json_at_any_depth_loses_its_credential_and_stays_json(
            secret in r#"dummy[a"'\\/é:= ]{0,6}tail\\?"#,
            beside in crate::support::testing::json(),
            depth in 0..4,
        ) {
            let mut text = json!({"a": beside, "authorization": secret, "z": 1}).to_string();
            for _ in 0..depth {
                text = json!({"message": text}).to_string();
            }
            let mut value: Value = redact(&text).unwrap().parse().unwrap();
            for _ in 0..depth {
                value = value["message"].as_str().unwrap().parse().unwrap();
            }
            prop_assert_eq!(value, json!({"a": beside, "authorization": REDACTED, "z": 1}));
        }
    }
}
