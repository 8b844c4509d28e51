//! The `OTEL_*` variables, as their specification has them.

use serde_json::json;

use crate::export::one_request;
use crate::support::collector::Collector;
use crate::support::process::Process;
use crate::support::{CHAT, Rig, net, post};

#[tokio::test(flavor = "multi_thread")]
async fn an_invalid_value_gets_a_warning_and_counts_as_unset() {
    let invalid = [
        ("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT", "not a url"),
        ("OTEL_EXPORTER_OTLP_PROTOCOL", "udp"),
        ("OTEL_EXPORTER_OTLP_HEADERS", "dummy-secret"),
        ("OTEL_EXPORTER_OTLP_TRACES_HEADERS", "a b=dummy-secret"),
        ("OTEL_EXPORTER_OTLP_COMPRESSION", "lzma"),
        ("OTEL_EXPORTER_OTLP_TIMEOUT", "10s"),
        ("OTEL_EXPORTER_OTLP_CERTIFICATE", "absent.pem"),
        ("OTEL_EXPORTER_OTLP_CLIENT_KEY", "absent.pem"),
        ("OTEL_RESOURCE_ATTRIBUTES", "team=a,b"),
        ("OTEL_SDK_DISABLED", "yes"),
        ("OTEL_TRACES_EXPORTER", "zipkin"),
        ("OTEL_TRACES_SAMPLER_ARG", "-0.5"),
        ("OTEL_BSP_SCHEDULE_DELAY", "-1"),
        ("OTEL_BSP_MAX_QUEUE_SIZE", "0"),
        ("OTEL_BSP_MAX_EXPORT_BATCH_SIZE", "99999999"),
        ("OTEL_ATTRIBUTE_VALUE_LENGTH_LIMIT", "few"),
    ];
    let collector = Collector::start(&[]).await;
    let url = collector.url();
    let valid = [
        ("OTEL_EXPORTER_OTLP_ENDPOINT", &*url),
        ("OTEL_TRACES_SAMPLER", "TraceIdRatio"),
    ];
    let log = one_request(&[], &[&invalid[..], &valid].concat()).await;
    for (name, _) in invalid {
        assert_eq!(
            log.matches(&format!("] {name} is ignored")).count(),
            1,
            "{name} in\n{log}"
        );
    }
    let [span] = collector.spans().try_into().unwrap();
    assert!(
        span.resource["team"].is_null() && !log.contains("dummy-secret"),
        "{log}"
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn the_credentials_for_an_invalid_endpoint_go_to_no_other() {
    let collector = Collector::start(&[]).await;
    let env = [
        ("OTEL_EXPORTER_OTLP_ENDPOINT", &*collector.url()),
        ("OTEL_EXPORTER_OTLP_HEADERS", "x-key=general"),
        ("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT", "not a url"),
        ("OTEL_EXPORTER_OTLP_TRACES_HEADERS", "x-key=traces"),
    ];
    let log = one_request(&[], &env).await;
    assert!(log.contains("TRACES_HEADERS is ignored"), "{log}");
    assert_eq!(collector.received.lock().requests[0].1["x-key"], "general");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_key_of_another_certificate_is_ignored() {
    let (folder, collector) = (tempfile::tempdir().unwrap(), Collector::start(&[]).await);
    let new = || rcgen::generate_simple_self_signed(["gateway".into()]).unwrap();
    let (certificate, key) = (folder.path().join("a.pem"), folder.path().join("b.key"));
    std::fs::write(&certificate, new().cert.pem()).unwrap();
    std::fs::write(&key, new().signing_key.serialize_pem()).unwrap();
    let env = [
        ("OTEL_EXPORTER_OTLP_ENDPOINT", &*collector.url()),
        (
            "OTEL_EXPORTER_OTLP_CLIENT_CERTIFICATE",
            certificate.to_str().unwrap(),
        ),
        ("OTEL_EXPORTER_OTLP_CLIENT_KEY", key.to_str().unwrap()),
    ];
    let log = one_request(&[], &env).await;
    assert!(
        log.contains("CLIENT_KEY is ignored: it is not the key of"),
        "{log}"
    );
    assert_eq!(collector.spans().len(), 1);
}

#[tokio::test(flavor = "multi_thread")]
async fn variables_that_an_sdk_would_take_do_not_stop_the_export() {
    let collector = Collector::start(&[]).await;
    let env = [
        ("OTEL_EXPORTER_OTLP_ENDPOINT", &*collector.url()),
        ("OTEL_EXPORTER_OTLP_TIMEOUT", "0"),
        ("OTEL_TRACES_SAMPLER", "xray"),
    ];
    let log = one_request(&[], &env).await;
    assert!(
        log.contains("is ignored: it is `xray`") && !log.contains("no answer"),
        "{log}"
    );
    assert_eq!(collector.spans().len(), 1);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_choice_is_read_in_any_case() {
    for (protocol, content_type, header) in [
        ("GRPC", "application/grpc", "grpc-encoding"),
        ("Http/Json", "application/json", "content-encoding"),
    ] {
        let collector = Collector::start(&[]).await;
        let env = [
            ("OTEL_EXPORTER_OTLP_ENDPOINT", &*collector.url()),
            ("OTEL_EXPORTER_OTLP_PROTOCOL", protocol),
            ("OTEL_EXPORTER_OTLP_COMPRESSION", "GZIP"),
        ];
        one_request(&[], &env).await;
        let headers = &collector.received.lock().requests[0].1;
        assert_eq!(
            [&headers["content-type"], &headers[header]],
            [content_type, "gzip"]
        );
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn an_exporter_of_none_leaves_only_the_outputs_that_are_named() {
    let collector = Collector::start(&[]).await;
    let (url, (_port, down)) = (collector.url(), net::closed_port());
    let env = [
        ("OTEL_TRACES_EXPORTER", "None"),
        ("OTEL_EXPORTER_OTLP_ENDPOINT", &*url),
    ];
    for (flags, env, is_written) in [
        (&[][..], &env[..], false),
        (&[], &env[..1], false),
        (&["--output=waterfall=-"], &env, true),
    ] {
        let (mut process, proxy) = Process::proxy(down, flags, env);
        net::send(proxy, post(CHAT, "{}")).await;
        assert_eq!(process.stop().stdout.contains("chat"), is_written);
    }
    assert!(collector.spans().is_empty());
}

#[tokio::test(flavor = "multi_thread")]
async fn the_length_limit_for_spans_comes_before_the_general_one() {
    let collector = Collector::start(&[]).await;
    let env = [
        ("OTEL_EXPORTER_OTLP_ENDPOINT", &*collector.url()),
        ("OTEL_ATTRIBUTE_VALUE_LENGTH_LIMIT", "2"),
        ("OTEL_SPAN_ATTRIBUTE_VALUE_LENGTH_LIMIT", "5"),
    ];
    one_request(&[], &env).await;
    let span = collector.spans().remove(0);
    assert_eq!(
        [&span["url.path"], &span["gen_ai.provider.name"]],
        ["/v1/c", "self_"]
    );
    assert_eq!(span.resource["service.name"], "spanloom");
}

#[test]
fn span_limits_count_characters_and_what_they_leave_out() {
    let limits = [
        "attribute_length",
        "attributes",
        "events",
        "event_attributes",
    ]
    .map(|key| format!("span_limits.{key}"));
    let rig = Rig::new(&limits.each_ref().map(|key| (&**key, "2")));
    let span = rig.host.tracer().request("request").start();
    span.set_attribute("text", "éééé");
    span.set_attribute("list", &["abc", "d"][..]);
    span.set_attribute("third", 3);
    for _ in 0..3 {
        let attributes = [("a", "xyz".into()), ("b", 1000.into()), ("c", true.into())];
        span.add_event_at("event", spanloom::Timestamp::now(), attributes);
    }
    span.end();
    let span = rig.span();
    assert_eq!(
        span.attributes,
        json!({"text": "éé", "list": ["ab", "d"], "spanloom.truncated": true})
    );
    assert_eq!(
        (span.events.len(), &span.events[1].2),
        (2, &json!({"a": "xy", "b": 1000}))
    );
    assert_eq!(
        [
            &span.raw["droppedAttributesCount"],
            &span.raw["droppedEventsCount"]
        ],
        [1, 1]
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn an_endpoint_may_begin_with_grpc() {
    let collector = Collector::start(&[]).await;
    let url = collector.url().replace("http://", "grpc://");
    one_request(&[], &[("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT", &url)]).await;
    one_request(&[&format!("--output=otlp-grpc={url}")], &[]).await;
    assert_eq!(collector.spans().len(), 2);
    let requests = &collector.received.lock().requests;
    assert!(
        requests
            .iter()
            .all(|request| request.1["content-type"] == "application/grpc")
    );
}
