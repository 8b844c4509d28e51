//! The number of requests in flight. If the source did not record it, it is derived from the requests' times.

use super::sample::{Observation, start_seconds};
use crate::Request;

/// The limit across all models. It bounds the memory, and the duration of a hook call.
const MAX_INTERVALS: usize = 128_000;

pub(super) enum Load {
    /// Derived from the interval of every request to the model, since a sample would give only a rough count.
    Derived(Vec<Interval>),
    /// Taken from each request's own `in_flight`, where present.
    Recorded,
}

pub(super) struct Interval {
    start: f64,
    duration: f32,
    weight: f32,
}

impl Default for Load {
    fn default() -> Self {
        Self::Derived(Vec::new())
    }
}

impl Load {
    /// `total` counts the intervals of all models.
    pub(super) fn add(&mut self, request: &Request, total: &mut usize) {
        let Self::Derived(intervals) = self else {
            return;
        };
        if request.in_flight.is_some() || *total == MAX_INTERVALS {
            *total -= intervals.len();
            *self = Self::Recorded;
            return;
        }
        *total += 1;
        intervals.push(Interval {
            start: start_seconds(request),
            duration: request.duration as f32,
            weight: request.weight.unwrap_or(1.0) as f32,
        });
    }

    /// For each observation, how many others were in flight when it began.
    pub(super) fn at_starts(&self, observations: &[Observation]) -> Vec<Option<f32>> {
        let Self::Derived(intervals) = self else {
            return observations
                .iter()
                .map(|request| request.in_flight)
                .collect();
        };
        let mut starts: Vec<_> = observations.iter().map(|request| request.start).collect();
        starts.sort_unstable_by(f64::total_cmp);
        // First the change in load from each start to the next, which a prefix sum then turns into the load.
        let mut loads = vec![0.0f64; starts.len() + 1];
        for interval in intervals {
            let end = interval.start + f64::from(interval.duration);
            let first = starts.partition_point(|&start| start <= interval.start);
            if starts.get(first).is_some_and(|&start| start < end) {
                loads[first] += f64::from(interval.weight);
                loads[starts.partition_point(|&start| start < end)] -= f64::from(interval.weight);
            }
        }
        for index in 1..loads.len() {
            loads[index] += loads[index - 1];
        }
        let at = |time| {
            loads[starts.partition_point(|&start| start < time)]
                .round()
                .abs() as f32
        };
        observations
            .iter()
            .map(|request| Some(at(request.start)))
            .collect()
    }
}
