//! Keeps a bug in Spanloom from reaching the program.
//!
//! PyO3 would raise a panic as `PanicException`, which `except Exception` does not catch.

use std::panic::{AssertUnwindSafe, catch_unwind};

use pyo3::prelude::*;

/// This module has its own copy of the hook, so the program's other Rust modules keep theirs.
pub(crate) fn log_them() {
    // A panic's message may quote a request.
    std::panic::set_hook(Box::new(|panic| {
        let place = panic
            .location()
            .map(ToString::to_string)
            .unwrap_or_default();
        log::error!("a bug made Spanloom panic at {place}; please report it");
    }));
}

/// For a call on a request's way, which never raises. After a panic it gives the default, which
/// records nothing.
#[inline]
pub(crate) fn contained<T: Default>(work: impl FnOnce() -> T) -> T {
    catch_unwind(AssertUnwindSafe(work)).unwrap_or_default()
}

/// For a call that may raise. A panic becomes `spanloom.Error`.
pub(crate) fn as_error<T>(work: impl FnOnce() -> PyResult<T>) -> PyResult<T> {
    catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(|_| Err(crate::error("the host met a bug")))
}
