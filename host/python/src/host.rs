//! The host, and the start of a request.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::PyDict;
use spanloom::admin::Listener;
use spanloom::gpu::GpuCapture;
use spanloom::http::TraceLayer;
use spanloom::{Level, SpanKind, TraceSettings, TraceUpdate, Tracer};

use crate::arguments::{self, Any, guarded};
use crate::exchange::Exchange;
use crate::gpu::Gpu;
use crate::panics::{as_error, contained};
use crate::span::{Span, Start};
use crate::stream::Framework;
use crate::waiting::interruptible;
use crate::{context, current, error, stats, termination};

#[pyclass(module = "spanloom._native", frozen, subclass)]
pub(crate) struct Host {
    host: spanloom::Host,
    pub(crate) tracer: Tracer,
    layer: TraceLayer,
    admin: Option<Listener>,
    gpu: Gpu,
}

#[pyclass(module = "spanloom._native", frozen)]
pub(crate) struct Scope(pub(crate) spanloom::Scope);

type Pairs = Vec<(String, String)>;

#[pymethods]
impl Host {
    /// The file replaces the defaults, and the settings replace all else. With `engine`, which is the
    /// folder of `spanloom run` and the engine's resource, all settings are that command's.
    #[new]
    #[allow(
        clippy::too_many_arguments,
        reason = "`spanloom.Host` has them as keywords"
    )]
    fn new(
        py: Python<'_>,
        defaults: Pairs,
        config: Option<PathBuf>,
        trace_config: Vec<String>,
        plugins: Vec<PathBuf>,
        outputs: Pairs,
        settings: Pairs,
        engine: Option<(PathBuf, String)>,
    ) -> PyResult<Self> {
        let set =
            |builder: spanloom::Builder, (key, value): &(String, String)| builder.set(key, value);
        let builder = defaults
            .iter()
            .fold(spanloom::Host::builder().guest().user_cache(), set);
        let builder = config.iter().fold(builder, spanloom::Builder::config_file);
        let builder = trace_config
            .iter()
            .fold(builder, |builder, flag| builder.trace_config(flag));
        let builder = plugins.iter().fold(builder, spanloom::Builder::plugin);
        let builder = outputs.iter().fold(builder, |builder, (kind, target)| {
            builder.output(kind, target)
        });
        let builder = settings.iter().fold(builder, set);

        let start = || match engine {
            Some((folder, resource)) => {
                Ok((spanloom::cli::engine_client(folder, &resource)?, None))
            }
            None => Listener::build(builder),
        };
        let (host, admin) = interruptible(py, start)?.map_err(error)?;
        let this = Self {
            tracer: host.tracer(),
            layer: TraceLayer::new(&host),
            admin,
            gpu: Gpu::default(),
            host,
        };
        // A request never waits for this, so without it the first requests' tensors would go unread.
        let level = this.host.trace_settings(None).level;
        if level.contains(spanloom::Level::TENSORS)
            && let Ok(Some(_)) = Framework::in_use(py)
            && let Ok(gpu) = this.gpu()
        {
            interruptible(py, move || gpu.prepare_active())?;
        }
        Ok(this)
    }

    #[pyo3(signature = (name, *, parent = None, model = None, kind = None, start_time = None, attributes = None, new_trace = None))]
    #[allow(clippy::too_many_arguments, reason = "they are keywords")]
    fn request(
        this: &Bound<'_, Self>,
        name: &Any<'_>,
        parent: Option<&Any<'_>>,
        model: Option<&Any<'_>>,
        kind: Option<&Any<'_>>,
        start_time: Option<&Any<'_>>,
        attributes: Option<&Any<'_>>,
        new_trace: Option<&Any<'_>>,
    ) -> Span {
        contained(|| {
            const CALL: &str = "request";
            let start = Start::new(CALL, name, kind, SpanKind::Server, start_time);
            let model = guarded(CALL, || model.map(arguments::text).transpose()).flatten();
            let is_root = new_trace.is_some_and(|flag| flag.is_truthy().unwrap_or(false));
            let current =
                || guarded(CALL, || current::get(this.py())).filter(|span| !span.is_none());
            let parent = parent.cloned().or_else(current).filter(|_| !is_root);
            let span = Self::start(this, &start, parent.as_ref(), model.as_deref());
            span.set_attributes(attributes);
            span
        })
    }

    /// For `spanloom.otel`, where the parent is always given.
    fn _start(
        this: &Bound<'_, Self>,
        scope: &Scope,
        name: &Any<'_>,
        parent: Option<&Any<'_>>,
        kind: Option<&Any<'_>>,
        start_time: Option<&Any<'_>>,
        attributes: Option<&Any<'_>>,
    ) -> Span {
        contained(|| {
            let start = Start::new("start_span", name, kind, SpanKind::Internal, start_time);
            let span = Self::start(this, &start, parent, None);
            span.handle.set_scope(&scope.0);
            span.set_attributes(attributes);
            span
        })
    }

    fn _flush_at_sigterm(&self) {
        termination::add(std::ptr::from_ref(self).addr(), self.host.clone());
    }

    fn _scope(&self, name: &str, version: &str, schema_url: &str) -> Scope {
        Scope(self.tracer.scope(name, version, schema_url))
    }

    fn _exchange(
        this: &Bound<'_, Self>,
        method: &str,
        target: &[u8],
        version: &str,
        headers: &Any<'_>,
    ) -> Option<Exchange> {
        guarded("TraceMiddleware", || {
            Exchange::new(this, &this.get().layer, (method, target, version), headers)
        })
    }

    fn _flush(&self, py: Python<'_>, timeout: f64) -> PyResult<bool> {
        let (host, timeout) = (self.host.clone(), seconds(timeout)?);
        let (gpu, began) = (self.gpu.if_started(), Instant::now());
        interruptible(py, move || {
            let has_arrived = gpu.is_none_or(|gpu| gpu.flush(timeout));
            host.flush(timeout.saturating_sub(began.elapsed())).is_ok() && has_arrived
        })
    }

    fn _shutdown(&self, py: Python<'_>, timeout: f64) -> PyResult<bool> {
        let (host, timeout) = (self.host.clone(), seconds(timeout)?);
        if let Some(admin) = &self.admin {
            admin.stop();
        }
        let (gpu, began) = (self.gpu.take(), Instant::now());
        let result = interruptible(py, move || {
            // A device that hangs must leave the outputs their time.
            drop(gpu.map(|gpu| gpu.shutdown(timeout / 2)));
            host.shutdown(timeout.saturating_sub(began.elapsed()))
                .inspect_err(|left| log::warn!("{left}"))
                .is_ok()
        });
        termination::remove(std::ptr::from_ref(self).addr());
        result
    }

    #[pyo3(signature = (device = 0))]
    fn prepare_gpu(&self, py: Python<'_>, device: u32) -> PyResult<()> {
        let gpu = self.gpu()?;
        interruptible(py, move || gpu.prepare(device))?.map_err(error)
    }

    fn reload(&self, py: Python<'_>) -> PyResult<Vec<String>> {
        let host = self.host.clone();
        interruptible(py, move || host.reload())?.map_err(error)
    }

    fn stats<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        as_error(|| stats::to_dict(py, &py.detach(|| self.host.stats())))
    }

    fn prometheus_metrics(&self, py: Python<'_>) -> PyResult<String> {
        as_error(|| Ok(py.detach(|| self.host.prometheus_metrics())))
    }

    fn _report(&self, py: Python<'_>) -> PyResult<String> {
        let host = self.host.clone();
        interruptible(py, move || host.report())?.map_err(error)
    }

    #[getter]
    fn admin_address(&self) -> Option<String> {
        self.admin.as_ref().map(|admin| admin.address().to_string())
    }

    #[getter]
    fn detail(&self) -> u8 {
        self.host.detail()
    }

    #[setter]
    fn set_detail(&self, level: u8) {
        self.host.set_detail(level);
    }

    #[pyo3(signature = (model = None))]
    fn trace_settings<'py>(
        &self,
        py: Python<'py>,
        model: Option<&str>,
    ) -> PyResult<Bound<'py, PyDict>> {
        as_error(|| settings_dict(py, &self.host.trace_settings(model)))
    }

    #[pyo3(signature = (model = None, **changes))]
    fn update_trace_settings<'py>(
        &self,
        py: Python<'py>,
        model: Option<&str>,
        changes: Option<&Bound<'_, PyDict>>,
    ) -> PyResult<Bound<'py, PyDict>> {
        as_error(|| {
            let mut update = TraceUpdate::new();
            for (key, value) in changes.into_iter().flatten() {
                update = match &*arguments::text(&key)? {
                    "level" => {
                        let level = value
                            .extract::<Option<String>>()?
                            .map(|name| name.parse::<Level>());
                        update.level(level.transpose().map_err(error)?)
                    }
                    "rate" => update.rate(value.extract::<Option<u32>>()?),
                    "count" => update.count(value.extract::<Option<i64>>()?),
                    "log_frequency" => update.log_frequency(value.extract::<Option<u32>>()?),
                    other => {
                        return Err(PyTypeError::new_err(format!(
                            "there is no setting {other:?}; use level, rate, count or log_frequency"
                        )));
                    }
                };
            }
            settings_dict(
                py,
                &self
                    .host
                    .update_trace_settings(model, &update)
                    .map_err(error)?,
            )
        })
    }
}

