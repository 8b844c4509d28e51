//! Runs hooks natively, under `cargo test`, on traces built in the test.
//!
//! There is no sandbox here: nothing is hidden and nothing is limited.

mod packed;
pub(crate) mod raw;
pub(crate) mod store;

use serde::de::DeserializeOwned;

use crate::{Enrich, Format, Name, Output, Result, SpanMut, TraceMut};

/// Makes a plugin from its configuration, as the host does.
pub fn configure<P: DeserializeOwned>(json: &str) -> Result<P> {
    Ok(crate::glue::configured(json)?)
}

/// A trace for a test. Build it and check it with the methods that hooks use.
pub struct TestTrace {
    raw: raw::Trace,
}

impl TestTrace {
    /// Creates a trace with one span, which starts at time 0 and lasts a second.
    pub fn new(root_name: &str) -> Self {
        let raw = raw::Trace::default();
        raw.push_span(None, root_name, 0, 1_000_000_000);
        Self { raw }
    }

    /// The whole trace.
    pub fn trace(&self) -> TraceMut<'_> {
        TraceMut::new(&self.raw, &self.raw)
    }

    /// Its first span.
    pub fn root(&self) -> SpanMut<'_> {
        self.trace().root()
    }

    /// Marks the trace as incomplete.
    pub fn set_partial(&self, reason: &str) {
        self.raw.partial.replace(Some(reason.into()));
    }

    /// Adds a tensor to a span, without statistics.
    pub fn add_tensor(
        &self,
        span: SpanMut<'_>,
        role: &str,
        name: &str,
        dtype: &str,
        shape: &[i64],
        data: &[u8],
    ) {
        let tensor = crate::bindings::spanloom::plugin::types::Tensor {
            name: name.into(),
            role: role.into(),
            dtype: dtype.into(),
            shape: shape.into(),
            time: span.start(),
            size: data.len() as u64,
            problem: None,
        };
        self.raw.push_tensor(span.index(), tensor, data);
    }

    /// The values that hooks have recorded for the metric `name`, in order.
    pub fn measurements(&self, name: &str) -> Vec<f64> {
        let all = self.raw.measurements.borrow();
        all.iter()
            .filter(|(found, _)| found == name)
            .map(|&(_, value)| value)
            .collect()
    }

    /// Whether a hook has [discarded](TraceMut::discard) it.
    pub fn is_discarded(&self) -> bool {
        self.raw.discarded.get()
    }

    /// Runs a plugin's [`Enrich`] hook.
    pub fn enrich(&self, plugin: &mut impl Enrich) -> Result {
        plugin.enrich(self.trace())
    }

    /// Runs a plugin's [`Name`] hook, and renames the spans.
    pub fn name(&self, plugin: &mut impl Name) {
        for (index, name) in crate::hooks::names(plugin, *self.trace()) {
            self.raw.set_name(index, &name);
        }
    }

    /// Returns the document that a plugin's [`Format`] hook makes of this trace alone.
    pub fn format(&self, plugin: &mut impl Format) -> Result<String> {
        let (body, end) = (raw::Output::default(), raw::Output::default());
        plugin.format(*self.trace(), &mut Output::new(&body))?;
        plugin.finish(&mut Output::new(&end))?;
        let mut pieces = vec![body.0.take(), end.0.take()];
        pieces.retain(|piece| !piece.is_empty());
        let framing = plugin.framing();
        let pieces = pieces.join(&framing.separator[..]);
        Ok(String::from_utf8(
            [framing.prefix, pieces, framing.suffix].concat(),
        )?)
    }
}
