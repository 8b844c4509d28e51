//! One trait for each hook.

use crate::api::{Api, Exchange, Reading};
use crate::{Need, Output, Span, Trace, TraceMut};

/// Any error. The host logs its text and counts a failure.
pub type Error = Box<dyn std::error::Error>;

/// What a hook returns.
pub type Result<T = ()> = std::result::Result<T, Error>;

/// Adds, changes and removes data.
pub trait Enrich {
    /// The content, headers and fields that the plugin reads under its current configuration. The host warns
    /// about each one that the settings do not grant.
    fn needs(&self) -> Vec<Need> {
        Vec::new()
    }

    /// Edits a finished trace. After an error or a panic, none of the edits is kept.
    fn enrich(&mut self, trace: TraceMut<'_>) -> Result;
}

/// Names spans. It runs after the same plugin's [`Enrich`].
pub trait Name {
    /// See [`Enrich::needs`].
    fn needs(&self) -> Vec<Need> {
        Vec::new()
    }

    /// Returns the span's new name, or `None` to leave it.
    fn name(&mut self, span: Span<'_>) -> Option<String>;
}

/// An output format, used as `--output NAME=PATH`.
pub trait Format {
    /// See [`Enrich::needs`].
    fn needs(&self) -> Vec<Need> {
        Vec::new()
    }

    /// What the host writes around and between traces.
    fn framing(&self) -> Framing {
        Framing::default()
    }

    /// Whether the output follows the sampling settings `log_frequency` and `count`, as Triton's does. It
    /// then goes to files `FILE.0`, `FILE.1` and so on, each a whole document.
    fn indexed_files(&self) -> bool {
        false
    }

    /// Whether the output is a log of lines with no framing. The host then appends to an existing file, and
    /// other processes may append at the same time.
    fn appends(&self) -> bool {
        false
    }

    /// Writes one trace. After an error or a panic, none of its bytes is kept.
    fn format(&mut self, trace: Trace<'_>, out: &mut Output<'_>) -> Result;

    /// Called last, when the output closes.
    fn finish(&mut self, _out: &mut Output<'_>) -> Result {
        Ok(())
    }
}

/// Reads an HTTP API's requests and responses into facts. See [`api`](crate::api).
pub trait Read {
    /// See [`Enrich::needs`]. What [`apis`](Self::apis) declares need not be repeated here.
    fn needs(&self) -> Vec<Need> {
        Vec::new()
    }

    /// The APIs that the reader handles, with their routes and the fields to read.
    fn apis(&self) -> Vec<Api>;

    /// Reads one exchange. Returns `None` if it does not belong to the API, which leaves a plain HTTP span.
    fn read(&mut self, exchange: &Exchange<'_>) -> Result<Option<Reading>>;
}

/// The bytes written around and between formatted traces to make a document. All are empty by default.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Framing {
    /// Before the first trace.
    pub prefix: Vec<u8>,
    /// Between two traces.
    pub separator: Vec<u8>,
    /// After the last trace. The host keeps it at the end of the file while the file grows.
    pub suffix: Vec<u8>,
}

impl Framing {
    /// For a JSON array, `Framing::new("[", ",", "]")`.
    pub fn new(prefix: &str, separator: &str, suffix: &str) -> Self {
        Self {
            prefix: prefix.into(),
            separator: separator.into(),
            suffix: suffix.into(),
        }
    }
}

pub(crate) fn names(plugin: &mut impl Name, trace: Trace<'_>) -> Vec<(u32, String)> {
    trace
        .spans()
        .filter_map(|span| Some((span.index(), plugin.name(span)?)))
        .collect()
}
