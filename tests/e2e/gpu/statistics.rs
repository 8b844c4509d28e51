//! The committed kernels, as the fake interprets them, beside the host's own statistics.

use fastrand::Rng;
use half::{bf16, f16};
use serde_json::{Value, json};
use spanloom::gpu::DeviceData;
use spanloom::inference::DataType::{self, *};
use spanloom::inference::TensorRole;

use super::{Bench, OUTPUT, floats};
use crate::triton::tensors::tensors;

/// Each with the size of an element.
const TYPES: [(DataType, usize); 13] = [
    (Bool, 1),
    (Uint8, 1),
    (Uint16, 2),
    (Uint32, 4),
    (Uint64, 8),
    (Int8, 1),
    (Int16, 2),
    (Int32, 4),
    (Int64, 8),
    (Fp16, 2),
    (Bf16, 2),
    (Fp32, 4),
    (Fp64, 8),
];
/// Of the mean, as a share of the largest magnitude. docs/gpu.md states it.
const TOLERANCE: f64 = 4e-6;

/// Half of all tensors have any bits, and so the largest and smallest numbers. The others have
/// ordinary numbers, with a few that are not finite.
fn seeded_bytes(random: &mut Rng, (dtype, size): (DataType, usize), elements: usize) -> Vec<u8> {
    let has_any_bits = random.bool();
    let mut element = || -> Vec<u8> {
        let special = [f64::NAN, f64::INFINITY, f64::NEG_INFINITY].get(random.usize(..60));
        let number = special.copied().unwrap_or(random.f64() * 100.0 - 20.0);
        match dtype {
            Bool => vec![random.u8(..3)],
            _ if has_any_bits => random.u64(..).to_le_bytes()[..size].into(),
            Fp16 => f16::from_f64(number).to_le_bytes().into(),
            Bf16 => bf16::from_f64(number).to_le_bytes().into(),
            Fp32 => (number as f32).to_le_bytes().into(),
            Fp64 => number.to_le_bytes().into(),
            _ => random.i64(-20..80).to_le_bytes()[..size].into(),
        }
    };
    (0..elements).flat_map(|_| element()).collect()
}

/// A view that is sliced, stepped, flipped, broadcast and permuted at random: its shape, its offset
/// and its strides.
fn seeded_view(random: &mut Rng) -> (Vec<i64>, usize, Vec<i64>) {
    let mut axes = Vec::new();
    let mut offset = 0;
    let mut extent = 1;
    for axis in 0..random.usize(..=4) {
        let size = random.i64(1..=[70, 9, 4, 3][axis]);
        let step = [1, 1, 1, 1, 1, 2, 3, -1, -2, 0][random.usize(..10)];
        axes.push((size, extent * step));
        offset -= (extent * step).min(0) * (size - 1);
        extent *= (size - 1) * step.abs() + 1;
        extent += [0, 0, 1, 5][random.usize(..4)];
    }
    axes.reverse();
    if random.u8(..3) == 0 {
        random.shuffle(&mut axes);
    }
    let (shape, strides) = axes.into_iter().unzip();
    (shape, offset as usize, strides)
}

/// Where each element of a view is, in row-major order.
fn positions(shape: &[i64], offset: usize, strides: &[i64]) -> Vec<usize> {
    let along = |outer: Vec<i64>, (&size, &stride): (&i64, &i64)| {
        let row = |start| (0..size).map(move |index| start + index * stride);
        outer.into_iter().flat_map(row).collect()
    };
    let positions = shape.iter().zip(strides).fold(vec![offset as i64], along);
    positions.into_iter().map(|at| at as usize).collect()
}

