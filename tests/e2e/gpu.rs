//! GPU capture through the real cudarc, against the `libcuda` of `tests/fake-cuda`.

#![allow(
    unsafe_code,
    reason = "raw CUDA handles, and the fake driver's controls"
)]

use std::ffi::{CStr, CString, c_char};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use cudarc::driver::{CudaContext, CudaSlice, CudaStream, DevicePtr, result, sys};
use parking_lot::{Mutex, MutexGuard};
use serde_json::{Value, json};
use spanloom::SpanHandle;
use spanloom::gpu::{DeviceData, GpuCapture};
use spanloom::inference::{DataType, TensorRole};

use crate::support::{PATIENCE, Rig, eventually, repository};
use crate::triton::tensors::{cases, decode, tensors, tracing_tensors};

const OUTPUT: TensorRole = TensorRole::BackendOutput;

/// Compiles a `libcuda.so` that calls itself `soname`, and returns its folder.
fn library(source: &Path, folder: &str, soname: &str) -> PathBuf {
    let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join(folder);
    std::fs::create_dir_all(&folder).unwrap();
    let mut rustc = Command::new(std::env::var("RUSTC").unwrap_or("rustc".into()));
    rustc.args([
        "--edition=2024",
        "--crate-type=cdylib",
        "--crate-name=cuda",
        &format!("-Clink-arg=-Wl,-soname,{soname}"),
    ]);
    assert!(
        rustc
            .arg(source)
            .arg("--out-dir")
            .arg(&folder)
            .status()
            .unwrap()
            .success()
    );
    folder
}

/// A folder that has the library of `compiled` under the one name that an installed driver has.
fn installed(compiled: &Path) -> PathBuf {
    let folder = compiled.join("installed");
    std::fs::create_dir_all(&folder).unwrap();
    std::fs::copy(compiled.join("libcuda.so"), folder.join("libcuda.so.1")).unwrap();
    folder
}

static FOLDER: LazyLock<PathBuf> = LazyLock::new(|| {
    let source = repository("tests/fake-cuda/src/lib.rs");
    library(&source, "fake-cuda", "libcuda.so")
});
static INSTALLED: LazyLock<PathBuf> = LazyLock::new(|| installed(&FOLDER));

/// Once it is loaded, a search for `libcuda.so` finds it, also on a machine that has a real one.
static LIBRARY: LazyLock<Mutex<libloading::Library>> = LazyLock::new(|| {
    // SAFETY: the fake has no initialisers.
    Mutex::new(unsafe { libloading::Library::new(FOLDER.join("libcuda.so")) }.unwrap())
});

