//! What the operator allows a plugin, and the record of how it has done.

use std::sync::Arc;

use crate::config;
use crate::model::{Entry, HEADER_FACT};
use crate::support::credentials::is_credential;
use crate::support::tally::Counter;
use crate::support::text;
use crate::support::throttle::Throttle;

/// A plugin's own lines in each of the log's windows.
const LOG_LINES: u32 = 100;

pub(crate) struct Profile {
    pub(crate) name: String,
    pub(crate) settings: config::Plugin,
    pub(super) content: bool,
    /// Granted request headers, in lower case.
    pub(crate) headers: Vec<String>,
    pub(crate) record: Arc<Record>,
}

pub(crate) struct Record {
    pub(crate) calls: Counter,
    pub(crate) failures: Counter,
    /// Traces that came while it was backing off.
    pub(crate) skipped: Counter,
    pub(crate) instances: Counter,
    pub(crate) nanos: Counter,
    own_lines: Throttle,
    pub(super) failure_lines: Throttle,
}

impl Profile {
    pub(super) fn new(name: &str, settings: config::Plugin, builtin: bool) -> Result<Self, String> {
        let headers: Vec<_> = settings
            .headers
            .iter()
            .map(|h| h.to_ascii_lowercase())
            .collect();
        for header in &headers {
            let problem = match http::HeaderName::try_from(header) {
                Err(_) => "is not a header's name",
                Ok(_) if is_credential(header) => {
                    "holds a credential, and those are never recorded"
                }
                Ok(_) => continue,
            };
            return Err(format!(
                "`{header}` {problem}; take it out of `plugins.{name}.headers`"
            ));
        }
        Ok(Self {
            name: name.into(),
            content: settings.content.unwrap_or(builtin),
            headers,
            settings,
            record: Arc::new(Record {
                calls: Counter::default(),
                failures: Counter::default(),
                skipped: Counter::default(),
                instances: Counter::default(),
                nanos: Counter::default(),
                own_lines: Throttle::new(LOG_LINES),
                failure_lines: Throttle::new(5),
            }),
        })
    }

    pub(super) fn may_see(&self, entry: &Entry) -> bool {
        let granted = |header: &str| self.headers.iter().any(|granted| granted == header);
        (self.content || !entry.sensitive)
            && entry.key.strip_prefix(HEADER_FACT).is_none_or(granted)
    }

    pub(super) fn log(&self, level: log::Level, message: &str) {
        if log::log_enabled!(target: "spanloom", level) {
            let line = format_args!("plugin {}: {}", self.name, text::printable(message));
            self.record.own_lines.log(level, line);
        }
    }
}
