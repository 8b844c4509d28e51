//! The outputs that write bytes: `otlp-json`, and formatter plugins.

use std::mem::take;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::file_set::{FileOptions, FileSet};
use super::ledger::{Completion, Outcome, loss};
use super::queue::OutputQueue;
use super::queued_trace::{QueuedTrace, Representation};
use super::sink::Sink;
use crate::codec::otlp;
use crate::model::{SamplingDecision, Trace};
use crate::plugin::{Current, Framing, Runner, Terminal};

/// Set on the first trace after a formatter restarts: the number of traces that earlier instances received.
pub(crate) const FORGOTTEN_FACT: &str = "output.forgotten_traces";
/// Set on a trace when some of the formatter's earlier output is missing, because the file was replaced
/// or a write failed.
const LOST_OUTPUT_FACT: &str = "output.lost_earlier";

/// How often an idle output checks whether its file was deleted.
const IDLE_CHECK_PERIOD: Duration = Duration::from_millis(500);

pub(super) enum Encoder {
    OtlpJson { with_facts: bool },
    Formatter(Box<Runner>, Current),
}

/// A sink that encodes each trace and appends the bytes to the output's file or stream.
pub(super) struct Document {
    encoder: Encoder,
    files: FileSet,
    /// The number of traces passed to the formatter. `forgotten` counts those that went to an instance
    /// that has since failed.
    formatted: u64,
    forgotten: u64,
    /// The number of traces for which the formatter returned no bytes, as when it only writes totals at
    /// the end.
    unwritten: u64,
    has_write_failed: bool,
}

impl Document {
    pub(super) fn new(encoder: Encoder, target: &str, options: FileOptions) -> Self {
        let framing = match &encoder {
            Encoder::OtlpJson { .. } => None,
            Encoder::Formatter(runner, _) => runner.plugin.framing.clone(),
        };
        let framing = framing.unwrap_or(Framing {
            prefix: vec![],
            separator: vec![],
            suffix: vec![],
        });
        Self {
            encoder,
            files: FileSet::new(target, framing, options),
            formatted: 0,
            forgotten: 0,
            unwritten: 0,
            has_write_failed: false,
        }
    }

    pub(super) fn open(&mut self) -> Result<(), String> {
        self.files.open()
    }

    /// Opens the file for a guest host, which must start even if that fails. A later write tries again.
    pub(super) fn try_open(&mut self, output: &str) {
        if !self.files.would_block_on_open()
            && let Err(problem) = self.open()
        {
            log::warn!("output {output}: {problem}; it drops traces until it can write them");
        }
    }

    /// If the plugin was reloaded, finishes the old formatter and switches to the new one.
    fn follow_reload(&mut self, queue: &OutputQueue) {
        if let Encoder::Formatter(runner, plugins) = &self.encoder
            && let Some(current) = plugins.load().get(&runner.plugin.context.name)
            && !Arc::ptr_eq(current, &runner.plugin)
        {
            let next = Encoder::Formatter(Runner::new(current.clone()).into(), plugins.clone());
            self.finish_formatter(queue);
            self.encoder = next;
        }
    }

    fn finish_formatter(&mut self, queue: &OutputQueue) {
        let (formatted, forgotten) = (take(&mut self.formatted), take(&mut self.forgotten));
        let unwritten = take(&mut self.unwritten);
        let Encoder::Formatter(runner, _) = &mut self.encoder else {
            return;
        };
        let Some(bytes) = runner.finish(self.files.terminal()) else {
            return queue.count_lost_ending(unwritten);
        };
        if forgotten > 0 && !bytes.is_empty() {
            log::warn!(
                "output {}: its formatter failed and started afresh, so what it wrote at the end \
                 leaves out the first {forgotten} of {formatted} traces",
                queue.name
            );
        }
        if self.append(&bytes, None, queue).is_err() {
            queue.count_lost_ending(unwritten);
        }
    }

