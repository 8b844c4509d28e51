//! Where a request's time went.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use spanloom_plugin::{Batch, Entry, SpanView};

use crate::stage::{CLOCK, Stage};

const STAGE_TIME: &str = "diffusion.stage_time.";
/// A model may name its stages freely, so names beyond this many are counted as `other`.
const MAX_STAGES: usize = 64;
/// The parts of a server's `Server-Timing` that do not overlap.
const REPORTED: [&str; 3] = ["pre_denoise", "denoise", "post_denoise"];

pub(crate) fn write(request: SpanView<'_>, stages: &[Stage<'_>], batch: &mut Batch<'_>) {
    let whole = request.end().saturating_sub(request.start());
    let times = if stages.is_empty() {
        reported(request)
    } else {
        exclusive(request, stages)
    };
    let Some(rest) = whole
        .checked_sub(times.values().sum())
        .filter(|_| !times.is_empty())
    else {
        return;
    };
    // Remove stale stage times: an earlier host may have seen fewer of the stages.
    let keys: BTreeSet<_> = times
        .keys()
        .map(|name| format!("{STAGE_TIME}{name}"))
        .collect();
    for old in request.attributes().iter() {
        if old.key.as_str().starts_with(STAGE_TIME) && !keys.contains(old.key.as_str()) {
            batch.remove_attribute(request.index(), old.key);
        }
    }
    let mut out: Vec<_> = keys
        .into_iter()
        .zip(times.values())
        .map(|(key, &nanos)| Entry::new(key, seconds(nanos)))
        .collect();
    out.push(Entry::new("diffusion.unattributed_time", seconds(rest)));
    if stages.iter().any(|stage| stage.has_device_time) {
        out.push(Entry::new(CLOCK, "device"));
    }
    steps(stages, &mut out);
    if let Some(((_, tensor), stage)) = stages
        .iter()
        .filter_map(|stage| Some((stage.nan()?, stage)))
        .min_by_key(|found| found.0.0)
    {
        out.push(Entry::new("diffusion.first_nan.stage", stage.name));
        out.extend(
            stage
                .step
                .map(|step| Entry::new("diffusion.first_nan.step", step)),
        );
        out.push(Entry::new("diffusion.first_nan.tensor", tensor));
    }
    for entry in &out {
        batch.set_attribute(request.index(), &entry.key, &entry.value);
    }
}

fn seconds(nanos: u64) -> f64 {
    nanos as f64 / 1e9
}

fn reported(request: SpanView<'_>) -> BTreeMap<String, u64> {
    let nanos = |name| {
        Some(
            (request
                .facts()
                .double(&format!("image.time.{name}"))?
                .clamp(0.0, 1e9)
                * 1e9)
                .round() as u64,
        )
    };
    REPORTED
        .into_iter()
        .filter_map(|name| Some((name.into(), nanos(name)?)))
        .collect()
}

/// Assigns each moment of the request to one stage: the innermost open one, or on a tie the one that began
/// last. So no time counts twice, however the stages nest or overlap.
fn exclusive(request: SpanView<'_>, stages: &[Stage<'_>]) -> BTreeMap<String, u64> {
    let (first, last) = (request.start(), request.end().max(request.start()));
    let (mut times, mut keys, mut edges) = (BTreeMap::new(), Vec::new(), Vec::new());
    for (index, stage) in stages.iter().enumerate() {
        let key =
            Some(key(stage.name)).filter(|key| times.len() < MAX_STAGES || times.contains_key(key));
        keys.push(key.unwrap_or("other".into()));
        times.insert(keys[index].clone(), 0);
        let Range { start, end } = stage.time;
        let rank = (stage.depth, start, index);
        edges.extend([
            (start.clamp(first, last), false, rank),
            (end.clamp(first, last), true, rank),
        ]);
    }
    edges.sort_unstable();
    let (mut open, mut since) = (BTreeSet::<(u32, u64, usize)>::new(), first);
    for (time, ends, rank) in edges {
        if let Some(total) = open
            .last()
            .and_then(|innermost| times.get_mut(&keys[innermost.2]))
        {
            *total += time - since;
        }
        since = time;
        _ = if ends {
            open.remove(&rank)
        } else {
            open.insert(rank)
        };
    }
    times
}

/// Converts a stage's name to a key segment. Drops a trailing number, which would make a key for each block
/// or tile.
fn key(name: &str) -> String {
    let plain = |c: char| {
        if c.is_ascii_alphanumeric() {
            c.to_ascii_lowercase()
        } else {
            '_'
        }
    };
    let key: String = name.chars().take(64).map(plain).collect();
    match key.trim_end_matches(|c: char| c.is_ascii_digit() || c == '_') {
        "" => "other".into(),
        key => key.into(),
    }
}

fn steps(stages: &[Stage<'_>], out: &mut Vec<Entry>) {
    // Each rank of a parallel model reports the same step, so use the slowest rank's time.
    let mut steps = BTreeMap::new();
    for (step, stage) in stages.iter().filter_map(|stage| Some((stage.step?, stage))) {
        let slowest = steps.entry(step).or_insert(0.0);
        *slowest = stage.seconds().max(*slowest);
    }
    if let Some((&index, &slowest)) = steps.iter().max_by(|a, b| a.1.total_cmp(b.1)) {
        out.extend([
            Entry::new("diffusion.steps.count", steps.len() as i64),
            Entry::new(
                "diffusion.steps.mean_time",
                steps.values().sum::<f64>() / steps.len() as f64,
            ),
            Entry::new("diffusion.steps.max_time", slowest),
            Entry::new("diffusion.steps.slowest", index),
        ]);
    }
}
