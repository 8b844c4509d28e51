//! Runs the searches for one model, and puts what they find into sentences.

use spanloom_plugin::text;

use super::contrast::{self, Contrast, Number, Trait};
use super::ranking::{self, MIN_GROUP, Ranked, Scaling, median};
use super::sample::{Names, Sample};
use super::{Cause, Condition, Explanation, Measure, SlowGroup, stages};

const MIN_REQUESTS: usize = 2 * MIN_GROUP;
const MAX_GROUPS_OF_MEASURE: usize = 3;
/// A further group is dropped as a distraction if its excess time is under this share of the first group's.
const MIN_SHARE_OF_FIRST: f64 = 0.05;
/// Waiting is reported even if all requests wait, once it reaches both this length and this share of their
/// time.
const LONG_WAIT_SECONDS: f32 = 0.5;
const LONG_WAIT_SHARE: f32 = 0.8;
/// Slow requests count as waiting behind others if their load was this many times that of the rest.
const MIN_LOAD_GROWTH: f32 = 1.25;
/// An owner with a smaller share of the model's work is not named.
const MIN_OWNER_SHARE: f64 = 0.2;

struct Explainer<'a> {
    sample: &'a Sample,
    names: &'a Names,
    measure: Measure,
    scaling: Scaling,
}

pub(super) fn explain(sample: &Sample, names: &Names) -> Explanation {
    let loads = sample.load.at_starts(&sample.observations);
    let measures = [
        Measure::FirstToken,
        Measure::PerToken,
        Measure::DurationForLength,
        Measure::Duration,
    ];
    let groups = measures.into_iter().flat_map(|measure| {
        let (ranked, scaling) = ranking::rank(sample, &loads, measure);
        Explainer {
            sample,
            names,
            measure,
            scaling,
        }
        .groups(ranked)
    });
    let otherwise = match sample.seen {
        1 => "One request is too few to compare.".into(),
        few if few < MIN_REQUESTS as u64 => format!("{few} requests are too few to compare."),
        many => format!("Nothing stands out among {many} requests."),
    };
    Explanation {
        model: sample.model.clone(),
        requests: sample.seen,
        groups: groups.collect(),
        otherwise,
    }
}

