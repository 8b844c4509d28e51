//! A worker's plugins, in their order.

use super::{PluginSet, Runner};
use crate::config::OnError;
use crate::model::{Trace, mark};

#[derive(Default)]
pub(crate) struct Chain(Vec<Runner>);

impl Chain {
    pub(crate) fn new(set: &PluginSet) -> Self {
        let editors = set.plugins.iter().filter(|plugin| plugin.edits());
        Self(editors.cloned().map(Runner::new).collect())
    }

    /// Returns nothing if the trace must be withheld.
    pub(crate) fn run(&mut self, mut trace: Trace) -> Option<Trace> {
        let mut failed = Vec::new();
        for runner in &mut self.0 {
            // A plugin that guards the outputs must see every trace, whatever it asks for.
            let guards = runner.plugin.profile.settings.on_error == OnError::Drop;
            if !guards && !runner.plugin.wants(&trace) {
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
