//! Which requests are recorded, and which of those are kept.

mod filter;
mod rules;
mod settings;
mod shared;
mod threshold;

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use arc_swap::ArcSwap;
use rules::{Layers, Rule, Rules};

pub use self::settings::{TraceSettings, TraceUpdate};
pub(crate) use self::threshold::{Threshold, without_threshold};
use crate::Error;
use crate::config::{self, Level, Parent};
use crate::model::{Sample, SamplingDecision, SpanContext, TraceId};
use crate::support::sync::Mutex;

pub(crate) enum SamplingResult {
    Off {
        detail: u8,
    },
    NotSampled {
        detail: u8,
    },
    Record {
        sampling: SamplingDecision,
        detail: u8,
        threshold: Threshold,
    },
}

/// Decides whether each request is recorded. Requests read the rules without locking, and an update
/// replaces all rules atomically.
pub(crate) struct Sampler {
    /// Read by every request, and replaced whole by an update.
    rules: ArcSwap<Rules>,
    layers: Mutex<Layers>,
}

impl Sampler {
    pub(crate) fn new(config: &config::Sampling) -> Result<Self, Error> {
        let mut layers = Layers::new(config).map_err(Error::config)?;
        Ok(Self {
            rules: ArcSwap::from_pointee(layers.resolve()),
            layers: Mutex::new(layers),
        })
    }

    /// Switches to `config` if it differs from the current configuration, discarding all runtime updates.
    pub(crate) fn reconfigure(&self, config: &config::Sampling) -> Result<(), Error> {
        let is_same = self.layers.lock().source == *config;
        if is_same {
            Ok(())
        } else {
            self.replace(config)
        }
    }

    /// Switches to `config` and resets the trace counts.
    pub(crate) fn replace(&self, config: &config::Sampling) -> Result<(), Error> {
        let mut layers = self.layers.lock();
        *layers = Layers {
            versions: layers.versions,
            ..Layers::new(config).map_err(Error::config)?
        };
        self.rules.store(Arc::new(layers.resolve()));
        Ok(())
    }

    pub(crate) fn keep(&self) -> config::Keep {
        self.rules.load().keep.clone()
    }

    /// Whether the decision can depend on the model.
    pub(crate) fn needs_model(&self) -> bool {
        !self.rules.load().models.is_empty()
    }

    /// Whether the level of some requests is TENSORS.
    pub(crate) fn may_record_tensors(&self) -> bool {
        self.rules.load().any_tensors
    }

    #[inline]
    pub(crate) fn decide(
        &self,
        trace_id: TraceId,
        parent: Option<&SpanContext>,
        model: Option<&str>,
    ) -> SamplingResult {
        let rules = self.rules.load();
        let rule = rules.of(model);
        if rule.level == Level::OFF || rules.detail == 0 {
            return SamplingResult::Off {
                detail: rules.detail,
            };
        }
        let (sampled, drawn) = match (parent, rules.parent) {
            (Some(parent), Parent::Follow) => (parent.is_sampled(), false),
            _ => {
                let drawn = draw(rule, trace_id);
                (
                    drawn || (parent.is_some() && rules.parent == Parent::Force),
                    drawn,
                )
            }
        };
        if !sampled && !rules.keep.is_set() {
            return SamplingResult::NotSampled {
                detail: rules.detail,
            };
        }
        let followed = parent.filter(|_| sampled && rules.parent == Parent::Follow);
        let inherited = followed.and_then(threshold::weight);
        let by_parent = |weight| Sample {
            reason: "parent",
            weight,
        };
        let sample = match (rule.sample(), inherited) {
            _ if !sampled => None,
            (_, Some(weight)) => (weight > 1.0).then(|| by_parent(inherited)),
            (Some(_), _) if parent.is_some() && rules.parent != Parent::Ignore => {
                Some(by_parent(None))
            }
            (own, _) => own,
        };
        let sampling = SamplingDecision {
            sample,
            imported: false,
            offline: false,
            level: rule.level,
            tentative: !sampled,
            measured_only: false,
            log_frequency: rule.log_frequency,
            settings_version: rule.version,
            quota: rule.quota.as_ref().filter(|_| drawn).cloned(),
        };
        // Only a trace's first tracer may give it explicit randomness.
        let is_ours = parent.is_none() && sample.is_some_and(|sample| sample.weight.is_some());
        let threshold = match (inherited, rule.ratio) {
            (Some(_), _) => Threshold::Inherited,
            (None, Some(ratio)) if is_ours => Threshold::OfRatio(ratio),
            _ => Threshold::Unknown,
        };
        SamplingResult::Record {
            sampling,
            detail: rules.detail,
            threshold,
        }
    }
}

/// Applies the rate or the ratio, and then spends one of the count.
#[inline]
fn draw(rule: &Rule, trace_id: TraceId) -> bool {
    let hit = match (rule.ratio, rule.rate) {
        (Some(ratio), _) => threshold::is_within(ratio, trace_id),
        (None, 0) => false,
        (None, 1) => true,
        (None, rate) => (rule.seen.fetch_add(1, Relaxed) + 1).is_multiple_of(rate.into()),
    };
    hit && rule.quota.as_ref().is_none_or(|quota| quota.spend())
}
