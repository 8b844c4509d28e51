//! Writes a model span's attributes, and turns its activities into child spans.

use std::collections::BTreeMap;

use spanloom_plugin::{Batch, Entry, SpanKind, SpanMut, SpanView, TraceMut, key};

/// Pairs of activities that stay events. Any other `X_START` and `X_END` make a span.
const NOT_SPANS: [&str; 6] = [
    "REQUEST",
    "QUEUE",
    "HTTP_RECV",
    "HTTP_SEND",
    "GRPC_WAITREAD",
    "GRPC_SEND",
];

/// A child span to create, and the indices of the events that move to it.
struct Part {
    name: String,
    start: u64,
    end: u64,
    events: Vec<usize>,
}

/// A model's span, and its `compute` span if those activities have been moved there.
#[derive(Clone, Copy)]
pub(crate) struct Activities<'a>(pub(crate) SpanView<'a>, pub(crate) Option<SpanView<'a>>);

impl Activities<'_> {
    /// The seconds from one activity to another, if both exist in that order.
    pub(crate) fn seconds_between(self, from: &str, to: &str) -> Option<f64> {
        let events = || {
            self.0
                .events()
                .chain(self.1.into_iter().flat_map(SpanView::events))
        };
        let time = |name| Some(events().find(|event| event.name == name)?.time);
        Some(time(to)?.checked_sub(time(from)?)? as f64 / 1e9)
    }
}

pub(crate) fn describe(span: SpanView<'_>, parent_number: Option<i64>, batch: &mut Batch<'_>) {
    let index = span.index();
    for (fact, attribute) in [
        (key!("inference.model"), key!("triton.model_name")),
        (key!("inference.version"), key!("triton.model_version")),
        (
            key!("inference.version_name"),
            key!("triton.model_version_name"),
        ),
        (key!("request.number"), key!("triton.trace_id")),
        (key!("inference.request_id"), key!("triton.request_id")),
    ] {
        if let Some(value) = span.facts().get(fact) {
            batch.set_attribute(index, attribute, value);
        }
    }
    batch.set_attribute(
        index,
        key!("triton.trace_parent_id"),
        parent_number.unwrap_or(0),
    );
    set_durations(Activities(span, None), batch);
    batch.set_kind(index, SpanKind::Server);
}

pub(crate) fn set_durations(activities: Activities<'_>, batch: &mut Batch<'_>) {
    // Each duration, and the activities between which it lies.
    for (attribute, from, to) in [
        (
            key!("triton.duration.queue"),
            "QUEUE_START",
            "COMPUTE_START",
        ),
        (
            key!("triton.duration.input"),
            "COMPUTE_START",
            "COMPUTE_INPUT_END",
        ),
        (
            key!("triton.duration.infer"),
            "COMPUTE_INPUT_END",
            "COMPUTE_OUTPUT_START",
        ),
        (
            key!("triton.duration.output"),
            "COMPUTE_OUTPUT_START",
            "COMPUTE_END",
        ),
    ] {
        if let Some(seconds) = activities.seconds_between(from, to) {
            batch.set_attribute(activities.0.index(), attribute, seconds);
        }
    }
}

/// Makes a child span of each pair of activities, and moves their events there.
pub(crate) fn add_activities(trace: TraceMut<'_>, request: SpanView<'_>, batch: &mut Batch<'_>) {
    let span = trace.edit(request.live());
    let events: Vec<_> = request.events().collect();
    let mut parts = parts(&Vec::from_iter(
        events.iter().map(|event| (event.name, event.time)),
    ));
    // Sort outer spans first, so that each span's parent is created before it.
    parts.sort_by_key(|part| (part.start, std::cmp::Reverse(part.end)));
    let (mut around, mut moved) = (Vec::<(u64, SpanMut<'_>)>::new(), Vec::new());
    for part in parts {
        while around.pop_if(|(end, _)| *end < part.end).is_some() {}
        let parent = around.last().map_or(span, |&(_, outer)| outer);
        let child = parent.add_child(&part.name, part.start, part.end);
        batch.set_kind(child.index(), SpanKind::Server);
        for event in part.events.iter().map(|&index| &events[index]) {
            let copy = child.add_event(event.name, event.time);
            for entry in event.attributes.iter() {
                let sensitive = entry.sensitive;
                copy.set_all(&[Entry {
                    sensitive,
                    ..Entry::new(entry.key.as_str(), entry.value)
                }]);
            }
            moved.push(event.index);
        }
        around.push((part.end, child));
    }
    moved.sort_unstable();
    moved
        .into_iter()
        .rev()
        .for_each(|index| span.remove_event(index));
}

/// Pairs each `X_END` with the last open `X_START`. Unpaired events stay on the model's span.
fn parts(events: &[(&str, u64)]) -> Vec<Part> {
    let mut order: Vec<_> = (0..events.len()).collect();
    order.sort_by_key(|&index| events[index].1);
    let (mut open, mut done) = (BTreeMap::<&str, Vec<Part>>::new(), Vec::new());
    for index in order {
        let (name, time) = events[index];
        let (stem, last) = match name {
            "COMPUTE_INPUT_END" | "COMPUTE_OUTPUT_START" => ("COMPUTE", ""),
            _ => name.rsplit_once('_').unwrap_or_default(),
        };
        if stem.is_empty() || NOT_SPANS.contains(&stem) {
            continue;
        }
        let name = if stem == "COMPUTE" { "compute" } else { stem };
        let open = open.entry(name).or_default();
        match (last, open.last_mut()) {
            ("START", _) => open.push(Part {
                name: name.into(),
                start: time,
                end: time,
                events: vec![index],
            }),
            ("", Some(part)) if stem == "COMPUTE" => part.events.push(index),
            ("END", Some(part)) => {
                part.events.push(index);
                part.end = time;
                done.extend(open.pop());
            }
            _ => {}
        }
    }
    done
}
