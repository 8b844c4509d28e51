//! The latency that the proxy adds to a call.

use std::time::Instant;

use crate::client::Client;
use crate::process::{DELIVERED, Process};
use crate::server::{self, CHAT};
use crate::{figure, forms, median, quantile, ratio};

/// The ways to the server take turns of this many calls, and the first round is not counted.
pub(crate) const TURN: usize = 200;
const CHAT_ROUNDS: usize = 51;
pub(crate) const CHAT_CALLS: usize = CHAT_ROUNDS * TURN;

pub(crate) fn chat() {
    measure("proxy", &CHAT.request());
    measure("long_prompt", &CHAT.request_with(&forms::long_prompt()));
}

fn measure(name: &str, request: &str) {
    let (upstream, receiver) = (Process::server(), Process::server());
    let output = format!("--output=otlp-http=http://{}", receiver.address);
    let mut proxy = Process::proxy(upstream.address, &[&output]);
    let nginx = Process::nginx(upstream.address);

    let times = call_micros(request, [&upstream, &nginx, &proxy]);
    proxy.wait_for_metric(DELIVERED, CHAT_CALLS);
    assert_eq!(server::spans_at(receiver.address), CHAT_CALLS);

    for (name, share) in [(name.to_owned(), 0.5), (format!("{name}_p99"), 0.99)] {
        let [direct, nginx, ours] = times.clone().map(|times| quantile(times, share));
        figure(&format!("{name}_direct"), direct, "us");
        figure(&format!("{name}_added_by_nginx"), nginx - direct, "us");
        figure(&format!("{name}_added_by_spanloom"), ours - direct, "us");
        ratio(&format!("{name}_vs_nginx"), ours - direct, nginx - direct);
    }
}

/// The median of a chat call by each way.
pub(crate) fn chat_micros<const N: usize>(ways: [&Process; N]) -> [f64; N] {
    call_micros(&CHAT.request(), ways).map(median)
}

/// The time of each call by each way.
fn call_micros<const N: usize>(request: &str, ways: [&Process; N]) -> [Vec<f64>; N] {
    let mut clients = ways.map(|to| Client::connect(to.address));
    let mut times = [const { Vec::new() }; N];
    for _ in 0..CHAT_ROUNDS {
        for (client, times) in clients.iter_mut().zip(&mut times) {
            for _ in 0..TURN {
                let (seconds, response) = timed(client, request.as_bytes());
                assert_eq!(response, CHAT.chunks[0]);
                times.push(seconds * 1e6);
            }
        }
    }
    times.map(|mut times| times.split_off(TURN))
}

pub(crate) fn timed<'a>(client: &'a mut Client, request: &[u8]) -> (f64, &'a [u8]) {
    let began = Instant::now();
    let response = client.call(request);
    (began.elapsed().as_secs_f64(), response)
}
