//! One table at the end: for each model, version and span name the count, errors, p50, p99 and tokens.
//! Then come the slowest traces, and what slow requests have in common. Its memory is bounded.

mod findings;
mod histogram;

use std::collections::BTreeMap;
use std::io::Write;

use latency::Analysis;
use serde::Deserialize;
use spanloom_plugin::text::{duration, printable};
use spanloom_plugin::{
    Format, Output, Result, Selection, SpanView, StatusCode, Trace, export, key,
};

use crate::histogram::Histogram;

/// Names come from clients, so all names beyond this many share one row.
const MAX_ROWS: usize = 500;
const MAX_NAME_CHARS: usize = 60;
const OTHER: &str = "(other)";

#[derive(Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Summary {
    /// How many of the slowest traces to list.
    slowest: u8,
    #[serde(skip)]
    traces: u64,
    /// The number of traces that were sampled from a larger set.
    #[serde(skip)]
    sampled: u64,
    /// The number of traces that were counted by instances which later failed.
    #[serde(skip)]
    forgotten: i64,
    #[serde(skip)]
    rows: BTreeMap<(String, String), Row>,
    /// Nanoseconds, id and name, the slowest first.
    #[serde(skip)]
    slow: Vec<(u64, String, String)>,
    #[serde(skip)]
    analysis: Analysis,
}

#[derive(Default)]
struct Row {
    times: Histogram,
    errors: u64,
    tokens: [Option<u64>; 2],
}

static SELECTION: Selection = Selection::new(
    &[
        "llm.request.model",
        "llm.usage.",
        "inference.model",
        "inference.version",
        "image.request.model",
        "output.",
        "request.is_repeat",
        "usage.is_repeat",
    ],
    &[
        "gen_ai.request.model",
        "gen_ai.usage.",
        "request.only_listens",
        "spanloom.sampling.reason",
        "tool.inferred",
        "triton.duration.queue",
        "triton.model_name",
        "triton.model_version",
    ],
)
.every_span();

export!(Summary: Format);

impl Default for Summary {
    fn default() -> Self {
        Self {
            slowest: 5,
            traces: 0,
            sampled: 0,
            forgotten: 0,
            rows: BTreeMap::new(),
            slow: Vec::new(),
            analysis: Analysis::default(),
        }
    }
}

impl Format for Summary {
    fn format(&mut self, trace: Trace<'_>, _: &mut Output<'_>) -> Result {
        self.traces += 1;
        let snapshot = trace.snapshot(&SELECTION);
        let root = snapshot.spans().next().ok_or("a trace has no span")?;
        if let Some(forgotten) = root.facts().int("output.forgotten_traces") {
            self.forgotten = forgotten;
        }
        self.sampled += u64::from(root.attributes().get("spanloom.sampling.reason").is_some());
        let mut models: Vec<_> = snapshot.spans().map(versioned_model).collect();
        // The root takes the first model in the trace, and any other span without a model takes its parent's.
        models[0] = models.iter().flatten().next().cloned();
        let (mut start, mut end) = (u64::MAX, 0);
        for span in snapshot.spans() {
            let index = span.index() as usize;
            if let (None, Some(parent)) = (&models[index], span.parent_index()) {
                models[index] = models[parent as usize].clone();
            }
            self.count(span, models[index].as_deref().unwrap_or("-"), tokens(span));
            let is_waited_for = ["tool.inferred", "request.only_listens"]
                .iter()
                .all(|&key| span.attributes().get(key).is_none());
            if is_waited_for {
                (start, end) = (start.min(span.start()), end.max(span.end()));
            }
        }

        for request in latency::requests(trace) {
            self.analysis.add(&request);
        }

        let nanos = end.saturating_sub(start);
        let rank = self.slow.partition_point(|slow| slow.0 >= nanos);
        if rank < self.slowest.into() && start <= end {
            self.slow
                .insert(rank, (nanos, trace.id().to_string(), short(root.name())));
            self.slow.truncate(self.slowest.into());
        }
        Ok(())
    }

