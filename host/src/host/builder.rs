//! Configures a host and starts it.

use std::fmt;
use std::hash::{BuildHasher, RandomState};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use arc_swap::ArcSwap;

use super::forked::ForkedHost;
use super::reload::Reloader;
use super::report::Reporter;
use super::sources::{Sources, Step};
use super::{Host, Running};
use crate::Error;
use crate::config::{Config, Layers};
use crate::metrics::{Metrics, OtlpEncoder};
use crate::model::{Origin, OwnedTable, OwnedValue, Resource};
use crate::output::{self, EmbeddedExporter, MetricsExporter, OwnFiles};
use crate::pipeline::{Pipeline, housekeeper, worker};
use crate::plugin::{Engine, PluginSet};
use crate::record::Recorder;
use crate::sampling::Sampler;
use crate::state::StateDir;
use crate::support::budget::Budget;
use crate::support::sync::Mutex;
use crate::support::{fork, thread};

/// The settings of a [`Host`].
///
/// A later setting replaces an earlier one, and all replace the `OTEL_*` variables. Mistakes are
/// reported by [`build`](Self::build).
#[derive(Default)]
#[must_use = "nothing starts until `build`"]
pub struct Builder {
    sources: Sources,
    exporters: Vec<(String, EmbeddedExporter)>,
}

/// Settings that have been read. Nothing has been started or written for them.
pub(crate) struct Configured {
    pub(crate) config: Config,
    at_start: Layers,
    builder: Builder,
}

impl Builder {
    /// Reads settings from a TOML file. Paths in it are relative to its folder.
    pub fn config_file(self, path: impl AsRef<Path>) -> Self {
        self.step(Step::File(path.as_ref().into()))
    }

    /// Sets one setting, as in `set("sampling.rate", 100)`. The value is read as TOML where that
    /// suits the key, and otherwise as text.
    pub fn set(self, key: &str, value: impl fmt::Display) -> Self {
        self.step(Step::Set(key.into(), value.to_string()))
    }

    /// Adds an output: `otlp-grpc` or `otlp-http` with a URL, or `otlp-json` or a formatter's name
    /// with a path (`-` is stdout).
    ///
    /// Its own settings are under `outputs.KIND`, or `outputs.KIND-2` for the second of a kind.
    pub fn output(self, kind: &str, target: impl fmt::Display) -> Self {
        self.step(Step::Output(kind.into(), target.to_string()))
    }

    /// Adds one of Triton's `--trace-config` flags, such as `rate=100` or `triton,file=trace.json`.
    /// With any of them, the keys that are left out have Triton's defaults.
    pub fn trace_config(mut self, flag: &str) -> Self {
        self.sources.trace_config.push(flag.into());
        match self.sources.trace_config.len() {
            1 => self.step(Step::TraceConfig),
            _ => self,
        }
    }

    /// Loads a plugin, after the built-in ones. Its settings are under `plugins.NAME`.
    pub fn plugin(mut self, path: impl AsRef<Path>) -> Self {
        self.sources.plugins.push(path.as_ref().into());
        self
    }

    /// Adds any exporter of the OpenTelemetry SDK as an output, with its queue's settings under
    /// `outputs.NAME`. It runs on a thread of the host's, where it may use tokio or block. A batch
    /// that it fails is dropped.
    #[cfg(feature = "otel-0_33")]
    pub fn exporter(
        mut self,
        name: &str,
        exporter: impl opentelemetry_sdk::trace::SpanExporter + 'static,
    ) -> Self {
        self.exporters.push((name.into(), output::custom(exporter)));
        self
    }

    /// Keeps compiled plugins in the user's cache folder, as the command does, unless a later
    /// setting names another.
    pub fn user_cache(self) -> Self {
        match user_folder("XDG_CACHE_HOME", ".cache") {
            Some(folder) => self.set("cache.dir", folder.display()),
            None => self,
        }
    }

    /// Keeps state in the user's XDG state folder, unless a setting names another.
    #[cfg(feature = "cli")]
    pub(crate) fn user_state(mut self) -> Self {
        self.sources.default_state_dir = user_folder("XDG_STATE_HOME", ".local/state");
        self
    }

    /// For a host embedded in a server that must start even if tracing cannot.
    ///
    /// An unavailable file, disk or admin port is then not an error. It is logged and retried, and affects
    /// only its own output or listener. An output whose file another process is writing uses
    /// `NAME.PID.EXT`. Invalid settings are still an error.
    pub fn guest(mut self) -> Self {
        self.sources.is_guest = true;
        self
    }

