//! OTLP export, against a receiver that can be told to fail.

use std::time::Duration;

use serde_json::json;
use spanloom::{Host, OutputStats};

use crate::support::collector::{Collector, Fault};
use crate::support::process::Process;
use crate::support::{CHAT, PATIENCE, Rig, builder, chat, eventually, net, post};

pub(crate) const KINDS: [&str; 2] = ["otlp-grpc", "otlp-http"];

pub(crate) fn exporting(kind: &str, url: &str, settings: &[(&str, &str)]) -> Host {
    let builder = builder(&[]).output(kind, url);
    settings
        .iter()
        .fold(builder, |b, (key, value)| {
            b.set(&format!("outputs.{kind}.{key}"), value)
        })
        .build()
        .unwrap()
}

/// The first output's ledger, after checking that it adds up.
pub(crate) fn ledger(host: &Host) -> OutputStats {
    let ledger = host.stats().outputs.remove(0);
    assert_eq!(
        ledger.accepted,
        ledger.delivered + ledger.dropped.values().sum::<u64>() + ledger.pending
    );
    ledger
}

/// Runs a proxy for one request, and returns its log.
pub(crate) async fn one_request(arguments: &[&str], env: &[(&str, &str)]) -> String {
    let (_port, down) = net::closed_port();
    let (mut process, proxy) = Process::proxy(down, arguments, env);
    net::send(proxy, post(CHAT, "{}")).await;
    process.stop().stderr
}

