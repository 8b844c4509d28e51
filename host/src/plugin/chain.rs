//! A worker's plugins, in their order.

use std::sync::Arc;

use super::{PluginSet, Runner};
use crate::config::OnError;
use crate::model::{Trace, mark};

pub(crate) struct Chain {
    set: Arc<PluginSet>,
    runners: Vec<Runner>,
}

impl Chain {
    pub(crate) fn new(set: Arc<PluginSet>) -> Self {
        let mut chain = Self {
            set: Arc::default(),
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
        for plugin in set.plugins.iter().filter(|plugin| plugin.edits()) {
            let kept = old
                .iter()
                .position(|runner| Arc::ptr_eq(&runner.plugin, plugin));
            self.runners
                .push(kept.map_or_else(|| Runner::new(plugin.clone()), |at| old.swap_remove(at)));
        }
        self.set = set.clone();
    }

    /// Returns nothing if the trace must be withheld.
    pub(crate) fn run(&mut self, mut trace: Trace) -> Option<Trace> {
        let mut failed = Vec::new();
        for runner in &mut self.runners {
            let guards = runner.plugin.profile.settings.on_error == OnError::Drop;
            if !runner.plugin.wants(&trace) {
                continue;
            }
            let (edited, done) = runner.edit(trace);
            trace = edited.filter(|_| done || !guards)?;
            if !done {
                failed.push(runner.plugin.profile.name.clone());
            }
        }
        if !failed.is_empty() {
            trace.spans[0].attributes.set(mark::FAILED_PLUGINS, failed);
        }
        Some(trace)
    }
}
