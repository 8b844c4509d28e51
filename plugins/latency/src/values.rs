//! Values and tensors, for formatters that write JSON.

use serde_json::{Value as Json, json};
use spanloom_plugin::{Tensor, Value, ValueRef};

/// Converts a value to JSON. A non-finite number becomes a string, and bytes are replaced by their length.
pub fn to_json(value: ValueRef<'_>) -> Json {
    let number = |&number: &f64| match serde_json::Number::from_f64(number) {
        Some(finite) => finite.into(),
        None => Json::from(number.to_string()),
    };
    match Value::from(value) {
        Value::Text(text) | Value::Other(text) => text.into(),
        Value::Boolean(boolean) => boolean.into(),
        Value::Int(int) => int.into(),
        Value::Double(double) => number(&double),
        Value::Bytes(bytes) => format!("{} bytes", bytes.len()).into(),
        Value::Texts(items) => items.into(),
        Value::Booleans(items) => items.into(),
        Value::Ints(items) => items.into(),
        Value::Doubles(items) => items.iter().map(number).collect(),
    }
}

/// The attributes of the event `tensor`, which represents a tensor in OTLP.
pub fn tensor_attributes(tensor: &Tensor<'_>) -> Vec<(&'static str, Json)> {
    let stats = tensor.stats();
    let mut attributes = vec![
        ("tensor.name", json!(tensor.name)),
        ("tensor.role", json!(tensor.role)),
        ("tensor.dtype", json!(tensor.dtype)),
        ("tensor.shape", json!(tensor.shape)),
        ("tensor.problem", json!(tensor.problem)),
        ("tensor.min", json!(stats.and_then(|stats| stats.min))),
        ("tensor.max", json!(stats.and_then(|stats| stats.max))),
        ("tensor.mean", json!(stats.and_then(|stats| stats.mean))),
        (
            "tensor.nan_count",
            json!(stats.map(|stats| stats.nan_count)),
        ),
        (
            "tensor.infinity_count",
            json!(stats.map(|stats| stats.infinity_count)),
        ),
    ];
    attributes.retain(|(_, value)| !value.is_null());
    attributes
}
