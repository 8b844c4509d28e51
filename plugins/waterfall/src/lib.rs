//! Draws one tree for each request, with time bars, for a terminal.

mod device;
mod diffusion;
mod inference;
mod notes;
mod text;
mod tree;

use std::io::Write;
use std::ops::Range;

use serde::Deserialize;
use spanloom_plugin::{Format, Framing, Output, Result, Span, StatusCode, Trace, export};

use crate::text::{Paint, Style};

const DEFAULT_COLUMNS: u32 = 100;
/// A duration such as `999.9 ms`, with a space before it and two after.
const DURATION_COLUMNS: usize = 11;

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Waterfall {
    /// The width to lay out for, in place of the terminal's.
    columns: Option<u32>,
    /// Whether to list each span's attributes too.
    attributes: bool,
}

export!(Waterfall: Format);

impl Format for Waterfall {
    fn framing(&self) -> Framing {
        Framing::new("", "\n", "")
    }

    fn format(&mut self, trace: Trace<'_>, out: &mut Output<'_>) -> Result {
        let paint = Paint(out.color());
        let columns = self.columns.or(out.columns()).unwrap_or(DEFAULT_COLUMNS);
        let columns = columns.clamp(48, 160) as usize;
        let name_columns = (columns * 2 / 5).min(48);
        let rows = tree::rows(trace);
        let times: Vec<_> = rows
            .iter()
            .map(|row| device::shown_time(row.span))
            .collect();
        let axis = Axis {
            start: rows.iter().map(|row| row.span.start()).min().unwrap_or(0),
            end: times.iter().map(|time| time.end).max().unwrap_or(0),
            columns: columns - name_columns - DURATION_COLUMNS - 1,
        };

        let time = text::utc(trace.unix_nanos(axis.start));
        let heading = format!("{time}  trace {}", trace.id());
        write!(out, "{}", paint.with(Style::Dim, &heading))?;
        if let Some(reason) = trace.partial() {
            let warning = match &*reason {
                "split" => "a part of a long trace".into(),
                reason => format!("partial: {}", text::printable(reason)),
            };
            write!(out, "  {}", paint.with(Style::Warning, &warning))?;
        }
        writeln!(out)?;

        for (row, time) in rows.iter().zip(times) {
            let failed = row.span.status() == StatusCode::Error;
            let room = name_columns.saturating_sub(text::width(&row.branch));
            let step = row
                .span
                .attributes()
                .int("diffusion.step")
                .map_or(String::new(), |step| format!(" {step}"));
            let name = text::fit(&text::printable(&(row.span.name() + &step)), room);
            let style = if failed { Style::Error } else { Style::Bar };
            writeln!(
                out,
                "{}{} {:>8}  {}",
                paint.with(Style::Dim, &row.branch),
                paint.with(Style::Bold, &name),
                text::duration((time.end - time.start) as f64 / 1e9),
                paint.with(style, &axis.bar(row.span, time)),
            )?;
            let room = columns.saturating_sub(text::width(&row.margin) + 1);
            for (style, note) in notes::of(row.span, self.attributes) {
                for line in text::wrap(&text::printable(&note), room) {
                    let margin = paint.with(Style::Dim, &row.margin);
                    writeln!(out, "{margin}{}", paint.with(style, &line))?;
                }
            }
        }
        Ok(())
    }
}

/// Maps a trace's times to columns.
struct Axis {
    start: u64,
    end: u64,
    columns: usize,
}

impl Axis {
    fn column(&self, time: u64) -> usize {
        let whole = self.end.saturating_sub(self.start).max(1);
        let share = time.saturating_sub(self.start) as f64 / whole as f64;
        ((share * self.columns as f64).round() as usize).min(self.columns)
    }

