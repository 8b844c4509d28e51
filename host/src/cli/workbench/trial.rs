//! Runs one plugin on traces from files, at its usual position in the plugin chain.

use std::io::Read;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use super::changes;
use crate::metrics::Metrics;
use crate::model::{ContentFilter, Trace};
use crate::plugin::{Chain, Engine, Plugin, PluginCounters, PluginSet, Runner, Terminal, failed};
use crate::source::convert::{ConvertError, Reader};
use crate::support::{text, thread};
use crate::{Builder, Error};

/// What a plugin did with one trace. Every field except `output` is safe to print.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub(crate) struct Trial {
    /// The name of the trace's first span, as the plugin received it. `None` for a formatter's final call.
    pub(crate) trace: Option<String>,
    /// Whether the plugin was called. False if the trace has no key with one of the plugin's prefixes.
    pub(crate) called: bool,
    /// The plugin's changes, as one human-readable line each.
    pub(crate) changes: Vec<String>,
    /// What it wrote, if it is a formatter.
    pub(crate) output: Vec<u8>,
    /// What it logged, and why it failed if it did.
    pub(crate) log: Vec<String>,
    /// Whether a call failed.
    pub(crate) failed: bool,
    /// The total time spent in the plugin's calls.
    pub(crate) time: Duration,
}

/// Runs the plugin at `path` on each trace of `inputs`, and reports each run.
///
/// Each input is a name for error messages, and data in any format that
/// [`Converter`](crate::convert::Converter) reads. `settings` supplies the plugin's configuration, grants and
/// limits. The plugin sees the edits of the plugins configured before it. Nothing is exported.
pub(crate) fn trial(
    settings: Builder,
    path: &Path,
    inputs: Vec<(String, Box<dyn Read + Send>)>,
    mut report: impl FnMut(Trial) + Send,
) -> Result<(), Error> {
    let settings = with_plugin(settings, path)?;
    let sources = settings.sources();
    let config = sources.config(true).map_err(Error::config)?;
    thread::run("trial", || {
        Metrics::check(&config.metrics)?;
        let metrics = Metrics::new(&config.metrics);
        let engine = Engine::new(&config, Some(metrics.clone()))?;
        let mut set = PluginSet::default().load_next(&engine, &config, &sources.plugins)?;
        let plugin = find(&set, path)?.clone();
        set.plugins = set
            .plugins
            .into_iter()
            .take_while(|other| !Arc::ptr_eq(other, &plugin))
            .collect();
        let mut harness = Harness::new(plugin, set, metrics);

        let mut reader = Reader::new(Arc::default());
        let mut feed = |trace| {
            if let Some(trial) = harness.run(trace) {
                report(trial);
            }
            Ok::<_, ConvertError>(())
        };
        for (name, input) in inputs {
            let read = reader.read(input, &mut feed).and(reader.finish(&mut feed));
            read.map_err(|error| Error::config(format!("{name}: {error}")))?;
        }
        if let Some(trial) = harness.finish() {
            report(trial);
        }
        Ok(())
    })
}

/// Adds the plugin at `path`, unless the settings load it already.
pub(super) fn with_plugin(settings: Builder, path: &Path) -> Result<Builder, Error> {
    let sources = settings.sources();
    let config = sources.config(true).map_err(Error::config)?;
    let configured = config
        .plugins
        .values()
        .filter_map(|plugin| plugin.path.as_ref());
    let is_loaded = configured
        .chain(&sources.plugins)
        .any(|other| is_same_file(other, path));
    Ok(if is_loaded {
        settings
    } else {
        settings.plugin(path)
    })
}

pub(super) fn find<'a>(set: &'a PluginSet, path: &Path) -> Result<&'a Arc<Plugin>, Error> {
    let is_it = |plugin: &&Arc<Plugin>| {
        plugin
            .context
            .path
            .as_ref()
            .is_some_and(|own| is_same_file(own, path))
    };
    let turned_off = || {
        failed(
            path.display().to_string(),
            "the settings turn it off; turn it on".into(),
        )
    };
    set.plugins.iter().find(is_it).ok_or_else(turned_off)
}

fn is_same_file(a: &Path, b: &Path) -> bool {
    a == b
        || a.canonicalize()
            .is_ok_and(|a| b.canonicalize().is_ok_and(|b| a == b))
}

impl Trial {
    /// Calls `run`, and records what it added to the plugin's counters and log.
    pub(super) fn observe(
        counters: &PluginCounters,
        trace: Option<String>,
        run: impl FnOnce(&mut Self),
    ) -> Self {
        let calls = counters.calls.get();
        let failures = counters.failures.get();
        let nanos = counters.nanos.get();
        let mut trial = Self {
            trace,
            ..Self::default()
        };
        run(&mut trial);
        Self {
            called: counters.calls.get() > calls,
            failed: counters.failures.get() > failures,
            time: Duration::from_nanos(counters.nanos.get() - nanos),
            log: counters.take_transcript(),
            ..trial
        }
    }
}

struct Harness {
    before: Chain,
    editor: Runner,
    formatter: Runner,
    metrics: Arc<Metrics>,
    requests: u64,
}

impl Harness {
    fn new(plugin: Arc<Plugin>, before: PluginSet, metrics: Arc<Metrics>) -> Self {
        plugin.context.counters.keep_transcript();
        Self {
            before: Chain::new(Arc::new(before), None),
            metrics,
            editor: Runner::new(plugin.clone()),
            formatter: Runner::new(plugin),
            requests: 0,
        }
    }

    /// Returns `None` if an earlier plugin withheld the trace.
    fn run(&mut self, mut trace: Trace) -> Option<Trial> {
        trace.examine_tensors();
        trace.number_requests(|| {
            self.requests += 1;
            self.requests
        });
        self.before
            .run(&mut trace, &ContentFilter::default())
            .ok()?;
        let before = trace;
        let plugin = self.editor.plugin.clone();
        let name = text::printable(before.span(0).name());
        Some(self.observe(Some(name), |harness, trial| {
            let mut after = before.clone();
            if plugin.edits() && plugin.wants(&before) {
                harness.editor.resume();
                harness.editor.edit(&mut after);
                trial.changes = changes::between(&before, &after);
                for one in &after.measurements[before.measurements.len()..] {
                    let name = harness.metrics.name_of(one.instrument);
                    trial
                        .changes
                        .push(format!("+ measurement {name} = {}", one.value));
                }
                if after.discarded && !before.discarded {
                    trial.changes.push("- the whole trace, on purpose".into());
                }
            }
            if plugin.framing.is_some() {
                harness.formatter.resume();
                trial.output = harness
                    .formatter
                    .format(&Arc::new(after), Terminal::default())
                    .unwrap_or_default();
            }
        }))
    }

    fn finish(&mut self) -> Option<Trial> {
        self.formatter.plugin.framing.as_ref()?;
        Some(self.observe(None, |harness, trial| {
            trial.output = harness
                .formatter
                .finish(Terminal::default())
                .unwrap_or_default()
        }))
    }

    fn observe(&mut self, trace: Option<String>, run: impl FnOnce(&mut Self, &mut Trial)) -> Trial {
        let counters = self.editor.plugin.context.counters.clone();
        Trial::observe(&counters, trace, |trial| run(self, trial))
    }
}
