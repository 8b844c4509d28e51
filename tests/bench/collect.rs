//! The processor time that `collect` spends on each span, beside that of another collector.

use std::time::Duration;

use opentelemetry_proto::tonic::collector::trace::v1::ExportTraceServiceRequest;
use prost::Message;

use crate::client::{self, Client};
use crate::process::{DELIVERED, Process};
use crate::{figure, median, ratio, server};

/// One `llm_request` span, as vLLM exported it.
const RECORDED: &[u8] = include_bytes!("../fixtures/vllm/otlp/039-traces.pb");
/// The SDKs' default batch.
const SPANS_PER_REQUEST: usize = 512;
const REQUESTS: usize = 30;
const SPANS: usize = REQUESTS * SPANS_PER_REQUEST;
const PAUSE: Duration = Duration::from_millis(25);
/// The collectors take turns, and the first round is not counted.
const ROUNDS: usize = 6;

pub(crate) fn run() {
    let receivers = [Process::server(), Process::server()];
    let output = format!("--output=otlp-http=http://{}", receivers[0].address);
    let mut collectors = [
        Process::spanloom(&[
            "collect",
            "--http=0",
            &output,
            "--set=outputs.otlp-http.gzip=true",
        ]),
        Process::rotel(receivers[1].address),
    ];
    let mut random = fastrand::Rng::with_seed(1);
    let mut costs = [const { Vec::new() }; 2];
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

    let [ours, rotel] = costs.map(|mut costs| median(costs.split_off(1)));
    figure("collect_span_spanloom", ours, "ns");
    figure("collect_span_rotel", rotel, "ns");
    for (name, receiver) in ["spanloom", "rotel"].iter().zip(&receivers) {
        let bytes = server::gzipped_bytes_at(receiver.address) as f64 / (ROUNDS * SPANS) as f64;
        figure(&format!("collect_sent_{name}"), bytes, "bytes");
    }
    ratio("collect_vs_rotel", ours, rotel);
}

/// Copies of the recorded span, each in a trace of its own.
fn request(random: &mut fastrand::Rng) -> Vec<u8> {
    let mut export = ExportTraceServiceRequest::decode(RECORDED).unwrap();
    let spans = &mut export.resource_spans[0].scope_spans[0].spans;
    *spans = vec![spans[0].clone(); SPANS_PER_REQUEST];
    for span in spans {
        random.fill(&mut span.trace_id);
        random.fill(&mut span.span_id);
    }
    let body = export.encode_to_vec();
    let content_type = "Content-Type: application/x-protobuf\r\n";
    let head = client::post_head("/v1/traces", content_type, body.len());
    [head.as_bytes(), &body].concat()
}
