//! A plugin for the tests. It reports what it sees, and misbehaves as the model's name tells it.

mod reader;
mod wasi;

use std::hint::black_box;
use std::io::Write;

use serde::Deserialize;
use spanloom_plugin::{
    Enrich, Entry, Format, Framing, Instrument, Name, Need, Output, Result, Selection, Span,
    SpanKind, StatusCode, Trace, TraceMut, Value, export, log, store,
};

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Probe {
    /// Copied to `probe.label`.
    label: String,
    indexed_files: bool,
    /// Response headers that it says it needs, along with content.
    needs: Vec<String>,
    /// The path of an API to read.
    route: Option<String>,
    /// The request headers that its API declares.
    headers: Vec<String>,
    #[serde(skip)]
    calls: u32,
}

export!(Probe: Enrich, Name, Format, Read);

const HOUR: std::time::Duration = std::time::Duration::from_secs(3600);

static CALLS: Instrument = Instrument::counter("probe.calls", "{call}").labels(&["probe.label"]);
static MISNAMED: Instrument = Instrument::counter("spanloom.calls", "");

fn order(trace: Trace<'_>) -> String {
    trace
        .root()
        .facts()
        .text("llm.request.model")
        .unwrap_or_default()
}

fn seen(trace: Trace<'_>) -> String {
    let mut seen = Vec::new();
    for span in trace.spans() {
        let events = span.events().into_iter().map(|event| event.attributes);
        for table in events.chain([span.facts(), span.attributes()]) {
            seen.extend(
                table
                    .entries("")
                    .iter()
                    .map(|e| format!("{}={:?}", e.key, e.value)),
            );
        }
        for tensor in span.tensors() {
            let data = tensor.read(0, tensor.size.min(16) as u32);
            seen.push(format!(
                "{}={data:?} {:?} {:?}",
                tensor.name,
                tensor.problem,
                tensor.stats()
            ));
        }
        seen.extend(
            span.links()
                .iter()
                .map(|(link, _)| format!("link to {}", link.trace_id)),
        );
        seen.extend([span.status_message(), span.scope().0]);
    }
    seen.join("\n")
}

/// The entries that [`seen`] has, read in one call.
fn seen_in_snapshot(trace: Trace<'_>) -> String {
    static ALL: Selection = Selection::new(&[""], &[""]).events(&[""]);
    let mut seen = Vec::new();
    for span in trace.snapshot(&ALL).spans() {
        let events = span.events().map(|event| event.attributes);
        let tables = events.chain([span.facts(), span.attributes()]);
        let entries = tables.flat_map(|table| table.iter());
        seen.extend(entries.map(|entry| format!("{}={:?}", entry.key.as_str(), entry.value)));
    }
    seen.join("\n")
}

fn recurse(depth: u64) -> u64 {
    if black_box(depth) == u64::MAX {
        0
    } else {
        black_box(recurse(depth + 1)) + 1
    }
}

fn misbehave(order: &str) -> Result {
    match order {
        "refuse" => return Err("as ordered".into()),
        "panic" => panic!("as ordered \x1b[2J"),
        "loop" => while black_box(true) {},
        "recurse" => drop(black_box(recurse(0))),
        "grow" => loop {
            black_box(Vec::<u8>::with_capacity(1 << 20)).leak();
        },
        "flood-stdout" => loop {
            wasi::print("line\n");
        },
        "oversleep" => wasi::sleep(3_600_000),
        "nap-for-ever" => loop {
            wasi::sleep(1);
        },
        "hoard" => wasi::hoard(),
        "flood-log" => (0..5000).for_each(|line| log::warn(format!("line {line}"))),
        _ => {}
    }
    Ok(())
}

impl Enrich for Probe {
    fn needs(&self) -> Vec<Need> {
        let headers = self.needs.iter().cloned().map(Need::ResponseHeader);
        headers.flat_map(|header| [header, Need::Content]).collect()
    }

    fn enrich(&mut self, trace: TraceMut<'_>) -> Result {
        self.calls += 1;
        let (root, order, seen) = (trace.root(), order(*trace), seen(*trace));
        root.set_attribute("probe.calls", self.calls);
        root.set_attribute("probe.label", &*self.label);
        root.measure(&CALLS, 1.0);
        match &*order {
            "remember" => root.set_attribute("probe.is_new", store::insert("key", "value", HOUR)),
            "remember-and-refuse" => {
                store::insert("key", "value", HOUR);
                return Err("as ordered".into());
            }
            "discard" => trace.discard(),
            "discard-and-refuse" => {
                trace.discard();
                return Err("as ordered".into());
            }
            "misname" => root.measure(&MISNAMED, 1.0),
            "report" => {
                root.set_attribute("probe.seen_in_snapshot", seen_in_snapshot(*trace));
                root.set_attribute("probe.seen", seen);
            }
            "wasi" => {
                wasi::print("printed \x1b[2J\n");
                root.set_attribute("probe.seen", wasi::look_around());
            }
            "drop-tensors" => root
                .tensors()
                .iter()
                .for_each(|tensor| root.drop_tensor_data(tensor.index)),
            "flood-edits" => loop {
                root.set_attribute("probe.flood", "x".repeat(1 << 16));
            },
            "bad-index" => root.event_attributes(99).set("key", 1),
            "bad-range" => drop(
                root.tensors()
                    .first()
                    .map(|tensor| tensor.read(tensor.size, 1)),
            ),
            "bad-value" => root.set_attribute("probe.other", Value::Other("}".into())),
            "edit" | "edit-then-fail" => {
                root.set_name("renamed");
                root.set_kind(SpanKind::Consumer);
                root.set_status(StatusCode::Ok, "");
                root.set_attribute("gen_ai.request.model", "replaced");
                root.attributes().remove("gen_ai.operation.name");
                root.attributes()
                    .set_all(&[Entry::sensitive("probe.secret", "hidden")]);
                root.add_event("added", root.start()).set("n", 1);
                root.remove_event(0);
                root.add_child("added", root.start(), root.end())
                    .set_attribute("n", 2);
            }
            _ => {}
        }
        misbehave(&order)
    }
}

impl Name for Probe {
    fn name(&mut self, span: Span<'_>) -> Option<String> {
        let order = order(span.trace());
        assert_ne!(order, "edit-then-fail");
        let model = span.attributes().text("gen_ai.request.model")?;
        (order == "edit").then(|| format!("named after {model}"))
    }
}

impl Format for Probe {
    fn framing(&self) -> Framing {
        Framing::new("[", ",", "]")
    }

    fn indexed_files(&self) -> bool {
        self.indexed_files
    }

    fn format(&mut self, trace: Trace<'_>, out: &mut Output<'_>) -> Result {
        let order = order(trace);
        serde_json::to_writer(&mut *out, &order)?;
        out.flush()?;
        while black_box(&order) == "format-flood" {
            out.write_all(&[b' '; 1 << 16])?;
        }
        misbehave(order.strip_prefix("format-").unwrap_or_default())
    }

    fn finish(&mut self, out: &mut Output<'_>) -> Result {
        Ok(write!(out, "\"end\"")?)
    }
}
