//! The host inside an engine's process under `spanloom run`. It only samples and records. Plugins, outputs
//! and metrics run in the host of `spanloom run` itself.

use std::sync::Arc;

use arc_swap::ArcSwap;

use super::{Host, builder};
use crate::Error;
use crate::config::{Config, Level};
use crate::pipeline::Pipeline;
use crate::pipeline::engine_folder::EngineFolder;
use crate::pipeline::uplink::{self, Uplink};
use crate::plugin::PluginSet;
use crate::record::Recorder;
use crate::sampling::Sampler;
use crate::support::fork;

impl Host {
    /// `resource` is the engine's own. What the user has set wins over it.
    pub(crate) fn in_engine(
        folder: EngineFolder,
        mut resource: toml::Table,
    ) -> Result<Self, Error> {
        fork::watch();
        let settings = folder.settings_text().unwrap_or_default();
        let read = folder.read_settings().and_then(|layers| layers.config());
        let mut config = read.unwrap_or_else(|problem| {
            log::warn!("this process is not traced, since `spanloom run` has ended or is of another version: {problem}");
            let mut config = Config::default();
            config.sampling.level = Some(Level::OFF);
            config
        });
        resource.extend(config.resource);
        config.resource = resource;
        config.queue.workers = 1;

        let origin = builder::origin(&config, true)?;
        let recorder = Recorder::new(&config, Sampler::new(&config.sampling)?, origin);
        let plugins = Arc::new(ArcSwap::from_pointee(PluginSet::default()));
        let mut pipeline = Pipeline::new(recorder, plugins, Vec::new(), None, &config);
        pipeline.uplink = Some(Uplink::new(folder));
        let host = builder::run(pipeline, config, None, None, Vec::new())?;
        uplink::start(host.0.pipeline.clone(), settings)?;
        Ok(host)
    }
}
