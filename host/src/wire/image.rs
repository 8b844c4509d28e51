//! `/v1/images/generations`. An answer is mostly image data, which is never kept.

use http::HeaderMap;

use super::exchange::Reading;
use super::inflate::{Encoding, Inflater};
use super::json::{self, Object};
use super::server_timing::ServerTiming;
use super::{Capture, Limits, MALFORMED, Unread, llm};
use crate::SpanHandle;

pub(super) const PATH: &str = "/v1/images/generations";
/// A longer string is left out of the copy. This has room for an error's message.
const MAX_STRING_BYTES: usize = 4096;
/// What TensorRT-LLM reports in `Server-Timing`.
const TIMINGS: [&str; 5] = [
    "pre_denoise",
    "denoise",
    "post_denoise",
    "generation",
    "total",
];

/// A copy of a JSON body in which long strings are empty.
pub(super) struct Outline {
    inflater: Result<Option<Inflater>, Unread>,
    pub(super) capture: Capture,
    /// The string that is being read, and its length so far. Its bytes are kept while it is short.
    string: Option<(Vec<u8>, usize)>,
    escaped: bool,
}

impl Outline {
    pub(super) fn new(headers: &HeaderMap, limits: &Limits) -> Self {
        Self {
            inflater: Encoding::of(headers).map(Inflater::new),
            capture: Capture::new(&HeaderMap::new(), limits),
            string: None,
            escaped: false,
        }
    }

    pub(super) fn push(&mut self, chunk: &[u8]) {
        match &mut self.inflater {
            Err(_) => {}
            Ok(None) => self.scan(chunk),
            Ok(Some(inflater)) => match inflater.push(chunk, self.capture.limit()) {
                Ok(bytes) => self.scan(&bytes),
                Err(why) => self.inflater = Err(why),
            },
        }
    }

    fn scan(&mut self, mut rest: &[u8]) {
        while !rest.is_empty() {
            let Some((kept, length)) = &mut self.string else {
                let quote = memchr::memchr(b'"', rest);
                self.capture.push(
                    rest.split_off(..quote.map_or(rest.len(), |at| at + 1))
                        .unwrap_or_default(),
                );
                self.string = quote.map(|_| Default::default());
                continue;
            };
            if rest[0] == b'"' && !self.escaped {
                if *length <= MAX_STRING_BYTES {
                    self.capture.push(kept);
                }
                self.capture.push(b"\"");
                (self.string, rest) = (None, &rest[1..]);
                continue;
            }
            let special = self.escaped || rest[0] == b'\\';
            let run = if special {
                1
            } else {
                memchr::memchr2(b'"', b'\\', rest).unwrap_or(rest.len())
            };
            self.escaped = special && !self.escaped;
            *length += run;
            if *length <= MAX_STRING_BYTES {
                kept.extend_from_slice(&rest[..run]);
            }
            rest = &rest[run..];
        }
    }
}

/// `answer` is the body's outline, and whether the status is an error.
pub(super) fn record(
    span: &SpanHandle,
    request: &Capture,
    answer: Option<(&Outline, bool)>,
    timing: &ServerTiming,
) -> Reading {
    let facts = span.image_request();
    let request_unread = read(request, |body| {
        let size = body.get("size").string();
        let (width, height) = size.split_once(['x', 'X', '*']).unwrap_or_default();
        facts
            .model(body.get("model").text().as_deref())
            .width(body.get("width").count().or(width.trim().parse().ok()))
            .height(body.get("height").count().or(height.trim().parse().ok()))
            .count(body.get("n").count())
            .steps(body.get("num_inference_steps").count())
            .guidance(body.get("guidance_scale").read::<f64>())
            .seed(body.get("seed").read::<i64>());
        body.get("prompt")
            .text()
            .into_iter()
            .for_each(|prompt| _ = facts.prompt(&prompt));
    });
    let mut reading = Reading {
        request_unread,
        ..Reading::default()
    };
    for name in TIMINGS {
        timing
            .get(name)
            .into_iter()
            .for_each(|time| span.set_fact(&format!("image.time.{name}"), time.as_secs_f64()));
    }
    let Some((outline, is_error)) = answer else {
        return reading;
    };
    let unread = read(&outline.capture, |body| {
        if is_error || body.get("error").exists() {
            return reading.error = Some(llm::error_in(body, span.records_content()));
        }
        body.get("id")
            .text()
            .into_iter()
            .for_each(|id| span.set_fact("image.response.id", &*id));
        for (name, key) in [
            ("inference_time_s", "image.time.inference"),
            ("peak_memory_mb", "image.response.peak_memory_mb"),
        ] {
            body.get(name)
                .read::<f64>()
                .filter(|&number| number >= 0.0)
                .into_iter()
                .for_each(|number| span.set_fact(key, number));
        }
    });
    reading.response_unread = outline.inflater.as_ref().err().copied().or(unread);
    reading
}

fn read(capture: &Capture, with: impl FnOnce(&Object<'_>)) -> Option<Unread> {
    let parsed = capture.body().and_then(|body| {
        Object::parse(&json::text_of(&body))
            .map(|body| with(&body))
            .ok_or(MALFORMED)
    });
    parsed.err()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::support::budget::Budget;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn only_long_strings_are_left_out(short in r#"["\\aé]{0,9}"#, size in 1..40usize) {
            let body = |image: &str| serde_json::json!({"a": short, "b": [image, 1], "c": short}).to_string();
            let mut outline = Outline::new(&HeaderMap::new(), &Limits { max_body: 200, budget: Budget::new(200) });
            body(&format!("{short}A").repeat(4097)).as_bytes().chunks(size).for_each(|chunk| outline.push(chunk));
            outline.capture.complete();
            prop_assert_eq!(outline.capture.body().unwrap().into_owned(), body("").into_bytes());
        }
    }
}
