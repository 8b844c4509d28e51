//! Ranks requests by one measure, and finds where to split them into slow and other.

use super::Measure;
use super::sample::{Observation, Sample};

/// Either side of a split has at least this many requests.
pub(super) const MIN_GROUP: usize = 3;
/// The slow requests' median is at least this many times the others'.
const MIN_SLOWDOWN: f32 = 1.5;
/// The minimum slowdown for a group that stands out by its times alone. The tail of a skewed distribution
/// stays below it.
const MIN_DISTINCT_SLOWDOWN: f32 = 3.0;
/// Shorter times are raised to this, so that their logarithm is finite.
const MIN_SECONDS: f32 = 1e-6;
/// An answer is long or short if its length differs from the usual by this factor.
const LENGTH_RATIO: f32 = 1.5;
const SLOW_SHARES: [f64; 5] = [0.01, 0.03, 0.1, 0.25, 0.5];
/// Two groups are distinct if the split explains this much of the variance of the logarithms. A normal
/// distribution gives 0.64, and a uniform one 0.75.
const MIN_SEPARATION: f64 = 0.82;

#[derive(Clone, Copy)]
pub(super) struct Ranked<'a> {
    pub(super) seconds: f32,
    pub(super) load: Option<f32>,
    pub(super) request: &'a Observation,
}

/// A linear model of a response's usual duration, by the length of its answer.
#[derive(Clone, Copy)]
pub(super) struct Scaling {
    /// Both fields are fractions of the duration for the usual length.
    pub(super) fixed: f32,
    pub(super) per_token: f32,
}

/// The requests that this measure applies to, slowest first, and the scaling that their times were divided
/// by.
pub(super) fn rank<'a>(
    sample: &'a Sample,
    loads: &[Option<f32>],
    measure: Measure,
) -> (Vec<Ranked<'a>>, Scaling) {
    let judge = |(request, &load): (&'a Observation, _)| {
        let has_answer = request.output_tokens.is_some_and(|tokens| tokens > 0.0);
        let whole = request.first_token.is_none().then_some(request.duration);
        let seconds = match measure {
            Measure::FirstToken => request.first_token,
            Measure::PerToken => request.per_token,
            Measure::DurationForLength => whole.filter(|_| has_answer),
            Measure::Duration => whole.filter(|_| !has_answer),
        };
        Some(Ranked {
            seconds: seconds?.max(MIN_SECONDS),
            load,
            request,
        })
    };
    let mut ranked: Vec<_> = sample
        .observations
        .iter()
        .zip(loads)
        .filter_map(judge)
        .collect();
    let scaling = (measure == Measure::DurationForLength).then(|| Scaling::fit(&ranked));
    let scaling = scaling.flatten().unwrap_or(Scaling::NONE);
    for one in &mut ranked {
        one.seconds /= scaling.fixed + scaling.per_token * answer_length(one);
    }
    ranked.sort_unstable_by(|a, b| b.seconds.total_cmp(&a.seconds));
    (ranked, scaling)
}

fn answer_length(one: &Ranked<'_>) -> f32 {
    one.request.output_tokens.unwrap_or(0.0)
}

impl Scaling {
    const NONE: Self = Self {
        fixed: 1.0,
        per_token: 0.0,
    };

    /// Fits a line through the medians of the short answers and of the long ones, which is robust to slow
    /// requests. Most answers may have the same length, so short and long are defined by ratio to the median.
    fn fit(requests: &[Ranked<'_>]) -> Option<Self> {
        let usual = median(requests, answer_length);
        let bounds = [
            0.0,
            usual / LENGTH_RATIO,
            usual * LENGTH_RATIO,
            f32::INFINITY,
        ];
        let mut points = bounds.windows(2).filter_map(|bounds| {
            let is_within =
                |one: &&Ranked<'_>| (bounds[0]..bounds[1]).contains(&answer_length(one));
            let part: Vec<_> = requests.iter().filter(is_within).copied().collect();
            (!part.is_empty()).then(|| {
                (
                    median(&part, answer_length),
                    median(&part, |one| one.seconds),
                )
            })
        });
        let ((short, short_time), (long, long_time)) = (points.next()?, points.next_back()?);
        let slope = ((long_time - short_time) / (long - short)).clamp(0.0, long_time / long);
        let fixed = (short_time - slope * short).max(0.0);
        let usual_time = fixed + slope * usual;
        Some(Self {
            fixed: fixed / usual_time,
            per_token: slope / usual_time,
        })
    }
}

/// The weighted median.
pub(super) fn median<'a>(requests: &[Ranked<'a>], value: impl Fn(&Ranked<'a>) -> f32) -> f32 {
    let mut values: Vec<_> = requests
        .iter()
        .map(|one| (value(one), one.request.weight))
        .collect();
    values.sort_unstable_by(|a, b| a.0.total_cmp(&b.0));
    let mut left = weight(requests) / 2.0;
    let middle = values.iter().find(|&&(_, weight)| {
        left -= f64::from(weight);
        left <= 0.0
    });
    middle.map_or(0.0, |&(value, _)| value)
}

