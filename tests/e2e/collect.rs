//! `spanloom collect`. The real-server suite has the official SDK as its client.

use std::net::SocketAddr;
use std::sync::Arc;

use http::{Request, Version};
use opentelemetry_proto::tonic::collector::trace::v1::{
    ExportTraceServiceRequest, ExportTraceServiceResponse,
};
use opentelemetry_proto::tonic::trace::v1 as proto;
use prost::Message;
use serde_json::{Value, json};
use spanloom::Host;
use spanloom::collect::Collector;

use crate::recordings::encode;
use crate::support::spans::{self, Span};
use crate::support::{
    PATIENCE, PROBE, Rig, TRACE_ID, builder, chat, collector, eventually, net, repository,
};

const QUICK: [(&str, &str); 2] = [("collect.wait", "0s"), ("collect.max_wait", "0s")];

pub(crate) async fn start(
    host: &Host,
) -> (SocketAddr, Arc<Collector>, tokio::task::JoinHandle<()>) {
    let ((listener, address), collector) = (
        net::listener().await,
        Arc::new(Collector::new(host).unwrap()),
    );
    let own = collector.clone();
    (
        address,
        collector,
        tokio::spawn(async move { own.serve(listener, std::future::pending()).await.unwrap() }),
    )
}

/// Sends bodies one after another, stops the collector, and returns what came out.
pub(crate) async fn collected(rig: &Rig, bodies: &[Value]) -> Vec<Span> {
    let (address, collector, serving) = start(&rig.host).await;
    for body in bodies {
        assert_eq!(send(address, body).await, 200);
    }
    serving.abort();
    drop(serving.await);
    Arc::into_inner(collector).unwrap().drain().await;
    rig.spans()
}

pub(crate) async fn send(to: SocketAddr, body: &Value) -> u16 {
    let request = Request::post("/v1/traces").header("content-type", "application/json");
    net::send(to, request.body(body.to_string().into()).unwrap())
        .await
        .status()
        .as_u16()
}

pub(crate) fn body(service: &str, spans: &[Value]) -> Value {
    let resource =
        json!({"attributes": [{"key": "service.name", "value": {"stringValue": service}}]});
    json!({"resourceSpans": [{"resource": resource, "scopeSpans": [{"scope": {"name": "s", "attributes": []}, "spans": spans}]}]})
}

pub(crate) fn span(id: u64, parent: u64, name: &str, attributes: Value) -> Value {
    let any = |value: &Value| match value {
        Value::String(text) => json!({"stringValue": text}),
        Value::Number(number) if number.is_i64() => json!({"intValue": number}),
        Value::Number(number) => json!({"doubleValue": number}),
        any => any.clone(),
    };
    let attributes: Vec<_> = attributes
        .as_object()
        .unwrap()
        .iter()
        .map(|(key, value)| json!({"key": key, "value": any(value)}))
        .collect();
    json!({
        "traceId": TRACE_ID, "spanId": format!("{id:016x}"), "parentSpanId": format!("{parent:016x}"), "name": name, "kind": 1,
        "startTimeUnixNano": (1000 + id).to_string(), "endTimeUnixNano": (2000 - id).to_string(), "attributes": attributes,
    })
}

