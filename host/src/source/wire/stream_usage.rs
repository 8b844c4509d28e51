//! Asks a server for a stream's usage when the client did not, and takes it out of the stream again.

use std::sync::{Arc, LazyLock};

use bytes::Bytes;
use http::header::CONTENT_ENCODING;
use http::request;
use memchr::memmem::Finder;
use serde::de::IgnoredAny;
use serde::{Deserialize, Deserializer};
use serde_json::value::RawValue;
use serde_json::{Map, Value};

use crate::codec::json::view::{self as json, Object};
use crate::codec::json::{Allowance, Outliner, Pointer, Pointers, Progress, Scanner, Use};
use crate::codec::sse;
use crate::plugin::reader::{Claim, Endpoint};
use crate::support::budget::Budget;

/// Headers that bind a request to its body. If one is present, a modified body would be rejected or
/// misread.
const BOUND_TO_BODY: [&str; 8] = [
    "content-digest",
    "content-md5",
    "digest",
    "idempotency-key",
    "repr-digest",
    "signature",
    "x-amz-content-sha256",
    "x-amz-date",
];
/// A longer event is not the one with the usage, and passes as it arrives.
const MAX_HELD_BYTES: usize = 16 << 10;

#[derive(Deserialize)]
struct Request<'a> {
    #[serde(default)]
    model: Value,
    stream: bool,
    /// `Some` even if the value is `null`.
    #[serde(borrow, default, deserialize_with = "present")]
    stream_options: Option<&'a RawValue>,
}

/// A request for a stream, whose client has not asked for its usage.
pub(crate) struct Streaming<'a> {
    pub(crate) model: String,
    body: &'a Bytes,
    /// What replaces its `stream_options`, if it has them.
    options: Option<String>,
}

/// Passes every byte of an event stream on, except the event that has only the usage.
///
/// It goes line by line, since some servers leave out the blank line that ends an event.
#[derive(Default)]
pub(crate) struct UsageFilter {
    /// Bytes held back because they may belong to the usage event.
    held: Vec<u8>,
    /// Where the current line begins in `held`.
    line_start: usize,
    /// The start of the current line has been passed on.
    is_passing: bool,
    /// The usage has been hidden, and the end of its event has not come yet.
    is_hiding: bool,
    /// The verdict on the previous line, if it ended in CR. An LF that follows gets the same verdict.
    after_cr: Option<Verdict>,
}

#[derive(Clone, Copy, PartialEq)]
enum Verdict {
    Pass,
    Hold,
    Hide,
}

/// Whether the request is for an API that has `stream_options`, and its body may be changed.
pub(crate) fn may_ask(head: &request::Parts) -> bool {
    let headers = &head.headers;
    let has_stream_options = |endpoint: &Endpoint| {
        endpoint.claim == Claim::Exclusive
            && ["chat_completions", "completions"].contains(&endpoint.api.name())
    };
    head.extensions.get().is_some_and(has_stream_options)
        && !headers.contains_key(CONTENT_ENCODING)
        && !BOUND_TO_BODY.iter().any(|name| headers.contains_key(*name))
}

impl<'a> Streaming<'a> {
    /// Parses a request body. `None` if it needs no change or cannot be read. This uses the scanner, which
    /// is many times faster than serde on a long prompt.
    pub(crate) fn of(body: &'a Bytes) -> Option<Self> {
        static POINTERS: LazyLock<Option<Arc<Pointers>>> = LazyLock::new(|| {
            let fields = [
                ("/model", Use::Scalar),
                ("/stream", Use::Shape),
                ("/stream_options", Use::Json),
            ];
            Pointers::new(&fields.map(|(pointer, purpose)| (Pointer::literal(pointer), purpose)))
                .ok()
                .map(Arc::new)
        });
        // The free bytes of an allowance are enough.
        let allowance = Allowance::new(&Budget::new(0), 0);
        let mut outliner = Outliner::new(POINTERS.clone()?, None, allowance);
        let json = body.trim_ascii();
        let is_whole = json.starts_with(b"{")
            && Scanner::default().push(json, &mut outliner) == Progress::Finished(json.len())
            && outliner.overflow.is_none();
        let request: Request<'_> = serde_json::from_slice(&outliner.outline.json).ok()?;
        let options = match request.stream_options {
            Some(old) => Some(with_usage(old)?),
            None => None,
        };
        (is_whole && request.stream).then(|| Self {
            model: request.model.as_str().unwrap_or_default().into(),
            body,
            options,
        })
    }

    /// The body with `include_usage` set and every other member's bytes as they were, in three pieces.
    pub(crate) fn asking_for_usage(self) -> Option<[Bytes; 3]> {
        let body = self.body;
        let (replaced, new) = match self.options {
            Some(new) => {
                let old = serde_json::from_slice::<Request<'_>>(body)
                    .ok()?
                    .stream_options?
                    .get();
                let start = old.as_ptr().addr() - body.as_ptr().addr();
                (start..start + old.len(), new)
            }
            None => {
                let start = body.len() - body.trim_ascii_start().len() + 1;
                (
                    start..start,
                    r#""stream_options":{"include_usage":true},"#.into(),
                )
            }
        };
        Some([
            body.slice(..replaced.start),
            new.into(),
            body.slice(replaced.end..),
        ])
    }
}

