//! Usage that comes only with a later request counts once, however often it is polled.

use http::Method;
use serde_json::{Value, json};

use super::JSON;
use crate::support::{Rig, answer, post};

/// The input and output tokens of the exchange's span.
fn tokens(
    rig: &Rig,
    method: Method,
    path: &str,
    request: &Value,
    response: impl ToString,
) -> Value {
    let mut request = post(path, request.to_string());
    *request.method_mut() = method;
    let span = rig.exchange(request, answer(200, JSON, response.to_string()));
    assert_eq!(span.error(), None, "{path}");
    json!([
        span["gen_ai.usage.input_tokens"],
        span["gen_ai.usage.output_tokens"]
    ])
}

fn poll(rig: &Rig, path: &str, response: impl ToString) -> Value {
    tokens(rig, Method::GET, path, &Value::Null, response)
}

fn nothing() -> Value {
    json!([null, null])
}

#[test]
fn a_background_response_counts_at_its_first_finished_poll_and_an_ordinary_one_at_none() {
    let rig = Rig::new(&[("metrics.enabled", "true")]);
    let state = |id, background, status, usage: Value| json!({"id": id, "object": "response", "model": "m", "background": background, "status": status, "output": [], "usage": usage});
    let usage = json!({"input_tokens": 700, "output_tokens": 90});
    let request = json!({"model": "m", "input": "a river", "background": true});
    assert_eq!(
        tokens(
            &rig,
            Method::POST,
            "/v1/responses",
            &request,
            state("a", true, "queued", Value::Null)
        ),
        nothing()
    );
    assert_eq!(
        poll(
            &rig,
            "/v1/responses/a",
            state("a", true, "in_progress", Value::Null)
        ),
        nothing()
    );
    let done = state("a", true, "completed", usage.clone());
    assert_eq!(poll(&rig, "/v1/responses/a", &done), json!([700, 90]));
    assert_eq!(poll(&rig, "/v1/responses/a", &done), nothing());
    assert_eq!(
        poll(
            &rig,
            "/v1/responses/b",
            state("b", false, "completed", usage)
        ),
        nothing()
    );

    let samples = crate::support::net::samples(&rig.host.prometheus_metrics());
    let sum = |start: &str| {
        samples
            .iter()
            .filter(|(name, _)| name.starts_with(start))
            .map(|(_, value)| value)
            .sum::<u64>()
    };
    assert_eq!(
        [
            sum("gen_ai_server_request_duration_seconds_count"),
            sum("gen_ai_client_token_usage_sum")
        ],
        [1, 790]
    );
}

#[test]
fn a_batch_counts_once() {
    let rig = Rig::new(&[]);
    let batch = json!({"id": "a", "object": "batch", "endpoint": "/v1/chat/completions", "model": "m", "status": "completed", "usage": {"input_tokens": 800, "output_tokens": 60}});
    assert_eq!(
        [(); 2].map(|()| poll(&rig, "/v1/batches/a", &batch)),
        [json!([800, 60]), nothing()]
    );

    let line = |number: u64| {
        let message = json!({"model": "m", "usage": {"input_tokens": 10, "cache_read_input_tokens": number % 2, "output_tokens": 2}});
        let result = if number % 10 == 9 {
            json!({"type": "expired"})
        } else {
            json!({"type": "succeeded", "message": message})
        };
        format!("{}\n", json!({"custom_id": number, "result": result}))
    };
    let results: String = (0..1000).map(line).collect();
    assert_eq!(
        [(); 2].map(|()| poll(&rig, "/v1/messages/batches/b/results", &results)),
        [json!([9400, 1800]), nothing()]
    );
}