    /// Draws a span's bar in three shades: light for the wait, medium for the prefill, and solid after the
    /// first token.
    fn bar(&self, span: Span<'_>, time: Range<u64>) -> String {
        let start = self.column(time.start).min(self.columns - 1);
        let end = self.column(time.end).max(start + 1);
        let derived = || latency::first_token(span.seconds(), |key| span.attributes().double(key));
        let wait = notes::first_token(span).or_else(derived).unwrap_or(0.0);
        let first = self.column(span.start().saturating_add((wait * 1e9) as u64));
        let first = first.clamp(start, end - 1);
        let prefill = span
            .attributes()
            .double("gen_ai.latency.time_in_model_prefill");
        let work_began = (wait - prefill.unwrap_or(0.0)).max(0.0);
        let working = self.column(span.start().saturating_add((work_began * 1e9) as u64));
        let working = working.clamp(start, first);
        let parts = [
            (" ", start),
            ("░", working - start),
            ("▒", first - working),
            ("█", end - first),
        ];
        parts.map(|(shade, columns)| shade.repeat(columns)).concat()
    }
}

#[cfg(test)]
mod tests {
    use spanloom_plugin::testing::{TestTrace, configure};

    use super::*;

    const MS: u64 = 1_000_000;

    #[test]
    fn draws_a_tree_in_order_of_start() {
        let trace = TestTrace::new("chat m");
        let root = trace.root();
        root.set_fact("llm.request.model", "m");
        root.set_fact("llm.usage.input_tokens", 41);
        root.set_fact("llm.usage.output_tokens", 9);
        root.set_fact("llm.time.first_chunk", 0.5);
        let second = root.add_child("attempt", 250 * MS, 1000 * MS);
        second.add_child(
            "a name that is far too long to fit",
            500 * MS,
            500 * MS + 1500,
        );
        let first = root.add_child("attempt", 0, 250 * MS);
        first.set_status(StatusCode::Error, "HTTP 503");

        let mut waterfall: Waterfall = configure(r#"{"columns":60}"#).unwrap();
        let expected = "\
1970-01-01 00:00:00.000Z  trace 00000000000000000000000000000001
chat m                     1.00 s  ░░░░░░░░░░░░████████████
│  tokens 41 in, 9 out · first token 500.0 ms · 16.0 tok/s
├─ attempt               250.0 ms  ██████
│     error: HTTP 503
└─ attempt               750.0 ms        ██████████████████
   └─ a name that is fa…   1.5 µs              █
";
        assert_eq!(trace.format(&mut waterfall).unwrap(), expected);
    }

    #[test]
    fn draws_a_span_when_the_device_ran_it() {
        let trace = TestTrace::new("request");
        let step = trace.root().add_child("step", 250 * MS, 252 * MS);
        step.set_attribute(device::DELAY, 0.25);
        step.set_attribute(device::TIME, 0.5);

        let mut waterfall: Waterfall = configure(r#"{"columns":60}"#).unwrap();
        let expected = "\
1970-01-01 00:00:00.000Z  trace 00000000000000000000000000000001
request                    1.00 s  ████████████████████████
└─ step                  500.0 ms              ████████████
      device time; 2.0 ms on the host
";
        assert_eq!(trace.format(&mut waterfall).unwrap(), expected);
    }

    #[test]
    fn no_text_of_a_trace_is_a_control_sequence() {
        let hostile = "\x1b[2J\x1b]0;t\x07\u{9b}31m\r\n\u{202e}\u{2028}\x7f";
        let trace = TestTrace::new(hostile);
        trace.set_partial(hostile);
        trace.root().set_fact("llm.request.model", hostile);
        trace.root().set_attribute(hostile, hostile);
        trace.root().set_status(StatusCode::Error, hostile);

        let mut waterfall: Waterfall = configure(r#"{"attributes":true}"#).unwrap();
        let out = trace.format(&mut waterfall).unwrap();
        assert!(out.contains(r"\u{1b}[2J"), "{out}");
        let raw = |c: char| c != '\n' && (c.is_control() || "\u{202e}\u{2028}".contains(c));
        assert!(!out.contains(raw), "{out:?}");
    }
}
