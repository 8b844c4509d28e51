//! The layer in a real axum application.

use axum::routing::post as on_post;
use axum::{Extension, Router};
use http::StatusCode;
use http_body_util::BodyExt;
use spanloom::http::TraceLayer;
use spanloom::llm::Operation;
use spanloom::{SpanHandle, SpanKind};
use tower::ServiceExt;

use crate::support::{CHAT, Rig, post};

#[tokio::test]
async fn a_handler_records_under_the_requests_span_and_usage_stands_once() {
    async fn chat(Extension(span): Extension<SpanHandle>, _body: String) -> &'static str {
        span.llm_request(Operation::Chat).model("routed");
        let attempt = span.child("attempt").kind(SpanKind::Client).start();
        attempt.llm_request(Operation::Chat).model("replica");
        attempt.llm_usage().input_tokens(3);
        r#"{"usage":{"prompt_tokens":3}}"#
    }
    let rig = Rig::new(&[]);
    let app = Router::new()
        .route(CHAT, on_post(chat))
        .layer(TraceLayer::new(&rig.host));
    app.oneshot(post(CHAT, r#"{"model":"alias"}"#))
        .await
        .unwrap()
        .collect()
        .await
        .unwrap();

    let [request, attempt] = rig.spans().try_into().unwrap();
    assert_eq!(
        [&request.name, &attempt.name],
        ["chat routed", "chat replica"]
    );
    assert!(attempt.is_child_of(&request));
    assert_eq!(
        [&request, &attempt].map(|span| span["gen_ai.usage.input_tokens"].as_i64()),
        [Some(3), None]
    );
}

#[tokio::test]
async fn chat_is_known_under_any_prefix_and_inside_a_nested_router() {
    let rig = Rig::new(&[]);
    let routes = Router::new()
        .fallback(async |_body: String| "{}")
        .layer(TraceLayer::new(&rig.host));
    let app = Router::new()
        .nest("/v1", routes.clone())
        .nest("/openai", routes);
    for (path, name) in [
        (CHAT, "chat m"),
        (
            "/openai/deployments/d/chat/completions?api-version=1",
            "chat m",
        ),
        ("/v1/threads/1/messages", "POST"),
    ] {
        let answer = app.clone().oneshot(post(path, r#"{"model":"m"}"#)).await;
        answer.unwrap().collect().await.unwrap();
        assert_eq!(rig.span().name, name);
    }
}

#[tokio::test]
async fn a_handlers_own_error_is_the_one_that_stands() {
    async fn chat(Extension(span): Extension<SpanHandle>) -> StatusCode {
        span.record_error("no_replica", "every replica is draining");
        StatusCode::SERVICE_UNAVAILABLE
    }
    let rig = Rig::new(&[]);
    let app = Router::new()
        .route(CHAT, on_post(chat))
        .layer(TraceLayer::new(&rig.host));
    app.oneshot(post(CHAT, "{}")).await.unwrap();
    assert_eq!(rig.span().error(), Some("no_replica"));
}

#[tokio::test]
async fn a_service_that_fails_fails_its_span() {
    use tower::Layer;
    let rig = Rig::new(&[]);
    let service = tower::service_fn(async |_| Err::<http::Response<axum::body::Body>, _>("broken"));
    let result = TraceLayer::new(&rig.host)
        .layer(service)
        .oneshot(post("/other", ""))
        .await;
    assert_eq!(
        (result.unwrap_err(), rig.span().error()),
        ("broken", Some("service_error"))
    );
}
