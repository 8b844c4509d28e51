//! KServe v2 on the wire. The real-server suite has a real Triton; these are the odd bodies.

use bytes::Bytes;
use http::Request;
use serde_json::{Value, json};

use super::tensors::{records, tensors, tracing_tensors};
use crate::support::{Rig, answer, post};

pub(super) const INFER: &str = "/inference.GRPCInferenceService/ModelInfer";

/// A length-delimited protobuf field.
pub(super) fn field(number: u32, value: impl AsRef<[u8]>) -> Vec<u8> {
    let mut bytes = Vec::new();
    prost::encoding::bytes::encode(number, &value.as_ref().to_vec(), &mut bytes);
    bytes
}

pub(super) fn framed(fields: &[Vec<u8>]) -> Vec<u8> {
    let message = fields.concat();
    [&[0][..], &(message.len() as u32).to_be_bytes(), &message].concat()
}

pub(super) fn input(name: &str, dtype: &str, length: u8, more: Vec<u8>) -> Vec<u8> {
    field(
        5,
        [field(1, name), field(2, dtype), field(3, [length]), more].concat(),
    )
}

/// Each tensor's name, data and problem.
fn captured(rig: &Rig) -> Value {
    tensors(rig)
        .iter()
        .map(|tensor| json!([tensor["name"], tensor["data"], tensor["problem"]]))
        .collect()
}

#[test]
fn json_tensors_may_be_nested_not_finite_or_wrong() {
    let rig = tracing_tensors(&[]);
    let tensor =
        |name, dtype, data| json!({"name": name, "datatype": dtype, "shape": [2, 2], "data": data});
    let inputs = [
        tensor("nested", "INT8", json!([[1, -2], [3, 4]])),
        tensor("half", "FP16", json!([0.5, 1, 2, 3])),
        tensor("short", "BOOL", json!([true])),
        tensor("overflow", "UINT8", json!([256, 0, 0, 0])),
    ];
    let outputs = r#"{"model_version":"3","outputs":[{"name":"NaN","datatype":"FP32","shape":[2],"data":[NaN,-Infinity]}]}"#;
    let request = post(
        "/team/v2/models/a%20b/infer",
        json!({"id": "r", "inputs": inputs}).to_string(),
    );
    rig.pass(request, answer(200, "application/json", outputs));
    let expected = json!([
        ["nested", "1,-2,3,4", null],
        ["half", "0.5,1,2,3", null],
        ["short", "1", "shape_mismatch"],
        ["overflow", "", "malformed"],
        ["NaN", "nan,-inf", null],
    ]);
    assert_eq!(captured(&rig), expected);
    let records = records(&rig);
    assert_eq!(
        records[0],
        json!({"id": 1, "model_name": "a b", "model_version": 3, "request_id": "r"})
    );
    let stamps: Vec<_> = records
        .iter()
        .filter_map(|record| record["timestamps"][0]["name"].as_str())
        .collect();
    assert_eq!(
        stamps,
        [
            "HTTP_RECV_START",
            "HTTP_RECV_END",
            "REQUEST_START",
            "HTTP_SEND_START",
            "REQUEST_END",
            "HTTP_SEND_END"
        ]
    );
}

#[test]
fn typed_grpc_contents_are_the_bytes_that_raw_ones_would_be() {
    let rig = tracing_tensors(&[]);
    let minus_two = [&[0xfe][..], &[0xff; 8], &[1, 7]].concat();
    let request = framed(&[
        field(1, "m"),
        input("ints", "INT16", 2, field(5, field(2, minus_two))),
        input(
            "floats",
            "FP32",
            1,
            field(5, field(6, 1.5f32.to_le_bytes())),
        ),
        input(
            "texts",
            "BYTES",
            2,
            field(5, [field(8, "a"), field(8, "")].concat()),
        ),
    ]);
    rig.pass(
        post(INFER, request),
        answer(200, "application/grpc", framed(&[field(1, "m")])),
    );
    assert_eq!(
        captured(&rig),
        json!([
            ["ints", "-2,7", null],
            ["floats", "1.5", null],
            ["texts", "\"a\",\"\"", null]
        ])
    );
}

