//! SGLang puts a host, a process or a request's id in some names, which makes each one unique. The
//! spans' attributes have the same.

use spanloom_plugin::{Batch, SpanView, key};

pub(crate) fn rename(span: SpanView<'_>, batch: &mut Batch<'_>) {
    let (attributes, name) = (span.attributes(), span.name());
    if let Some(label) = attributes.text(key!("thread_label")) {
        if name.starts_with(label) && name.contains("pid:") {
            batch.set_name(span.index(), label);
        }
    } else if attributes.text(key!("module")) == Some("sglang::request") && name.contains("Req ") {
        // `genai` has named all but those that were refused.
        batch.set_name(span.index(), "llm_request");
    }
}