/// The fake's controls. It has one state, so tests take turns.
struct Fake(MutexGuard<'static, libloading::Library>);

impl Fake {
    fn call<A, R>(&self, name: &str, argument: A) -> R {
        // SAFETY: each use below has the signature of that function, which ignores a spare argument.
        unsafe { self.0.get::<unsafe extern "C" fn(A) -> R>(name).unwrap()(argument) }
    }

    fn run_all(&self) {
        self.call::<usize, ()>("fake_run", 0);
    }

    fn fail(&self, call: &str) {
        self.call::<_, ()>("fake_fail", CString::new(call).unwrap().as_ptr());
    }

    fn pinned_bytes(&self) -> u64 {
        self.call::<usize, usize>("fake_pinned_bytes", 0) as u64
    }

    /// This thread's calls since the last look, after checking that nobody misused the driver.
    fn calls_here(&self) -> Vec<String> {
        // SAFETY: the fake returns a string that it never frees.
        let log = unsafe { CStr::from_ptr(self.call::<usize, *const c_char>("fake_take_log", 0)) }
            .to_str()
            .unwrap();
        assert_eq!(log.lines().find(|line| line.contains("VIOLATION")), None);
        log.lines()
            .filter_map(|line| Some(line.strip_prefix("here ")?.into()))
            .collect()
    }
}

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
        Self::failing_from_the_start("", settings)
    }

    fn failing_from_the_start(call: &str, settings: &[(&str, &str)]) -> Self {
        let rig = tracing_tensors(
            &[
                &[("gpu.pool_size", "4MiB"), ("gpu.copy_timeout", "1h")],
                settings,
            ]
            .concat(),
        );
        let fake = Fake(LIBRARY.lock());
        fake.fail(call);
        let (gpu, stream) = (
            GpuCapture::new(&rig.host).unwrap(),
            CudaContext::new(0).unwrap().new_stream().unwrap(),
        );
        Self {
            rig,
            gpu,
            stream,
            pinned_before: fake.pinned_bytes(),
            fake,
        }
    }

    fn request(&self) -> spanloom::Span {
        self.rig.host.tracer().request("request").start()
    }

    fn capture(&self, span: &SpanHandle, dtype: DataType, shape: &[i64], data: &CudaSlice<u8>) {
        let pointer = data.device_ptr(data.stream()).0;
        self.fake.calls_here();
        // SAFETY: the fake never frees device memory or a context.
        let data =
            unsafe { DeviceData::new(pointer, data.len(), data.stream().cu_stream().cast()) };
        self.gpu.add_tensor(span, OUTPUT, "T", dtype, shape, data);
    }

    /// One request with one tensor of this many bytes.
    fn capture_bytes(&self, bytes: usize) {
        self.capture(
            &self.request(),
            DataType::Bool,
            &[bytes as i64],
            &self.stream.clone_htod(&vec![1; bytes]).unwrap(),
        );
    }

    /// The problem of each tensor since the last call, once all have been written.
    fn problems(&self) -> Value {
        self.rig
            .spans()
            .iter()
            .flat_map(|span| &span.events)
            .filter(|event| event.0 == "tensor")
            .map(|event| event.2["tensor.problem"].clone())
            .collect()
    }

    /// Shuts down, checks that the driver agrees on what is left allocated, and returns that and
    /// how many copies are set aside.
    fn finish(self, timeout: Duration) -> (u64, u64) {
        let stats = self.gpu.shutdown(timeout);
        assert_eq!(
            (stats.pinned_bytes, stats.in_flight),
            (self.fake.pinned_bytes() - self.pinned_before, 0)
        );
        self.fake.fail("");
        self.fake.run_all();
        self.fake.calls_here();
        (stats.pinned_bytes, stats.set_aside)
    }
}

#[test]
fn gpu_tensors_that_are_overwritten_at_once_keep_their_old_values_in_every_type() {
    let (bench, cases) = (Bench::new(&[]), cases());
    let span = bench.request();
    for (dtype, shape, bytes) in &cases {
        let mut data = bench.stream.clone_htod(bytes).unwrap();
        bench.capture(&span, *dtype, shape, &data);
        bench
            .stream
            .memcpy_htod(&vec![7; bytes.len()], &mut data)
            .unwrap();
    }
    span.end();
    assert_eq!(bench.rig.host.stats().open, 1);
    bench.fake.run_all();
    let written = tensors(&bench.rig);
    assert!(
        written
            .iter()
            .map(decode)
            .eq(cases.into_iter().map(|case| case.2))
    );
    assert_eq!(bench.finish(PATIENCE), (0, 0));
}

#[test]
fn gpu_capture_neither_waits_nor_allocates_on_the_request_thread_and_is_free_when_unsampled() {
    let bench = Bench::new(&[("sampling.rate", "2")]);
    let slice = bench.stream.clone_htod(&[1.5f32]).unwrap();
    let queued = [
        "cuStreamGetCtx",
        "cuCtxPushCurrent_v2",
        "cuStreamIsCapturing",
        "cuMemcpyDtoHAsync_v2",
        "cuEventRecord",
        "cuCtxPopCurrent_v2",
    ];
    for expected in [&[][..], &queued] {
        let (span, data) = (bench.request(), bench.stream.clone_htod(&[1]).unwrap());
        bench.capture(&span, DataType::Uint8, &[1], &data);
        assert_eq!(bench.fake.calls_here(), expected);
        bench
            .gpu
            .add_slice(&span, OUTPUT, "T", &[1], &slice.as_view(), &bench.stream);
        // cudarc orders its own streams with the last two.
        let allowed = |call: &String| {
            [&queued[..], &["cuCtxGetCurrent", "cuStreamWaitEvent"]]
                .concat()
                .contains(&&**call)
        };
        let calls = bench.fake.calls_here();
        assert!(
            calls.iter().all(allowed) && calls.is_empty() == expected.is_empty(),
            "{calls:?}"
        );
    }
    bench.fake.run_all();
    assert_eq!(
        tensors(&bench.rig)[1],
        json!({"name": "T", "data": "1.5", "shape": "1", "dtype": "FP32"})
    );
    assert_eq!(bench.finish(PATIENCE), (0, 0));
}

