//! Which spans are stages, and what each is called.

use spanloom_plugin::{Span, SpanMut};

pub(crate) const DENOISING: &str = "denoising";
const STEP: &str = "denoising_step";

/// SGLang's names, and ours.
const KNOWN: [(&str, &str); 11] = [
    ("scheduler_dispatch", "scheduler_dispatch"),
    ("gpu_forward", "gpu_forward"),
    ("InputValidationStage", "input_validation"),
    ("TextEncodingStage", "text_encoding"),
    ("ImageEncodingStage", "image_encoding"),
    ("ImageVAEEncodingStage", "image_vae_encoding"),
    ("LatentPreparationStage", "latent_preparation"),
    ("TimestepPreparationStage", "timestep_preparation"),
    ("DenoisingStage", DENOISING),
    ("DecodingStage", "decoding"),
    ("PostprocessStage", "postprocess"),
];

pub(crate) struct Stage<'a> {
    pub(crate) span: SpanMut<'a>,
    /// A step's is `denoising`.
    pub(crate) name: String,
    pub(crate) step: Option<i64>,
}

fn is_sglang(span: Span<'_>) -> bool {
    span.resource()
        .text("service.name")
        .is_some_and(|name| name == "sglang-diffusion")
        || span.ancestors().any(crate::request::is_sglang_root)
}

/// The label, if this is the span that SGLang makes for each thread.
pub(crate) fn sglang_thread(span: Span<'_>) -> Option<String> {
    span.attributes()
        .text("thread_label")
        .filter(|_| is_sglang(span))
}

pub(crate) fn is_stage(span: Span<'_>) -> bool {
    let is_slice = || {
        let is_thread = |span: Span<'_>| sglang_thread(span).is_some();
        !is_thread(span) && span.ancestors().any(is_thread)
    };
    match span.facts().text("stage.module") {
        Some(module) => module == "diffusion",
        None => span.attributes().get("diffusion.stage").is_some() || is_slice(),
    }
}

impl<'a> Stage<'a> {
    pub(crate) fn of(span: SpanMut<'a>) -> Option<Self> {
        if !is_stage(*span) {
            return None;
        }
        if let Some(name) = span.attributes().text("diffusion.stage") {
            return Some(Self {
                span,
                name,
                step: span.attributes().int("diffusion.step"),
            });
        }
        let given = span.name();
        let step = given
            .strip_prefix(STEP)
            .and_then(|rest| rest.strip_prefix('_')?.parse().ok());
        let known = KNOWN
            .iter()
            .find(|known| known.0 == given)
            .map(|known| known.1);
        let name = step
            .map(|_| DENOISING)
            .or(known)
            .map_or(given, String::from);
        Some(Self { span, name, step })
    }

    pub(crate) fn describe(&self) {
        self.span.set_attribute("diffusion.stage", &*self.name);
        self.span.set_name(if self.step.is_some() {
            STEP
        } else {
            &self.name
        });
        if let Some(step) = self.step {
            self.span.set_attribute("diffusion.step", step);
        }
    }

    /// The name and time of its first tensor that held a NaN. An SDK reports a tensor as an event.
    pub(crate) fn nan(&self) -> Option<(u64, String)> {
        let tensors = self
            .span
            .tensors()
            .into_iter()
            .filter(|t| t.stats().is_some_and(|stats| stats.nan_count > 0));
        let events = self
            .span
            .events()
            .into_iter()
            .filter(|e| e.attributes.int("tensor.nan_count").is_some_and(|n| n > 0));
        let events = events.map(|event| {
            (
                event.time,
                event.attributes.text("tensor.name").unwrap_or_default(),
            )
        });
        tensors
            .map(|tensor| (tensor.time, tensor.name))
            .chain(events)
            .min()
    }
}
