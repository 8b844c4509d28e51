//! The spans of Triton's own OTLP export, and those of a proxy in front of it.

use std::collections::{BTreeMap, BTreeSet};

use spanloom_plugin::{Batch, Selection, SpanView, TraceMut, key};

use crate::spans::{self, Activities};
use crate::{FRONT_END, is_request, metrics};

static SELECTION: Selection = Selection::new(
    &["inference."],
    &[
        "triton.model_name",
        "triton.request_id",
        "spanloom.unfinished",
    ],
)
.every_span()
.events(&[]);

/// The model's name, if this is a model span from another process.
pub(crate) fn model(span: SpanView<'_>) -> Option<&str> {
    span.attributes()
        .text(key!("triton.model_name"))
        .filter(|_| !is_request(span))
}

pub(crate) fn complete_all(
    trace: TraceMut<'_>,
    meter: &mut metrics::RequestMeter,
    batch: &mut Batch<'_>,
) {
    let snapshot = trace.snapshot(&SELECTION);
    let compute_spans: BTreeMap<_, _> = (snapshot.spans().filter(|span| span.name() == "compute"))
        .filter_map(|span| Some((span.parent_index()?, span)))
        .collect();
    let models: BTreeSet<_> = (snapshot.spans())
        .filter_map(|span| span.parent_index().zip(model(span)))
        .collect();
    for span in snapshot.spans() {
        if proxy_of(span).is_some() {
            batch.set_fact(span.index(), key!("request.is_repeat"), true);
        }
        let Some(name) = model(span) else { continue };
        let proxy = span.ancestor().and_then(proxy_of);
        if proxy.is_some_and(|proxy| models.contains(&(proxy, name))) {
            batch.set_fact(span.index(), key!("request.is_repeat"), true);
        } else {
            meter.measure(span, batch);
        }
        let activities = Activities(span, compute_spans.get(&span.index()).copied());
        spans::set_durations(activities, batch);
        metrics::measure_phases(activities, batch);
        // The host's filters know no convention's names, so copy these values to facts.
        batch.set_fact(span.index(), key!("request.model"), name);
        if let Some(id) = span.attributes().get(key!("triton.request_id")) {
            batch.set_fact(span.index(), key!("request.id"), id);
        }
    }
}

/// If this is a front-end span under a proxy's span for the same request, the index of the proxy's span.
fn proxy_of(span: SpanView<'_>) -> Option<u32> {
    let parent = span.ancestor()?;
    (span.name() == FRONT_END && parent.name() == FRONT_END).then(|| parent.index())
}
