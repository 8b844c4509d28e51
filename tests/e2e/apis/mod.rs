//! Each API gives the right span, however its bytes are split and compressed.

mod cases;
mod chat;
mod clouds;
mod jobs;
mod large;
mod native;
mod readers;
mod routes;

use http::{HeaderMap, Request, Response};
use proptest::prelude::*;
use serde_json::{Value, json};

use crate::recordings::encode;
use crate::support::spans::Span;
use crate::support::{Rig, answer, events, seeded};

const JSON: &str = "application/json";
const EVENTS: &str = "text/event-stream";

#[derive(Clone)]
struct Exchange {
    request: Request<Vec<u8>>,
    response: Response<Vec<u8>>,
}

fn rig() -> Rig {
    Rig::new(&[("record.content", "true")])
}

impl Exchange {
    fn new(path: &str, request: &Value, content_type: &str, response: impl Into<Vec<u8>>) -> Self {
        Self {
            request: Request::post(path)
                .body(request.to_string().into())
                .unwrap(),
            response: answer(200, content_type, response).map(|chunks| chunks.concat()),
        }
    }

    fn whole(path: &str, request: &Value, response: &Value) -> Self {
        Self::new(path, request, JSON, response.to_string())
    }

    fn streamed(path: &str, request: &Value, response: &[Value]) -> Self {
        Self::new(path, request, EVENTS, events(response))
    }

    fn with_status(mut self, status: u16) -> Self {
        *self.response.status_mut() = status.try_into().unwrap();
        self
    }

    fn with_header(mut self, name: &'static str, value: &str) -> Self {
        self.response
            .headers_mut()
            .insert(name, value.parse().unwrap());
        self
    }

    /// Calls `check` with the spans of each of several ways to send it.
    fn in_any_form(&self, rig: &Rig, check: impl Fn(&[Span])) {
        let packed = |headers: &mut HeaderMap, body: &mut Vec<u8>, choice| {
            headers.remove("content-length");
            if !headers.contains_key("content-encoding") && !body.starts_with(b"--") {
                let (bytes, name) = encode(body, choice);
                headers.insert("content-encoding", name.parse().unwrap());
                *body = bytes;
            }
        };
        let test = |(size, encoding): (usize, u8)| {
            let (mut head, mut body) = self.request.clone().into_parts();
            packed(&mut head.headers, &mut body, encoding);
            let request = Request::from_parts(head, body.into());
            let (mut head, mut body) = self.response.clone().into_parts();
            packed(&mut head.headers, &mut body, encoding);
            rig.pass(
                request,
                Response::from_parts(head, body.chunks(size).map(Vec::from).collect()),
            );
            check(&rig.spans());
            Ok(())
        };
        test((usize::MAX, 9)).unwrap();
        seeded(12)
            .run(&(prop_oneof![1..4usize, 1..200usize], 0..8u8), test)
            .unwrap();
    }

    /// `expected` has attributes, without `gen_ai.`. Null is one that is absent, and `output` is the
    /// parts of each output message.
    #[track_caller]
    fn gives(&self, rig: &Rig, name: &str, expected: Value) {
        self.in_any_form(rig, |spans| {
            let span = &spans[0];
            let found = |key: &String| match &**key {
                "error" => json!(span.error()),
                "output" | "input" => {
                    let messages = span.json(&format!("gen_ai.{key}.messages"));
                    messages
                        .as_array()
                        .into_iter()
                        .flatten()
                        .map(|message| message["parts"].clone())
                        .collect()
                }
                key if key.starts_with("spanloom.") => span[key].clone(),
                key => span[&format!("gen_ai.{key}")].clone(),
            };
            let mut expected = expected.clone();
            expected
                .as_object_mut()
                .unwrap()
                .entry("error")
                .or_insert(Value::Null);
            let found: Value = (expected.as_object().unwrap().keys())
                .map(|key| (key.clone(), found(key)))
                .collect();
            assert_eq!(
                (&*span.name, found),
                (name, expected),
                "{}",
                self.request.uri()
            );
        });
    }
}

/// The parts of a message that has only this text.
fn text(content: &str) -> Value {
    json!([{"type": "text", "content": content}])
}
