//! Metrics over every request, sampled or not. The real-server suite has Prometheus and Rotel read them.

use std::io::Read;
use std::sync::Arc;

use bytes::Bytes;
use http::Response;
use http_body_util::{BodyExt, Full};
use opentelemetry_proto::tonic::collector::metrics::v1::ExportMetricsServiceRequest;
use opentelemetry_proto::tonic::metrics::v1::metric::Data;
use parking_lot::Mutex;
use prost::Message;
use spanloom::llm::Operation;
use spanloom::{Host, SpanContext};

use crate::support::process::{self, Process, passed_alone};
use crate::support::{
    CHAT, PATIENCE, PROBE, Rig, answer, builder, chat, eventually, net, post, repository,
    tenants_chat, traceparent,
};

const ON: (&str, &str) = ("metrics.enabled", "true");
const BY_TENANT: [(&str, &str); 3] = [
    ON,
    ("metrics.labels", "['tenant.id']"),
    (
        "plugins.attributes.config.copy.tenant.id",
        "header:x-tenant",
    ),
];
const REQUESTS: &str = "gen_ai_server_request_duration_seconds_count";
const TOKENS: &str = "gen_ai_client_token_usage_sum";

/// The sum of the samples of this name whose labels have all of `parts`.
fn total(host: &Host, name: &str, parts: &[&str]) -> u64 {
    host.flush(PATIENCE).unwrap();
    let samples = net::samples(&host.prometheus_metrics()).into_iter();
    let is_wanted = |series: &str| {
        series.split('{').next() == Some(name) && parts.iter().all(|part| series.contains(part))
    };
    samples
        .filter(|(series, _)| is_wanted(series))
        .map(|(_, value)| value)
        .sum()
}

