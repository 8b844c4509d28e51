//! What a request costs its own thread, and what it costs the process.

use std::time::Duration;

use crate::subject::{Cost, Counts, Kind, Load, Subject};
use crate::tracers::SPANS;
use crate::{figure, median, quantile, ratio};

const BURSTS: Load = Load {
    burst: 100,
    bursts: 25,
    pause: Duration::from_millis(4),
};
/// 50 requests a second. Each finds the tracer's threads asleep and the caches cold.
const TRICKLE: Load = Load {
    burst: 1,
    bursts: 150,
    pause: Duration::from_millis(20),
};
/// The tracers take turns, so that a change in the machine's speed meets them all. The first
/// round is not counted.
const ROUNDS: usize = 62;
const TRICKLE_ROUNDS: usize = 6;
const THREAD_ROUNDS: usize = 31;
const THREADS: usize = 2;

pub(crate) fn sampled() {
    let subjects = [
        Subject::spanloom(&[]),
        Subject::spanloom(&[("plugins.genai.enabled", "false")]),
        Subject::start(Kind::Sdk(1.0)),
        Subject::start(Kind::Fastrace),
    ];
    let [ours, bare, sdk, fastrace] = measure(subjects, BURSTS, ROUNDS, exported);
    figure("record_spanloom", ours.own_thread, "ns");
    figure("record_sdk", sdk.own_thread, "ns");
    figure("record_fastrace", fastrace.own_thread, "ns");
    figure("pipeline_spanloom", ours.process, "ns");
    figure("pipeline_no_plugin", bare.process, "ns");
    figure("pipeline_sdk", sdk.process, "ns");
    ratio("record_vs_sdk", ours.own_thread, sdk.own_thread);
    ratio("record_vs_fastrace", ours.own_thread, fastrace.own_thread);
    ratio("pipeline_vs_sdk", ours.process, sdk.process);
    ratio("pipeline_no_plugin_vs_sdk", bare.process, sdk.process);
}

pub(crate) fn slow() {
    let subjects = [Subject::spanloom(&[]), Subject::start(Kind::Sdk(1.0))];
    let [ours, sdk] = measure(subjects, TRICKLE, TRICKLE_ROUNDS, exported);
    figure("record_slow_spanloom", ours.own_thread, "ns");
    figure("record_slow_sdk", sdk.own_thread, "ns");
    figure("pipeline_slow_spanloom", ours.process, "ns");
    figure("pipeline_slow_sdk", sdk.process, "ns");
    ratio("record_slow_vs_sdk", ours.own_thread, sdk.own_thread);
    ratio("pipeline_slow_vs_sdk", ours.process, sdk.process);
}

pub(crate) fn threads() {
    let mut subjects = [Subject::spanloom(&[]), Subject::start(Kind::Sdk(1.0))];
    let mut times = [const { Vec::new() }; 2];
    for _ in 0..THREAD_ROUNDS {
        for (subject, times) in subjects.iter_mut().zip(&mut times) {
            times.extend(subject.round_on_threads(BURSTS, THREADS));
        }
    }
    for subject in &mut subjects {
        assert_eq!(subject.counts(), exported(times[0].len()));
    }
    let counted = times.map(|mut times| times.split_off(THREADS * BURSTS.bursts * BURSTS.burst));
    let mean = |burst: &[f64]| burst.iter().sum::<f64>() / burst.len() as f64;
    let [ours, sdk] =
        (counted.each_ref()).map(|times| median(times.chunks(BURSTS.burst).map(mean).collect()));
    let [our_p99, sdk_p99] = counted.map(|times| quantile(times, 0.99));
    figure("record_threads_spanloom", ours, "ns");
    figure("record_threads_sdk", sdk, "ns");
    figure("record_threads_p99_spanloom", our_p99, "ns");
    figure("record_threads_p99_sdk", sdk_p99, "ns");
    ratio("record_threads_vs_sdk", ours, sdk);
    ratio("record_threads_p99_vs_sdk", our_p99, sdk_p99);
}

/// A request that is measured and not sampled.
pub(crate) fn metered() {
    let ours = Subject::spanloom(&[("sampling.ratio", "0"), ("metrics.enabled", "true")]);
    let only_measured = |measured| Counts {
        arrived: 0,
        measured,
    };
    let [ours, sdk] = measure(
        [ours, Subject::start(Kind::SdkMetrics)],
        BURSTS,
        ROUNDS,
        only_measured,
    );
    figure("metered_spanloom", ours.process, "ns");
    figure("metered_sdk", sdk.process, "ns");
    ratio("metered_vs_sdk", ours.process, sdk.process);
}

pub(crate) fn unsampled() {
    let subjects = [
        Subject::spanloom(&[("sampling.ratio", "0")]),
        Subject::start(Kind::Sdk(0.0)),
    ];
    let load = Load {
        pause: Duration::ZERO,
        ..BURSTS
    };
    let [ours, sdk] = measure(subjects, load, ROUNDS, |_| Counts::default());
    figure("unsampled_spanloom", ours.own_thread, "ns");
    figure("unsampled_sdk", sdk.own_thread, "ns");
    ratio("unsampled_vs_sdk", ours.own_thread, sdk.own_thread);
}

fn exported(requests: usize) -> Counts {
    Counts {
        arrived: requests * SPANS,
        measured: 0,
    }
}

/// The medians. `expected` is given the number of requests.
fn measure<const N: usize>(
    mut subjects: [Subject; N],
    load: Load,
    rounds: usize,
    expected: fn(usize) -> Counts,
) -> [Cost; N] {
    let all =
        Vec::from_iter((0..rounds).map(|_| subjects.each_mut().map(|subject| subject.round(load))));
    std::array::from_fn(|at| {
        assert_eq!(
            subjects[at].counts(),
            expected(rounds * load.bursts * load.burst),
            "tracer {at}"
        );
        let costs = || all[1..].iter().map(|round| &round[at]);
        Cost {
            own_thread: median(costs().map(|cost| cost.own_thread).collect()),
            process: median(costs().map(|cost| cost.process).collect()),
        }
    })
}