impl Host {
    pub(crate) fn gpu(&self) -> PyResult<Arc<GpuCapture>> {
        self.gpu.get(&self.host)
    }

    /// Under a span of this host it is a child, and under anything else a request of its own.
    fn start(
        this: &Bound<'_, Self>,
        start: &Start<'_>,
        parent: Option<&Any<'_>>,
        model: Option<&str>,
    ) -> Span {
        let own = parent
            .and_then(|parent| parent.cast::<Span>().ok())
            .map(Bound::get);
        if let Some(parent) =
            own.filter(|span| span.host.as_ref().is_some_and(|host| host.is(this)))
        {
            return parent.start_child(this.py(), start);
        }
        let context = parent.and_then(|parent| guarded("parent", || context::of_any(parent)));
        Span::new(
            this,
            start.request(&this.get().tracer, context.flatten(), model),
        )
    }
}

fn seconds(seconds: f64) -> PyResult<Duration> {
    Duration::try_from_secs_f64(seconds.min(1e9))
        .map_err(|_| PyValueError::new_err("a timeout is 0 seconds or more"))
}

fn settings_dict<'py>(py: Python<'py>, settings: &TraceSettings) -> PyResult<Bound<'py, PyDict>> {
    let levels = [
        (Level::TIMESTAMPS, "timestamps"),
        (Level::TENSORS, "tensors"),
    ];
    let on = levels
        .into_iter()
        .filter(|&(level, _)| settings.level.contains(level));
    let level = Vec::from_iter(on.map(|(_, name)| name)).join(",");
    let dict = PyDict::new(py);
    dict.set_item("level", if level.is_empty() { "off" } else { &level })?;
    dict.set_item("rate", settings.rate)?;
    dict.set_item("count", settings.count)?;
    dict.set_item("log_frequency", settings.log_frequency)?;
    Ok(dict)
}
