//! Bounds checks for the indices that a plugin passes. An index out of range fails the call.

use wasmtime::{Result, bail};

use super::bindings::types;
use crate::model::tensor::Tensor;
use crate::model::{Place, SpanRef, TableRef, Trace};

#[inline]
pub(super) fn check(what: &str, index: u32, count: usize) -> Result<()> {
    if index as usize >= count {
        bail!("it asked for {what} {index}, and there are {count}");
    }
    Ok(())
}

#[inline]
pub(super) fn span(trace: &Trace, index: u32) -> Result<SpanRef<'_>> {
    check("span", index, trace.spans().len())?;
    Ok(trace.span(index))
}

pub(super) fn tensor(trace: &Trace, span_index: u32, index: u32) -> Result<&Tensor> {
    let span = span(trace, span_index)?;
    check("tensor", index, span.tensors().len())?;
    Ok(span.tensor(index))
}

pub(super) fn table(trace: &Trace, place: types::Place) -> Result<TableRef<'_>> {
    Ok(match place {
        types::Place::Resource(index) => span(trace, index)?.origin().resource.attributes.read(),
        types::Place::Scope(index) => span(trace, index)?.origin().scope.read(),
        _ => trace.table(editable_place(trace, place)?),
    })
}

#[inline]
pub(super) fn editable_place(trace: &Trace, place: types::Place) -> Result<Place> {
    match place {
        types::Place::Attributes(index) => span(trace, index).map(|_| Place::Attributes(index)),
        types::Place::Facts(index) => span(trace, index).map(|_| Place::Facts(index)),
        types::Place::Event((index, event)) => {
            check("event", event, span(trace, index)?.events().len())?;
            Ok(Place::Event(index, event))
        }
        types::Place::Link((index, link)) => {
            check("link", link, span(trace, index)?.links().len())?;
            Ok(Place::Link(index, link))
        }
        types::Place::Resource(_) | types::Place::Scope(_) => {
            bail!("it edited a resource or a scope, which are read-only")
        }
    }
}
