//! Triton's spans, `triton.*` attributes and trace JSON, from the host's `inference.*` facts.

mod collected;
mod data;
mod ids;
mod metrics;
mod non_finite;
mod records;
mod spans;

use serde::Deserialize;
use spanloom_plugin::{
    Enrich, Format, Framing, Output, Result, Selection, Snapshot, SpanView, Trace, TraceMut,
    export, key,
};

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Triton {
    #[serde(skip)]
    ids: ids::Ids,
    #[serde(skip)]
    meter: metrics::RequestMeter,
}

/// The name of the span above a request's first model.
const FRONT_END: &str = "InferRequest";

static REQUESTS: Selection = Selection::new(
    &[
        "inference.",
        "request.number",
        "llm.operation",
        "tensor.has_",
    ],
    &["triton.model_name", "spanloom.unfinished"],
)
.events(&[""]);

export!(Triton: Enrich, Format; prefixes = ["inference.", "triton.model_name", "tensor.has_"]);

impl Enrich for Triton {
    fn enrich(&mut self, trace: TraceMut<'_>) -> Result {
        let snapshot = trace.snapshot(&REQUESTS);
        let requests = snapshot.spans().filter(|&span| is_request(span));
        let with_faults = snapshot
            .spans()
            .filter(|span| span.facts().has_prefix("tensor.has_"));
        if with_faults.clone().next().is_some() {
            non_finite::mark(trace, requests.clone(), with_faults);
        }
        let parents = parent_numbers(&snapshot);
        let mut batch = trace.batch();
        for span in requests.clone() {
            spans::describe(span, parents[span.position()], &mut batch);
            self.meter.measure(span, &mut batch);
            metrics::measure_phases(spans::Activities(span, None), &mut batch);
            spans::add_activities(trace, span, &mut batch);
        }
        if snapshot
            .spans()
            .any(|span| collected::model(span).is_some())
        {
            collected::complete_all(trace, &mut self.meter, &mut batch);
        }

        // An LLM's span has the name that the GenAI conventions give it.
        let is_llm = |span: SpanView<'_>| span.facts().get(key!("llm.operation")).is_some();
        let is_front_end = requests.clone().any(|span| span.parent_index() == Some(0));
        if is_front_end
            && !snapshot
                .spans()
                .take(1)
                .any(|span| span.index() == 0 && is_llm(span))
        {
            batch.set_name(0, FRONT_END);
        }
        for span in requests.filter(|&span| !is_llm(span)) {
            if let Some(model) = span.facts().text(key!("inference.model")) {
                batch.set_name(span.index(), model);
            }
        }
        Ok(())
    }
}

impl Format for Triton {
    fn framing(&self) -> Framing {
        Framing::new("[", ",", "]")
    }

    fn indexed_files(&self) -> bool {
        true
    }

    fn format(&mut self, trace: Trace<'_>, out: &mut Output<'_>) -> Result {
        records::write(trace, &mut self.ids, out)
    }
}

/// Whether a span is one model's handling of a request: what Triton gives a trace id.
fn is_request(span: SpanView<'_>) -> bool {
    span.facts().has_prefix("inference.")
}

/// For each span of the snapshot, the number of its parent request.
fn parent_numbers(snapshot: &Snapshot<'_>) -> Vec<Option<i64>> {
    let mut of_nearest_request: Vec<Option<i64>> = Vec::new();
    let parent = |span: SpanView<'_>| {
        let above = span
            .ancestor()
            .and_then(|above| of_nearest_request[above.position()]);
        of_nearest_request.push(match is_request(span) {
            true => span.facts().int(key!("request.number")),
            false => above,
        });
        span.facts().int(key!("inference.parent_number")).or(above)
    };
    snapshot.spans().map(parent).collect()
}
