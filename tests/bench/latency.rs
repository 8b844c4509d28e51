//! The latency that the proxy adds to a call.

use std::time::Instant;

use crate::client::{self, Client};
use crate::process::{DELIVERED, Process};
use crate::server::{self, CHAT};
use crate::{figure, median, ratio};

/// The ways to the server take turns of this many calls, and the first round is not counted.
const TURN: usize = 200;
const CHAT_ROUNDS: usize = 51;

const ELEMENTS: usize = 1_000_000;
const TENSOR_ROUNDS: usize = 16;

pub(crate) fn chat() {
    let (upstream, receiver) = (Process::server(), Process::server());
    let output = format!("--output=otlp-http=http://{}", receiver.address);
    let mut proxy = Process::proxy(upstream.address, &[&output]);
    let nginx = Process::nginx(upstream.address);

    let request = CHAT.request();
    let mut clients = [&upstream, &nginx, &proxy].map(|to| Client::connect(to.address));
    let mut times = [const { Vec::new() }; 3];
    for _ in 0..CHAT_ROUNDS {
        for (client, times) in clients.iter_mut().zip(&mut times) {
            for _ in 0..TURN {
                let (seconds, response) = timed(client, request.as_bytes());
                assert_eq!(response, CHAT.chunks[0]);
                times.push(seconds * 1e6);
            }
        }
    }
    proxy.wait_for_metric(DELIVERED, CHAT_ROUNDS * TURN);
    assert_eq!(server::spans_at(receiver.address), CHAT_ROUNDS * TURN);

    let [direct, nginx, ours] = times.map(|mut times| median(times.split_off(TURN)));
    figure("chat_direct", direct, "us");
    figure("chat_added_by_nginx", nginx - direct, "us");
    figure("chat_added_by_spanloom", ours - direct, "us");
    ratio("proxy_vs_nginx", ours - direct, nginx - direct);
}

pub(crate) fn tensors() {
    let flags = |file: &str| {
        let file = format!("triton,file={file}");
        let settings = [&*file, "rate=1", "level=TIMESTAMPS", "level=TENSORS"];
        settings.map(|setting| format!("--trace-config={setting}"))
    };
    let plain = Process::triton(|_| Vec::new());
    let tracing = Process::triton(|folder| flags(&format!("{}/trace", folder.display())).into());
    let mut proxy = Process::proxy(
        plain.address,
        &flags("trace").each_ref().map(|flag| &**flag),
    );

    let request = inference();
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

fn timed<'a>(client: &'a mut Client, request: &[u8]) -> (f64, &'a [u8]) {
    let began = Instant::now();
    let response = client.call(request);
    (began.elapsed().as_secs_f64(), response)
}

/// A request with binary tensors both ways, as `tritonclient` sends it.
fn inference() -> Vec<u8> {
    let json = serde_json::json!({
        "inputs": [{
            "name": "IN",
            "datatype": "FP32",
            "shape": [ELEMENTS],
            "parameters": { "binary_data_size": 4 * ELEMENTS },
        }],
        "parameters": { "binary_data_output": true },
    })
    .to_string();
    let header = format!("Inference-Header-Content-Length: {}\r\n", json.len());
    let head = client::post_head("/v2/models/scale/infer", &header, json.len() + 4 * ELEMENTS);
    let mut random = fastrand::Rng::with_seed(1);
    let data = (0..ELEMENTS).flat_map(|_| random.f32().to_le_bytes());
    (head + &json).bytes().chain(data).collect()
}
