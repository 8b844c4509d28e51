//! Tensors: their types, their data and what can be said about it.

mod stats;

use bytes::Bytes;
#[cfg(feature = "cuda")]
pub(crate) use stats::Finite;
pub(crate) use stats::{RunningStats, Stats};

/// The type of a tensor's elements, as KServe and Triton name them. Numbers are little-endian.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[allow(missing_docs, reason = "the names say it all")]
pub enum DataType {
    /// One byte each, zero for false.
    Bool,
    Uint8,
    Uint16,
    Uint32,
    Uint64,
    Int8,
    Int16,
    Int32,
    Int64,
    Fp16,
    Bf16,
    Fp32,
    Fp64,
    /// Strings of bytes, each after its length as four bytes.
    Bytes,
}

/// Where in a request a tensor was seen.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum TensorRole {
    /// An input, as the request brought it.
    QueueInput,
    /// An input, as the model got it.
    BackendInput,
    /// An output of the model.
    BackendOutput,
}

#[derive(Clone, Debug)]
pub(crate) struct Tensor {
    pub(crate) name: String,
    pub(crate) role: TensorRole,
    pub(crate) dtype: DataType,
    pub(crate) shape: Vec<i64>,
    pub(crate) time: u64,
    pub(crate) data: Option<Bytes>,
    /// Why the data is missing or cannot be trusted.
    pub(crate) problem: Option<&'static str>,
    pub(crate) stats: Option<Stats>,
}

/// Each type, its name, and the size of an element where that is fixed.
const TYPES: [(DataType, &str, Option<usize>); 14] = [
    (DataType::Bool, "BOOL", Some(1)),
    (DataType::Uint8, "UINT8", Some(1)),
    (DataType::Uint16, "UINT16", Some(2)),
    (DataType::Uint32, "UINT32", Some(4)),
    (DataType::Uint64, "UINT64", Some(8)),
    (DataType::Int8, "INT8", Some(1)),
    (DataType::Int16, "INT16", Some(2)),
    (DataType::Int32, "INT32", Some(4)),
    (DataType::Int64, "INT64", Some(8)),
    (DataType::Fp16, "FP16", Some(2)),
    (DataType::Bf16, "BF16", Some(2)),
    (DataType::Fp32, "FP32", Some(4)),
    (DataType::Fp64, "FP64", Some(8)),
    (DataType::Bytes, "BYTES", None),
];

impl DataType {
    /// The type with this KServe name, such as `FP32`.
    pub fn from_name(name: &str) -> Option<Self> {
        TYPES.iter().find(|row| row.1 == name).map(|row| row.0)
    }

    /// Its KServe name.
    pub fn name(self) -> &'static str {
        TYPES[self as usize].1
    }

    /// The size of an element, if this is an integer type that can hold `number`.
    pub(crate) fn integer_size(self, number: i128) -> Option<usize> {
        let (size, signed) = (self.size()?, self.name().starts_with("INT"));
        let range = match self {
            Self::Bool => 0..2,
            Self::Fp16 | Self::Bf16 | Self::Fp32 | Self::Fp64 => return None,
            _ if signed => -(1 << (8 * size - 1))..1 << (8 * size - 1),
            _ => 0..1 << (8 * size),
        };
        range.contains(&number).then_some(size)
    }

    pub(crate) fn size(self) -> Option<usize> {
        TYPES[self as usize].2
    }
}

impl TensorRole {
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::QueueInput => "queue_input",
            Self::BackendInput => "backend_input",
            Self::BackendOutput => "backend_output",
        }
    }
}

/// How many elements a shape has, unless a dimension is negative or the product overflows.
pub(crate) fn elements(shape: &[i64]) -> Option<usize> {
    (shape.iter()).try_fold(1usize, |count, &size| {
        count.checked_mul(size.try_into().ok()?)
    })
}

impl Tensor {
    pub(crate) fn bytes(&self) -> &[u8] {
        self.data.as_deref().unwrap_or_default()
    }

    /// Checks the data against the shape, and computes the statistics unless a GPU has. This reads
    /// every element, so it belongs on a worker.
    pub(crate) fn examine(&mut self) {
        let Some(data) = &self.data else { return };
        let found = match self.dtype.size() {
            Some(size) => data.len().is_multiple_of(size).then_some(data.len() / size),
            None => count_strings(data),
        };
        if found.is_none() && self.dtype == DataType::Bytes {
            self.problem.get_or_insert("truncated");
        } else if found.is_none() || found != elements(&self.shape) {
            self.problem.get_or_insert("shape_mismatch");
        }
        self.stats = self.stats.or_else(|| Stats::of(self.dtype, data));
    }
}

/// How many elements a `BYTES` buffer has, unless it ends in the middle of one.
fn count_strings(mut data: &[u8]) -> Option<usize> {
    let mut count = 0;
    while !data.is_empty() {
        let (length, rest) = data.split_first_chunk()?;
        data = rest.get(u32::from_le_bytes(*length) as usize..)?;
        count += 1;
    }
    Some(count)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_table_of_types_is_in_their_order() {
        for (dtype, name, _) in TYPES {
            assert_eq!(
                (dtype.name(), DataType::from_name(name)),
                (name, Some(dtype))
            );
        }
    }
}
