//! GPU capture through the real cudarc and the committed PTX, against a test-only `libcuda`.

#![allow(
    unsafe_code,
    reason = "raw CUDA handles, and the fake driver's controls"
)]

mod capture;
mod fake;
mod faults;
mod loading;
mod statistics;
mod streams;
mod timers;

use std::sync::Arc;
use std::time::Duration;

use cudarc::driver::sys::CUstream;
use cudarc::driver::{CudaContext, CudaStream, result};
use serde_json::Value;
use spanloom::SpanHandle;
use spanloom::gpu::{DeviceData, GpuCapture};
use spanloom::inference::{DataType, TensorRole};

use self::fake::Fake;
use crate::support::{PATIENCE, Rig};
use crate::triton::tensors::tracing_tensors;

const OUTPUT: TensorRole = TensorRole::BackendOutput;
/// The default `gpu.pool_size` of these tests, and the kernels' results.
const PINNED: u64 = (4 << 20) + 81_920;
const UNKNOWN_ERROR: i32 = 999;

struct Bench {
    rig: Rig,
    gpu: GpuCapture,
    stream: Arc<CudaStream>,
    pinned_before: u64,
    fake: Fake,
}

impl Bench {
    fn new(settings: &[(&str, &str)]) -> Self {
        let bench = Self::unprepared(settings);
        bench.gpu.prepare(0).unwrap();
        bench
    }

    fn unprepared(settings: &[(&str, &str)]) -> Self {
        let defaults = [("gpu.pool_size", "4MiB"), ("gpu.copy_timeout", "1h")];
        let rig = tracing_tensors(&[&defaults, settings].concat());
        let fake = Fake::take_turn();
        Self {
            gpu: GpuCapture::new(&rig.host).unwrap(),
            stream: CudaContext::new(0).unwrap().new_stream().unwrap(),
            pinned_before: fake.pinned_bytes(),
            rig,
            fake,
        }
    }

    fn request(&self) -> spanloom::Span {
        self.rig.host.tracer().request("request").start()
    }

    /// Queues the work that writes `bytes` to new memory.
    fn upload(&self, bytes: &[u8]) -> DeviceData {
        self.upload_on(self.stream.cu_stream(), bytes, 0)
    }

    fn upload_on(&self, stream: CUstream, bytes: &[u8], misalignment: usize) -> DeviceData {
        self.upload_to(self.fake.allocate(bytes.len(), misalignment), stream, bytes)
    }

    fn upload_to(&self, pointer: u64, stream: CUstream, bytes: &[u8]) -> DeviceData {
        // SAFETY: the memory has that size, and lasts as long as the bench's context.
        unsafe {
            result::memcpy_htod_async(pointer, bytes, stream).unwrap();
            DeviceData::new(pointer, bytes.len(), stream.cast())
        }
    }

    fn capture(&self, span: &SpanHandle, dtype: DataType, shape: &[i64], data: DeviceData) {
        self.gpu.add_tensor(span, OUTPUT, "T", dtype, shape, data);
    }

    /// One request with one tensor of this many bytes.
    fn capture_bytes(&self, bytes: usize) {
        let data = self.upload(&vec![1; bytes]);
        self.capture(&self.request(), DataType::Bool, &[bytes as i64], data);
    }

    /// The attributes of each tensor since the last call, once all have been written.
    fn events(&self) -> Vec<Value> {
        let events = self.rig.spans().into_iter().flat_map(|span| span.events);
        let tensors = events.filter(|event| event.0 == "tensor");
        tensors.map(|event| event.2).collect()
    }

    /// One of those attributes.
    fn each(&self, key: &str) -> Value {
        self.events()
            .iter()
            .map(|event| event[key].clone())
            .collect()
    }

    fn problems(&self) -> Value {
        self.each("tensor.problem")
    }

    /// Shuts down, checks that the driver agrees on what is left allocated, and returns the
    /// pinned bytes, the work that is set aside, and the handles that were not released.
    fn shut_down(self, timeout: Duration) -> (u64, u64, usize) {
        let stats = self.gpu.shutdown(timeout);
        let pinned = self.fake.pinned_bytes() - self.pinned_before;
        assert_eq!((stats.pinned_bytes, stats.in_flight), (pinned, 0));
        let leaks = self.fake.leaks();
        self.fake.fail("", 0);
        self.fake.run_all();
        self.fake.calls();
        (stats.pinned_bytes, stats.set_aside, leaks)
    }

    /// Shuts down, and checks that nothing is left.
    fn finish(self) {
        assert_eq!(self.shut_down(PATIENCE), (0, 0, 0));
    }
}

fn floats(numbers: &[f32]) -> Vec<u8> {
    numbers
        .iter()
        .flat_map(|number| number.to_le_bytes())
        .collect()
}
