//! A tracer in a process of its own, so that it shares no heap, threads or caches with its peers.

use std::io::{BufRead, BufReader, Write};
use std::process::{Child, ChildStdout, Command, Stdio};
use std::sync::Barrier;
use std::time::{Duration, Instant};

use rustix::time::{ClockId, clock_gettime};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::median;
use crate::tracers::{Call, Fastrace, Sdk, SdkMetrics, Spanloom, Tracer};

pub(crate) const FLAG: &str = "--be-a-tracer";

pub(crate) struct Subject {
    child: Child,
    replies: BufReader<ChildStdout>,
}

#[derive(Deserialize, Serialize)]
pub(crate) enum Kind {
    /// With these settings.
    Spanloom(Vec<(String, String)>),
    /// With this sampling ratio.
    Sdk(f64),
    SdkMetrics,
    Fastrace,
}

/// Requests come in bursts, with pauses in which a tracer can export them.
#[derive(Clone, Copy, Deserialize, Serialize)]
pub(crate) struct Load {
    pub(crate) burst: usize,
    pub(crate) bursts: usize,
    pub(crate) pause: Duration,
}

/// In nanoseconds for one request.
#[derive(Deserialize, Serialize)]
pub(crate) struct Cost {
    pub(crate) own_thread: f64,
    pub(crate) process: f64,
}

#[derive(Debug, Default, PartialEq, Deserialize, Serialize)]
pub(crate) struct Counts {
    /// Spans at the receiver.
    pub(crate) arrived: usize,
    /// Requests in the metrics.
    pub(crate) measured: usize,
}

#[derive(Deserialize, Serialize)]
enum Order {
    Round(Load),
    RoundOnThreads(Load, usize),
    Count,
}

impl Subject {
    pub(crate) fn start(kind: Kind) -> Self {
        let mut command = Command::new(std::env::current_exe().unwrap());
        command.args([FLAG, &serde_json::to_string(&kind).unwrap()]);
        let mut child = command
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        let replies = BufReader::new(child.stdout.take().unwrap());
        Self { child, replies }
    }

    pub(crate) fn spanloom(settings: &[(&str, &str)]) -> Self {
        let owned = settings
            .iter()
            .map(|&(key, value)| (key.into(), value.into()));
        Self::start(Kind::Spanloom(owned.collect()))
    }

    pub(crate) fn round(&mut self, load: Load) -> Cost {
        self.ask(&Order::Round(load))
    }

    /// The nanoseconds of each request, burst by burst. The threads begin each burst together.
    pub(crate) fn round_on_threads(&mut self, load: Load, threads: usize) -> Vec<f64> {
        self.ask(&Order::RoundOnThreads(load, threads))
    }

    pub(crate) fn counts(&mut self) -> Counts {
        self.ask(&Order::Count)
    }

    fn ask<T: DeserializeOwned>(&mut self, order: &Order) -> T {
        let orders = self.child.stdin.as_mut().unwrap();
        writeln!(orders, "{}", serde_json::to_string(order).unwrap()).unwrap();
        let mut reply = String::new();
        self.replies.read_line(&mut reply).unwrap();
        serde_json::from_str(&reply).unwrap()
    }
}

impl Drop for Subject {
    fn drop(&mut self) {
        // This closes its input.
        self.child.wait().unwrap();
    }
}

/// The other process.
pub(crate) fn run(kind: &str) {
    let tracer: Box<dyn Tracer> = match serde_json::from_str(kind).unwrap() {
        Kind::Spanloom(settings) => Box::new(Spanloom::new(&settings)),
        Kind::Sdk(ratio) => Box::new(Sdk::new(ratio)),
        Kind::SdkMetrics => Box::new(SdkMetrics::new()),
        Kind::Fastrace => Box::new(Fastrace::new()),
    };
    let calls = Call::many();
    for order in std::io::stdin().lines() {
        let reply = match serde_json::from_str(&order.unwrap()).unwrap() {
            Order::Round(load) => serde_json::to_string(&round(&*tracer, &calls, load)),
            Order::RoundOnThreads(load, threads) => {
                serde_json::to_string(&round_on_threads(&*tracer, &calls, load, threads))
            }
            Order::Count => serde_json::to_string(&tracer.counts()),
        };
        println!("{}", reply.unwrap());
    }
}

fn round(tracer: &dyn Tracer, calls: &[Call], load: Load) -> Cost {
    let before = process_nanos();
    let mut calls = calls.iter().cycle();
    let burst = |_| {
        std::thread::sleep(load.pause);
        let began = Instant::now();
        calls
            .by_ref()
            .take(load.burst)
            .for_each(|call| tracer.request(call));
        began.elapsed().as_nanos() as f64 / load.burst as f64
    };
    let bursts = (0..load.bursts).map(burst).collect();
    tracer.flush();
    Cost {
        process: (process_nanos() - before) / (load.bursts * load.burst) as f64,
        own_thread: median(bursts),
    }
}

fn round_on_threads(tracer: &dyn Tracer, calls: &[Call], load: Load, threads: usize) -> Vec<f64> {
    let together = Barrier::new(threads);
    let record = || {
        let mut times = Vec::with_capacity(load.bursts * load.burst);
        let mut calls = calls.iter().cycle();
        for _ in 0..load.bursts {
            std::thread::sleep(load.pause * threads as u32);
            together.wait();
            let mut last = Instant::now();
            for call in calls.by_ref().take(load.burst) {
                tracer.request(call);
                let began = std::mem::replace(&mut last, Instant::now());
                times.push((last - began).as_nanos() as f64);
            }
        }
        times
    };
    let times = std::thread::scope(|scope| {
        let threads = Vec::from_iter((0..threads).map(|_| scope.spawn(record)));
        threads
            .into_iter()
            .flat_map(|thread| thread.join().unwrap())
            .collect()
    });
    tracer.flush();
    times
}

/// The processor time of all threads.
pub(crate) fn process_nanos() -> f64 {
    let time = clock_gettime(ClockId::ProcessCPUTime);
    time.tv_sec as f64 * 1e9 + time.tv_nsec as f64
}
