//! A tensor's data, and what capturing it costs the request's thread.

use std::sync::Arc;

use cudarc::driver::{CudaContext, result};
use serde_json::json;
use spanloom::inference::DataType;

use super::{Bench, OUTPUT, PINNED};
use crate::support::eventually;
use crate::triton::tensors::{cases, decode, tensors};

#[test]
fn gpu_tensors_that_are_overwritten_at_once_keep_their_old_values_in_every_type() {
    let bench = Bench::new(&[]);
    let cases = cases();
    let span = bench.request();
    for (dtype, shape, bytes) in &cases {
        let (pointer, stream) = (
            bench.fake.allocate(bytes.len(), 0),
            bench.stream.cu_stream(),
        );
        // SAFETY: the memory has that size, and is never freed.
        unsafe {
            result::memcpy_htod_async(pointer, bytes, stream).unwrap();
            let data = spanloom::gpu::DeviceData::new(pointer, bytes.len(), stream.cast());
            bench.capture(&span, *dtype, shape, data);
            result::memcpy_htod_async(pointer, &vec![7u8; bytes.len()], stream).unwrap();
        }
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
    bench.finish();
}

#[test]
fn gpu_capture_neither_waits_nor_allocates_on_the_request_thread_and_is_free_when_unsampled() {
    let bench = Bench::new(&[("sampling.rate", "2")]);
    let slice = bench.stream.clone_htod(&[1.5f32]).unwrap();
    let queued = [
        "cuStreamGetCtx_v2",
        "cuCtxPushCurrent_v2",
        "cuStreamIsCapturing",
        "cuPointerGetAttributes",
        "cuLaunchKernel",
        "cuMemcpyDtoHAsync_v2",
        "cuEventRecord",
        "cuCtxPopCurrent_v2",
    ];
    // cudarc orders its own streams with the last two.
    let allowed = [&queued[..], &["cuCtxGetCurrent", "cuStreamWaitEvent"]].concat();
    for expected in [&[][..], &queued] {
        let span = bench.request();
        let data = bench.upload(&[1]);
        bench.fake.calls();
        bench.capture(&span, DataType::Uint8, &[1], data);
        assert_eq!(bench.fake.calls_here(), expected);
        (bench.gpu).add_slice(&span, OUTPUT, "T", &[1], &slice.as_view(), &bench.stream);
        let calls = bench.fake.calls_here();
        assert!(calls.iter().all(|call| allowed.contains(call)), "{calls:?}");
        assert_eq!(calls.is_empty(), expected.is_empty());
    }
    bench.fake.run_all();
    assert_eq!(
        tensors(&bench.rig)[1],
        json!({"name": "T", "data": "1.5", "shape": "1", "dtype": "FP32"})
    );
    drop(slice);
    bench.finish();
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
        (&json!("5"), 2 * PINNED)
    );
    assert!(
        bench
            .gpu
            .prepare(2)
            .unwrap_err()
            .to_string()
            .contains("cuDeviceGet failed with CUDA_ERROR_INVALID_DEVICE")
    );
    drop((slice, other));
    bench.finish();
}

#[test]
fn gpu_tensors_without_room_keep_their_shape_and_the_pool_is_reused() {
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
        eventually("the chat passes", || {
            bench.rig.host.stats().open == 5 && bench.rig.host.stats().queued == 0
        });
        bench.fake.run_all();
        assert_eq!(
            bench.problems(),
            json!(["too_large", null, null, "pool_exhausted", null])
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

    bench.finish();
}

#[test]
fn gpu_memory_is_kept_alive_until_the_device_has_read_it() {
    let bench = Bench::new(&[("gpu.copy_timeout", "20ms")]);
    let owner = Arc::new(());
    let data = bench.upload(&[1]).keep_alive(owner.clone());
    bench.capture(&bench.request(), DataType::Uint8, &[1], data);
    assert_eq!(bench.problems(), json!(["timeout"]));
    assert_eq!(Arc::strong_count(&owner), 2);
    bench.fake.run_all();
    eventually("it is let go", || Arc::strong_count(&owner) == 1);
    bench.finish();
}

#[test]
fn a_blocking_capture_has_read_the_memory_when_it_returns_or_gives_up() {
    for (timeout, device_runs, problem) in [("1h", true, None), ("1ms", false, Some("timeout"))] {
        let bench = Bench::new(&[("gpu.blocking_timeout", timeout)]);
        let (span, address) = (bench.request(), bench.fake.allocate(3, 0));
        let data = bench.upload_to(address, bench.stream.cu_stream(), &[1, 2, 3]);
        bench.fake.run_all();
        std::thread::scope(|scope| {
            let (gpu, span) = (&bench.gpu, span.handle());
            let caller = scope.spawn(move || {
                gpu.add_tensor_blocking(&span, OUTPUT, "T", DataType::Uint8, &[3], data);
            });
            eventually("it returns", || {
                if device_runs {
                    bench.fake.run_all();
                }
                caller.is_finished()
            });
        });
        // The driver reports work that reads it from now on.
        bench.fake.unmap(address);
        span.end();
        let event = bench.events().remove(0);
        assert_eq!(event["tensor.problem"], json!(problem));
        assert_eq!(event["tensor.mean"], json!(device_runs.then_some(2.0)));
        bench.fake.run_all();
        eventually("it is reused", || bench.gpu.stats().set_aside == 0);
        bench.finish();
    }
}

#[test]
fn gpu_prepare_active_prepares_only_the_device_that_is_in_use() {
    let bench = Bench::unprepared(&[]);
    bench.gpu.prepare_active();
    assert_eq!(bench.fake.pinned_bytes(), PINNED);
}
