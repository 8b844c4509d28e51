//! Triton's own tracer, beside the proxy and beside the library inside Triton.

use std::path::{Path, PathBuf};
use std::process::Command;

use crate::client::{self, Client};
use crate::latency::{TURN, timed};
use crate::process::{DELIVERED, Process};
use crate::{figure, median, ratio, server};

const ELEMENTS: usize = 1_000_000;
const TENSOR_ROUNDS: usize = 16;
const TIMESTAMP_ROUNDS: usize = 100;
const TO_A_FILE: [&str; 4] = [
    "triton,file=FOLDER/trace",
    "rate=1",
    "level=TIMESTAMPS",
    "level=TENSORS",
];

pub(crate) fn through_the_proxy() {
    let plain = Process::triton("scale", &[]);
    let tracing = Process::triton("scale", &TO_A_FILE);
    let flags = TO_A_FILE.map(|value| format!("--trace-config={}", value.replace("FOLDER/", "")));
    let mut proxy = Process::proxy(plain.address, &flags.each_ref().map(|flag| &**flag));

    let request = inference("scale", ELEMENTS);
    let mut clients = [&plain, &tracing, &proxy].map(|to| Client::connect(to.address));
    let mut times = [const { Vec::new() }; 3];
    let cpu_before = [&plain, &tracing, &proxy].map(Process::cpu_seconds);
    for round in 1..=TENSOR_ROUNDS {
        for (client, times) in clients.iter_mut().zip(&mut times) {
            let (seconds, response) = timed(client, &request);
            assert!(response.len() > 4 * ELEMENTS);
            times.push(seconds * 1e3);
        }
        // Otherwise the writing of this trace would slow the next call, which is a peer's.
        proxy.wait_for_metric(DELIVERED, round);
    }
    // Every element of the input and of the output takes at least a digit and a comma.
    let written = proxy.file("trace").metadata().unwrap().len() as usize;
    assert!(written > TENSOR_ROUNDS * ELEMENTS * 4, "it left out data");

    let [direct, triton, ours] = times.map(|mut times| median(times.split_off(1)));
    figure("tensors_direct", direct, "ms");
    figure("tensors_added_by_triton", triton - direct, "ms");
    figure("tensors_added_by_spanloom", ours - direct, "ms");
    ratio("tensors_vs_triton", ours - direct, triton - direct);

    let cpu_after = [&plain, &tracing, &proxy].map(Process::cpu_seconds);
    let [plain, tracing, ours] =
        [0, 1, 2].map(|at| (cpu_after[at] - cpu_before[at]) * 1e3 / TENSOR_ROUNDS as f64);
    // The untraced server had the proxy's calls as well as its own.
    let triton = tracing - plain / 2.0;
    figure("tensors_cpu_added_by_triton", triton, "ms");
    figure("tensors_cpu_added_by_spanloom", ours, "ms");
    ratio("tensors_cpu_vs_triton", ours, triton);
}

pub(crate) fn inside() {
    let library = library();
    inside_timestamps(&library);
    inside_tensors(&library);
}

/// With the features of this benchmark, so that nothing is built twice.
fn library() -> PathBuf {
    let mut cargo = Command::new(env!("CARGO"));
    // Cargo has set these for us, and ring's build script would run again for them.
    for (name, _) in std::env::vars() {
        if name.starts_with("CARGO_PKG_") || name.starts_with("CARGO_MANIFEST_") {
            cargo.env_remove(name);
        }
    }
    cargo.args([
        "build",
        "--release",
        "--locked",
        "--package=spanloom-triton",
    ]);
    cargo.args(["--package=spanloom", "--lib", "--bench=peers"]);
    assert!(cargo.status().unwrap().success());
    Path::new(env!("CARGO_BIN_EXE_spanloom")).with_file_name("libspanloom_triton.so")
}

