//! Syncs files to disk in the background, so that writers never wait for a sync.

use std::fs::File;
use std::os::unix::fs::MetadataExt;
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use super::sync::{Condvar, Mutex};
use super::thread;
use super::throttle::Throttle;

/// The delay before a sync. Including the sync itself, a write should reach the disk within a second.
const DELAY: Duration = Duration::from_millis(500);

/// Syncs written files on a thread that starts with the first write. Dropping it syncs the remaining
/// files and waits for the thread.
#[derive(Default)]
pub(crate) struct Syncer {
    shared: Arc<Shared>,
    thread: Option<JoinHandle<()>>,
}

#[derive(Default)]
struct Shared {
    state: Mutex<State>,
    wake: Condvar,
}

#[derive(Default)]
struct State {
    written: Vec<Arc<File>>,
    is_closed: bool,
}

impl Syncer {
    /// Schedules a sync of `file`. Call it after each write.
    pub(crate) fn note(&mut self, file: &Arc<File>) {
        if self.thread.is_none() {
            let shared = self.shared.clone();
            self.thread = thread::spawn("sync", move || shared.run()).ok();
        }
        let written = &mut self.shared.state.lock().written;
        if self.thread.is_some() && !written.iter().any(|known| Arc::ptr_eq(known, file)) {
            written.push(file.clone());
            self.shared.wake.notify_one();
        }
    }
}

impl Shared {
    fn run(&self) {
        let warnings = Throttle::new(1);
        loop {
            let mut state = self.state.lock();
            while state.written.is_empty() {
                if state.is_closed {
                    return;
                }
                state = self.wake.wait(state, None);
            }
            state = (self.wake).wait_while(state, |state| !state.is_closed, Instant::now() + DELAY);
            let written = std::mem::take(&mut state.written);
            drop(state);
            for file in written {
                let is_deleted = file.metadata().is_ok_and(|found| found.nlink() == 0);
                if !is_deleted && let Err(error) = file.sync_data() {
                    warnings.warn(format_args!(
                        "a file cannot be synced, so a power cut may lose more: {error}"
                    ));
                }
            }
        }
    }
}

impl Drop for Syncer {
    fn drop(&mut self) {
        self.shared.state.lock().is_closed = true;
        self.shared.wake.notify_one();
        drop(self.thread.take().map(JoinHandle::join));
    }
}
