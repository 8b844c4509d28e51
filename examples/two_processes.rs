//! A diffusion pipeline in two processes, traced as one request. The work is make-believe.
//!
//! ```sh
//! spanloom collect &
//! OTEL_EXPORTER_OTLP_ENDPOINT=http://127.0.0.1:4317 cargo run --example two_processes
//! ```
//!
//! With the argument `--relay`, a third process that has tracing off stands between the two.

use std::error::Error;
use std::process::Command;
use std::thread::sleep;
use std::time::Duration;

use spanloom::inference::{DataType, TensorRole};
use spanloom::{Host, SpanHandle, stage};

type Result<T = ()> = std::result::Result<T, Box<dyn Error>>;

const MODULE: &str = "diffusion";
const STEPS: u64 = 4;

fn main() -> Result {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    let role = arguments.first().map_or("", String::as_str);
    let context = arguments.get(1).and_then(|text| text.parse().ok());
    let level = if role == "relay" {
        "off"
    } else {
        "timestamps,tensors"
    };
    let host = Host::builder().set("sampling.level", level).build()?;

    let request = host
        .tracer()
        .request(if role == "worker" {
            "worker"
        } else {
            "generate"
        })
        .parent(context)
        .start();
    match role {
        "worker" => work(&request)?,
        "relay" => call("worker", &request)?,
        _ => schedule(&request, if role == "--relay" { "relay" } else { "worker" })?,
    }
    request.end();
    Ok(host.shutdown(Duration::from_secs(10))?)
}

fn schedule(request: &SpanHandle, next: &str) -> Result {
    stage::label_thread("scheduler", &[]);
    request
        .image_request()
        .model("toy")
        .width(64)
        .height(64)
        .steps(STEPS)
        .guidance(7.5);
    request.in_stage(MODULE, "InputValidationStage", 1, |_| pause(2))?;
    request.in_stage(MODULE, "scheduler_dispatch", 1, |_| call(next, request))
}

/// Any channel would do for the context. This one is a command line.
fn call(role: &str, request: &SpanHandle) -> Result {
    let context = request.handoff().map(|context| context.to_string());
    let status = Command::new(std::env::current_exe()?)
        .arg(role)
        .args(context)
        .status()?;
    if status.success() {
        Ok(())
    } else {
        Err(format!("the {role} ended with {status}").into())
    }
}

fn work(request: &SpanHandle) -> Result {
    stage::label_thread("worker", &[("tp", 0)]);
    request.in_stage(MODULE, "gpu_forward", 2, |forward| {
        forward.in_stage(MODULE, "TextEncodingStage", 3, |_| pause(5))?;
        forward.in_stage(MODULE, "DenoisingStage", 3, |denoising| {
            (0..STEPS).try_for_each(|number| {
                let step = denoising.stage(MODULE, &format!("denoising_step_{number}"), 3);
                let latents =
                    [1.0, -1.0].map(|value: f32| (value / (number + 1) as f32).to_le_bytes());
                step.add_tensor(
                    TensorRole::BackendOutput,
                    "latents",
                    DataType::Fp32,
                    &[2],
                    latents.as_flattened(),
                );
                pause(10)
            })
        })?;
        forward.in_stage(MODULE, "DecodingStage", 3, |_| pause(8))
    })
}

fn pause(millis: u64) -> Result {
    sleep(Duration::from_millis(millis));
    Ok(())
}