#[test]
fn totals_are_of_every_request_however_few_are_traced() {
    // With a keep rule, the requests that are not sampled take another way.
    for (keep, traced) in [("false", 2), ("true", 22)] {
        let prices = (
            "plugins.cost.config.prices.m",
            "{ input = 1e6, output = 2e6 }",
        );
        let own = [
            ("sampling.rate", "100"),
            ("sampling.keep.errors", keep),
            prices,
        ];
        let rig = Rig::new(&[&BY_TENANT[..], &own].concat());
        for number in 0..200 {
            tenants_chat(&rig, ["a", "b"][number % 2], "m", "hi", number % 10 == 0);
        }
        let total = |name, parts: &[&str]| total(&rig.host, name, parts);
        let [a, b] = [r#"tenant_id="a""#, r#"tenant_id="b""#];
        assert_eq!([total(REQUESTS, &[a]), total(REQUESTS, &[b])], [100, 100]);
        assert_eq!(total(REQUESTS, &[a, r#"error_type="bad""#]), 20);
        assert_eq!(total(TOKENS, &[a, r#"type="input""#]), 80 * 7);
        assert_eq!(total(TOKENS, &[b, r#"type="output""#]), 100 * 3);
        assert_eq!(total("gen_ai_usage_cost_total", &[b]), 100 * 13);
        assert_eq!(rig.spans().len(), traced);
        let stats = rig.host.stats();
        let counted = if keep == "true" {
            (200, 0, 178)
        } else {
            (2, 198, 0)
        };
        assert_eq!((stats.sampled, stats.not_sampled, stats.not_kept), counted);
        assert_eq!(stats.unmeasured, 0);
    }
}

#[test]
fn a_request_that_is_only_measured_passes_its_context_on_and_has_no_content() {
    let rig = Rig::new(&[
        ON,
        ("record.content", "true"),
        ("sampling.level", "TENSORS"),
    ]);
    let parent = SpanContext::parse(&traceparent("00"), Some("a=b")).unwrap();
    let span = rig
        .host
        .tracer()
        .request("request")
        .parent(parent.clone())
        .start();
    let child = span.child("child").start();
    assert!(child.is_recording() && !child.records_content() && !child.records_tensors());
    for context in [
        span.context().cloned(),
        child.context().cloned(),
        child.handoff(),
    ] {
        assert_eq!(context.as_ref(), Some(&parent));
    }
}

#[test]
fn measured_requests_take_no_room_of_sampled_ones_and_those_without_room_are_counted() {
    let rig = Rig::new(&[ON, ("record.max_open_traces", "2")]);
    let start = |flags| {
        let parent = SpanContext::parse(&traceparent(flags), None);
        let span = rig.host.tracer().request("request").parent(parent).start();
        span.llm_request(Operation::Chat);
        span
    };
    drop(["00", "00", "00", "00", "00", "01", "01"].map(start));
    assert_eq!(rig.spans().len(), 2);
    assert_eq!(
        (total(&rig.host, REQUESTS, &[]), rig.host.stats().unmeasured),
        (4, 3)
    );
    assert!(rig.host.stats().dropped.is_empty());
}

#[cfg(target_os = "linux")]
#[test]
fn a_hundred_thousand_names_leave_memory_flat_and_the_totals_right() {
    if passed_alone() {
        return;
    }
    let rig = Rig::new(&[
        ON,
        ("metrics.labels", "['tenant.id']"),
        ("sampling.ratio", "0"),
    ]);
    let mut page_bytes = Vec::new();
    let mut resident = Vec::new();
    for number in 1..=100_000 {
        let span = rig.host.tracer().request("request").start();
        span.set_attribute("tenant.id", format!("{number:06}{}", "t".repeat(200)));
        span.llm_request(Operation::Chat)
            .model(&*format!("{number:06}"));
        span.llm_usage().input_tokens(2).output_tokens(3);
        if number % 10 == 0 {
            span.record_error(&format!("{number:06}"), "failed");
        }
        span.end();
        if number % 5000 == 0 {
            assert_eq!(total(&rig.host, REQUESTS, &[]), number);
            page_bytes.push(rig.host.prometheus_metrics().len());
            resident.push(process::memory(std::process::id(), "VmRSS:"));
        }
    }
    let tokens = |kind| total(&rig.host, TOKENS, &[kind]);
    assert_eq!(
        [r#"type="input""#, r#"type="output""#].map(tokens),
        [200_000, 300_000]
    );
    assert_eq!(total(&rig.host, REQUESTS, &["error_type"]), 10_000);
    assert_eq!(
        total(&rig.host, REQUESTS, &["otel_metric_overflow"]),
        98_000
    );
    assert!(page_bytes[19] < page_bytes[0] + 100, "{page_bytes:?}");
    // The first scrapes grow the heap. A series for each later name would take over 100 MiB.
    assert!(resident[19] < resident[4] + (32 << 10), "{resident:?}");
}

#[test]
fn a_clients_text_stays_one_label() {
    let rig = Rig::new(&BY_TENANT);
    tenants_chat(&rig, r#"a",b="c\"#, "é\n} 9\nforged 1", "hi", false);
    let labels = [r#"tenant_id="a\",b=\"c\\""#, r#"model="é\n} 9\nforged 1""#];
    assert_eq!(total(&rig.host, REQUESTS, &labels), 1);
    assert!(!rig.host.prometheus_metrics().contains("\nforged"));

    // The second spells out what the first is escaped to.
    for model in ["\x1b[2J\r\u{9b}", r"\u{1b}[2J\r\u{9b}"] {
        tenants_chat(&rig, "a", model, "hi", false);
    }
    assert_eq!(
        total(&rig.host, REQUESTS, &[r#"model="\\u{1b}[2J\\r\\u{9b}""#]),
        2
    );
    let page = rig.host.prometheus_metrics();
    assert!(!page.contains(|c: char| c.is_control() && c != '\n'));
}

#[test]
fn a_model_that_was_refused_is_no_label_and_one_that_is_served_keeps_its_errors() {
    let rig = Rig::new(&[ON, ("metrics.max_series", "8")]);
    let call = |model: &str, status| {
        for path in [CHAT.into(), format!("/v2/models/{model}/infer")] {
            let request = post(&path, format!(r#"{{"model":"{model}"}}"#));
            rig.pass(request, answer(status, "application/json", "{}"));
        }
    };
    for number in 0..30 {
        call(&format!("typo-{number}"), [400, 401, 404][number % 3]);
    }
    for (model, status) in [("m", 200), ("m", 400), ("busy", 429), ("broken", 500)] {
        call(model, status);
    }
    for name in [REQUESTS, "triton_request_duration_seconds_count"] {
        let counts = [r#"="m""#, "busy", "broken", "typo", "overflow", ""]
            .map(|label| total(&rig.host, name, &[label]));
        assert_eq!(counts, [2, 1, 1, 0, 0, 34], "{name}");
    }
}

#[test]
fn a_cancelled_stream_counts_its_first_token_in_a_bucket_that_fits() {
    let rig = Rig::new(&[ON]);
    let span = rig.host.tracer().request("request").start();
    span.llm_request(Operation::Chat);
    span.set_fact("llm.time.first_chunk", 100.0);
    span.record_error("cancelled", "the client left");
    span.end();
    let below = |bound| {
        total(
            &rig.host,
            "gen_ai_server_time_to_first_token_seconds_bucket",
            &[bound],
        )
    };
    assert_eq!([r#"le="80""#, r#"le="160""#].map(below), [0, 1]);
}

#[test]
fn buckets_can_be_set() {
    let rig = Rig::new(&[
        ON,
        (
            r#"metrics.buckets."gen_ai.client.token.usage""#,
            "[5, 10.5]",
        ),
    ]);
    tenants_chat(&rig, "a", "m", "hi", false);
    let below = |bound| total(&rig.host, "gen_ai_client_token_usage_bucket", &[bound]);
    assert_eq!(
        [r#"le="5""#, r#"le="10.5""#, r#"le="16""#].map(below),
        [1, 2, 0]
    );
}

#[test]
fn anyones_plugin_has_metrics_and_a_call_that_fails_measures_nothing() {
    let rig = Rig::with(|_| builder(&[ON, ("plugins.probe.config.label", "x")]).plugin(PROBE));
    for model in ["m", "refuse", "misname", "discard"] {
        rig.chat(model);
    }
    assert_eq!(
        total(&rig.host, "probe_calls_total", &[r#"probe_label="x""#]),
        2
    );
    assert_eq!(total(&rig.host, REQUESTS, &[]), 4);
    assert_eq!(rig.host.stats().unmeasured, 2);
}

#[test]
fn the_traces_of_triton_diffusers_and_vllm_are_measured() {
    let rig = Rig::new(&[ON]);
    for file in [
        "triton/ensemble_trace.json",
        "../../tests/fixtures/triton/otlp/ensemble.json",
        "diffusion/diffusers.jsonl",
    ] {
        let mut converter = spanloom::convert::Converter::new(&rig.host);
        converter
            .read(std::fs::File::open(repository("host/recordings").join(file)).unwrap())
            .unwrap();
        converter.finish().unwrap();
    }
    let spans = rig.spans();
    let with = |key: &str| spans.iter().filter(|span| !span[key].is_null()).count() as u64;
    for (name, expected) in [
        ("triton_request_duration", with("triton.model_name")),
        ("triton_queue_duration", with("triton.duration.queue")),
        ("triton_compute_duration", with("triton.duration.infer")),
        ("diffusion_step_duration", with("diffusion.step")),
        (
            "diffusion_stage_duration",
            with("diffusion.stage") - with("diffusion.step"),
        ),
    ] {
        assert!(expected > 0, "{name}");
        assert_eq!(
            total(&rig.host, &format!("{name}_seconds_count"), &[]),
            expected,
            "{name}"
        );
    }

    let runtime = tokio::runtime::Runtime::new().unwrap();
    let (address, collector, serving) = runtime.block_on(crate::collect::start(&rig.host));
    let mut request = post(
        "/v1/traces",
        std::fs::read(repository("tests/fixtures/vllm/otlp/039-traces.pb")).unwrap(),
    );
    request
        .headers_mut()
        .insert("content-type", "application/x-protobuf".parse().unwrap());
    runtime.block_on(net::send(address, request));
    serving.abort();
    drop(runtime.block_on(serving));
    runtime.block_on(Arc::into_inner(collector).unwrap().drain());
    let tokens = rig.span()["gen_ai.usage.input_tokens"].as_u64().unwrap();
    assert_eq!(
        total(&rig.host, TOKENS, &[r#"provider_name="vllm""#, "input"]),
        tokens
    );
    assert_eq!(
        total(
            &rig.host,
            "gen_ai_server_time_to_first_token_seconds_count",
            &[]
        ),
        1
    );
}

#[test]
fn a_wrong_setting_is_refused_by_its_name() {
    for (key, value, expected) in [
        ("metrics.labels", "['le']", "metrics.labels: `le`"),
        (
            "metrics.buckets.x",
            "[2, 1]",
            r#"metrics.buckets."x": buckets are"#,
        ),
        ("metrics.max_series", "0", "metrics.max_series is 0"),
        ("metrics.target", "localhost", "metrics.target: "),
        ("metrics.interval", "1ms", "metrics.interval is under"),
        (
            "plugins.cost.config.prices.m",
            "{ input = -1, output = 1 }",
            r#"prices."m": a price is negative"#,
        ),
        (
            "plugins.cost.config.prices.m",
            "{ input = 'a', output = 1 }",
            r#"prices."m": invalid type"#,
        ),
        (
            "plugins.cost.config.prices.m",
            "{ input = nan, output = 1 }",
            r#"prices."m": invalid type"#,
        ),
    ] {
        let error = builder(&[(key, value)]).build().unwrap_err().to_string();
        assert!(error.contains(expected), "{error}");
    }
}

/// The path, the headers and the metrics' names of each export that has come.
type Exports = Arc<Mutex<Vec<(String, http::HeaderMap, Vec<String>)>>>;

/// Takes metrics over both protocols, and anything else without a look.
async fn receiver() -> (std::net::SocketAddr, Exports) {
    let ((listener, address), exports) = (net::listener().await, Exports::default());
    let own = exports.clone();
    tokio::spawn(net::serve(listener, None, move |request| {
        let own = own.clone();
        async move {
            let (head, body) = request.into_parts();
            let (path, body) = (head.uri.path(), body.collect().await.unwrap().to_bytes());
            let is_grpc = path.ends_with("/Export");
            if path.to_lowercase().contains("metrics") {
                let mut message = body[if is_grpc { 5 } else { 0 }..].to_vec();
                if ["content-encoding", "grpc-encoding"]
                    .iter()
                    .any(|name| head.headers.contains_key(*name))
                {
                    let zipped = std::mem::take(&mut message);
                    flate2::read::GzDecoder::new(&zipped[..])
                        .read_to_end(&mut message)
                        .unwrap();
                }
                let export = ExportMetricsServiceRequest::decode(&message[..]).unwrap();
                let names = export.resource_metrics[0].scope_metrics[0]
                    .metrics
                    .iter()
                    .map(|one| one.name.clone());
                own.lock()
                    .push((path.into(), head.headers, names.collect()));
            }
            let trailers = [("grpc-status".parse().unwrap(), 0.into())]
                .into_iter()
                .collect();
            let body = Full::new(Bytes::from(vec![0; if is_grpc { 5 } else { 0 }]));
            Response::new(body.with_trailers(std::future::ready(is_grpc.then_some(Ok(trailers)))))
        }
    }));
    (address, exports)
}

#[tokio::test(flavor = "multi_thread")]
async fn they_are_exported_only_where_that_is_asked_for_and_with_that_collectors_headers() {
    const GRPC: &str = "/opentelemetry.proto.collector.metrics.v1.MetricsService/Export";
    let (address, exports) = receiver().await;
    let (url, own_url) = (
        format!("http://{address}"),
        format!("http://{address}/my/metrics"),
    );
    let target = format!("--set=metrics.target={url}");
    let general = [
        ("OTEL_EXPORTER_OTLP_ENDPOINT", &*url),
        ("OTEL_EXPORTER_OTLP_HEADERS", "x-team=secret"),
    ];
    let asked = ("OTEL_METRICS_EXPORTER", "otlp");
    let own_endpoint = ("OTEL_EXPORTER_OTLP_METRICS_ENDPOINT", &*own_url);
    let gzip = ("OTEL_EXPORTER_OTLP_METRICS_COMPRESSION", "gzip");
    for (flags, env, expected) in [
        (&["--admin=0"][..], &[][..], None),
        (
            &[],
            &[own_endpoint, ("OTEL_METRICS_EXPORTER", "none")],
            None,
        ),
        (&[], &[asked, gzip], Some(("/v1/metrics", true))),
        (&[], &[own_endpoint], Some(("/my/metrics", true))),
        (
            &[],
            &[asked, gzip, ("OTEL_EXPORTER_OTLP_METRICS_PROTOCOL", "grpc")],
            Some((GRPC, true)),
        ),
        (&[&target], &[], Some(("/v1/metrics", false))),
        (
            &[&target, "--set=metrics.kind=otlp-grpc"],
            &[],
            Some((GRPC, false)),
        ),
    ] {
        let (mut process, proxy) = Process::proxy(address, flags, &[&general, env].concat());
        net::send(proxy, post(CHAT, r#"{"model":"m"}"#)).await;
        let log = process.stop().stderr;
        assert!(!log.contains("WARN"), "{log}");
        let exports = std::mem::take(&mut *exports.lock());
        let found = exports
            .first()
            .map(|(path, headers, _)| (&**path, headers.contains_key("x-team")));
        assert_eq!(found, expected, "{flags:?} {env:?}");
        assert!(
            exports
                .iter()
                .all(|(.., names)| names == &["gen_ai.server.request.duration"])
        );
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_delta_comes_at_the_interval_and_only_once() {
    let (address, exports) = receiver().await;
    let url = format!("http://{address}/v1/metrics");
    let env = [
        ("OTEL_EXPORTER_OTLP_METRICS_ENDPOINT", &*url),
        ("OTEL_EXPORTER_OTLP_METRICS_TEMPORALITY_PREFERENCE", "delta"),
        ("OTEL_METRIC_EXPORT_INTERVAL", "100"),
    ];
    let (mut process, proxy) = Process::proxy(address, &[], &env);
    for requests in 1..=2 {
        net::send(proxy, post(CHAT, r#"{"model":"m"}"#)).await;
        eventually("it is exported", || exports.lock().len() == requests);
    }
    // A cumulative total would come again at the shutdown.
    process.stop();
    assert_eq!(exports.lock().len(), 2);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_receiver_that_never_responds_does_not_hold_up_a_shutdown() {
    let (_listener, address) = net::listener().await;
    let target = format!("http://{address}");
    let host = builder(&[("metrics.target", &target), ("metrics.timeout", "1h")])
        .build()
        .unwrap();
    chat(&host, "m");
    drop(host.shutdown(std::time::Duration::from_secs(2)));
    assert!(host.prometheus_metrics().contains(REQUESTS));
}

#[tokio::test(flavor = "multi_thread")]
async fn the_admin_listener_turns_them_on_unless_a_setting_says_no() {
    let (upstream, _) = receiver().await;
    for (setting, expected) in [("sampling.ratio=0", true), ("metrics.enabled=false", false)] {
        let (mut process, proxy) = Process::proxy(upstream, &["--admin=0", "--set", setting], &[]);
        let admin = process.address_after("admin routes are on http://");
        net::send(proxy, post(CHAT, r#"{"model":"m"}"#)).await;
        let has = async |start: &str| {
            let page = net::metrics(admin, "/metrics").await;
            page.iter()
                .any(|(series, &value)| series.starts_with(start) && value == 1)
        };
        let awaited = if expected {
            REQUESTS
        } else {
            "spanloom_output_delivered_total"
        };
        tokio::time::timeout(PATIENCE, async { while !has(awaited).await {} })
            .await
            .unwrap();
        assert_eq!(has(REQUESTS).await, expected);
    }
}

/// A host with as many series as there is room for, each with long labels.
fn with_two_thousand_tenants(settings: &[(&str, &str)]) -> Host {
    let own = [
        ON,
        ("metrics.labels", "['tenant.id']"),
        ("sampling.ratio", "0"),
    ];
    let host = builder(&[&own, settings].concat()).build().unwrap();
    for tenant in 0..2000 {
        let span = host.tracer().request("request").start();
        let name = format!("{tenant:0128}");
        span.set_attribute("tenant.id", &*name);
        span.llm_request(Operation::Chat).model(&*name);
        span.set_fact("llm.time.first_token", 0.0);
        span.llm_usage().input_tokens(2).output_tokens(3);
    }
    host.flush(PATIENCE).unwrap();
    host
}

#[tokio::test(flavor = "current_thread")]
async fn a_scrape_leaves_its_runtime_free() {
    let admin = spanloom::admin::Admin::new(&with_two_thousand_tenants(&[])).unwrap();
    let request = http::Request::get("/metrics").body(Full::<Bytes>::default());
    let mut scrape = std::pin::pin!(tower::ServiceExt::oneshot(admin, request.unwrap()));
    assert!(futures_util::poll!(&mut scrape).is_pending());
    let page = scrape.await.unwrap().collect().await.unwrap().to_bytes();
    assert!(page.len() > 20 << 20);
}

#[tokio::test(flavor = "multi_thread")]
async fn an_export_of_many_series_is_divided_to_fit_a_default_receiver() {
    let (listener, address) = net::listener().await;
    let requests = Arc::new(Mutex::new(Vec::new()));
    let received = requests.clone();
    tokio::spawn(net::serve(listener, None, move |request| {
        let received = received.clone();
        async move {
            let body = request.collect().await.unwrap().to_bytes();
            let mut response = Response::new(Full::<Bytes>::default());
            // The other parts are sent all the same.
            if received.lock().is_empty() {
                *response.status_mut() = http::StatusCode::TOO_MANY_REQUESTS;
            }
            received.lock().push(body);
            response
        }
    }));
    let target = format!("http://{address}");
    let export = move || {
        with_two_thousand_tenants(&[
            ("metrics.target", &target),
            ("metrics.temporality", "delta"),
        ])
    };
    let _host = tokio::task::spawn_blocking(export).await.unwrap();

    let mut counts = std::collections::BTreeMap::<String, u64>::new();
    for body in requests.lock().iter() {
        assert!(body.len() < 4 << 20);
        let mut export = ExportMetricsServiceRequest::decode(&**body).unwrap();
        for metric in export
            .resource_metrics
            .remove(0)
            .scope_metrics
            .remove(0)
            .metrics
        {
            let Some(Data::Histogram(histogram)) = metric.data else {
                panic!("{}", metric.name)
            };
            *counts.entry(metric.name).or_default() += histogram
                .data_points
                .iter()
                .map(|point| point.count)
                .sum::<u64>();
        }
    }
    assert_eq!(
        Vec::from_iter(counts.into_values()),
        [4000, 2000, 2000, 2000]
    );
    assert!(requests.lock().iter().map(Bytes::len).sum::<usize>() > 4 << 20);
}
