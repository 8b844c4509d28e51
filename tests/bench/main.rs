//! `cargo bench -p spanloom [-- GROUP...]`: Spanloom and its peers, in one run.
//! docs/performance.md gives the method.

#![allow(
    clippy::unwrap_used,
    clippy::print_stdout,
    reason = "a measurement that goes wrong ends the run, and the report is its output"
)]

mod calls;
mod client;
mod collect;
mod envoy;
mod export;
mod footprint;
mod forms;
mod latency;
mod process;
mod recording;
mod scale;
mod server;
mod streams;
mod subject;
mod tracers;
mod triton;

const GROUPS: [(&str, fn()); 16] = [
    ("record", recording::sampled),
    ("slow", recording::slow),
    ("threads", recording::threads),
    ("unsampled", recording::unsampled),
    ("metered", recording::metered),
    ("scale", scale::run),
    ("export", export::run),
    ("proxy", latency::chat),
    ("calls", calls::run),
    ("cores", calls::cores),
    ("stream", streams::run),
    ("envoy", envoy::run),
    ("collect", collect::run),
    ("tensors", triton::through_the_proxy),
    ("inside", triton::inside),
    ("footprint", footprint::run),
];

fn main() {
    let mut wanted: Vec<_> = std::env::args().skip(1).collect();
    if wanted == [server::FLAG] {
        return server::run();
    }
    if wanted == [envoy::FLAG] {
        return envoy::be_the_processor();
    }
    if wanted.first().is_some_and(|flag| flag == subject::FLAG) {
        return subject::run(&wanted[1]);
    }
    wanted.retain(|argument| argument != "--bench");
    let names = GROUPS.map(|(name, _)| name);
    if let Some(unknown) = wanted.iter().find(|name| !names.contains(&name.as_str())) {
        eprintln!("there is no group `{unknown}`; name any of {names:?}, or none for all");
        std::process::exit(2);
    }
    for (name, run) in GROUPS {
        if wanted.is_empty() || wanted.iter().any(|wanted| wanted == name) {
            run();
        }
    }
}

fn figure(name: &str, value: f64, unit: &str) {
    println!("figure {name} {value:.1} {unit}");
}

fn ratio(name: &str, ours: f64, theirs: f64) {
    println!("ratio {name} {:.3}", ours / theirs);
}

fn median(samples: Vec<f64>) -> f64 {
    quantile(samples, 0.5)
}

fn quantile(mut samples: Vec<f64>, share: f64) -> f64 {
    samples.sort_by(f64::total_cmp);
    samples[(samples.len() as f64 * share) as usize]
}
