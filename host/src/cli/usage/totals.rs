//! Sums the lines of usage logs, counting duplicates once.

use std::borrow::Cow;
use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::ops::Range;

use jiff::Timestamp;
use rustc_hash::FxHashSet;
use xxhash_rust::xxh3::Xxh3;

use crate::codec::json::view::Object;

/// The keys that are added up, in the order of their columns.
pub(super) const AMOUNTS: [&str; 11] = [
    "input_tokens",
    "output_tokens",
    "cache_read_tokens",
    "cache_write_tokens",
    "total_tokens",
    "audio_seconds",
    "web_searches",
    "cost",
    "estimated_input_tokens",
    "estimated_output_tokens",
    "estimated_cost",
];
const CURRENCY: &str = "currency";
/// Grouping keys derived from a line's time, each with its `strftime` format.
const PERIODS: [(&str, &str); 3] = [("month", "%Y-%m"), ("day", "%F"), ("hour", "%FT%H:00Z")];

pub(super) struct Totals {
    /// The keys to group by. The last is always the currency.
    keys: Vec<String>,
    period: Range<Timestamp>,
    rows: HashMap<Vec<String>, Row>,
    /// The hashes of the lines that have been counted.
    seen: FxHashSet<u128>,
    /// The earliest line of each job, by job id. Every process through which a job is polled logs the job's
    /// usage, but it must count once.
    jobs: HashMap<String, (Timestamp, Vec<String>, Row)>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct Row {
    pub(super) requests: u64,
    /// The sum for each key in `AMOUNTS`, or `None` if no line has that key.
    pub(super) amounts: [Option<f64>; AMOUNTS.len()],
    /// Lines with tokens and no cost.
    unpriced: u64,
    /// Requests to a language model that succeeded, and have no usage.
    unmeasured: u64,
}

pub(super) struct Report {
    pub(super) keys: Vec<String>,
    pub(super) rows: BTreeMap<Vec<String>, Row>,
    /// `None` if the rows have more than one currency.
    pub(super) total: Option<Row>,
    pub(super) absent_keys: Vec<String>,
    /// Lines with tokens and no cost. Zero if no line has a cost.
    pub(super) unpriced: u64,
    pub(super) unmeasured: u64,
}

impl Totals {
    pub(super) fn new(mut keys: Vec<String>, period: Range<Timestamp>) -> Self {
        keys.push(CURRENCY.into());
        Self {
            keys,
            period,
            rows: HashMap::new(),
            seen: FxHashSet::default(),
            jobs: HashMap::new(),
        }
    }

    pub(super) fn add(&mut self, text: &str) -> Result<(), String> {
        if text.is_empty() {
            return Ok(());
        }
        let line = Object::parse(text).ok_or("it is not a whole JSON object")?;
        let time: Timestamp = (line.get("time").string().parse())
            .or(Err("it has no `time`, so it is not from a usage log; `spanloom convert --output usage=FILE` makes one from traces"))?;
        let is_job = line.get("job").exists();
        if !is_job && !self.period.contains(&time) {
            return Ok(());
        }
        let mut row = Row::of(&line)?;
        // Lines from earlier releases have no span id, and a trace may have several lines, so hash the text.
        let identity = match line.get("span_id").text() {
            Some(span) => hash(&[&line.get("trace_id").string(), &span]),
            None => hash(&[text]),
        };
        if !self.seen.insert(identity) {
            return Ok(());
        }
        let values = Vec::from_iter(self.keys.iter().map(|key| value(&line, key, time)));
        if is_job {
            let requests = std::mem::take(&mut row.requests);
            let usage = std::mem::replace(
                &mut row,
                Row {
                    requests,
                    ..Row::default()
                },
            );
            let id = line.get("id").string();
            if self
                .jobs
                .get(&*id)
                .is_none_or(|(earliest, ..)| time < *earliest)
            {
                self.jobs.insert(id.into(), (time, values.clone(), usage));
            }
            if requests == 0 || !self.period.contains(&time) {
                return Ok(());
            }
        }
        self.rows.entry(values).or_default().add(&row);
        Ok(())
    }

