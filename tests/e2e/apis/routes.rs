//! Which paths are read as which API.

use serde_json::json;

use super::{Exchange, rig};
use crate::support::{Rig, answer, builder, post};

#[test]
fn an_applications_own_route_keeps_its_plain_span() {
    let rig = rig();
    let request = json!({"text": "secret", "messages": ["hi"], "prompt": "a", "query": "b"});
    for path in [
        "/reports/generate",
        "/rooms/7/messages",
        "/api/chat",
        "/api/generate",
        "/api/embed",
        "/tasks/completion",
        "/completions",
        "/surveys/1/responses",
        "/embeddings",
        "/search/rerank",
        "/audio/speech",
        "/audio/transcriptions",
        "/model/car/invoke",
    ] {
        for exchange in [
            Exchange::whole(
                path,
                &request,
                &json!({"id": "1", "model": "T", "text": "ok", "results": [1]}),
            ),
            Exchange::new(path, &request, "text/html", "<p>"),
            Exchange::whole(path, &request, &json!({"choices": ["a"], "error": false})),
            Exchange::streamed(path, &request, &[json!({"progress": 1})]),
            Exchange::whole(path, &request, &json!({"error": "no such room"})).with_status(404),
        ] {
            exchange.in_any_form(&rig, |spans| {
                let keys = spans[0].attributes.as_object().unwrap().keys();
                let expected = [
                    "http.request.method",
                    "http.response.status_code",
                    "network.protocol.version",
                    "url.path",
                ];
                let mut keys = Vec::from_iter(keys.filter(|key| !expected.contains(&key.as_str())));
                keys.sort();
                assert_eq!(
                    (&*spans[0].name, keys, spans[0].error()),
                    ("POST", vec![], None),
                    "{path}"
                );
            });
        }
    }
}

#[test]
fn on_a_shared_path_a_failure_is_told_by_its_request() {
    let request = json!({"model": "m", "messages": []});
    let own = [json!({"type": "start"}), json!({"type": "error"})];
    Exchange::streamed("/api/chat", &request, &own).gives(&rig(), "POST", json!({}));
    let refused = Exchange::whole("/openai/deployments/d/embeddings", &json!({}), &json!({}));
    refused
        .with_status(429)
        .gives(&rig(), "embeddings d", json!({"error": "429"}));
    let exchange = Exchange::whole("/api/chat", &request, &json!({"error": "model not found"}));
    exchange
        .with_status(404)
        .gives(&rig(), "chat m", json!({"error": "404"}));
}

#[test]
fn the_known_apis_are_read_without_v1_and_under_azures_paths() {
    let rig = rig();
    let usage = json!({"input_tokens": 5});
    for (path, response, name) in [
        (
            "/completions",
            json!({"choices": [], "usage": usage}),
            "text_completion",
        ),
        (
            "/openai/deployments/d/chat/completions?api-version=1",
            json!({"usage": usage}),
            "chat d",
        ),
        (
            "/openai/responses",
            json!({"object": "response", "status": "completed", "usage": usage}),
            "chat",
        ),
        (
            "/anthropic/messages",
            json!({"type": "message", "usage": usage}),
            "chat",
        ),
    ] {
        Exchange::whole(path, &json!({}), &response).gives(
            &rig,
            name,
            json!({"usage.input_tokens": 5}),
        );
    }
}

#[test]
fn a_path_can_be_mapped_to_an_api_or_to_none() {
    let routes = r#"{ "/ask/{model}" = "chat_completions", "/own/chat/completions" = "none" }"#;
    let rig = Rig::new(&[("http.routes", routes)]);
    let response = json!({"usage": {"prompt_tokens": 5}});
    Exchange::whole("/shop/ask/m", &json!({}), &response).gives(
        &rig,
        "chat m",
        json!({"usage.input_tokens": 5}),
    );
    Exchange::whole("/own/chat/completions", &json!({}), &response).gives(
        &rig,
        "POST",
        json!({"usage.input_tokens": null}),
    );

    for (routes, expected) in [
        (
            r#"{ "/ask" = "chat" }"#,
            r#"http.routes."/ask": there is no API "chat"; use one of chat_completions, "#,
        ),
        (r#"{ ask = "messages" }"#, "give the end of a path"),
    ] {
        let error = builder(&[("http.routes", routes)])
            .output("summary", "-")
            .build()
            .unwrap_err()
            .to_string();
        assert!(error.contains(expected), "{error}");
    }
}

#[test]
fn an_escaped_path_is_read_as_its_server_would_route_it() {
    let rig = rig();
    for (path, name) in [
        ("/v1/chat/%63ompletions", "chat m"),
        ("/v1/%63hat/completions", "chat m"),
        ("/v1%2Fchat%2fcompletions%2F", "chat m"),
        (
            "/v1beta/models/a%2Fb:generateContent",
            "generate_content a/b",
        ),
        (
            "/v1beta/models/a%2541%3AgenerateContent",
            "generate_content a%41",
        ),
    ] {
        let request = if name == "chat m" {
            r#"{"model":"m"}"#
        } else {
            r#"{"contents":[{"parts":[]}]}"#
        };
        let span = rig.exchange(
            post(path, request),
            answer(200, "application/json", r#"{"candidates":[]}"#),
        );
        assert_eq!(
            [&*span.name, span["url.path"].as_str().unwrap()],
            [name, path]
        );
    }
}
