//! Whole bodies and streams in each framing, through the scanner.

use std::io::Write;

use base64::Engine;
use http::{HeaderMap, StatusCode};
use proptest::prelude::*;
use serde_json::{Value, json};

use super::*;
use crate::Timestamp;
use crate::codec::json::{Pointer, Use};
use crate::codec::{INCOMPLETE, MALFORMED, TOO_LARGE, aws_event_stream};
use crate::support::budget::Budget;

const SSE: (&str, &str) = ("content-type", "text/event-stream");
const LINES: (&str, &str) = ("content-type", "application/x-ndjson");

struct Setup {
    headers: Vec<(&'static str, &'static str)>,
    non_json: NonJson,
    content_limit: Option<usize>,
    max_bytes: usize,
    budget: Arc<Budget>,
}

impl Setup {
    fn new(headers: &[(&'static str, &'static str)]) -> Self {
        Self {
            headers: headers.into(),
            non_json: NonJson::Malformed,
            content_limit: Some(1000),
            max_bytes: 1 << 24,
            budget: Budget::new(1 << 24),
        }
    }

    fn scanner(&self) -> BodyScanner {
        let fields = [
            ("/text", Use::Piece),
            ("/index", Use::Choice),
            ("/tokens", Use::Latest),
            ("/cost", Use::Sum),
            ("/end", Use::Scalar),
            ("/end", Use::Ending),
            ("/bytes", Use::Unwrap),
        ];
        let pointers =
            Pointers::new(&fields.map(|(pointer, purpose)| (Pointer::pattern(pointer), purpose)));
        let declared = Declared {
            markers: vec!["[DONE]".into()],
            non_json: self.non_json,
            ..Declared::new(pointers.unwrap())
        };
        let headers = HeaderMap::from_iter(
            self.headers
                .iter()
                .map(|(name, value)| (name.parse().unwrap(), value.parse().unwrap())),
        );
        let options = Options {
            role: Role::Response {
                status: StatusCode::OK,
                is_streamed: false,
            },
            content_limit: self.content_limit,
            max_bytes: self.max_bytes,
            budget: &self.budget,
        };
        BodyScanner::new(&Arc::new(declared), &headers, options)
    }

    fn scan(&self, body: &[u8], size: usize, is_complete: bool) -> Scanned {
        let mut scanner = self.scanner();
        body.chunks(size)
            .for_each(|chunk| scanner.push(chunk, |_| ()));
        scanner.finish(is_complete)
    }

    /// The outlines and the problem, which are the same for every size of chunk.
    fn read(&self, body: impl AsRef<[u8]>) -> (Value, Option<Unread>) {
        let read = |size| {
            let scanned = self.scan(body.as_ref(), size, true);
            (outlines(&scanned), scanned.unread)
        };
        (1..20).for_each(|size| assert_eq!(read(size), read(usize::MAX), "in chunks of {size}"));
        read(usize::MAX)
    }
}

fn outlines(scanned: &Scanned) -> Value {
    (scanned
        .events
        .iter()
        .map(|event| serde_json::from_slice::<Value>(&event.outline.json).unwrap()))
    .collect()
}

fn sse(events: impl IntoIterator<Item = Value>) -> String {
    events
        .into_iter()
        .map(|event| format!("data: {event}\n\n"))
        .collect()
}

