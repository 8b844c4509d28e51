//! Reads the settings of a running host again.

use std::collections::BTreeSet;
use std::sync::Arc;

use indexmap::IndexMap;

use super::sources::Sources;
use crate::Error;
use crate::config::{self, Config, Layers};
use crate::output::OutputQueue;
use crate::pipeline::Pipeline;
use crate::plugin::{Engine, PluginSet};
use crate::sampling::Sampler;
use crate::support::sync::Mutex;

const CONTENT_SETTINGS: [&str; 2] = ["record.content", "record.safe_keys"];

pub(super) struct Reloader {
    pub(super) sources: Sources,
    /// The settings as they were written when the host started.
    pub(super) at_start: Layers,
    pub(super) engine: Arc<Engine>,
    /// Two reloads at once could finish in the wrong order.
    pub(super) turn: Mutex<()>,
}

impl Reloader {
    /// Applies what can change, and returns the keys of the other settings that differ from those
    /// at the start. `config` is the one from the start.
    pub(super) fn reload(
        &self,
        config: &Config,
        pipeline: &Pipeline,
    ) -> Result<Vec<String>, Error> {
        // Log rotation must work even while the settings are wrong.
        pipeline.output_queues().for_each(OutputQueue::reopen);
        let _turn = self.turn.lock();
        let (new, changed) = self.read()?;
        // Checked first, so that nothing changes if it is wrong.
        Sampler::new(&new.sampling)?;
        self.replace_plugins(config, new.plugins, pipeline)?;
        pipeline.recorder.sampler.reconfigure(&new.sampling)?;
        let is_applied = |key: &str| {
            key.starts_with("plugins.")
                || (key.starts_with("sampling.") && key != "sampling.modules")
        };
        Ok(changed.into_iter().filter(|key| !is_applied(key)).collect())
    }

    pub(super) fn reload_plugins(&self, config: &Config, pipeline: &Pipeline) -> Result<(), Error> {
        let _turn = self.turn.lock();
        let (new, _) = self.read()?;
        self.replace_plugins(config, new.plugins, pipeline)
    }

    /// Loads the built-in reader, unless that has been done.
    pub(super) fn begin_reading_http(
        &self,
        config: &Config,
        pipeline: &Pipeline,
    ) -> Result<(), Error> {
        let _turn = self.turn.lock();
        let plugins = pipeline.plugins.load_full();
        if !plugins.reads_http {
            pipeline
                .plugins
                .store(Arc::new(plugins.with_reader(&self.engine, config)?));
        }
        Ok(())
    }

    /// The settings as they are now, and the keys that differ from those at the start.
    ///
    /// Fails if settings that decide what each output receives have changed. New plugins and sampling are
    /// meant for the new outputs. Applied to the old outputs, they could send content where neither
    /// configuration would.
    fn read(&self) -> Result<(Config, BTreeSet<String>), Error> {
        let (new, layers) = self.sources.read(true).map_err(Error::config)?;
        let changed = self.at_start.differences(&layers);
        let routing: Vec<_> = (changed.iter().map(String::as_str))
            .filter(|key| key.starts_with("outputs.") || CONTENT_SETTINGS.contains(key))
            .collect();
        if !routing.is_empty() {
            return Err(Error::config(format!(
                "these changed settings decide what each output gets, and need a restart: {}",
                routing.join(", ")
            )));
        }
        Ok((new, changed))
    }

    fn replace_plugins(
        &self,
        config: &Config,
        plugins: IndexMap<String, config::Plugin>,
        pipeline: &Pipeline,
    ) -> Result<(), Error> {
        let config = Config {
            plugins,
            ..config.clone()
        };
        let old = pipeline.plugins.load_full();
        let new = old.load_next(&self.engine, &config, &self.sources.plugins)?;
        for (name, output) in &config.outputs {
            let kind = output.kind(name);
            let layout = |set: &PluginSet| {
                let formatter = set.get(kind)?;
                Some((formatter.framing.clone(), formatter.file_layout(kind)))
            };
            if layout(&old) != layout(&new) {
                let problem = format!(
                    "its formatter `{kind}` would be gone or frame its documents differently, which \
                     would break the open one; restart for that change"
                );
                return Err(Error::Output {
                    output: name.clone(),
                    problem,
                });
            }
        }
        pipeline.plugins.store(Arc::new(new));
        Ok(())
    }
}
