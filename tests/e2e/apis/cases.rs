//! The exchanges in `tests/fixtures`: the cases with what each must give, and the recordings.

use base64::prelude::{BASE64_STANDARD, Engine};
use http::{HeaderMap, Request, Response};
use http_body_util::Full;
use serde_json::{Value, json};

use super::{Exchange, rig};
use crate::support::spans::Span;
use crate::support::{Rig, eventually, files_under, net};

fn load(folder: &str) -> Vec<(Value, Exchange)> {
    let read = |file| {
        let case: Value = serde_json::from_slice(&std::fs::read(file).unwrap()).unwrap();
        let (asked, answered) = (&case["request"], &case["response"]);
        let mut request = Request::post(asked["path"].as_str().unwrap())
            .body(bytes(asked, "body"))
            .unwrap();
        let mut response = Response::new(bytes(answered, "chunks"));
        (*request.headers_mut(), *response.headers_mut()) = (headers(asked), headers(answered));
        let status = answered["status"].as_u64().unwrap_or(200) as u16;
        (
            case.clone(),
            Exchange { request, response }.with_status(status),
        )
    };
    files_under(folder).into_iter().map(read).collect()
}

fn bytes(message: &Value, key: &str) -> Vec<u8> {
    let pieces = |value: &Value| {
        value
            .as_array()
            .cloned()
            .unwrap_or_else(|| vec![value.clone()])
    };
    let text = |piece: &Value| piece.as_str().or(piece["text"].as_str()).map(String::from);
    let plain = pieces(&message[key])
        .into_iter()
        .filter_map(|piece| text(&piece))
        .flat_map(String::into_bytes);
    let binary = pieces(&message[format!("{key}_base64")])
        .into_iter()
        .filter_map(|piece| text(&piece));
    plain
        .chain(binary.flat_map(|piece| BASE64_STANDARD.decode(piece).unwrap()))
        .collect()
}

/// A case has an object of them, and a recording a list of pairs.
fn headers(message: &Value) -> HeaderMap {
    let members = message["headers"]
        .as_object()
        .into_iter()
        .flatten()
        .map(|member| json!(member));
    let pairs = members.chain(message["headers"].as_array().cloned().unwrap_or_default());
    pairs
        .map(|pair| {
            (
                pair[0].as_str().unwrap().parse().unwrap(),
                pair[1].as_str().unwrap().parse().unwrap(),
            )
        })
        .collect()
}

fn check(case: &Value, span: &Span) {
    let (about, expected) = (&case["about"], &case["expect"]);
    assert!(
        expected["name"].is_null() || expected["name"] == span.name,
        "{about}: {}",
        span.name
    );
    assert_eq!(expected["failed"], span.error().is_some(), "{about}");
    for (key, value) in expected["attributes"].as_object().unwrap() {
        if let Some(amount) = value
            .as_f64()
            .filter(|_| key.ends_with(".cost") || key.ends_with("_seconds"))
        {
            let found = span[key].as_f64().unwrap_or(f64::NAN);
            assert!((found - amount).abs() < 1e-9, "{about}: {found}");
        } else if key.ends_with(".messages") {
            // A call without an id may leave it out, or give null.
            let found = span[key].as_str().unwrap().replace("\"id\":null,", "");
            assert_eq!(
                found.parse::<Value>().unwrap(),
                value.as_str().unwrap().parse::<Value>().unwrap(),
                "{about}"
            );
        } else {
            assert_eq!(&span[key], value, "{about}: {key}");
        }
    }
}

#[test]
fn each_case_gives_its_span() {
    let (rig, mut checked) = (rig(), 0);
    for (case, exchange) in load("tests/fixtures/cases/wire") {
        if case["command"].is_null() && case["expect"]["upstream_headers"].is_null() {
            exchange.in_any_form(&rig, |spans| check(&case, &spans[0]));
            checked += 1;
        }
    }
    assert_eq!(checked, 25);
}

#[test]
fn each_case_of_cost_is_priced_in_full() {
    let cases = load("tests/fixtures/cases/cost");
    assert_eq!(cases.len(), 10);
    for (case, exchange) in cases {
        let flags = case["flags"].as_array().into_iter().flatten();
        let settings = Vec::from_iter(flags.filter_map(|flag| flag.as_str()?.split_once('=')));
        exchange.in_any_form(&Rig::new(&settings), |spans| check(&case, &spans[0]));
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn each_case_of_collect_and_of_trace_context_holds() {
    let rig = Rig::new(&[("collect.wait", "0s")]);
    let (collector, ..) = crate::collect::start(&rig.host).await;
    let (listener, upstream) = net::listener().await;
    tokio::spawn(net::serve(listener, None, |request| async move {
        let mut response = Response::new(Full::<bytes::Bytes>::default());
        for name in ["traceparent", "tracestate"] {
            response.headers_mut().extend(
                request
                    .headers()
                    .get(name)
                    .map(|value| (name.parse().unwrap(), value.clone()))
                    as Option<(http::HeaderName, _)>,
            );
        }
        response
    }));
    let other = Rig::new(&[]);
    let proxy = other.proxy(&format!("http://{upstream}")).await;
    let mut checked = 0;
    for (case, exchange) in load("tests/fixtures/cases/wire") {
        let request = exchange.request.map(Full::from);
        if case["command"] == "collect" {
            assert_eq!(net::send(collector, request).await.status(), 200);
            let mut names = Vec::new();
            eventually("the spans come", || {
                names.extend(rig.spans().into_iter().map(|span| span.name));
                names.len() == 2
            });
            assert_eq!(json!(names), case["expect"]["spans"]);
            checked += 1;
        } else if case["expect"]["upstream_headers"] == json!({"tracestate": null}) {
            let echo = net::send(proxy, request).await;
            assert!(
                echo.headers().contains_key("traceparent")
                    && !echo.headers().contains_key("tracestate")
            );
            checked += 1;
        }
    }
    assert_eq!(checked, 4);
}

/// The snapshots have what that span is.
#[test]
fn each_recording_of_vllm_and_ollama_gives_one_span_in_any_form() {
    let rig = rig();
    for folder in ["tests/fixtures/vllm/exchanges", "tests/fixtures/ollama"] {
        for (_, exchange) in load(folder) {
            let first = std::cell::OnceCell::new();
            exchange.in_any_form(&rig, |spans| {
                let mut attributes = spans[0].attributes.as_object().unwrap().clone();
                let is_measured = |key: &str| {
                    [
                        "e2e",
                        "time_in_wait",
                        "time_to_first",
                        "longest_gap",
                        "per_output",
                    ]
                    .iter()
                    .any(|part| key.contains(part))
                };
                // A replay is a further turn or a new conversation.
                attributes.retain(|key, _| !is_measured(key) && !key.starts_with("conversation."));
                assert!(attributes.contains_key("gen_ai.operation.name"));
                assert_eq!(first.get_or_init(|| attributes.clone()), &attributes);
            });
        }
    }
}