    fn finish(&mut self, out: &mut Output<'_>) -> Result {
        let time = |nanos: u64| duration(nanos as f64 / 1e9);
        let heading = [
            "model",
            "span",
            "count",
            "errors",
            "p50",
            "p99",
            "tokens in",
            "tokens out",
        ];
        let mut table = vec![heading.map(String::from)];
        table.extend(self.rows.iter().map(|((model, name), row)| {
            let [input, output] = row
                .tokens
                .map(|sum| sum.map_or("-".into(), |sum| sum.to_string()));
            let [p50, p99] = [0.5, 0.99].map(|share| time(row.times.quantile(share)));
            [
                model.clone(),
                name.clone(),
                row.times.count().to_string(),
                row.errors.to_string(),
                p50,
                p99,
                input,
                output,
            ]
        }));

        writeln!(
            out,
            "{} {}\n",
            self.traces,
            if self.traces == 1 { "trace" } else { "traces" }
        )?;
        if self.sampled > 0 {
            writeln!(
                out,
                "a sample: {} of these were chosen from more requests, so counts and shares are not totals\n",
                self.sampled
            )?;
        }
        if self.forgotten > 0 {
            let count = self.forgotten;
            writeln!(
                out,
                "incomplete: this plugin failed, and lost its totals of {count} earlier traces\n"
            )?;
        }
        let width = |column: usize| {
            table
                .iter()
                .map(|line| line[column].chars().count())
                .max()
                .unwrap_or(0)
        };
        let widths: Vec<_> = (0..heading.len()).map(width).collect();
        for line in &table {
            let cells = line
                .iter()
                .zip(&widths)
                .enumerate()
                .map(|(column, (cell, &width))| match column {
                    0 | 1 => format!("{cell:width$}"),
                    _ => format!("{cell:>width$}"),
                });
            writeln!(out, "{}", cells.collect::<Vec<_>>().join("  "))?;
        }
        if !self.slow.is_empty() {
            writeln!(out, "\nslowest")?;
        }
        for (nanos, id, name) in &self.slow {
            writeln!(out, "{:>9}  {id}  {name}", time(*nanos))?;
        }
        findings::write(&self.analysis, out)
    }
}

impl Summary {
    fn count(&mut self, span: SpanView<'_>, model: &str, tokens: [Option<u64>; 2]) {
        // Compute time has its own span but queue time does not, so add a row for it.
        if let Some(seconds) = span.attributes().double(key!("triton.duration.queue")) {
            self.row(model, "queue").times.add((seconds * 1e9) as u64);
        }
        let is_repeat = is_repeat(span);
        if is_repeat && tokens == [None; 2] {
            return;
        }
        let row = self.row(model, span.name());
        if !is_repeat {
            row.times.add(span.end().saturating_sub(span.start()));
            row.errors += u64::from(span.status() == StatusCode::Error);
        }
        for (sum, tokens) in row.tokens.iter_mut().zip(tokens) {
            if let Some(tokens) = tokens {
                *sum = Some(sum.unwrap_or(0).saturating_add(tokens));
            }
        }
    }

    fn row(&mut self, model: &str, name: &str) -> &mut Row {
        let mut key = (model.to_owned(), short(name));
        if self.rows.len() >= MAX_ROWS && !self.rows.contains_key(&key) {
            key = (OTHER.into(), OTHER.into());
        }
        self.rows.entry(key).or_default()
    }
}

fn is_repeat(span: SpanView<'_>) -> bool {
    span.facts().get(key!("request.is_repeat")).is_some()
}