#[tokio::test(flavor = "multi_thread")]
async fn real_triton_bodies_pass_through_whole() {
    let rig = Rig::new(&[]);
    for name in [
        "ensemble",
        "model_error",
        "single_grpc",
        "single_http",
        "traceparent",
    ] {
        let file = std::fs::read(repository(&format!(
            "tests/fixtures/triton/otlp/{name}.json"
        )))
        .unwrap();
        let sent: Value = serde_json::from_slice(&file).unwrap();
        let essence = |mut spans: Vec<Span>| {
            spans.sort_by_key(|span| span.start);
            let ids = |span: &Span| ["traceId", "spanId", "kind"].map(|key| span.raw[key].clone());
            let parent = |span: &Span| {
                span.raw["parentSpanId"]
                    .as_str()
                    .unwrap_or_default()
                    .trim_start_matches('0')
                    .to_owned()
            };
            for span in &mut spans {
                let attributes = span.attributes.as_object_mut().unwrap();
                attributes.retain(|key, _| !key.starts_with("triton.duration."));
            }
            spans
                .iter()
                .map(|s| {
                    json!([
                        s.name,
                        s.start,
                        s.end,
                        s.attributes,
                        s.events,
                        s.resource,
                        ids(s),
                        parent(s)
                    ])
                })
                .collect::<Vec<_>>()
        };
        assert_eq!(
            essence(collected(&rig, std::slice::from_ref(&sent)).await),
            essence(spans::from_request(&sent)),
            "{name}"
        );
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn every_part_of_a_span_survives_and_each_resource_stays_its_own() {
    let pairs = json!([
        {"key": "nan", "value": {"doubleValue": "NaN"}}, {"key": "bytes", "value": {"bytesValue": "/w=="}},
        {"key": "map", "value": {"kvlistValue": {"values": [{"key": "k", "value": {"boolValue": true}}]}}},
        {"key": "gen_ai.system", "value": {"stringValue": "left alone"}},
    ]);
    let whole = json!({"resourceSpans": [{
        "resource": {"attributes": pairs, "droppedAttributesCount": 1}, "schemaUrl": "r",
        "scopeSpans": [{"scope": {"name": "s", "version": "1", "attributes": pairs}, "schemaUrl": "s", "spans": [{
            "traceId": TRACE_ID, "spanId": "0000000000000001", "parentSpanId": "00000000000000ff", "traceState": "a=1", "flags": 0x301,
            "name": "n", "kind": 4, "startTimeUnixNano": "1", "endTimeUnixNano": "2", "attributes": pairs, "droppedAttributesCount": 2,
            "events": [{"timeUnixNano": "1", "name": "e", "attributes": pairs}], "droppedEventsCount": 3,
            "links": [{"traceId": TRACE_ID, "spanId": "0000000000000009", "traceState": "b=2", "flags": 1, "attributes": pairs}],
            "droppedLinksCount": 4, "status": {"code": 2, "message": "m"},
        }]}],
    }]});
    let rig = Rig::new(&[]);
    collected(&rig, std::slice::from_ref(&whole)).await;
    assert_eq!(
        serde_json::from_str::<Value>(&rig.file("spans.jsonl")).unwrap(),
        whole
    );

    let next = collector::Collector::start(&[]).await;
    let rig = Rig::with(|_| builder(&[]).output("otlp-grpc", next.url()));
    let bodies = [
        body(
            "b",
            &[span(2, 1, "child", json!({"empty": {"arrayValue": {}}}))],
        ),
        body("a", &[span(1, 0, "root", json!({}))]),
    ];
    assert_eq!(collected(&rig, &bodies).await[1]["empty"], json!([]));
    let services: Value = next
        .spans()
        .iter()
        .map(|span| json!([span.name, span.resource["service.name"]]))
        .collect();
    assert_eq!(
        (services, rig.file("spans.jsonl").lines().count()),
        (json!([["root", "a"], ["child", "b"]]), 1)
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn an_engine_under_a_proxy_learns_its_model_and_leaves_the_usage_to_it() {
    let outer = json!({"gen_ai.operation.name": "chat", "gen_ai.request.model": "m", "gen_ai.usage.input_tokens": 5});
    let inner = json!({
        "gen_ai.usage.prompt_tokens": 5, "gen_ai.request.top_k": 40, "gen_ai.request.n": 1, "gen_ai.request.max_tokens": -1,
        "gen_ai.request.seed": -1, "gen_ai.response.finish_reasons": "[\"stop\"]", "gen_ai.input.messages": "SECRET",
        "spanloom.fact.llm.request.model": "report",
    });
    let rig = Rig::new(&[]);
    let bodies = [
        body("engine", &[span(2, 1, "llm_request", inner.clone())]),
        body("proxy", &[span(1, 0, "chat m", outer)]),
    ];
    let engine = collected(&rig, &bodies).await.remove(1);
    let expected = json!({
        "operation.name": "chat", "provider.name": "tensorrt_llm", "request.model": "report", "request.top_k": 40.0,
        "request.seed": -1, "response.finish_reasons": ["stop"], "input.messages": "SECRET",
    });
    assert_eq!(
        (engine.under("gen_ai."), engine.under("spanloom.")),
        (expected, json!({}))
    );
    let once = rig.file("spans.jsonl");
    collected(&rig, &[serde_json::from_str(&once).unwrap()]).await;
    assert_eq!(rig.file("spans.jsonl"), once.repeat(2));

    // Content that arrives under a known key is sensitive.
    let rig = Rig::with(|_| builder(&[]).plugin(PROBE));
    let seen = collected(&rig, &[body("engine", &[span(2, 0, "x", inner)])]).await[0]["probe.seen"]
        .to_string();
    assert!(
        seen.contains("gen_ai.request.top_k") && !seen.contains("SECRET"),
        "{seen}"
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn a_late_span_is_passed_on_and_nothing_is_summed_from_it() {
    let rig = Rig::new(&QUICK);
    let (address, ..) = start(&rig.host).await;
    let stage = |id, name| {
        span(
            id,
            1,
            name,
            json!({"spanloom.fact.stage.module": "diffusion"}),
        )
    };
    let root = span(1, 0, " Req 1", json!({"module": "sglang::diffusion"}));
    for (spans, delivered) in [
        (&[stage(2, "TextEncodingStage")][..], 1),
        (&[stage(3, "DecodingStage"), root], 2),
    ] {
        assert_eq!(send(address, &body("a", spans)).await, 200);
        eventually("it goes on by itself", || {
            rig.host.stats().outputs[0].delivered == delivered
        });
    }
    let [early, root, late] = rig.spans().try_into().unwrap();
    assert_eq!([&early.name, &late.name], ["text_encoding", "decoding"]);
    assert_eq!(
        root.under("diffusion."),
        json!({"request": true, "partial": true})
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn when_it_is_full_exporters_are_told_to_retry_and_nothing_is_lost() {
    for kind in ["otlp-grpc", "otlp-http"] {
        let (port, next) = net::closed_port();
        let limits = [
            ("collect.max_size", "30KB"),
            ("collect.wait", "0s"),
            ("outputs.otlp-http.max_queue_traces", "5"),
        ];
        let middle = builder(&limits)
            .output("otlp-http", format!("http://{next}"))
            .build()
            .unwrap();
        let (address, ..) = start(&middle).await;
        let key = |key| format!("outputs.{kind}.{key}");
        let first = builder(&[])
            .output(kind, format!("http://{address}"))
            .set(&key("max_batch_spans"), 10)
            .set(&key("gzip"), true);
        let first = first.build().unwrap();
        (0..100).for_each(|_| chat(&first, "m"));
        eventually("it is refused", || first.stats().outputs[0].retries > 0);

        let last = collector::Collector::on(port.listen(8).unwrap(), None);
        first.flush(PATIENCE).unwrap();
        eventually("all arrive", || last.received.lock().spans.len() == 100);
        assert!(
            [first, middle]
                .iter()
                .all(|host| host.stats().outputs[0].dropped.is_empty()
                    && host.stats().dropped.is_empty())
        );
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn bad_requests_get_a_4xx_that_says_why() {
    let rig = Rig::new(&[("collect.max_request_size", "100KB")]);
    let (address, ..) = start(&rig.host).await;
    let (json, protobuf) = ("application/json", "application/x-protobuf");
    let plain = |text: &str| (text.as_bytes().to_vec(), "identity");
    let cut = (encode(b"{}", 0).0[..14].to_vec(), "gzip");
    for (path, content_type, (bytes, encoding), status, why) in [
        ("/v1/traces", json, plain("{}"), 200, "{}"),
        ("/v1/traces", json, plain("{"), 400, "EOF while parsing"),
        (
            "/v1/traces",
            json,
            plain(&"[".repeat(50_000)),
            400,
            "recursion limit",
        ),
        (
            "/v1/traces",
            json,
            plain(&body("a", &[json!({"name": "no ids"})]).to_string()),
            400,
            "needs a trace id",
        ),
        (
            "/v1/traces",
            protobuf,
            plain("\x0a\x05ab"),
            400,
            "is not an OTLP request",
        ),
        (
            "/v1/traces",
            json,
            plain(r#"{"resourceLogs":[]}"#),
            400,
            "it is OTLP logs",
        ),
        (
            "/v1/traces",
            json,
            plain(r#"{"data":[{"traceID":"a"}]}"#),
            400,
            "it is Jaeger's JSON",
        ),
        (
            "/v1/traces",
            json,
            plain(r#"{"resourceSpans":[{"spans":[{"spanId":"a"}]}]}"#),
            400,
            "its spans are not under",
        ),
        (
            "/v1/traces",
            protobuf,
            plain(r#"{"resourceSpans":[]}"#),
            400,
            "it is OTLP/JSON",
        ),
        (
            "/v1/traces",
            protobuf,
            plain("\x12\x01a"),
            400,
            "no `resource_spans`",
        ),
        ("/v1/traces", json, cut, 400, "cannot be decompressed"),
        (
            "/v1/traces",
            json,
            plain(&" ".repeat(100_001)),
            413,
            "collect.max_request_size",
        ),
        (
            "/v1/traces",
            json,
            encode(&vec![b' '; 5_000_000], 0),
            413,
            "collect.max_request_size",
        ),
        ("/v1/traces", json, (vec![], "compress"), 415, "gzip"),
        (
            "/v1/traces",
            "text/plain",
            plain("{}"),
            415,
            "application/json",
        ),
        (
            "/v1/metrics",
            json,
            plain("{}"),
            404,
            "collect.other_signals",
        ),
        ("/v1/spans", json, plain("{}"), 404, "/v1/traces"),
    ] {
        let request = Request::post(path)
            .header("content-type", content_type)
            .header("content-encoding", encoding);
        let answer = net::send(address, request.body(bytes.into()).unwrap()).await;
        let text = String::from_utf8_lossy(answer.body());
        assert!(
            answer.status() == status && text.contains(why),
            "{} {text}",
            answer.status()
        );
    }
    assert!(rig.spans().is_empty());
}

#[tokio::test]
async fn it_refuses_to_export_to_itself() {
    let (listener, address) = net::listener().await;
    let host = builder(&[])
        .output("otlp-grpc", format!("http://localhost:{}", address.port()))
        .build()
        .unwrap();
    let error = Collector::new(&host)
        .unwrap()
        .serve(listener, async {})
        .await
        .unwrap_err();
    assert!(
        error
            .to_string()
            .starts_with("output otlp-grpc: it exports to this collector itself"),
        "{error}"
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn another_tracers_error_text_needs_the_grant_of_content() {
    let mut failed = span(
        1,
        0,
        "x",
        json!({"spanloom.fact.llm.request.model": "report"}),
    );
    let text = |key| json!({"key": key, "value": {"stringValue": "ValueError: SECRET"}});
    failed["status"] = json!({"code": 2, "message": "ValueError: SECRET"});
    failed["events"] = json!([{"name": "exception", "attributes": [text("exception.message"), text("exception.stacktrace")]}]);
    for (granted, times_seen) in [("false", 0), ("true", 3)] {
        let rig = Rig::with(|_| builder(&[("plugins.probe.content", granted)]).plugin(PROBE));
        let span = collected(&rig, &[body("a", &[failed.clone()])])
            .await
            .remove(0);
        assert_eq!(
            span["probe.seen"].to_string().matches("SECRET").count(),
            times_seen
        );
        assert_eq!(span.raw["status"], failed["status"]);
    }
}

/// A request in protobuf with a span of each of these ids, of which 0 is not valid.
fn with_ids(ids: &[u8]) -> ExportTraceServiceRequest {
    let span = |&id: &u8| proto::Span {
        trace_id: vec![id; 16],
        span_id: vec![id; 8],
        ..Default::default()
    };
    let spans = ids.iter().map(span).collect();
    let scope_spans = vec![proto::ScopeSpans {
        spans,
        ..Default::default()
    }];
    let resource_spans = vec![proto::ResourceSpans {
        scope_spans,
        ..Default::default()
    }];
    ExportTraceServiceRequest { resource_spans }
}

/// Returns the gRPC status, and the message if there is one.
async fn export(to: SocketAddr, grpc: bool, encoding: &str, bytes: &[u8]) -> (String, Vec<u8>) {
    let request = match grpc {
        true => Request::post("/opentelemetry.proto.collector.trace.v1.TraceService/Export")
            .version(Version::HTTP_2)
            .header("content-type", "application/grpc")
            .header("grpc-encoding", encoding)
            .body([&[1][..], &(bytes.len() as u32).to_be_bytes(), bytes].concat()),
        false => Request::post("/v1/traces")
            .header("content-type", "application/x-protobuf")
            .header("content-encoding", encoding)
            .body(bytes.into()),
    };
    let response = net::send(to, request.unwrap().map(Into::into)).await;
    let headers = response.extensions().get().unwrap_or(response.headers());
    match headers.get("grpc-status") {
        Some(status) => (
            status.to_str().unwrap().into(),
            response.body().get(5..).unwrap_or_default().into(),
        ),
        None => (response.status().as_str().into(), response.body().to_vec()),
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_bad_id_costs_its_own_span_in_each_protocol_and_zstd_is_read() {
    let rig = Rig::new(&QUICK);
    let (address, ..) = start(&rig.host).await;
    let packed = zstd::encode_all(&*with_ids(&[1, 0, 2]).encode_to_vec(), 3).unwrap();
    for (grpc, success) in [(true, "0"), (false, "200")] {
        let (status, message) = export(address, grpc, "zstd", &packed).await;
        let partial = ExportTraceServiceResponse::decode(&*message)
            .unwrap()
            .partial_success
            .unwrap();
        assert_eq!((&*status, partial.rejected_spans), (success, 1));
        assert!(partial.error_message.contains("trace id"));
    }
    let mut bad = span(2, 0, "bad", json!({}));
    bad["traceId"] = "?".into();
    let request = Request::post("/v1/traces").header("content-type", "application/json");
    let request = request.body(
        body("a", &[bad, span(1, 0, "good", json!({}))])
            .to_string()
            .into(),
    );
    let response: Value =
        serde_json::from_slice(net::send(address, request.unwrap()).await.body()).unwrap();
    assert_eq!(response["partialSuccess"]["rejectedSpans"], "1");

    eventually("they go on", || {
        rig.host.stats().collect.gathering_spans == 0
    });
    eventually("they are queued", || {
        rig.host.stats().collect.used_bytes == 0
    });
    let counted = rig.host.stats().collect;
    assert_eq!(
        (
            counted.accepted_spans,
            counted.rejected_spans,
            rig.spans().len()
        ),
        (5, 3, 5)
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn a_request_that_is_too_large_gets_resource_exhausted() {
    let rig = Rig::new(&[
        ("collect.max_request_size", "100KB"),
        ("collect.max_size", "100KB"),
    ]);
    let (address, ..) = start(&rig.host).await;
    let bomb = zstd::encode_all(&*vec![0; 50 << 20], 1).unwrap();
    for (encoding, bytes) in [
        ("identity", vec![0; 100_001]),
        ("zstd", bomb),
        ("identity", with_ids(&[1; 1000]).encode_to_vec()),
    ] {
        assert_eq!(export(address, true, encoding, &bytes).await.0, "8");
    }
    assert_eq!(export(address, true, "snappy", b"x").await.0, "12");
    assert_eq!(
        rig.host.stats().collect.refused,
        [("too_large", 3), ("unsupported", 1)].into()
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn a_sender_that_writes_before_it_reads_is_told_that_its_request_is_too_large() {
    let rig = Rig::new(&QUICK);
    let (address, _collector, _serving) = start(&rig.host).await;
    let mut sender = net::Wire::connect(address).await;
    let header = "content-type: application/json\r\n";
    sender
        .post("/v1/traces", header, &" ".repeat(40 << 20))
        .await;
    let answer = sender.read_to("collect.max_request_size").await;
    assert!(answer.starts_with("HTTP/1.1 413"), "{answer}");
}

#[tokio::test(flavor = "multi_thread")]
async fn genai_without_content_takes_error_text_from_collected_spans() {
    let rig = Rig::new(&[("plugins.genai.config.content", "false")]);
    let attributes = json!({"gen_ai.operation.name": "chat", "error.type": "ValueError"});
    let (mut bare, mut told) = (
        span(1, 0, "chat", attributes),
        span(2, 1, "call", json!({})),
    );
    let message = json!({"key": "exception.message", "value": {"stringValue": "my prompt"}});
    told["events"] = json!([{"name": "exception", "attributes": [message]}]);
    for span in [&mut bare, &mut told] {
        span["status"] = json!({"code": 2, "message": "ValueError: my prompt"});
    }
    let spans = collected(&rig, &[body("engine", &[bare, told])]).await;
    let all = format!("{spans:?}");
    assert!(spans.len() == 2 && !all.contains("my prompt"), "{all}");
}
