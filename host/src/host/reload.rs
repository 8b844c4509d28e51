//! Replaces the plugins of a running host.

use std::sync::Arc;

use parking_lot::Mutex;

use super::pipeline::Pipeline;
use super::sources::Sources;
use crate::Error;
use crate::config::Config;
use crate::plugin::{Engine, PluginSet};

/// What it takes to load the plugins again.
pub(super) struct Reloader {
    pub(super) sources: Sources,
    pub(super) engine: Arc<Engine>,
    /// Two reloads at once could finish in the wrong order.
    pub(super) turn: Mutex<()>,
}

impl Reloader {
    /// `config` is the one from start-up. Only its plugins' settings are read again.
    pub(super) fn reload(&self, config: &Config, pipeline: &Pipeline) -> Result<(), Error> {
        let _turn = self.turn.lock();
        let config = Config {
            plugins: self.sources.plugin_settings().map_err(Error::config)?,
            ..config.clone()
        };
        let old = pipeline.plugins.load_full();
        let new = old.successor(&self.engine, &config, &self.sources.plugins)?;
        for (name, output) in &config.outputs {
            let kind = output.kind(name);
            let layout = |set: &PluginSet| {
                let formatter = set.get(kind)?;
                Some((formatter.framing.clone(), formatter.has_indexed_files(kind)))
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
        pipeline
            .recorder
            .request_headers
            .store(Arc::new(new.headers()));
        pipeline.plugins.store(Arc::new(new));
        Ok(())
    }
}
