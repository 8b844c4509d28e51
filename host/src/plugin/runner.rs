//! Runs one plugin on one thread, and recovers from its failures.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::call::{Call, CallTrace, Editing, Terminal};
use super::instance::{Failure, Instance};
use super::loaded::Plugin;
use crate::config::OnError;
use crate::model::Trace;

/// Consecutive traps after which a plugin is paused. It is more than one, so that a single bad trace does
/// not affect others.
const TRAPS_BEFORE_PAUSE: u32 = 3;
const FIRST_PAUSE: Duration = Duration::from_millis(100);
const LONGEST_PAUSE: Duration = Duration::from_secs(30);

/// Calls one plugin's hooks on one thread. A trapped instance is replaced, and repeated traps pause the
/// plugin with exponential backoff.
pub(crate) struct Runner {
    pub(crate) plugin: Arc<Plugin>,
    instance: Option<Instance>,
    /// Its buffers are kept from call to call.
    editing: Option<Box<Editing>>,
    traps_in_a_row: u32,
    paused_until: Option<Instant>,
}

impl Runner {
    pub(crate) fn new(plugin: Arc<Plugin>) -> Self {
        Self {
            plugin,
            instance: None,
            editing: None,
            traps_in_a_row: 0,
            paused_until: None,
        }
    }

    /// Runs the plugin's edits as a transaction. Returns `true` if all were applied, and `false` if none
    /// was.
    pub(crate) fn edit(&mut self, trace: &mut Trace) -> bool {
        // The store must own what its host functions use, so the trace moves there for the call.
        let mut editing = self.editing.take().unwrap_or_default();
        editing.transaction.begin(trace);
        std::mem::swap(&mut editing.trace, trace);
        let mut call = Call::new(&self.plugin.context, CallTrace::Editable(editing));
        let consequence = match self.plugin.context.settings.on_error {
            OnError::Skip if self.plugin.context.content => {
                "the trace is exported without its edits, and without content"
            }
            OnError::Skip => "the trace is exported without its edits",
            OnError::Drop => "the trace is withheld",
        };
        let succeeded = self
            .run(&mut call, consequence, Instance::enrich_and_name)
            .is_some();
        if let CallTrace::Editable(mut editing) = call.trace {
            std::mem::swap(&mut editing.trace, trace);
            editing.transaction.end(trace, succeeded);
            editing.removed.clear();
            self.editing = Some(editing);
        }
        succeeded
    }

    /// Ends a pause.
    pub(crate) fn resume(&mut self) {
        self.paused_until = None;
    }

    /// Whether the next call reuses the previous instance, and so its state.
    pub(crate) fn has_instance(&self) -> bool {
        self.instance.is_some()
    }

    pub(crate) fn format(&mut self, trace: &Arc<Trace>, terminal: Terminal) -> Option<Vec<u8>> {
        let mut call = Call::new(&self.plugin.context, CallTrace::Frozen(trace.clone()));
        call.terminal = terminal;
        self.run(&mut call, "the trace is not written", Instance::format)?;
        Some(call.output)
    }

    pub(crate) fn finish(&mut self, terminal: Terminal) -> Option<Vec<u8>> {
        let mut call = Call::for_finishing(&self.plugin.context);
        call.terminal = terminal;
        self.run(&mut call, "its output has no ending", Instance::finish)?;
        Some(call.output)
    }

    /// Returns nothing if the plugin failed or is paused. `consequence` is for the log.
    pub(super) fn run<T>(
        &mut self,
        call: &mut Call,
        consequence: &str,
        hook: impl FnOnce(&mut Instance) -> Result<T, Failure>,
    ) -> Option<T> {
        let plugin = &*self.plugin;
        let mut started = Instant::now();
        let counters = &plugin.context.counters;
        let may_pause = call.may_pause;
        if may_pause && self.paused_until.is_some_and(|until| started < until) {
            counters.skipped.increment();
            return None;
        }
        let entered = plugin.code.engine.enter();
        // Take the instance out for the call, so that a panic in the host does not leave a broken instance
        // behind.
        let instance = match self.instance.take() {
            Some(instance) => Ok(instance),
            // Count a failed start as a trap, even if the instance only refused the configuration that was
            // accepted at load time.
            None => (plugin.start().inspect(|_| started = Instant::now()))
                .map_err(|failure| Failure::Trapped(failure.cause().into())),
        };
        let result = instance.and_then(|mut instance| {
            let result = instance.run(call, hook);
            if !matches!(result, Err(Failure::Trapped(_))) && !instance.is_oversized() {
                self.instance = Some(instance);
            }
            result
        });
        drop(entered);
        counters.calls.increment();
        counters.nanos.add(started.elapsed().as_nanos() as u64);

        (self.traps_in_a_row, self.paused_until) = match result {
            Err(Failure::Trapped(_)) => {
                let traps = self.traps_in_a_row.saturating_add(may_pause.into());
                (traps, pause(traps).map(|pause| Instant::now() + pause))
            }
            _ => (0, None),
        };
        result
            .inspect_err(|failure| {
                counters.failures.increment();

                let paused = pause(self.traps_in_a_row).map_or(String::new(), |pause| {
                    format!(", and it is paused for {pause:?}")
                });
                plugin
                    .context
                    .log_failure(failure.cause(), &format!("{consequence}{paused}"));
            })
            .ok()
    }
}

fn pause(traps_in_a_row: u32) -> Option<Duration> {
    let doublings = traps_in_a_row.checked_sub(TRAPS_BEFORE_PAUSE)?.min(16);
    Some((FIRST_PAUSE * (1 << doublings)).min(LONGEST_PAUSE))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pauses_begin_at_the_third_trap_and_double_up_to_a_limit() {
        let millis = |traps| pause(traps).map(|pause| pause.as_millis());
        let pauses = [0, 2, 3, 4, 5, u32::MAX].map(millis);
        assert_eq!(
            pauses,
            [None, None, Some(100), Some(200), Some(400), Some(30_000)]
        );
    }
}
