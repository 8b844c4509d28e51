//! One HTTP exchange of `spanloom.asgi`.

use http::{HeaderMap, HeaderName, HeaderValue, Version};
use pyo3::prelude::*;
use pyo3::types::PyBytes;
use spanloom::http::TraceLayer;

use crate::arguments::{Any, guarded};
use crate::host::Host;
use crate::panics::contained;
use crate::span::Span;
use crate::{context, current, error};

type Headers<'py> = Vec<(Bound<'py, PyBytes>, Bound<'py, PyBytes>)>;

#[pyclass(module = "spanloom._native")]
pub(crate) struct Exchange {
    /// Absent once it is closed.
    inner: std::sync::Mutex<Option<spanloom::http::Exchange>>,
    host: Py<Host>,
}

impl Exchange {
    pub(crate) fn new(
        host: &Bound<'_, Host>,
        layer: &TraceLayer,
        (method, target, version): (&str, &[u8], &str),
        headers: &Any<'_>,
    ) -> PyResult<Self> {
        let version = match version {
            "1.0" => Version::HTTP_10,
            "2" => Version::HTTP_2,
            "3" => Version::HTTP_3,
            _ => Version::HTTP_11,
        };
        let request = http::Request::builder()
            .method(method)
            .uri(target)
            .version(version);
        let mut head = request.body(()).map_err(error)?.into_parts().0;
        head.headers = header_map(headers)?;
        // A middleware further out has made a span of this request. A span that is over is an earlier
        // request's, whose context uvicorn has carried along the connection.
        let outer = Some(current::get(host.py())?).filter(|span| !span.is_none());
        let is_over = |span: &Any<'_>| span.cast::<Span>().is_ok_and(|span| !span.get().is_open());
        if let Some(outer) = outer.filter(|span| !is_over(span))
            && let Some(context) = context::of_any(&outer)?
        {
            spanloom::http::inject(&context, &mut head.headers);
        }
        Ok(Self {
            inner: Some(layer.exchange(head)).into(),
            host: host.clone().unbind(),
        })
    }

    fn with<T>(&mut self, call: impl FnOnce(&mut spanloom::http::Exchange) -> T) -> Option<T> {
        contained(|| self.inner.get_mut().ok()?.as_mut().map(call))
    }
}

#[pymethods]
impl Exchange {
    fn awaits_body(&mut self) -> bool {
        self.with(|exchange| exchange.awaits_body()) == Some(true)
    }

    /// The span, and the headers that now name it.
    fn start<'py>(&mut self, py: Python<'py>) -> (Span, Headers<'py>) {
        let started = self.with(|exchange| {
            let span = exchange.start();
            let is_context =
                |(name, _): &(&HeaderName, _)| *name == "traceparent" || *name == "tracestate";
            (
                span,
                header_list(py, exchange.headers().iter().filter(is_context)),
            )
        });
        let (span, headers) = started.unwrap_or_default();
        (Span::borrowed(self.host.clone_ref(py), span), headers)
    }

    fn request_data(&mut self, chunk: &Any<'_>, has_more: &Any<'_>) {
        guarded("TraceMiddleware", || {
            let (chunk, has_more) = (bytes(chunk)?, has_more.is_truthy()?);
            self.with(|exchange| {
                exchange.request_data(chunk.as_bytes());
                if !has_more {
                    exchange.request_end();
                }
            });
            Ok(())
        });
    }

    /// Returns the header to add, if there is one.
    fn response_head<'py>(&mut self, status: &Any<'py>, headers: &Any<'_>) -> Headers<'py> {
        let added = guarded("TraceMiddleware", || {
            let response = http::Response::builder()
                .status(status.extract::<u16>()?)
                .body(());
            let mut head = response.map_err(error)?.into_parts().0;
            head.headers = header_map(headers)?;
            let known = head.headers.keys_len();
            self.with(|exchange| exchange.response_head(&mut head));
            let added = head
                .headers
                .keys()
                .skip(known)
                .map(|name| (name, &head.headers[name]));
            Ok(header_list(status.py(), added))
        });
        added.unwrap_or_default()
    }

    fn response_data(&mut self, chunk: &Any<'_>, has_more: &Any<'_>) {
        guarded("TraceMiddleware", || {
            let (chunk, has_more) = (bytes(chunk)?, has_more.is_truthy()?);
            self.with(|exchange| {
                exchange.response_data(chunk.as_bytes());
                if !has_more {
                    exchange.response_end();
                }
            });
            Ok(())
        });
    }

    fn fail(&mut self) {
        self.with(spanloom::http::Exchange::fail);
    }

    /// If the response has not ended, the client has left.
    fn close(&mut self) {
        contained(|| self.inner = None.into());
    }
}

/// Starlette also sends a `memoryview`.
fn bytes<'py>(chunk: &Any<'py>) -> PyResult<Bound<'py, PyBytes>> {
    match chunk.cast::<PyBytes>() {
        Ok(bytes) => Ok(bytes.clone()),
        Err(_) => Ok(chunk
            .py()
            .get_type::<PyBytes>()
            .call1((chunk,))?
            .cast_into()?),
    }
}

/// One that is not valid is left out.
fn header_map(pairs: &Any<'_>) -> PyResult<HeaderMap> {
    let mut headers = HeaderMap::new();
    for pair in pairs.try_iter()? {
        let pair = pair?;
        let name = HeaderName::from_bytes(bytes(&pair.get_item(0)?)?.as_bytes());
        if let (Ok(name), Ok(value)) = (
            name,
            HeaderValue::from_bytes(bytes(&pair.get_item(1)?)?.as_bytes()),
        ) {
            headers.try_append(name, value).map_err(error)?;
        }
    }
    Ok(headers)
}

fn header_list<'a, 'py>(
    py: Python<'py>,
    headers: impl Iterator<Item = (&'a HeaderName, &'a HeaderValue)>,
) -> Headers<'py> {
    let pair = |(name, value): (&HeaderName, &HeaderValue)| {
        (
            PyBytes::new(py, name.as_ref()),
            PyBytes::new(py, value.as_bytes()),
        )
    };
    headers.map(pair).collect()
}
