//! What a request costs its own thread, and what it costs the process.

use std::time::{Duration, Instant};

use rustix::time::{ClockId, clock_gettime};

use crate::tracers::{Fastrace, SPANS, Sdk, Spanloom, Tracer};
use crate::{figure, median, ratio};

/// Requests come in bursts, with pauses in which every tracer can export them.
const BURST: usize = 100;
const PAUSE: Duration = Duration::from_millis(4);
const BURSTS: usize = 25;
/// The tracers take turns, so that a change in the machine's speed meets them all. The first
/// round is not counted.
const ROUNDS: usize = 62;
const REQUESTS: usize = ROUNDS * BURSTS * BURST;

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

pub(crate) fn unsampled() {
    let [ours, sdk] = measure([&Spanloom::new(0.0), &Sdk::new(0.0)], 0);
    figure("unsampled_spanloom", ours.own_thread, "ns");
    figure("unsampled_sdk", sdk.own_thread, "ns");
    ratio("unsampled_vs_sdk", ours.own_thread, sdk.own_thread);
}

fn measure<const N: usize>(tracers: [&dyn Tracer; N], spans: usize) -> [Cost; N] {
    let pause = if spans > 0 { PAUSE } else { Duration::ZERO };
    let rounds: Vec<_> = (0..ROUNDS)
        .map(|_| tracers.map(|tracer| round(tracer, pause)))
        .collect();
    std::array::from_fn(|at| {
        assert_eq!(tracers[at].arrived(), spans, "tracer {at} dropped spans");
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

/// The processor time of all threads.
fn process_nanos() -> f64 {
    let time = clock_gettime(ClockId::ProcessCPUTime);
    time.tv_sec as f64 * 1e9 + time.tv_nsec as f64
}
