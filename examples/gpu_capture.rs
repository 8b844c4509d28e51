//! Captures a GPU tensor, checks the values, and compares the request thread's time with that of a
//! blocking copy. It exits non-zero if there is no GPU, or if a value is wrong.
//!
//! ```sh
//! cargo run --release --example gpu_capture --features cuda-12000,cudarc-0_19
//! ```

use std::error::Error;
use std::io::Write;
use std::process::ExitCode;
use std::time::{Duration, Instant};

use cudarc::driver::CudaContext;
use spanloom::Host;
use spanloom::gpu::GpuCapture;
use spanloom::inference::TensorRole;

const ELEMENTS: usize = 1 << 20;
const ROUNDS: usize = 5;
const PATIENCE: Duration = Duration::from_secs(60);

fn main() -> ExitCode {
    let Err(error) = run() else {
        return ExitCode::SUCCESS;
    };
    eprintln!("error: {error}");
    ExitCode::FAILURE
}

fn run() -> Result<(), Box<dyn Error>> {
    let path = std::env::temp_dir().join(format!("gpu_capture-{}.json", std::process::id()));
    let host = Host::builder()
        .set("sampling.level", "tensors")
        .output("triton", path.display())
        .build()?;
    let checked = measure(&host).and_then(|times| {
        host.shutdown(PATIENCE)?;
        check(&std::fs::read(&path)?)?;
        Ok(times)
    });
    std::fs::remove_file(&path)?;
    let [capture, blocking] = checked?;
    let mut out = std::io::stdout();
    writeln!(
        out,
        "all {ROUNDS} x {ELEMENTS} captured FP32 values are right"
    )?;
    writeln!(
        out,
        "request thread, median: capture {capture:.1?}, blocking copy {blocking:.1?}"
    )?;
    Ok(())
}

fn known(round: usize) -> Vec<f32> {
    (0..ELEMENTS)
        .map(|index| (index + round) as f32 / 4.0)
        .collect()
}

fn measure(host: &Host) -> Result<[Duration; 2], Box<dyn Error>> {
    let gpu = GpuCapture::new(host)?;
    // This comes first because cudarc panics where there is no driver.
    gpu.prepare(0)
        .map_err(|error| format!("this example needs a GPU: {error}"))?;
    let stream = CudaContext::new(0)?.new_stream()?;
    let (mut captures, mut copies) = (Vec::new(), Vec::new());
    for round in 0..ROUNDS {
        let mut tensor = stream.clone_htod(&known(round))?;
        stream.synchronize()?;
        let span = host.tracer().request("request").start();

        let began = Instant::now();
        gpu.add_slice(
            &span,
            TensorRole::BackendOutput,
            "OUT",
            &[ELEMENTS as i64],
            &tensor.as_view(),
            &stream,
        );
        captures.push(began.elapsed());
        // The capture must have the values from before this.
        stream.memcpy_htod(&vec![-1.0; ELEMENTS], &mut tensor)?;
        stream.synchronize()?;

        let began = Instant::now();
        let copied = stream.clone_dtoh(&tensor)?;
        stream.synchronize()?;
        copies.push(began.elapsed());
        drop(copied);
    }
    let stats = gpu.shutdown(PATIENCE);
    if stats.captured != ROUNDS as u64 {
        return Err(format!("not every tensor was captured: {stats:?}").into());
    }
    Ok([captures, copies].map(|mut times| {
        times.sort();
        times[ROUNDS / 2]
    }))
}

fn check(file: &[u8]) -> Result<(), Box<dyn Error>> {
    let records: Vec<serde_json::Value> = serde_json::from_slice(file)?;
    for round in 0..ROUNDS {
        let data = records
            .get(round)
            .and_then(|record| record["tensor"]["data"].as_str());
        let values: Result<Vec<f32>, _> = data
            .ok_or("a tensor is missing")?
            .split(',')
            .map(str::parse)
            .collect();
        if values? != known(round) {
            return Err(format!("the values of round {round} are wrong").into());
        }
    }
    Ok(())
}
