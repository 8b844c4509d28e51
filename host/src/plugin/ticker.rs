//! The epoch clock that interrupts plugins. It ticks only while a plugin runs, so an idle host uses no CPU.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::thread::Thread;
use std::time::Duration;

use crate::Error;
use crate::support::thread;

/// Timeouts count the ticks that a call observes while running. Unlike wall time, this does not penalize a
/// plugin when the machine is too busy to schedule it.
pub(super) const TICK: Duration = Duration::from_millis(10);

/// Ticks in a row with no call running, after which the clock stops until the next call.
const IDLE_TICKS: u32 = 2;

pub(super) struct Ticker {
    activity: Arc<Activity>,
    thread: Thread,
}

#[derive(Default)]
struct Activity {
    calls: AtomicUsize,
    asleep: AtomicBool,
    stopped: AtomicBool,
}

/// Keeps the clock running.
pub(super) struct TickGuard<'a>(&'a Activity);

impl Ticker {
    pub(super) fn start(engine: wasmtime::Engine) -> Result<Self, Error> {
        let activity = Arc::<Activity>::default();
        let shared = activity.clone();
        let thread = thread::spawn("epoch", move || tick(&engine, &shared))?
            .thread()
            .clone();
        Ok(Self { activity, thread })
    }

    pub(super) fn guard(&self) -> TickGuard<'_> {
        self.activity.calls.fetch_add(1, SeqCst);
        if self.activity.asleep.load(SeqCst) {
            self.thread.unpark();
        }
        TickGuard(&self.activity)
    }
}

fn tick(engine: &wasmtime::Engine, activity: &Activity) {
    let mut idle = 0;
    while !activity.stopped.load(SeqCst) {
        std::thread::sleep(TICK);
        engine.increment_epoch();
        idle = if activity.calls.load(SeqCst) == 0 {
            idle + 1
        } else {
            0
        };
        if idle == IDLE_TICKS {
            // A call either is seen here, or sees `asleep` and wakes this thread.
            activity.asleep.store(true, SeqCst);
            if activity.calls.load(SeqCst) == 0 {
                std::thread::park();
            }
            activity.asleep.store(false, SeqCst);
            idle = 0;
        }
    }
}

impl Drop for TickGuard<'_> {
    fn drop(&mut self) {
        self.0.calls.fetch_sub(1, SeqCst);
    }
}

impl Drop for Ticker {
    fn drop(&mut self) {
        self.activity.stopped.store(true, SeqCst);
        self.thread.unpark();
    }
}
