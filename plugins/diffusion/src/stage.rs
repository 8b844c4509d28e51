//! What each stage is called.

use spanloom_plugin::{Batch, Instrument, SpanView, key};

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

const BUCKETS: &[f64] = &[
    0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 25.0, 50.0, 100.0,
];

static STAGE_TIME: Instrument = Instrument::histogram("diffusion.stage.duration", "s", BUCKETS)
    .description("The time of a stage, with the stages inside it.")
    .labels(&["diffusion.stage"]);
static STEP_TIME: Instrument = Instrument::histogram("diffusion.step.duration", "s", BUCKETS)
    .description("The time of a denoising step.");

pub(crate) struct Stage<'a> {
    pub(crate) span: SpanView<'a>,
    /// A step's is `denoising`.
    pub(crate) name: &'a str,
    pub(crate) step: Option<i64>,
    /// How many spans are above it.
    pub(crate) depth: u32,
}

impl<'a> Stage<'a> {
    pub(crate) fn new(span: SpanView<'a>, depth: u32) -> Self {
        if let Some(name) = span.attributes().text("diffusion.stage") {
            let step = span.attributes().int("diffusion.step");
            return Self {
                span,
                name,
                step,
                depth,
            };
        }
        let given = span.name();
        let step = given
            .strip_prefix(STEP)
            .and_then(|rest| rest.strip_prefix('_')?.parse().ok());
        let known = KNOWN
            .iter()
            .find(|known| known.0 == given)
            .map(|known| known.1);
        let name = step.map(|_| DENOISING).or(known).unwrap_or(given);
        Self {
            span,
            name,
            step,
            depth,
        }
    }

    pub(crate) fn describe(&self, batch: &mut Batch<'_>) {
        let index = self.span.index();
        batch.set_attribute(index, key!("diffusion.stage"), self.name);
        batch.set_name(index, self.step.map_or(self.name, |_| STEP));
        if let Some(step) = self.step {
            batch.set_attribute(index, key!("diffusion.step"), step);
        }
        if self
            .span
            .attributes()
            .get(key!("spanloom.unfinished"))
            .is_none()
        {
            let instrument = self.step.map_or(&STAGE_TIME, |_| &STEP_TIME);
            batch.measure(index, instrument, self.span.seconds());
        }
    }

    /// The name and time of its first tensor that held a NaN. An SDK reports a tensor as an event.
    pub(crate) fn nan(&self) -> Option<(u64, String)> {
        let tensors = self
            .span
            .live()
            .tensors()
            .into_iter()
            .filter(|t| t.stats().is_some_and(|stats| stats.nan_count > 0));
        let events = self
            .span
            .live()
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
