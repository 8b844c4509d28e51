//! Recording what Triton records, and the `triton` plugin's two forms of it.

use base64::Engine;
use serde_json::{Value, json};
use spanloom::inference::{self as activity, DataType, TensorRole};
use spanloom::{SpanHandle, Timestamp};

use super::json_lines;
use crate::support::{PROBE, Rig, builder};

const INPUT: TensorRole = TensorRole::QueueInput;
const OUTPUT: TensorRole = TensorRole::BackendOutput;

pub(crate) fn tracing_tensors(settings: &[(&str, &str)]) -> Rig {
    Rig::with(|folder| {
        let builder = builder(&[&[("sampling.level", "timestamps,tensors")], settings].concat());
        let file = |name| folder.join(name).display().to_string();
        builder
            .output("triton", file("trace.json"))
            .output("waterfall", file("waterfall"))
    })
}

/// The trace file's records, once everything is in it.
pub(crate) fn records(rig: &Rig) -> Vec<Value> {
    rig.spans();
    serde_json::from_str(&rig.file("trace.json")).unwrap()
}

pub(crate) fn tensors(rig: &Rig) -> Vec<Value> {
    records(rig)
        .iter()
        .filter_map(|record| record.get("tensor").cloned())
        .collect()
}

fn record(rig: &Rig, dtype: DataType, shape: &[i64], data: &[u8]) {
    let span = rig.host.tracer().request("model").start();
    span.inference("m");
    span.add_tensor(INPUT, "T", dtype, shape, data);
}

fn strings(elements: &[&[u8]]) -> Vec<u8> {
    elements
        .iter()
        .flat_map(|element| [&(element.len() as u32).to_le_bytes(), *element].concat())
        .collect()
}

fn floats(numbers: &[f32]) -> Vec<u8> {
    numbers
        .iter()
        .flat_map(|number| number.to_le_bytes())
        .collect()
}

/// Reads a record's `data` without the product's own reader.
pub(crate) fn decode(tensor: &Value) -> Vec<u8> {
    let (data, dtype) = (
        tensor["data"].as_str().unwrap(),
        tensor["dtype"].as_str().unwrap(),
    );
    if dtype == "BYTES" {
        let (mut fields, mut quoted, mut chars) =
            (vec![String::new()], false, data.chars().peekable());
        while let Some(c) = chars.next() {
            match c {
                '"' if !quoted || chars.next_if_eq(&'"').is_none() => quoted = !quoted,
                ',' if !quoted => fields.push(String::new()),
                _ => fields.last_mut().unwrap().push(c),
            }
        }
        let bytes = |field: String| match tensor["encoding"] == "base64" {
            true => base64::engine::general_purpose::STANDARD
                .decode(field)
                .unwrap(),
            false => field.into_bytes(),
        };
        return fields
            .into_iter()
            .flat_map(|field| strings(&[&bytes(field)]))
            .collect();
    }
    let bits: usize = dtype
        .trim_start_matches(char::is_alphabetic)
        .parse()
        .unwrap_or(8);
    let element = |text: &str| match dtype {
        "FP16" => half::f16::from_f64(text.parse().unwrap())
            .to_le_bytes()
            .into(),
        "BF16" => half::bf16::from_f64(text.parse().unwrap())
            .to_le_bytes()
            .into(),
        "FP32" => text.parse::<f32>().unwrap().to_le_bytes().into(),
        "FP64" => text.parse::<f64>().unwrap().to_le_bytes().into(),
        _ => text.parse::<i128>().unwrap().to_le_bytes()[..bits / 8].to_vec(),
    };
    data.split_terminator(',').flat_map(element).collect()
}

