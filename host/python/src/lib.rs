//! `spanloom._native`: what must be fast, or must call the library. `spanloom/_native.pyi` has the
//! documentation that Python's users see.

mod arguments;
mod context;
mod current;
mod dlpack;
mod exchange;
mod facts;
mod gpu;
mod host;
mod interrupt;
mod logger;
mod panics;
mod span;
mod stats;
mod stream;
mod tensor;
mod termination;
mod waiting;

use std::ffi::OsString;

use pyo3::prelude::*;

pyo3::create_exception!(
    spanloom,
    Error,
    pyo3::exceptions::PyException,
    "A setting, a plugin or an output is wrong, or the system refused something."
);

fn error(cause: impl ToString) -> PyErr {
    Error::new_err(cause.to_string())
}

#[pyfunction]
fn run_command(py: Python<'_>, arguments: Vec<OsString>) -> u8 {
    py.detach(|| spanloom::cli::run(arguments))
}

#[pyfunction]
#[pyo3(signature = (label, /, **ranks))]
fn label_thread(label: &Bound<'_, PyAny>, ranks: Option<&Bound<'_, pyo3::types::PyDict>>) {
    arguments::guarded("label_thread", || {
        let ranks = ranks
            .into_iter()
            .flatten()
            .filter(|(_, rank)| !rank.is_none());
        let ranks = ranks.map(|(kind, rank)| Ok((kind.to_string(), rank.extract()?)));
        let ranks = ranks.collect::<PyResult<Vec<_>>>()?;
        let ranks: Vec<_> = ranks
            .iter()
            .map(|(kind, rank)| (kind.as_str(), *rank))
            .collect();
        spanloom::stage::label_thread(&arguments::text(label)?, &ranks);
        Ok(())
    });
}

#[pymodule]
#[pyo3(name = "_native")]
fn native(module: &Bound<'_, PyModule>) -> PyResult<()> {
    panics::log_them();
    module.add("Error", module.py().get_type::<Error>())?;
    module.add("__version__", env!("CARGO_PKG_VERSION"))?;
    module.add_class::<context::SpanContext>()?;
    module.add_class::<exchange::Exchange>()?;
    module.add_class::<gpu::DeviceTimer>()?;
    module.add_class::<host::Host>()?;
    module.add_class::<host::Scope>()?;
    module.add_class::<span::Span>()?;
    module.add_function(wrap_pyfunction!(current::current_span, module)?)?;
    module.add_function(wrap_pyfunction!(current::keep_current_span_in, module)?)?;
    module.add("CURRENT_SPAN", current::own_variable(module.py())?)?;
    module.add_function(wrap_pyfunction!(label_thread, module)?)?;
    module.add_function(wrap_pyfunction!(logger::log_to, module)?)?;
    module.add_function(wrap_pyfunction!(termination::flush_at_sigterm, module)?)?;
    module.add_function(wrap_pyfunction!(run_command, module)?)
}
