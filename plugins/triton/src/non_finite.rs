//! Finds the step that first produced a NaN or, if none did, an infinity.

use std::collections::BTreeSet;
use std::time::Duration;

use spanloom_plugin::{Entry, Inherited, Span, SpanView, Tensor, TraceMut, Value, store};

const OUTPUT: &str = "backend_output";
const PARTS_APART: Duration = Duration::from_secs(30 * 60);

/// The kind of value to look for. An infinity is often intended, as in a mask, so a NaN takes precedence.
#[derive(Clone, Copy, PartialEq)]
enum Fault {
    Nan,
    Infinity,
}

/// A span with tensors, or a model's request.
struct Step<'a> {
    span: Span<'a>,
    fault: Fault,
    /// Whether the step computes. An ensemble does not: it only forwards its steps' outputs.
    computes: bool,
    inputs: Vec<Tensor<'a>>,
    outputs: Vec<Tensor<'a>>,
}

/// Writes `tensor.first_non_finite.*` on the root, and `triton.first_non_finite.*` if there are `requests`.
pub(crate) fn mark<'a>(
    trace: TraceMut<'_>,
    requests: impl Iterator<Item = SpanView<'a>>,
    with_faults: impl Iterator<Item = SpanView<'a>> + Clone,
) {
    let has_nan = with_faults
        .clone()
        .any(|span| span.facts().get("tensor.has_nan").is_some());
    let fault = if has_nan { Fault::Nan } else { Fault::Infinity };
    let steps = Vec::from_iter(requests.map(|span| Step::new(span, fault)));
    mark_request(trace, &steps);

    let steps = Vec::from_iter(with_faults.map(|span| Step::new(span, fault)));
    let inputs = steps
        .iter()
        .flat_map(|step| step.inputs.iter().map(move |input| (step, input)));
    let given = inputs
        .filter(|(step, input)| has_nan && step.is_clean(input) == Some(false))
        .min_by_key(|(_, input)| input.time);
    // If a step passes a NaN to one of its descendants, blame the outer step.
    let is_under = |inner: &Step<'_>, outer: &Step<'_>| {
        inner
            .span
            .ancestors()
            .any(|above| above.index() == outer.span.index())
    };
    let first = match (first_source(&steps, Step::made), given) {
        (Some(made), Some(given)) if given.1.time < made.1.time && !is_under(given.0, made.0) => {
            Some(given)
        }
        (made, given) => made.or(given),
    };
    let Some((step, tensor)) = first else {
        return;
    };
    let earlier = (trace.spans().flat_map(|span| span.tensors()))
        .filter(|earlier| earlier.time <= tensor.time && earlier.problem.is_some());
    let mut unread = earlier.filter(|one| step.is_clean(one).is_none()).count() as i64;
    let name = step.span.facts().text("inference.model");
    let mut verdict = [
        if has_nan { "nan" } else { "infinity" }.into(),
        name.unwrap_or_else(|| step.span.name()),
        format!("{:016x}", step.span.id()),
        tensor.name.clone(),
        if tensor.role == OUTPUT {
            "output"
        } else {
            "input"
        }
        .into(),
    ];
    // A later part of a long trace only sees the same NaN again, so keep the earliest verdict.
    if trace.partial().is_some() {
        let id = trace.id();
        let key = format!("{:x} {:x} {has_nan}", id.high, id.low);
        store::insert(
            &key,
            serde_json::to_vec(&(&verdict, unread)).unwrap_or_default(),
            PARTS_APART,
        );
        let earliest = store::get(&key).and_then(|stored| serde_json::from_slice(&stored).ok());
        (verdict, unread) = earliest.unwrap_or((verdict, unread));
    }
    if unread > 0 {
        (trace.root()).set_attribute("tensor.first_non_finite.unread_before", unread);
    }
    for (key, value) in ["kind", "span", "span_id", "tensor", "role"]
        .into_iter()
        .zip(verdict)
    {
        trace
            .root()
            .set_attribute(&format!("tensor.first_non_finite.{key}"), value);
    }
}

/// The earliest of the innermost steps for which `bad_output` returns a tensor, with that tensor.
fn first_source<'s, 'a>(
    steps: &'s [Step<'a>],
    bad_output: fn(&'s Step<'a>) -> Option<&'s Tensor<'a>>,
) -> Option<(&'s Step<'a>, &'s Tensor<'a>)> {
    let sources = steps
        .iter()
        .filter_map(|step| Some((step, bad_output(step)?)));
    let callers = callers_of(sources.clone().map(|(step, _)| step));
    sources
        .filter(|(step, _)| !callers.contains(&step.span.index()))
        .min_by_key(|(_, tensor)| tensor.time)
}

