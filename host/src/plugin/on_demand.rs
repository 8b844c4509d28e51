//! A built-in that is loaded only when a trace first needs it.

use std::sync::{Arc, OnceLock};

use super::builtin::Builtin;
use super::engine::Engine;
use super::loaded::{Plugin, has_key};
use crate::model::{PrefixFilter, Trace};

pub(super) struct OnDemand {
    pub(super) builtin: &'static Builtin,
    engine: Arc<Engine>,
    /// The prefixes of the facts that call for it.
    triggers: PrefixFilter,
    /// It holds `None` if loading has failed.
    plugin: OnceLock<Option<Arc<Plugin>>>,
}

impl OnDemand {
    pub(super) fn new(builtin: &'static Builtin, triggers: &[&str], engine: &Arc<Engine>) -> Self {
        Self {
            builtin,
            engine: engine.clone(),
            triggers: PrefixFilter::new(triggers.iter().map(|&prefix| prefix.into()).collect()),
            plugin: OnceLock::new(),
        }
    }

    pub(super) fn loaded(&self) -> Option<&Arc<Plugin>> {
        self.plugin.get()?.as_ref()
    }

    pub(super) fn is_needed_for(&self, trace: &Trace) -> bool {
        has_key(trace, &self.triggers)
    }

    /// Compiles the plugin on the first call. Other workers that need it block meanwhile and their traces
    /// stay queued, so no trace misses the plugin.
    pub(super) fn load(&self) -> Option<&Arc<Plugin>> {
        let load = || {
            let plugin = Plugin::with_defaults(&self.engine, self.builtin);
            let name = self.builtin.name;
            plugin
                .inspect_err(|problem| log::error!("plugin {name} (built in): {problem}"))
                .ok()
                .map(Arc::new)
        };
        self.plugin.get_or_init(load).as_ref()
    }
}
