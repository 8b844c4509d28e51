//! A worker's plugins, in their order.

use std::sync::Arc;

use super::runner::Runner;
use super::set::PluginSet;
use crate::config::OnError;
use crate::model::{OwnedValue, Trace, mark};

pub(crate) struct Chain {
    set: Arc<PluginSet>,
    /// An output's own plugins. Without this, it has those that run for all outputs.
    names: Option<Vec<String>>,
    runners: Vec<Runner>,
}

/// A plugin with `on_error = "drop"` failed, so the trace must reach no output.
pub(crate) struct Withheld;

impl Chain {
    pub(crate) fn new(set: Arc<PluginSet>, names: Option<Vec<String>>) -> Self {
        let mut chain = Self {
            set: Arc::default(),
            names,
            runners: Vec::new(),
        };
        chain.follow(&set);
        chain
    }

    /// Changes over to `set`. A plugin that is in both keeps its instance.
    pub(crate) fn follow(&mut self, set: &Arc<PluginSet>) {
        if Arc::ptr_eq(&self.set, set) {
            return;
        }
        let mut old = std::mem::take(&mut self.runners);
        let plugins: Vec<_> = match &self.names {
            Some(names) => names.iter().filter_map(|name| set.get(name)).collect(),
            None => (set.plugins.iter())
                .filter(|plugin| plugin.edits() && !set.for_outputs.contains(&plugin.context.name))
                .collect(),
        };
        for plugin in plugins {
            let kept = old
                .iter()
                .position(|runner| Arc::ptr_eq(&runner.plugin, plugin));
            self.runners
                .push(kept.map_or_else(|| Runner::new(plugin.clone()), |at| old.swap_remove(at)));
        }
        self.set = set.clone();
    }

    /// Says whether every plugin that wanted the trace has made its edits.
    pub(crate) fn run(&mut self, trace: &mut Trace) -> Result<bool, Withheld> {
        let mut failed = Vec::new();
        for runner in &mut self.runners {
            if runner.plugin.wants(trace) && !runner.edit(trace) {
                let context = &runner.plugin.context;
                if context.settings.on_error == OnError::Drop {
                    return Err(Withheld);
                }
                failed.push(context.name.clone());
            }
        }
        let is_whole = failed.is_empty();
        if !is_whole {
            (trace.attributes_mut(0)).set(mark::FAILED_PLUGINS, OwnedValue::Texts(failed));
        }
        Ok(is_whole)
    }
}
