//! The metrics that plugins define.
//!
//! The host aggregates them itself, since OpenTelemetry's SDK can neither forget an idle series nor
//! divide an export.

mod definition;
mod instrument;
mod label;
mod metric;
mod otlp;
mod prometheus;

use std::sync::Arc;
use std::time::{Duration, Instant};

use arc_swap::ArcSwap;

pub(crate) use self::definition::{Definition, Kind};
use self::instrument::Instrument;
pub(crate) use self::label::LabelValues;
use self::metric::{Limits, Metric};
pub(crate) use self::otlp::OtlpEncoder;
use crate::model::Trace;
use crate::support::sync::Mutex;
use crate::{Error, config};

const MAX_INSTRUMENTS: usize = 256;
/// A series may give way to a new one after this long without a measurement.
const MIN_IDLE_TIME: Duration = Duration::from_secs(10 * 60);

pub(crate) struct Metrics {
    settings: config::Metrics,
    /// Indexed by instrument number. Instruments are never removed, so reloading a plugin does not reset
    /// its counts.
    instruments: ArcSwap<Vec<Arc<Instrument>>>,
    /// One for each name. The lock is held throughout a declaration.
    metrics: Mutex<Vec<Arc<Metric>>>,
}

impl Metrics {
    /// Validates the settings, even if metrics are off.
    pub(crate) fn check(settings: &config::Metrics) -> Result<(), Error> {
        definition::check_labels(&settings.labels)
            .map_err(|problem| Error::config(format!("metrics.labels: {problem}")))?;
        for (name, buckets) in &settings.buckets {
            definition::check_buckets(buckets)
                .map_err(|problem| Error::config(format!("metrics.buckets.{name:?}: {problem}")))?;
        }
        Ok(())
    }

    pub(crate) fn new(settings: &config::Metrics) -> Arc<Self> {
        Arc::new(Self {
            settings: settings.clone(),
            instruments: ArcSwap::default(),
            metrics: Mutex::default(),
        })
    }

    /// Returns the instrument's number. The same definition gets the same one.
    pub(crate) fn declare(&self, mut definition: Definition) -> Result<u32, String> {
        definition.check()?;
        let mut metrics = self.metrics.lock();
        let earlier =
            (metrics.iter()).position(|one| one.definition.shares_a_name_with(&definition));
        if let Some(earlier) = earlier {
            definition.join(&metrics[earlier].definition)?;
        } else if let (Kind::Histogram(own), Some(set)) = (
            &mut definition.kind,
            self.settings.buckets.get(&definition.name),
        ) {
            own.clone_from(set);
        }
        let mut all = Vec::clone(&self.instruments.load());
        if let Some(number) = all.iter().position(|one| one.definition == definition) {
            return Ok(number as u32);
        }
        if all.len() == MAX_INSTRUMENTS {
            return Err(format!(
                "the host has {MAX_INSTRUMENTS} instruments already"
            ));
        }
        let index = earlier.unwrap_or_else(|| {
            metrics.push(Arc::new(Metric::new(definition.clone(), self.limits())));
            metrics.len() - 1
        });
        let metric = metrics[index].clone();
        all.push(Arc::new(Instrument::new(
            definition,
            &self.settings.labels,
            metric,
        )));
        let number = all.len() as u32 - 1;
        self.instruments.store(Arc::new(all));
        Ok(number)
    }

    fn limits(&self) -> Limits {
        Limits {
            max_series: self.settings.max_series,
            // Keep a series long enough for its last value to be exported.
            min_idle_time: MIN_IDLE_TIME.max(self.settings.interval.0.saturating_mul(3)),
        }
    }

    pub(crate) fn name_of(&self, instrument: u32) -> String {
        self.instruments.load()[instrument as usize]
            .definition
            .name
            .clone()
    }

    /// Takes the trace's measurements. All plugins have run, so the labels are as they are exported.
    /// `values` is scratch space.
    pub(crate) fn record(&self, trace: &mut Trace, values: &mut LabelValues) {
        if trace.measurements.is_empty() {
            return;
        }
        let (instruments, now) = (self.instruments.load(), Instant::now());
        for measurement in &trace.measurements {
            let (span, value) = (trace.span(measurement.span), measurement.value);
            instruments[measurement.instrument as usize].record(span, value, values, now);
        }
        trace.measurements.clear();
    }

    /// It may take a while, and holds no lock while it writes.
    pub(crate) fn write_prometheus_text(&self, page: &mut String) {
        for metric in self.all() {
            prometheus::write(&metric, page);
        }
    }

    fn all(&self) -> Vec<Arc<Metric>> {
        self.metrics.lock().clone()
    }
}
