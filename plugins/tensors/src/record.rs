//! `request.json`. docs/tensors.md describes its keys.

use std::collections::BTreeMap;
use std::time::{Duration, UNIX_EPOCH};

use serde::Serialize;
use serde_json::Value as Json;
use spanloom_plugin::{Span, StatusCode, Tensor, Value};

const PARAMETER: &str = "inference.parameter.";

#[derive(Serialize)]
pub(crate) struct Record {
    time: String,
    trace_id: String,
    span_id: String,
    step: String,
    parent_step: Option<String>,
    model: Option<String>,
    version: Option<Json>,
    request_id: Option<String>,
    sequence_id: Option<Json>,
    parameters: BTreeMap<String, Json>,
    error: Option<String>,
    pub(crate) inputs: Vec<TensorRecord>,
    pub(crate) outputs: Vec<TensorRecord>,
}

#[derive(Serialize)]
pub(crate) struct TensorRecord {
    name: String,
    dtype: String,
    shape: Vec<i64>,
    pub(crate) file: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) stored_as: Option<&'static str>,
    exact: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    non_finite_count: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    problem: Option<String>,
}

impl Record {
    pub(crate) fn new(span: Span<'_>, step: &str, parent_step: Option<String>) -> Self {
        let facts = span.facts();
        let mut parameters: BTreeMap<_, _> = (facts.entries(PARAMETER).into_iter())
            .filter_map(|entry| Some((entry.key[PARAMETER.len()..].into(), json(entry.value)?)))
            .collect();
        let since_epoch = Duration::from_nanos(span.trace().unix_nanos(span.start()));
        let version =
            (facts.get("inference.version")).or_else(|| facts.get("inference.version_name"));
        let kind = || {
            span.attributes()
                .text("error.type")
                .unwrap_or("_OTHER".into())
        };
        Self {
            time: humantime::format_rfc3339_micros(UNIX_EPOCH + since_epoch).to_string(),
            trace_id: span.trace().id().to_string(),
            span_id: format!("{:016x}", span.id()),
            step: step.into(),
            parent_step,
            model: facts.text("inference.model"),
            version: version.and_then(json),
            request_id: facts.text("inference.request_id"),
            sequence_id: parameters.remove("sequence_id"),
            parameters,
            error: (span.status() == StatusCode::Error).then(kind),
            inputs: Vec::new(),
            outputs: Vec::new(),
        }
    }
}

impl TensorRecord {
    pub(crate) fn new(tensor: &Tensor<'_>, span: Span<'_>) -> Self {
        // Triton's trace file rounds each float to six digits.
        let is_rounded = ["FP16", "BF16", "FP32", "FP64"].contains(&&*tensor.dtype)
            && span.facts().text("inference.source").as_deref() == Some("triton_file");
        Self {
            name: tensor.name.clone(),
            dtype: tensor.dtype.clone(),
            shape: tensor.shape.clone(),
            file: None,
            stored_as: None,
            exact: tensor.problem.is_none() && !is_rounded,
            non_finite_count: (tensor.stats()).map(|stats| stats.nan_count + stats.infinity_count),
            problem: tensor.problem.clone(),
        }
    }
}

fn json(value: Value) -> Option<Json> {
    Some(match value {
        Value::Text(text) => text.into(),
        Value::Boolean(boolean) => boolean.into(),
        Value::Int(number) => number.into(),
        Value::Double(number) => number.into(),
        _ => return None,
    })
}
