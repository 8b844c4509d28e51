//! The metrics as OTLP export requests, each of a size that receivers accept.

use std::sync::Arc;
use std::time::{SystemTime, UNIX_EPOCH};

use opentelemetry_proto::tonic::collector::metrics::v1::ExportMetricsServiceRequest;
use opentelemetry_proto::tonic::common::v1::{AnyValue, InstrumentationScope, KeyValue, any_value};
use opentelemetry_proto::tonic::metrics::v1::{self as proto, metric::Data, number_data_point};
use opentelemetry_proto::tonic::resource::v1::Resource;
use opentelemetry_proto::transform::common::tonic::ResourceAttributesWithSchema;
use prost::Message;

use super::Metrics;
use super::definition::Kind;
use super::label::OVERFLOW;
use super::metric::{Metric, Point};
use crate::config::Temporality;
use crate::{codec::otlp, model};

/// A request is closed at this size. Receivers refuse one over 4 MiB, and a point has at most 16 KiB.
const REQUEST_BYTES: usize = 2 << 20;

pub(crate) struct OtlpEncoder {
    metrics: Arc<Metrics>,
    resource: Resource,
}

impl OtlpEncoder {
    pub(crate) fn new(metrics: Arc<Metrics>, resource: &model::Resource) -> Self {
        let attributes = ResourceAttributesWithSchema::from(&otlp::resource_to_sdk(resource))
            .attributes
            .0;
        let resource = Resource {
            attributes,
            ..Resource::default()
        };
        Self { metrics, resource }
    }

    /// The requests of one export, in protobuf. Each point is in exactly one.
    pub(crate) fn requests(&self) -> Vec<Vec<u8>> {
        let temporality = self.metrics.settings.temporality;
        let mut requests = Vec::new();
        let mut parts = Vec::new();
        let mut bytes = 0;
        for metric in self.metrics.all() {
            let now = SystemTime::now();
            let mut points = metric.points(temporality, now).peekable();
            while points.peek().is_some() {
                let mut part = empty_metric(&metric, temporality);
                bytes += part.encoded_len();
                while bytes < REQUEST_BYTES
                    && let Some(point) = points.next()
                {
                    bytes += add_point(&mut part, &metric, point, now);
                }
                parts.push(part);
                if bytes >= REQUEST_BYTES {
                    requests.push(self.request(std::mem::take(&mut parts)));
                    bytes = 0;
                }
            }
        }
        if !parts.is_empty() {
            requests.push(self.request(parts));
        }
        requests
    }

    fn request(&self, metrics: Vec<proto::Metric>) -> Vec<u8> {
        let scope = InstrumentationScope {
            name: env!("CARGO_PKG_NAME").into(),
            ..Default::default()
        };
        let resource_metrics = vec![proto::ResourceMetrics {
            resource: Some(self.resource.clone()),
            scope_metrics: vec![proto::ScopeMetrics {
                scope: Some(scope),
                metrics,
                ..Default::default()
            }],
            ..Default::default()
        }];
        ExportMetricsServiceRequest { resource_metrics }.encode_to_vec()
    }
}

fn empty_metric(Metric { definition, .. }: &Metric, temporality: Temporality) -> proto::Metric {
    let aggregation_temporality = match temporality {
        Temporality::Cumulative => proto::AggregationTemporality::Cumulative.into(),
        Temporality::Delta => proto::AggregationTemporality::Delta.into(),
    };
    let data = match definition.kind {
        Kind::Counter => Data::Sum(proto::Sum {
            data_points: Vec::new(),
            aggregation_temporality,
            is_monotonic: true,
        }),
        Kind::Histogram(_) => Data::Histogram(proto::Histogram {
            data_points: Vec::new(),
            aggregation_temporality,
        }),
    };
    proto::Metric {
        name: definition.name.clone(),
        description: definition.description.clone(),
        unit: definition.unit.clone(),
        data: Some(data),
        ..Default::default()
    }
}

/// Returns the point's encoded size.
fn add_point(
    to: &mut proto::Metric,
    metric: &Metric,
    Point { labels, totals }: Point,
    now: SystemTime,
) -> usize {
    let attributes = labels.into_iter().map(attribute).collect();
    let start_time_unix_nano = unix_nanos(totals.since);
    let time_unix_nano = unix_nanos(now.max(totals.since));
    match &mut to.data {
        Some(Data::Sum(sum)) => push(
            &mut sum.data_points,
            proto::NumberDataPoint {
                attributes,
                start_time_unix_nano,
                time_unix_nano,
                value: Some(number_data_point::Value::AsDouble(totals.sum)),
                ..Default::default()
            },
        ),
        Some(Data::Histogram(histogram)) => push(
            &mut histogram.data_points,
            proto::HistogramDataPoint {
                attributes,
                start_time_unix_nano,
                time_unix_nano,
                count: totals.count,
                sum: Some(totals.sum),
                min: Some(totals.min),
                max: Some(totals.max),
                bucket_counts: totals.buckets.into(),
                explicit_bounds: metric.bounds().into(),
                ..Default::default()
            },
        ),
        _ => 0,
    }
}

fn push<T: Message>(points: &mut Vec<T>, point: T) -> usize {
    let bytes = point.encoded_len();
    points.push(point);
    bytes
}

fn attribute((key, text): (Arc<str>, String)) -> KeyValue {
    let value = match &*key {
        OVERFLOW => any_value::Value::BoolValue(true),
        _ => any_value::Value::StringValue(text),
    };
    KeyValue {
        key: key.to_string(),
        value: Some(AnyValue { value: Some(value) }),
        ..KeyValue::default()
    }
}

fn unix_nanos(time: SystemTime) -> u64 {
    (time.duration_since(UNIX_EPOCH)).map_or(0, |since| since.as_nanos() as u64)
}
