//! Chrome's JSON trace events, which the Perfetto UI opens. All requests are in one process, and those
//! that overlap are on different lanes.

mod lanes;

use std::cmp::Reverse;
use std::io::Write;
use std::ops::Range;

use latency::{tensor_attributes, to_json};
use serde::Deserialize;
use serde_json::{Map, Value as Json, json};
use spanloom_plugin::{
    Format, Framing, Output, Result, Selection, SpanView, StatusCode, TableView, Trace, export,
};

use crate::lanes::Lanes;

/// Linux process ids are all below this, so it cannot collide with a profile's own processes and threads.
const PROCESS_ID: usize = 1 << 22;
/// PyTorch's profiler counts from the latest multiple of this period (a quarter of a year) in Unix time.
const PYTORCH_EPOCH_NANOS: u64 = 7_889_238 * 1_000_000_000;

static EVERYTHING: Selection = Selection::new(&[], &[""]).every_span().events(&[""]);

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Perfetto {
    clock: Clock,
    /// The Unix time in nanoseconds that is written as 0. Set by the first trace.
    #[serde(skip)]
    zero: Option<u64>,
    #[serde(skip)]
    lanes: Lanes,
}

#[derive(Clone, Copy, Default, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Clock {
    #[default]
    Unix,
    /// The clock of `torch.profiler`'s `export_chrome_trace`.
    Pytorch,
}

/// A span or a phase. Times are microseconds, since a double cannot hold a Unix time more finely.
struct Slice<'a> {
    name: &'a str,
    time: Range<i64>,
    arguments: Map<String, Json>,
    instants: Vec<(String, i64, Map<String, Json>)>,
}

export!(Perfetto: Format);

impl Format for Perfetto {
    fn framing(&self) -> Framing {
        let name = json!({"ph": "M", "name": "process_name", "pid": PROCESS_ID, "args": {"name": "Requests"}});
        Framing::new("{\"traceEvents\":[\n", "", &format!("{name}\n]}}\n"))
    }

    fn format(&mut self, trace: Trace<'_>, out: &mut Output<'_>) -> Result {
        let first_start = trace.unix_nanos(trace.root().start());
        let zero = *self.zero.get_or_insert(match self.clock {
            Clock::Unix => 0,
            Clock::Pytorch => first_start - first_start % PYTORCH_EPOCH_NANOS,
        });
        let micros = |time| (trace.unix_nanos(time) / 1000) as i64 - (zero / 1000) as i64;
        if trace.root().facts().get("output.lost_earlier").is_some() {
            self.lanes = Lanes::default();
        }

        let snapshot = trace.snapshot(&EVERYTHING);
        let mut has_children = vec![false; snapshot.spans().len()];
        for parent in snapshot.spans().filter_map(SpanView::parent_index) {
            has_children[parent as usize] = true;
        }
        let mut slices = Vec::new();
        for span in snapshot.spans() {
            slices.push(slice(span, micros));
            if !has_children[span.index() as usize] {
                slices.extend(phase_slices(span, micros));
            }
        }
        slices[0]
            .arguments
            .insert("trace_id".into(), trace.id().to_string().into());
        slices.sort_by_key(|slice| (slice.time.start, Reverse(slice.time.end)));

        let known_lanes = self.lanes.len();
        let lanes = self
            .lanes
            .place(slices.iter().map(|slice| slice.time.clone()));
        let mut write = |lane: usize, mut event: Json| {
            event["pid"] = PROCESS_ID.into();
            event["tid"] = (PROCESS_ID + 1 + lane).into();
            writeln!(out, "{event},")
        };
        for lane in known_lanes..self.lanes.len() {
            let name = format!("lane {:03}", lane + 1);
            write(
                lane,
                json!({"ph": "M", "name": "thread_name", "args": {"name": name}}),
            )?;
        }
        for (slice, lane) in slices.into_iter().zip(lanes) {
            let Range { start, end } = slice.time;
            write(
                lane,
                json!({"ph": "X", "name": slice.name, "ts": start, "dur": end - start, "args": slice.arguments}),
            )?;
            for (name, time, arguments) in slice.instants {
                write(
                    lane,
                    json!({"ph": "i", "s": "t", "name": name, "ts": time, "args": arguments}),
                )?;
            }
        }
        Ok(())
    }
}

fn slice(span: SpanView<'_>, micros: impl Fn(u64) -> i64) -> Slice<'_> {
    let mut own = arguments(span.attributes());
    if span.status() == StatusCode::Error {
        own.insert("error".into(), span.live().status_message().into());
    }
    let events = (span.events()).map(|event| {
        (
            event.name.into(),
            micros(event.time),
            arguments(event.attributes),
        )
    });
    let tensors = span.live().tensors().into_iter().map(|tensor| {
        let attributes = tensor_attributes(&tensor).into_iter();
        (
            "tensor".into(),
            micros(tensor.time),
            attributes.map(|(key, value)| (key.into(), value)).collect(),
        )
    });
    Slice {
        name: span.name(),
        time: micros(span.start())..micros(span.end().max(span.start())),
        arguments: own,
        instants: events.chain(tensors).map(name_tensor).collect(),
    }
}

/// Names a tensor's marker after the tensor, and flags a NaN in it.
fn name_tensor(
    (name, time, arguments): (String, i64, Map<String, Json>),
) -> (String, i64, Map<String, Json>) {
    let has_nan = arguments.get("tensor.nan_count").and_then(Json::as_u64) > Some(0);
    let name = match arguments.get("tensor.name").and_then(Json::as_str) {
        Some(tensor) if has_nan => format!("NaN in {tensor}"),
        Some(tensor) => format!("tensor {tensor}"),
        None => name,
    };
    (name, time, arguments)
}

fn phase_slices(
    span: SpanView<'_>,
    micros: impl Fn(u64) -> i64,
) -> impl Iterator<Item = Slice<'_>> {
    let mut start = span.start();
    let phases = latency::phases(span.seconds(), |key| span.attributes().double(key));
    phases.into_iter().map(move |phase| {
        let end = start
            .saturating_add((phase.seconds * 1e9) as u64)
            .min(span.end().max(start));
        Slice {
            name: phase.name,
            time: micros(std::mem::replace(&mut start, end))..micros(end),
            arguments: Map::new(),
            instants: Vec::new(),
        }
    })
}

fn arguments(table: TableView<'_>) -> Map<String, Json> {
    table
        .iter()
        .map(|entry| (entry.key.as_str().into(), to_json(entry.value)))
        .collect()
}
