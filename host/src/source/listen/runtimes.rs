//! One runtime for each core.

use std::thread::JoinHandle;

use tokio::runtime::{Builder, Handle};
use tokio::sync::watch;

use crate::Error;
use crate::support::thread;

const MAX_RUNTIMES: usize = 16;

/// Single-threaded runtimes that serve connections. A connection stays on one runtime with all its streams
/// and upstream connections, since waking another thread for a message costs more than handling it. Dropping
/// this cancels the open connections.
pub(crate) struct Runtimes {
    handles: Vec<Handle>,
    threads: Vec<JoinHandle<()>>,
    stop: watch::Sender<()>,
}

impl Runtimes {
    pub(crate) fn start(role: &str) -> Result<Self, Error> {
        let count = std::thread::available_parallelism().map_or(1, usize::from);
        let mut all = Self {
            handles: Vec::new(),
            threads: Vec::new(),
            stop: watch::Sender::new(()),
        };
        for _ in 0..count.min(MAX_RUNTIMES) {
            let runtime = (Builder::new_current_thread().enable_all().build())
                .map_err(|error| thread::refused(role, &error))?;
            all.handles.push(runtime.handle().clone());
            let mut stop = all.stop.subscribe();
            let run = move || drop(runtime.block_on(stop.changed()));
            all.threads.push(thread::spawn(role, run)?);
        }
        Ok(all)
    }

    pub(crate) fn handles(&self) -> Vec<Handle> {
        self.handles.clone()
    }
}

impl Drop for Runtimes {
    fn drop(&mut self) {
        self.stop.send_replace(());
        for thread in self.threads.drain(..) {
            drop(thread.join());
        }
    }
}
