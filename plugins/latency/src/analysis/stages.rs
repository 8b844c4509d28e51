//! Where the slow requests' time went, and whom they waited for.

use std::collections::{BTreeMap, BTreeSet};

use super::Measure;
use super::ranking::{Ranked, median};
use super::sample::{NameId, Names, Observation, Sample};
use crate::phases::{QUEUE, WAIT};

/// A stage is blamed only if it takes at least this many times as long in the slow requests.
const MIN_GROWTH: f32 = 3.0;
/// The stage's growth must also be this share of the extra time, and its growth factor at least twice that of
/// the other stages.
const MIN_SHARE_OF_EXTRA: f32 = 0.6;
/// The most slow requests for which the other requests in flight are examined.
const MAX_WAITERS: usize = 128;
/// The most slow requests from which candidate stages are collected.
const MAX_STAGE_SOURCES: usize = 16;

pub(super) struct GrownStage<'a> {
    pub(super) name: &'a str,
    /// The medians of the slow requests and of the rest.
    pub(super) seconds: [f32; 2],
}

pub(super) fn grown<'a>(
    (slow, rest): (&[Ranked<'_>], &[Ranked<'_>]),
    measure: Measure,
    names: &'a Names,
) -> Option<GrownStage<'a>> {
    let sources = slow.iter().step_by(slow.len().div_ceil(MAX_STAGE_SOURCES));
    let stages = sources
        .flat_map(|one| &one.request.stages)
        .filter(|stage| match measure {
            Measure::FirstToken => stage.is_before_first_token,
            Measure::Duration => true,
            // These measures are not sums of stages.
            Measure::PerToken | Measure::DurationForLength => false,
        });
    let stages: BTreeSet<_> = stages.map(|stage| stage.name).collect();
    let [slow_total, rest_total] = [slow, rest].map(|side| median(side, |one| one.seconds));
    let has_grown = |&(_, [in_slow, in_rest]): &(NameId, [f32; 2])| {
        let others_growth = (slow_total - in_slow) / (rest_total - in_rest).max(0.05 * rest_total);
        in_slow >= MIN_GROWTH.max(2.0 * others_growth) * in_rest
            && in_slow - in_rest >= MIN_SHARE_OF_EXTRA * (slow_total - rest_total)
    };
    let with_times = |name| {
        (
            name,
            [slow, rest].map(|side| median(side, |one| one.request.stage(name))),
        )
    };
    let (name, seconds) = (stages.into_iter().map(with_times).filter(has_grown))
        .max_by(|a, b| a.1[0].total_cmp(&b.1[0]))?;
    Some(GrownStage {
        name: names.get(name).1,
        seconds,
    })
}

pub(super) fn is_waiting(stage: &str) -> bool {
    [WAIT, QUEUE].contains(&stage)
}

/// The seconds before the engine began work on the request, if the engine's times show that.
pub(super) fn waited(request: &Observation, names: &Names) -> Option<f32> {
    let waits = request
        .stages
        .iter()
        .filter(|stage| is_waiting(names.get(stage.name).1));
    waits
        .map(|stage| stage.seconds)
        .reduce(|sum, seconds| sum + seconds)
}

/// The owners of the requests that the model worked on while `slow` waited, each with its share of that work,
/// largest first. Empty if the model worked on no other request.
pub(super) fn served_meanwhile(
    slow: &[Ranked<'_>],
    sample: &Sample,
    names: &Names,
) -> Vec<(Option<NameId>, f64)> {
    let waiters = slow.iter().step_by(slow.len().div_ceil(MAX_WAITERS));
    let waits: Vec<_> = waiters
        .map(|&Ranked { request, .. }| {
            let seconds = waited(request, names)
                .or(request.first_token)
                .unwrap_or(request.duration);
            (request, request.start + f64::from(seconds))
        })
        .collect();
    let slow_ones: BTreeSet<_> = slow
        .iter()
        .map(|one| std::ptr::from_ref(one.request))
        .collect();
    let mut work = BTreeMap::<_, f64>::new();
    for other in &sample.observations {
        let began_after = waited(other, names).or(other.first_token);
        // A slow request with no wait or first-token time was more likely waiting than being served.
        if began_after.is_none() && slow_ones.contains(&std::ptr::from_ref(other)) {
            continue;
        }
        let (from, until) = (
            other.start + f64::from(began_after.unwrap_or(0.0)),
            other.end(),
        );
        let overlaps = (waits.iter())
            .filter(|(waiter, _)| !std::ptr::eq(*waiter, other))
            .map(|(waiter, wait_end)| (until.min(*wait_end) - from.max(waiter.start)).max(0.0));
        *work.entry(other.owner).or_default() += overlaps.sum::<f64>() * f64::from(other.weight);
    }
    let total: f64 = work.values().sum();
    let shares = work.into_iter().filter(|&(_, seconds)| seconds > 0.0);
    let mut shares: Vec<_> = shares
        .map(|(owner, seconds)| (owner, seconds / total))
        .collect();
    shares.sort_by(|a, b| b.1.total_cmp(&a.1));
    shares
}