/// Triton's recorded cases, and some that are larger than the plugin's pieces.
pub(crate) fn cases() -> Vec<(DataType, Vec<i64>, Vec<u8>)> {
    let case = |case: Value| {
        let hex = case["raw_hex"].as_str().unwrap();
        let bytes = (0..hex.len())
            .step_by(2)
            .map(|at| u8::from_str_radix(&hex[at..at + 2], 16).unwrap());
        let shape = serde_json::from_value(case["shape"].clone()).unwrap();
        (
            DataType::from_name(case["dtype"].as_str().unwrap()).unwrap(),
            shape,
            bytes.collect(),
        )
    };
    let mut cases: Vec<_> = json_lines("tensors/dtypes/inputs.jsonl")
        .into_iter()
        .map(case)
        .collect();
    let mut random = fastrand::Rng::with_seed(4);
    let mut numbers =
        |dtype, all: Vec<Vec<u8>>| cases.push((dtype, vec![all.len() as i64], all.concat()));
    let halves = || (0..=u16::MAX).map(|bits| bits.to_le_bytes());
    numbers(
        DataType::Fp16,
        halves()
            .filter(|&b| !half::f16::from_le_bytes(b).is_nan())
            .map(Vec::from)
            .collect(),
    );
    numbers(
        DataType::Bf16,
        halves()
            .filter(|&b| !half::bf16::from_le_bytes(b).is_nan())
            .map(Vec::from)
            .collect(),
    );
    let singles = (0..30_000)
        .map(|_| f32::from_bits(random.u32(..)))
        .filter(|n| !n.is_nan());
    numbers(
        DataType::Fp32,
        singles.map(|n| n.to_le_bytes().into()).collect(),
    );
    let doubles = (0..30_000)
        .map(|_| f64::from_bits(random.u64(..)))
        .filter(|n| !n.is_nan());
    numbers(
        DataType::Fp64,
        doubles.map(|n| n.to_le_bytes().into()).collect(),
    );
    numbers(DataType::Uint8, vec![vec![1], vec![2]]);
    let long = "\"🙂é,\u{1}".repeat(20_000);
    cases.push((
        DataType::Bytes,
        vec![3],
        strings(&[b"a", long.as_bytes(), b"z"]),
    ));
    cases.push((
        DataType::Bytes,
        vec![2],
        strings(&[long.as_bytes(), &long.as_bytes()[..100_002]]),
    ));
    cases
}

