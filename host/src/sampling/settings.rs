//! Reading and changing the settings while the host runs.

use std::sync::Arc;

use super::Sampler;
use super::rules::{Layer, Layers, Rule};
use crate::Error;
use crate::config::Level;
use crate::model::Quota;

/// The sampling settings in force, for all requests or for one model's.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct TraceSettings {
    /// What is recorded.
    pub level: Level,
    /// Every this many requests, one is traced.
    pub rate: u32,
    /// How many more requests the rate may choose, or -1 for no limit.
    pub count: i64,
    /// How many traces go in each indexed Triton file, or 0 for one plain file.
    pub log_frequency: u32,
}

/// A change of [`TraceSettings`]. What it does not name stays as it is.
///
/// `None` clears a setting: a model's then follows the global one, and a global one goes back to
/// its value at start-up.
#[derive(Clone, Debug, Default)]
#[must_use = "it changes nothing until it is given to the host"]
pub struct TraceUpdate {
    level: Option<Option<Level>>,
    rate: Option<Option<u32>>,
    count: Option<Option<i64>>,
    log_frequency: Option<Option<u32>>,
}

impl TraceUpdate {
    /// An update that names nothing.
    pub fn new() -> Self {
        Self::default()
    }

    /// See [`TraceSettings::level`].
    pub fn level(self, level: impl Into<Option<Level>>) -> Self {
        Self {
            level: Some(level.into()),
            ..self
        }
    }

    /// See [`TraceSettings::rate`].
    pub fn rate(self, rate: impl Into<Option<u32>>) -> Self {
        Self {
            rate: Some(rate.into()),
            ..self
        }
    }

    /// See [`TraceSettings::count`].
    pub fn count(self, count: impl Into<Option<i64>>) -> Self {
        Self {
            count: Some(count.into()),
            ..self
        }
    }

    /// See [`TraceSettings::log_frequency`].
    pub fn log_frequency(self, traces: impl Into<Option<u32>>) -> Self {
        Self {
            log_frequency: Some(traces.into()),
            ..self
        }
    }

    fn apply(&self, layers: &mut Layers, model: Option<&str>) -> Result<(), String> {
        if self.count == Some(Some(0)) {
            return Err("a trace count of 0 would trace nothing; use level OFF for that".into());
        }
        let old = model.map_or(Some(&layers.global), |model| layers.models.get(model));
        let old = old.cloned().unwrap_or_default();
        let layer = Layer {
            level: self.level.unwrap_or(old.level),
            rate: self.rate.unwrap_or(old.rate),
            quota: self
                .count
                .map_or(Ok(old.quota), |count| count.map(Quota::of).transpose())?,
            log_frequency: self.log_frequency.unwrap_or(old.log_frequency),
            phase: None,
        };
        match model {
            Some(model) if layer.is_empty() => drop(layers.models.remove(model)),
            Some(model) => *layers.model(model)? = layer,
            None => {
                layers.global = layer;
                layers
                    .models
                    .values_mut()
                    .for_each(|layer| layer.phase = None);
            }
        }
        Ok(())
    }
}

impl From<&Rule> for TraceSettings {
    fn from(rule: &Rule) -> Self {
        Self {
            level: rule.level,
            rate: rule.rate,
            count: rule.quota.as_ref().map_or(-1, |quota| quota.left() as i64),
            log_frequency: rule.log_frequency,
        }
    }
}

impl Sampler {
    pub(crate) fn settings(&self, model: Option<&str>) -> TraceSettings {
        self.rules.load().of(model).into()
    }

    /// Works on a copy, so that an update that is refused has changed nothing.
    pub(crate) fn update(
        &self,
        model: Option<&str>,
        update: &TraceUpdate,
    ) -> Result<TraceSettings, Error> {
        let mut current = self.layers.lock();
        let mut layers = current.clone();
        update.apply(&mut layers, model).map_err(Error::config)?;
        let rules = layers.resolve();
        // Rate 0 (trace only when a parent asks) can be set only at start-up.
        let idle = |rule: &Rule| rule.rate == 0 && rule.level != Level::OFF;
        let was_idle = |model| self.rules.load().of(model).rate == 0 && layers.start_up.rate == 0;
        let models = rules.models.keys().map(|model| Some(&**model));
        if let Some(model) = models
            .chain([None])
            .find(|&model| idle(rules.of(model)) && !was_idle(model))
        {
            let whose = model.map_or(String::new(), |model| format!(" for the model {model:?}"));
            return Err(Error::config(format!(
                "the trace rate{whose} would be 0 while its level is on; use a rate of 1 or more, or level OFF"
            )));
        }
        let settings = rules.of(model).into();
        *current = layers;
        self.rules.store(Arc::new(rules));
        Ok(settings)
    }

    pub(crate) fn detail(&self) -> u8 {
        self.rules.load().detail
    }

    pub(crate) fn set_detail(&self, level: u8) {
        let mut layers = self.layers.lock();
        layers.detail = level;
        self.rules.store(Arc::new(layers.resolve()));
    }

    /// Why no request can be traced, if none can.
    pub(crate) fn idle_because(&self) -> Option<&'static str> {
        let rules = self.rules.load();
        let only_drawn = rules.parent == crate::config::Parent::Ignore && !rules.keep.is_set();
        let reason = |rule: &Rule| match rule {
            _ if rule.level == Level::OFF => Some("the trace level is OFF"),
            _ if rules.detail == 0 => Some("sampling.detail is 0"),
            Rule {
                ratio: Some(0.0), ..
            } if only_drawn => Some("the sampling ratio is 0"),
            Rule {
                ratio: None,
                rate: 0,
                ..
            } if only_drawn => Some("the trace rate is 0"),
            Rule {
                quota: Some(quota), ..
            } if only_drawn && quota.left() == 0 => Some("the trace count is 0"),
            _ => None,
        };
        reason(&rules.global).filter(|_| rules.models.values().all(|rule| reason(rule).is_some()))
    }
}