    /// Builds the report. It adds a currency column only if the costs are in more than one currency.
    pub(super) fn finish(mut self) -> Report {
        for (time, values, row) in self.jobs.into_values() {
            if self.period.contains(&time) {
                self.rows.entry(values).or_default().add(&row);
            }
        }
        let last = self.keys.len() - 1;
        let priced = self.rows.iter().filter(|(_, row)| row.has_cost());
        let currencies = BTreeSet::from_iter(priced.map(|(values, _)| &values[last])).len();
        let is_absent = |&position: &usize| {
            !self.rows.is_empty() && self.rows.keys().all(|values| values[position].is_empty())
        };
        let absent_keys = (0..last)
            .filter(is_absent)
            .map(|position| self.keys[position].clone())
            .collect();
        if currencies < 2 || self.keys[..last].iter().any(|key| key == CURRENCY) {
            self.keys.pop();
        }
        let mut rows = BTreeMap::<_, Row>::new();
        let mut total = Row::default();
        for (mut values, row) in self.rows {
            values.truncate(self.keys.len());
            rows.entry(values).or_default().add(&row);
            total.add(&row);
        }
        if self.keys.is_empty() {
            rows.entry(Vec::new()).or_default();
        }
        Report {
            keys: self.keys,
            rows,
            absent_keys,
            unpriced: if currencies > 0 { total.unpriced } else { 0 },
            unmeasured: total.unmeasured,
            total: (currencies < 2).then_some(total),
        }
    }
}

impl Row {
    fn of(line: &Object<'_>) -> Result<Self, String> {
        let mut row = Self {
            requests: (line.get("repeat").raw() != Some("true")).into(),
            ..Self::default()
        };
        for (amount, key) in row.amounts.iter_mut().zip(AMOUNTS) {
            if let Some(json) = line.get(key).raw() {
                let number = json
                    .parse()
                    .ok()
                    .filter(|number: &f64| number.is_finite() && *number >= 0.0);
                *amount = Some(
                    number.ok_or_else(|| format!("its `{key}` is not a number of 0 or more"))?,
                );
            }
        }
        let has_amounts = row.amounts.iter().any(Option::is_some);
        let is_served = line.get("operation").exists() && !line.get("error").exists();
        row.unpriced = (!row.has_cost() && has_amounts).into();
        row.unmeasured = (is_served && !has_amounts).into();
        Ok(row)
    }

    fn has_cost(&self) -> bool {
        (self.amounts.iter().zip(AMOUNTS)).any(|(amount, key)| amount.is_some() && is_cost(key))
    }

    fn add(&mut self, other: &Self) {
        self.requests += other.requests;
        self.unpriced += other.unpriced;
        self.unmeasured += other.unmeasured;
        for (sum, amount) in self.amounts.iter_mut().zip(other.amounts) {
            *sum = amount.map(|amount| amount + sum.unwrap_or(0.0)).or(*sum);
        }
    }
}

pub(super) fn is_cost(key: &str) -> bool {
    key.ends_with("cost")
}

fn value(line: &Object<'_>, key: &str, time: Timestamp) -> String {
    let json = line.get(key);
    let of_time = || {
        let (_, format) = PERIODS.iter().find(|(name, _)| *name == key)?;
        Some(time.strftime(format).to_string())
    };
    (json.text().map(Cow::into_owned))
        .or_else(|| json.raw().map(String::from))
        .or_else(of_time)
        .unwrap_or_default()
}

fn hash(parts: &[&str]) -> u128 {
    let mut hasher = Xxh3::new();
    for part in parts {
        hasher.update(part.as_bytes());
        hasher.update(&[0xff]);
    }
    hasher.digest128()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::json;

    use super::*;

    fn totals() -> Totals {
        Totals::new(vec!["team".into()], Timestamp::MIN..Timestamp::MAX)
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn each_request_counts_once_in_any_order_and_for_any_name(
            teams in prop::collection::vec(".{0,6}", 1..20),
            order in prop::collection::vec(any::<prop::sample::Index>(), 0..60),
        ) {
            let mut totals = totals();
            let picked = Vec::from_iter(order.iter().map(|index| index.index(teams.len())));
            for &number in &picked {
                let line = json!({
                    "time": "2026-01-31T08:00:00.000Z", "trace_id": "1", "span_id": number.to_string(),
                    "team": teams[number], "input_tokens": number,
                });
                totals.add(&line.to_string()).unwrap();
            }
            let mut expected = BTreeMap::<_, (u64, f64)>::new();
            for number in BTreeSet::from_iter(picked) {
                let sums = expected.entry(vec![teams[number].clone()]).or_default();
                *sums = (sums.0 + 1, sums.1 + number as f64);
            }
            let found = totals.finish().rows.into_iter().map(|(team, row)| (team, (row.requests, row.amounts[0].unwrap())));
            prop_assert_eq!(BTreeMap::from_iter(found), expected);
        }

        #[test]
        fn a_line_that_is_cut_off_adds_nothing(length in 1..60usize) {
            let line = r#"{"input_tokens":1234,"team":"a","time":"2026-01-31T08:00:00Z"}"#;
            let mut totals = totals();
            prop_assert!(totals.add(&line[..length]).is_err());
            prop_assert!(totals.finish().rows.is_empty());
        }
    }
}