    /// Checks the settings, compiles the plugins, opens the outputs and starts the threads.
    pub fn build(self) -> Result<Host, Error> {
        self.read()?.start()
    }

    pub(crate) fn read(self) -> Result<Configured, Error> {
        let read = self.sources.read(!self.exporters.is_empty());
        let (config, at_start) = read.map_err(Error::config)?;
        Ok(Configured {
            config,
            at_start,
            builder: self,
        })
    }

    pub(crate) fn sources(&self) -> &Sources {
        &self.sources
    }

    fn step(mut self, step: Step) -> Self {
        self.sources.steps.push(step);
        self
    }
}

impl Configured {
    /// For a program that serves `admin.listen`. Metrics are on by default if that can read them.
    pub(crate) fn with_admin_listener(mut self) -> Self {
        if self.config.admin.listen.is_some() {
            self.config.metrics.enabled.get_or_insert(true);
        }
        self
    }

    /// Finds what [`start`](Self::start) would refuse. It opens no output, and exports nothing.
    pub(crate) fn check(&self) -> Result<(), Error> {
        let (config, paths) = (&self.config, &self.builder.sources.plugins);
        thread::run("check", || {
            Sampler::new(&config.sampling)?;
            StateDir::new(config).check()?;
            let (metrics, _exporter) = start_metrics(config, &origin(config, false)?)?;
            let engine = Engine::new(config, metrics)?;
            let plugins = PluginSet::default().load_next(&engine, config, paths)?;
            output::check(config, &Arc::new(ArcSwap::from_pointee(plugins)))
        })
    }

    pub(crate) fn start(self) -> Result<Host, Error> {
        let process = &self.config.process;
        let own_files = if process.multiprocess || process.is_guest {
            OwnFiles::IfTaken
        } else {
            OwnFiles::Never
        };
        let Builder { sources, exporters } = self.builder;
        fork::watch();
        thread::run("start", || {
            start(
                sources,
                (self.config, self.at_start),
                exporters,
                own_files,
                false,
            )
        })
    }
}

/// The `spanloom` folder in an XDG base directory.
fn user_folder(variable: &str, in_home: &str) -> Option<PathBuf> {
    let base = std::env::var_os(variable)
        .map(PathBuf::from)
        .filter(|path| path.is_absolute());
    let base = base.or_else(|| Some(std::env::home_dir()?.join(in_home)))?;
    Some(base.join("spanloom"))
}

/// Starts a host in a forked child with the parent's settings. Embedded exporters cannot be copied, so they
/// are left out.
pub(super) fn restart(parent: &Running) -> Result<Host, Error> {
    if let Some(uplink) = &parent.pipeline.uplink {
        let resource = parent.config.resource.clone();
        // Start on a new thread, because the thread that forked still has the parent's random state.
        return thread::run("start", || Host::in_engine(uplink.folder.clone(), resource));
    }
    let Reloader {
        sources, at_start, ..
    } = parent.reloader()?;
    let mut config = parent.config.clone();
    for name in &parent.exporter_names {
        log::warn!("output {name}: a forked process cannot use its parent's exporter");
        config.outputs.shift_remove(name);
    }
    let settings = (config, at_start.clone());
    let reads_http = parent.pipeline.plugins.load().reads_http;
    thread::run("start", || {
        start(
            sources.clone(),
            settings,
            Vec::new(),
            OwnFiles::Always,
            reads_http,
        )
    })
}

fn start(
    sources: Sources,
    (config, at_start): (Config, Layers),
    exporters: Vec<(String, EmbeddedExporter)>,
    own_files: OwnFiles,
    reads_http: bool,
) -> Result<Host, Error> {
    let sampler = Sampler::new(&config.sampling)?;
    let is_forked = own_files == OwnFiles::Always;
    let origin = origin(&config, config.process.multiprocess || is_forked)?;
    let (metrics, metrics_exporter) = start_metrics(&config, &origin)?;
    let engine = Engine::new(&config, metrics.clone())?;
    let plugins = PluginSet::empty(reads_http).load_next(&engine, &config, &sources.plugins)?;
    let plugins = Arc::new(ArcSwap::from_pointee(plugins));
    let exporter_names = exporters.iter().map(|(name, _)| name.clone()).collect();
    let state = StateDir::new(&config);
    let (outputs, backlogs) = output::start(&config, &plugins, exporters, own_files, &state)?;

    if let Some(reason) = sampler.idle_because() {
        log::warn!("{reason}, so nothing is traced until the settings change");
    }
    let recorder = Recorder::new(&config, sampler, origin);
    let mut pipeline = Pipeline::new(recorder, plugins, outputs, metrics, &config);
    pipeline.sweeper = state.start_sweeper(backlogs)?;
    pipeline.state = state;
    let reloader = Reloader {
        sources,
        at_start,
        engine,
        turn: Mutex::default(),
    };
    run(
        pipeline,
        config,
        Some(reloader),
        metrics_exporter,
        exporter_names,
    )
}

