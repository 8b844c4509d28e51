//! Removes content from a trace, for destinations that must not receive it.

use std::collections::HashSet;
use std::sync::Arc;

use super::known_keys;
use super::origin::{Origin, Resource};
use super::span::StatusCode;
use super::table::{EntryRef, OwnedTable};
use super::trace::{Place, Trace};
use crate::config::Config;
use crate::support::sync::Mutex;
use crate::support::text;

/// Senders choose keys, so the log names only this many, each truncated to this length.
const MAX_LOGGED_KEYS: usize = 256;
const MAX_LOGGED_KEY_BYTES: usize = 128;

/// Removes sensitive values, and other tracers' values whose keys are not known to be safe.
#[derive(Default)]
pub(crate) struct ContentFilter {
    /// The user's patterns, besides those that the host knows.
    safe_keys: Vec<String>,
    logged_keys: Mutex<HashSet<String>>,
}

impl ContentFilter {
    pub(crate) fn new(config: &Config) -> Self {
        Self {
            safe_keys: [&config.record.safe_keys[..], &config.metrics.labels].concat(),
            logged_keys: Mutex::default(),
        }
    }

    pub(crate) fn apply(&self, trace: &mut Trace) {
        let mut new_keys = Vec::new();
        let mut withholds = |entry: EntryRef<'_>| {
            let is_unsafe = entry.is_unclassified() && !self.is_listed(entry);
            if is_unsafe {
                new_keys.extend(self.name_once(entry));
            }
            is_unsafe || entry.is_sensitive()
        };
        trace.remove_content_where(&mut withholds);
        for origin in &mut trace.origins {
            if let Some(filtered) = filtered_origin(origin, &mut withholds) {
                *origin = filtered;
            }
        }
        if !new_keys.is_empty() {
            new_keys.sort_unstable();
            log::info!(
                "these keys of other tracers may hold content, and are withheld wherever content \
                 is: {}; list those that are safe in `record.safe_keys`",
                new_keys.join(", ")
            );
        }
    }

    fn is_listed(&self, entry: EntryRef<'_>) -> bool {
        (self.safe_keys.iter()).any(|pattern| known_keys::matches(pattern, entry.key().as_str()))
    }

    /// Returns the entry's key in printable form the first time it is seen, until `MAX_LOGGED_KEYS` is
    /// reached.
    fn name_once(&self, entry: EntryRef<'_>) -> Option<String> {
        let key = text::head(entry.key().as_str(), MAX_LOGGED_KEY_BYTES);
        let mut logged = self.logged_keys.lock();
        if logged.len() == MAX_LOGGED_KEYS || logged.contains(key) {
            return None;
        }
        logged.insert(key.into());
        Some(text::printable(key))
    }
}

/// `None` if the origin has nothing to withhold. Its spans share one copy, so that an export still
/// has each resource once.
fn filtered_origin(
    origin: &Origin,
    withholds: &mut impl FnMut(EntryRef<'_>) -> bool,
) -> Option<Arc<Origin>> {
    origin.without_content.get_or_init(|| {
        let resource = &origin.resource;
        let filtered_resource = resource.without_content.get_or_init(|| {
            Some(Arc::new(Resource {
                attributes: filtered_table(&resource.attributes, withholds)?,
                schema: resource.schema.clone(),
                charge: resource.charge.share(),
                ..Resource::default()
            }))
        });
        let filtered_scope = filtered_table(&origin.scope, withholds);
        (filtered_resource.is_some() || filtered_scope.is_some()).then(|| {
            Arc::new(Origin {
                resource: filtered_resource.unwrap_or_else(|| resource.clone()),
                scope: filtered_scope.unwrap_or_else(|| origin.scope.clone()),
                charge: origin.charge.share(),
                ..origin.clone()
            })
        })
    })
}

/// `None` if the table has nothing to withhold.
fn filtered_table(
    table: &OwnedTable,
    withholds: &mut impl FnMut(EntryRef<'_>) -> bool,
) -> Option<OwnedTable> {
    table.read().iter().any(&mut *withholds).then(|| {
        let mut filtered = table.clone();
        filtered.edit().remove_where(withholds);
        filtered
    })
}

impl Trace {
    /// Marks all of a span's current entries as written by another tracer.
    pub(crate) fn mark_foreign(&mut self, span: u32) {
        for place in self.exported_tables(span).chain([Place::Facts(span)]) {
            self.table_mut(place).mark_all_foreign();
        }
    }

    /// Removes every sensitive value and status message, and all tensor data.
    pub(crate) fn remove_sensitive(&mut self) {
        self.remove_content_where(|entry| entry.is_sensitive());
    }

    /// Removes the entries that `is_content` picks, sensitive status messages and tensor data.
    fn remove_content_where(&mut self, mut is_content: impl FnMut(EntryRef<'_>) -> bool) {
        for index in 0..self.span_count() {
            for place in self.exported_tables(index).chain([Place::Facts(index)]) {
                self.table_mut(place).remove_where(&mut is_content);
            }
            let span = self.span(index);
            if span.sensitive_status && span.failed() {
                self.set_status(index, StatusCode::Error, "");
            }
        }
        for tensor in self.tensors_mut() {
            if tensor.data.take().is_some() {
                tensor.problem = Some("dropped");
            }
        }
    }
}
