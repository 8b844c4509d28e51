//! One HTML page with the traces and the findings in it.
//!
//! The document's prefix is the page, built from `page/`. It is followed by one JSON array of the [`Record`]s
//! that `page/src/records.ts` reads. The file is append-only, so a single-valued record, such as a model's
//! findings, is updated by writing it again.

mod budget;
mod dictionary;
mod importance;
mod record;
mod rows;
mod spans;

use std::io::Write;

use latency::{Analysis, Request};
use serde::Deserialize;
use spanloom_plugin::{Format, Framing, Output, Result, Trace, export};

use crate::budget::{Budget, Held};
use crate::dictionary::Dictionary;
use crate::importance::{Importance, Slowest};
use crate::record::{Piece, Record};

#[cfg(target_family = "wasm")]
const PAGE: &str = include_str!("../page/dist/page.html");
/// Tests and lints need no bundle.
#[cfg(not(target_family = "wasm"))]
const PAGE: &str = include_str!("../page/src/page.html");

const DATA_PLACE: &str = "{{data}}";
const CONNECT_PLACE: &str = "{{connect-src}}";
/// A model's findings are rewritten when its request count has grown by more than `1 / REFRESH_DIVISOR`.
const REFRESH_DIVISOR: u64 = 16;

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Report {
    /// The host sets this for the page of its recent traces.
    recent: Option<Recent>,
    #[serde(skip)]
    state: Option<State>,
}

#[derive(Clone, Copy, Deserialize, PartialEq)]
#[serde(rename_all = "lowercase")]
enum Recent {
    Still,
    /// The page polls its own address for newer traces.
    Live,
}

/// The state that depends on what has been written to the file so far.
struct State {
    dictionary: Dictionary,
    budget: Budget,
    slowest: Slowest,
    analysis: Analysis,
    /// For each model, how many requests it had when its findings were last written.
    explained: Vec<u64>,
    /// The number of traces that have a record.
    traces: u64,
    last_start_micros: i64,
    left_out: u64,
    told_left_out: u64,
}

export!(Report: Format);

impl Format for Report {
    fn framing(&self) -> Framing {
        let (before, after) = PAGE.split_once(DATA_PLACE).unwrap_or_default();
        let is_live = self.recent == Some(Recent::Live);
        let before = before.replacen(CONNECT_PLACE, if is_live { "'self'" } else { "'none'" }, 1);
        Framing::new(
            &format!("{before}[\n"),
            record::SEPARATOR,
            &format!("\n]{after}"),
        )
    }

    fn format(&mut self, trace: Trace<'_>, out: &mut Output<'_>) -> Result {
        let mut piece = Piece::default();
        if trace.root().facts().get("output.lost_earlier").is_some() {
            self.state = None;
        }
        let is_file = self.recent.is_none();
        let state = self.state.get_or_insert_with(|| {
            piece.push(&Record::Start);
            State::new(is_file)
        });
        if let Some(traces) = trace
            .root()
            .facts()
            .int("output.forgotten_traces")
            .filter(|_| !is_file)
        {
            piece.push(&Record::Forgotten(traces));
        }
        let requests = latency::requests(trace);
        state.add_trace(trace, &requests, &mut piece);
        let mut due = None;
        for (model, count) in requests
            .iter()
            .filter_map(|request| state.analysis.add(request))
        {
            state
                .explained
                .resize(state.explained.len().max(model + 1), 0);
            if count > state.explained[model] + state.explained[model] / REFRESH_DIVISOR {
                due = Some((model, count));
            }
        }
        // Explain one model per call, to keep calls short. The page of recent traces needs only `finish`.
        if let Some((model, count)) =
            due.filter(|_| is_file && state.budget.has_room_for_findings())
        {
            state.explained[model] = count;
            piece.push(&Record::Findings(state.analysis.explain(model)));
        }
        if state.left_out > state.told_left_out + state.told_left_out / REFRESH_DIVISOR {
            state.tell_left_out(&mut piece);
        }
        state.budget.spend(piece.len());
        Ok(out.write_all(piece.as_bytes())?)
    }

    fn finish(&mut self, out: &mut Output<'_>) -> Result {
        let Some(mut state) = self.state.take() else {
            return Ok(());
        };
        let mut piece = Piece::default();
        (state.analysis.explain_all()).for_each(|found| piece.push(&Record::Findings(found)));
        state.tell_left_out(&mut piece);
        state.budget.spend(piece.len());
        for Held { trace, spans } in state.budget.into_held() {
            piece.push(&Record::Spans(trace, &spans));
        }
        Ok(out.write_all(piece.as_bytes())?)
    }
}

impl State {
    fn new(is_file: bool) -> Self {
        Self {
            dictionary: Dictionary::default(),
            budget: Budget::new(PAGE.len(), is_file),
            slowest: Slowest::default(),
            analysis: Analysis::default(),
            explained: Vec::new(),
            traces: 0,
            last_start_micros: 0,
            left_out: 0,
            told_left_out: 0,
        }
    }

    fn add_trace(&mut self, trace: Trace<'_>, requests: &[Request], piece: &mut Piece) {
        let by_time = self.slowest.judge(requests);
        let importance = Importance::of(
            trace,
            by_time,
            self.budget.may_write_spans(Importance::Failed),
        );
        let origin = trace.unix_nanos(trace.root().start()) / 1000 * 1000;
        let mut spans = (self.budget.may_write_spans(importance))
            .then(|| spans::encode(trace, origin, &mut self.dictionary));
        let is_in_full = (spans.as_ref())
            .is_some_and(|spans| self.budget.take_spans(importance, spans.get().len()));
        let stride = if is_in_full && importance > Importance::Ordinary {
            Some(1)
        } else {
            self.budget.draw_stride()
        };
        let Some(stride) = stride else {
            self.left_out += requests
                .iter()
                .filter(|one| !one.is_repeat && !one.is_enclosing)
                .count() as u64;
            return self.dictionary.write_definitions(piece);
        };

        let priority = (importance, importance::longest(requests));
        if spans.is_none() && self.budget.would_hold(priority) {
            spans = Some(spans::encode(trace, origin, &mut self.dictionary));
        }
        let start_micros = (origin / 1000) as i64;
        let head = rows::Head {
            origin,
            micros_after_last: start_micros - self.last_start_micros,
            stride,
        };
        self.last_start_micros = start_micros;
        let row = rows::encode(trace, requests, head, &mut self.dictionary);
        self.dictionary.write_definitions(piece);
        let before = piece.len();
        piece.push(&Record::Trace(row));
        self.budget.note_rows(requests.len(), piece.len() - before);
        match spans {
            Some(spans) if is_in_full => piece.push(&Record::Spans(self.traces, &spans)),
            Some(spans) => self.budget.hold(
                priority,
                Held {
                    trace: self.traces,
                    spans,
                },
            ),
            None => {}
        }
        self.traces += 1;
    }

    fn tell_left_out(&mut self, piece: &mut Piece) {
        self.told_left_out = self.left_out;
        piece.push(&Record::LeftOut {
            requests: self.left_out,
            models: self.analysis.left_out(),
        });
    }
}
