//! The notes on a model's request: what it is, its phases and its tensors.

use spanloom_plugin::{Span, Table, Tensor, Value};

use crate::text::{Style, duration};

/// A streaming model may return thousands of tensors.
const MAX_TENSORS: usize = 12;

pub(crate) fn version(span: Span<'_>) -> Option<String> {
    let number = span.attributes().int("triton.model_version");
    let version = (number.map(|number| number.to_string()))
        .or_else(|| span.attributes().text("triton.model_version_name"))?;
    Some(format!("version {version}"))
}

pub(crate) fn request_id(span: Span<'_>) -> Option<String> {
    let id = span.attributes().text("triton.request_id")?;
    Some(format!("request {id}"))
}

pub(crate) fn phases(span: Span<'_>) -> Option<String> {
    let phases: Vec<_> = (span.attributes().entries("triton.duration.").iter())
        .filter_map(|entry| {
            Some(format!(
                "{} {}",
                entry.key.rsplit('.').next()?,
                duration(entry.value.as_double()?)
            ))
        })
        .collect();
    (!phases.is_empty()).then(|| phases.join(" · "))
}

pub(crate) fn first_non_finite(span: Span<'_>) -> Option<String> {
    let list = |key| match span.attributes().get(key) {
        Some(Value::Texts(texts)) => Some(texts.join(" or ")),
        _ => None,
    };
    if let Some(models) = list("triton.first_non_finite.candidates") {
        let types = list("triton.first_non_finite.unread_types").unwrap_or("tensor".into());
        return Some(format!(
            "first NaN or infinity: at {models}, whose {types} data the trace lacks"
        ));
    }
    if let Some(model) = span.attributes().text("triton.first_non_finite.model") {
        let tensor = span.attributes().text("triton.first_non_finite.tensor")?;
        return Some(format!("first NaN or infinity: output {tensor} of {model}"));
    }
    let part = |name| {
        span.attributes()
            .text(&format!("tensor.first_non_finite.{name}"))
    };
    let kind = if part("kind")? == "nan" {
        "NaN"
    } else {
        "infinity"
    };
    let doubt = (span
        .attributes()
        .int("tensor.first_non_finite.unread_before"))
    .map(|count| format!(", or an earlier tensor that was not read ({count})"))
    .unwrap_or_default();
    Some(format!(
        "first {kind}: {} {} of {}{doubt}",
        part("role")?,
        part("tensor")?,
        part("span")?
    ))
}

/// A tensor's summary, whether the tensor was recorded here or came as an OTLP event.
struct Shown {
    title: String,
    /// The minimum, the maximum and the mean.
    range: [Option<f64>; 3],
    nans: u64,
    infinities: u64,
    problem: Option<String>,
}

pub(crate) fn tensors(span: Span<'_>) -> Vec<(Style, String)> {
    let events = span
        .events()
        .into_iter()
        .filter(|event| event.name == "tensor");
    let all: Vec<_> = span
        .tensors()
        .iter()
        .map(recorded)
        .chain(events.map(|e| reported(e.attributes)))
        .collect();
    let more = all.len().checked_sub(MAX_TENSORS).filter(|&more| more > 0);
    let more = more.map(|more| (Style::Dim, format!("and {more} more tensors")));
    all.into_iter()
        .take(MAX_TENSORS)
        .map(note)
        .chain(more)
        .collect()
}

fn title(role: &str, name: &str, dtype: &str, shape: &[i64]) -> String {
    let side = if role.ends_with("input") { "in" } else { "out" };
    format!("{side} {name} {dtype}{shape:?}")
}

fn recorded(tensor: &Tensor<'_>) -> Shown {
    let stats = tensor.stats();
    Shown {
        title: title(&tensor.role, &tensor.name, &tensor.dtype, &tensor.shape),
        range: stats.map_or([None; 3], |stats| [stats.min, stats.max, stats.mean]),
        nans: stats.map_or(0, |stats| stats.nan_count),
        infinities: stats.map_or(0, |stats| stats.infinity_count),
        problem: tensor.problem.clone(),
    }
}

fn reported(event: Table<'_>) -> Shown {
    let [role, name, dtype] = ["tensor.role", "tensor.name", "tensor.dtype"]
        .map(|key| event.text(key).unwrap_or_default());
    let shape = if let Some(Value::Ints(shape)) = event.get("tensor.shape") {
        shape
    } else {
        Vec::new()
    };
    let count = |key| event.int(key).unwrap_or(0).unsigned_abs();
    Shown {
        title: title(&role, &name, &dtype, &shape),
        range: ["tensor.min", "tensor.max", "tensor.mean"].map(|key| event.double(key)),
        nans: count("tensor.nan_count"),
        infinities: count("tensor.infinity_count"),
        problem: event.text("tensor.problem"),
    }
}

fn note(tensor: Shown) -> (Style, String) {
    let mut parts = vec![tensor.title];
    if let [Some(min), Some(max), Some(mean)] = tensor.range.map(|bound| bound.map(number)) {
        parts.push(format!("{min} to {max}, mean {mean}"));
    }
    let counts = [(tensor.nans, "NaN"), (tensor.infinities, "infinite")]
        .into_iter()
        .filter(|(n, _)| *n > 0);
    let faults: Vec<_> = tensor
        .problem
        .into_iter()
        .filter(|problem| problem != "statistics_only")
        .chain(counts.map(|(n, what)| format!("{n} {what}")))
        .collect();
    let style = if faults.is_empty() {
        Style::Dim
    } else {
        Style::Warning
    };
    parts.extend(faults);
    (style, parts.join(" · "))
}

fn number(value: f64) -> String {
    match value.abs() {
        0.0 | 1e-3..1e7 => format!("{value:.4}")
            .trim_end_matches('0')
            .trim_end_matches('.')
            .into(),
        _ => format!("{value:.3e}"),
    }
}
