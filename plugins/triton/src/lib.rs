//! Triton's spans, `triton.*` attributes and trace JSON, from the host's `inference.*` facts.

mod data;
mod non_finite;
mod records;
mod spans;

use serde::Deserialize;
use spanloom_plugin::{
    Enrich, Format, Framing, Inherited, Name, Output, Result, Span, Trace, TraceMut, export,
};

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Triton {}

export!(Triton: Enrich, Name, Format; prefixes = ["inference."]);

impl Enrich for Triton {
    fn enrich(&mut self, trace: TraceMut<'_>) -> Result {
        let requests: Vec<_> = trace
            .spans_with("inference.")
            .filter(|s| is_request(**s))
            .collect();
        non_finite::mark(trace, &requests);
        let mut parents = Parents::new();
        for span in requests {
            spans::describe(span, parents.number(*span));
        }
        Ok(())
    }
}

impl Name for Triton {
    fn name(&mut self, span: Span<'_>) -> Option<String> {
        if span.facts().get("llm.operation").is_some() {
            return None;
        }
        span.facts().text("inference.model").or_else(|| {
            let trace = span.trace();
            let is_child = |child: Span<'_>| child.parent().is_some_and(|p| p.index() == 0);
            let front_end = span.index() == 0
                && trace
                    .spans_with("inference.")
                    .any(|child| is_child(child) && is_request(child));
            front_end.then(|| "InferRequest".into())
        })
    }
}

impl Format for Triton {
    fn framing(&self) -> Framing {
        Framing::new("[", ",", "]")
    }

    fn format(&mut self, trace: Trace<'_>, out: &mut Output<'_>) -> Result {
        records::write(trace, out)
    }
}

/// Whether a span is one model's handling of a request: what Triton gives a trace id.
fn is_request(span: Span<'_>) -> bool {
    !span.facts().entries("inference.").is_empty()
}

/// Finds the request that made another.
struct Parents(Inherited<Option<i64>>);

impl Parents {
    fn new() -> Self {
        Self(Inherited::new(|span| {
            is_request(span).then(|| span.facts().int("request.number"))
        }))
    }

    fn number(&mut self, span: Span<'_>) -> Option<i64> {
        (span.facts().int("inference.parent_number")).or_else(|| self.0.above(span)?)
    }
}
