//! An output's lines in the host's log, each kind at a limited rate.

use std::fmt;

use crate::support::throttle::Throttle;

pub(super) struct Logger {
    prefix: String,
    warnings: Throttle,
    /// Apart from the other warnings, which say why the queue is full and must not be crowded out.
    overflows: Throttle,
    infos: Throttle,
}

impl Logger {
    pub(super) fn new(output: &str) -> Self {
        Self {
            prefix: format!("output {output}"),
            warnings: Throttle::new(2),
            overflows: Throttle::new(1),
            infos: Throttle::new(1),
        }
    }

    pub(super) fn info(&self, line: fmt::Arguments<'_>) {
        (self.infos).log(log::Level::Info, format_args!("{}: {line}", self.prefix));
    }

    pub(super) fn warn(&self, line: fmt::Arguments<'_>) {
        self.warnings.warn(format_args!("{}: {line}", self.prefix));
    }

    pub(super) fn queue_is_full(&self) {
        let line = "its queue is full, so traces are dropped";
        self.overflows.warn(format_args!("{}: {line}", self.prefix));
    }
}
