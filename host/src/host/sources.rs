//! Where settings and plugins come from.

use std::path::PathBuf;

use crate::config::{self, Config, Layers};

#[derive(Clone, Debug, Default)]
pub(crate) struct Sources {
    pub(super) steps: Vec<Step>,
    pub(crate) plugins: Vec<PathBuf>,
    pub(super) trace_config: Vec<String>,
    pub(super) is_guest: bool,
    pub(super) default_state_dir: Option<PathBuf>,
}

#[derive(Clone, Debug)]
pub(super) enum Step {
    File(PathBuf),
    Set(String, String),
    Output(String, String),
    /// The position of the first `--trace-config` flag. All such flags are applied together there.
    TraceConfig,
}

impl Sources {
    /// Without the flags that stand for several settings.
    fn plain_settings(&self) -> Result<Layers, String> {
        let mut layers = Layers::default();
        for step in &self.steps {
            match step {
                Step::File(path) => layers.file(path)?,
                Step::Set(key, value) => layers.set(key, value)?,
                Step::Output(..) | Step::TraceConfig => {}
            }
        }
        Ok(layers)
    }

    pub(crate) fn config(&self, has_exporter: bool) -> Result<Config, String> {
        self.read(has_exporter).map(|(config, _)| config)
    }

    /// Also returns the settings as they were written.
    pub(super) fn read(&self, has_exporter: bool) -> Result<(Config, Layers), String> {
        let (layers, opentelemetry_mode) = self.layers()?;
        let mut config = Config {
            opentelemetry_mode,
            ..config::otel::resolve(&layers, has_exporter)?
        };
        config.process.is_guest = self.is_guest;
        config.state.default_dir.clone_from(&self.default_state_dir);
        Ok((config, layers))
    }

    /// Builds the settings layers from every source except the environment.
    pub(crate) fn layers(&self) -> Result<(Layers, Option<config::triton::Reported>), String> {
        let (mut layers, mut opentelemetry_mode) = (Layers::default(), None);
        let (mut steps, mut flags, mut source) = (
            self.steps.clone(),
            self.trace_config.clone(),
            "--trace-config",
        );
        if flags.is_empty() {
            // With no flags, use the `trace_config` setting, and apply it right after the last file.
            (flags, source) = (
                self.plain_settings()?.config()?.trace_config,
                "trace_config",
            );
            let last_file = steps.iter().rposition(|step| matches!(step, Step::File(_)));
            if !flags.is_empty() {
                steps.insert(last_file.map_or(0, |last| last + 1), Step::TraceConfig);
            }
        }
        for step in &steps {
            match step {
                Step::TraceConfig => {
                    opentelemetry_mode = config::triton::apply(&flags, &mut layers)
                        .map_err(|problem| format!("{source}: {problem}"))?;
                }
                Step::File(path) => layers.file(path)?,
                Step::Set(key, value) => layers.set(key, value)?,
                Step::Output(kind, target) => drop(layers.output(kind, target)),
            }
        }
        Ok((layers, opentelemetry_mode))
    }
}
