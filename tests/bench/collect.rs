//! The processor time that `collect` spends on each span, beside that of another collector.

use std::time::Duration;

use opentelemetry_proto::tonic::collector::trace::v1::ExportTraceServiceRequest;
use opentelemetry_proto::tonic::common::v1::any_value::Value;
use prost::Message;

use crate::client::{self, Client};
use crate::process::{DELIVERED, Process};
use crate::{figure, median, ratio, server};

/// One `llm_request` span, as vLLM exported it.
const RECORDED: &[u8] = include_bytes!("../fixtures/vllm/otlp/039-traces.pb");
/// The SDKs' default batch.
const SPANS_PER_REQUEST: usize = 512;
const REQUESTS: usize = 60;
const SPANS: usize = REQUESTS * SPANS_PER_REQUEST;
const PAUSE: Duration = Duration::from_millis(25);
/// The collectors take turns, and the first round is not counted.
const ROUNDS: usize = 10;

pub(crate) fn run() {
    let receivers = [(); 4].map(|()| Process::server());
    let spanloom = |receiver: &Process, flags: &[&str]| {
        let output = format!("--output=otlp-http=http://{}", receiver.address);
        let usual = [
            "collect",
            "--http=0",
            &output,
            "--set=outputs.otlp-http.gzip=true",
        ];
        Process::spanloom(&[&usual, flags].concat())
    };
    let no_journal = "--set=state.enabled=false";
    let mut collectors = [
        spanloom(&receivers[0], &[]),
        spanloom(&receivers[1], &[no_journal]),
        spanloom(
            &receivers[2],
            &[no_journal, "--set=plugins.genai.enabled=false"],
        ),
        Process::rotel(receivers[3].address),
    ];
    let mut random = fastrand::Rng::with_seed(1);
    let mut costs = [const { Vec::new() }; 4];
    for round in 1..=ROUNDS {
        let requests: Vec<_> = (0..REQUESTS).map(|_| request(&mut random)).collect();
        for ((collector, receiver), costs) in collectors.iter().zip(&receivers).zip(&mut costs) {
            let before = collector.cpu_seconds();
            let mut client = Client::connect(collector.address);
            for request in &requests {
                client.call(request);
                std::thread::sleep(PAUSE);
            }
            server::wait_for_spans(receiver.address, round * SPANS);
            costs.push((collector.cpu_seconds() - before) * 1e9 / SPANS as f64);
        }
    }
    collectors[0].wait_for_metric(DELIVERED, ROUNDS * SPANS);
    collectors[0].wait_for_metric(
        r#"spanloom_plugin_calls_total{plugin="genai"}"#,
        ROUNDS * SPANS,
    );

    let [ours, no_journal, bare, rotel] = costs.map(|mut costs| median(costs.split_off(1)));
    figure("collect_span_spanloom", ours, "ns");
    figure("collect_span_no_journal", no_journal, "ns");
    figure("collect_span_bare", bare, "ns");
    figure("collect_span_rotel", rotel, "ns");
    for (name, receiver) in [("spanloom", &receivers[0]), ("rotel", &receivers[3])] {
        let bytes = server::gzipped_bytes_at(receiver.address) as f64 / (ROUNDS * SPANS) as f64;
        figure(&format!("collect_sent_{name}"), bytes, "bytes");
    }
    ratio("collect_vs_rotel", ours, rotel);
    ratio("collect_bare_vs_rotel", bare, rotel);
    ratio("collect_journal_vs_none", ours, no_journal);
}

/// Copies of the recorded span, each in a trace of its own and with its own times, counts and id.
fn request(random: &mut fastrand::Rng) -> Vec<u8> {
    let mut export = ExportTraceServiceRequest::decode(RECORDED).unwrap();
    let spans = &mut export.resource_spans[0].scope_spans[0].spans;
    *spans = vec![spans[0].clone(); SPANS_PER_REQUEST];
    for span in spans {
        random.fill(&mut span.trace_id);
        random.fill(&mut span.span_id);
        let delay = random.u64(..5_000_000_000);
        span.start_time_unix_nano += delay;
        span.end_time_unix_nano += delay + random.u64(..1_000_000_000);
        for pair in &mut span.attributes {
            match pair.value.as_mut().and_then(|any| any.value.as_mut()) {
                Some(Value::IntValue(count)) if pair.key.ends_with("_tokens") => {
                    *count = random.i64(1..4000)
                }
                Some(Value::DoubleValue(seconds)) if pair.key.contains("latency") => {
                    *seconds *= 0.5 + random.f64()
                }
                Some(Value::StringValue(id)) if pair.key.ends_with(".id") => {
                    *id = format!("chatcmpl-{:032x}", random.u128(..))
                }
                _ => {}
            }
        }
    }
    let body = export.encode_to_vec();
    let content_type = "Content-Type: application/x-protobuf\r\n";
    let head = client::post_head("/v1/traces", content_type, body.len());
    [head.as_bytes(), &body].concat()
}
