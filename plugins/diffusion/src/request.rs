//! Identifies the request's span, and writes the request's parameters on it.

use spanloom_plugin::{Batch, SpanView};

/// The conventions have no operation for images, so this uses their general one.
const OPERATION: &str = "generate_content";

const RENAMED: [(&str, &str); 13] = [
    ("image.request.model", "gen_ai.request.model"),
    ("image.request.seed", "gen_ai.request.seed"),
    ("image.request.prompt", "diffusion.prompt"),
    ("image.request.width", "diffusion.width"),
    ("image.request.height", "diffusion.height"),
    ("image.request.count", "diffusion.image_count"),
    ("image.request.steps", "diffusion.requested_steps"),
    ("image.request.guidance", "diffusion.guidance_scale"),
    ("image.response.id", "gen_ai.response.id"),
    ("image.response.peak_memory_mb", "diffusion.peak_memory_mb"),
    ("image.time.inference", "diffusion.inference_time"),
    ("image.time.generation", "diffusion.generation_time"),
    ("image.time.total", "diffusion.server_time"),
];

pub(crate) fn is_sglang_root(span: SpanView<'_>) -> bool {
    span.attributes()
        .text("module")
        .is_some_and(|module| module == "sglang::diffusion")
}

/// Whether a span's own facts or attributes mark it as an image request.
pub(crate) fn is_marked(span: SpanView<'_>) -> bool {
    span.facts().get("image.operation").is_some()
        || is_sglang_root(span)
        || span.attributes().get("diffusion.request").is_some()
}

pub(crate) fn describe(span: SpanView<'_>, batch: &mut Batch<'_>) {
    let index = span.index();
    for fact in span.facts().iter() {
        if let Some((_, key)) = RENAMED.iter().find(|row| row.0 == fact.key.as_str()) {
            batch.set_attribute_with_sensitivity(index, *key, fact.value, fact.sensitive);
        }
    }
    // A span that merely has stages under it keeps the name that its program gave it.
    if is_marked(span) {
        batch.set_attribute(index, "diffusion.request", true);
        batch.set_attribute(index, "gen_ai.operation.name", OPERATION);
        batch.set_attribute(index, "gen_ai.output.type", "image");
        let model = (span.facts().get("image.request.model"))
            .or_else(|| span.attributes().get("gen_ai.request.model"));
        match model.and_then(|model| model.as_text()) {
            Some(model) => batch.set_name(index, &format!("{OPERATION} {model}")),
            None => batch.set_name(index, OPERATION),
        }
    }
}
