//! The request's span: which it is, and what was asked.

use spanloom_plugin::{Entry, Span, SpanMut};

/// The conventions have no operation for images. This is their one for any other content.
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

pub(crate) fn is_sglang_root(span: Span<'_>) -> bool {
    span.attributes()
        .text("module")
        .is_some_and(|module| module == "sglang::diffusion")
}

/// Whether a span says itself that it is a request for images.
pub(crate) fn is_marked(span: Span<'_>) -> bool {
    span.facts().get("image.operation").is_some()
        || is_sglang_root(span)
        || span.attributes().get("diffusion.request").is_some()
}

pub(crate) fn describe(span: SpanMut<'_>) {
    let renamed = span
        .facts()
        .entries("image.")
        .into_iter()
        .filter_map(|fact| {
            let key = RENAMED.iter().find(|row| row.0 == fact.key)?.1.into();
            Some(Entry { key, ..fact })
        });
    span.attributes().set_all(&renamed.collect::<Vec<_>>());
    // A span that merely has stages under it keeps the name that its program gave it.
    if is_marked(*span) {
        span.attributes().set_all(&[
            Entry::new("diffusion.request", true),
            Entry::new("gen_ai.operation.name", OPERATION),
            Entry::new("gen_ai.output.type", "image"),
        ]);
        let model = span.attributes().text("gen_ai.request.model");
        span.set_name(&model.map_or(OPERATION.into(), |model| format!("{OPERATION} {model}")));
    }
}