#[test]
fn gpu_devices_are_prepared_on_first_use_and_the_callers_context_is_kept() {
    let bench = Bench::new(&[]);
    let other = CudaContext::new(1).unwrap().new_stream().unwrap();
    let slice = other.clone_htod(&[5i64]).unwrap();
    bench.stream.context().bind_to_thread().unwrap();
    let capture = || {
        bench.gpu.add_slice(
            &bench.request(),
            OUTPUT,
            "T",
            &[1],
            &slice.as_view(),
            &other,
        )
    };
    capture();
    assert_eq!(bench.problems(), json!(["not_prepared"]));
    eventually("the second device is prepared", || {
        capture();
        bench.fake.run_all();
        bench.problems() == json!([null])
    });
    assert_eq!(
        result::ctx::get_current().unwrap(),
        Some(bench.stream.context().cu_ctx())
    );
    assert_eq!(
        (
            &tensors(&bench.rig).pop().unwrap()["data"],
            bench.gpu.stats().pinned_bytes
        ),
        (&json!("5"), 8 << 20)
    );
    assert!(
        bench
            .gpu
            .prepare(2)
            .unwrap_err()
            .to_string()
            .contains("cuDeviceGet failed with CUDA_ERROR_INVALID_DEVICE")
    );
    assert_eq!(bench.finish(PATIENCE), (0, 0));
}

#[test]
fn gpu_tensors_without_room_or_in_a_graph_keep_their_shape_and_the_pool_is_reused() {
    let bench = Bench::new(&[
        ("gpu.pool_size", "1024"),
        ("record.max_tensor_size", "1024"),
    ]);
    for _ in 0..3 {
        [1025, 300, 256, 257, 1]
            .into_iter()
            .for_each(|bytes| bench.capture_bytes(bytes));
        // A slow GPU holds up only the traces that wait for it.
        bench.rig.chat("m");
        eventually("three traces pass", || {
            bench.rig.host.stats().open == 3 && bench.rig.host.stats().queued == 0
        });
        bench.fake.run_all();
        assert_eq!(
            bench.problems(),
            json!(["too_large", "pool_exhausted", null, null, null])
        );
        // The gaps have been joined again.
        eventually("the whole pool is free", || {
            bench.capture_bytes(1024);
            bench.fake.run_all();
            bench.problems() == json!([null])
        });
    }
    assert_eq!(
        tensors(&bench.rig)[0],
        json!({"name": "T", "data": "", "shape": "1025", "dtype": "BOOL", "problem": "too_large"})
    );

    let slice = bench.stream.clone_htod(&[1u8]).unwrap();
    let pointer = slice.device_ptr(&bench.stream).0;
    bench
        .stream
        .begin_capture(sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL)
        .unwrap();
    bench.gpu.add_slice(
        &bench.request(),
        OUTPUT,
        "T",
        &[1],
        &slice.as_view(),
        &bench.stream,
    );
    // SAFETY: as in `Bench::capture`.
    let data = unsafe { DeviceData::new(pointer, 1, bench.stream.cu_stream().cast()) };
    bench
        .gpu
        .add_tensor(&bench.request(), OUTPUT, "T", DataType::Uint8, &[1], data);
    assert_eq!(bench.problems(), json!(["graph_capture", "graph_capture"]));
    assert_eq!(bench.finish(PATIENCE), (0, 0));
}

