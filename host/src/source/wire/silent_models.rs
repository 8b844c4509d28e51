//! Tracks the models whose streams report usage only if the request asks for it.

use std::collections::HashMap;
use std::hash::BuildHasher;

use crate::support::sync::Mutex;
use crate::support::text;
use crate::support::throttle::Throttle;

/// Clients choose the names. Beyond this many, all are forgotten and then learnt again.
const MAX_MODELS: usize = 4096;
/// Asking stops after so many failures in a row, since one may have had another cause.
const MAX_FAILURES: u8 = 3;

/// In the extensions of a response whose usage the client did not ask for.
#[derive(Clone)]
pub(crate) struct Unasked;

pub(crate) struct SilentModels {
    /// By the hash of each name.
    models: Mutex<HashMap<u64, Asking>>,
    warnings: Throttle,
}

#[derive(Clone, Copy, Default)]
pub(crate) struct Asking {
    /// Whether a stream has completed after the proxy asked for its usage.
    pub(crate) has_worked: bool,
    failures: u8,
}

impl Default for SilentModels {
    fn default() -> Self {
        Self {
            models: Mutex::default(),
            warnings: Throttle::new(100),
        }
    }
}

impl SilentModels {
    pub(super) fn add(&self, model: &str) {
        self.update(model, |_| ());
    }

    pub(super) fn note_success(&self, model: &str) {
        self.update(model, |asking| {
            *asking = Asking {
                has_worked: true,
                failures: 0,
            }
        });
    }

    /// Records that a request failed after usage was asked for. A single refusal (`is_refusal`) stops the
    /// asking, unless it has worked for this model before.
    pub(crate) fn note_failure(&self, model: &str, is_refusal: bool) {
        let has_stopped = self.update(model, |asking| {
            let was_on = asking.is_on();
            let weight = if is_refusal && !asking.has_worked {
                MAX_FAILURES
            } else {
                1
            };
            asking.failures = asking.failures.saturating_add(weight);
            was_on && !asking.is_on()
        });
        if has_stopped {
            self.warnings.warn(format_args!(
                "the upstream refuses `stream_options` for the model `{}`, so the tokens of its streams are estimated",
                text::printable(model)
            ));
        }
    }

    fn update<T>(&self, model: &str, change: impl FnOnce(&mut Asking) -> T) -> T {
        let mut models = self.models.lock();
        let key = models.hasher().hash_one(model);
        if models.len() == MAX_MODELS && !models.contains_key(&key) {
            models.clear();
        }
        change(models.entry(key).or_default())
    }

    pub(crate) fn asks_any(&self) -> bool {
        self.models.lock().values().any(|asking| asking.is_on())
    }

    /// The model's state, or `None` if the proxy should not ask it for usage.
    pub(crate) fn get(&self, model: &str) -> Option<Asking> {
        let models = self.models.lock();
        models
            .get(&models.hasher().hash_one(model))
            .copied()
            .filter(|asking| asking.is_on())
    }
}

impl Asking {
    fn is_on(self) -> bool {
        self.failures < MAX_FAILURES
    }
}
