//! Finds the step that first made a NaN or an infinity.

use std::collections::BTreeSet;

use spanloom_plugin::{Entry, Span, SpanView, Tensor, TraceMut};

pub(crate) fn mark<'a>(trace: TraceMut<'_>, requests: impl Iterator<Item = SpanView<'a>>) {
    let sources: Vec<_> = requests
        .map(SpanView::live)
        .filter_map(|span| Some((span, bad_output(span)?)))
        .collect();
    // An ensemble only passes on what one of its steps made.
    let mut callers = BTreeSet::new();
    for (span, _) in &sources {
        // Above a caller that is known, all are.
        _ = span
            .ancestors()
            .find(|above| !callers.insert(above.index()));
    }
    let steps = sources
        .iter()
        .filter(|(span, _)| !callers.contains(&span.index()));
    if let Some((span, tensor)) = steps.min_by_key(|(_, tensor)| tensor.time) {
        let model = span.facts().text("inference.model").unwrap_or_default();
        trace.root().attributes().set_all(&[
            Entry::new("triton.first_non_finite.model", model),
            Entry::new("triton.first_non_finite.tensor", &*tensor.name),
        ]);
    }
}

/// An output that is not finite, if every input is known to be.
fn bad_output(span: Span<'_>) -> Option<Tensor<'_>> {
    let finite = |tensor: &Tensor<'_>| match &*tensor.dtype {
        "FP16" | "BF16" | "FP32" | "FP64" => {
            tensor.stats().map(|s| s.nan_count + s.infinity_count == 0)
        }
        _ => Some(true),
    };
    let (outputs, inputs): (Vec<_>, Vec<_>) = span
        .tensors()
        .into_iter()
        .partition(|t| t.role == "backend_output");
    let clean = !inputs.is_empty() && inputs.iter().all(|input| finite(input) == Some(true));
    outputs
        .into_iter()
        .find(|output| clean && finite(output) == Some(false))
}