fn mark_request(trace: TraceMut<'_>, steps: &[Step<'_>]) {
    let Some((source, tensor)) = first_source(steps, Step::bad_output) else {
        return;
    };

    // The value may have come from a descendant of `source` whose tensor data is missing.
    let mut under =
        Inherited::new(|span: Span<'_>| (span.index() == source.span.index()).then_some(()));
    let mut suspects: Vec<_> = (steps.iter())
        .filter(|step| under.above(step.span).is_some() && step.may_be_source())
        .collect();
    let root = trace.root().attributes();
    if suspects.is_empty() {
        // In Triton's trace file, a source that does not compute is an ensemble whose steps are missing.
        if !source.computes && source.span.facts().get("inference.source").is_some() {
            return;
        }
        return root.set_all(&[
            Entry::new("triton.first_non_finite.model", source.model()),
            Entry::new("triton.first_non_finite.tensor", &*tensor.name),
        ]);
    }
    suspects.insert(0, source);
    let callers = callers_of(suspects.iter().copied());
    suspects.retain(|step| step.computes || !callers.contains(&step.span.index()));
    let tensors = suspects
        .iter()
        .flat_map(|step| step.inputs.iter().chain(&step.outputs));
    let unread: BTreeSet<_> = (tensors.filter(|tensor| source.is_clean(tensor).is_none()))
        .map(|tensor| tensor.dtype.clone())
        .collect();
    let models = suspects.iter().map(|step| step.model()).collect();
    root.set("triton.first_non_finite.candidates", Value::Texts(models));
    if !unread.is_empty() {
        root.set(
            "triton.first_non_finite.unread_types",
            Value::Texts(Vec::from_iter(unread)),
        );
    }
}

/// The indices of all ancestors of these steps.
fn callers_of<'s, 'a: 's>(steps: impl Iterator<Item = &'s Step<'a>>) -> BTreeSet<u32> {
    let mut callers = BTreeSet::new();
    for step in steps {
        // Stop at the first known caller, since its ancestors are already in the set.
        _ = step
            .span
            .ancestors()
            .find(|above| !callers.insert(above.index()));
    }
    callers
}

impl<'a> Step<'a> {
    fn new(view: SpanView<'a>, fault: Fault) -> Self {
        let tensors = view.live().tensors().into_iter();
        let (outputs, inputs) = tensors.partition(|tensor| tensor.role == OUTPUT);
        Self {
            span: view.live(),
            fault,
            computes: view.events().any(|event| event.name == "COMPUTE_START"),
            inputs,
            outputs,
        }
    }

    fn model(&self) -> String {
        self.span
            .facts()
            .text("inference.model")
            .unwrap_or_default()
    }

    /// An output that has the fault, unless an input is known to have it too.
    fn made(&self) -> Option<&Tensor<'a>> {
        let has_fault = |tensor: &&Tensor<'_>| self.is_clean(tensor) == Some(false);
        (self.outputs.iter().find(has_fault))
            .filter(|_| !self.inputs.iter().any(|input| has_fault(&input)))
    }

    /// Like `made`, but only if every input is known to be clean.
    fn bad_output(&self) -> Option<&Tensor<'a>> {
        self.made().filter(|_| self.are_known_clean(&self.inputs))
    }

    fn may_be_source(&self) -> bool {
        !self.are_known_clean(&self.outputs)
            && (self.inputs.iter()).all(|input| self.is_clean(input) != Some(false))
    }

    fn are_known_clean(&self, tensors: &[Tensor<'_>]) -> bool {
        !tensors.is_empty()
            && tensors
                .iter()
                .all(|tensor| self.is_clean(tensor) == Some(true))
    }

    /// Whether a tensor is free of the fault, if that is known.
    fn is_clean(&self, tensor: &Tensor<'_>) -> Option<bool> {
        match &*tensor.dtype {
            "FP16" | "BF16" | "FP32" | "FP64" => tensor.stats().map(|stats| match self.fault {
                Fault::Nan => stats.nan_count == 0,
                Fault::Infinity => stats.infinity_count == 0,
            }),
            _ => Some(true),
        }
    }
}
