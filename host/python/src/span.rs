//! A span, as a context manager.

use std::borrow::Cow;
use std::sync::{Mutex, MutexGuard, OnceLock, PoisonError};

use pyo3::exceptions::PyGeneratorExit;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::PyDict;
use spanloom::{SpanHandle, SpanKind, Timestamp, Tracer};

use crate::arguments::{self, Any, given_time, guarded, text, with_attributes};
use crate::context::{self, SpanContext};
use crate::current::{self, Token};
use crate::gpu::DeviceTimer;
use crate::host::Host;
use crate::panics::contained;
use crate::{facts, tensor};

/// As in OTLP that Spanloom reads.
const FACT_PREFIX: &str = "spanloom.fact.";

#[pyclass(module = "spanloom", frozen)]
#[derive(Default)]
pub(crate) struct Span {
    pub(crate) handle: SpanHandle,
    pub(crate) host: Option<Py<Host>>,
    /// Set if its block was left in another context: the span that was current before it, or `None`.
    pub(crate) left_for: OnceLock<Py<PyAny>>,
    /// No Python runs while it is locked.
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// Absent once it has ended, and if something else ends it.
    open: Option<spanloom::Span>,
    /// One for each block that it is current in.
    tokens: Vec<Token>,
}

/// What every span starts with.
pub(crate) struct Start<'a> {
    name: Cow<'a, str>,
    kind: SpanKind,
    time: Option<Timestamp>,
}

impl<'a> Start<'a> {
    #[inline]
    pub(crate) fn new(
        call: &str,
        name: &'a Any<'_>,
        kind: Option<&Any<'_>>,
        usual_kind: SpanKind,
        time: Option<&Any<'_>>,
    ) -> Self {
        Self {
            name: guarded(call, || text(name)).unwrap_or("unnamed".into()),
            kind: kind
                .and_then(|kind| guarded(call, || arguments::kind(kind)))
                .unwrap_or(usual_kind),
            time: given_time(call, time),
        }
    }

    pub(crate) fn request(
        &self,
        tracer: &Tracer,
        parent: Option<spanloom::SpanContext>,
        model: Option<&str>,
    ) -> spanloom::Span {
        let request = tracer
            .request(&self.name)
            .kind(self.kind)
            .parent(parent)
            .model(model);
        match self.time {
            Some(time) => request.at(time).start(),
            None => request.start(),
        }
    }
}

impl Span {
    pub(crate) fn new(host: &Bound<'_, Host>, span: spanloom::Span) -> Self {
        Self::of(Some(host.clone().unbind()), span)
    }

    fn of(host: Option<Py<Host>>, span: spanloom::Span) -> Self {
        Self {
            handle: span.handle(),
            host,
            left_for: OnceLock::new(),
            state: Mutex::new(State {
                open: Some(span),
                tokens: Vec::new(),
            }),
        }
    }

