//! One way to measure a metric: which attributes of a span become its labels.

use std::sync::Arc;
use std::time::Instant;

use super::definition::Definition;
use super::label::{Label, LabelValues};
use super::metric::Metric;
use crate::model::SpanRef;

pub(super) struct Instrument {
    pub(super) definition: Definition,
    /// Instruments of one name share this.
    metric: Arc<Metric>,
    labels: Vec<Label>,
    /// The labels of the series used once the series limit is reached. Fixed labels are kept, so that input
    /// tokens are not added to output tokens.
    overflow: LabelValues,
}

impl Instrument {
    /// `common_labels` are those that the settings add to every instrument.
    pub(super) fn new(
        definition: Definition,
        common_labels: &[String],
        metric: Arc<Metric>,
    ) -> Self {
        let labels = Label::all(&definition, common_labels, |key| metric.number_of(key));
        Self {
            overflow: LabelValues::of_overflow(&labels),
            labels,
            definition,
            metric,
        }
    }

    /// `values` is scratch space.
    pub(super) fn record(
        &self,
        span: SpanRef<'_>,
        value: f64,
        values: &mut LabelValues,
        now: Instant,
    ) {
        values.read(&self.labels, span);
        (self.metric).record(values.as_str(), self.overflow.as_str(), value, now);
    }
}
