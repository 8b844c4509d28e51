//! The outputs that write bytes: `otlp-json`, and formatter plugins.

use std::sync::Arc;

use super::file::Target;
use super::{Lane, Outcome, Sink, loss};
use crate::model::Trace;
use crate::otlp;
use crate::plugin::{Framing, Plugin, Runner};

pub(super) enum Encoder {
    OtlpJson,
    Formatter(Box<Runner>),
}

pub(super) struct Document {
    encoder: Encoder,
    target: Target,
}

impl Encoder {
    pub(super) fn formatter(plugin: &Arc<Plugin>) -> Self {
        Self::Formatter(Runner::new(plugin.clone()).into())
    }
}

impl Document {
    pub(super) fn open(mut encoder: Encoder, target: &str) -> Result<Self, String> {
        let framing = match &mut encoder {
            Encoder::OtlpJson => Framing {
                prefix: vec![],
                separator: vec![],
                suffix: vec![],
            },
            Encoder::Formatter(runner) => runner.frame().ok_or("its formatter failed to start")?,
        };
        let target = Target::open(target, framing)?;
        Ok(Self { encoder, target })
    }

    fn append(&mut self, bytes: &[u8], lane: &Lane) -> Outcome {
        self.target.append(bytes).map_err(|error| {
            lane.warn(format_args!(
                "cannot write to {}: {error}; traces are dropped",
                self.target
            ));
            loss::WRITE_FAILED
        })
    }
}

impl Sink for Document {
    fn deliver(&mut self, batch: &[Arc<Trace>], lane: &Lane) -> Vec<Outcome> {
        let terminal = self.target.terminal();
        let deliver = |trace: &Arc<Trace>| {
            let bytes = match &mut self.encoder {
                Encoder::OtlpJson => Some(otlp::write_json_line(trace)),
                Encoder::Formatter(runner) => runner.format(trace, terminal),
            };
            self.append(&bytes.ok_or(loss::FORMATTER_FAILED)?, lane)
        };
        batch.iter().map(deliver).collect()
    }

    fn close(mut self: Box<Self>, lane: &Lane) {
        if let Encoder::Formatter(runner) = &mut self.encoder
            && let Some(bytes) = runner.finish(self.target.terminal())
        {
            // It has been logged, and no trace is left to count it against.
            let _ = self.append(&bytes, lane);
        }
        if let Err(error) = self.target.close() {
            lane.warn(format_args!("cannot finish {}: {error}", self.target));
        }
    }
}
