//! A tensor as OTLP can carry it: an event with its description and statistics, and no data.

use crate::model::tensor::Tensor;
use crate::model::{OwnedTable, Value};

pub(super) const NAME: &str = "tensor";

pub(super) fn attributes(tensor: &Tensor) -> OwnedTable {
    let mut attributes = OwnedTable::default();
    let mut table = attributes.edit();
    table.set("tensor.name", &*tensor.name);
    table.set("tensor.role", tensor.role.name());
    table.set("tensor.dtype", tensor.dtype.name());
    table.set("tensor.shape", Value::Ints(&tensor.shape));
    if let Some(problem) = tensor.problem {
        table.set("tensor.problem", problem);
    }
    if let Some(stats) = tensor.stats {
        if let Some(finite) = stats.finite {
            table.set("tensor.min", finite.min);
            table.set("tensor.max", finite.max);
            table.set("tensor.mean", finite.mean);
        }
        table.set("tensor.nan_count", stats.nans as i64);
        table.set("tensor.infinity_count", stats.infinities as i64);
    }
    attributes
}
