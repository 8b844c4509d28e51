//! The current span. It is in a context variable of ours until `spanloom.otel` is used, and from
//! then on in OpenTelemetry's context, so that the spans of both form one tree.

use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;

use crate::arguments::Any;
use crate::span::Span;

static OWN: PyOnceLock<Variable> = PyOnceLock::new();
static SHARED: PyOnceLock<Variable> = PyOnceLock::new();

/// The methods of a `ContextVar`, or of something like one.
struct Variable {
    get: Py<PyAny>,
    set: Py<PyAny>,
    reset: Py<PyAny>,
}

/// What makes the earlier span current again.
pub(crate) struct Token(&'static Variable, Py<PyAny>);

impl Variable {
    fn of(object: &Any<'_>) -> PyResult<Self> {
        let method = |name| object.getattr(name).map(Bound::unbind);
        Ok(Self {
            get: method("get")?,
            set: method("set")?,
            reset: method("reset")?,
        })
    }

    fn in_use(py: Python<'_>) -> PyResult<&'static Self> {
        (SHARED.get(py).or(OWN.get(py)))
            .ok_or_else(|| crate::error("the module has not been imported"))
    }
}

pub(crate) fn own_variable(py: Python<'_>) -> PyResult<Any<'_>> {
    let variable = py
        .import("contextvars")?
        .call_method1("ContextVar", ("spanloom.current_span",))?;
    drop(OWN.set(py, Variable::of(&variable)?));
    Ok(variable)
}

/// A span, or the context of another tracer's, or `None`.
pub(crate) fn get(py: Python<'_>) -> PyResult<Any<'_>> {
    let mut current = Variable::in_use(py)?.get.bind(py).call1((py.None(),))?;
    while let Some(outer) = current
        .cast::<Span>()
        .ok()
        .and_then(|span| span.get().left_for.get())
    {
        current = outer.bind(py).clone();
    }
    Ok(current)
}

pub(crate) fn set(span: &Bound<'_, Span>) -> PyResult<Token> {
    let variable = Variable::in_use(span.py())?;
    Ok(Token(variable, variable.set.call1(span.py(), (span,))?))
}

impl Token {
    /// That fails in another context than the one that set it, as when a generator is collected. The
    /// span then stays in that context, and must stand there for the one before it.
    pub(crate) fn reset(self, py: Python<'_>, span: &Span) {
        if let Err(error) = self.0.reset.call1(py, (&self.1,))
            && !crate::interrupt::raise_later(py, &error)
        {
            let outer = self.1.bind(py).getattr("old_value").ok();
            // No span may come to stand for itself.
            let is_other = |outer: &Any<'_>| {
                outer.cast::<Span>().is_ok_and(|outer| {
                    !std::ptr::eq(outer.get(), span) && outer.get().left_for.get().is_none()
                })
            };
            drop(
                span.left_for
                    .set(outer.filter(is_other).map_or(py.None(), Bound::unbind)),
            );
        }
    }
}

#[pyfunction]
pub(crate) fn current_span(py: Python<'_>) -> PyResult<Bound<'_, Span>> {
    get(py)?
        .cast_into()
        .or_else(|_| Bound::new(py, Span::default()))
}

#[pyfunction]
pub(crate) fn keep_current_span_in(variable: &Any<'_>) -> PyResult<()> {
    drop(SHARED.set(variable.py(), Variable::of(variable)?));
    Ok(())
}
