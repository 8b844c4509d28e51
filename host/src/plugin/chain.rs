//! A worker's plugins, in their order.

use std::sync::Arc;

use super::builtin::{BUILTINS, COST, LIST_PRICES};
use super::loaded::Plugin;
use super::on_demand::OnDemand;
use super::runner::Runner;
use super::set::{PluginSet, place};
use crate::config::OnError;
use crate::model::{ContentFilter, OwnedValue, Trace, mark};

/// The plugins that one worker runs on each trace, in order. The redactor always runs last.
pub(crate) struct Chain {
    set: Arc<PluginSet>,
    /// The names of one output's plugins. `None` selects the plugins that run for all outputs.
    names: Option<Vec<String>>,
    steps: Vec<Step>,
}

enum Step {
    Run(Box<Runner>),
    /// A built-in that is not loaded until a trace needs it.
    Await(Arc<OnDemand>),
}

/// A plugin with `on_error = "drop"` failed, so the trace must reach no output.
pub(crate) struct Withheld;

impl Step {
    fn run(plugin: &Arc<Plugin>) -> Self {
        Self::Run(Box::new(Runner::new(plugin.clone())))
    }
}

impl Chain {
    pub(crate) fn new(set: Arc<PluginSet>, names: Option<Vec<String>>) -> Self {
        let mut chain = Self {
            set: Arc::default(),
            names,
            steps: Vec::new(),
        };
        chain.follow(&set);
        chain
    }

    /// Switches to the plugins in `set`. A plugin that is in both the old and the new set keeps its
    /// instance.
    pub(crate) fn follow(&mut self, set: &Arc<PluginSet>) {
        if Arc::ptr_eq(&self.set, set) {
            return;
        }
        let mut old = std::mem::take(&mut self.steps);
        let mut plugins: Vec<_> = match &self.names {
            Some(names) => names.iter().filter_map(|name| set.get(name)).collect(),
            None => (set.plugins.iter())
                .filter(|plugin| plugin.edits() && !set.for_outputs.contains(&plugin.context.name))
                .collect(),
        };
        plugins.retain(|plugin| plugin.context.name != LIST_PRICES);
        plugins.sort_by_key(|plugin| plugin.context.is_redactor);
        let mut step = |plugin: &Arc<Plugin>| {
            let is_its = |step: &Step| matches!(step, Step::Run(runner) if Arc::ptr_eq(&runner.plugin, plugin));
            let kept = old.iter().position(is_its);
            kept.map_or_else(|| Step::run(plugin), |at| old.swap_remove(at))
        };
        self.steps = plugins.iter().map(|plugin| step(plugin)).collect();

        let awaited = |name| {
            set.on_demand
                .iter()
                .find(|own| own.builtin.name == name)
                .cloned()
                .map(Step::Await)
        };
        let mut cost = plugins
            .iter()
            .position(|plugin| plugin.context.name == COST);
        if let Some(step) = awaited(COST).filter(|_| self.names.is_none()) {
            let own_place = (
                false,
                0,
                BUILTINS.iter().take_while(|own| own.name != COST).count(),
            );
            let position = plugins.partition_point(|plugin| place(&plugin.context) < own_place);
            self.steps.insert(position, step);
            cost = Some(position);
        }
        if let Some(cost) = cost
            && let Some(prices) = set
                .get(LIST_PRICES)
                .map(step)
                .or_else(|| awaited(LIST_PRICES))
        {
            self.steps.insert(cost + 1, prices);
        }
        self.set = set.clone();
    }

    /// Runs the plugins on `trace`. Returns whether every plugin that wanted the trace made its edits.
    ///
    /// A plugin that is granted content may be there to redact it. So if it fails or is paused, the
    /// trace goes through `filter`, and neither later plugins nor the outputs get that content.
    pub(crate) fn run(
        &mut self,
        trace: &mut Trace,
        filter: &ContentFilter,
    ) -> Result<bool, Withheld> {
        let mut failed = Vec::new();
        for step in &mut self.steps {
            if let Step::Await(awaited) = step
                && awaited.is_needed_for(trace)
            {
                match awaited.load() {
                    Some(plugin) => *step = Step::run(plugin),
                    None => failed.push(awaited.builtin.name.into()),
                }
            }
            if let Step::Run(runner) = step
                && runner.plugin.wants(trace)
                && !runner.edit(trace)
            {
                let context = &runner.plugin.context;
                if context.settings.on_error == OnError::Drop {
                    return Err(Withheld);
                }
                if context.content {
                    filter.apply(trace);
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
