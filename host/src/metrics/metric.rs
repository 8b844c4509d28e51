//! The series of one metric.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use super::definition::{Definition, Kind};
use super::label::{self, OVERFLOW};
use crate::config::Temporality;
use crate::support::sync::Mutex;

/// While a metric is full, it is searched for idle series this often.
const SWEEP_PERIOD: Duration = Duration::from_secs(10);

/// All series of one metric name. At the series limit, idle series are evicted, and measurements that still
/// do not fit go to an overflow series.
pub(super) struct Metric {
    /// The definition of the metric's first instrument. Later instruments may have other labels.
    pub(super) definition: Definition,
    limits: Limits,
    state: Mutex<State>,
}

#[derive(Clone, Copy)]
pub(super) struct Limits {
    pub(super) max_series: usize,
    pub(super) min_idle_time: Duration,
}

struct State {
    /// The keys of all its instruments' labels, by their numbers.
    label_keys: Vec<Arc<str>>,
    /// By their [`LabelValues`](super::LabelValues), so that a measurement allocates nothing.
    series: HashMap<Arc<str>, Series>,
    /// These do not count against the limit. There is at most one for each instrument.
    overflow_series: HashMap<Arc<str>, Series>,
    last_sweep: Option<Instant>,
}

struct Series {
    last_measured: Instant,
    cumulative: Totals,
    /// Since the last delta was taken, if one ever was.
    delta: Option<Totals>,
}

#[derive(Clone)]
pub(super) struct Totals {
    pub(super) since: SystemTime,
    pub(super) count: u64,
    pub(super) sum: f64,
    pub(super) min: f64,
    pub(super) max: f64,
    /// The count of each bucket alone. The last has no upper bound.
    pub(super) buckets: Box<[u64]>,
}

/// A copy of one series.
pub(super) struct Point {
    /// Keys and values, in the order of the keys.
    pub(super) labels: Vec<(Arc<str>, String)>,
    pub(super) totals: Totals,
}

impl Metric {
    pub(super) fn new(definition: Definition, limits: Limits) -> Self {
        let state = Mutex::new(State {
            label_keys: vec![OVERFLOW.into()],
            series: HashMap::new(),
            overflow_series: HashMap::new(),
            last_sweep: None,
        });
        Self {
            definition,
            limits,
            state,
        }
    }

    /// The upper bounds of its buckets. A counter has none.
    pub(super) fn bounds(&self) -> &[f64] {
        match &self.definition.kind {
            Kind::Counter => &[],
            Kind::Histogram(bounds) => bounds,
        }
    }

    /// A label's number, which is the same for all instruments. That of [`OVERFLOW`] is 0.
    pub(super) fn number_of(&self, key: &str) -> usize {
        let keys = &mut self.state.lock().label_keys;
        keys.iter()
            .position(|known| **known == *key)
            .unwrap_or_else(|| {
                keys.push(key.into());
                keys.len() - 1
            })
    }

    /// Adds a value to the series of `labels`, or to that of `overflow` if there is no room for it.
    pub(super) fn record(&self, labels: &str, overflow: &str, value: f64, now: Instant) {
        let bucket = self.bounds().partition_point(|&bound| bound < value);
        let state = &mut *self.state.lock();
        if let Some(series) = state.series.get_mut(labels) {
            return series.add(value, bucket, now);
        }
        let (table, labels) = if state.make_room(self.limits, now) {
            (&mut state.series, labels)
        } else {
            (&mut state.overflow_series, overflow)
        };
        let series = table.entry(labels.into()).or_insert_with(|| Series {
            last_measured: now,
            cumulative: Totals::new(self.bounds().len() + 1, SystemTime::now()),
            delta: None,
        });
        series.add(value, bucket, now);
    }

    /// Its series, in a stable order. Deltas leave out the series that have not changed, and the
    /// next ones begin at `now`.
    pub(super) fn points(
        &self,
        temporality: Temporality,
        now: SystemTime,
    ) -> impl Iterator<Item = Point> {
        let mut guard = self.state.lock();
        let state = &mut *guard;
        let all = state.series.iter_mut().chain(&mut state.overflow_series);
        let mut copies: Vec<_> = all
            .map(|(labels, series)| (labels.clone(), series.read(temporality, now)))
            .filter(|(_, totals)| totals.count > 0)
            .collect();
        let keys = state.label_keys.clone();
        drop(guard);
        copies.sort_unstable_by(|a, b| a.0.cmp(&b.0));
        copies.into_iter().map(move |(labels, totals)| Point {
            labels: label::pairs(&labels, &keys),
            totals,
        })
    }
}

