//! Which step made the first NaN, in any program's spans.

use serde_json::{Value, json};
use spanloom::SpanHandle;
use spanloom::inference::{DataType, TensorRole};

use crate::support::Rig;
use crate::triton::tensors::tracing_tensors;

const MASKED: f32 = f32::NEG_INFINITY;

fn tensor(span: &SpanHandle, role: TensorRole, name: &str, numbers: &[f32]) {
    let data = Vec::from_iter(numbers.iter().flat_map(|number| number.to_le_bytes()));
    span.add_tensor(role, name, DataType::Fp32, &[numbers.len() as i64], &data);
}

/// Each step gets the last one's output. They are `models`' requests, or plain spans.
fn run(rig: &Rig, given: f32, outputs: &[(&str, f32)], models: bool) {
    let request = rig.host.tracer().request("request").start();
    let mut last = given;
    for &(name, output) in outputs {
        let step = request.child(name).start();
        if models {
            step.inference(name);
        }
        tensor(&step, TensorRole::QueueInput, "x", &[1.0, last]);
        tensor(&step, TensorRole::BackendOutput, "y", &[1.0, output]);
        last = output;
    }
}

fn verdict(rig: &Rig) -> Value {
    let spans = rig.spans();
    let mut verdict = spans[0].under("tensor.first_non_finite.");
    if let Some(id) = verdict.as_object_mut().unwrap().remove("span_id") {
        let named = spans.iter().find(|span| span.raw["spanId"] == id).unwrap();
        assert_eq!(verdict["span"], named.name);
    }
    verdict
}

#[test]
fn a_nan_outranks_the_infinity_of_a_mask() {
    let rig = tracing_tensors(&[]);
    let steps = [
        ("embed", 1.0),
        ("top_k", MASKED),
        ("scale", f32::NAN),
        ("sample", f32::NAN),
    ];
    run(&rig, 0.0, &steps, false);
    assert_eq!(
        verdict(&rig),
        json!({"kind": "nan", "span": "scale", "tensor": "y", "role": "output"})
    );
    assert!(
        rig.file("waterfall")
            .contains("first NaN: output y of scale")
    );

    run(&rig, 0.0, &steps, true);
    assert_eq!(rig.spans()[0]["triton.first_non_finite.model"], "scale");

    run(&rig, 0.0, &steps[..2], false);
    assert_eq!(
        verdict(&rig),
        json!({"kind": "infinity", "span": "top_k", "tensor": "y", "role": "output"})
    );

    run(&rig, f32::NAN, &steps[2..], false);
    assert_eq!(
        verdict(&rig),
        json!({"kind": "nan", "span": "scale", "tensor": "x", "role": "input"})
    );

    run(&rig, 0.0, &steps[..1], false);
    assert_eq!(verdict(&rig), json!({}));
}

#[test]
fn the_verdict_says_when_an_earlier_tensor_was_not_read() {
    let rig = tracing_tensors(&[]);
    let unread = |span: &SpanHandle, dtype| {
        span.add_tensor_in_pieces(TensorRole::BackendOutput, "y", dtype, &[1], 4, |_| false);
    };
    let request = rig.host.tracer().request("request").start();
    unread(&request.child("tokenize").start(), DataType::Int32);
    unread(&request.child("embed").start(), DataType::Fp32);
    tensor(
        &request.child("scale").start(),
        TensorRole::BackendOutput,
        "y",
        &[f32::NAN],
    );
    unread(&request.child("sample").start(), DataType::Fp32);
    request.end();
    assert_eq!(
        verdict(&rig),
        json!({"kind": "nan", "span": "scale", "tensor": "y", "role": "output", "unread_before": 1})
    );
    let line = "first NaN: output y of scale, or an earlier tensor that was not read (1)";
    assert!(rig.file("waterfall").contains(line));
}

#[test]
fn keep_nan_passes_over_infinities() {
    let rig = tracing_tensors(&[("sampling.rate", "0"), ("sampling.keep.nan", "true")]);
    run(&rig, 0.0, &[("top_k", MASKED)], false);
    run(&rig, 0.0, &[("scale", f32::NAN)], false);
    let [request, step] = rig.spans().try_into().unwrap();
    assert!(request["spanloom.sampling.reason"] == "nan" && step.name == "scale");
}

#[test]
fn a_tensor_without_room_for_its_data_still_has_its_statistics() {
    for (limit, problem) in [
        ("record.max_tensor_size", "too_large"),
        ("record.max_tensor_memory", "over_budget"),
    ] {
        let rig = tracing_tensors(&[(limit, "1KiB")]);
        let mut numbers = vec![2.0; 100_000];
        numbers[77_777] = f32::NAN;
        let span = rig.host.tracer().request("decode").start();
        tensor(&span, TensorRole::BackendOutput, "image", &numbers);
        span.end();
        let span = rig.span();
        let found =
            ["problem", "nan_count", "mean"].map(|key| &span.events[0].2[format!("tensor.{key}")]);
        assert_eq!(found, [&json!(problem), &json!(1), &json!(2.0)]);
        assert_eq!(span["tensor.first_non_finite.tensor"], "image");
    }
}
