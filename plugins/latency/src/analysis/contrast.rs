//! Finds the trait that best distinguishes slow requests from the rest.

use std::ops::{AddAssign, Sub};

use super::ranking::{self, MIN_GROUP, Ranked};
use super::sample::NameId;

/// The approximate upper bound on the chance of a finding in pure noise.
const FALSE_ALARM_RATE: f64 = 0.01;
/// Neighbouring thresholds of a number give nearly the same test, so they count as at most this many tests.
const TESTS_OF_NUMBER: usize = 30;
/// A trait's share of the slow requests must exceed its share of the rest by at least this much.
const MIN_SHARE_GAP: f64 = 0.25;
const MIN_ODDS_RATIO: f64 = 4.0;
/// Two traits select nearly the same requests if their intersection is this share of their union.
const MIN_OVERLAP: f64 = 0.8;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Trait {
    AtLeast(Number, f32),
    CacheMiss,
    Attribute(NameId),
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Number {
    Load,
    InputTokens,
}

#[derive(Clone, Copy)]
pub(super) struct Contrast {
    pub(super) shared: Trait,
    /// How many of the ranked requests count as slow.
    pub(super) slow: usize,
    /// The weighted shares of the slow requests and of the rest that have the trait.
    pub(super) shares: [f64; 2],
    /// The negative logarithm of the p-value.
    surprise: f64,
}

/// The size of a set of requests: the number seen, which decides significance, and their sampling weight.
#[derive(Clone, Copy, Default)]
struct Count {
    seen: usize,
    weight: f64,
}

struct Search {
    ln_factorials: Vec<f64>,
    all: Count,
    tests: usize,
    found: Vec<Contrast>,
}

impl Number {
    fn of(self, one: &Ranked<'_>) -> Option<f32> {
        match self {
            Self::Load => one.load,
            Self::InputTokens => one.request.input_tokens,
        }
    }
}

impl Trait {
    pub(super) fn holds(self, one: &Ranked<'_>) -> bool {
        match self {
            Self::AtLeast(number, least) => number.of(one).is_some_and(|value| value >= least),
            Self::CacheMiss => one.request.is_cache_miss == Some(true),
            Self::Attribute(id) => one.request.attributes.contains(&id),
        }
    }

    fn picks_same_as(self, other: Self, ranked: &[Ranked<'_>]) -> bool {
        let (mut both, mut either) = (0.0, 0.0);
        for (one, other) in ranked.iter().map(|one| (self.holds(one), other.holds(one))) {
            both += f64::from(one && other);
            either += f64::from(one || other);
        }
        both >= MIN_OVERLAP * either
    }
}

/// The strongest contrast, followed by up to two others that select nearly the same requests. Empty if
/// nothing stands out. `names` is the number of attribute ids.
pub(super) fn strongest(ranked: &[Ranked<'_>], numbers: &[Number], names: usize) -> Vec<Contrast> {
    let mut search = Search::new(ranked);
    let splits = ranking::splits(ranked);
    for &number in numbers {
        search.try_number(number, ranked, &splits);
    }
    search.try_categories(ranked, &splits, names);

    let needed = (search.tests as f64 / FALSE_ALARM_RATE).ln();
    let mut found = search.found;
    found.retain(|contrast| contrast.surprise >= needed);
    // The sort is stable, so a numeric trait comes before an attribute with the same p-value.
    found.sort_by(|a, b| b.surprise.total_cmp(&a.surprise));
    let Some(&best) = found.first() else {
        return found;
    };
    let alike = found
        .into_iter()
        .filter(|other| other.slow == best.slow)
        .take(8);
    alike
        .filter(|other| other.shared.picks_same_as(best.shared, ranked))
        .take(3)
        .collect()
}

impl Search {
    fn new(ranked: &[Ranked<'_>]) -> Self {
        let ln_factorials = (0..=ranked.len()).scan(0.0, |sum, number| {
            *sum += (number.max(1) as f64).ln();
            Some(*sum)
        });
        Self {
            ln_factorials: ln_factorials.collect(),
            all: Count::of_all(ranked),
            tests: 0,
            found: Vec::new(),
        }
    }

    fn try_number(&mut self, number: Number, ranked: &[Ranked<'_>], splits: &[usize]) {
        let with_rank = ranked.iter().enumerate();
        let mut values: Vec<_> = with_rank
            .filter_map(|(rank, one)| Some((number.of(one)?, rank)))
            .collect();
        values.sort_unstable_by(|a, b| b.0.total_cmp(&a.0));
        let runs: Vec<_> = values.chunk_by(|a, b| a.0 == b.0).collect();
        // Skip the smallest value, which would only separate requests that have the number from those that do
        // not.
        let runs = &runs[..runs.len().saturating_sub(1)];
        for &split in splits {
            let slow = Count::of_all(&ranked[..split]);
            let (mut having, mut slow_having) = (Count::default(), Count::default());
            let contrasts = runs.iter().filter_map(|run| {
                for &(_, rank) in *run {
                    having += Count::of(&ranked[rank]);
                    if rank < split {
                        slow_having += Count::of(&ranked[rank]);
                    }
                }
                self.test(Trait::AtLeast(number, run[0].0), slow, having, slow_having)
            });
            let best = contrasts.max_by(|a, b| a.surprise.total_cmp(&b.surprise));
            self.found.extend(best);
            self.tests += runs.len().min(TESTS_OF_NUMBER);
        }
    }

    fn try_categories(&mut self, ranked: &[Ranked<'_>], splits: &[usize], names: usize) {
        // Index 0 counts cache misses, and index `id + 1` counts the attribute with that id.
        let tally = |counts: &mut [Count], requests: &[Ranked<'_>]| {
            for one in requests {
                let attributes = one.request.attributes.iter().map(|&id| usize::from(id) + 1);
                for index in attributes.chain(Trait::CacheMiss.holds(one).then_some(0)) {
                    counts[index] += Count::of(one);
                }
            }
        };
        let mut having = vec![Count::default(); names + 1];
        let mut slow_having = having.clone();
        tally(&mut having, ranked);
        let can_differ = |&index: &usize| (MIN_GROUP..ranked.len()).contains(&having[index].seen);
        let candidates: Vec<_> = (0..having.len()).filter(can_differ).collect();
        let mut tallied = 0;
        for &split in splits {
            tally(&mut slow_having, &ranked[tallied..split]);
            tallied = split;
            let slow = Count::of_all(&ranked[..split]);
            for &index in &candidates {
                let shared = index
                    .checked_sub(1)
                    .map_or(Trait::CacheMiss, |id| Trait::Attribute(id as NameId));
                let contrast = self.test(shared, slow, having[index], slow_having[index]);
                self.found.extend(contrast);
            }
            self.tests += candidates.len();
        }
    }

    /// Returns a contrast if the difference is large. The caller checks its significance.
    fn test(&self, shared: Trait, slow: Count, having: Count, both: Count) -> Option<Contrast> {
        let (rest, rest_having) = (self.all - slow, having - both);
        let (of_slow, of_rest) = (both.weight / slow.weight, rest_having.weight / rest.weight);
        let is_large = of_slow - of_rest >= MIN_SHARE_GAP
            && of_slow * (1.0 - of_rest) >= MIN_ODDS_RATIO * of_rest * (1.0 - of_slow);
        if !is_large || both.seen < MIN_GROUP {
            return None;
        }
        let ln_choose = |from: usize, chosen: usize| {
            self.ln_factorials[from]
                - self.ln_factorials[chosen]
                - self.ln_factorials[from - chosen]
        };
        let ln_this_table = ln_choose(slow.seen, both.seen)
            + ln_choose(rest.seen, rest_having.seen)
            - ln_choose(self.all.seen, having.seen);
        // Each more extreme table is at most this many times as likely as the one before it.
        let decay = (slow.seen - both.seen) as f64 * rest_having.seen as f64
            / ((both.seen + 1) as f64 * (rest.seen - rest_having.seen + 1) as f64);
        (decay < 1.0).then(|| Contrast {
            shared,
            slow: slow.seen,
            shares: [of_slow, of_rest],
            surprise: (1.0 - decay).ln() - ln_this_table,
        })
    }
}

impl Count {
    fn of(one: &Ranked<'_>) -> Self {
        Self {
            seen: 1,
            weight: one.request.weight.into(),
        }
    }

    fn of_all(requests: &[Ranked<'_>]) -> Self {
        Self {
            seen: requests.len(),
            weight: ranking::weight(requests),
        }
    }
}

impl AddAssign for Count {
    fn add_assign(&mut self, other: Self) {
        self.seen += other.seen;
        self.weight += other.weight;
    }
}

impl Sub for Count {
    type Output = Self;

    fn sub(self, other: Self) -> Self {
        Self {
            seen: self.seen - other.seen,
            weight: self.weight - other.weight,
        }
    }
}
