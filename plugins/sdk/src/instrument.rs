//! Metrics that a plugin defines.

use std::sync::OnceLock;

use crate::bindings::spanloom::plugin::declarations::{self, InstrumentKind};
use crate::raw;

/// A metric. Keep it in a `static`, since it is declared to the host when it is first used.
///
/// ```
/// use spanloom_plugin::{Enrich, Instrument, Result, TraceMut};
///
/// static SECONDS: Instrument = Instrument::histogram("rerank.duration", "s", &[0.01, 0.1, 1.0])
///     .description("The time of a request.")
///     .labels(&["error.type"]);
///
/// struct Timer;
///
/// impl Enrich for Timer {
///     fn enrich(&mut self, trace: TraceMut<'_>) -> Result {
///         let root = trace.root();
///         root.measure(&SECONDS, (root.end() - root.start()) as f64 / 1e9);
///         Ok(())
///     }
/// }
/// # let trace = spanloom_plugin::testing::TestTrace::new("request");
/// # trace.enrich(&mut Timer).unwrap();
/// # assert_eq!(trace.measurements("rerank.duration"), [1.0]);
/// ```
pub struct Instrument {
    name: &'static str,
    unit: &'static str,
    description: &'static str,
    /// Absent for a counter.
    buckets: Option<&'static [f64]>,
    labels: &'static [&'static str],
    fixed_labels: &'static [(&'static str, &'static str)],
    id: OnceLock<Option<u32>>,
}

impl Instrument {
    /// A sum that only grows. `unit` is in UCUM notation, such as `s`, `By` or `{token}`.
    pub const fn counter(name: &'static str, unit: &'static str) -> Self {
        Self {
            name,
            unit,
            description: "",
            buckets: None,
            labels: &[],
            fixed_labels: &[],
            id: OnceLock::new(),
        }
    }

    /// A histogram. `buckets` holds the upper bounds, which the setting `metrics.buckets` can replace.
    pub const fn histogram(
        name: &'static str,
        unit: &'static str,
        buckets: &'static [f64],
    ) -> Self {
        let mut histogram = Self::counter(name, unit);
        histogram.buckets = Some(buckets);
        histogram
    }

    /// Sets the description, which Prometheus shows as the help text.
    #[must_use]
    pub const fn description(mut self, text: &'static str) -> Self {
        self.description = text;
        self
    }

    /// Uses these attributes of the measured span as labels. The values are read after all plugins have run.
    #[must_use]
    pub const fn labels(mut self, keys: &'static [&'static str]) -> Self {
        self.labels = keys;
        self
    }

    /// Adds constant labels. A value from [`labels`](Self::labels) overrides the one with the same key here.
    /// Instruments that differ only in their labels are one metric.
    #[must_use]
    pub const fn fixed_labels(mut self, labels: &'static [(&'static str, &'static str)]) -> Self {
        self.fixed_labels = labels;
        self
    }

    /// Whether the host's metrics are on. Check this before computing a value that is only measured.
    pub fn is_on(&self) -> bool {
        self.id().is_some()
    }

    pub(crate) fn id(&self) -> Option<u32> {
        *self.id.get_or_init(|| {
            raw::declare_instrument(&declarations::Instrument {
                name: self.name.into(),
                unit: self.unit.into(),
                description: self.description.into(),
                kind: (self.buckets).map_or(InstrumentKind::Counter, |buckets| {
                    InstrumentKind::Histogram(buckets.into())
                }),
                labels: self.labels.iter().map(|&key| key.into()).collect(),
                fixed_labels: (self.fixed_labels.iter())
                    .map(|&(key, value)| (key.into(), value.into()))
                    .collect(),
            })
        })
    }
}
