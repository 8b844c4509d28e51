//! The three layers of settings (the configuration, global, per model), and the rules they come to.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use crate::config::{self, Keep, Level, Parent};
use crate::model::{Quota, Sample};

/// Model names come from clients, so their table is bounded.
const MAX_MODELS: usize = 1024;
const MAX_MODEL_BYTES: usize = 256;

/// The settings in force for some requests.
#[derive(Clone)]
pub(super) struct Rule {
    pub(super) level: Level,
    pub(super) rate: u32,
    /// Used in place of the rate.
    pub(super) ratio: Option<f64>,
    pub(super) quota: Option<Arc<Quota>>,
    pub(super) log_frequency: u32,
    pub(super) version: u64,
    /// How many requests have been seen, to pick every `rate`-th one.
    pub(super) seen: Arc<AtomicU64>,
}

pub(super) struct Rules {
    pub(super) global: Rule,
    pub(super) models: HashMap<String, Rule>,
    pub(super) any_tensors: bool,
    pub(super) parent: Parent,
    pub(super) keep: Keep,
    pub(super) detail: u8,
}

/// What one layer says. A field that is `None` comes from the layer below.
#[derive(Clone, Default)]
pub(super) struct Layer {
    pub(super) level: Option<Level>,
    pub(super) rate: Option<u32>,
    /// `Some(None)` is a count without limit.
    pub(super) quota: Option<Option<Arc<Quota>>>,
    pub(super) log_frequency: Option<u32>,
    /// The settings' version and the rate's phase, until an update restarts them.
    pub(super) phase: Option<(u64, Arc<AtomicU64>)>,
}

#[derive(Clone)]
pub(super) struct Layers {
    pub(super) start_up: Rule,
    pub(super) global: Layer,
    pub(super) models: HashMap<String, Layer>,
    pub(super) detail: u8,
    /// The configuration that the layers were built from.
    pub(super) source: config::Sampling,
    pub(super) versions: u64,
}

impl Rule {
    /// The reason and weight for a request that this rule samples. `None` if the rule samples every
    /// request.
    #[inline]
    pub(super) fn sample(&self) -> Option<Sample> {
        let (reason, weight) = match self.ratio {
            Some(ratio) => ("ratio", 1.0 / ratio),
            None => ("rate", self.rate.into()),
        };
        // With a count limit the weight is unknown, since any number of requests may follow the last
        // sampled one.
        let weight = Some(weight).filter(|_| self.quota.is_none());
        (weight != Some(1.0)).then_some(Sample { reason, weight })
    }
}

impl Rules {
    #[inline]
    pub(super) fn of(&self, model: Option<&str>) -> &Rule {
        (model.and_then(|model| self.models.get(model))).unwrap_or(&self.global)
    }
}

impl Layer {
    fn new(config: &config::Rule) -> Result<Self, String> {
        Ok(Self {
            level: config.level,
            rate: config.rate,
            quota: config.count.map(Quota::of).transpose()?,
            log_frequency: config.log_frequency,
            phase: None,
        })
    }

    pub(super) fn is_empty(&self) -> bool {
        self.level.is_none()
            && self.rate.is_none()
            && self.quota.is_none()
            && self.log_frequency.is_none()
    }

    fn over(&mut self, below: &Rule, versions: &mut u64) -> Rule {
        let (version, seen) = self.phase.get_or_insert_with(|| {
            *versions += 1;
            (*versions, Arc::default())
        });
        Rule {
            level: self.level.unwrap_or(below.level),
            rate: self.rate.unwrap_or(below.rate),
            ratio: below.ratio.filter(|_| self.rate.is_none()),
            quota: self.quota.as_ref().unwrap_or(&below.quota).clone(),
            log_frequency: self.log_frequency.unwrap_or(below.log_frequency),
            version: *version,
            seen: seen.clone(),
        }
    }
}

impl Layers {
    pub(super) fn new(config: &config::Sampling) -> Result<Self, String> {
        if let Some(ratio) = config.ratio.filter(|ratio| !(0.0..=1.0).contains(ratio)) {
            return Err(format!("sampling.ratio is {ratio}; it must be from 0 to 1"));
        }
        let mut layers = Self {
            start_up: Rule {
                level: config.level.unwrap_or_default(),
                rate: config.rate.unwrap_or(1),
                // The rate wins: it is always set explicitly, while a ratio may come from the environment.
                ratio: config.ratio.filter(|_| config.rate.is_none()),
                quota: Quota::of(config.count)?,
                log_frequency: config.log_frequency,
                version: 0,
                seen: Arc::default(),
            },
            global: Layer::default(),
            models: HashMap::new(),
            detail: config.detail,
            source: config.clone(),
            versions: 0,
        };
        for (model, rule) in &config.models {
            *layers.model(model)? = Layer::new(rule)?;
        }
        Ok(layers)
    }

    /// A model's layer, made if there is none.
    pub(super) fn model(&mut self, name: &str) -> Result<&mut Layer, String> {
        if name.len() > MAX_MODEL_BYTES {
            return Err(format!(
                "a model's name can have at most {MAX_MODEL_BYTES} bytes"
            ));
        }
        if self.models.len() >= MAX_MODELS && !self.models.contains_key(name) {
            return Err(format!(
                "{MAX_MODELS} models have trace settings of their own already; clear those of one"
            ));
        }
        Ok(self.models.entry(name.into()).or_default())
    }

    pub(super) fn resolve(&mut self) -> Rules {
        let global = self.global.over(&self.start_up, &mut self.versions);
        let models: HashMap<_, _> = (self.models.iter_mut())
            .map(|(name, layer)| (name.clone(), layer.over(&global, &mut self.versions)))
            .collect();
        let any_tensors = models
            .values()
            .chain([&global])
            .any(|rule| rule.level.contains(Level::TENSORS));
        Rules {
            any_tensors,
            parent: self.source.parent,
            keep: self.source.keep.clone(),
            global,
            models,
            detail: self.detail,
        }
    }
}
