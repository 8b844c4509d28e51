//! The outputs that write bytes: `otlp-json`, and formatter plugins.

use std::sync::Arc;

use super::series::Series;
use super::{Lane, Outcome, Sink, loss};
use crate::model::Trace;
use crate::otlp;
use crate::plugin::{Framing, Plugin, Runner};
use crate::sampling::Ticket;

pub(super) enum Encoder {
    OtlpJson,
    Formatter(Box<Runner>),
}

pub(super) struct Document {
    encoder: Encoder,
    files: Series,
}

impl Encoder {
    pub(super) fn formatter(plugin: &Arc<Plugin>) -> Self {
        Self::Formatter(Runner::new(plugin.clone()).into())
    }
}

impl Document {
    /// `log_frequency` is given if the output has indexed files.
    pub(super) fn open(
        mut encoder: Encoder,
        target: &str,
        log_frequency: Option<u32>,
    ) -> Result<Self, String> {
        let framing = match &mut encoder {
            Encoder::OtlpJson => Framing {
                prefix: vec![],
                separator: vec![],
                suffix: vec![],
            },
            Encoder::Formatter(runner) => runner.frame().ok_or("its formatter failed to start")?,
        };
        let files = Series::open(target, framing, log_frequency)?;
        Ok(Self { encoder, files })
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
    fn deliver(&mut self, batch: &[Arc<Trace>], lane: &Lane) -> Vec<Outcome> {
        let terminal = self.files.terminal();
        let deliver = |trace: &Arc<Trace>| {
            let bytes = match &mut self.encoder {
                Encoder::OtlpJson => Some(otlp::write_json_line(trace)),
                Encoder::Formatter(runner) => runner.format(trace, terminal),
            };
            self.append(
                &bytes.ok_or(loss::FORMATTER_FAILED)?,
                Some(&trace.ticket),
                lane,
            )
        };
        batch.iter().map(deliver).collect()
    }

    fn close(mut self: Box<Self>, lane: &Lane) {
        if let Encoder::Formatter(runner) = &mut self.encoder
            && let Some(bytes) = runner.finish(self.files.terminal())
        {
            // It has been logged, and no trace is left to count it against.
            let _ = self.append(&bytes, None, lane);
        }
        if let Err(error) = self.files.close() {
            lane.warn(format_args!("cannot finish {}: {error}", self.files.name()));
        }
    }
}
