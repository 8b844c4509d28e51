//! Input that would take far more memory than it has bytes.

use std::net::SocketAddr;

use futures_util::{StreamExt, stream};
use http::Request;
use prost::encoding::{WireType, encode_key, encode_varint};
use serde_json::json;

use crate::support::process::Process;
use crate::support::{Rig, net};

const LIMITS: [&str; 3] = [
    "--set=collect.max_size=8MiB",
    "--set=queue.max_size=8MiB",
    "--set=outputs.otlp-http.max_queue_size=8MiB",
];

fn field(number: u32, bytes: impl AsRef<[u8]>) -> Vec<u8> {
    let mut out = Vec::new();
    encode_key(number, WireType::LengthDelimited, &mut out);
    encode_varint(bytes.as_ref().len() as u64, &mut out);
    [&out, bytes.as_ref()].concat()
}

/// A `ScopeSpans` with one span, which has `more` fields.
fn scope(number: u64, more: &[u8]) -> Vec<u8> {
    let ids = [
        field(1, u128::from(number + 1).to_be_bytes()),
        field(2, [1; 8]),
    ]
    .concat();
    field(2, field(2, [&ids, more].concat()))
}

fn resource(number: u64) -> Vec<u8> {
    let attribute = |key| {
        field(
            1,
            [
                field(1, format!("k8s.label.{key}")),
                field(2, field(1, format!("value-{number}"))),
            ]
            .concat(),
        )
    };
    field(1, (0..40).flat_map(attribute).collect::<Vec<_>>())
}

async fn post(to: SocketAddr, content_type: &str, body: Vec<u8>) -> u16 {
    let request = Request::post("/v1/traces").header("content-type", content_type);
    net::send(to, request.body(body.into()).unwrap())
        .await
        .status()
        .as_u16()
}

#[tokio::test(flavor = "multi_thread")]
async fn collect_stays_within_a_small_multiple_of_its_limits() {
    const PROTOBUF: &str = "application/x-protobuf";
    let (_port, down) = net::closed_port();
    let output = format!("--output=otlp-http=http://{down}");
    let flags = [
        "collect",
        "--http=0",
        "--set=collect.wait=0s",
        "--set=collect.drain_timeout=0s",
        &output,
    ];
    // The first start may have to compile the plugins, which is not under test.
    Process::start(&flags, &[]).wait_for_log("receiving");
    let mut process = Process::start(&[&flags[..], &LIMITS].concat(), &[]);
    let (address, idle) = (
        process.address_after("over HTTP on http://"),
        process.resident_kibibytes(),
    );

    let scopes: Vec<_> = (0..100_000).flat_map(|number| scope(number, &[])).collect();
    let nested = field(9, field(2, field(6, field(1, []).repeat(2 << 20))));
    let in_json = |spans: String| {
        format!(r#"{{"resourceSpans":[{{"scopeSpans":[{{"spans":[{spans}{{}}]}}]}}]}}"#)
    };
    let bombs = [
        (PROTOBUF, field(1, [resource(0), scopes].concat()), 413),
        (
            PROTOBUF,
            field(1, scope(0, &field(11, []).repeat(2 << 20))),
            413,
        ),
        (PROTOBUF, field(1, scope(0, &nested)), 413),
        (PROTOBUF, field(1, []).repeat(2 << 20), 413),
        (
            PROTOBUF,
            field(1, field(2, field(2, []).repeat(1 << 20))),
            400,
        ),
        (
            "application/json",
            in_json(format!(
                r#"{{"events":[{}{{}}]}},"#,
                r#"{"a":1},"#.repeat(500_000)
            ))
            .into(),
            413,
        ),
    ];
    for (content_type, body, status) in &bombs {
        assert_eq!(post(address, content_type, body.clone()).await, *status);
    }
    let at_once = bombs
        .iter()
        .cycle()
        .take(18)
        .map(|(content_type, body, _)| post(address, content_type, body.clone()));
    let statuses: Vec<_> = stream::iter(at_once).buffer_unordered(18).collect().await;
    assert!(!statuses.contains(&200));

    // Each span has a resource of its own, and the output holds on to them all.
    let request = |round: u64| {
        let group = |number| field(1, [resource(number), scope(number, &[])].concat());
        post(
            address,
            PROTOBUF,
            (round * 100..round * 100 + 100).flat_map(group).collect(),
        )
    };
    let statuses: Vec<_> = stream::iter(0..300)
        .map(request)
        .buffer_unordered(8)
        .collect()
        .await;
    assert!(statuses.contains(&200) && statuses.iter().all(|status| [200, 503].contains(status)));
    let grown = process.peak_kibibytes() - idle;
    assert!(grown < 96 << 10, "it grew by {grown} KiB");
}

#[test]
fn open_traces_share_one_budget() {
    let rig = Rig::new(&[("record.max_open_size", "1MiB")]);
    let (tracer, text) = (rig.host.tracer(), "x".repeat(100_000));
    for _ in 0..2 {
        let open: Vec<_> = (0..20).map(|_| tracer.request("request").start()).collect();
        for span in &open {
            span.set_attribute("text", &text);
            span.record_error("late", "there is room for how it ended");
        }
        drop(open);
        let spans = rig.spans();
        let (whole, partial): (Vec<_>, Vec<_>) =
            spans.iter().partition(|span| span["text"].is_string());
        assert_eq!((whole.len(), partial.len()), (8, 12));
        assert!(
            partial
                .iter()
                .all(|span| span["spanloom.partial"] == json!("size") && span.error().is_some())
        );
    }
}
