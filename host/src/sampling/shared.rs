//! Shares sampling rules with an engine's processes. Each process samples for itself, using the host's
//! settings.

use std::sync::Arc;

use toml::{Table, Value};

use super::Sampler;
use super::rules::Rule;
use crate::model::SamplingDecision;

impl Sampler {
    /// The rules in force, as the settings under `sampling`, and a number that every update changes.
    pub(crate) fn as_settings(&self) -> Result<(Table, u64), toml::ser::Error> {
        let layers = self.layers.lock();
        let rules = self.rules.load();
        let mut table = Table::try_from(&layers.source)?;
        table.remove("rate");
        table.extend(rules.global.as_settings());
        table.insert("detail".into(), rules.detail.into());
        let models = (rules.models.iter())
            .map(|(name, rule)| (name.clone(), Value::from(rule.as_settings())));
        table.insert("models".into(), Table::from_iter(models).into());
        Ok((table, layers.versions))
    }

    /// Whether a trace was charged to the global trace count.
    pub(crate) fn is_of_count(&self, sampling: &SamplingDecision) -> bool {
        let rules = self.rules.load();
        (rules.global.quota.as_ref().zip(sampling.quota.as_ref()))
            .is_some_and(|(a, b)| Arc::ptr_eq(a, b))
    }

    /// Finalizes a sampling decision made in an engine's process. Each process has its own copy of the
    /// trace count, so a trace that exceeds the host's count becomes unsampled here.
    pub(crate) fn adopt(&self, sampling: &mut SamplingDecision, is_of_count: bool) {
        let rules = self.rules.load();
        sampling.log_frequency = rules.global.log_frequency;
        sampling.settings_version = rules.global.version;
        match rules.global.quota.as_ref().filter(|_| is_of_count) {
            Some(quota) if quota.spend() => sampling.quota = Some(quota.clone()),
            Some(_) => (sampling.tentative, sampling.sample) = (true, None),
            None => {}
        }
    }
}

impl Rule {
    fn as_settings(&self) -> Table {
        let count = match &self.quota {
            Some(quota) if quota.left() == 0 => 0,
            Some(quota) => quota.initial as i64,
            None => -1,
        };
        let mut table = Table::new();
        table.insert("level".into(), self.level.name().into());
        table.insert("count".into(), count.into());
        if self.ratio.is_none() {
            table.insert("rate".into(), self.rate.into());
        }
        table
    }
}
