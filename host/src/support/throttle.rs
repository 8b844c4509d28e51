//! Keeps a fault that repeats from flooding the log.

use std::fmt;
use std::time::{Duration, Instant};

use super::sync::Mutex;

const WINDOW: Duration = Duration::from_secs(10);

/// Logs at most `lines` lines in each window. The next line that is logged reports how many were suppressed.
#[derive(Debug)]
pub(crate) struct Throttle {
    lines: u32,
    state: Mutex<State>,
}

#[derive(Debug, Default)]
struct State {
    since: Option<Instant>,
    written: u32,
    held_back: u64,
}

impl Throttle {
    pub(crate) fn new(lines: u32) -> Self {
        let state = Mutex::default();
        Self { lines, state }
    }

    pub(crate) fn warn(&self, line: fmt::Arguments<'_>) {
        self.log(log::Level::Warn, line);
    }

    pub(crate) fn log(&self, level: log::Level, line: fmt::Arguments<'_>) {
        match self.admit(Instant::now()) {
            None => {}
            Some(0) => log::log!(target: "spanloom", level, "{line}"),
            Some(more) => log::log!(target: "spanloom", level, "{line} ({more} lines not shown)"),
        }
    }

    /// Returns how many lines were suppressed before this one, or `None` if this one must be suppressed.
    fn admit(&self, now: Instant) -> Option<u64> {
        let mut state = self.state.lock();
        if state.since.is_none_or(|since| now - since >= WINDOW) {
            state.since = Some(now);
            state.written = 0;
        }
        if state.written == self.lines {
            state.held_back += 1;
            return None;
        }
        state.written += 1;
        Some(std::mem::take(&mut state.held_back))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reports_what_it_held_back_in_the_next_window() {
        let (throttle, start) = (Throttle::new(2), Instant::now());
        let first: Vec<_> = (0..5).map(|_| throttle.admit(start)).collect();
        assert_eq!(first, [Some(0), Some(0), None, None, None]);
        assert_eq!(throttle.admit(start + WINDOW), Some(3));
    }
}
