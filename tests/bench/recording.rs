//! What a request costs its own thread, and what it costs the process.

use std::sync::Barrier;
use std::time::{Duration, Instant};

use rustix::time::{ClockId, clock_gettime};

use crate::tracers::{Fastrace, SPANS, Sdk, Spanloom, Tracer};
use crate::{figure, median, quantile, ratio};

/// Requests come in bursts, with pauses in which every tracer can export them.
const BURST: usize = 100;
const PAUSE: Duration = Duration::from_millis(4);
const BURSTS: usize = 25;
/// The tracers take turns, so that a change in the machine's speed meets them all. The first
/// round is not counted.
const ROUNDS: usize = 62;
const REQUESTS: usize = ROUNDS * BURSTS * BURST;

const SLOW_INTERVAL: Duration = Duration::from_millis(100);
const SLOW_REQUESTS: usize = 200;

const THREADS: usize = 2;
const THREAD_ROUNDS: usize = 31;

const RELEASED_GENAI: &str = concat!(
    env!("CARGO_MANIFEST_DIR"),
    "/../tests/fixtures/release-aa8b4e4/plugins/genai.wasm"
);

/// Medians, in nanoseconds for one request.
struct Cost {
    own_thread: f64,
    process: f64,
}

pub(crate) fn sampled() {
    let tracers = (Spanloom::new(1.0), Sdk::new(1.0), Fastrace::new());
    let [ours, sdk, fastrace] = measure([&tracers.0, &tracers.1, &tracers.2], REQUESTS * SPANS);
    assert_eq!(tracers.0.edited(), REQUESTS as u64);

    figure("record_spanloom", ours.own_thread, "ns");
    figure("record_sdk", sdk.own_thread, "ns");
    figure("record_fastrace", fastrace.own_thread, "ns");
    figure("pipeline_spanloom", ours.process, "ns");
    figure("pipeline_sdk", sdk.process, "ns");
    ratio("record_vs_sdk", ours.own_thread, sdk.own_thread);
    ratio("record_vs_fastrace", ours.own_thread, fastrace.own_thread);
    ratio("pipeline_vs_sdk", ours.process, sdk.process);
}

/// Single requests, which find the host's threads asleep and the caches cold.
pub(crate) fn slow() {
    let tracers: [&dyn Tracer; 2] = [&Spanloom::new(1.0), &Sdk::new(1.0)];
    let mut times = [const { Vec::new() }; 2];
    for _ in 0..SLOW_REQUESTS {
        for (tracer, times) in tracers.iter().zip(&mut times) {
            std::thread::sleep(SLOW_INTERVAL / 2);
            let began = Instant::now();
            tracer.request();
            times.push(began.elapsed().as_nanos() as f64);
        }
    }
    for tracer in tracers {
        tracer.flush();
        assert_eq!(tracer.arrived(), SLOW_REQUESTS * SPANS);
    }
    let [ours, sdk] = times.map(median);
    figure("record_slow_spanloom", ours, "ns");
    figure("record_slow_sdk", sdk, "ns");
    ratio("record_slow_vs_sdk", ours, sdk);
}

pub(crate) fn threads() {
    let tracers: [&dyn Tracer; 2] = [&Spanloom::new(1.0), &Sdk::new(1.0)];
    let mut times = [const { Vec::new() }; 2];
    for _ in 0..THREAD_ROUNDS {
        for (&tracer, times) in tracers.iter().zip(&mut times) {
            times.extend(round_on_threads(tracer));
        }
    }
    for tracer in tracers {
        assert_eq!(tracer.arrived(), times[0].len() * SPANS);
    }
    let counted = times.map(|mut times| times.split_off(THREADS * BURSTS * BURST));
    let mean = |burst: &[f64]| burst.iter().sum::<f64>() / BURST as f64;
    let [ours, sdk] =
        (counted.each_ref()).map(|times| median(times.chunks(BURST).map(mean).collect()));
    let [our_p99, sdk_p99] = counted.map(|times| quantile(times, 0.99));
    figure("record_threads_spanloom", ours, "ns");
    figure("record_threads_sdk", sdk, "ns");
    figure("record_threads_p99_spanloom", our_p99, "ns");
    figure("record_threads_p99_sdk", sdk_p99, "ns");
    ratio("record_threads_vs_sdk", ours, sdk);
    ratio("record_threads_p99_vs_sdk", our_p99, sdk_p99);
}

