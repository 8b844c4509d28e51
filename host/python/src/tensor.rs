//! Records a tensor by the first protocol through which it can be read.

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyMemoryView};
use spanloom::SpanHandle;
use spanloom::inference::{DataType, TensorRole};

use crate::arguments::{Any, text};
use crate::dlpack::View;
use crate::gpu;
use crate::host::Host;

pub(crate) fn role(name: Option<&Any<'_>>) -> PyResult<TensorRole> {
    Ok(match name.map(text).transpose()?.as_deref() {
        None | Some("output") => TensorRole::BackendOutput,
        Some("input") => TensorRole::QueueInput,
        Some("backend_input") => TensorRole::BackendInput,
        Some(_) => {
            return Err(PyValueError::new_err(
                "a role is output, input or backend_input",
            ));
        }
    })
}

/// After an error the tensor is there too, with the problem `unreadable`.
pub(crate) fn add(
    host: &Host,
    span: &SpanHandle,
    (name, role): (&str, TensorRole),
    tensor: &Any<'_>,
    stream: Option<&Any<'_>>,
) -> PyResult<()> {
    let error = match View::of(tensor, stream) {
        Ok(view) => {
            if let Some(stream) = view.stream {
                return gpu::add_tensor(host, span, (name, role), view, stream);
            }
            span.add_tensor_in_pieces(role, name, view.dtype, &view.shape, view.bytes(), |take| {
                view.gather(span.copies_tensor_of(view.bytes()), take);
                true
            });
            return Ok(());
        }
        Err(error) => error,
    };
    let shape: Vec<i64> = tensor
        .getattr("shape")
        .and_then(|shape| shape.extract())
        .unwrap_or_default();
    if let Ok((buffer, dtype)) = buffer_of(tensor) {
        let (shape, bytes): (Vec<i64>, _) = (
            buffer.getattr("shape")?.extract()?,
            buffer.getattr("nbytes")?.extract()?,
        );
        let fill = |take: &mut dyn FnMut(&[u8])| {
            take(
                buffer
                    .call_method0("tobytes")?
                    .cast::<PyBytes>()?
                    .as_bytes(),
            );
            PyResult::Ok(())
        };
        span.add_tensor_in_pieces(role, name, dtype, &shape, bytes, |take| fill(take).is_ok());
    } else if let Ok(strings) = strings_of(tensor) {
        span.add_tensor(role, name, DataType::Bytes, &shape, &strings);
    } else {
        span.add_tensor_in_pieces(
            role,
            name,
            named_type(tensor).unwrap_or(DataType::Bytes),
            &shape,
            0,
            |_| false,
        );
        return Err(error);
    }
    Ok(())
}

fn buffer_of<'py>(tensor: &Any<'py>) -> PyResult<(Bound<'py, PyMemoryView>, DataType)> {
    let buffer = PyMemoryView::from(tensor)?;
    let (format, size): (String, usize) = (
        buffer.getattr("format")?.extract()?,
        buffer.getattr("itemsize")?.extract()?,
    );
    let name = match format.trim_start_matches(['@', '=', '<']) {
        "?" => "BOOL".into(),
        "b" | "h" | "i" | "l" | "q" | "n" => format!("INT{}", 8 * size),
        "B" | "H" | "I" | "L" | "Q" | "N" => format!("UINT{}", 8 * size),
        "e" | "f" | "d" => format!("FP{}", 8 * size),
        _ => String::new(),
    };
    Ok((
        buffer,
        DataType::from_name(&name).ok_or_else(|| PyValueError::new_err(format))?,
    ))
}

/// The elements of a NumPy array of texts or bytes, each after its length.
fn strings_of(array: &Any<'_>) -> PyResult<Vec<u8>> {
    let mut all = Vec::new();
    for element in array.getattr("flat")?.try_iter()? {
        let element = element?;
        let mut append = |bytes: &[u8]| {
            all.extend(u32::try_from(bytes.len())?.to_le_bytes());
            all.extend_from_slice(bytes);
            PyResult::Ok(())
        };
        match element.cast::<PyBytes>() {
            Ok(bytes) => append(bytes.as_bytes())?,
            Err(_) => append(text(&element)?.as_bytes())?,
        }
    }
    Ok(all)
}

/// From a name such as `torch.float16`.
fn named_type(tensor: &Any<'_>) -> Option<DataType> {
    let name = tensor
        .getattr("dtype")
        .ok()?
        .str()
        .ok()?
        .to_string()
        .to_uppercase();
    DataType::from_name(
        &name
            .rsplit('.')
            .next()?
            .replace("BFLOAT", "BF")
            .replace("FLOAT", "FP"),
    )
}
