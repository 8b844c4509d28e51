//! Removes the host, process or request id that makes some of SGLang's span names unique. The spans'
//! attributes hold the same information.

use spanloom_plugin::{Batch, SpanView, key};

pub(crate) fn rename(span: SpanView<'_>, batch: &mut Batch<'_>) {
    let (attributes, name) = (span.attributes(), span.name());
    if let Some(label) = attributes.text(key!("thread_label")) {
        if name.starts_with(label) && name.contains("pid:") {
            batch.set_name(span.index(), label);
        }
    } else if attributes.text(key!("module")) == Some("sglang::request") && name.contains("Req ") {
        // `genai` has already renamed every request span except those of refused requests.
        batch.set_name(span.index(), "llm_request");
    }
}