#[test]
fn a_body_over_the_cap_keeps_its_names_and_shapes() {
    let header = json!({"id": "r", "inputs": [{"name": "T", "datatype": "UINT8", "shape": [100], "parameters": {"binary_data_size": 200_000}}]});
    let (header, data) = (header.to_string(), vec![0; 200_000]);
    let binary = Request::post("/v2/models/m/versions/2/infer")
        .header("inference-header-content-length", header.len());
    let binary = binary
        .body(Bytes::from([header.as_bytes(), &data].concat()).into())
        .unwrap();
    let grpc = framed(&[
        field(1, "m"),
        field(2, "2"),
        field(3, "r"),
        input("T", "UINT8", 100, vec![]),
        field(7, data),
    ]);
    for request in [binary, post(INFER, grpc)] {
        let rig = tracing_tensors(&[("http.max_body_size", "100KB")]);
        rig.pass(request, answer(200, "application/json", ""));
        assert_eq!(captured(&rig), json!([["T", "", "too_large"]]));
        assert_eq!(
            records(&rig)[0],
            json!({"id": 1, "model_name": "m", "model_version": 2, "request_id": "r"})
        );
    }
}

#[test]
fn a_rejected_request_has_spans_with_an_error_and_no_content() {
    let rig = Rig::new(&[]);
    rig.pass(
        post("/v2/models/m/infer", "{}"),
        answer(400, "application/json", r#"{"error":"input was 42"}"#),
    );
    let mut refused = answer(200, "application/grpc", "");
    refused.headers_mut().insert("grpc-status", 5.into());
    refused
        .headers_mut()
        .insert("grpc-message", "input%20was%2042".parse().unwrap());
    rig.pass(post(INFER, framed(&[field(1, "m")])), refused);
    let spans = rig.spans();
    let found: Vec<_> = spans
        .iter()
        .map(|span| (&*span.name, span.error().unwrap()))
        .collect();
    assert_eq!(
        found,
        [
            ("InferRequest", "400"),
            ("m", "400"),
            ("InferRequest", "NOT_FOUND"),
            ("m", "NOT_FOUND")
        ]
    );
    assert!(!rig.file("spans.jsonl").contains("was"));
}

#[test]
fn a_streams_responses_find_their_requests_however_they_are_split() {
    let ask = |model, id| framed(&[field(1, model), field(3, id)]);
    let reply = |id, is_final: bool, value: u8| {
        let flag = field(
            4,
            [
                field(1, "triton_final_response"),
                field(2, [8, is_final.into()]),
            ]
            .concat(),
        );
        framed(&[field(
            2,
            [
                field(3, id),
                flag,
                input("OUT", "UINT8", 1, vec![]),
                field(6, [value]),
            ]
            .concat(),
        )])
    };
    let requests = [
        ask("skipped", ""),
        ask("m", ""),
        ask("m", "a"),
        ask("m", "b"),
    ]
    .concat();
    let replies = [
        reply("a", false, 1),
        reply("", true, 2),
        reply("", true, 3),
        framed(&[field(1, "no")]),
        reply("a", true, 4),
    ]
    .concat();
    for size in [1, 2, 7, 1000] {
        let rig = tracing_tensors(&[("sampling.models.skipped.level", "off")]);
        let mut stream = answer(200, "application/grpc", "");
        *stream.body_mut() = replies.chunks(size).map(Vec::from).collect();
        rig.pass(
            post(
                "/inference.GRPCInferenceService/ModelStreamInfer",
                requests.clone(),
            ),
            stream,
        );
        let spans = rig.spans();
        let found: Value = (spans.iter().filter(|span| span.name == "m"))
            .map(|span| {
                let values: Value = span
                    .events
                    .iter()
                    .filter_map(|event| event.2["tensor.max"].as_f64())
                    .collect();
                json!([span["triton.request_id"], values, span.error()])
            })
            .collect();
        assert_eq!(
            found,
            json!([
                [null, [3.0], null],
                ["b", [], "_OTHER"],
                ["a", [1.0, 4.0], null]
            ])
        );
    }
}
