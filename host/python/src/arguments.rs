//! From Python's values to the library's. A wrong one is reported once, and never raised.

use std::borrow::Cow;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, UNIX_EPOCH};

use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::{PyBool, PyBytes, PyDict, PyFloat, PyInt, PyList, PySequence, PyString};
use spanloom::{SpanKind, Timestamp, Value};

use crate::interrupt;
use crate::panics::contained;

pub(crate) type Any<'py> = Bound<'py, PyAny>;

/// Hashes of what has been reported. It has no lock, so that it survives a fork.
static REPORTED: [AtomicUsize; 256] = [const { AtomicUsize::new(0) }; 256];

/// Runs a part of `call`, and gives nothing if it fails or panics.
#[inline]
pub(crate) fn guarded<T>(call: &str, work: impl FnOnce() -> PyResult<T>) -> Option<T> {
    contained(|| work().map_err(|error| report(call, &error)).ok())
}

#[cold]
fn report(call: &str, error: &PyErr) {
    use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};

    if Python::attach(|py| interrupt::raise_later(py, error)) {
        return;
    }
    let line = format!("{call}: {error}");
    let hash = BuildHasherDefault::<DefaultHasher>::new().hash_one(&line) as usize | 1;
    for place in &REPORTED {
        match place.compare_exchange(0, hash, Relaxed, Relaxed) {
            Ok(_) => return log::warn!("{line}; that is not recorded, and not reported again"),
            Err(found) if found == hash => return,
            Err(_) => {}
        }
    }
}

/// It names the type alone, since the value may be content.
pub(crate) fn expected(what: &str, found: &Any<'_>) -> PyErr {
    let name = found.get_type().name().map(|name| name.to_string());
    PyTypeError::new_err(format!(
        "expected {what}, and got {}",
        name.unwrap_or_default()
    ))
}

#[inline]
pub(crate) fn text<'a>(value: &'a Any<'_>) -> PyResult<Cow<'a, str>> {
    let text = value
        .cast::<PyString>()
        .map_err(|_| expected("str", value))?;
    Ok(text.to_string_lossy())
}

pub(crate) fn texts(value: &Any<'_>) -> PyResult<Vec<String>> {
    if value.is_instance_of::<PyString>() {
        return Ok(vec![text(value)?.into()]);
    }
    let items = value
        .try_iter()?
        .filter(|item| !item.as_ref().is_ok_and(PyAnyMethods::is_none));
    items.map(|item| Ok(text(&item?)?.into())).collect()
}

/// Nothing for `None`.
#[inline]
pub(crate) fn value<'a>(value: &'a Any<'_>) -> PyResult<Option<Value<'a>>> {
    Ok(Some(if let Ok(text) = value.cast::<PyString>() {
        match text.to_string_lossy() {
            Cow::Borrowed(text) => text.into(),
            Cow::Owned(text) => text.into(),
        }
    } else if let Ok(boolean) = value.cast::<PyBool>() {
        boolean.is_true().into()
    } else if value.is_instance_of::<PyInt>() {
        value.extract::<i64>()?.into()
    } else if let Ok(number) = value.cast::<PyFloat>() {
        number.value().into()
    } else if value.is_none() {
        return Ok(None);
    } else {
        rare_value(value)?
    }))
}

fn rare_value(value: &Any<'_>) -> PyResult<Value<'static>> {
    const WANTED: &str = "a str, bool, int, float or bytes, or a list of one of the first four";
    if let Ok(bytes) = value.cast::<PyBytes>() {
        return Ok(bytes.as_bytes().into());
    }
    if value.is_instance_of::<PySequence>() {
        let items = value
            .try_iter()?
            .filter(|item| !item.as_ref().is_ok_and(PyAnyMethods::is_none));
        let value = &PyList::new(value.py(), items.collect::<PyResult<Vec<_>>>()?)?.into_any();
        return (value.extract::<Vec<String>>().map(Value::from))
            .or_else(|_| {
                value
                    .extract::<Vec<bool>>()
                    .map(|items| items.as_slice().into())
            })
            .or_else(|_| {
                value
                    .extract::<Vec<i64>>()
                    .map(|items| items.as_slice().into())
            })
            .or_else(|_| {
                value
                    .extract::<Vec<f64>>()
                    .map(|items| items.as_slice().into())
            })
            .map_err(|_| expected(WANTED, value));
    }
    // NumPy's scalars. A tensor would convert too, but that waits for its device.
    if value.hasattr("__dlpack__")? {
        return Err(expected(WANTED, value));
    }
    (value.extract::<bool>().map(Value::from))
        .or_else(|_| value.extract::<i64>().map(Value::from))
        .or_else(|_| value.extract::<f64>().map(Value::from))
        .map_err(|_| expected(WANTED, value))
}

/// The keys and values of a mapping.
pub(crate) fn items<'py>(mapping: &Any<'py>) -> PyResult<Vec<(Any<'py>, Any<'py>)>> {
    if let Ok(dict) = mapping.cast::<PyDict>() {
        return Ok(dict.iter().collect());
    }
    let items = mapping
        .getattr("items")
        .map_err(|_| expected("a mapping", mapping))?;
    items
        .call0()?
        .try_iter()?
        .map(|item| item?.extract())
        .collect()
}

/// Calls `record` with the attributes that are sound.
#[inline]
pub(crate) fn with_attributes(
    call: &str,
    attributes: Option<&Any<'_>>,
    record: impl FnOnce(&[(&str, Value<'_>)]),
) {
    let Some(items) = attributes.and_then(|mapping| guarded(call, || items(mapping))) else {
        return record(&[]);
    };
    let sound = |(key, given)| guarded(call, || Ok(Some(text(key)?).zip(value(given)?))).flatten();
    let pairs: Vec<_> = items
        .iter()
        .map(|(key, given)| (key, given))
        .filter_map(sound)
        .collect();
    record(&Vec::from_iter(
        pairs.iter().map(|(key, value)| (&**key, value.clone())),
    ));
}

/// Nanoseconds since the epoch as an int, or seconds as a float.
pub(crate) fn time(value: &Any<'_>) -> PyResult<Timestamp> {
    let since_epoch = match value.cast::<PyFloat>() {
        Ok(seconds) => Duration::try_from_secs_f64(seconds.value())
            .ok()
            .filter(|time| time.as_secs() < 1 << 34),
        Err(_) => value.extract().ok().map(Duration::from_nanos),
    };
    let since_epoch =
        since_epoch.ok_or_else(|| expected("a time from time.time_ns() or time.time()", value))?;
    Ok((UNIX_EPOCH + since_epoch).into())
}

#[inline]
pub(crate) fn given_time(call: &str, value: Option<&Any<'_>>) -> Option<Timestamp> {
    guarded(call, || value.map(time).transpose()).flatten()
}

pub(crate) fn kind(value: &Any<'_>) -> PyResult<SpanKind> {
    Ok(match &*text(value)? {
        "internal" => SpanKind::Internal,
        "server" => SpanKind::Server,
        "client" => SpanKind::Client,
        "producer" => SpanKind::Producer,
        "consumer" => SpanKind::Consumer,
        _ => {
            return Err(PyValueError::new_err(
                "a kind is internal, server, client, producer or consumer",
            ));
        }
    })
}
