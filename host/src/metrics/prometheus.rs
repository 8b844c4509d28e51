//! A metric in Prometheus's text format, under the name that OpenTelemetry's rules give it there.

use std::collections::BTreeMap;
use std::time::SystemTime;

use prometheus::TextEncoder;
use prometheus::proto::{self, MetricFamily, MetricType};

use super::definition::{Definition, Kind};
use super::metric::{Metric, Point};
use crate::config::Temporality;
use crate::support::text;

const TIME_UNITS: [(&str, &str); 7] = [
    ("d", "days"),
    ("h", "hours"),
    ("min", "minutes"),
    ("s", "seconds"),
    ("ms", "milliseconds"),
    ("us", "microseconds"),
    ("ns", "nanoseconds"),
];
const OTHER_UNITS: [(&str, &str); 23] = [
    ("B", "bytes"),
    ("By", "bytes"),
    ("KB", "kilobytes"),
    ("KBy", "kilobytes"),
    ("KiBy", "kibibytes"),
    ("MB", "megabytes"),
    ("MBy", "megabytes"),
    ("MiBy", "mebibytes"),
    ("GB", "gigabytes"),
    ("GBy", "gigabytes"),
    ("GiBy", "gibibytes"),
    ("TB", "terabytes"),
    ("TBy", "terabytes"),
    ("TiBy", "tibibytes"),
    ("m", "meters"),
    ("g", "grams"),
    ("V", "volts"),
    ("A", "amperes"),
    ("J", "joules"),
    ("W", "watts"),
    ("Cel", "celsius"),
    ("Hz", "hertz"),
    ("%", "percent"),
];
/// What follows the slash of a rate.
const PERIODS: [(&str, &str); 7] = [
    ("s", "second"),
    ("m", "minute"),
    ("h", "hour"),
    ("d", "day"),
    ("w", "week"),
    ("mo", "month"),
    ("y", "year"),
];

pub(super) fn write(metric: &Metric, page: &mut String) {
    let points = metric.points(Temporality::Cumulative, SystemTime::now());
    let samples: Vec<_> = points.map(|point| sample(metric, point)).collect();
    if samples.is_empty() {
        return;
    }
    let definition = &metric.definition;
    let mut family = MetricFamily::default();
    family.set_name(name(definition));
    family.set_help(text::for_prometheus(&definition.description).into());
    family.set_field_type(match definition.kind {
        Kind::Counter => MetricType::COUNTER,
        Kind::Histogram(_) => MetricType::HISTOGRAM,
    });
    family.set_metric(samples);
    if let Err(error) = TextEncoder::new().encode_utf8(&[family], page) {
        log::warn!("the metric {} cannot be written: {error}", definition.name);
    }
}

fn sample(metric: &Metric, Point { labels, totals }: Point) -> proto::Metric {
    // Keys that differ only in punctuation become one label, with their values joined.
    let mut values = BTreeMap::<_, Vec<_>>::new();
    for (key, value) in labels {
        values.entry(identifier(&key)).or_default().push(value);
    }
    let pairs = values.into_iter().map(|(key, values)| {
        let mut pair = proto::LabelPair::default();
        pair.set_name(key);
        pair.set_value(values.join(";"));
        pair
    });
    let mut sample = proto::Metric::default();
    sample.set_label(pairs.collect());
    if metric.definition.kind == Kind::Counter {
        let mut counter = proto::Counter::default();
        counter.set_value(totals.sum);
        sample.set_counter(counter);
        return sample;
    }
    let mut so_far = 0;
    let buckets = (metric.bounds().iter().zip(totals.buckets)).map(|(&bound, count)| {
        so_far += count;
        let mut bucket = proto::Bucket::default();
        bucket.set_upper_bound(bound);
        bucket.set_cumulative_count(so_far);
        bucket
    });
    let mut histogram = proto::Histogram::default();
    histogram.set_bucket(buckets.collect());
    histogram.set_sample_count(totals.count);
    histogram.set_sample_sum(totals.sum);
    sample.set_histogram(histogram);
    sample
}

fn identifier(name: &str) -> String {
    name.replace(['.', '-'], "_")
}

fn name(definition: &Definition) -> String {
    let mut parts = vec![identifier(&definition.name)];
    parts.extend(unit_suffix(&definition.unit));
    if definition.kind == Kind::Counter {
        parts.push("total".into());
    }
    parts.join("_")
}

fn unit_suffix(unit: &str) -> Option<String> {
    let find = |table: &[(&str, &'static str)], unit: &str| {
        let (_, word) = table.iter().find(|(symbol, _)| *symbol == unit)?;
        Some(*word)
    };
    match unit.split_once('/') {
        None if unit == "1" => Some("ratio".into()),
        None => Some(find(&TIME_UNITS, unit).or(find(&OTHER_UNITS, unit))?.into()),
        Some((amount, period)) => {
            let amount =
                find(&OTHER_UNITS, amount).map_or(String::new(), |word| format!("{word}_"));
            Some(format!("{amount}per_{}", find(&PERIODS, period)?))
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_unit_becomes_the_suffix_that_dashboards_know() {
        for (unit, suffix) in [
            ("s", Some("seconds")),
            ("By", Some("bytes")),
            ("1", Some("ratio")),
            ("By/s", Some("bytes_per_second")),
            ("{token}/s", Some("per_second")),
            ("{token}", None),
            ("", None),
        ] {
            assert_eq!(unit_suffix(unit).as_deref(), suffix);
        }
    }
}
