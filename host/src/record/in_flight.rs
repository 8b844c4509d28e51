//! How many requests each model has in flight, sampled or not.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::Relaxed};

use arc_swap::ArcSwap;
use rustc_hash::FxHashMap;

/// Model names come from clients, so they are bounded. A request beyond these limits is not counted.
const MAX_MODELS: usize = 256;
const MAX_NAME_BYTES: usize = 256;

#[derive(Default)]
pub(crate) struct InFlight(ArcSwap<FxHashMap<Arc<str>, Arc<Model>>>);

#[derive(Default)]
struct Model {
    requests: AtomicU32,
    /// Until a request has succeeded, the name may be any text that a client has sent.
    is_served: AtomicBool,
}

/// A request is in flight until this is dropped.
pub(crate) struct InFlightGuard {
    model: Arc<Model>,
    /// How many other requests were in flight when this one began.
    pub(crate) others: u32,
}

impl InFlight {
    pub(crate) fn enter(&self, name: &str) -> Option<InFlightGuard> {
        let known = self.0.load().get(name).cloned();
        let model = known.or_else(|| self.add(name))?;
        let others = model.requests.fetch_add(1, Relaxed);
        Some(InFlightGuard { model, others })
    }

    #[cold]
    fn add(&self, name: &str) -> Option<Arc<Model>> {
        if !(1..=MAX_NAME_BYTES).contains(&name.len()) {
            return None;
        }
        let mut added = None;
        self.0.rcu(|models| {
            let mut models = FxHashMap::clone(models);
            if models.len() == MAX_MODELS {
                let is_idle = |model: &Arc<Model>| model.requests.load(Relaxed) == 0;
                models.retain(|_, model| !is_idle(model) || model.is_served.load(Relaxed));
                if models.len() == MAX_MODELS {
                    models.retain(|_, model| !is_idle(model));
                }
            }
            let has_room = models.len() < MAX_MODELS || models.contains_key(name);
            added = has_room.then(|| models.entry(name.into()).or_default().clone());
            models
        });
        added
    }

    /// The requests in flight now, for each model that has served one.
    pub(crate) fn by_model(&self) -> BTreeMap<String, u64> {
        let models = self.0.load();
        (models.iter())
            .filter(|(_, model)| model.is_served.load(Relaxed))
            .map(|(name, model)| (name.to_string(), model.requests.load(Relaxed).into()))
            .collect()
    }
}

impl InFlightGuard {
    pub(crate) fn note_served(&self) {
        if !self.model.is_served.load(Relaxed) {
            self.model.is_served.store(true, Relaxed);
        }
    }
}

impl Drop for InFlightGuard {
    fn drop(&mut self) {
        self.model.requests.fetch_sub(1, Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flood_of_names_costs_no_model_its_count() {
        let in_flight = InFlight::default();
        in_flight.enter("idle").unwrap().note_served();
        let busy = in_flight.enter("busy").unwrap();
        for number in 0..10 * MAX_MODELS {
            assert_eq!(in_flight.enter(&number.to_string()).unwrap().others, 0);
        }
        assert_eq!(in_flight.enter("busy").unwrap().others, 1);
        busy.note_served();
        let expected = [("busy".into(), 1), ("idle".into(), 0)];
        assert_eq!(in_flight.by_model(), expected.into());
    }
}
