//! A driver that fails, and a device that does not finish.

use std::time::Duration;

use serde_json::{Value, json};
use spanloom::inference::DataType;

use super::{Bench, PINNED, UNKNOWN_ERROR, floats};
use crate::support::{PATIENCE, eventually, repository};
use crate::triton::tensors::tensors;

/// Every driver function that Spanloom looks up.
fn functions() -> Vec<String> {
    let source =
        std::fs::read_to_string(repository("host/src/source/gpu/driver/library.rs")).unwrap();
    let declarations = source
        .lines()
        .filter_map(|line| line.strip_prefix("    cu"));
    let name = |line: &str| format!("cu{}", line.split('(').next().unwrap());
    declarations.map(name).collect()
}

#[test]
fn gpu_driver_functions_can_each_fail_from_the_start_or_later_and_nothing_is_wrong_unmarked() {
    let functions = functions();
    assert!(functions.len() > 30);
    // The second code is newer than cudarc.
    for (call, (is_prepared, code)) in
        (functions.iter()).flat_map(|call| [(call, (false, UNKNOWN_ERROR)), (call, (true, 914))])
    {
        let bench = Bench::unprepared(&[]);
        let whole = bench.upload(&floats(&[1.0, 2.0, 3.0]));
        let strided = bench
            .upload(&floats(&[1.0, 0.0, 2.0, 0.0, 3.0]))
            .strided(0, &[2]);
        if is_prepared {
            bench.gpu.prepare(0).unwrap();
        }
        bench.fake.fail(call, code);
        if let Err(error) = bench.gpu.prepare(0) {
            assert!(error.to_string().contains(call), "{call}: {error}");
        }
        let span = bench.request();
        // SAFETY: the bench keeps the stream.
        let timer = unsafe { bench.gpu.time(&span, bench.stream.cu_stream().cast()) };
        bench.capture(&span, DataType::Fp32, &[3], whole);
        bench.capture(&span, DataType::Fp32, &[3], strided);
        drop((timer, span));
        bench.fake.run_all();

        let span = bench.rig.span();
        let is_timed = span["spanloom.device_time"].is_number();
        assert_ne!(
            is_timed,
            span["spanloom.device_problem"].is_string(),
            "{call}"
        );
        let written = tensors(&bench.rig);
        assert_eq!(written.len(), 2, "{call}");
        for (tensor, (_, _, event)) in written.iter().zip(&span.events) {
            let data = if tensor["problem"].is_null() {
                "1,2,3"
            } else {
                ""
            };
            assert_eq!(tensor["data"], data, "{call}");
            let mean = &event["tensor.mean"];
            assert!(mean == 2.0 || (mean.is_null() && data.is_empty()), "{call}");
        }

        // Memory stays only where work may still use it, or where releasing it is what fails.
        let is_named = |words: &[&str]| words.iter().any(|word| call.contains(word));
        let keeps_all =
            is_named(&["EventRecord", "EventQuery"]) || (is_prepared && is_named(&["PushCurrent"]));
        let keeps_scratch = !is_prepared && is_named(&["Synchronize"]);
        let (pinned, _, leaks) = bench.shut_down(PATIENCE);
        assert_eq!(pinned > 0, keeps_all || is_named(&["FreeHost"]), "{call}");
        assert_eq!(
            leaks > 0,
            keeps_all || keeps_scratch || is_named(&["Free", "Destroy", "Unload"]),
            "{call}"
        );
    }
}

#[test]
fn gpu_tensors_get_their_statistics_from_a_copy_when_the_kernel_fails_and_the_reverse() {
    for (call, statistics_only, problem, reduced) in [
        ("cuModuleLoadData", "false", Value::Null, 0),
        ("cuLaunchKernel", "false", Value::Null, 0),
        ("cuModuleLoadData", "true", json!("statistics_only"), 0),
        ("cuMemcpyDtoHAsync_v2", "false", json!("driver_error"), 1),
    ] {
        let bench = Bench::unprepared(&[("gpu.statistics_only", statistics_only)]);
        bench.fake.fail(call, UNKNOWN_ERROR);
        bench.gpu.prepare(0).unwrap();
        let data = bench.upload(&floats(&[f32::NAN, 2.0]));
        bench.capture(&bench.request(), DataType::Fp32, &[2], data);
        bench.fake.run_all();
        let event = &bench.events()[0];
        assert_eq!(
            ["tensor.problem", "tensor.nan_count", "tensor.max"].map(|key| &event[key]),
            [&problem, &json!(1), &json!(2.0)],
            "{call}"
        );
        assert_eq!(bench.gpu.stats().with_statistics, reduced, "{call}");
        bench.finish();
    }
}

#[test]
fn gpu_error_codes_of_a_newer_driver_are_errors_like_any_other() {
    for code in [226, 721, 914, 917, 100_000] {
        let bench = Bench::new(&[]);
        bench.fake.fail("cuEventQuery", code);
        bench.capture_bytes(1);
        assert_eq!(bench.problems(), json!(["driver_error"]), "{code}");
        bench.fake.fail("", 0);
        bench.fake.run_all();
        eventually("the buffer comes back", || bench.gpu.stats().set_aside == 0);
        bench.finish();
    }
}

#[test]
fn gpu_work_that_does_not_finish_is_set_aside_until_it_does() {
    let bench = Bench::new(&[
        ("gpu.copy_timeout", "20ms"),
        ("record.max_trace_size", "8MiB"),
    ]);
    let span = bench.request();
    for _ in 0..2048 {
        bench.capture(&span, DataType::Bytes, &[1], bench.upload(&[0; 4]));
    }
    span.end();
    assert_eq!(bench.problems()[0], "timeout");
    bench.capture_bytes(1);
    assert_eq!(bench.problems(), json!(["pool_exhausted"]));
    assert_eq!(bench.gpu.stats().set_aside, 2048);
    bench.fake.run_all();
    eventually("the buffers come back", || bench.gpu.stats().set_aside == 0);
    let missed = [("pool_exhausted", 1), ("timeout", 2048)];
    assert_eq!(bench.gpu.stats().missed, missed.into());
    bench.finish();
}

#[test]
fn gpu_shutdown_with_copies_in_flight_marks_their_traces_and_frees_nothing_under_them() {
    let mut bench = Bench::new(&[]);
    bench.capture_bytes(1);
    let host = bench.rig.host.clone();
    let folder = std::mem::replace(&mut bench.rig.folder, tempfile::tempdir().unwrap());
    let (pinned, set_aside, _) = bench.shut_down(Duration::from_millis(10));
    assert_eq!((pinned, set_aside), (PINNED, 1));
    host.shutdown(PATIENCE).unwrap();
    let written = std::fs::read_to_string(folder.path().join("trace.json")).unwrap();
    assert!(written.contains(r#""problem":"timeout""#));

    // The host stops first, so the trace is gone when its copy finishes.
    let bench = Bench::new(&[]);
    bench.capture_bytes(1);
    bench.rig.host.shutdown(PATIENCE).unwrap();
    assert_eq!(bench.problems(), json!(["in_flight"]));
    bench.fake.run_all();
    bench.finish();
}
