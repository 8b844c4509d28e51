//! What sampling decided for a trace.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use crate::config::Level;

/// A trace keeps the settings that it began with, whatever changes while it is open.
#[derive(Clone, Debug, Default)]
pub(crate) struct SamplingDecision {
    pub(crate) level: Level,
    /// It was not sampled, and is exported only if a keep rule says so.
    pub(crate) tentative: bool,
    /// The request is not traced and keep rules do not apply. It is recorded only for the metrics and the
    /// outputs that take all requests.
    pub(crate) measured_only: bool,
    /// Why the request was sampled. `None` if all requests are traced, or if this one was not sampled.
    pub(crate) sample: Option<Sample>,
    pub(crate) log_frequency: u32,
    /// Changes with every update of the trace's settings.
    pub(crate) settings_version: u64,
    /// The trace count that this trace was charged to, if the count is limited.
    pub(crate) quota: Option<Arc<Quota>>,
    /// It was recorded by another tracer, or in an earlier run.
    pub(crate) imported: bool,
    /// The trace was read from a file, so no live traffic waits for it.
    pub(crate) offline: bool,
}

/// Why a request is traced when others are not.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Sample {
    pub(crate) reason: &'static str,
    /// How many requests it stands for, if that is known.
    pub(crate) weight: Option<f64>,
}

/// A limited count of traces. Every rule that inherits it spends from the same one.
#[derive(Debug)]
pub(crate) struct Quota {
    pub(crate) initial: u64,
    left: AtomicU64,
}

impl SamplingDecision {
    pub(crate) fn measured_only() -> Self {
        Self {
            level: Level::TIMESTAMPS,
            tentative: true,
            measured_only: true,
            ..Self::default()
        }
    }

    /// Merges the decisions of two parts of a trace. The result is sampled if either part was, and has the
    /// newer settings.
    pub(crate) fn merge(self, other: Self) -> Self {
        let tentative = self.tentative && other.tentative;
        let later = std::cmp::max_by_key(self, other, |decision| decision.settings_version);
        Self { tentative, ..later }
    }
}

impl Quota {
    /// Triton's count: -1 is no limit.
    pub(crate) fn of(count: i64) -> Result<Option<Arc<Self>>, String> {
        match u64::try_from(count) {
            Ok(initial) => {
                let left = initial.into();
                Ok(Some(Arc::new(Self { initial, left })))
            }
            Err(_) if count == -1 => Ok(None),
            Err(_) => Err(format!("the trace count is {count}; use -1 for no limit")),
        }
    }

    pub(crate) fn left(&self) -> u64 {
        self.left.load(Relaxed)
    }

    pub(crate) fn spend(&self) -> bool {
        let spent = self
            .left
            .fetch_update(Relaxed, Relaxed, |left| left.checked_sub(1));
        spent.is_ok()
    }
}