    /// One that something else ends.
    pub(crate) fn borrowed(host: Py<Host>, handle: SpanHandle) -> Self {
        Self {
            handle,
            host: Some(host),
            ..Self::default()
        }
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Whether it has yet to end, and ends through this object.
    pub(crate) fn is_open(&self) -> bool {
        self.state().open.is_some()
    }

    fn own_host(&self, py: Python<'_>) -> Option<Py<Host>> {
        self.host.as_ref().map(|host| host.clone_ref(py))
    }

    /// The tracer on which to continue this span's trace, if that takes no more spans here.
    fn continuation(&self) -> Option<&Tracer> {
        Some(
            &self
                .host
                .as_ref()
                .filter(|_| self.handle.is_trace_closed())?
                .get()
                .tracer,
        )
    }

    pub(crate) fn start_child(&self, py: Python<'_>, start: &Start<'_>) -> Self {
        let child = self.handle.child(&start.name).kind(start.kind);
        let span = match (self.continuation(), start.time) {
            (Some(tracer), _) => start.request(tracer, self.handle.context().cloned(), None),
            (None, Some(time)) => child.at(time).start(),
            (None, None) => child.start(),
        };
        Self::of(self.own_host(py), span)
    }

    #[inline]
    fn record(&self, call: &str, work: impl FnOnce(&SpanHandle) -> PyResult<()>) {
        if self.handle.is_recording() {
            guarded(call, || work(&self.handle));
        }
    }
}

#[pymethods]
impl Span {
    fn __enter__<'py>(this: &Bound<'py, Self>) -> Bound<'py, Self> {
        let token = guarded("with", || current::set(this));
        this.get().state().tokens.extend(token);
        this.clone()
    }

    fn __exit__(&self, kind: &Any<'_>, exception: &Any<'_>, _traceback: &Any<'_>) {
        if !exception.is_none() {
            self.record_exception(exception);
        }
        self.end(None);
        self._leave(kind.py());
    }

    /// Makes the earlier span current again, and leaves this one open.
    fn _leave(&self, py: Python<'_>) {
        contained(|| {
            let token = self.state().tokens.pop();
            if let Some(token) = token {
                token.reset(py, self);
            }
        })
    }

    #[pyo3(signature = (end_time = None))]
    fn end(&self, end_time: Option<&Any<'_>>) {
        contained(|| {
            let open = self.state().open.take();
            if let Some((span, time)) = open.zip(given_time("end", end_time)) {
                span.end_at(time);
            }
        })
    }

    #[pyo3(signature = (name, *, kind = None, start_time = None, attributes = None))]
    fn child(
        &self,
        name: &Any<'_>,
        kind: Option<&Any<'_>>,
        start_time: Option<&Any<'_>>,
        attributes: Option<&Any<'_>>,
    ) -> Self {
        contained(|| {
            let child = self.start_child(
                name.py(),
                &Start::new("child", name, kind, SpanKind::Internal, start_time),
            );
            child.set_attributes(attributes);
            child
        })
    }

    #[pyo3(signature = (name, *, module = None, level = None, start_time = None, attributes = None))]
    fn stage(
        &self,
        name: &Any<'_>,
        module: Option<&Any<'_>>,
        level: Option<&Any<'_>>,
        start_time: Option<&Any<'_>>,
        attributes: Option<&Any<'_>>,
    ) -> Self {
        contained(|| {
            const CALL: &str = "stage";
            let start = Start::new(CALL, name, None, SpanKind::Internal, start_time);
            let module = module.and_then(|module| guarded(CALL, || text(module)));
            let level = level.and_then(|level| guarded(CALL, || level.extract()));
            // It ends here, and its trace stays open for the stage.
            let continued = self.continuation().map(|tracer| {
                let start = Start {
                    name: "continued".into(),
                    ..start
                };
                start.request(tracer, self.handle.context().cloned(), None)
            });
            let parent = continued.as_deref().unwrap_or(&self.handle);
            let stage = parent.stage_at(
                module.as_deref().unwrap_or("request"),
                &start.name,
                level.unwrap_or(1),
                start.time.unwrap_or_else(Timestamp::now),
            );
            let stage = Self::of(self.own_host(name.py()), stage);
            stage.set_attributes(attributes);
            stage
        })
    }

    #[getter]
    fn is_recording(&self) -> bool {
        self.handle.is_recording()
    }

    #[getter]
    fn records_content(&self) -> bool {
        self.handle.records_content()
    }

    #[getter]
    fn records_tensors(&self) -> bool {
        self.handle.records_tensors()
    }

    #[getter]
    fn context(&self) -> Option<SpanContext> {
        self.handle.context().cloned().map(SpanContext)
    }

    fn handoff(&self) -> Option<SpanContext> {
        contained(|| self.handle.handoff().map(SpanContext))
    }

    fn headers<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        context::headers(py, self.handle.context())
    }

    fn set_name(&self, name: &Any<'_>) {
        self.record("set_name", |span| {
            text(name).map(|name| span.set_name(&name))
        });
    }

    fn set_attribute(&self, key: &Any<'_>, value: &Any<'_>) {
        self.record("set_attribute", |span| {
            let key = text(key)?;
            match (arguments::value(value)?, key.strip_prefix(FACT_PREFIX)) {
                (Some(value), None) => span.set_attribute(&key, value),
                (Some(value), Some(fact)) => span.set_fact(fact, value),
                (None, _) => {}
            }
            Ok(())
        });
    }

    pub(crate) fn set_attributes(&self, attributes: Option<&Any<'_>>) {
        if let Some(attributes) = attributes {
            self.record("set_attributes", |_| {
                let items = arguments::items(attributes)?;
                items
                    .iter()
                    .for_each(|(key, value)| self.set_attribute(key, value));
                Ok(())
            });
        }
    }

    #[pyo3(signature = (key, value, *, content = None))]
    fn set_fact(&self, key: &Any<'_>, value: &Any<'_>, content: Option<&Any<'_>>) {
        self.record("set_fact", |span| {
            match (
                arguments::value(value)?,
                content.map_or(Ok(false), PyAnyMethods::is_truthy)?,
            ) {
                (Some(value), false) => span.set_fact(&text(key)?, value),
                (Some(value), true) => span.set_content_fact(&text(key)?, value),
                (None, _) => {}
            }
            Ok(())
        });
    }

    #[pyo3(signature = (name, attributes = None, timestamp = None))]
    fn add_event(&self, name: &Any<'_>, attributes: Option<&Any<'_>>, timestamp: Option<&Any<'_>>) {
        const CALL: &str = "add_event";
        self.record(CALL, |span| {
            let (name, time) = (
                text(name)?,
                given_time(CALL, timestamp).unwrap_or_else(Timestamp::now),
            );
            with_attributes(CALL, attributes, |attributes| match &*name {
                "exception" => span.add_exception_at(time, attributes),
                name => span.add_event_at(name, time, attributes),
            });
            Ok(())
        });
    }

    #[pyo3(signature = (to, attributes = None))]
    fn add_link(&self, to: &Any<'_>, attributes: Option<&Any<'_>>) {
        self.record("add_link", |span| {
            if let Some(to) = context::of_any(to)? {
                with_attributes("add_link", attributes, |attributes| {
                    span.add_link_with(&to, attributes)
                });
            }
            Ok(())
        });
    }

    fn record_error(&self, kind: &Any<'_>, message: &Any<'_>) {
        self.record("record_error", |span| {
            span.record_error(&text(kind)?, &text(message)?);
            Ok(())
        });
    }

    /// The innermost span that it passes gets the event, and those above only the status.
    fn record_exception(&self, exception: &Any<'_>) {
        if exception.is_instance_of::<PyGeneratorExit>() {
            return;
        }
        self.record("record_exception", |span| {
            let kind = match exception.get_type().fully_qualified_name()?.to_string() {
                name if name == "asyncio.exceptions.CancelledError" => "cancelled".into(),
                name => name,
            };
            let mark = intern!(exception.py(), "_spanloom_recorded_in");
            let trace = span.context().map(|context| context.trace_id().to_string());
            if exception
                .getattr(mark)
                .is_ok_and(|marked| marked.eq(&trace).unwrap_or(false))
            {
                span.set_status(Err(&kind));
                span.set_attribute("error.type", &kind);
                return Ok(());
            }
            let message = span
                .records_content()
                .then(|| exception.str().ok())
                .flatten();
            span.record_upstream_error(
                &kind,
                &message
                    .as_ref()
                    .map(|text| text.to_string_lossy())
                    .unwrap_or_default(),
            );
            // Some exceptions are frozen.
            drop(exception.setattr(mark, trace));
            Ok(())
        });
    }

    fn _mark_foreign(&self) {
        contained(|| {
            self.handle.mark_foreign();
        })
    }

    fn _set_status(&self, is_error: bool, message: &Any<'_>) {
        contained(|| match is_error {
            true => self
                .handle
                .set_status(Err(&text(message).unwrap_or_default())),
            false => self.handle.set_status(Ok(())),
        })
    }

    #[pyo3(signature = (operation = None, **facts))]
    fn llm_request(&self, operation: Option<&Any<'_>>, facts: Option<&Bound<'_, PyDict>>) {
        contained(|| {
            let operation = guarded("llm_request", || facts::operation(operation));
            let request = operation.map(|operation| self.handle.llm_request(operation));
            facts::set(
                &self.handle,
                request,
                "llm_request",
                facts::LLM_REQUEST,
                facts.filter(|_| request.is_some()),
            );
        })
    }

    #[pyo3(signature = (**facts))]
    fn llm_response(&self, facts: Option<&Bound<'_, PyDict>>) {
        contained(|| {
            facts::set(
                &self.handle,
                None,
                "llm_response",
                facts::LLM_RESPONSE,
                facts,
            );
        })
    }

    #[pyo3(signature = (**facts))]
    fn llm_usage(&self, facts: Option<&Bound<'_, PyDict>>) {
        contained(|| {
            facts::set(&self.handle, None, "llm_usage", facts::LLM_USAGE, facts);
        })
    }

    #[pyo3(signature = (**facts))]
    fn llm_timing(&self, facts: Option<&Bound<'_, PyDict>>) {
        contained(|| {
            facts::set(&self.handle, None, "llm_timing", facts::LLM_TIMING, facts);
        })
    }

    #[pyo3(signature = (start_time, end_time, size = None))]
    fn kv_transfer(&self, start_time: &Any<'_>, end_time: &Any<'_>, size: Option<&Any<'_>>) {
        self.record("kv_transfer", |span| {
            let (start, end) = (arguments::time(start_time)?, arguments::time(end_time)?);
            span.llm_timing().kv_transfer_between(
                start,
                end,
                size.map(|size| size.extract::<u64>()).transpose()?,
            );
            Ok(())
        });
    }

    fn prefill_server_selected(&self, address: &Any<'_>) {
        self.record("prefill_server_selected", |span| {
            Ok(_ = span.llm_timing().prefill_server_selected(&text(address)?))
        });
    }

    fn decode_server_selected(&self, address: &Any<'_>) {
        self.record("decode_server_selected", |span| {
            Ok(_ = span.llm_timing().decode_server_selected(&text(address)?))
        });
    }

    #[pyo3(signature = (**facts))]
    fn image_request(&self, facts: Option<&Bound<'_, PyDict>>) {
        contained(|| {
            self.handle.image_request();
            facts::set(
                &self.handle,
                None,
                "image_request",
                facts::IMAGE_REQUEST,
                facts,
            );
        })
    }

    #[pyo3(signature = (model, **facts))]
    fn inference(&self, model: &Any<'_>, facts: Option<&Bound<'_, PyDict>>) {
        contained(|| {
            self.record("inference", |span| Ok(_ = span.inference(&text(model)?)));
            facts::set(&self.handle, None, "inference", facts::INFERENCE, facts);
        })
    }

    #[pyo3(signature = (name, tensor, *, role = None, stream = None))]
    fn tensor(
        &self,
        name: &Any<'_>,
        tensor: &Any<'_>,
        role: Option<&Any<'_>>,
        stream: Option<&Any<'_>>,
    ) {
        if let Some(host) = self.host.as_ref().filter(|_| self.handle.records_tensors()) {
            guarded("tensor", || {
                let label = (&*text(name)?, tensor::role(role)?);
                tensor::add(host.get(), &self.handle, label, tensor, stream)
            });
        }
    }

    /// For `spanloom.torch`: a tensor's statistics alone, at any level.
    fn _statistics(&self, name: &Any<'_>, tensor: &Any<'_>, role: &Any<'_>) {
        let span = self.handle.statistics_only();
        if let Some(host) = self.host.as_ref().filter(|_| span.records_tensors()) {
            guarded("instrument", || {
                let label = (&*text(name)?, tensor::role(Some(role))?);
                tensor::add(host.get(), &span, label, tensor, None)
            });
        }
    }

    /// Whether it is sampled, or a keep rule may keep it.
    #[getter]
    fn _may_be_traced(&self) -> bool {
        self.handle.statistics_only().records_tensors()
    }

    #[pyo3(signature = (stream = None))]
    fn device_timer(&self, py: Python<'_>, stream: Option<&Any<'_>>) -> DeviceTimer {
        let host = self.host.as_ref().filter(|_| self.handle.is_recording());
        let start = |host: &Py<Host>| DeviceTimer::start(py, host.get(), &self.handle, stream);
        (host.and_then(|host| guarded("device_timer", || start(host)))).unwrap_or_default()
    }

    fn __repr__(&self) -> String {
        let context = self
            .handle
            .context()
            .map(spanloom::SpanContext::traceparent);
        format!(
            "<spanloom.Span {}>",
            context.as_deref().unwrap_or("that records nothing")
        )
    }
}