impl Explainer<'_> {
    fn groups(&self, mut ranked: Vec<Ranked<'_>>) -> Vec<SlowGroup> {
        let mut numbers = vec![Number::Load, Number::InputTokens];
        let mut groups = Vec::new();
        let mut first_excess = 0.0;
        while groups.len() < MAX_GROUPS_OF_MEASURE && ranked.len() >= MIN_REQUESTS {
            let is_first = groups.is_empty();
            let contrasts = contrast::strongest(&ranked, &numbers, self.names.len());
            let Some(best) = contrasts.first() else {
                // After a numeric cause such as load, its milder cases remain, and must not be reported
                // again.
                if is_first || numbers.len() == 2 {
                    groups.extend(self.by_stage_alone(&ranked, is_first));
                }
                break;
            };
            let excess = ranking::excess_seconds(&ranked, best.slow);
            if is_first {
                first_excess = excess;
            } else if excess < MIN_SHARE_OF_FIRST * first_excess {
                break;
            }
            groups.push(self.group(&ranked, best.slow, &contrasts, is_first));
            ranked.retain(|one| !best.shared.holds(one));
            numbers.retain(|&number| {
                !(contrasts.iter())
                    .any(|one| matches!(one.shared, Trait::AtLeast(used, _) if used == number))
            });
        }
        groups
    }

    /// Explains slow requests that share no trait by the stage in which they spent the time.
    fn by_stage_alone(&self, ranked: &[Ranked<'_>], is_first: bool) -> Option<SlowGroup> {
        let distinct =
            ranking::distinct_group(ranked).map(|slow| self.group(ranked, slow, &[], is_first));
        (distinct.filter(|group| !group.causes.is_empty()))
            .or_else(|| self.long_waits(ranked).filter(|_| is_first))
    }

    /// Reports long waits on an overloaded model, which may have no fast requests to compare with.
    fn long_waits(&self, ranked: &[Ranked<'_>]) -> Option<SlowGroup> {
        let slow = &ranked[..ranked.len() / 2];
        let total = median(slow, |one| one.seconds);
        let wait = median(slow, |one| {
            stages::waited(one.request, self.names).unwrap_or(0.0)
        });
        let is_sum_of_stages = matches!(self.measure, Measure::FirstToken | Measure::Duration);
        if !is_sum_of_stages || wait < LONG_WAIT_SECONDS.max(LONG_WAIT_SHARE * total) {
            return None;
        }
        let text = format!(
            "In the slower half of the requests, {} took {}, of which {} was spent waiting.",
            self.subject(),
            duration(total),
            duration(wait)
        );
        Some(self.slow_group(slow, text, vec![self.whom_they_waited_for(slow)?]))
    }

    fn group(
        &self,
        ranked: &[Ranked<'_>],
        slow: usize,
        contrasts: &[Contrast],
        is_first: bool,
    ) -> SlowGroup {
        let (slow, rest) = ranked.split_at(slow);
        let stage = stages::grown((slow, rest), self.measure, self.names);
        let is_load =
            |contrast: &Contrast| matches!(contrast.shared, Trait::AtLeast(Number::Load, _));
        let load = |side| median(side, |one| one.load.unwrap_or(0.0));
        // A wait alone does not imply contention: a request may wait on its own limit, whatever the load.
        let has_waited = match &stage {
            Some(stage) => {
                stages::is_waiting(stage.name)
                    && (load(slow) > MIN_LOAD_GROWTH * load(rest) || contrasts.iter().any(is_load))
            }
            None => self.measure != Measure::PerToken && contrasts.iter().any(is_load),
        };

        let mut causes = Vec::new();
        if let Some(stage) = stage {
            let place = match stage.name {
                crate::WAIT => "waiting for the engine to begin",
                crate::phases::QUEUE => "waiting in the queue",
                name => &format!("in {name}"),
            };
            let [in_slow, in_rest] = stage.seconds.map(duration);
            causes.push(Cause {
                text: format!("They spent the extra time {place}: {in_slow}, against {in_rest}."),
                condition: None,
                is_about_others: false,
            });
        }
        causes.extend(contrasts.iter().map(|contrast| self.cause(contrast)));
        causes.extend(
            has_waited
                .then(|| self.whom_they_waited_for(slow))
                .flatten(),
        );

        let requests = if is_first {
            "requests"
        } else {
            "other requests"
        };
        let how_many = if self.sample.is_of_sample || self.sample.stride > 1 {
            let share = ranking::weight(slow) / ranking::weight(ranked);
            format!("about {} of the {requests}", percent(share))
        } else {
            format!("{} of {} {requests}", slow.len(), ranked.len())
        };
        let [in_slow, in_rest] = [slow, rest].map(|side| duration(median(side, |one| one.seconds)));
        let text = format!(
            "In {how_many}, {} was slow: {in_slow}, against {in_rest} in the rest.",
            self.subject()
        );
        self.slow_group(slow, text, causes)
    }

    fn slow_group(&self, slow: &[Ranked<'_>], text: String, causes: Vec<Cause>) -> SlowGroup {
        let least = slow.last().map_or(0.0, |one| one.seconds);
        SlowGroup {
            measure: self.measure,
            at_least: (least * self.scaling.fixed).into(),
            and_per_token: (least * self.scaling.per_token).into(),
            text,
            causes,
        }
    }

    fn subject(&self) -> &'static str {
        match self.measure {
            Measure::FirstToken => "the first token",
            Measure::PerToken => "the time per token",
            Measure::DurationForLength => "the response, for an answer of the usual length,",
            Measure::Duration => "the response",
        }
    }

    fn cause(&self, contrast: &Contrast) -> Cause {
        let (predicate, condition) = match contrast.shared {
            Trait::AtLeast(Number::Load, least) => (
                format!("began with {least} or more others in flight"),
                Condition::InFlight(least.into()),
            ),
            Trait::AtLeast(Number::InputTokens, least) => (
                format!("had a prompt of {least} tokens or more"),
                Condition::InputTokens(least.into()),
            ),
            Trait::CacheMiss => ("missed the prompt cache".into(), Condition::CacheMiss),
            Trait::Attribute(id) => {
                let (key, value) = self.names.get(id);
                (
                    format!("had {key} = {value}"),
                    Condition::Attribute(key.into(), value.into()),
                )
            }
        };
        let [of_slow, of_rest] = contrast.shares.map(percent);
        Cause {
            text: format!("{of_slow} of them {predicate}, against {of_rest} of the rest."),
            condition: Some(condition),
            is_about_others: false,
        }
    }

    fn whom_they_waited_for(&self, slow: &[Ranked<'_>]) -> Option<Cause> {
        let shares = stages::served_meanwhile(slow, self.sample, self.names);
        shares.first()?;
        let owners = shares.iter().filter(|(_, share)| *share >= MIN_OWNER_SHARE);
        let owners: Vec<_> = (owners
            .filter_map(|&(owner, share)| Some((self.names.get(owner?), share))))
        .take(3)
        .collect();
        let named: Vec<_> = (owners.iter())
            .map(|((key, value), share)| format!("{key} = {value} ({})", percent(*share)))
            .collect();
        let whose = if named.is_empty() {
            String::new()
        } else {
            format!(": those of {}", named.join(" and "))
        };
        Some(Cause {
            text: format!("They waited behind other requests{whose}."),
            condition: (owners.first())
                .map(|&((key, value), _)| Condition::Attribute(key.into(), value.into())),
            is_about_others: !owners.is_empty(),
        })
    }
}

fn duration(seconds: f32) -> String {
    text::duration(seconds.into())
}

fn percent(share: f64) -> String {
    match share * 100.0 {
        small @ 0.05..9.95 => format!("{small:.1}%"),
        // Rounding must not turn "nearly all" into "all".
        most @ 99.0..99.999 => format!("{:.0}%", most.floor()),
        other => format!("{:.0}%", other.max(0.0)),
    }
}