/// Each request has a tensor from the device and then the same from the host.
fn assert_twins_agree(bench: &Bench, requests: usize) {
    bench.fake.run_all();
    let events = bench.events();
    assert_eq!(events.len(), 2 * requests);
    for twins in events.chunks(2) {
        let [mut device, mut host] = [twins[0].clone(), twins[1].clone()];
        let number = |value: &Value| value.as_f64().unwrap_or(0.0);
        let largest = number(&host["tensor.max"]).max(-number(&host["tensor.min"]));
        let means = [&mut device, &mut host].map(|event| event["tensor.mean"].take());
        assert_eq!(device, host);
        assert_eq!(means[0].is_null(), means[1].is_null(), "{host}");
        let error = (number(&means[0]) - number(&means[1])).abs();
        assert!(error <= TOLERANCE * largest, "{means:?} of {host}");
    }
    let written = tensors(&bench.rig);
    for twins in written[written.len() - events.len()..].chunks(2) {
        assert_eq!(twins[0], twins[1]);
    }
}

fn add_twins(bench: &Bench, dtype: DataType, shape: &[i64], on_device: DeviceData, on_host: &[u8]) {
    let span = bench.request();
    bench.capture(&span, dtype, shape, on_device);
    span.add_tensor(OUTPUT, "T", dtype, shape, on_host);
}

#[test]
fn gpu_statistics_equal_the_hosts_for_every_type_size_and_start() {
    let bench = Bench::new(&[]);
    let mut random = Rng::with_seed(17);
    for (dtype, size) in TYPES {
        // The fake runs four blocks at once, which take 128 KiB in one round.
        let counts = [
            1,
            3,
            16 / size,
            33,
            1021,
            40_000 / size + 1,
            140_000 / size + 3,
        ];
        for count in counts {
            let bytes = seeded_bytes(&mut random, (dtype, size), count);
            let misalignment = random.usize(..16 / size) * size;
            let data = bench.upload_on(bench.stream.cu_stream(), &bytes, misalignment);
            add_twins(&bench, dtype, &[count as i64], data, &bytes);
        }
        assert_twins_agree(&bench, counts.len());
    }
    assert_eq!(bench.gpu.stats().with_statistics, 13 * 7);
    bench.finish();
}

#[test]
fn gpu_views_have_the_data_and_statistics_of_their_elements_alone() {
    const VIEWS: usize = 20;
    let bench = Bench::new(&[]);
    let mut random = Rng::with_seed(18);
    for (dtype, size) in TYPES {
        for _ in 0..VIEWS {
            let (shape, offset, strides) = seeded_view(&mut random);
            let positions = positions(&shape, offset, &strides);
            let count = positions.iter().max().unwrap() + 1;
            let memory = seeded_bytes(&mut random, (dtype, size), count);
            let element = |at: &usize| memory[at * size..][..size].to_vec();
            let elements: Vec<_> = positions.iter().flat_map(element).collect();
            let misalignment = random.usize(..16 / size) * size;
            let data = bench.upload_on(bench.stream.cu_stream(), &memory, misalignment);
            add_twins(
                &bench,
                dtype,
                &shape,
                data.strided(offset, &strides),
                &elements,
            );
        }
        assert_twins_agree(&bench, VIEWS);
    }
    assert_eq!(bench.gpu.stats().with_statistics, 13 * VIEWS as u64);
    bench.finish();
}

#[test]
fn gpu_tensors_with_no_finite_element_or_the_largest_numbers_equal_the_hosts() {
    let bench = Bench::new(&[]);
    let cases = [
        (Fp32, 9001, f32::NAN.to_le_bytes().to_vec()),
        (Fp16, 70, f16::NEG_INFINITY.to_le_bytes().into()),
        (Fp32, 9001, f32::MAX.to_le_bytes().into()),
        (Fp64, 9001, f64::MIN.to_le_bytes().into()),
        (Int32, 9001, i32::MIN.to_le_bytes().into()),
        (Uint32, 9001, u32::MAX.to_le_bytes().into()),
        (Fp32, 0, Vec::new()),
    ];
    for (dtype, count, element) in &cases {
        let bytes = element.repeat(*count);
        add_twins(
            &bench,
            *dtype,
            &[*count as i64],
            bench.upload(&bytes),
            &bytes,
        );
    }
    add_twins(
        &bench,
        Fp32,
        &[3, 0],
        bench.upload(&[0; 4]).strided(0, &[9, 9]),
        &[],
    );
    // No kernel can load these, so they are copied.
    let odd = floats(&[1.0, 2.0]);
    add_twins(
        &bench,
        Fp32,
        &[2],
        bench.upload_on(bench.stream.cu_stream(), &odd, 1),
        &odd,
    );
    assert_twins_agree(&bench, cases.len() + 2);
    bench.finish();
}