/// Returns `options` with `include_usage` set, or `None` if the client's options must stay unchanged.
fn with_usage(options: &RawValue) -> Option<String> {
    let options: Option<Map<_, _>> = serde_json::from_str(options.get()).ok()?;
    let is_null = options.is_none();
    let mut options = options.unwrap_or_default();
    // Some servers take `1` for true, and some send usage for any options that do not decline it.
    // Their clients expect that event.
    let before = options.insert("include_usage".into(), true.into());
    (is_null || before == Some(false.into())).then(|| Value::from(options).to_string())
}

fn present<'a, D: Deserializer<'a>>(input: D) -> Result<Option<&'a RawValue>, D::Error> {
    Deserialize::deserialize(input).map(Some)
}

impl UsageFilter {
    /// Returns the bytes that can be forwarded now. A data line is held only until its JSON is complete.
    pub(crate) fn push(&mut self, chunk: &Bytes) -> Bytes {
        let is_between_events =
            self.held.is_empty() && !self.is_passing && !self.is_hiding && self.after_cr.is_none();
        if is_between_events && chunk.ends_with(b"\n\n") && !may_have_usage(chunk) {
            return chunk.clone();
        }
        let mut out = Vec::with_capacity(self.held.len() + chunk.len());
        sse::line_pieces(chunk).for_each(|piece| self.push_piece(piece, &mut out));
        out.into()
    }

    /// What is left when the stream has ended.
    pub(crate) fn finish(&mut self) -> Vec<u8> {
        let mut out = Vec::new();
        match self.judge_line() {
            Verdict::Hide => self.apply(Verdict::Hide, &mut out),
            _ => self.apply(Verdict::Pass, &mut out),
        }
        out
    }

    /// `piece` has at most one CR or LF, as its last byte.
    fn push_piece(&mut self, piece: &[u8], out: &mut Vec<u8>) {
        self.held.extend_from_slice(piece);
        if let Some(verdict) = self.after_cr.take()
            && piece == b"\n"
        {
            return self.apply(verdict, out);
        }
        let ends_line = matches!(piece, [.., b'\r' | b'\n']);
        let verdict = if self.is_passing || self.held.len() > MAX_HELD_BYTES {
            self.is_passing = !ends_line;
            self.is_hiding = false;
            Verdict::Pass
        } else if ends_line {
            self.judge_line()
        } else {
            return;
        };
        self.after_cr = piece.ends_with(b"\r").then_some(verdict);
        self.apply(verdict, out);
    }

    fn judge_line(&mut self) -> Verdict {
        let line = &self.held[self.line_start..];
        let starts_with = |field: &str| line.starts_with(field.as_bytes());
        if matches!(line, b"\r" | b"\n") {
            match std::mem::take(&mut self.is_hiding) {
                true => Verdict::Hide,
                false => Verdict::Pass,
            }
        } else if starts_with("data:") {
            let verdict = judge_data(&self.held);
            self.is_hiding = verdict == Verdict::Hide;
            verdict
        } else if self.line_start > 0 || ["event:", "id:", "retry:"].into_iter().any(starts_with) {
            Verdict::Hold
        } else {
            // Such as a comment, which keeps a quiet connection open.
            Verdict::Pass
        }
    }

    fn apply(&mut self, verdict: Verdict, out: &mut Vec<u8>) {
        match verdict {
            Verdict::Pass => out.append(&mut self.held),
            Verdict::Hide => self.held.clear(),
            Verdict::Hold => {}
        }
        self.line_start = self.held.len();
    }
}

/// A fast check that rules out nearly every chunk of a stream.
fn may_have_usage(chunk: &[u8]) -> bool {
    const NAME: &[u8] = br#""usage""#;
    static FINDER: LazyLock<Finder<'_>> = LazyLock::new(|| Finder::new(NAME));
    FINDER.find_iter(chunk).any(|start| {
        let value = chunk[start + NAME.len()..].strip_prefix(b":");
        !value.is_some_and(|value| value.trim_ascii_start().starts_with(b"null"))
    })
}