impl State {
    /// Returns whether another series fits, first evicting idle series if the metric is full.
    fn make_room(&mut self, limits: Limits, now: Instant) -> bool {
        let may_sweep = self
            .last_sweep
            .is_none_or(|last| now - last >= SWEEP_PERIOD);
        if self.series.len() >= limits.max_series && may_sweep {
            self.last_sweep = Some(now);
            (self.series).retain(|_, series| now - series.last_measured < limits.min_idle_time);
        }
        self.series.len() < limits.max_series
    }
}

impl Series {
    fn add(&mut self, value: f64, bucket: usize, now: Instant) {
        self.last_measured = now;
        for totals in std::iter::once(&mut self.cumulative).chain(&mut self.delta) {
            totals.count += 1;
            totals.sum += value;
            totals.min = totals.min.min(value);
            totals.max = totals.max.max(value);
            totals.buckets[bucket] += 1;
        }
    }

    fn read(&mut self, temporality: Temporality, now: SystemTime) -> Totals {
        let delta = match temporality {
            Temporality::Cumulative => None,
            Temporality::Delta => {
                (self.delta).replace(Totals::new(self.cumulative.buckets.len(), now))
            }
        };
        delta.unwrap_or_else(|| self.cumulative.clone())
    }
}

impl Totals {
    fn new(buckets: usize, since: SystemTime) -> Self {
        Self {
            since,
            count: 0,
            sum: 0.0,
            min: f64::INFINITY,
            max: f64::NEG_INFINITY,
            buckets: vec![0; buckets].into(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MINUTE: Duration = Duration::from_secs(60);

    fn histogram() -> Metric {
        let definition = Definition {
            name: "h".into(),
            unit: String::new(),
            description: String::new(),
            kind: Kind::Histogram(vec![1.0, 2.0]),
            labels: Vec::new(),
            fixed_labels: Vec::new(),
        };
        let limits = Limits {
            max_series: 2,
            min_idle_time: 10 * MINUTE,
        };
        Metric::new(definition, limits)
    }

    /// Each series has one label, with the number 0 and a value of one byte.
    fn record(metric: &Metric, label: char, value: f64, time: Instant) {
        metric.record(&format!("\0\x01{label}"), "\0\x01+", value, time);
    }

    fn sums(metric: &Metric, temporality: Temporality) -> String {
        let show = |point: Point| format!("{}{} ", point.labels[0].1, point.totals.sum);
        metric
            .points(temporality, SystemTime::now())
            .map(show)
            .collect()
    }

    #[test]
    fn an_idle_series_gives_its_room_to_a_new_one_and_a_busy_one_stays() {
        let (metric, start) = (histogram(), Instant::now());
        for (minute, label) in [(0, 'a'), (0, 'b'), (9, 'b'), (9, 'c')] {
            record(&metric, label, 1.0, start + minute * MINUTE);
        }
        assert_eq!(sums(&metric, Temporality::Cumulative), "+1 a1 b2 ");
        record(&metric, 'c', 1.0, start + 11 * MINUTE);
        assert_eq!(sums(&metric, Temporality::Cumulative), "+1 b2 c1 ");
    }

    #[test]
    fn deltas_leave_the_totals_alone_and_a_bound_belongs_to_its_bucket() {
        let (metric, now) = (histogram(), Instant::now());
        record(&metric, 'a', 1.0, now);
        record(&metric, 'b', 2.0, now);
        assert_eq!(sums(&metric, Temporality::Delta), "a1 b2 ");
        record(&metric, 'a', 3.0, now);
        assert_eq!(sums(&metric, Temporality::Delta), "a3 ");
        let totals = metric
            .points(Temporality::Cumulative, SystemTime::now())
            .next()
            .unwrap()
            .totals;
        assert_eq!(
            (&*totals.buckets, totals.min, totals.max),
            (&[1, 0, 1][..], 1.0, 3.0)
        );
    }
}