#[test]
fn every_type_reads_back_as_the_bytes_that_went_in() {
    let (rig, cases) = (tracing_tensors(&[]), cases());
    cases
        .iter()
        .for_each(|(dtype, shape, data)| record(&rig, *dtype, shape, data));
    let written = tensors(&rig);
    assert_eq!(written.len(), cases.len());
    for (number, (tensor, (dtype, _, data))) in written.iter().zip(&cases).enumerate() {
        assert!(
            decode(tensor) == *data && tensor["problem"].is_null(),
            "case {number}, {dtype:?}"
        );
    }
    assert_eq!(
        written[12]["data"],
        "0.1,1,-0,3.1415927,100000,1000000,16777216,0.0001,0.00001,nan,inf,-inf"
    );
    assert_eq!(
        (&written[15]["data"], &written[18]["encoding"]),
        (&json!(r#""say ""hi""""#), &json!("base64"))
    );
}

#[test]
fn data_that_disagrees_with_its_shape_or_has_no_room_is_marked() {
    let rig = tracing_tensors(&[
        ("record.max_tensor_size", "100"),
        ("record.max_tensor_memory", "150"),
    ]);
    let cut = [&strings(&[b"a"])[..], &[9, 0, 0, 0, b'b']].concat();
    for (dtype, shape, data, text, problem) in [
        (
            DataType::Fp32,
            &[3][..],
            floats(&[1.0]),
            "1",
            "shape_mismatch",
        ),
        (
            DataType::Fp32,
            &[1],
            [floats(&[1.0]), vec![0]].concat(),
            "1",
            "shape_mismatch",
        ),
        (DataType::Int16, &[-1], vec![1, 0], "1", "shape_mismatch"),
        (
            DataType::Int16,
            &[i64::MAX, 9],
            vec![1],
            "",
            "shape_mismatch",
        ),
        (DataType::Bytes, &[2], cut.clone(), "\"a\"", "truncated"),
        (DataType::Bytes, &[2], cut[..7].into(), "\"a\"", "truncated"),
        (
            DataType::Bytes,
            &[2],
            cut[..5].into(),
            "\"a\"",
            "shape_mismatch",
        ),
        (DataType::Bool, &[101], vec![0; 101], "", "too_large"),
    ] {
        record(&rig, dtype, shape, &data);
        let tensor = tensors(&rig).pop().unwrap();
        assert_eq!(
            [&tensor["data"], &tensor["problem"]],
            [text, problem],
            "{shape:?}"
        );
    }

    // The budget is for all tensors, and comes back when they have been written.
    for _ in 0..2 {
        let span = rig.host.tracer().request("two").start();
        (0..2).for_each(|_| span.add_tensor(INPUT, "T", DataType::Bool, &[100], &[0; 100]));
        span.end();
        let problems: Vec<_> = rig
            .span()
            .events
            .iter()
            .map(|event| event.2["tensor.problem"].clone())
            .collect();
        assert_eq!(problems, [Value::Null, json!("over_budget")]);
    }
}

#[test]
fn the_level_decides_what_is_recorded() {
    let shapes = |level| {
        let rig = tracing_tensors(&[("sampling.level", level)]);
        let span = rig.host.tracer().request("model").start();
        span.inference("m");
        span.add_event(activity::REQUEST_START);
        span.add_tensor(OUTPUT, "T", DataType::Bool, &[], &[1]);
        span.end();
        let shape = |record: &Value| {
            ["model_name", "timestamps", "tensor"]
                .into_iter()
                .find(|key| record.get(key).is_some())
        };
        records(&rig).iter().filter_map(shape).collect::<Vec<_>>()
    };
    assert_eq!(shapes("timestamps"), ["model_name", "timestamps"]);
    assert_eq!(shapes("tensors"), ["tensor"]);
}

#[test]
fn an_ensemble_has_tritons_tree_with_durations_and_the_step_that_made_a_nan() {
    let at = |millis: u64| Timestamp::from_monotonic_nanos(millis * 1_000_000);
    let step = |parent: &SpanHandle, model: &str, start: u64, input: f32, output: f32| {
        let span = parent.child("model").at(at(start)).start();
        span.inference(model).version(2).request_id("say \"hi\"");
        span.add_tensor(INPUT, "IN", DataType::Fp32, &[2], &floats(&[input, 3.0]));
        span.add_tensor(OUTPUT, "OUT", DataType::Fp32, &[2], &floats(&[output, 3.0]));
        span
    };
    let rig = tracing_tensors(&[]);
    let front_end = rig.host.tracer().request("request").at(at(0)).start();
    let ensemble = step(&front_end, "ensemble", 1, 1.0, f32::NAN);
    let first = step(&ensemble, "first", 2, 1.0, f32::INFINITY);
    for (name, millis) in [
        (activity::QUEUE_START, 2),
        (activity::COMPUTE_START, 4),
        (activity::COMPUTE_INPUT_END, 5),
        ("TOKENIZE_START", 6),
        ("TOKENIZE_END", 7),
        ("LONELY_START", 8),
        (activity::COMPUTE_OUTPUT_START, 13),
        (activity::COMPUTE_END, 17),
    ] {
        first.add_event_at(name, at(millis), []);
    }
    first.end_at(at(18));
    // A step may outlive its caller.
    let second = step(&ensemble, "second", 20, f32::INFINITY, f32::NAN);
    ensemble.end_at(at(21));
    front_end.end_at(at(22));
    second.end_at(at(30));

    let [front_end, ensemble, first, second, compute, custom] = rig.spans().try_into().unwrap();
    assert_eq!(
        [&front_end.name, &second.name, &compute.name, &custom.name],
        ["InferRequest", "second", "compute", "TOKENIZE"]
    );
    assert!(
        second.is_child_of(&ensemble)
            && compute.is_child_of(&first)
            && custom.is_child_of(&compute)
    );
    assert_eq!(
        front_end.under("triton.first_non_finite."),
        json!({"model": "second", "tensor": "OUT"})
    );
    let expected = json!({
        "model_name": "first", "model_version": 2, "request_id": "say \"hi\"", "trace_id": 2, "trace_parent_id": 1,
        "duration.queue": 0.002, "duration.input": 0.001, "duration.infer": 0.008, "duration.output": 0.004,
    });
    assert_eq!(
        (first.under("triton."), first.event_names()),
        (
            expected,
            vec!["QUEUE_START", "LONELY_START", "tensor", "tensor"]
        )
    );
    let expected = json!({
        "tensor.name": "OUT", "tensor.role": "backend_output", "tensor.dtype": "FP32", "tensor.shape": [2],
        "tensor.min": 3.0, "tensor.max": 3.0, "tensor.mean": 3.0, "tensor.nan_count": 0, "tensor.infinity_count": 1,
    });
    assert_eq!(first.events[3].2, expected);

    let file = rig.file("trace.json");
    assert!(file.contains(r#"{"id":2,"model_name":"first","model_version":2,"request_id":"say \"hi\"","parent_id":1}"#), "{file}");
    assert!(
        file.contains(r#"{"id":2,"timestamps":[{"name":"TOKENIZE_END","ns":7000000}]}"#),
        "{file}"
    );
    assert_eq!(file.matches("\"timestamps\"").count(), 8);
    let waterfall = rig.file("waterfall");
    for note in [
        "first NaN or infinity: output OUT of second",
        "queue 2.0 ms · input 1.0 ms · infer 8.0 ms · output 4.0 ms",
        "out OUT FP32[2] · 3 to 3, mean 3 · 1 NaN",
    ] {
        assert!(waterfall.contains(note), "{note} is not in\n{waterfall}");
    }
}

#[test]
fn a_nan_keeps_a_trace_that_was_not_chosen() {
    let rig = tracing_tensors(&[("sampling.rate", "0"), ("sampling.keep.non_finite", "true")]);
    [1.0, f32::NAN, 2.0]
        .into_iter()
        .for_each(|number| record(&rig, DataType::Fp32, &[1], &floats(&[number])));
    assert_eq!(
        tensors(&rig),
        [json!({"name": "T", "data": "nan", "shape": "1", "dtype": "FP32"})]
    );
}

#[test]
fn an_llm_trace_is_one_request_in_tritons_format() {
    let rig = tracing_tensors(&[]);
    let at = Timestamp::from_monotonic_nanos;
    let span = rig.host.tracer().request("request").at(at(1000)).start();
    span.llm_request(spanloom::llm::Operation::Chat).model("m");
    span.llm_timing()
        .first_token(std::time::Duration::from_nanos(500));
    span.child("route").at(at(1100)).start().end_at(at(1200));
    span.end_at(at(2000));
    let stamps = [
        ("REQUEST_START", 1000),
        ("route_START", 1100),
        ("route_END", 1200),
        ("FIRST_TOKEN", 1500),
        ("REQUEST_END", 2000),
    ];
    let mut expected = vec![json!({"id": 1, "model_name": "m", "model_version": -1})];
    expected.extend(
        stamps.map(|(name, ns)| json!({"id": 1, "timestamps": [{"name": name, "ns": ns}]})),
    );
    assert_eq!(records(&rig), expected);
}

#[test]
fn tensor_data_is_content_and_a_bad_range_fails_one_call() {
    for (granted, seen) in [
        ("false", "T=[] Some(\"not_granted\") None"),
        ("true", "T=[7] None Some("),
    ] {
        let rig = Rig::with(|_| {
            builder(&[
                ("sampling.level", "tensors"),
                ("plugins.probe.content", granted),
            ])
            .plugin(PROBE)
        });
        for order in ["bad-range", "report"] {
            let span = rig.host.tracer().request("r").start();
            span.set_fact("llm.request.model", order);
            span.add_tensor(INPUT, "T", DataType::Uint8, &[1], &[7]);
        }
        let [bad, reported] = rig.spans().try_into().unwrap();
        assert_eq!(bad["spanloom.failed_plugins"], json!(["probe"]));
        assert!(
            reported["probe.seen"].as_str().unwrap().contains(seen),
            "{reported:#?}"
        );
    }
}
