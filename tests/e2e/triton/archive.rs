//! The formatter `tensors`. The real-server suite loads its files with NumPy.

use std::collections::BTreeMap;
use std::io::Read;
use std::path::{Component, Path};

use proptest::prelude::*;
use serde_json::{Value, json};
use spanloom::inference::{DataType, TensorRole};

use super::fixture;
use super::kserve::{INFER, field, framed, input};
use super::tensors::cases;
use crate::support::{Rig, answer, builder, post, process, seeded};

fn rig() -> Rig {
    Rig::with(|folder| {
        builder(&[("sampling.level", "timestamps,tensors")])
            .output("tensors", folder.join("tensors.tar").display())
    })
}

/// In the archive's order.
fn files(folder: &Path) -> Vec<(String, Vec<u8>)> {
    let bytes = std::fs::read(folder.join("tensors.tar")).unwrap();
    assert!(bytes.ends_with(&[0; 1024]), "it has no end");
    let read = |entry: std::io::Result<tar::Entry<'_, &[u8]>>| {
        let (mut entry, mut contents) = (entry.unwrap(), Vec::new());
        entry.read_to_end(&mut contents).unwrap();
        (entry.path().unwrap().display().to_string(), contents)
    };
    (tar::Archive::new(&*bytes).entries().unwrap().map(read)).collect()
}

fn records(folder: &Path) -> Vec<Value> {
    (files(folder).into_iter())
        .filter(|(path, _)| path.ends_with("/request.json"))
        .map(|(_, json)| serde_json::from_slice(&json).unwrap())
        .collect()
}

fn last_record(rig: &Rig) -> Value {
    rig.spans();
    records(rig.folder.path()).pop().unwrap()
}

fn record(rig: &Rig, name: &str, dtype: DataType, shape: &[i64], data: &[u8]) {
    let span = rig.host.tracer().request("model").start();
    span.inference(name).request_id(name);
    span.add_tensor(TensorRole::QueueInput, name, dtype, shape, data);
}

#[test]
fn every_type_is_stored_bit_for_bit_and_the_tar_is_whole_after_each_trace() {
    let rig = rig();
    for (number, (dtype, shape, data)) in cases().into_iter().enumerate() {
        record(&rig, "T", dtype, &shape, &data);
        let entry = &last_record(&rig)["inputs"][0];
        let files = files(rig.folder.path());
        assert_eq!(files.len(), 2 * (number + 1));
        let npy = &files[2 * number].1;
        let data_start = 10 + usize::from(u16::from_le_bytes([npy[8], npy[9]]));
        assert!(npy.starts_with(b"\x93NUMPY") && data_start % 64 == 0);
        assert!(npy[data_start..] == data, "{entry}");
        let stored_as = match dtype {
            DataType::Bf16 => json!("bits"),
            DataType::Bytes => json!("bytes"),
            _ => Value::Null,
        };
        assert_eq!(
            json!([entry["shape"], entry["stored_as"], entry["exact"]]),
            json!([shape, stored_as, true])
        );
    }
}

#[test]
fn no_name_becomes_a_path_outside_the_archive() {
    let rig = rig();
    let names = r"(\.\./|/|\\|C:|\.|\x00|\n|é|a{70}|-){1,8}";
    let check = |name: String| {
        record(&rig, &name, DataType::Uint8, &[1], &[7]);
        prop_assert_eq!(&last_record(&rig)["inputs"][0]["name"], &name);
        Ok(())
    };
    seeded(40).run(&names, check).unwrap();
    let files = BTreeMap::from_iter(files(rig.folder.path()));
    assert_eq!(files.len(), 80);
    for path in files.keys() {
        let parts = Vec::from_iter(Path::new(path).components());
        let is_plain = parts
            .iter()
            .all(|part| matches!(part, Component::Normal(_)));
        assert!(
            parts.len() == 3 && is_plain && !path.contains(['\\', ':']),
            "{path}"
        );
    }
}

#[test]
fn floats_from_tritons_own_file_are_marked_as_inexact() {
    let source = fixture("tensors/ensemble/trace.json");
    let arguments = [
        "convert",
        source.to_str().unwrap(),
        "--output=tensors=tensors.tar",
    ];
    let mut convert = process::Process::start(&arguments, &[]);
    assert_eq!(convert.wait().code, Some(0));
    let records = records(convert.folder.path());
    let tensors = (records.iter()).flat_map(|record| record["inputs"].as_array().unwrap());
    let floats = Vec::from_iter(tensors.filter(|tensor| tensor["dtype"] == "FP32"));
    assert!(!floats.is_empty() && floats.iter().all(|tensor| tensor["exact"] == false));
}

#[test]
fn parameters_read_alike_over_http_and_grpc() {
    let rig = rig();
    let value = prop_oneof![
        any::<bool>().prop_map(Value::from),
        any::<i64>().prop_map(Value::from),
        (-1e9..1e9).prop_map(|number: f64| json!(number + 0.5)),
        "[a-z\"é]{0,6}".prop_map(Value::from),
    ];
    let check = |given: BTreeMap<String, Value>| {
        let mut sent = given.clone();
        sent.insert("sequence_id".into(), json!(41));
        sent.insert("authorization".into(), json!("hunter2"));
        let inputs = json!([{"name": "T", "datatype": "UINT8", "shape": [1], "data": [7]}]);
        let http = json!({"parameters": sent, "inputs": inputs}).to_string();
        let mut grpc = vec![field(1, "m"), input("T", "UINT8", 1, vec![]), field(7, [7])];
        grpc.extend(sent.iter().map(grpc_parameter));
        for request in [post("/v2/models/m/infer", http), post(INFER, framed(&grpc))] {
            rig.pass(request, answer(500, "text/plain", ""));
            let record = last_record(&rig);
            prop_assert_eq!(&record["parameters"], &json!(given));
            prop_assert_eq!(&record["sequence_id"], 41);
        }
        Ok(())
    };
    let parameters = prop::collection::btree_map("p[a-c.]{0,3}", value, 0..4);
    seeded(24).run(&parameters, check).unwrap();
}

fn grpc_parameter((name, value): (&String, &Value)) -> Vec<u8> {
    let mut choice = Vec::new();
    match (value, value.as_i64()) {
        (Value::Bool(boolean), _) => prost::encoding::bool::encode(1, boolean, &mut choice),
        (_, Some(number)) => prost::encoding::int64::encode(2, &number, &mut choice),
        (Value::String(text), _) => choice = field(3, text),
        _ => prost::encoding::double::encode(4, &value.as_f64().unwrap(), &mut choice),
    }
    field(4, [field(1, name), field(2, choice)].concat())
}
