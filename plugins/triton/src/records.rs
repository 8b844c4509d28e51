//! A trace as the records of Triton's trace file.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::io::Write;

use spanloom_plugin::{Output, Result, Selection, Snapshot, SpanView, Tensor, Trace, ValueRef};

use crate::ids::Ids;
use crate::{data, is_request, parent_numbers};

static SELECTION: Selection = Selection::new(
    &[
        "inference.",
        "request.number",
        "sampling.timestamps",
        "http.time.",
        "image.request.model",
        "llm.request.model",
        "llm.response.id",
        "llm.time.",
    ],
    &["triton.", "gen_ai.request.model", "gen_ai.response.id"],
)
.every_span()
.events(&[]);

/// Triton's number for "no version was named". Its tools need the key.
const NO_VERSION: i64 = -1;

/// One request, which Triton gives one id, and the spans whose records are written under that id.
struct Request<'a> {
    span: SpanView<'a>,
    /// The position of the parent request.
    caller: Option<usize>,
    members: Vec<SpanView<'a>>,
}

enum Record<'a> {
    Timestamp(Cow<'a, str>),
    Tensor(Tensor<'a>),
}

pub(crate) fn write(trace: Trace<'_>, ids: &mut Ids, out: &mut Output<'_>) -> Result {
    let snapshot = trace.snapshot(&SELECTION);
    let root = snapshot.spans().next().ok_or("a trace has no span")?;
    let timestamps = root.facts().boolean("sampling.timestamps") != Some(false);
    let parents = parent_numbers(&snapshot);
    let mut comma = "";
    let mut taken = Vec::new();
    for request in requests(&snapshot, root) {
        let id =
            known(request.span, "triton.trace_id", "request.number").and_then(|id| id.as_int());
        let id = ids.take(id);
        taken.push(id);
        let parent = (request.span.attributes().int("triton.trace_parent_id"))
            .or(parents[request.span.position()])
            .filter(|&parent| parent > 0)
            .map(|parent| request.caller.map_or(parent, |caller| taken[caller]));
        let mut begin = |out: &mut Output<'_>| {
            write!(out, "{}{{\"id\":{id},", std::mem::replace(&mut comma, ","))
        };
        if let Some(model) = model(request.span).filter(|_| timestamps) {
            begin(out)?;
            header(request.span, model, parent, out)?;
        }
        for (ns, record) in records(&request) {
            match record {
                Record::Timestamp(name) if timestamps => {
                    begin(out)?;
                    write!(
                        out,
                        "\"timestamps\":[{{\"name\":{},\"ns\":{ns}}}]}}",
                        quoted(&name)
                    )?;
                }
                Record::Timestamp(_) => {}
                Record::Tensor(tensor) => {
                    begin(out)?;
                    self::tensor(&tensor, out)?;
                }
            }
        }
    }
    Ok(())
}

/// The attribute, or else the fact. Spans from Triton's own OTLP export have attributes but no facts.
fn known<'a>(span: SpanView<'a>, attribute: &str, fact: &str) -> Option<ValueRef<'a>> {
    (span.attributes().get(attribute)).or_else(|| span.facts().get(fact))
}

fn is_triton(span: SpanView<'_>) -> bool {
    is_request(span) || span.attributes().get("triton.model_name").is_some()
}

/// Groups spans by request. Each belongs to the nearest request above it, and front-end spans to the first
/// request. A trace with no Triton request, such as an LLM's, is one request.
fn requests<'a>(snapshot: &'a Snapshot<'_>, root: SpanView<'a>) -> Vec<Request<'a>> {
    let (mut requests, mut owners, mut front_end) = (Vec::new(), BTreeMap::new(), Vec::new());
    for span in snapshot.spans() {
        let above = span
            .parent_index()
            .and_then(|parent| owners.get(&parent).copied());
        let owner = match is_triton(span) {
            true => {
                requests.push(Request {
                    span,
                    caller: above,
                    members: Vec::new(),
                });
                Some(requests.len() - 1)
            }
            false => above,
        };
        match owner {
            Some(owner) => {
                owners.insert(span.index(), owner);
                requests[owner].members.push(span);
            }
            None => front_end.push(span),
        }
    }
    match requests.first_mut() {
        Some(first) => drop(first.members.splice(..0, front_end)),
        None => requests.push(Request {
            span: root,
            caller: None,
            members: front_end,
        }),
    }
    requests
}

