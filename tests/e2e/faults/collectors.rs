//! Every way for a collector to fail, over both protocols, all at once behind one proxy.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio::net::TcpSocket;
use tokio::runtime::Runtime;

use super::{load, upstream};
use crate::support::collector::{Collector, Fault, Received};
use crate::support::process::Process;
use crate::support::{PATIENCE, net};

const REQUESTS: u64 = 50_000;
const AFTERWARDS: u64 = 100;
/// Each trouble, what the collector then answers, and the loss that it should cause.
const TROUBLES: [(&str, Option<Fault>, &str); 6] = [
    ("down", None, "queue_full"),
    ("stalled", Some(Fault::Stall), "queue_full"),
    ("429", Some(Fault::Status(429, 8)), "queue_full"),
    ("503", Some(Fault::Status(503, 14)), "queue_full"),
    ("400", Some(Fault::Status(400, 3)), "rejected"),
    ("restarted", None, "nothing"),
];

/// A collector that can be killed, connections and all, and started again on its port.
struct Mortal {
    output: String,
    trouble: &'static str,
    loss: &'static str,
    port: TcpSocket,
    life: Option<Runtime>,
    received: Arc<Mutex<Received>>,
}

fn bound(address: SocketAddr) -> TcpSocket {
    let socket = TcpSocket::new_v4().unwrap();
    socket.set_reuseport(true).unwrap();
    socket.bind(address).unwrap();
    socket
}

impl Mortal {
    fn start(&mut self) {
        let mut runtime = tokio::runtime::Builder::new_multi_thread();
        let runtime = runtime.worker_threads(1).enable_all().build().unwrap();
        let entered = runtime.enter();
        let listener = bound(self.port.local_addr().unwrap()).listen(8).unwrap();
        Collector::serve(listener, None, self.received.clone());
        drop(entered);
        self.life = Some(runtime);
    }

    fn label(&self) -> String {
        format!(r#"{{output="{}"}}"#, self.output)
    }
}

#[test]
fn fifty_thousand_requests_succeed_and_every_trace_is_accounted_for() {
    let (runtime, began) = (Runtime::new().unwrap(), Instant::now());
    let (mut collectors, mut flags) = (
        Vec::new(),
        ["--admin=0", "--set=state.enabled=false"]
            .map(String::from)
            .to_vec(),
    );
    for (kind, (trouble, standing, loss)) in ["grpc", "http"]
        .iter()
        .flat_map(|k| TROUBLES.map(|t| (k, t)))
    {
        let mut collector = Mortal {
            output: format!("{kind}-{trouble}"),
            trouble,
            loss,
            port: bound(([127, 0, 0, 1], 0).into()),
            life: None,
            received: Arc::new(Mutex::new(Received {
                standing,
                only_ids: true,
                ..Received::default()
            })),
        };
        let queue = if trouble == "restarted" {
            "64MiB"
        } else {
            "1MiB"
        };
        let timeout = if trouble == "stalled" { "2s" } else { "60s" };
        let target = collector.port.local_addr().unwrap();
        let settings = format!(
            "kind=otlp-{kind} target=http://{target} max_queue_size={queue} timeout={timeout}"
        );
        flags.extend(
            (settings.split(' '))
                .map(|setting| format!("--set=outputs.{}.{setting}", collector.output)),
        );
        if trouble != "down" {
            collector.start();
        }
        collectors.push(collector);
    }
    let flags: Vec<_> = flags.iter().map(String::as_str).collect();
    let (mut process, proxy) = Process::proxy(runtime.block_on(upstream()), &flags, &[]);
    let admin = process.address_after("admin routes are on http://");
    let metrics = || runtime.block_on(net::metrics(admin, "/metrics"));
    let wait_until_empty = |gauge: &str| {
        let deadline = Instant::now() + PATIENCE;
        while metrics()
            .iter()
            .any(|(name, &count)| name.starts_with(gauge) && count > 0)
        {
            assert!(
                Instant::now() < deadline,
                "{gauge} never fell to 0: {:#?}",
                metrics()
            );
            std::thread::sleep(Duration::from_millis(50));
        }
    };
    // An unoptimised worker is slower than the load, and its own queue is not under test.
    let send = |requests: u64| {
        for _ in 0..requests.div_ceil(5000) {
            runtime.block_on(load(proxy, requests.min(5000) as usize));
            wait_until_empty("spanloom_traces_open");
            wait_until_empty("spanloom_traces_queued");
        }
    };

    send(15_000);
    let restarted = |collector: &&mut Mortal| collector.trouble == "restarted";
    (collectors.iter_mut().filter(restarted)).for_each(|collector| collector.life = None);
    send(5_000);
    collectors
        .iter_mut()
        .filter(restarted)
        .for_each(Mortal::start);
    send(5_000);
    #[cfg(target_os = "linux")]
    let halfway = process.peak_kibibytes();
    send(REQUESTS - 25_000);
    // Queues without a bound would have taken about 150 MiB more.
    #[cfg(target_os = "linux")]
    assert!(
        process.peak_kibibytes() < halfway + (32 << 10),
        "{halfway} KiB grew to {}",
        process.peak_kibibytes()
    );

    for collector in &mut collectors {
        collector.received.lock().standing = None;
        if collector.life.is_none() {
            collector.start();
        }
    }
    wait_until_empty("spanloom_output_pending");
    let healed = metrics();
    send(AFTERWARDS);
    wait_until_empty("spanloom_output_pending");

    let (end, all) = (metrics(), REQUESTS + AFTERWARDS);
    assert_eq!(end["spanloom_traces_sampled_total"], all);
    for collector in &collectors {
        let (output, label) = (&collector.output, collector.label());
        let delivered = format!("spanloom_output_delivered_total{label}");
        let lost = format!(
            r#"spanloom_output_dropped_total{{output="{output}",reason="{}"}}"#,
            collector.loss
        );
        let lost = end.get(&lost).copied().unwrap_or(0);
        assert_eq!(end[&format!("spanloom_output_accepted_total{label}")], all);
        assert_eq!(
            end[&delivered],
            collector.received.lock().ids.len() as u64,
            "{output}"
        );
        assert_eq!(end[&delivered], healed[&delivered] + AFTERWARDS, "{output}");
        assert_eq!(lost > 0, collector.trouble != "restarted", "{output}");
        // A receiver that refuses slowly can fill its queue as well.
        let overflow =
            format!(r#"spanloom_output_dropped_total{{output="{output}",reason="queue_full"}}"#);
        let overflow = if collector.loss == "rejected" {
            end[&overflow]
        } else {
            0
        };
        assert_eq!(end[&delivered] + lost + overflow, all, "{output}");
    }

    // Each output may warn three times in ten seconds, and once for each kind of loss at the end.
    let log = process.stop().stderr;
    let allowed = collectors.len() as u64 * (3 * (began.elapsed().as_secs() / 10 + 1) + 2);
    assert!(log.matches("WARN").count() as u64 <= allowed, "{log}");
    for cause in [
        "refused",
        "no response in",
        "HTTP 429",
        "Unavailable",
        "HTTP 400",
        "its queue is full",
    ] {
        assert!(log.contains(cause), "{cause} is not in\n{log}");
    }
}