#[tokio::test(flavor = "multi_thread")]
async fn every_protocol_delivers_the_same_span_as_the_file() {
    let folder = tempfile::tempdir().unwrap();
    for (kind, json, secure) in [
        (KINDS[0], false, false),
        (KINDS[0], false, true),
        (KINDS[1], false, true),
        (KINDS[1], true, false),
    ] {
        let (tls, ca) = net::tls(folder.path(), &["h2"]);
        let collector = Collector::on(net::listener().await.0, secure.then_some(tls));
        let url = format!(
            "http{}://{}",
            if secure { "s" } else { "" },
            collector.address
        );
        let key = |key| format!("outputs.{kind}.{key}");
        let rig = Rig::with(|_| {
            builder(&[])
                .output(kind, url)
                .set(&key("json"), json)
                .set(&key("gzip"), secure)
                .set(&key("ca_file"), ca.display())
        });
        let parent = spanloom::SpanContext::parse(&crate::support::traceparent("01"), Some("a=1"));
        let span = rig.host.tracer().request("request").parent(parent).start();
        span.llm_request(spanloom::llm::Operation::Chat)
            .model("m")
            .temperature(0.5)
            .encodings(&["x"]);
        span.set_attribute("bytes", &b"\xff"[..]);
        span.record_error("e", "why");
        span.end();

        let (filed, sent) = (rig.span(), collector.spans().remove(0));
        assert_eq!(
            (&sent.attributes, &sent.events, &sent.resource),
            (&filed.attributes, &filed.events, &filed.resource)
        );
        for field in [
            "name",
            "kind",
            "traceId",
            "spanId",
            "parentSpanId",
            "traceState",
            "flags",
            "status",
            "endTimeUnixNano",
        ] {
            assert_eq!(sent.raw[field], filed.raw[field], "{kind} {field}");
        }
        let headers = &collector.received.lock().requests[0].1;
        assert_eq!(
            headers.contains_key("grpc-encoding") || headers.contains_key("content-encoding"),
            secure
        );
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_collector_that_asks_for_a_client_certificate_gets_it() {
    let folder = tempfile::tempdir().unwrap();
    let as_windows_saves = |name: &str, pem: String| {
        let path = folder.path().join(name);
        std::fs::write(&path, format!("\u{feff}{}", pem.replace('\n', "\r\n"))).unwrap();
        path.display().to_string()
    };
    let client = rcgen::generate_simple_self_signed(["gateway".into()]).unwrap();
    let certificate = as_windows_saves("client.pem", client.cert.pem());
    let key = as_windows_saves("client.key", client.signing_key.serialize_pem());
    for kind in KINDS {
        let (tls, ca) = net::tls_for(Some(&client.cert), folder.path(), &["h2"]);
        let collector = Collector::on(net::listener().await.0, Some(tls));
        let url = format!("https://{}", collector.address);
        let settings = [
            ("ca_file", ca.to_str().unwrap()),
            ("client_cert_file", &certificate),
            ("client_key_file", &key),
        ];
        let (stranger, known) = (
            exporting(kind, &url, &settings[..1]),
            exporting(kind, &url, &settings),
        );
        chat(&stranger, "stranger");
        chat(&known, "known");
        stranger.shutdown(Duration::from_millis(300)).unwrap_err();
        known.shutdown(PATIENCE).unwrap();
        let [span] = collector.spans().try_into().unwrap();
        assert_eq!(span.name, "chat known", "{kind}");
    }

    let error = builder(&[
        ("outputs.otlp-http.client_cert_file", &certificate),
        ("outputs.otlp-http.client_key_file", &certificate),
    ]);
    let error = error
        .output("otlp-http", "http://127.0.0.1:1")
        .build()
        .unwrap_err()
        .to_string();
    assert!(
        error.contains("client.pem: it has no readable `PRIVATE KEY`"),
        "{error}"
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn a_base_url_gets_its_path_once_from_a_flag_or_a_variable() {
    let collector = Collector::start(&[]).await;
    let url = collector.url();
    for base in ["", "/", "/v1/traces"] {
        one_request(&[&format!("--output=otlp-http={url}{base}")], &[]).await;
        one_request(
            &[],
            &[("OTEL_EXPORTER_OTLP_ENDPOINT", &format!("{url}{base}"))],
        )
        .await;
    }
    one_request(
        &[],
        &[
            (
                "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT",
                &format!("{url}/custom"),
            ),
            ("OTEL_SERVICE_NAME", "mine"),
        ],
    )
    .await;
    let paths: Vec<_> = collector
        .received
        .lock()
        .requests
        .iter()
        .map(|request| request.0.clone())
        .collect();
    assert_eq!(paths, [&["/v1/traces"; 6][..], &["/custom"]].concat());
    assert_eq!(collector.spans()[6].resource["service.name"], "mine");
}

#[tokio::test(flavor = "multi_thread")]
async fn an_export_error_names_the_final_url_and_the_cause() {
    let collector = Collector::start(&[Fault::Status(404, 12); 2]).await;
    let url = collector.url();
    let log = one_request(
        &[
            &format!("--output=otlp-http={url}/otlp?key=dummy-key"),
            &format!("--output=otlp-grpc={url}"),
        ],
        &[],
    )
    .await;
    assert!(
        log.contains(&format!(
            "export to {url}/otlp/v1/traces failed: HTTP 404 Not Found: no, thanks"
        )),
        "{log}"
    );
    assert!(
        log.contains(&format!(
            "export to {url} failed: gRPC status Unimplemented"
        )),
        "{log}"
    );
    assert!(
        log.contains("output otlp-http dropped 1 of 1 traces (rejected)")
            && !log.contains("dummy-key"),
        "{log}"
    );

    let (_port, down) = net::closed_port();
    let log = one_request(
        &[
            &format!("--output=otlp-http=http://{down}"),
            &format!("--output=otlp-grpc=http://{down}"),
        ],
        &[],
    )
    .await;
    for url in [format!("http://{down}/v1/traces"), format!("http://{down}")] {
        assert!(
            log.lines()
                .any(|line| line.contains(&format!("export to {url} failed"))
                    && line.contains("refused")),
            "{log}"
        );
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn an_outputs_headers_reach_no_other() {
    for kind in KINDS {
        let collectors = [
            Collector::start(&[]).await,
            Collector::start(&[]).await,
            Collector::start(&[]).await,
        ];
        let flags = collectors
            .each_ref()
            .map(|collector| format!("--output={kind}={}", collector.url()));
        let own = format!("--set=outputs.{kind}-2.headers_env=SECOND");
        let url = collectors[0].url();
        let env = [
            ("OTEL_EXPORTER_OTLP_ENDPOINT", &*url),
            ("OTEL_EXPORTER_OTLP_HEADERS", "x-key=first%20one"),
            ("SECOND", "x-key=second"),
        ];
        one_request(&[&flags[0], &flags[1], &flags[2], &own], &env).await;
        let keys = collectors.map(|collector| {
            let received = collector.received.lock();
            received.requests[0]
                .1
                .get_all("x-key")
                .iter()
                .map(|key| key.to_str().unwrap())
                .collect::<String>()
        });
        assert_eq!(keys, ["first one", "second", ""]);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn an_outage_shorter_than_the_queue_loses_nothing() {
    for kind in KINDS {
        let (port, address) = net::closed_port();
        let host = exporting(
            kind,
            &format!("http://{address}"),
            &[("batch_delay", "0ms"), ("timeout", "2s")],
        );
        (0..100).for_each(|_| chat(&host, "m"));
        eventually("it has tried", || {
            ledger(&host).retries > 1 && host.stats().queued == 0
        });
        assert_eq!(
            host.flush(Duration::from_millis(10)).unwrap_err().traces,
            100
        );

        let collector = Collector::on(port.listen(8).unwrap(), None);
        collector.received.lock().faults.extend([
            Fault::Status(429, 8),
            Fault::Stall,
            Fault::Status(503, 14),
        ]);
        host.flush(PATIENCE).unwrap();
        assert_eq!(
            (ledger(&host).delivered, collector.spans().len()),
            (100, 100)
        );
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_connection_that_has_gone_silent_is_replaced() {
    let folder = tempfile::tempdir().unwrap();
    for kind in KINDS {
        // Over HTTP/2 the connection outlives a request that is given up.
        let ((tls, ca), (listener, address)) =
            (net::tls(folder.path(), &["h2"]), net::listener().await);
        let settings = [
            ("timeout", "1s"),
            ("batch_delay", "0ms"),
            ("ca_file", ca.to_str().unwrap()),
        ];
        let host = exporting(kind, &format!("https://{address}"), &settings);
        chat(&host, "m");
        let _silent = tls
            .accept(listener.accept().await.unwrap().0)
            .await
            .unwrap();

        let collector = Collector::on(listener, Some(tls));
        host.flush(PATIENCE).unwrap();
        assert_eq!(collector.spans()[0].name, "chat m", "{kind}");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_batch_that_is_too_large_for_the_receiver_does_not_block_the_next() {
    for kind in KINDS {
        let collector = Collector::start(&[Fault::TooLarge]).await;
        let host = exporting(kind, &collector.url(), &[]);
        for model in ["large", "small"] {
            chat(&host, model);
            host.flush(PATIENCE).unwrap();
        }
        let [span] = collector.spans().try_into().unwrap();
        assert_eq!(
            (&*span.name, ledger(&host).dropped["rejected"]),
            ("chat small", 1)
        );
    }
}

#[test]
fn a_timeout_of_nothing_is_refused() {
    for key in [
        "outputs.otlp-http.timeout",
        "plugins.genai.timeout",
        "proxy.connect_timeout",
        "gpu.copy_timeout",
    ] {
        let host = builder(&[(key, "0s")]).output("otlp-http", "http://127.0.0.1:1");
        let error = host.build().unwrap_err().to_string();
        assert!(error.contains(&format!("{key} is 0")), "{error}");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_stalled_output_fills_only_its_own_queue_and_shutdown_reports_it() {
    let collector = Collector::start(&[Fault::Stall; 9]).await;
    let rig = Rig::with(|_| {
        builder(&[("outputs.otlp-http.max_queue_traces", "10")])
            .output("otlp-http", collector.url())
    });
    (0..50).for_each(|_| rig.chat("m"));
    eventually("the file has them all", || {
        rig.host.stats().outputs[1].delivered == 50
    });
    assert_eq!(
        (
            ledger(&rig.host).pending,
            ledger(&rig.host).dropped["queue_full"]
        ),
        (10, 40)
    );
    assert_eq!(
        rig.host
            .shutdown(Duration::from_millis(50))
            .unwrap_err()
            .traces,
        10
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn partial_success_is_counted() {
    for kind in KINDS {
        let collector = Collector::start(&[Fault::Reject(1), Fault::Reject(2)]).await;
        let host = exporting(kind, &collector.url(), &[]);
        for _ in 0..2 {
            host.tracer()
                .request("parent")
                .start()
                .child("child")
                .start()
                .end();
            host.flush(PATIENCE).unwrap();
        }
        let ledger = ledger(&host);
        assert_eq!(
            (
                ledger.delivered,
                ledger.dropped["rejected"],
                ledger.rejected_spans
            ),
            (1, 1, 3)
        );
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn no_request_passes_four_mebibytes_and_a_huge_span_is_cut() {
    for (kind, json) in [(KINDS[0], "false"), (KINDS[1], "false"), (KINDS[1], "true")] {
        let collector = Collector::start(&[]).await;
        let limits = [
            ("record.max_trace_size", "32MiB"),
            ("record.max_value_size", "8MiB"),
        ];
        let host = builder(&limits)
            .output(kind, collector.url())
            .set(&format!("outputs.{kind}.json"), json)
            .build()
            .unwrap();
        let root = host.tracer().request("root").start();
        for kibibytes in [1, 5 << 10, 1].into_iter().chain([400; 12]) {
            root.child("part")
                .start()
                .set_attribute("text", "x".repeat(kibibytes << 10));
        }
        root.end();
        host.flush(PATIENCE).unwrap();

        let spans = collector.spans();
        let cut: Vec<_> = spans
            .iter()
            .filter(|span| span["spanloom.truncated"] == json!(true))
            .collect();
        assert_eq!(
            (spans.len(), cut.len(), ledger(&host).delivered),
            (16, 1, 1)
        );
        assert!(
            collector
                .received
                .lock()
                .requests
                .iter()
                .all(|request| request.2 < 4 << 20)
        );
    }
}

#[test]
fn any_span_exporter_can_be_an_output() {
    use opentelemetry_sdk::trace::{SpanData, SpanExporter};

    #[derive(Debug)]
    struct Names(std::sync::mpsc::Sender<String>);

    impl SpanExporter for Names {
        async fn export(&self, batch: Vec<SpanData>) -> opentelemetry_sdk::error::OTelSdkResult {
            for span in batch {
                assert_ne!(span.name, "chat poison");
                // As reqwest's blocking client does, to refuse a thread that must not block.
                drop(tokio::runtime::Builder::new_current_thread().build());
                tokio::time::sleep(Duration::from_millis(1)).await;
                self.0.send(span.name.into()).unwrap();
            }
            Ok(())
        }
    }

    let (sender, names) = std::sync::mpsc::channel();
    let host = builder(&[])
        .exporter("mine", Names(sender))
        .build()
        .unwrap();
    for model in ["poison", "m"] {
        chat(&host, model);
        host.flush(PATIENCE).unwrap();
    }
    assert_eq!(
        (
            names.try_iter().collect(),
            ledger(&host).dropped["rejected"]
        ),
        (vec!["chat m".to_owned()], 1)
    );
}
