//! The processor time that the proxy spends on each streamed event.

use std::time::Duration;

use http_body_util::BodyExt;
use hyper_util::client::legacy::Client;
use hyper_util::rt::TokioExecutor;

use crate::forms::{EVENTS, FORMS, Form};
use crate::process::{DELIVERED, Process};
use crate::server::{self, PACED, STREAM};
use crate::{figure, median, ratio};

const STREAMS: usize = 100;
/// The proxies take turns, and the first round is not counted.
const ROUNDS: usize = 6;
/// The streams begin this far apart, so that their events are spread over time.
const STAGGER: Duration = Duration::from_micros(200);

pub(crate) fn run() {
    for form in &FORMS {
        measure(form.name, form, false);
    }
    measure("openai_asking", &FORMS[0], true);
}

/// If the proxy `asks` for usage, it must look for that in each event.
fn measure(name: &str, form: &Form, asks: bool) {
    let (upstream, receiver) = (Process::server(), Process::server());
    let output = format!("--output=otlp-http=http://{}", receiver.address);
    let asking = format!("--set=proxy.ask_for_usage={asks}");
    let mut proxy = Process::proxy(upstream.address, &[&output, &asking]);
    let nginx = Process::nginx(upstream.address);

    let nanos_for_each_event = |seconds: f64| seconds * 1e9 / (STREAMS * EVENTS) as f64;
    let (mut ours, mut theirs) = (Vec::new(), Vec::new());
    for round in 1..=ROUNDS {
        let before = nginx.cpu_seconds();
        read_streams(&nginx, form);
        theirs.push(nanos_for_each_event(nginx.cpu_seconds() - before));

        let before = proxy.cpu_seconds();
        read_streams(&proxy, form);
        server::wait_for_spans(receiver.address, round * STREAMS);
        ours.push(nanos_for_each_event(proxy.cpu_seconds() - before));
    }
    proxy.wait_for_metric(DELIVERED, ROUNDS * STREAMS);

    let [ours, nginx] = [ours, theirs].map(|mut costs| median(costs.split_off(1)));
    figure(&format!("stream_{name}_event_spanloom"), ours, "ns");
    figure(&format!("stream_{name}_event_nginx"), nginx, "ns");
    ratio(&format!("stream_{name}_vs_nginx"), ours, nginx);
}

fn read_streams(proxy: &Process, form: &Form) {
    let client = Client::builder(TokioExecutor::new()).build_http();
    let read = async |index: usize| {
        tokio::time::sleep(STAGGER * index as u32).await;
        let mut request = STREAM.post(proxy.address);
        *request.uri_mut() = format!("http://{}{}", proxy.address, form.path)
            .parse()
            .unwrap();
        request
            .headers_mut()
            .insert(PACED, form.name.parse().unwrap());
        let response = client.request(request).await.unwrap();
        let body = response.collect().await.unwrap().to_bytes();
        assert_eq!(memchr::memmem::find_iter(&body, "\n\n").count(), EVENTS);
    };
    let mut runtime = tokio::runtime::Builder::new_current_thread();
    let streams = futures_util::future::join_all((0..STREAMS).map(read));
    runtime.enable_all().build().unwrap().block_on(streams);
}
