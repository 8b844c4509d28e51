//! The notes on a model's request: its phases and its tensors.

use spanloom_plugin::{Span, Tensor};

use crate::text::{Style, duration};

/// A streaming model may answer with thousands.
const MAX_TENSORS: usize = 12;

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
    let model = span.attributes().text("triton.first_non_finite.model")?;
    let tensor = span.attributes().text("triton.first_non_finite.tensor")?;
    Some(format!("first NaN or infinity: output {tensor} of {model}"))
}

pub(crate) fn tensors(span: Span<'_>) -> Vec<(Style, String)> {
    let tensors = span.tensors();
    let mut notes: Vec<_> = tensors.iter().take(MAX_TENSORS).map(tensor).collect();
    if tensors.len() > MAX_TENSORS {
        notes.push((
            Style::Dim,
            format!("and {} more tensors", tensors.len() - MAX_TENSORS),
        ));
    }
    notes
}

fn tensor(tensor: &Tensor<'_>) -> (Style, String) {
    let side = if tensor.role == "backend_output" {
        "out"
    } else {
        "in"
    };
    let mut parts = vec![format!(
        "{side} {} {}{:?}",
        tensor.name, tensor.dtype, tensor.shape
    )];
    let mut faults = Vec::from_iter(tensor.problem.clone());
    if let Some(stats) = tensor.stats() {
        if let (Some(min), Some(max), Some(mean)) = (stats.min, stats.max, stats.mean) {
            parts.push(format!(
                "{} to {}, mean {}",
                number(min),
                number(max),
                number(mean)
            ));
        }
        let counts = [(stats.nan_count, "NaN"), (stats.infinity_count, "infinite")];
        faults.extend(
            counts
                .iter()
                .filter(|(n, _)| *n > 0)
                .map(|(n, what)| format!("{n} {what}")),
        );
    }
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