#[test]
fn gpu_driver_failures_each_give_a_marked_trace_and_no_uncounted_leak() {
    let (pool, none) = (4 << 20, (0, 0));
    for (call, problem, left) in [
        ("cuStreamGetCtx", json!("driver_error"), none),
        ("cuStreamIsCapturing", json!("driver_error"), none),
        ("cuMemcpyDtoHAsync_v2", json!("driver_error"), none),
        ("cuCtxPushCurrent_v2", json!("driver_error"), (pool, 0)),
        ("cuEventRecord", json!("driver_error"), (pool, 1)),
        ("cuEventQuery", json!("driver_error"), (pool, 1)),
        ("cuCtxPopCurrent_v2", Value::Null, none),
        ("cuEventDestroy_v2", Value::Null, none),
        ("cuDevicePrimaryCtxRelease_v2", Value::Null, none),
        ("cuMemFreeHost", Value::Null, (pool, 0)),
    ] {
        let bench = Bench::new(&[]);
        let data = bench.stream.clone_htod(&[1]).unwrap();
        let pointer = data.device_ptr(&bench.stream).0;
        bench.fake.fail(call);
        // SAFETY: as in `Bench::capture`.
        let raw = unsafe { DeviceData::new(pointer, 1, bench.stream.cu_stream().cast()) };
        bench
            .gpu
            .add_tensor(&bench.request(), OUTPUT, "T", DataType::Uint8, &[1], raw);
        if problem.is_null() {
            bench.fake.run_all();
        }
        assert_eq!(
            (bench.problems(), bench.finish(PATIENCE)),
            (json!([problem]), left),
            "{call}"
        );
    }
    for call in [
        "cuDeviceGet",
        "cuDevicePrimaryCtxRetain",
        "cuEventCreate",
        "cuMemHostAlloc",
    ] {
        let bench = Bench::unprepared(&[]);
        let data = bench.stream.clone_htod(&[1]).unwrap();
        bench.fake.fail(call);
        assert!(bench.gpu.prepare(0).unwrap_err().to_string().contains(call));
        bench.capture(&bench.request(), DataType::Uint8, &[1], &data);
        assert!(bench.problems()[0].is_string(), "{call}");
        assert_eq!(bench.finish(PATIENCE), none, "{call}");
    }
    for (call, problem) in [
        ("cuDeviceGetCount", json!("no_driver")),
        ("cuThreadExchangeStreamCaptureMode", Value::Null),
    ] {
        let bench = Bench::failing_from_the_start(call, &[]);
        assert_eq!(bench.gpu.prepare(0).is_ok(), problem.is_null(), "{call}");
        bench.capture_bytes(1);
        bench.fake.run_all();
        assert_eq!(
            (bench.problems(), bench.finish(PATIENCE)),
            (json!([problem]), none),
            "{call}"
        );
    }
}

#[test]
fn gpu_copies_that_do_not_finish_are_set_aside_until_they_do() {
    let bench = Bench::new(&[("gpu.pool_size", "256"), ("gpu.copy_timeout", "20ms")]);
    for problem in ["timeout", "pool_exhausted"] {
        bench.capture_bytes(1);
        assert_eq!(
            (bench.problems(), bench.gpu.stats().set_aside),
            (json!([problem]), 1)
        );
    }
    bench.fake.run_all();
    eventually("the buffer comes back", || bench.gpu.stats().set_aside == 0);
    assert_eq!(
        bench.gpu.stats().missed,
        [("pool_exhausted", 1), ("timeout", 1)].into()
    );
    assert_eq!(bench.finish(PATIENCE), (0, 0));
}

