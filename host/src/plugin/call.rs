//! One call of a hook: its trace, its output and its limits.

use std::sync::Arc;
use std::time::Duration;

use wasmtime::{Result, bail};

use super::context::PluginContext;
use super::store::Changes;
use super::ticker::TICK;
use crate::model::{OwnedValue, Place, Trace, Transaction};

/// A call gets this much more time for each byte of its trace: several times what it takes to
/// format a byte of a tensor.
const NANOS_PER_BYTE: u64 = 200;
/// Extra transfer allowance for each byte of the trace. Formatted text is up to seven times the size of its
/// data.
const TRANSFER_PER_BYTE: usize = 16;
/// A formatter's last call sums up all of its traces, and gets this many times its `timeout`.
const FINISH_TIMEOUTS: u32 = 10;
/// Extra memory that a reader gets for each byte of input, to index the outlines and build messages from
/// them.
const MEMORY_PER_BYTE: usize = 32;

/// The state of one hook call. Its time and transfer limits grow with the size of its input, and exceeding
/// either fails the call.
#[derive(Default)]
pub(super) struct Call {
    pub(super) trace: CallTrace,
    pub(super) output: Vec<u8>,
    pub(super) terminal: Terminal,
    pub(super) changes: Changes,
    /// Whether this call is skipped while the plugin is paused, and whether its failure can cause a pause.
    pub(super) may_pause: bool,
    /// Memory allowed in addition to the plugin's `max_memory`.
    pub(super) extra_memory: usize,
    /// The bytes of the trace or the exchange, which its limits grow with.
    pub(super) size: usize,
    pub(super) timeout: Duration,
    /// Time used: ticks, and sleep.
    used: Duration,
    max_bytes: usize,
    bytes: usize,
}

#[derive(Default)]
pub(super) enum CallTrace {
    #[default]
    None,
    Editable(Box<Editing>),
    Frozen(Arc<Trace>),
}

/// A trace lent to a plugin, with the transaction that can roll back the plugin's edits.
#[derive(Default)]
pub(super) struct Editing {
    pub(super) trace: Trace,
    pub(super) transaction: Transaction,
    /// Unclassified values that the plugin removed, from the most recent table only. Setting such a value
    /// under another key in that table is a rename, so the value stays unclassified.
    pub(super) removed: Vec<(Place, OwnedValue)>,
}

/// What a formatter may know about its reader.
#[derive(Clone, Copy, Default)]
pub(crate) struct Terminal {
    pub(crate) columns: Option<u32>,
    pub(crate) color: bool,
}

impl Call {
    pub(super) fn new(context: &PluginContext, trace: CallTrace) -> Self {
        let size = trace
            .get()
            .map_or(0, |trace| trace.weight() + trace.tensor_bytes());
        Self {
            // Pausing protects live traffic from a slow plugin. Offline traces can wait, so they never
            // pause it.
            may_pause: trace.get().is_ok_and(|trace| !trace.sampling.offline),
            trace,
            ..Self::of_size(context, size)
        }
    }

    pub(super) fn for_finishing(context: &PluginContext) -> Self {
        Self {
            timeout: context.settings.timeout.0 * FINISH_TIMEOUTS,
            ..Self::of_size(context, 0)
        }
    }

    /// For a reader, which is handed `size` bytes at once.
    pub(super) fn for_reading(context: &PluginContext, size: usize) -> Self {
        Self {
            // Never pause the built-in reader: one client's bad bodies would disable it for all clients.
            may_pause: context.path.is_some(),
            extra_memory: size * MEMORY_PER_BYTE,
            ..Self::of_size(context, size)
        }
    }

    /// Commits the call's writes to the store if it succeeded, and rolls them back otherwise.
    pub(super) fn settle(&mut self, context: &PluginContext, has_succeeded: bool) {
        let max_bytes = context.settings.max_memory.0;
        std::mem::take(&mut self.changes).settle(&context.store, has_succeeded, max_bytes);
    }

    fn of_size(context: &PluginContext, size: usize) -> Self {
        Self {
            size,
            timeout: context.settings.timeout.0
                + Duration::from_nanos(size as u64 * NANOS_PER_BYTE),
            max_bytes: context
                .settings
                .max_transfer
                .0
                .saturating_add(size * TRANSFER_PER_BYTE),
            ..Self::default()
        }
    }

    /// Counts time against the deadline. A tick may come just after the call began, so one is free.
    pub(super) fn spend_time(&mut self, time: Duration) -> Result<()> {
        self.used = self.used.saturating_add(time);
        if self.used > self.timeout + TICK {
            bail!(
                "it ran past its `timeout` ({} ms for this call)",
                self.timeout.as_millis()
            );
        }
        Ok(())
    }

    pub(super) fn spent(&self) -> usize {
        self.bytes
    }

    /// Counts bytes that cross the boundary, either way. Call it before allocating them.
    #[inline]
    pub(super) fn spend(&mut self, bytes: usize) -> Result<()> {
        self.bytes = self.bytes.saturating_add(bytes);
        if self.bytes > self.max_bytes {
            bail!(
                "it read, wrote and logged more than its `max_transfer` ({} bytes for this call)",
                self.max_bytes
            );
        }
        Ok(())
    }
}

impl CallTrace {
    #[inline]
    pub(super) fn get(&self) -> Result<&Trace> {
        match self {
            Self::Editable(editing) => Ok(&editing.trace),
            Self::Frozen(trace) => Ok(trace),
            Self::None => bail!("this call has no trace"),
        }
    }
}
