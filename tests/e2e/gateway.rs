//! The example gateway, with its own plugin.

#[path = "../../examples/gateway/src/routing.rs"]
mod routing;

use std::net::SocketAddr;

use bytes::Bytes;
use http::{Request, Response};
use http_body_util::Full;
use serde_json::json;

use crate::support::net::{self, Wire};
use crate::support::{CHAT, Rig, builder, post, repository};

async fn gateway(models: &[String]) -> (Rig, SocketAddr) {
    let rig = Rig::with(|folder| {
        std::fs::write(folder.join("token"), "dummy-token").unwrap();
        builder(&[])
            .plugin(repository("examples/gateway/attempts.wasm"))
            .set("admin.token_file", folder.join("token").display())
    });
    let (app, (listener, address)) = (
        routing::app(&rig.host, models).unwrap(),
        net::listener().await,
    );
    tokio::spawn(axum::serve(listener, app).into_future());
    (rig, address)
}

/// It answers with the `traceparent` that it got, as the answer's id.
async fn replica(status: u16) -> SocketAddr {
    let (listener, address) = net::listener().await;
    tokio::spawn(net::serve(listener, None, move |request| async move {
        let id = (request.headers().get("traceparent")).map(|id| id.to_str().unwrap());
        let body = json!({"id": id, "usage": {"prompt_tokens": 3}}).to_string();
        let answer = Response::builder().status(status);
        answer.body(Full::<Bytes>::from(body)).unwrap()
    }));
    address
}

#[tokio::test(flavor = "multi_thread")]
async fn it_routes_by_model_and_each_attempt_has_a_span() {
    let ((_port, down), busy, well) = (net::closed_port(), replica(503).await, replica(200).await);
    let models = [
        format!("a=http://{down},http://{busy},http://{well}"),
        format!("b=http://{down}"),
    ];
    let (rig, address) = gateway(&models).await;

    assert_eq!(
        net::send(address, post(CHAT, r#"{"model":"a"}"#))
            .await
            .status(),
        200
    );
    let [request, first, second, third] = rig.spans().try_into().unwrap();
    assert_eq!((&*request.name, request.error()), ("chat a", None));
    assert_eq!(
        [
            &request["gateway.attempts"],
            &request["gen_ai.usage.input_tokens"]
        ],
        [3, 3]
    );
    for (attempt, replica, error, resent) in [
        (&first, down, Some("upstream_unreachable"), None),
        (&second, busy, Some("503"), Some(1)),
        (&third, well, None, Some(2)),
    ] {
        assert!(attempt.is_child_of(&request));
        assert_eq!(
            (&*attempt.name, attempt.error()),
            (&*format!("POST {replica}"), error)
        );
        assert_eq!(attempt["http.request.resend_count"].as_i64(), resent);
    }
    let seen_by_replica = request["gen_ai.response.id"].as_str().unwrap();
    assert!(seen_by_replica.contains(third.raw["spanId"].as_str().unwrap()));

    for (model, status, error) in [
        ("b", 502, "upstream_unreachable"),
        ("c", 404, "model_not_found"),
    ] {
        let answer = net::send(address, post(CHAT, json!({"model": model}).to_string())).await;
        assert_eq!(
            (answer.status().as_u16(), rig.spans()[0].error()),
            (status, Some(error))
        );
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn an_attempt_lasts_as_long_as_its_stream() {
    let (listener, upstream) = net::listener().await;
    let (rig, address) = gateway(&[format!("m=http://{upstream}")]).await;
    let (mut client, mut upstream) = Wire::open_stream(address, &listener, "m").await;
    upstream
        .chunk("data: {\"choices\":[{\"delta\":{\"content\":\"a\"}}]}\n\n")
        .await;
    client.read_to("]}\n\n").await;
    drop(upstream);

    let [request, attempt] = rig.spans().try_into().unwrap();
    assert_eq!(
        [request.error(), attempt.error()],
        [Some("incomplete_response"); 2]
    );
    assert!(request["gen_ai.response.time_to_first_chunk"].is_f64());
}

#[tokio::test(flavor = "multi_thread")]
async fn its_router_has_the_settings_routes() {
    let (rig, address) = gateway(&[format!("m=http://{}", replica(200).await)]).await;
    for (token, status, spans) in [("wrong", 401, 2), ("dummy-token", 200, 0)] {
        let change = Request::post("/admin/v2/models/m/trace/setting")
            .header("authorization", format!("Bearer {token}"))
            .body(r#"{"trace_level":["OFF"]}"#.into());
        assert_eq!(net::send(address, change.unwrap()).await.status(), status);
        assert_eq!(
            net::send(address, post(CHAT, r#"{"model":"m"}"#))
                .await
                .status(),
            200
        );
        assert_eq!(rig.spans().len(), spans);
    }
    let metrics = net::metrics(address, "/admin/metrics").await;
    assert_eq!(
        metrics[r#"spanloom_plugin_calls_total{plugin="attempts"}"#],
        1
    );
}