#[test]
fn gpu_shutdown_with_copies_in_flight_marks_their_traces_and_frees_nothing_under_them() {
    let bench = Bench::new(&[]);
    bench.capture_bytes(1);
    let (host, file) = (
        bench.rig.host.clone(),
        std::fs::File::open(bench.rig.folder.path().join("trace.json")).unwrap(),
    );
    assert_eq!(bench.finish(Duration::from_millis(10)), (4 << 20, 1));
    host.shutdown(PATIENCE).unwrap();
    assert!(
        std::io::read_to_string(file)
            .unwrap()
            .contains(r#""problem":"timeout""#)
    );

    // The host stops first, so the trace is gone when its copy finishes.
    let bench = Bench::new(&[]);
    bench.capture_bytes(1);
    bench.rig.host.shutdown(PATIENCE).unwrap();
    assert_eq!(bench.problems(), json!(["in_flight"]));
    bench.fake.run_all();
    assert_eq!(bench.finish(PATIENCE), (0, 0));
}

/// The folders and variables that stand for a machine without a usable GPU, and the cause of each.
fn broken_machines(folder: &Path) -> [(PathBuf, &'static str, &'static str); 5] {
    for name in ["libcuda.so", "libcuda.so.1", "empty.rs"] {
        std::fs::write(folder.join(name), "").unwrap();
    }
    [
        (folder.into(), "", "there is no CUDA driver"),
        (
            installed(&library(
                &folder.join("empty.rs"),
                "empty-cuda",
                "libcuda.so.1",
            )),
            "",
            "the CUDA driver lacks cuInit",
        ),
        (INSTALLED.clone(), "34", "CUDA_ERROR_STUB_LIBRARY"),
        (INSTALLED.clone(), "100", "CUDA_ERROR_NO_DEVICE"),
        (INSTALLED.clone(), "12345", "cuInit failed with error 12345"),
    ]
}

#[test]
fn gpu_capture_without_a_gpu_warns_once_and_marks_its_tensors() {
    // A process loads one driver, so this test runs itself again for each.
    if std::env::var_os("FAKE_CUDA_INIT").is_some() {
        env_logger::Builder::new().parse_filters("warn").init();
        let rig = tracing_tensors(&[]);
        let gpu = GpuCapture::new(&rig.host).unwrap();
        for _ in 0..3 {
            // SAFETY: without a driver nothing is read.
            let data = unsafe { DeviceData::new(8, 1, std::ptr::null_mut()) };
            gpu.add_tensor(
                &rig.host.tracer().request("r").start(),
                OUTPUT,
                "T",
                DataType::Bool,
                &[1],
                data,
            );
        }
        return assert_eq!(
            tensors(&rig),
            vec![
                json!({"name": "T", "data": "", "shape": "1", "dtype": "BOOL", "problem": "no_driver"});
                3
            ]
        );
    }
    let folder = tempfile::tempdir().unwrap();
    for (path, code, cause) in broken_machines(folder.path()) {
        let mut again = Command::new(std::env::current_exe().unwrap());
        again.args([
            "--exact",
            "gpu::gpu_capture_without_a_gpu_warns_once_and_marks_its_tensors",
            "--nocapture",
        ]);
        let ended = again
            .env("LD_LIBRARY_PATH", path)
            .env("FAKE_CUDA_INIT", code)
            .output()
            .unwrap();
        let (out, log) = (
            String::from_utf8_lossy(&ended.stdout),
            String::from_utf8_lossy(&ended.stderr),
        );
        assert!(
            out.contains("1 passed") && log.lines().count() == 1 && log.contains(cause),
            "{out}{log}"
        );
    }
}

#[test]
fn gpu_error_codes_of_a_newer_driver_are_errors_like_any_other() {
    for code in [226, 721, 914, 917, 100_000] {
        let bench = Bench::new(&[]);
        bench.fake.fail("cuEventQuery");
        bench.fake.call::<i32, ()>("fake_fail_with", code);
        bench.capture_bytes(1);
        assert_eq!(bench.problems(), json!(["driver_error"]), "{code}");
        bench.fake.fail("");
        bench.fake.run_all();
        eventually("the buffer comes back", || bench.gpu.stats().set_aside == 0);
        assert_eq!(bench.finish(PATIENCE), (0, 0));
    }
}

#[test]
fn gpu_capture_leaves_the_toolkits_stub_alone() {
    // A process loads one driver, so this test runs itself again.
    if std::env::var_os("FAKE_CUDA_INIT").is_some() {
        let gpu = GpuCapture::new(&tracing_tensors(&[]).host).unwrap();
        gpu.prepare(0).unwrap();
        // SAFETY: this is how an engine starts, and neither library has initialisers.
        let engines_result = unsafe {
            let driver = libloading::Library::new("libcuda.so.1").unwrap();
            driver
                .get::<unsafe extern "C" fn(u32) -> i32>("cuInit")
                .unwrap()(0)
        };
        return assert_eq!(engines_result, 0);
    }
    let folder = tempfile::tempdir().unwrap();
    let source = folder.path().join("stub.rs");
    let stub = r#"#[unsafe(no_mangle)] pub extern "C" fn cuInit(_: u32) -> i32 { 34 }"#;
    std::fs::write(&source, stub).unwrap();
    let stubs = library(&source, "stub-cuda", "libcuda.so.1");
    let ended = Command::new(std::env::current_exe().unwrap())
        .args(["--exact", std::thread::current().name().unwrap()])
        .env(
            "LD_LIBRARY_PATH",
            std::env::join_paths([&*INSTALLED, &stubs]).unwrap(),
        )
        .env("FAKE_CUDA_INIT", "")
        .output()
        .unwrap();
    let said = String::from_utf8_lossy(&ended.stdout);
    assert!(said.contains("ok. 1 passed"), "{said}");
}
