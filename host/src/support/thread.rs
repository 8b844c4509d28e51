//! The host's own threads.

use std::thread::{Builder, JoinHandle};

use crate::Error;

/// A plugin that recurses without end aborts the process on a small stack instead of trapping,
/// so plugins run only on threads made here.
const STACK_BYTES: usize = 4 << 20;

pub(crate) fn spawn<T: Send + 'static>(
    role: &str,
    body: impl FnOnce() -> T + Send + 'static,
) -> Result<JoinHandle<T>, Error> {
    let builder = Builder::new().name(format!("spanloom-{role}"));
    (builder.stack_size(STACK_BYTES).spawn(body))
        .map_err(|error| Error::System(format!("cannot start the {role} thread: {error}")))
}

/// Runs `body` away from the caller's stack and async runtime, and waits for it.
pub(crate) fn run<T: Send + 'static>(
    role: &str,
    body: impl FnOnce() -> Result<T, Error> + Send + 'static,
) -> Result<T, Error> {
    (spawn(role, body)?.join()).unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}
