//! The outputs that write bytes: `otlp-json`, and formatter plugins.

use std::sync::Arc;

use super::parcel::{Form, Parcel};
use super::series::Series;
use super::{Lane, Outcome, Sink, loss};
use crate::model::Trace;
use crate::otlp;
use crate::plugin::{Current, Framing, Runner};
use crate::sampling::Ticket;

pub(super) enum Encoder {
    OtlpJson { with_facts: bool },
    Formatter(Box<Runner>, Current),
}

pub(super) struct Document {
    encoder: Encoder,
    files: Series,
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
        Ok(Self { encoder, files })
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
        if let Encoder::Formatter(runner, _) = &mut self.encoder
            && let Some(bytes) = runner.finish(self.files.terminal())
        {
            // It has been logged, and no trace is left to count it against.
            let _ = self.append(&bytes, None, lane);
        }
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

    fn deliver(&mut self, batch: &[Parcel], lane: &Lane) -> Vec<Outcome> {
        self.follow_reload(lane);
        let terminal = self.files.terminal();
        let deliver = |trace: &Arc<Trace>| {
            let bytes = match &mut self.encoder {
                Encoder::OtlpJson { with_facts } => Some(otlp::write_json_line(trace, *with_facts)),
                Encoder::Formatter(runner, _) => runner.format(trace, terminal),
            };
            self.append(
                &bytes.ok_or(loss::FORMATTER_FAILED)?,
                Some(&trace.ticket),
                lane,
            )
        };
        batch
            .iter()
            .filter_map(Parcel::trace)
            .map(deliver)
            .collect()
    }

    fn close(mut self: Box<Self>, lane: &Lane) {
        self.finish_formatter(lane);
        if let Err(error) = self.files.close() {
            lane.warn(format_args!("cannot finish {}: {error}", self.files.name()));
        }
    }
}