pub(super) fn weight(requests: &[Ranked<'_>]) -> f64 {
    requests
        .iter()
        .map(|one| f64::from(one.request.weight))
        .sum()
}

/// The candidate sizes of the slow group, in ascending order.
pub(super) fn splits(ranked: &[Ranked<'_>]) -> Vec<usize> {
    let by_share = SLOW_SHARES.map(|share| (ranked.len() as f64 * share) as usize);
    let natural = [best_separation(ranked).0, outliers(ranked)];
    let mut splits: Vec<_> = (by_share.into_iter().chain(natural))
        .filter_map(|slow| valid_split(ranked, slow))
        .collect();
    splits.sort_unstable();
    splits.dedup();
    splits
}

/// The number of slow requests, if they form a distinct cluster rather than a tail.
pub(super) fn distinct_group(ranked: &[Ranked<'_>]) -> Option<usize> {
    let (slow, separation) = best_separation(ranked);
    let far_out = || Some(outliers(ranked)).filter(|count| count * 200 >= ranked.len());
    let slow = Some(slow)
        .filter(|_| separation >= MIN_SEPARATION)
        .or_else(far_out)?;
    let (slow, rest) = ranked.split_at(valid_split(ranked, slow)?);
    (slowdown(slow, rest) >= MIN_DISTINCT_SLOWDOWN).then_some(slow.len())
}

/// The slow requests' total extra time, compared with the same number of other requests.
pub(super) fn excess_seconds(ranked: &[Ranked<'_>], slow: usize) -> f64 {
    let (slow, rest) = ranked.split_at(slow);
    weight(slow) * f64::from(median(slow, |one| one.seconds) - median(rest, |one| one.seconds))
}

fn slowdown(slow: &[Ranked<'_>], rest: &[Ranked<'_>]) -> f32 {
    median(slow, |one| one.seconds) / median(rest, |one| one.seconds)
}

/// Moves a split past equal values. Returns `None` if either side is too small or the slowdown too slight.
fn valid_split(ranked: &[Ranked<'_>], slow: usize) -> Option<usize> {
    let least = ranked.get(slow.checked_sub(1)?)?.seconds;
    let (slow, rest) = ranked.split_at(ranked.partition_point(|one| one.seconds >= least));
    (slow.len().min(rest.len()) >= MIN_GROUP && slowdown(slow, rest) >= MIN_SLOWDOWN)
        .then_some(slow.len())
}

/// Otsu's method on the logarithms: the number of slow requests, and the share of the variance that it explains.
fn best_separation(ranked: &[Ranked<'_>]) -> (usize, f64) {
    let logs: Vec<f64> = ranked
        .iter()
        .map(|one| f64::from(one.seconds.ln()))
        .collect();
    let count = logs.len() as f64;
    let mean = logs.iter().sum::<f64>() / count;
    let variance = logs.iter().map(|log| (log - mean).powi(2)).sum::<f64>();
    let (mut best, mut excess) = ((0, 0.0), 0.0);
    for slow in 1..logs.len() {
        excess += logs[slow - 1] - mean;
        let explained = excess * excess * count / (slow * (logs.len() - slow)) as f64 / variance;
        if explained > best.1 {
            best = (slow, explained);
        }
    }
    best
}

/// How many lie more than two interquartile ranges above the upper quartile, in logarithms.
fn outliers(ranked: &[Ranked<'_>]) -> usize {
    let quartile = |number: usize| {
        ranked
            .get(ranked.len() * number / 4)
            .map_or(1.0, |one| one.seconds)
    };
    let (upper, lower) = (quartile(1), quartile(3));
    let fence = upper * (upper / lower).powi(2).max(MIN_SLOWDOWN);
    ranked.partition_point(|one| one.seconds > fence)
}
