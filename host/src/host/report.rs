//! The report of the recent traces. The plugin `report` makes it, as it does a file.

use std::sync::Arc;

use crate::Error;
use crate::model::Trace;
use crate::output::FORGOTTEN_FACT;
use crate::pipeline::Pipeline;
use crate::plugin::{Engine, Plugin, Runner, Terminal, failed};
use crate::support::sync::Mutex;

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Page {
    Still,
    /// The page polls its own URL for newer traces.
    Live,
}

/// Holds the plugin for each kind of [`Page`], once someone has asked for one.
#[derive(Default)]
pub(super) struct Reporter(Mutex<[Option<Arc<Plugin>>; 2]>);

impl Reporter {
    pub(super) fn write(
        &self,
        engine: &Arc<Engine>,
        pipeline: &Pipeline,
        page: Page,
    ) -> Result<String, Error> {
        let recent = &pipeline.recent;
        if !recent.is_on() {
            let problem = "the host keeps no recent traces; set `recent.enabled = true`";
            return Err(Error::config(problem.into()));
        }
        let plugin = self.plugin(engine, page)?;
        let framing = plugin
            .framing
            .clone()
            .ok_or_else(|| broken("it is no formatter".into()))?;
        let mut runner = Runner::new(plugin);
        let mut pieces = Vec::new();
        let (mut traces, forgotten) = recent.all();
        if let Some(first) = traces.first_mut().filter(|_| forgotten > 0) {
            (Arc::make_mut(first).facts_mut(0)).set(FORGOTTEN_FACT, forgotten as i64);
        }
        for mut trace in traces {
            if !recent.shows_content() {
                pipeline
                    .content_filter
                    .apply(Arc::<Trace>::make_mut(&mut trace));
            }
            pieces.extend(runner.format(&trace, Terminal::default()));
        }
        pieces.extend(runner.finish(Terminal::default()));
        pieces.retain(|piece| !piece.is_empty());
        let document = [
            framing.prefix,
            pieces.join(&framing.separator[..]),
            framing.suffix,
        ];
        String::from_utf8(document.concat()).map_err(|error| broken(error.to_string()))
    }

    fn plugin(&self, engine: &Arc<Engine>, page: Page) -> Result<Arc<Plugin>, Error> {
        let slot = &mut self.0.lock()[page as usize];
        if let Some(plugin) = slot {
            return Ok(plugin.clone());
        }
        let recent = match page {
            Page::Still => "still",
            Page::Live => "live",
        };
        let config = toml::Table::from_iter([("recent".into(), recent.into())]);
        let plugin = Plugin::report(engine, config).map_err(broken)?;
        Ok(slot.insert(Arc::new(plugin)).clone())
    }
}

fn broken(problem: String) -> Error {
    failed("report (built in)".into(), problem)
}
