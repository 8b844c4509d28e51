//! Each stage's name and timing.

use std::ops::Range;

use spanloom_plugin::{Batch, Instrument, SpanView, key};

pub(crate) const DENOISING: &str = "denoising";
/// This attribute is `device` if the times were measured on a GPU.
pub(crate) const CLOCK: &str = "diffusion.clock";
const STEP: &str = "denoising_step";

/// SGLang's stage names, each with this plugin's name for it.
const KNOWN: [(&str, &str); 12] = [
    ("scheduler_dispatch", "scheduler_dispatch"),
    ("gpu_forward", "gpu_forward"),
    ("DiffusersExecutionStage", "pipeline"),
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
    .labels(&["diffusion.stage", CLOCK])
    .fixed_labels(&[(CLOCK, "host")]);
static STEP_TIME: Instrument = Instrument::histogram("diffusion.step.duration", "s", BUCKETS)
    .description("The time of a denoising step.")
    .labels(&[CLOCK])
    .fixed_labels(&[(CLOCK, "host")]);

pub(crate) struct Stage<'a> {
    pub(crate) span: SpanView<'a>,
    /// The stage's name, which is `denoising` for a step.
    pub(crate) name: &'a str,
    pub(crate) step: Option<i64>,
    /// The number of ancestors that the span has.
    pub(crate) depth: u32,
    /// The interval on the device if known, and otherwise on the host.
    pub(crate) time: Range<u64>,
    pub(crate) has_device_time: bool,
}

impl<'a> Stage<'a> {
    pub(crate) fn new(span: SpanView<'a>, depth: u32) -> Self {
        let (name, step) = name_and_step(span);
        let on_device = device_time(span);
        Self {
            span,
            name,
            step,
            depth,
            has_device_time: on_device.is_some(),
            time: on_device.unwrap_or(span.start()..span.end().max(span.start())),
        }
    }

    pub(crate) fn seconds(&self) -> f64 {
        (self.time.end - self.time.start) as f64 / 1e9
    }

    pub(crate) fn describe(&self, batch: &mut Batch<'_>) {
        let index = self.span.index();
        batch.set_attribute(index, key!("diffusion.stage"), self.name);
        batch.set_name(index, self.step.map_or(self.name, |_| STEP));
        if let Some(step) = self.step {
            batch.set_attribute(index, key!("diffusion.step"), step);
        }
        if self.has_device_time {
            batch.set_attribute(index, CLOCK, "device");
        }
        if self
            .span
            .attributes()
            .get(key!("spanloom.unfinished"))
            .is_none()
        {
            let instrument = self.step.map_or(&STAGE_TIME, |_| &STEP_TIME);
            batch.measure(index, instrument, self.seconds());
        }
    }

    /// The time and name of the stage's first tensor that held a NaN. An SDK reports a tensor as an event.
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

fn name_and_step(span: SpanView<'_>) -> (&str, Option<i64>) {
    if let Some(name) = span.attributes().text("diffusion.stage") {
        return (name, span.attributes().int("diffusion.step"));
    }
    let given = span.name();
    let step = given
        .strip_prefix(STEP)
        .and_then(|rest| rest.strip_prefix('_')?.parse().ok());
    let known = KNOWN
        .iter()
        .find(|known| known.0 == given)
        .map(|known| known.1);
    (step.map(|_| DENOISING).or(known).unwrap_or(given), step)
}

fn device_time(span: SpanView<'_>) -> Option<Range<u64>> {
    let nanos = |key| Some((span.attributes().double(key)? * 1e9).round() as u64);
    let length = nanos("spanloom.device_time")?;
    let start = (span.start()).saturating_add(nanos("spanloom.device_delay").unwrap_or(0));
    Some(start..start.saturating_add(length))
}
