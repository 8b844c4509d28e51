//! The processor time that the proxy spends on each streamed event.

use std::time::Duration;

use http_body_util::BodyExt;
use hyper_util::client::legacy::Client;
use hyper_util::rt::TokioExecutor;

use crate::process::{DELIVERED, Process};
use crate::server::{self, EVENTS, PACED, STREAM};
use crate::{figure, median, ratio};

const STREAMS: usize = 100;
/// The proxies take turns, and the first round is not counted.
const ROUNDS: usize = 6;
/// The streams begin this far apart, so that their events are spread over time.
const STAGGER: Duration = Duration::from_micros(200);

pub(crate) fn run() {
    let (upstream, receiver) = (Process::server(), Process::server());
    let output = format!("--output=otlp-http=http://{}", receiver.address);
    let mut proxy = Process::proxy(upstream.address, &[&output]);
    let nginx = Process::nginx(upstream.address);

    let nanos_for_each_event = |seconds: f64| seconds * 1e9 / (STREAMS * EVENTS) as f64;
    let (mut ours, mut theirs) = (Vec::new(), Vec::new());
    for round in 1..=ROUNDS {
        let before = nginx.cpu_seconds();
        read_streams(&nginx);
        theirs.push(nanos_for_each_event(nginx.cpu_seconds() - before));

        let before = proxy.cpu_seconds();
        read_streams(&proxy);
        server::wait_for_spans(receiver.address, round * STREAMS);
        ours.push(nanos_for_each_event(proxy.cpu_seconds() - before));
    }
    proxy.wait_for_metric(DELIVERED, ROUNDS * STREAMS);

    let [ours, nginx] = [ours, theirs].map(|mut costs| median(costs.split_off(1)));
    figure("stream_event_spanloom", ours, "ns");
    figure("stream_event_nginx", nginx, "ns");
    ratio("stream_vs_nginx", ours, nginx);
}

fn read_streams(proxy: &Process) {
    let client = Client::builder(TokioExecutor::new()).build_http();
    let read = async |index: usize| {
        tokio::time::sleep(STAGGER * index as u32).await;
        let mut request = STREAM.post(proxy.address);
        request.headers_mut().insert(PACED, 1.into());
        let response = client.request(request).await.unwrap();
        let body = response.collect().await.unwrap().to_bytes();
        assert_eq!(memchr::memmem::find_iter(&body, "\n\n").count(), EVENTS);
    };
    let mut runtime = tokio::runtime::Builder::new_current_thread();
    let streams = futures_util::future::join_all((0..STREAMS).map(read));
    runtime.enable_all().build().unwrap().block_on(streams);
}