/// Starts a pipeline's threads.
pub(super) fn run(
    pipeline: Pipeline,
    config: Config,
    reloader: Option<Reloader>,
    metrics_exporter: Option<MetricsExporter>,
    exporter_names: Vec<String>,
) -> Result<Host, Error> {
    let pipeline = Arc::new(pipeline);
    worker::start(&pipeline)?;
    let running = Arc::new(Running {
        housekeeper: housekeeper::start(pipeline.clone())?,
        body_budgets: [(); 2].map(|()| Budget::new(config.http.max_buffered_size.0)),
        config,
        pipeline,
        reloader,
        reporter: Reporter::default(),
        metrics_exporter,
        stopped: Mutex::new(None),
        exporter_names,
        forked: ForkedHost::default(),
    });
    let weak = Arc::downgrade(&running);
    let forked = move || Some(weak.upgrade()?.here()?.pipeline.recorder.clone());
    drop(running.pipeline.recorder.forked.set(Box::new(forked)));
    Ok(Host(running))
}

fn start_metrics(
    config: &Config,
    origin: &Origin,
) -> Result<(Option<Arc<Metrics>>, Option<MetricsExporter>), Error> {
    Metrics::check(&config.metrics)?;
    let settings = &config.metrics;
    let metrics = settings.are_on().then(|| Metrics::new(settings));
    let exported = metrics.clone().filter(|_| settings.target.is_some());
    let exporter = exported.map(|metrics| {
        MetricsExporter::start(settings, OtlpEncoder::new(metrics, &origin.resource))
    });
    Ok((metrics, exporter.transpose()?))
}

pub(super) fn origin(config: &Config, multiprocess: bool) -> Result<Origin, Error> {
    let (name, version) = (env!("CARGO_PKG_NAME"), env!("CARGO_PKG_VERSION"));
    let mut table = OwnedTable::default();
    let mut attributes = table.edit();
    attributes.set("service.name", name);
    attributes.set("telemetry.sdk.name", name);
    attributes.set("telemetry.sdk.language", "rust");
    attributes.set("telemetry.sdk.version", version);
    for (key, value) in &config.resource {
        let value = match value {
            toml::Value::String(text) => OwnedValue::Text(text.clone()),
            // These are text by convention, however much they look like numbers.
            other if key.starts_with("service.") => OwnedValue::Text(other.to_string()),
            toml::Value::Integer(number) => OwnedValue::Int(*number),
            toml::Value::Float(number) => OwnedValue::Double(*number),
            toml::Value::Boolean(boolean) => OwnedValue::Bool(*boolean),
            other => OwnedValue::Texts(other.clone().try_into().map_err(|_| {
                Error::config(format!(
                    "resource.{key} must be text, a number, a boolean or a list of texts"
                ))
            })?),
        };
        attributes.set(key, value);
    }
    // Give each process its own resource, or a back end would merge their metrics into one series.
    if multiprocess {
        let (key, pid) = ("service.instance.id", std::process::id());
        let given = config.resource.get(key).and_then(toml::Value::as_str);
        let random = || format!("{:016x}", RandomState::new().hash_one(()));
        attributes.set(
            key,
            &*format!("{}-{pid}", given.map_or_else(random, String::from)),
        );
        attributes.set("process.pid", i64::from(pid));
    }
    Ok(Origin {
        resource: Arc::new(Resource {
            attributes: table,
            ..Resource::default()
        }),
        scope_name: name.into(),
        scope_version: version.into(),
        ..Origin::default()
    })
}

impl fmt::Debug for Builder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        // A plugin's configuration may hold a secret.
        f.debug_struct("Builder").finish_non_exhaustive()
    }
}
