//! What all instances of a plugin share: its settings, its grants, its store, its counters and its log.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use super::builtin;
use super::store::Store;
use crate::config;
use crate::model::{EntryRef, Grant, Grants, Part};
use crate::support::counter::Counter;
use crate::support::sync::Mutex;
use crate::support::text;
use crate::support::throttle::Throttle;

/// A plugin's own lines in each of the log's windows.
const LOG_LINES: u32 = 100;
/// The prefix of transcript lines that name data which the plugin asked for and was denied.
pub(crate) const HIDDEN: &str = "hidden: ";

#[derive(Clone)]
pub(crate) struct PluginContext {
    pub(crate) name: String,
    pub(crate) settings: config::Plugin,
    /// Absent for a built-in.
    pub(crate) path: Option<PathBuf>,
    pub(super) content: bool,
    pub(super) grants: Grants,
    /// Whether this is the built-in redactor, which must also see the headers and fields granted to other
    /// plugins.
    pub(super) is_redactor: bool,
    pub(crate) counters: Arc<PluginCounters>,
    pub(crate) store: Arc<Store>,
}

pub(crate) struct PluginCounters {
    pub(crate) calls: Counter,
    pub(crate) failures: Counter,
    /// Traces that came while it was backing off.
    pub(crate) skipped: Counter,
    pub(crate) instances: Counter,
    pub(crate) nanos: Counter,
    own_lines: Throttle,
    failure_lines: Throttle,
    /// In a trial, lines go here and not to the log.
    transcript: Mutex<Option<Vec<String>>>,
    has_transcript: AtomicBool,
}

impl PluginContext {
    pub(super) fn new(
        name: &str,
        settings: config::Plugin,
        path: Option<&Path>,
    ) -> Result<Self, String> {
        let is_redactor = path.is_none() && builtin::is_redactor(name);
        if is_redactor && settings.content == Some(false) {
            return Err(format!(
                "it cannot mask what it may not see; take out `plugins.{name}.content`"
            ));
        }
        Ok(Self {
            is_redactor,
            name: name.into(),
            path: path.map(Into::into),
            content: settings.content.unwrap_or(path.is_none()),
            grants: Grants::of_plugin(name, &settings)?,
            settings,
            store: Arc::default(),
            counters: Arc::new(PluginCounters {
                calls: Counter::default(),
                failures: Counter::default(),
                skipped: Counter::default(),
                instances: Counter::default(),
                nanos: Counter::default(),
                own_lines: Throttle::new(LOG_LINES),
                failure_lines: Throttle::new(5),
                transcript: Mutex::default(),
                has_transcript: AtomicBool::new(false),
            }),
        })
    }

    #[inline]
    pub(super) fn may_see(&self, entry: EntryRef<'_>) -> bool {
        (self.content || !entry.is_sensitive()) && (self.is_redactor || self.grants.allow(entry))
    }

    /// Like [`may_see`](Self::may_see), for an entry that the plugin has asked for.
    #[inline]
    pub(super) fn shows(&self, entry: EntryRef<'_>) -> bool {
        let may_see = self.may_see(entry);
        if !may_see {
            let key = entry.key().as_str();
            let grant = Grant::of_fact(key).filter(|_| !self.grants.allow(entry));
            self.note_hidden(format_args!("`{}`", text::printable(key)), grant);
        }
        may_see
    }

    /// Whether the plugin is granted content. If not, notes in the transcript that `what` was hidden.
    pub(super) fn shows_content(&self, what: &str) -> bool {
        if !self.content {
            self.note_hidden(format_args!("{what}"), None);
        }
        self.content
    }

    /// In a trial, notes which setting would reveal `what`. A `grant` of `None` means the content grant.
    #[cold]
    fn note_hidden(&self, what: std::fmt::Arguments<'_>, grant: Option<(Part, &str)>) {
        if !self.counters.has_transcript.load(Relaxed) {
            return;
        }
        let setting = grant.map_or("content = true".into(), |(part, name)| {
            format!("{} = [{:?}]", part.setting(), text::printable(name))
        });
        let line = format!("{HIDDEN}{what}; `plugins.{}.{setting}` shows it", self.name);
        let is_new =
            (self.counters.transcript.lock().as_ref()).is_some_and(|lines| !lines.contains(&line));
        if is_new {
            self.counters.transcribe(format_args!("{line}"));
        }
    }

    /// A line of the plugin's own.
    pub(super) fn log(&self, level: log::Level, message: &str) {
        let message = text::printable(message);
        if !self
            .counters
            .transcribe(format_args!("{}: {message}", level.as_str().to_lowercase()))
            && log::log_enabled!(target: "spanloom", level)
        {
            self.counters
                .own_lines
                .log(level, format_args!("plugin {}: {message}", self.name));
        }
    }

    pub(super) fn log_failure(&self, cause: &str, consequence: &str) {
        if !self.counters.transcribe(format_args!("failed: {cause}")) {
            self.counters.failure_lines.warn(format_args!(
                "plugin {} failed: {cause}; {consequence}",
                self.name
            ));
        }
    }
}

impl PluginCounters {
    pub(crate) fn keep_transcript(&self) {
        *self.transcript.lock() = Some(Vec::new());
        self.has_transcript.store(true, Relaxed);
    }

    pub(crate) fn take_transcript(&self) -> Vec<String> {
        self.transcript
            .lock()
            .as_mut()
            .map(std::mem::take)
            .unwrap_or_default()
    }

    /// Appends `line` to the transcript, and returns false if there is no transcript. A full transcript
    /// keeps its first lines and the latest one.
    fn transcribe(&self, line: std::fmt::Arguments<'_>) -> bool {
        let mut transcript = self.transcript.lock();
        transcript.as_mut().is_some_and(|lines| {
            lines.truncate(LOG_LINES as usize);
            lines.push(line.to_string());
            true
        })
    }
}
