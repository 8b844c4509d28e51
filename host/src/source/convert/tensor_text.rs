//! A tensor record's text, back to bytes.

use base64::Engine;
use half::{bf16, f16};
use serde::Deserialize;

use crate::inference::{DataType, TensorRole};
use crate::model::tensor::{Tensor, elements};

/// The reasons that the `triton` plugin may have written for data that is absent.
const ABSENT: [&str; 21] = [
    "unreadable",
    "too_large",
    "over_budget",
    "shared_memory",
    "malformed",
    "incomplete",
    "dropped",
    "not_granted",
    "no_driver",
    "not_prepared",
    "pool_exhausted",
    "graph_capture",
    "driver_error",
    "timeout",
    "in_flight",
    "statistics_only",
    "out_of_bounds",
    "not_contiguous",
    "wrong_device",
    "wrong_stream",
    "unknown",
];

#[derive(Deserialize)]
pub(super) struct WrittenTensor {
    name: String,
    data: String,
    shape: String,
    dtype: String,
    encoding: Option<String>,
    problem: Option<String>,
}

impl WrittenTensor {
    pub(super) fn read(self, activity: Option<&str>) -> Result<Tensor, String> {
        let role = match activity.unwrap_or_default() {
            "TENSOR_QUEUE_INPUT" => TensorRole::QueueInput,
            "TENSOR_BACKEND_INPUT" => TensorRole::BackendInput,
            "TENSOR_BACKEND_OUTPUT" => TensorRole::BackendOutput,
            other => {
                return Err(format!(
                    "{other:?} is not one of Triton's tensor activities"
                ));
            }
        };
        let dtype = DataType::from_name(&self.dtype)
            .ok_or_else(|| format!("{:?} is not a tensor type", self.dtype))?;
        let shape: Vec<i64> = fields(&self.shape)
            .map(str::parse)
            .collect::<Result<_, _>>()
            .or(Err("a shape must be numbers with commas between them"))?;
        let said = self.problem.as_deref();
        let data = match ABSENT.into_iter().find(|&known| said == Some(known)) {
            Some(why) => Err(why),
            // This is all that Triton writes for FP16 and BF16.
            None if self.data.is_empty() && said.is_none() && elements(&shape) != Some(0) => {
                Err("unknown")
            }
            None => self.bytes(dtype).ok_or("malformed"),
        };
        let flaw = ["truncated", "shape_mismatch"]
            .into_iter()
            .find(|&known| said == Some(known));
        Ok(Tensor {
            name: self.name,
            role,
            dtype,
            shape,
            time: 0,
            problem: data.as_ref().err().copied().or(flaw),
            data: data.ok().map(Into::into),
            stats: None,
        })
    }

    fn bytes(&self, dtype: DataType) -> Option<Vec<u8>> {
        let (text, mut bytes) = (self.data.as_bytes(), Vec::new());
        let is_raw =
            || text.len() % 2 == 1 && text.iter().skip(1).step_by(2).all(|&byte| byte == b',');
        match dtype {
            DataType::Bytes => {
                return strings(&self.data, self.encoding.as_deref() == Some("base64"));
            }
            // Triton writes each element as the byte itself.
            DataType::Uint8 | DataType::Int8 if self.encoding.is_none() && is_raw() => {
                return Some(text.iter().step_by(2).copied().collect());
            }
            _ => {}
        }
        for field in fields(&self.data) {
            match dtype {
                DataType::Fp16 => bytes.extend(f16::from_f32(field.parse().ok()?).to_le_bytes()),
                DataType::Bf16 => bytes.extend(bf16::from_f32(field.parse().ok()?).to_le_bytes()),
                DataType::Fp32 => bytes.extend(field.parse::<f32>().ok()?.to_le_bytes()),
                DataType::Fp64 => bytes.extend(field.parse::<f64>().ok()?.to_le_bytes()),
                _ => {
                    let number: i128 = field.parse().ok()?;
                    bytes.extend(&number.to_le_bytes()[..dtype.integer_size(number)?]);
                }
            }
        }
        Some(bytes)
    }
}

fn fields(text: &str) -> impl Iterator<Item = &str> {
    text.split_terminator(',').map(str::trim)
}

/// Quoted CSV fields, each as its length and its bytes.
fn strings(mut text: &str, is_base64: bool) -> Option<Vec<u8>> {
    let mut bytes = Vec::new();
    while !text.is_empty() {
        let mut element = String::new();
        while let Some(rest) = text.strip_prefix('"') {
            let (piece, after) = rest.split_once('"')?;
            element += piece;
            element.extend(after.starts_with('"').then_some('"'));
            text = after;
        }
        text = text.strip_prefix(',').or(text.is_empty().then_some(""))?;
        let element = match is_base64 {
            true => base64::engine::general_purpose::STANDARD
                .decode(element)
                .ok()?,
            false => element.into_bytes(),
        };
        bytes.extend(
            (element.len() as u32)
                .to_le_bytes()
                .into_iter()
                .chain(element),
        );
    }
    Some(bytes)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn quoted_fields_read_back(elements in prop::collection::vec("[a,\"é\n]{0,5}", 0..5)) {
            let quoted: Vec<_> = elements.iter().map(|text| format!("\"{}\"", text.replace('"', "\"\""))).collect();
            let framed = elements.iter().flat_map(|text| (text.len() as u32).to_le_bytes().into_iter().chain(text.bytes()));
            prop_assert_eq!(strings(&quoted.join(","), false), Some(framed.collect()));
        }

        #[test]
        fn numbers_read_back(floats in any::<Vec<f32>>(), integers in any::<Vec<i16>>()) {
            let read = |dtype, fields: Vec<String>| {
                let written = serde_json::json!({"name": "", "shape": "", "dtype": "", "data": fields.join(",")});
                WrittenTensor::deserialize(written).unwrap().bytes(dtype)
            };
            let expected = floats.iter().flat_map(|number| number.to_le_bytes()).collect();
            prop_assert_eq!(read(DataType::Fp32, floats.iter().map(f32::to_string).collect()), Some(expected));
            let expected = integers.iter().flat_map(|number| number.to_le_bytes()).collect();
            prop_assert_eq!(read(DataType::Int16, integers.iter().map(i16::to_string).collect()), Some(expected));
        }
    }
}