fn judge_data(event: &[u8]) -> Verdict {
    let lines = event.split(|byte| matches!(byte, b'\n' | b'\r'));
    let data: Vec<_> = lines
        .filter_map(|line| line.strip_prefix(b"data:"))
        .collect();
    let data = data.join(&b'\n');
    let text = json::text_of(&data);
    let Some(body) = Object::parse(&text) else {
        let is_unfinished = serde_json::from_str::<IgnoredAny>(&text).is_err_and(|e| e.is_eof());
        return if is_unfinished {
            Verdict::Hold
        } else {
            Verdict::Pass
        };
    };
    let has_only_usage = body.get("usage").is_object()
        && body.get("choices").elements().is_empty()
        && !body.get("error").exists();
    if has_only_usage {
        Verdict::Hide
    } else {
        Verdict::Pass
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::json;

    use super::*;
    use crate::support::testing;

    fn push(filter: &mut UsageFilter, chunk: &[u8]) -> Vec<u8> {
        filter.push(&chunk.to_vec().into()).into()
    }

    fn asked(body: &str) -> Option<String> {
        let pieces = Streaming::of(&body.to_owned().into())?.asking_for_usage()?;
        String::from_utf8(pieces.concat()).ok()
    }

    #[test]
    fn only_the_option_changes() {
        for (body, expected) in [
            (
                r#" {"seed": 1e400, "stream":true}"#,
                r#" {"stream_options":{"include_usage":true},"seed": 1e400, "stream":true}"#,
            ),
            (
                r#"{"stream_options" : null ,"stream":true}"#,
                r#"{"stream_options" : {"include_usage":true} ,"stream":true}"#,
            ),
            (
                r#"{"stream":true,"stream_options":{"a": 1, "include_usage": false}}"#,
                r#"{"stream":true,"stream_options":{"a":1,"include_usage":true}}"#,
            ),
        ] {
            assert_eq!(asked(body).as_deref(), Some(expected));
        }
        for unchanged in [
            r#"{"stream":true,"stream_options":{"include_usage":true}}"#,
            r#"{"stream":true,"stream_options":{"include_usage":1}}"#,
            r#"{"stream":true,"stream_options":{}}"#,
            r#"{"stream":true,"stream_options":7}"#,
            r#"{"stream":true,"stream":false}"#,
            r#"{"stream":false}"#,
            r#"{"a":{"stream":true}}"#,
            r#"{"stream":true"#,
            "[true]",
        ] {
            assert_eq!(asked(unchanged), None, "{unchanged}");
        }
    }

    #[test]
    fn comments_and_long_events_do_not_wait() {
        let mut filter = UsageFilter::default();
        assert_eq!(push(&mut filter, b": ping\r\ndata: {"), b": ping\r\n");
        assert_eq!(
            push(&mut filter, &[b' '; MAX_HELD_BYTES]).len(),
            MAX_HELD_BYTES + 7
        );
        assert_eq!(
            push(&mut filter, b"\"usage\":{}}\n\n"),
            b"\"usage\":{}}\n\n"
        );
    }

    #[test]
    fn a_stream_without_blank_lines_does_not_wait() {
        let mut filter = UsageFilter::default();
        for (line, passes) in [
            ("data: {\"choices\":[{}]}\n", true),
            ("{\"choices\":[{}]}\n", true),
            ("data: {\"choices\":[],\"usage\":{}}\n", false),
            ("data: [DONE]\n", true),
        ] {
            let expected = if passes { line } else { "" };
            assert_eq!(push(&mut filter, line.as_bytes()), expected.as_bytes());
        }
    }

    /// The lines of each event, and whether the client sees it.
    const EVENTS: [(&str, bool); 10] = [
        (r#"data: {"choices":[],"usage":{"prompt_tokens":1}}"#, false),
        ("id: 1\ndata:{\"usage\":\ndata: {}}", false),
        (r#"data: {"choices":[{"text":"é"}],"usage":{}}"#, true),
        (
            r#"data: {"choices":[],"usage":null,"prompt_filter_results":[]}"#,
            true,
        ),
        (r#"data: {"error":{},"usage":{}}"#, true),
        (": ping", true),
        ("data: {\"usage\":{}}\nid: 2", false),
        (
            "event: a\ndata: {\"a\":\ndata: {\"usage\":{}}\ndata: }\nid: 3",
            true,
        ),
        ("data: [DONE]", true),
        ("", true),
    ];

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn the_request_means_what_it_did_and_asks_for_usage(value in testing::json()) {
            let mut body = json!({"a": value, "stream": true});
            let changed: Value = serde_json::from_str(&asked(&format!("{body:#}")).unwrap()).unwrap();
            body["stream_options"] = json!({"include_usage": true});
            prop_assert_eq!(changed, body);
        }

        #[test]
        fn only_the_usage_is_hidden_however_the_bytes_arrive(
            events in prop::collection::vec(prop::sample::select(&EVENTS), 0..8),
            newline in "\r|\n|\r\n",
            size in 1..90usize,
            rest in "(data: \\{\"cho)?",
        ) {
            let text = |with_hidden: bool| {
                let shown = events.iter().filter(|event| event.1 || with_hidden);
                let text: String = shown.map(|event| format!("{}\n\n", event.0)).collect();
                text.replace('\n', &newline) + &rest
            };
            let mut filter = UsageFilter::default();
            let mut out: Vec<_> = text(true).as_bytes().chunks(size).flat_map(|chunk| push(&mut filter, chunk)).collect();
            out.extend(filter.finish());
            prop_assert_eq!(String::from_utf8(out).unwrap(), text(false));
        }
    }
}
