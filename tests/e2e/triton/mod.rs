//! All that Triton's tracer does, against what a real Triton 2.51 recorded.

mod archive;
mod cases;
mod convert;
mod files;
mod kserve;
mod sampling;
mod settings;
pub(crate) mod tensors;

use std::path::{Path, PathBuf};

use bytes::Bytes;
use http::Request;
use http_body_util::{BodyExt, Full};
use serde_json::Value;
use spanloom::admin::Admin;
use spanloom::{Builder, Host, SpanContext, inference};
use tower::ServiceExt;

use crate::support::{builder, repository};

fn fixture(path: &str) -> PathBuf {
    repository("tests/fixtures/triton").join(path)
}

fn json(path: &Path) -> Value {
    serde_json::from_slice(&std::fs::read(path).unwrap()).unwrap()
}

fn json_lines(path: &str) -> Vec<Value> {
    let text = std::fs::read_to_string(fixture(path)).unwrap();
    text.lines()
        .map(|line| serde_json::from_str(line).unwrap())
        .collect()
}

/// A host with the flags that a recording was made under. Its files go to `folder`, and its OTLP
/// to `collector`.
fn as_recorded(recording: &str, folder: &Path, collector: &str) -> Builder {
    let flags = std::fs::read_to_string(fixture(recording).join("flags.txt")).unwrap();
    let flags = flags
        .split_whitespace()
        .filter(|word| *word != "--trace-config");
    let file = format!("file={}/", folder.display());
    let moved = |flag: &str| {
        flag.replace("file=", &file)
            .replace("http://127.0.0.1:38139", collector)
    };
    flags.fold(builder(&[]).trace_config("mode=triton"), |builder, flag| {
        builder.trace_config(&moved(flag))
    })
}

fn infer(host: &Host, model: &str, id: &str, parent: Option<SpanContext>) {
    let front_end = host
        .tracer()
        .request("request")
        .model(model)
        .parent(parent)
        .start();
    let span = front_end.child("model").start();
    span.inference(model).version(1).request_id(id);
    span.add_event(inference::REQUEST_START);
}

/// The request ids in a trace file, which must be valid JSON.
fn request_ids(path: &Path) -> Vec<String> {
    let records = json(path);
    records
        .as_array()
        .unwrap()
        .iter()
        .filter_map(|record| Some(record["request_id"].as_str()?.into()))
        .collect()
}

/// One call of the admin routes, and the status and text of its answer.
async fn admin(host: &Host, method: &str, path: &str, body: &str) -> (u16, String) {
    let request = Request::builder()
        .method(method)
        .uri(path)
        .body(Full::<Bytes>::from(body.to_owned()));
    let answer = Admin::new(host)
        .unwrap()
        .unguarded()
        .oneshot(request.unwrap())
        .await
        .unwrap();
    let status = answer.status().as_u16();
    (
        status,
        String::from_utf8(answer.collect().await.unwrap().to_bytes().into()).unwrap(),
    )
}