#[test]
fn a_whole_body_is_read_whole_or_not_at_all() {
    let whole = Setup::new(&[]);
    assert_eq!(
        whole.read("\u{feff} {\"tokens\": 1}\n"),
        (json!([{"tokens": 1}]), None)
    );
    assert_eq!(
        whole.read(r#"[{"tokens":1}, 2, {"tokens":1}]"#),
        (json!([{"tokens": 1}, {"tokens": 1}]), None)
    );
    for body in [
        "",
        "[]",
        "<html>",
        r#"{"tokens":1}x"#,
        r#"{"tokens":1,}"#,
        r#"[{"tokens":1},]"#,
        r#"[{"tokens":1}"#,
    ] {
        assert_eq!(whole.read(body), (json!([]), Some(MALFORMED)), "{body}");
    }
    assert_eq!(
        whole.scan(br#"{"tokens":1"#, 4, false).unread,
        Some(INCOMPLETE)
    );
}

#[test]
fn events_that_are_scanned_in_batches_keep_the_times_of_their_arrival() {
    let mut scanner = Setup::new(&[SSE]).scanner();
    let mut arrive = |number| {
        let before = Timestamp::now();
        scanner.push(
            sse([json!({"end": format!("{number}")})]).as_bytes(),
            |_| (),
        );
        (before, Timestamp::now())
    };
    let arrivals = Vec::from_iter((0..100).map(&mut arrive));
    let events = scanner.finish(true).events;
    assert_eq!(events.len(), arrivals.len());
    for (event, (before, after)) in events.iter().zip(arrivals) {
        let time = event.times.first;
        assert_eq!((before.ticks_since(time), time.ticks_since(after)), (0, 0));
    }
}

#[test]
fn an_ending_is_seen_while_its_event_waits_in_a_batch() {
    let mut scanner = Setup::new(&[SSE]).scanner();
    for (event, has_ended) in [
        (json!({"text": "a"}), false),
        (json!({"end": "stop"}), true),
    ] {
        scanner.push(sse([event]).as_bytes(), |_| ());
        assert_eq!(scanner.has_seen_ending(), has_ended);
    }
}

#[test]
fn a_stream_is_read_under_any_content_type() {
    for headers in [&[][..], &[SSE], &[LINES]] {
        for body in [
            "data: {\"end\":1}\n\n: ping\n\ndata: {\"end\":2}",
            "{\"end\":1}\r\n{\"end\":2}\r\n",
        ] {
            assert_eq!(
                Setup::new(headers).read(body),
                (json!([{"end": 1}, {"end": 2}]), None)
            );
            assert!(Setup::new(headers).scan(body.as_bytes(), 9, true).is_stream);
        }
    }
}

#[test]
fn a_second_byte_order_mark_is_skipped_wherever_the_chunks_end() {
    let (events, unread) = Setup::new(&[SSE]).read("\u{feff}\u{feff}data: {\"end\":1}\n\n");
    assert_eq!((events.as_array().unwrap().len(), unread), (1, None));
}

#[test]
fn a_broken_event_costs_only_itself() {
    let expected = (json!([{"end": 1}, {"end": 3}]), Some(MALFORMED));
    for broken in [r#"{"end":"2"#, r#"{"end":2,"#, r#"{"end":2 "a":{"end":9}}"#] {
        assert_eq!(
            Setup::new(&[LINES]).read(format!("{{\"end\":1}}\n{broken}\n{{\"end\":3}}\n")),
            expected
        );
        assert_eq!(
            Setup::new(&[SSE]).read(format!(
                "data:{{\"end\":1}}\n\ndata:{broken}\n\ndata:{{\"end\":3}}\n\n"
            )),
            expected
        );
    }
}

#[test]
fn text_is_content_and_a_marker_is_not() {
    let mut stream = Setup::new(&[SSE]);
    let body =
        "event: ping\ndata: 1\n\nevent: error\ndata: no room\n\ndata: [DONE] \n\ndata: {\"half";
    assert_eq!(stream.read(body), (json!(["no room", "[DONE]"]), None));
    stream.content_limit = None;
    assert_eq!(stream.read(body), (json!(["\0", "[DONE]"]), None));

    let mut transcript = Setup::new(&[]);
    transcript.non_json = NonJson::Text;
    for text in ["[Music] Hello.\n", "dat", "{\"tokens\":1} he said", ""] {
        assert_eq!(transcript.read(text), (json!([text]), None));
    }
}

#[test]
fn alike_events_fold_and_the_last_stays_as_it_was() {
    let event = |text, tokens| json!({"text": text, "tokens": tokens, "cost": 2});
    let body = sse([
        event("a", 1),
        event("b", 2),
        event("c", 3),
        event("d", 4),
        event("e", 0),
    ]);
    let expected = json!([{"text": "abc", "tokens": 1, "cost": 6.0}, event("d", 4), event("e", 0)]);
    assert_eq!(Setup::new(&[SSE]).read(body), (expected, None));
}

#[test]
fn aws_events_are_unwrapped() {
    let wrapped =
        json!({"bytes": base64::prelude::BASE64_STANDARD.encode(r#"{"end":"stop"}"#), "p": "abc"});
    let body = [
        aws_event_stream::tests::message("event", "chunk", wrapped.to_string().as_bytes()),
        aws_event_stream::tests::message("exception", "throttlingException", b"{}"),
    ];
    let setup = Setup::new(&[("content-type", "application/vnd.amazon.eventstream")]);
    assert_eq!(
        setup.read(body.concat()),
        (json!([{"end": "stop"}, {}]), None)
    );
}

#[test]
fn content_is_dropped_before_the_usage_is() {
    let mut setup = Setup::new(&[SSE]);
    setup.budget = Budget::new(2000);
    let pieces = (0..5000).map(|tokens| json!({"text": "piece", "tokens": tokens + 1}));
    let scanned = setup.scan(sse(pieces).as_bytes(), 100, true);
    assert!(scanned.is_truncated && scanned.unread.is_none() && scanned.events.len() < 6);
    assert_eq!(
        outlines(&scanned).as_array().unwrap().last().unwrap()["tokens"],
        5000
    );
    drop(scanned);
    assert_eq!(setup.budget.used(), 0);
}

#[test]
fn a_stream_that_does_not_fold_keeps_its_start_and_its_end() {
    let mut setup = Setup::new(&[SSE]);
    setup.max_bytes = 100_000;
    let scanned = setup.scan(
        sse((0..9000).map(|end| json!({"end": end}))).as_bytes(),
        4096,
        true,
    );
    let held: usize = scanned
        .events
        .iter()
        .map(|event| size_of::<Event>() + event.outline.footprint())
        .sum();
    let outlines = outlines(&scanned);
    let ends = [
        &outlines[0]["end"],
        &outlines[scanned.events.len() - 1]["end"],
    ];
    assert_eq!(
        (ends, scanned.unread),
        ([&json!(0), &json!(8999)], Some(TOO_LARGE))
    );
    assert!(held < setup.max_bytes, "{held}");
}

#[test]
fn a_bomb_is_not_inflated_to_its_end() {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::best());
    encoder
        .write_all(format!(r#"{{"a":"{}"}}"#, "a".repeat(4 << 20)).as_bytes())
        .unwrap();
    let scanned =
        Setup::new(&[("content-encoding", "gzip")]).scan(&encoder.finish().unwrap(), 512, true);
    assert_eq!(scanned.unread, Some(TOO_LARGE));
}

proptest! {
    #![proptest_config(crate::seeded())]

    #[test]
    fn folding_keeps_each_choices_text_and_the_count(
        pieces in prop::collection::vec((prop::option::weighted(0.9, 0..3u64), "[a\"é]{0,2}"), 0..60),
        size in 1..200usize,
    ) {
        let events = Vec::from_iter(pieces.iter().map(|(index, text)| json!({"index": index, "text": text})));
        let scanned = Setup::new(&[SSE]).scan(sse(events.clone()).as_bytes(), size, true);
        let folded = outlines(&scanned);
        for choice in 0..3 {
            // An event with no index is the first choice's.
            let text = |events: &[Value]| -> String {
                let own = events.iter().filter(|event| event["index"].as_u64().unwrap_or(0) == choice);
                own.filter_map(|event| event["text"].as_str()).collect()
            };
            prop_assert_eq!(text(folded.as_array().unwrap()), text(&events));
        }
        prop_assert_eq!(scanned.events.iter().map(|event| event.count as usize).sum::<usize>(), events.len());
    }

    #[test]
    fn noise_gives_only_valid_outlines(
        noise in r#"(data: |\n|\n\n|\{|\}|\[|\]|,|"text":|"index":|"bytes":|"e30="|"a\\|"|1|\u{feff}){0,30}"#,
        is_labelled: bool,
    ) {
        let (outlines, _) = Setup::new(&[SSE][..usize::from(is_labelled)]).read(noise);
        prop_assert!(outlines.as_array().unwrap().iter().all(|outline| outline.is_object() || outline == "[DONE]"));
    }
}