/// The pipeline with a plugin of WIT 1.0.0, and with none.
pub(crate) fn plugins() {
    let released = Spanloom::with(&[("plugins.genai.path", RELEASED_GENAI)]);
    let none = Spanloom::with(&[("plugins.genai.enabled", "false")]);
    let [old, bare, sdk] = measure([&released, &none, &Sdk::new(1.0)], REQUESTS * SPANS);
    assert_eq!(released.edited(), REQUESTS as u64);
    figure("pipeline_wit_1_0_0", old.process, "ns");
    figure("pipeline_no_plugin", bare.process, "ns");
    ratio("pipeline_wit_1_0_0_vs_sdk", old.process, sdk.process);
    ratio("pipeline_no_plugin_vs_sdk", bare.process, sdk.process);
}

/// A request that is measured and not sampled, beside one that the SDK exports.
pub(crate) fn metered() {
    let ours = Spanloom::with(&[("sampling.ratio", "0"), ("metrics.enabled", "true")]);
    let sdk = Sdk::new(1.0);
    let [metered, exported] = costs([&ours, &sdk], PAUSE);
    assert_eq!(
        (ours.measured(), ours.arrived(), sdk.arrived()),
        (REQUESTS, 0, REQUESTS * SPANS)
    );
    figure("metered_spanloom", metered.process, "ns");
    figure("metered_sdk", exported.process, "ns");
    ratio("metered_vs_sdk", metered.process, exported.process);
}

pub(crate) fn unsampled() {
    let [ours, sdk] = measure([&Spanloom::new(0.0), &Sdk::new(0.0)], 0);
    figure("unsampled_spanloom", ours.own_thread, "ns");
    figure("unsampled_sdk", sdk.own_thread, "ns");
    ratio("unsampled_vs_sdk", ours.own_thread, sdk.own_thread);
}

fn measure<const N: usize>(tracers: [&dyn Tracer; N], spans: usize) -> [Cost; N] {
    let pause = if spans > 0 { PAUSE } else { Duration::ZERO };
    let costs = costs(tracers, pause);
    for (at, tracer) in tracers.iter().enumerate() {
        assert_eq!(tracer.arrived(), spans, "tracer {at} dropped spans");
    }
    costs
}

fn costs<const N: usize>(tracers: [&dyn Tracer; N], pause: Duration) -> [Cost; N] {
    let rounds: Vec<_> = (0..ROUNDS)
        .map(|_| tracers.map(|tracer| round(tracer, pause)))
        .collect();
    std::array::from_fn(|at| {
        let costs = || rounds[1..].iter().map(|round| &round[at]);
        Cost {
            own_thread: median(costs().map(|cost| cost.own_thread).collect()),
            process: median(costs().map(|cost| cost.process).collect()),
        }
    })
}

fn round(tracer: &dyn Tracer, pause: Duration) -> Cost {
    let before = process_nanos();
    let burst = |_| {
        std::thread::sleep(pause);
        let began = Instant::now();
        (0..BURST).for_each(|_| tracer.request());
        began.elapsed().as_nanos() as f64 / BURST as f64
    };
    let bursts = (0..BURSTS).map(burst).collect();
    tracer.flush();
    Cost {
        process: (process_nanos() - before) / (BURSTS * BURST) as f64,
        own_thread: median(bursts),
    }
}

/// The nanoseconds of each request, burst by burst. The threads begin each burst together.
fn round_on_threads(tracer: &dyn Tracer) -> Vec<f64> {
    let together = Barrier::new(THREADS);
    let record = || {
        let mut times = Vec::with_capacity(BURSTS * BURST);
        for _ in 0..BURSTS {
            std::thread::sleep(PAUSE * THREADS as u32);
            together.wait();
            let mut last = Instant::now();
            for _ in 0..BURST {
                tracer.request();
                let began = std::mem::replace(&mut last, Instant::now());
                times.push((last - began).as_nanos() as f64);
            }
        }
        times
    };
    let times = std::thread::scope(|scope| {
        let threads = [(); THREADS].map(|()| scope.spawn(record));
        threads.map(|thread| thread.join().unwrap()).concat()
    });
    tracer.flush();
    times
}

/// The processor time of all threads.
pub(crate) fn process_nanos() -> f64 {
    let time = clock_gettime(ClockId::ProcessCPUTime);
    time.tv_sec as f64 * 1e9 + time.tv_nsec as f64
}
