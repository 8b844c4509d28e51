//! An output's log messages, with a separate rate limit for each kind.

use std::fmt;

use crate::support::throttle::Throttle;

pub(super) struct Logger {
    prefix: String,
    warnings: Throttle,
    /// Throttled separately, so that overflow warnings do not suppress the warnings that explain the
    /// overflow.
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
