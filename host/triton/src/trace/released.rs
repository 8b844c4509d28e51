//! Traces that Triton has released while their model may still use them.
//!
//! A decoupled model can go on working after its request is released, and a BLS call that it then
//! makes reads the request's trace. Without a tracer that is null, so we must not leave it dangling.

use std::sync::{Arc, LazyLock, Weak};

use crate::Registry;
use crate::api::{self, Trace};
use crate::step::{OpenStep, Step, Tree};

static STEPS: Registry<u64, (Weak<Tree>, Weak<Step>)> = LazyLock::new(Default::default);

/// Its step owns it, and lives as long as its tree or its backend's response factory.
pub(crate) struct Released {
    id: u64,
    /// Absent if it is another tracer's.
    owned: Option<Trace>,
}

/// # Safety
///
/// `owned` is live, and ours to delete.
pub(super) unsafe fn keep(id: u64, open: Option<OpenStep>, owned: Option<Trace>) {
    let released = Released { id, owned };
    if let Some(OpenStep { tree, step }) = open {
        STEPS.insert(id, (Arc::downgrade(&tree), Arc::downgrade(&step)));
        step.released.get_or_init(|| released);
    }
}

pub(super) fn step(id: u64) -> Option<OpenStep> {
    let (tree, step) = STEPS.get(&id)?.clone();
    Some(OpenStep {
        tree: tree.upgrade()?,
        step: step.upgrade()?,
    })
}

impl Drop for Released {
    fn drop(&mut self) {
        STEPS.remove(&self.id);
        if let Some(trace) = self.owned {
            // SAFETY: see `keep`.
            unsafe { api::trace_delete(trace) }.succeeded();
        }
    }
}