fn inside_timestamps(library: &Path) {
    let receivers = [Process::server(), Process::server()];
    let [theirs, ours] = receivers
        .each_ref()
        .map(|to| format!("http://{}", to.address));
    let url = format!("opentelemetry,url={theirs}/v1/traces");
    // At its default of 2,048 it drops spans, and so would do less work.
    let queue = "opentelemetry,bsp_max_queue_size=65536";
    let mode = [
        "mode=opentelemetry",
        &url,
        queue,
        "rate=1",
        "level=TIMESTAMPS",
    ];
    let mut servers = [
        Process::triton("identity", &[]),
        Process::triton("identity", &mode),
        Process::triton_with(
            library,
            "identity",
            &format!("outputs.otlp-http.target = {ours:?}"),
        ),
    ];

    let request = inference("identity", 16);
    let mut clients = servers.each_ref().map(|to| Client::connect(to.address));
    let mut times = [const { Vec::new() }; 3];
    let before = servers.each_ref().map(Process::cpu_seconds);
    for _ in 0..TIMESTAMP_ROUNDS {
        for (client, times) in clients.iter_mut().zip(&mut times) {
            times.extend((0..TURN).map(|_| timed(client, &request).0 * 1e6));
        }
    }
    // The front end, the model and its compute.
    let (calls, spans) = (TIMESTAMP_ROUNDS * TURN, 3 * TIMESTAMP_ROUNDS * TURN);
    servers[2].wait_for_metric(DELIVERED, calls);
    for receiver in &receivers {
        server::wait_for_spans(receiver.address, spans);
    }

    let [plain, triton, ours] =
        [0, 1, 2].map(|at| (servers[at].cpu_seconds() - before[at]) * 1e6 / calls as f64);
    figure("inside_cpu_untraced", plain, "us");
    figure("inside_cpu_added_by_triton", triton - plain, "us");
    figure("inside_cpu_added_by_spanloom", ours - plain, "us");
    ratio("inside_timestamps_vs_triton", ours - plain, triton - plain);
    let [plain, triton, ours] = times.map(median);
    figure("inside_latency_added_by_triton", triton - plain, "us");
    figure("inside_latency_added_by_spanloom", ours - plain, "us");
}

fn inside_tensors(library: &Path) {
    let settings = "sampling.level = 'timestamps,tensors'\noutputs.tensors.target = 'tensors.tar'";
    let mut servers = [
        Process::triton("identity", &[]),
        Process::triton("identity", &TO_A_FILE),
        Process::triton_with(library, "identity", settings),
    ];

    let request = inference("identity", ELEMENTS);
    let mut clients = servers.each_ref().map(|to| Client::connect(to.address));
    let mut times = [const { Vec::new() }; 3];
    for round in 1..=TENSOR_ROUNDS {
        for (client, times) in clients.iter_mut().zip(&mut times) {
            times.push(timed(client, &request).0 * 1e3);
        }
        servers[2].wait_for_metric(DELIVERED, round);
    }
    let written = servers[2].file("tensors.tar").metadata().unwrap().len() as usize;
    assert!(written > TENSOR_ROUNDS * ELEMENTS * 8, "it left out data");

    let [plain, triton, ours] = times.map(|mut times| median(times.split_off(1)));
    figure("inside_tensors_untraced", plain, "ms");
    figure("inside_tensors_added_by_triton", triton - plain, "ms");
    figure("inside_tensors_added_by_spanloom", ours - plain, "ms");
    ratio("inside_tensors_vs_triton", ours - plain, triton - plain);
}

/// A request with binary tensors both ways, as `tritonclient` sends it.
fn inference(model: &str, elements: usize) -> Vec<u8> {
    let json = serde_json::json!({
        "inputs": [{
            "name": "IN",
            "datatype": "FP32",
            "shape": [elements],
            "parameters": { "binary_data_size": 4 * elements },
        }],
        "parameters": { "binary_data_output": true },
    })
    .to_string();
    let header = format!("Inference-Header-Content-Length: {}\r\n", json.len());
    let head = client::post_head(
        &format!("/v2/models/{model}/infer"),
        &header,
        json.len() + 4 * elements,
    );
    let mut random = fastrand::Rng::with_seed(1);
    let data = (0..elements).flat_map(|_| random.f32().to_le_bytes());
    (head + &json).bytes().chain(data).collect()
}
