//! The processor time that the proxy spends on each call, over all of its threads.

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
    let call_all = |to: &Process| {
        let call = || {
            let mut client = Client::connect(to.address);
            for _ in 0..calls_per_connection {
                assert_eq!(client.call(request.as_bytes()), CHAT.chunks[0]);
            }
        };
        std::thread::scope(|scope| (0..CONNECTIONS).for_each(|_| drop(scope.spawn(call))));
    };
    let mut ours = Vec::new();
    let mut theirs = Vec::new();
    for round in 1..=ROUNDS {
        let before = nginx.cpu_seconds();
        call_all(&nginx);
        theirs.push((nginx.cpu_seconds() - before) * 1e6 / calls as f64);

        let before = proxy.cpu_seconds();
        call_all(&proxy);
        server::wait_for_spans(receiver.address, round * calls);
        ours.push((proxy.cpu_seconds() - before) * 1e6 / calls as f64);
    }
    proxy.wait_for_metric(DELIVERED, ROUNDS * calls);

    let [ours, nginx] = [ours, theirs].map(|mut costs| median(costs.split_off(1)));
    figure(&format!("{name}_cpu_spanloom"), ours, "us");
    figure(&format!("{name}_cpu_nginx"), nginx, "us");
    ratio(&format!("{name}_cpu_vs_nginx"), ours, nginx);
}
