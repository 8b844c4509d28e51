//! The processor time that the proxy spends on each call, over all of its threads.

use std::time::Instant;

use crate::client::Client;
use crate::process::{DELIVERED, Process};
use crate::server::{self, CHAT};
use crate::{figure, forms, median, ratio};

const CONNECTIONS: usize = 16;
/// The proxies take turns, and the first round is not counted.
const ROUNDS: usize = 12;

pub(crate) fn run() {
    let prompt = forms::long_prompt();
    let streamed = prompt.replacen('{', r#"{"stream":true,"#, 1);
    measure("call", &CHAT.request(), 100, &[]);
    measure("long_prompt", &CHAT.request_with(&prompt), 50, &[]);
    let asking = ["--set=proxy.ask_for_usage=true"];
    measure(
        "long_prompt_asking",
        &CHAT.request_with(&streamed),
        50,
        &asking,
    );
}

fn measure(name: &str, request: &str, calls_per_connection: usize, flags: &[&str]) {
    let (upstream, receiver) = (Process::server(), Process::server());
    let output = format!("--output=otlp-http=http://{}", receiver.address);
    let mut proxy = Process::proxy(upstream.address, &[flags, &[&output]].concat());
    let nginx = Process::nginx(upstream.address);

    let calls = CONNECTIONS * calls_per_connection;
    let mut ours = Vec::new();
    let mut theirs = Vec::new();
    for round in 1..=ROUNDS {
        let before = nginx.cpu_seconds();
        call_all(&nginx, request, calls_per_connection);
        theirs.push((nginx.cpu_seconds() - before) * 1e6 / calls as f64);

        let before = proxy.cpu_seconds();
        call_all(&proxy, request, calls_per_connection);
        server::wait_for_spans(receiver.address, round * calls);
        ours.push((proxy.cpu_seconds() - before) * 1e6 / calls as f64);
    }
    proxy.wait_for_metric(DELIVERED, ROUNDS * calls);

    let [ours, nginx] = [ours, theirs].map(|mut costs| median(costs.split_off(1)));
    figure(&format!("{name}_cpu_spanloom"), ours, "us");
    figure(&format!("{name}_cpu_nginx"), nginx, "us");
    ratio(&format!("{name}_cpu_vs_nginx"), ours, nginx);
}

/// Calls a second with the proxy on one core and on two. The prompt is long, so that the proxy and not
/// the clients or the upstream takes most of the machine.
pub(crate) fn cores() {
    const CALLS_PER_CONNECTION: usize = 200;
    let (upstream, receiver) = (Process::server(), Process::server());
    let flags = [
        format!("--upstream=http://{}", upstream.address),
        format!("--output=otlp-http=http://{}", receiver.address),
    ];
    let proxies = ["0", "0,1"]
        .map(|cores| Process::spanloom_on(cores, &["proxy", "--listen=0", &flags[0], &flags[1]]));
    let request = CHAT.request_with(&forms::long_prompt());
    let mut rates = [const { Vec::new() }; 2];
    for _ in 0..ROUNDS {
        for (proxy, rates) in proxies.iter().zip(&mut rates) {
            let began = Instant::now();
            call_all(proxy, &request, CALLS_PER_CONNECTION);
            rates.push((CONNECTIONS * CALLS_PER_CONNECTION) as f64 / began.elapsed().as_secs_f64());
        }
    }
    let [one, two] = rates.map(|mut rates| median(rates.split_off(1)));
    figure("calls_on_one_core", one, "calls/s");
    figure("calls_on_two_cores", two, "calls/s");
    ratio("two_cores_vs_one", two, one);
}

fn call_all(to: &Process, request: &str, calls_per_connection: usize) {
    let call = || {
        let mut client = Client::connect(to.address);
        for _ in 0..calls_per_connection {
            assert_eq!(client.call(request.as_bytes()), CHAT.chunks[0]);
        }
    };
    std::thread::scope(|scope| (0..CONNECTIONS).for_each(|_| drop(scope.spawn(call))));
}