fn model(span: SpanView<'_>) -> Option<&str> {
    let named = known(span, "triton.model_name", "inference.model")
        .or_else(|| known(span, "gen_ai.request.model", "llm.request.model"))
        .or_else(|| span.facts().get("image.request.model"));
    match named {
        Some(ValueRef::Text(model)) => Some(model),
        _ => (!is_triton(span)).then(|| span.name()),
    }
}

fn header(span: SpanView<'_>, model: &str, parent: Option<i64>, out: &mut Output<'_>) -> Result {
    let version = known(span, "triton.model_version", "inference.version").and_then(|v| v.as_int());
    write!(
        out,
        "\"model_name\":{},\"model_version\":{}",
        quoted(model),
        version.unwrap_or(NO_VERSION)
    )?;
    let id = known(span, "triton.request_id", "inference.request_id")
        .or_else(|| known(span, "gen_ai.response.id", "llm.response.id"));
    if let Some(id) = id.and_then(ValueRef::as_text).filter(|id| !id.is_empty()) {
        write!(out, ",\"request_id\":{}", quoted(id))?;
    }
    if let Some(parent) = parent {
        write!(out, ",\"parent_id\":{parent}")?;
    }
    Ok(write!(out, "}}")?)
}

/// The request's records, in time order.
fn records<'a>(request: &Request<'a>) -> Vec<(u64, Record<'a>)> {
    let mut records = Vec::new();
    for &span in &request.members {
        let mut events: Vec<_> = span
            .events()
            .map(|event| (Cow::from(event.name), event.time))
            .collect();
        events.retain(|(name, _)| name != "exception" && name != "tensor");
        let own = span.index() == request.span.index();
        if own && !is_triton(span) {
            events.extend(request_times(span));
        } else if !own
            && span.parent_index().is_some()
            && !events.iter().any(|(name, _)| name.ends_with("_START"))
        {
            // Write a span as a pair of timestamps, the reverse of turning a custom activity into a span.
            let name = span.name();
            events.extend([
                (format!("{name}_START").into(), span.start()),
                (format!("{name}_END").into(), span.end()),
            ]);
        }
        records.extend(
            events
                .into_iter()
                .map(|(name, ns)| (ns, Record::Timestamp(name))),
        );
        records.extend(
            span.live()
                .tensors()
                .into_iter()
                .map(|tensor| (tensor.time, Record::Tensor(tensor))),
        );
    }
    records.sort_by_key(|&(ns, _)| ns);
    records
}

/// Timestamps derived from the span and its facts, for a request that recorded no activities.
fn request_times(span: SpanView<'_>) -> Vec<(Cow<'static, str>, u64)> {
    let facts = span.facts();
    let instant = |key: &str| u64::try_from(facts.int(key)?).ok();
    let mut times = vec![("REQUEST_START", span.start()), ("REQUEST_END", span.end())];
    // Triton's `trace_summary.py` wants all four of these, or none.
    if let Some((received, responded)) =
        instant("http.time.received").zip(instant("http.time.answered"))
    {
        times.insert(0, ("HTTP_RECV_START", span.start()));
        times.extend([
            ("HTTP_RECV_END", received),
            ("HTTP_SEND_START", responded),
            ("HTTP_SEND_END", span.end()),
        ]);
    }
    if let Some(seconds) = facts
        .double("llm.time.first_chunk")
        .or_else(|| facts.double("llm.time.first_token"))
    {
        times.push((
            "FIRST_TOKEN",
            span.start().saturating_add((seconds * 1e9) as u64),
        ));
    }
    times
        .into_iter()
        .map(|(name, ns)| (name.into(), ns))
        .collect()
}

fn tensor(tensor: &Tensor<'_>, out: &mut Output<'_>) -> Result {
    let activity = quoted(&format!("TENSOR_{}", tensor.role.to_ascii_uppercase()));
    write!(
        out,
        "\"activity\":{activity},\"tensor\":{{\"name\":{},\"data\":\"",
        quoted(&tensor.name)
    )?;
    let encoding = data::write(tensor, out)?;
    let shape: Vec<_> = tensor.shape.iter().map(i64::to_string).collect();
    write!(
        out,
        "\",\"shape\":\"{}\",\"dtype\":{}",
        shape.join(","),
        quoted(&tensor.dtype)
    )?;
    for (key, value) in [
        ("encoding", encoding),
        ("problem", tensor.problem.as_deref()),
    ] {
        if let Some(value) = value {
            write!(out, ",\"{key}\":{}", quoted(value))?;
        }
    }
    Ok(write!(out, "}}}}")?)
}

pub(crate) fn quoted(text: &str) -> String {
    serde_json::to_string(text).unwrap_or_default()
}
