//! One of the SDK's instruments, and the way from a span to its labels.

use std::sync::Arc;

use opentelemetry::KeyValue;
use opentelemetry::metrics::{Counter, Histogram, Meter};

use super::definition::{Definition, Kind};
use crate::model::{SpanRef, Value};
use crate::support::text;

/// Clients choose values, and each series keeps its own.
const MAX_VALUE_BYTES: usize = 128;
/// How far up a label is looked for. This keeps a deep trace from taking quadratic time.
const MAX_ANCESTORS: usize = 32;

pub(super) struct Instrument {
    pub(super) definition: Definition,
    aggregation: Aggregation,
    labels: Vec<Label>,
}

enum Aggregation {
    Counter(Counter<f64>),
    Histogram(Histogram<f64>),
}

struct Label {
    key: opentelemetry::Key,
    source: Source,
    fixed: Option<Arc<str>>,
}

#[derive(Clone, Copy)]
enum Source {
    None,
    Span,
    /// The span, or else the nearest one above it that has the attribute.
    Ancestors,
}

impl Instrument {
    /// `common_labels` are those that the settings add to every instrument.
    pub(super) fn new(definition: Definition, common_labels: &[String], meter: &Meter) -> Self {
        let Definition {
            name,
            unit,
            description,
            ..
        } = &definition;
        let aggregation = match &definition.kind {
            Kind::Counter => {
                let builder = meter.f64_counter(name.clone()).with_unit(unit.clone());
                Aggregation::Counter(builder.with_description(description.clone()).build())
            }
            Kind::Histogram(buckets) => {
                let builder = meter.f64_histogram(name.clone()).with_unit(unit.clone());
                let builder = builder.with_description(description.clone());
                Aggregation::Histogram(builder.with_boundaries(buckets.clone()).build())
            }
        };
        let fixed = &definition.fixed_labels;
        let mut keys: Vec<_> = (definition.labels.iter().chain(common_labels))
            .chain(fixed.iter().map(|(key, _)| key))
            .collect();
        // The SDK keeps a second copy of each set of labels that it has to sort.
        keys.sort_unstable();
        keys.dedup();
        let label = |key: &String| Label {
            key: Arc::<str>::from(&**key).into(),
            source: match key {
                _ if definition.labels.contains(key) => Source::Span,
                _ if fixed.iter().any(|(fixed, _)| fixed == key) => Source::None,
                _ => Source::Ancestors,
            },
            fixed: fixed
                .iter()
                .find(|(fixed, _)| fixed == key)
                .map(|(_, value)| (&**value).into()),
        };
        let labels = keys.into_iter().map(label).collect();
        Self {
            definition,
            aggregation,
            labels,
        }
    }

    /// `labels` is scratch space.
    pub(super) fn record(&self, span: SpanRef<'_>, value: f64, labels: &mut Vec<KeyValue>) {
        labels.clear();
        labels.extend(self.labels.iter().filter_map(|label| label.on(span)));
        match &self.aggregation {
            Aggregation::Counter(counter) => counter.add(value, labels),
            Aggregation::Histogram(histogram) => histogram.record(value, labels),
        }
    }
}

impl Label {
    fn on(&self, span: SpanRef<'_>) -> Option<KeyValue> {
        let value_on = |span| value_of(span, self.key.as_str());
        let value = match self.source {
            Source::None => None,
            Source::Span => value_on(span),
            Source::Ancestors => {
                std::iter::successors(Some(span), |one| Some(span.trace().span(one.parent?)))
                    .take(MAX_ANCESTORS)
                    .find_map(value_on)
            }
        };
        let value = value.or_else(|| self.fixed.clone().map(Into::into))?;
        Some(KeyValue::new(self.key.clone(), value))
    }
}

/// Content is never a label.
fn value_of(span: SpanRef<'_>, key: &str) -> Option<opentelemetry::Value> {
    let entry = span.attributes().at(span.attributes().find(key)?);
    match entry.value() {
        _ if entry.is_sensitive() => None,
        // Prometheus takes an empty label for an absent one, and two such series for a conflict.
        Value::Text("") => None,
        Value::Text(text) => Some(text::head(text, MAX_VALUE_BYTES).to_owned().into()),
        // There all values are text, so a number and its digits must be one series.
        Value::Int(number) => Some(number.to_string().into()),
        Value::Bool(boolean) => Some(boolean.to_string().into()),
        _ => None,
    }
}
