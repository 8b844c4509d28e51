//! Our log, as a part of Triton's.

use std::ffi::CString;

use log::{Level, LevelFilter, Log, Metadata, Record};

use crate::api;

struct TritonLog;

/// This library has its own copy of the logger and of the panic hook, so neither is the program's.
pub(crate) fn install() {
    if log::set_logger(&TritonLog).is_ok() {
        let asked = std::env::var("SPANLOOM_LOG").ok();
        let level = asked.and_then(|level| level.parse().ok());
        log::set_max_level(level.unwrap_or(LevelFilter::Info));
        // A panic's message may quote a request.
        std::panic::set_hook(Box::new(|panic| {
            let place = panic
                .location()
                .map(ToString::to_string)
                .unwrap_or_default();
            log::error!("a bug made Spanloom panic at {place}; please report it");
        }));
    }
}

impl Log for TritonLog {
    /// Dependencies may log headers.
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        metadata.target().starts_with("spanloom")
    }

    fn log(&self, record: &Record<'_>) {
        if self.enabled(record.metadata()) {
            let level = match record.level() {
                Level::Error => 2,
                Level::Warn => 1,
                _ => 0,
            };
            let message = c_string(&record.args().to_string());
            // SAFETY: both are C strings.
            unsafe { api::log_message(level, c"spanloom".as_ptr(), 0, message.as_ptr()) }
                .succeeded();
        }
    }

    fn flush(&self) {}
}

pub(crate) fn c_string(text: &str) -> CString {
    CString::new(text.replace('\0', " ")).unwrap_or_default()
}
