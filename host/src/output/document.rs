//! The outputs that write bytes: `otlp-json`, and formatter plugins.

use std::mem::take;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::Instant;

use super::lane::Settlement;
use super::parcel::{Form, Parcel};
use super::series::Series;
use super::{Lane, Outcome, Sink, loss};
use crate::model::Trace;
use crate::otlp;
use crate::plugin::{Current, Framing, Runner, Terminal};
use crate::sampling::Ticket;

/// Tells a formatter's fresh instance, with its first trace, how many went to those before it.
const FORGOTTEN_FACT: &str = "output.forgotten_traces";

pub(super) enum Encoder {
    OtlpJson { with_facts: bool },
    Formatter(Box<Runner>, Current),
}

pub(super) struct Document {
    encoder: Encoder,
    files: Series,
    /// Traces that were given to the formatter, and how many of those its instance does not know.
    formatted: u64,
    forgotten: u64,
}

impl Document {
    /// `log_frequency` is given if the output has indexed files.
    pub(super) fn open(
        encoder: Encoder,
        target: &str,
        log_frequency: Option<u32>,
    ) -> Result<Self, String> {
        let framing = match &encoder {
            Encoder::OtlpJson { .. } => None,
            Encoder::Formatter(runner, _) => runner.plugin.framing.clone(),
        };
        let framing = framing.unwrap_or(Framing {
            prefix: vec![],
            separator: vec![],
            suffix: vec![],
        });
        let files = Series::open(target, framing, log_frequency)?;
        Ok(Self {
            encoder,
            files,
            formatted: 0,
            forgotten: 0,
        })
    }

    /// After a reload, the old formatter has its last call and the new one goes on.
    fn follow_reload(&mut self, lane: &Lane) {
        if let Encoder::Formatter(runner, plugins) = &self.encoder
            && let Some(current) = plugins.load().get(&runner.plugin.profile.name)
            && !Arc::ptr_eq(current, &runner.plugin)
        {
            let next = Encoder::Formatter(Runner::new(current.clone()).into(), plugins.clone());
            self.finish_formatter(lane);
            self.encoder = next;
        }
    }

    fn finish_formatter(&mut self, lane: &Lane) {
        let (formatted, forgotten) = (take(&mut self.formatted), take(&mut self.forgotten));
        if let Encoder::Formatter(runner, _) = &mut self.encoder
            && let Some(bytes) = runner.finish(self.files.terminal())
        {
            if forgotten > 0 && !bytes.is_empty() {
                log::warn!(
                    "output {}: its formatter failed and started afresh, so what it wrote at the \
                     end leaves out the first {forgotten} of {formatted} traces",
                    lane.name
                );
            }
            // It has been logged, and no trace is left to count it against.
            let _ = self.append(&bytes, None, lane);
        }
    }

    fn encode(&mut self, trace: &Arc<Trace>, terminal: Terminal) -> Option<Vec<u8>> {
        let runner = match &mut self.encoder {
            Encoder::OtlpJson { with_facts } => {
                return Some(otlp::write_json_line(trace, *with_facts));
            }
            Encoder::Formatter(runner, _) => runner,
        };
        self.formatted += 1;
        if runner.has_instance() || self.forgotten == 0 {
            return runner.format(trace, terminal);
        }
        let mut told = Trace::clone(trace);
        told.spans[0]
            .facts
            .set(FORGOTTEN_FACT, self.forgotten as i64);
        runner.format(&Arc::new(told), terminal)
    }

    fn deliver(&mut self, parcel: &Parcel, terminal: Terminal, lane: &Lane) -> Outcome {
        let trace = parcel.trace().ok_or(loss::FORMATTER_FAILED)?;
        let encoded = catch_unwind(AssertUnwindSafe(|| self.encode(trace, terminal)));
        if let Encoder::Formatter(runner, _) = &self.encoder
            && !runner.has_instance()
        {
            self.forgotten = self.formatted;
        }
        let bytes = encoded.ok().flatten().ok_or(loss::FORMATTER_FAILED)?;
        self.append(&bytes, Some(&trace.ticket), lane)
    }

    fn append(&mut self, bytes: &[u8], ticket: Option<&Ticket>, lane: &Lane) -> Outcome {
        self.files.append(bytes, ticket).map_err(|error| {
            lane.warn(format_args!(
                "cannot write to {}: {error}; traces are dropped",
                self.files.name()
            ));
            loss::WRITE_FAILED
        })
    }
}

impl Sink for Document {
    fn form(&self) -> Form {
        match self.encoder {
            Encoder::OtlpJson { .. } => Form::WithoutTensorData,
            Encoder::Formatter(..) => Form::Whole,
        }
    }

    fn run(mut self: Box<Self>, lane: &Arc<Lane>) {
        loop {
            let urgency = lane.urgency();
            if (urgency.close_by).is_some_and(|by| urgency.is_empty || by <= Instant::now()) {
                break;
            }
            let Some(batch) = lane.take() else {
                lane.wait(true, None);
                continue;
            };
            self.follow_reload(lane);
            let terminal = self.files.terminal();
            let settle = |parcel: Parcel| Settlement {
                batch: batch.id,
                weight: parcel.weight,
                outcome: self.deliver(&parcel, terminal, lane),
            };
            lane.settle(batch.parcels.into_iter().map(settle).collect::<Vec<_>>());
        }
        lane.abandon();
        self.finish_formatter(lane);
        if let Err(error) = self.files.close() {
            lane.warn(format_args!("cannot finish {}: {error}", self.files.name()));
        }
    }
}
