//! Distinguishes models that the upstream refused from models that it serves.
//!
//! Servers refuse an unknown model with a 400 or a 404, or an unknown client with a 401 before they check the
//! model. The same statuses have other causes, so models with a successful request are remembered.

use std::collections::BTreeSet;

use spanloom_plugin::{SpanView, key};

/// Some servers accept any model name, so the set is cleared when it reaches this size.
const MAX_MODELS: usize = 4096;
/// Metric labels are truncated to this length.
const MAX_NAME_BYTES: usize = 128;
const REQUEST_TIMEOUT: i64 = 408;
const TOO_MANY_REQUESTS: i64 = 429;

#[derive(Default)]
pub(crate) struct ServedModels(BTreeSet<String>);

impl ServedModels {
    /// Remembers the model of a successful request.
    pub(crate) fn note(&mut self, span: SpanView<'_>) {
        if !self.0.contains(model(span)) {
            if self.0.len() == MAX_MODELS {
                self.0.clear();
            }
            self.0.insert(model(span).into());
        }
    }

    /// Whether a failed request looks like a refusal, for a model that has never been served.
    pub(crate) fn was_refused(&self, span: SpanView<'_>) -> bool {
        if self.0.contains(model(span)) {
            return false;
        }
        let attributes = span.live().attributes();
        match attributes.int("http.response.status_code") {
            Some(REQUEST_TIMEOUT | TOO_MANY_REQUESTS) => false,
            Some(status) => (400..500).contains(&status),
            // A client's tracer records only the exception's name.
            None => attributes.text("error.type").is_some_and(|kind| {
                kind == "404"
                    || kind
                        .to_ascii_lowercase()
                        .replace('_', "")
                        .contains("notfound")
            }),
        }
    }
}

fn model(span: SpanView<'_>) -> &str {
    let name = (span.facts().text(key!("llm.request.model")))
        .or_else(|| span.attributes().text(key!("gen_ai.request.model")))
        .unwrap_or_default();
    &name[..name.floor_char_boundary(MAX_NAME_BYTES)]
}