/// The input and output tokens, unless they are counted on another span.
fn tokens(span: SpanView<'_>) -> [Option<u64>; 2] {
    let counts = span.facts().get(key!("usage.is_repeat")).is_none();
    let keys = [
        (
            key!("llm.usage.input_tokens"),
            key!("gen_ai.usage.input_tokens"),
        ),
        (
            key!("llm.usage.output_tokens"),
            key!("gen_ai.usage.output_tokens"),
        ),
    ];
    keys.map(|(fact, attribute)| {
        let count = (span.attributes().int(attribute)).or_else(|| span.facts().int(fact));
        count.filter(|_| counts)?.try_into().ok()
    })
}

/// The model's name with its version, as in `resnet v2`.
fn versioned_model(span: SpanView<'_>) -> Option<String> {
    let model = short(model(span)?);
    let number = (span.facts().int(key!("inference.version")))
        .or_else(|| span.attributes().int(key!("triton.model_version")));
    let name = (span.facts().text(key!("inference.version_name")))
        .or_else(|| span.attributes().text(key!("triton.model_version_name")));
    Some(match (number, name) {
        (Some(number), _) => format!("{model} v{number}"),
        (None, Some(name)) => format!("{model} {}", short(name)),
        (None, None) => model,
    })
}

fn model(span: SpanView<'_>) -> Option<&str> {
    let fact = [
        "llm.request.model",
        "inference.model",
        "image.request.model",
    ]
    .iter()
    .find_map(|&key| span.facts().text(key));
    fact.or_else(|| {
        ["gen_ai.request.model", "triton.model_name"]
            .iter()
            .find_map(|&key| span.attributes().text(key))
    })
}

fn short(name: &str) -> String {
    printable(name, MAX_NAME_CHARS)
}

#[cfg(test)]
mod tests {
    use spanloom_plugin::testing::TestTrace;

    use super::*;

    #[test]
    fn one_row_for_each_model_and_name() {
        let trace = TestTrace::new("chat m");
        trace.root().set_fact("llm.request.model", "m");
        trace.root().set_fact("llm.usage.input_tokens", 41);
        trace
            .root()
            .add_child("attempt", 0, 2_000_000)
            .set_status(StatusCode::Error, "");
        trace.root().add_child("attempt", 0, 700_000_000);
        let expected = "\
1 trace

model  span     count  errors     p50       p99  tokens in  tokens out
m      attempt      2       1  2.0 ms  700.0 ms          -           -
m      chat m       1       0  1.00 s    1.00 s         41           -

slowest
   1.00 s  00000000000000000000000000000001  chat m

why were requests slow?
m: One request is too few to compare.
";
        assert_eq!(trace.format(&mut Summary::default()).unwrap(), expected);
    }

    #[test]
    fn versions_have_their_own_rows_and_queueing_has_one() {
        let trace = TestTrace::new("InferRequest");
        for (version, queue) in [(1, 0.002), (2, 0.25)] {
            let model = trace.root().add_child("m", 0, 500_000_000);
            model.set_fact("inference.model", "m");
            model.set_fact("inference.version", version);
            model.attributes().set("triton.duration.queue", queue);
            model.add_child("compute", 0, 100_000_000);
        }
        let table = trace.format(&mut Summary::default()).unwrap();
        let rows = table.lines().filter(|line| line.starts_with("m v2"));
        let rows: Vec<_> = rows
            .map(|line| Vec::from_iter(line.split_whitespace())[2..6].join(" "))
            .collect();
        assert_eq!(
            rows,
            ["compute 1 0 100.0", "m 1 0 500.0", "queue 1 0 250.0"]
        );
    }

    #[test]
    fn any_number_of_names_makes_a_bounded_table() {
        let trace = TestTrace::new("root");
        (0..2000).for_each(|number| _ = trace.root().add_child(&format!("span {number}"), 0, 1));
        let mut summary = Summary::default();
        trace.format(&mut summary).unwrap();
        assert_eq!(summary.rows.len(), MAX_ROWS + 1);
        assert_eq!(
            summary
                .rows
                .values()
                .map(|row| row.times.count())
                .sum::<u64>(),
            2001
        );
    }
}
