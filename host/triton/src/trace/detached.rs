//! Steps whose traces no longer hold their tree open, and may still be used.
//!
//! A decoupled model can keep working after its request is released, and a BLS call that it makes then
//! reads the request's trace pointer. Without a tracer the pointer is null, but with ours it must stay
//! valid.

use std::sync::{Arc, LazyLock, OnceLock, Weak};

use crate::Registry;
use crate::api::{self, Trace};
use crate::step::{OpenStep, Step, Tree};

static STEPS: Registry<u64, (Weak<Tree>, Weak<Step>)> = LazyLock::new(Default::default);

/// Keeps a released trace alive. It is owned by its step, which lives as long as its tree or its backend's
/// response factory.
pub(crate) struct Detached {
    id: u64,
    /// Set when Triton releases the trace, if we created it.
    trace: OnceLock<Owned>,
}

struct Owned(Trace);

pub(super) fn add(id: u64, OpenStep { tree, step }: OpenStep) {
    STEPS.insert(id, (Arc::downgrade(&tree), Arc::downgrade(&step)));
    let trace = OnceLock::new();
    step.detached.get_or_init(|| Detached { id, trace });
}

/// # Safety
///
/// `trace` is live, and ours to delete.
pub(super) unsafe fn delete_with_its_step(id: u64, trace: Trace) {
    let (owned, step) = (Owned(trace), STEPS.get(&id).map(|entry| entry.1.clone()));
    if let Some(step) = step.and_then(|step| step.upgrade())
        && let Some(detached) = step.detached.get()
    {
        detached.trace.get_or_init(|| owned);
    }
}

pub(super) fn step(id: u64) -> Option<OpenStep> {
    let (tree, step) = STEPS.get(&id)?.clone();
    Some(OpenStep {
        tree: tree.upgrade()?,
        step: step.upgrade()?,
    })
}

impl Drop for Detached {
    fn drop(&mut self) {
        STEPS.remove(&self.id);
    }
}

impl Drop for Owned {
    fn drop(&mut self) {
        // SAFETY: see `delete_with_its_step`.
        unsafe { api::trace_delete(self.0) }.succeeded();
    }
}