    fn encode(&mut self, trace: &Arc<Trace>, terminal: Terminal) -> Option<Vec<u8>> {
        let runner = match &mut self.encoder {
            Encoder::OtlpJson { with_facts } => {
                let mut line = Vec::with_capacity(4 << 10);
                otlp::write_json_line(trace, *with_facts, &mut line);
                return Some(line);
            }
            Encoder::Formatter(runner, _) => runner,
        };
        self.formatted += 1;
        let has_forgotten = !runner.has_instance() && self.forgotten > 0;
        let has_lost_output = self.files.take_restart() | take(&mut self.has_write_failed);
        if !has_forgotten && !has_lost_output {
            return runner.format(trace, terminal);
        }
        let mut told = Trace::clone(trace);
        if has_forgotten {
            told.facts_mut(0).set(FORGOTTEN_FACT, self.forgotten as i64);
        }
        if has_lost_output {
            told.facts_mut(0).set(LOST_OUTPUT_FACT, true);
        }
        runner.format(&Arc::new(told), terminal)
    }

    fn deliver(
        &mut self,
        queued: &QueuedTrace,
        terminal: Terminal,
        queue: &OutputQueue,
    ) -> Outcome {
        let trace = queued.trace().ok_or(loss::FORMATTER_FAILED)?;
        let encoded = catch_unwind(AssertUnwindSafe(|| self.encode(trace, terminal)));
        if let Encoder::Formatter(runner, _) = &self.encoder
            && !runner.has_instance()
        {
            self.forgotten = self.formatted;
        }
        let bytes = encoded.ok().flatten().ok_or(loss::FORMATTER_FAILED)?;
        self.unwritten += u64::from(bytes.is_empty());
        self.append(&bytes, Some(&trace.sampling), queue)
    }

    fn append(
        &mut self,
        bytes: &[u8],
        sampling: Option<&SamplingDecision>,
        queue: &OutputQueue,
    ) -> Outcome {
        self.files.append(bytes, sampling).map_err(|error| {
            self.has_write_failed = true;
            queue.log.warn(format_args!(
                "cannot write to {}: {error}; traces are dropped",
                self.files.name()
            ));
            loss::WRITE_FAILED
        })
    }
}

impl Sink for Document {
    fn representation(&self) -> Representation {
        match self.encoder {
            Encoder::OtlpJson { .. } => Representation::WithoutTensorData,
            Encoder::Formatter(..) => Representation::Whole,
        }
    }

    fn run(mut self: Box<Self>, queue: &Arc<OutputQueue>) {
        loop {
            let status = queue.status();
            if (status.close_by).is_some_and(|by| status.is_empty || by <= Instant::now()) {
                break;
            }
            let batch = queue.take();
            if queue.take_reopen()
                && let Err(error) = self.files.reopen()
            {
                let name = self.files.name();
                (queue.log).warn(format_args!(
                    "cannot open {name} again: {error}; the renamed file stays in use"
                ));
            }
            let Some(batch) = batch else {
                let next_check = Instant::now() + IDLE_CHECK_PERIOD;
                queue.wait(true, Some(next_check));
                if Instant::now() >= next_check {
                    // The error can be ignored: the next write fails too, and is logged and counted.
                    let _ = self.files.replace_if_deleted();
                }
                continue;
            };
            self.follow_reload(queue);
            let terminal = self.files.terminal();
            let complete = |queued: QueuedTrace| Completion {
                batch: batch.id,
                bytes: queued.bytes,
                outcome: self.deliver(&queued, terminal, queue),
            };
            queue.complete(batch.traces.into_iter().map(complete).collect::<Vec<_>>());
        }
        queue.abandon();
        self.finish_formatter(queue);
        if let Err(error) = self.files.close() {
            queue.count_lost_ending(0);
            queue
                .log
                .warn(format_args!("cannot finish {}: {error}", self.files.name()));
        }
    }
}
