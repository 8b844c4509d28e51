//! Exchanges recorded from a real llama.cpp server give the right attributes.

use std::io::Write;

use flate2::Compression;
use flate2::write::{DeflateEncoder, GzEncoder, ZlibEncoder};
use http::{Request, Response};
use proptest::prelude::*;
use serde_json::{Value, json};

use crate::support::spans::Span;
use crate::support::{Rig, repository, seeded};

const MODEL: &str = "smollm2-135m-instruct";

fn load(name: &str) -> Value {
    let path = repository(&format!("host/recordings/llm/{name}.json"));
    serde_json::from_str(&std::fs::read_to_string(path).unwrap()).unwrap()
}

/// `rework` gets the answer's recorded chunks, and gives the ones to send and their encoding.
fn replay(
    rig: &Rig,
    name: &str,
    rework: impl FnOnce(Vec<String>) -> (Vec<Vec<u8>>, &'static str),
) -> Span {
    let recording = load(name);
    let (asked, answered) = (&recording["request"], &recording["response"]);
    let text = |value: &Value| value.as_str().unwrap().to_owned();
    let headers = |of: &Value| {
        let pairs = of["headers"]
            .as_array()
            .unwrap()
            .iter()
            .filter(|pair| pair[0] != "Content-Length");
        pairs
            .map(|pair| {
                (
                    text(&pair[0]).parse().unwrap(),
                    text(&pair[1]).parse().unwrap(),
                )
            })
            .collect()
    };
    let request = Request::builder()
        .method(&*text(&asked["method"]))
        .uri(text(&asked["path"]));
    let mut request = request.body(text(&asked["body"]).into()).unwrap();
    *request.headers_mut() = headers(asked);
    let (chunks, encoding) = rework(
        answered["chunks"]
            .as_array()
            .unwrap()
            .iter()
            .map(|c| text(&c["text"]))
            .collect(),
    );
    let mut answer = Response::builder()
        .status(answered["status"].as_u64().unwrap() as u16)
        .body(chunks)
        .unwrap();
    *answer.headers_mut() = headers(answered);
    answer
        .headers_mut()
        .insert("content-encoding", encoding.parse().unwrap());
    rig.exchange(request, answer)
}

fn as_recorded(rig: &Rig, name: &str) -> Span {
    replay(rig, name, |chunks| {
        (chunks.into_iter().map(Into::into).collect(), "identity")
    })
}

/// The `gen_ai.*` attributes, with what this run's clock gave replaced by `true`.
fn gen_ai(span: &Span) -> Value {
    let mut attributes = span.under("gen_ai.");
    let wait = (attributes.as_object_mut().unwrap()).remove("latency.time_in_wait");
    assert_eq!(
        wait.is_some(),
        attributes.get("latency.time_in_model_prefill").is_some()
    );
    for (key, value) in attributes.as_object_mut().unwrap() {
        if ["e2e", "time_to_first", "longest_gap", "per_output"]
            .iter()
            .any(|part| key.contains(part))
        {
            assert!(
                value.as_f64().unwrap() <= (span.end - span.start + 1000) as f64 / 1e9,
                "{span:#?}"
            );
            *value = true.into();
        }
    }
    attributes
}

fn merged(parts: &[&Value]) -> Value {
    parts
        .iter()
        .flat_map(|part| part.as_object().unwrap().clone())
        .collect()
}

/// Each recording's span name, error and `gen_ai.*` attributes.
fn expected() -> Vec<(&'static str, String, Option<&'static str>, Value)> {
    let any = |operation| json!({"operation.name": operation, "provider.name": "self_hosted", "latency.e2e": true});
    let asked = |operation| merged(&[&any(operation), &json!({"request.model": MODEL})]);
    let answered = |operation, max, id, reason| {
        let own = json!({
            "request.max_tokens": max, "request.temperature": 0.0, "response.model": MODEL,
            "response.id": id, "response.finish_reasons": [reason],
        });
        merged(&[&asked(operation), &own])
    };
    let usage = |input, cached, output| json!({"usage.input_tokens": input, "usage.cache_read.input_tokens": cached, "usage.output_tokens": output});
    let times = |prefill, decode| json!({"latency.time_in_model_prefill": prefill, "latency.time_in_model_decode": decode});
    let stream = |chunks| {
        json!({
            "request.stream": true, "response.time_to_first_chunk": true, "latency.time_to_first_token": true,
            "response.chunks": chunks, "latency.longest_gap": true, "latency.longest_gap_start": true,
            "latency.time_per_output_token": true,
        })
    };
    let chat = |id, reason| answered("chat", 40, id, reason);
    let rows = [
        (
            "chat",
            None,
            merged(&[
                &chat("chatcmpl-d2IqlpRCwC7sUATnizGNIsnwRqCdYA3o", "stop"),
                &usage(41, 26, 8),
                &times(0.236319, 0.149283),
            ]),
        ),
        (
            "chat_length",
            None,
            merged(&[
                &answered(
                    "chat",
                    6,
                    "chatcmpl-OzAq0tMiUk8QVQgMDUQjgK1hLj0CNfpv",
                    "length",
                ),
                &usage(35, 24, 6),
                &times(0.144658, 0.091378),
            ]),
        ),
        (
            "chat_stream",
            None,
            merged(&[
                &chat("chatcmpl-OhvKkuHHGOwKyrMtl2GtwPy8xdgZ4GzG", "stop"),
                &usage(41, 40, 8),
                &times(0.033888, 0.172095),
                &stream(7),
            ]),
        ),
        (
            "chat_stream_usage",
            None,
            merged(&[
                &chat("chatcmpl-1oMOdYkMGW1BW2T9hLhjYmvfDsO4zQ3G", "stop"),
                &usage(41, 40, 8),
                &times(0.017608, 0.131475),
                &stream(7),
            ]),
        ),
        (
            "completions_stream",
            None,
            merged(&[
                &answered(
                    "text_completion",
                    10,
                    "chatcmpl-rR8H4SWM2R0azovIZGbv1EWT1ssZrg4Z",
                    "length",
                ),
                &usage(8, 0, 10),
                &times(0.153134, 0.224298),
                &stream(10),
            ]),
        ),
        (
            "embeddings",
            None,
            merged(&[
                &asked("embeddings"),
                &json!({"request.encoding_formats": ["base64"], "response.model": MODEL, "embeddings.dimension.count": 576, "usage.input_tokens": 4}),
            ]),
        ),
        (
            "error_400_bad_messages",
            Some("invalid_request_error"),
            merged(&[&asked("chat"), &json!({"request.temperature": 0.0})]),
        ),
        (
            "error_embeddings_disabled",
            Some("not_supported_error"),
            asked("embeddings"),
        ),
        ("error_malformed_json", Some("server_error"), any("chat")),
        (
            "messages",
            None,
            merged(&[
                &chat("chatcmpl-LtfadtY8aRBw9rbTo23sRSFoYn82FNbB", "end_turn"),
                &usage(41, 40, 8),
            ]),
        ),
        (
            "messages_stream",
            None,
            merged(&[
                &chat("chatcmpl-5VAZ5zIRrCzFlHEKQJGDdWE1A9UMey43", "end_turn"),
                &usage(41, 40, 8),
                &stream(7),
            ]),
        ),
        ("models", None, json!({})),
        (
            "responses",
            None,
            merged(&[
                &chat("resp_aKFadjUnimF1WnQjJXKfkTWN2liRY4lc", "stop"),
                &usage(41, 0, 8),
            ]),
        ),
        (
            "responses_stream",
            None,
            merged(&[
                &chat("resp_R1KVhK41JuvUCtQdwbAlMoXojIlFuYSJ", "stop"),
                &usage(41, 40, 8),
                &stream(7),
            ]),
        ),
    ];
    let name = |attributes: &Value| {
        let words = ["operation.name", "request.model"].map(|key| attributes[key].as_str());
        words
            .into_iter()
            .flatten()
            .map(String::from)
            .reduce(|a, b| a + " " + &b)
            .unwrap_or("GET".into())
    };
    rows.into_iter()
        .map(|(file, error, attributes)| (file, name(&attributes), error, attributes))
        .collect()
}

#[test]
fn every_recording_gives_the_right_span() {
    let rig = Rig::new(&[]);
    assert_eq!(
        repository("host/recordings/llm")
            .read_dir()
            .unwrap()
            .count(),
        expected().len()
    );
    for (file, name, error, attributes) in expected() {
        let span = as_recorded(&rig, file);
        assert_eq!(
            (&span.name, span.error(), gen_ai(&span)),
            (&name, error, attributes),
            "{file}"
        );
        assert_eq!(
            span["http.response.status_code"],
            load(file)["response"]["status"],
            "{file}"
        );
        let marks = if file == "error_malformed_json" {
            json!({"request_body": "malformed"})
        } else {
            json!({})
        };
        assert_eq!(span.under("spanloom."), marks, "{file}");
    }
}

#[test]
fn neither_chunks_nor_line_ends_nor_compression_change_a_span() {
    let rig = Rig::new(&[("record.content", "true")]);
    let outcome = |span: Span| {
        (
            gen_ai(&span),
            span.under("spanloom."),
            span.error().map(String::from),
            span.name,
        )
    };
    for (file, ..) in expected() {
        let reference = outcome(as_recorded(&rig, file));
        let strategy = (
            prop::collection::vec(prop_oneof![1..4usize, 1..400usize], 1..8),
            prop::sample::select(vec!["\n", "\r\n", "\r"]),
            prop::sample::select(vec!["data: ", "data:"]),
            0..8u8,
        );

        let test = |(sizes, line_end, field, encoding): (Vec<usize>, &str, &str, u8)| {
            let span = replay(&rig, file, |chunks| {
                let text = chunks
                    .concat()
                    .replace("data: ", field)
                    .replace('\n', line_end);
                let (bytes, encoding) = encode(text.as_bytes(), encoding);
                let (mut rest, mut sizes) = (&bytes[..], sizes.iter().cycle());
                let piece = || {
                    rest.split_off(..rest.len().min(*sizes.next()?))
                        .filter(|p| !p.is_empty())
                };
                (std::iter::from_fn(piece).map(Vec::from).collect(), encoding)
            });
            prop_assert_eq!(&outcome(span), &reference, "{}", file);
            Ok(())
        };
        seeded(32).run(&strategy, test).unwrap();
    }
}

pub(crate) fn encode(bytes: &[u8], choice: u8) -> (Vec<u8>, &'static str) {
    macro_rules! with {
        ($encoder:ident) => {{
            let mut encoder = $encoder::new(Vec::new(), Compression::fast());
            encoder.write_all(bytes).unwrap();
            encoder.finish().unwrap()
        }};
    }
    match choice {
        0 => (with!(GzEncoder), "gzip"),
        1 => (with!(ZlibEncoder), "deflate"),
        2 => (with!(DeflateEncoder), "deflate"),
        3 => {
            let mut encoder = brotli::CompressorWriter::new(Vec::new(), 4096, 2, 22);
            encoder.write_all(bytes).unwrap();
            (encoder.into_inner(), "br")
        }
        4 => (zstd::encode_all(bytes, 1).unwrap(), "zstd"),
        _ => (bytes.into(), "identity"),
    }
}

#[test]
fn streamed_and_whole_answers_of_every_api_agree() {
    let rig = Rig::new(&[("record.content", "true")]);
    let text = |content| json!([{"type": "text", "content": content}]);
    for file in [
        "chat",
        "chat_stream",
        "chat_stream_usage",
        "messages",
        "messages_stream",
        "responses",
        "responses_stream",
    ] {
        let span = as_recorded(&rig, file);
        let asked = json!([{"role": "user", "parts": text("What is 2 plus 2? Answer briefly.")}]);
        let answered =
            json!([{"role": "assistant", "parts": text("2 + 2 = 4"), "finish_reason": "stop"}]);
        assert_eq!(span.json("gen_ai.input.messages"), asked, "{file}");
        assert_eq!(span.json("gen_ai.output.messages"), answered, "{file}");
        let tokens = (
            &span["gen_ai.usage.input_tokens"],
            &span["gen_ai.usage.output_tokens"],
        );
        assert_eq!(tokens, (&json!(41), &json!(8)), "{file}");
    }
}

#[test]
fn a_damaged_answer_still_gives_one_span_and_fails_no_plugin() {
    let rig = Rig::new(&[("record.content", "true")]);
    let mut random = fastrand::Rng::with_seed(3);
    for (file, name, ..) in expected().iter().cycle().take(280) {
        let span = replay(&rig, file, |chunks| {
            let mut bytes = chunks.concat().into_bytes();
            for _ in 0..4 {
                let at = random.usize(..bytes.len());
                bytes[at] = *random.choice(b"{}[]\",:-0\n\\\xff").unwrap();
            }
            (vec![bytes], "identity")
        });
        assert_eq!(&span.name, name);
        // A reader that panicked would have left this mark.
        assert_eq!(span["spanloom.truncated"], Value::Null);
    }
    assert_eq!(rig.host.stats().plugins[0].failures, 0);
}