#[test]
fn gpu_statistics_are_the_same_in_whatever_order_the_blocks_run() {
    let bench = Bench::new(&[("gpu.statistics_only", "true")]);
    let mut random = Rng::with_seed(19);
    let number = || (random.f64() * 1e9 - 5e8).to_le_bytes();
    let bytes: Vec<_> = std::iter::repeat_with(number)
        .take(20_000)
        .flatten()
        .collect();
    for _ in 0..4 {
        bench.capture(&bench.request(), Fp64, &[20_000], bench.upload(&bytes));
    }
    assert!(!bench.fake.calls_here().contains(&"cuMemcpyDtoHAsync_v2"));
    bench.fake.run_all();
    let events = bench.events();
    assert!(events[0]["tensor.mean"].is_number());
    assert_eq!(events[0]["tensor.problem"], "statistics_only");
    assert_eq!(events, vec![events[0].clone(); 4]);
    bench.finish();
}

#[test]
fn gpu_views_that_leave_their_memory_are_refused_before_any_call() {
    let bench = Bench::new(&[]);
    for (shape, offset, strides, problem) in [
        (&[7][..], 0, &[1][..], "out_of_bounds"),
        (&[6], 1, &[1], "out_of_bounds"),
        (&[2, 3], 0, &[4, 1], "out_of_bounds"),
        (&[6], 4, &[-1], "out_of_bounds"),
        (&[], 6, &[], "out_of_bounds"),
        (&[2, 3], 0, &[1], "shape_mismatch"),
    ] {
        let data = bench.upload(&[0; 24]).strided(offset, strides);
        bench.fake.calls();
        bench.capture(&bench.request(), Fp32, shape, data);
        assert_eq!(bench.fake.calls_here(), [""; 0]);
        assert_eq!(bench.problems(), json!([problem]), "{shape:?}");
    }
    // Without strides, the memory is copied as it is.
    bench.capture(&bench.request(), Fp32, &[7], bench.upload(&[0; 24]));
    assert!(!bench.fake.calls_here().contains(&"cuLaunchKernel"));
    bench.fake.run_all();
    assert_eq!(bench.problems(), json!(["shape_mismatch"]));
    bench.finish();
}

#[test]
fn gpu_tensors_that_are_too_large_to_copy_still_keep_their_trace_and_name_the_first_nan() {
    let bench = Bench::new(&[
        ("sampling.rate", "0"),
        ("sampling.keep.non_finite", "true"),
        ("record.max_tensor_size", "1024"),
    ]);
    for last in [1.0, f32::NAN, 2.0] {
        let span = bench.request();
        span.inference("m");
        span.add_tensor(TensorRole::QueueInput, "IN", Bool, &[1], &[1]);
        let data = bench.upload(&floats(&[&[0.0; 999][..], &[last]].concat()));
        bench.capture(&span, Fp32, &[1000], data);
    }
    bench.fake.run_all();
    let kept = bench.rig.span();
    assert_eq!(kept["triton.first_non_finite.tensor"], "T");
    let event = &kept.events[1].2;
    assert_eq!(event["tensor.problem"], "too_large");
    assert_eq!(event["tensor.nan_count"], 1);
    bench.finish();
}
