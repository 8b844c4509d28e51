//! Writes Chrome's JSON trace events, which the Perfetto UI opens: `--output perfetto=trace.json`.
//! Each trace is a process there, and its spans are slices on as few tracks as they fit on.

use std::io::Write;

use serde::Deserialize;
use serde_json::{Value as Json, json};
use spanloom_plugin::{Format, Framing, Output, Result, Span, Table, Trace, Value, export};

#[derive(Deserialize)]
struct Perfetto;

export!(Perfetto: Format);

impl Format for Perfetto {
    fn framing(&self) -> Framing {
        Framing::new("{\"traceEvents\":[\n", ",\n", "\n]}\n")
    }

    fn format(&mut self, trace: Trace<'_>, out: &mut Output<'_>) -> Result {
        // Taken from the id, a number stays apart from those of an earlier instance of this plugin.
        let pid = 1 + trace.id().low % 1_000_000_000;
        // Microseconds since the epoch fit in a double, and their fractions do not.
        let micros = |time| trace.unix_nanos(time) / 1000;
        let name = format!("{} {}", trace.root().name(), trace.id());
        write!(
            out,
            "{}",
            json!({"ph": "M", "name": "process_name", "pid": pid, "args": {"name": name}})
        )?;

        let mut spans: Vec<Span<'_>> = trace.spans().collect();
        spans.sort_by_cached_key(|span| (span.start(), std::cmp::Reverse(span.end())));
        let mut tracks = Tracks::default();
        for span in spans {
            let (start, end) = (
                micros(span.start()),
                micros(span.end()).max(micros(span.start())),
            );
            let tid = pid + tracks.place(start, end) as u64;
            let slice = json!({
                "ph": "X", "name": span.name(), "pid": pid, "tid": tid, "ts": start, "dur": end - start,
                "args": arguments(span.attributes()),
            });
            write!(out, ",\n{slice}")?;
            for event in span.events() {
                let instant = json!({
                    "ph": "i", "s": "t", "name": event.name, "pid": pid, "tid": tid, "ts": micros(event.time),
                    "args": arguments(event.attributes),
                });
                write!(out, ",\n{instant}")?;
            }
        }
        Ok(())
    }
}

/// Slices on one track must nest. For each track, the ends of those that are open.
#[derive(Default)]
struct Tracks(Vec<Vec<u64>>);

impl Tracks {
    /// Slices come in the order of their starts.
    fn place(&mut self, start: u64, end: u64) -> usize {
        for (track, open) in self.0.iter_mut().enumerate() {
            open.retain(|&until| until > start);
            if open.last().is_none_or(|&until| end <= until) {
                open.push(end);
                return track;
            }
        }
        self.0.push(vec![end]);
        self.0.len() - 1
    }
}

fn arguments(table: Table<'_>) -> Json {
    let plain = |value| match value {
        Value::Text(text) | Value::Other(text) => json!(text),
        Value::Boolean(boolean) => json!(boolean),
        Value::Int(number) => json!(number),
        Value::Double(number) => json!(number),
        Value::Bytes(bytes) => json!(format!("{} bytes", bytes.len())),
        Value::Texts(items) => json!(items),
        Value::Booleans(items) => json!(items),
        Value::Ints(items) => json!(items),
        Value::Doubles(items) => json!(items),
    };
    table
        .entries("")
        .into_iter()
        .map(|entry| (entry.key, plain(entry.value)))
        .collect()
}

#[cfg(test)]
mod tests {
    use spanloom_plugin::testing::TestTrace;

    use super::*;

    #[test]
    fn spans_that_overlap_get_tracks_of_their_own() -> Result {
        let trace = TestTrace::new("root");
        for (name, start, end) in [("a", 0, 5000), ("b", 3000, 8000), ("c", 5000, 6000)] {
            trace.root().add_child(name, start, end);
        }
        let document: Json = serde_json::from_str(&trace.format(&mut Perfetto)?)?;
        let slices = document["traceEvents"]
            .as_array()
            .ok_or("no events")?
            .iter()
            .skip(1);
        let slices: Json = slices
            .map(|slice| json!([slice["name"], slice["tid"], slice["ts"], slice["dur"]]))
            .collect();
        assert_eq!(
            slices,
            json!([
                ["root", 2, 0, 1_000_000],
                ["a", 2, 0, 5],
                ["b", 3, 3, 5],
                ["c", 2, 5, 1]
            ])
        );
        Ok(())
    }
}
