//! One runtime for each core.

use tokio::runtime::{Handle, Runtime};

use crate::Error;
use crate::support::thread;

const MAX_RUNTIMES: usize = 16;

/// A connection stays on one of these with all its streams and upstream connections, since waking
/// another thread for a message costs more than handling it. Dropping them cancels what is open.
pub(crate) struct Runtimes(Vec<Runtime>);

impl Runtimes {
    pub(crate) fn start(role: &str) -> Result<Self, Error> {
        let count = std::thread::available_parallelism().map_or(1, usize::from);
        let runtimes = (0..count.min(MAX_RUNTIMES)).map(|_| thread::runtime(role));
        runtimes.collect::<Result<_, _>>().map(Self)
    }

    pub(crate) fn handles(&self) -> Vec<Handle> {
        self.0.iter().map(Runtime::handle).cloned().collect()
    }
}
