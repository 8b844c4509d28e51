//! A model's span: its attributes, and the spans that its activities make.

use std::collections::BTreeMap;

use spanloom_plugin::{Entry, SpanKind, SpanMut};

/// Each duration, and the activities between which it lies.
const DURATIONS: [(&str, &str, &str); 4] = [
    ("triton.duration.queue", "QUEUE_START", "COMPUTE_START"),
    (
        "triton.duration.input",
        "COMPUTE_START",
        "COMPUTE_INPUT_END",
    ),
    (
        "triton.duration.infer",
        "COMPUTE_INPUT_END",
        "COMPUTE_OUTPUT_START",
    ),
    (
        "triton.duration.output",
        "COMPUTE_OUTPUT_START",
        "COMPUTE_END",
    ),
];

/// Pairs of activities that stay events. Any other `X_START` and `X_END` make a span.
const NOT_SPANS: [&str; 6] = [
    "REQUEST",
    "QUEUE",
    "HTTP_RECV",
    "HTTP_SEND",
    "GRPC_WAITREAD",
    "GRPC_SEND",
];

/// A span to be, and the indices of the events that move to it.
struct Part {
    name: String,
    start: u64,
    end: u64,
    events: Vec<usize>,
}

pub(crate) fn describe(span: SpanMut<'_>, parent_number: Option<i64>) {
    let (facts, events) = (span.facts(), span.events());
    let mut out: Vec<_> = [
        ("inference.model", "triton.model_name"),
        ("inference.version", "triton.model_version"),
        ("request.number", "triton.trace_id"),
        ("inference.request_id", "triton.request_id"),
    ]
    .into_iter()
    .filter_map(|(fact, key)| Some(Entry::new(key, facts.get(fact)?)))
    .collect();
    out.push(Entry::new(
        "triton.trace_parent_id",
        parent_number.unwrap_or(0),
    ));
    let time = |name| {
        events
            .iter()
            .find(|event| event.name == name)
            .map(|event| event.time)
    };
    for (key, from, to) in DURATIONS {
        let nanos = time(from)
            .zip(time(to))
            .and_then(|(from, to)| to.checked_sub(from));
        out.extend(nanos.map(|nanos| Entry::new(key, nanos as f64 / 1e9)));
    }
    span.attributes().set_all(&out);
    span.set_kind(SpanKind::Server);

    let mut parts = parts(
        &events
            .iter()
            .map(|event| (&*event.name, event.time))
            .collect::<Vec<_>>(),
    );
    // Outer spans first, so that each finds the one that it lies in.
    parts.sort_by_key(|part| (part.start, std::cmp::Reverse(part.end)));
    let (mut around, mut moved) = (Vec::<(u64, SpanMut<'_>)>::new(), Vec::new());
    for part in parts {
        while around.pop_if(|(end, _)| *end < part.end).is_some() {}
        let parent = around.last().map_or(span, |&(_, outer)| outer);
        let child = parent.add_child(&part.name, part.start, part.end);
        child.set_kind(SpanKind::Server);
        for event in part.events.iter().map(|&index| &events[index]) {
            child
                .add_event(&event.name, event.time)
                .set_all(&event.attributes.entries(""));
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

/// Pairs each `X_END` with the last open `X_START`. What has no partner stays where it is.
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
