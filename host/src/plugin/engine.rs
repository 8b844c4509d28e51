//! The compiler, what plugins may import, and the clock that interrupts them.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, OnceLock};
use std::thread::Thread;
use std::time::Duration;

use tokio::runtime::{EnterGuard, Runtime};
use wasmtime::component::{HasSelf, Linker};

use super::bindings::Everything;
use super::cache::Cache;
use super::call::Sandbox;
use crate::support::thread;
use crate::{Error, config};

/// A deadline is a number of these that the call was running at. Counting them, instead of
/// comparing times, does not blame a plugin for a machine that is too busy to run it.
pub(super) const TICK: Duration = Duration::from_millis(10);

/// Ticks without a call after which the clock stops, so that an idle host uses no CPU.
const IDLE_TICKS: u32 = 20;

pub(crate) struct Engine {
    pub(super) wasm: wasmtime::Engine,
    pub(super) linker: Linker<Sandbox>,
    pub(super) cache: Option<Cache>,
    activity: Arc<Activity>,
    ticker: Thread,
    /// For the timers of WASI, once a plugin imports it. Otherwise wasmtime-wasi would start a
    /// runtime of its own for the whole process.
    runtime: OnceLock<Runtime>,
}

#[derive(Default)]
struct Activity {
    calls: AtomicUsize,
    asleep: AtomicBool,
    stopped: AtomicBool,
}

/// Keeps the clock running while a plugin does.
pub(super) struct Ticking<'a> {
    activity: &'a Activity,
    _runtime: Option<EnterGuard<'a>>,
}

impl Engine {
    pub(crate) fn new(cache: &config::Cache) -> Result<Arc<Self>, Error> {
        let system = |error| Error::system(format!("WebAssembly cannot run here: {error:#}"));
        let mut config = wasmtime::Config::new();
        config
            .epoch_interruption(true)
            // The default reserves 4 GiB of address space for each instance, and then nothing
            // starts under `ulimit -v`. A memory that outgrows this moves.
            .memory_reservation(64 << 20)
            .memory_reservation_for_growth(64 << 20)
            .memory_guard_size(64 << 10)
            .wasm_backtrace_max_frames(None);
        let wasm = wasmtime::Engine::new(&config).map_err(system)?;
        let mut linker = Linker::new(&wasm);
        Everything::add_to_linker::<_, HasSelf<_>>(&mut linker, |sandbox| sandbox)
            .map_err(system)?;

        super::wasi::add_to(&mut linker).map_err(system)?;

        let activity = Arc::<Activity>::default();
        let (engine, seen) = (wasm.clone(), activity.clone());
        let ticker = thread::spawn("epoch", move || tick(&engine, &seen))?;
        let cache_dir = cache.dir.as_deref().filter(|_| cache.enabled);
        Ok(Arc::new(Self {
            cache: cache_dir.and_then(|dir| Cache::open(dir, &wasm)),
            wasm,
            linker,
            activity,
            ticker: ticker.thread().clone(),
            runtime: OnceLock::new(),
        }))
    }

    pub(super) fn prepare_wasi(&self) -> Result<(), Error> {
        if self.runtime.get().is_none() {
            drop(self.runtime.set(thread::runtime("wasi")?));
        }
        Ok(())
    }

    pub(super) fn ticking(&self) -> Ticking<'_> {
        self.activity.calls.fetch_add(1, SeqCst);
        if self.activity.asleep.load(SeqCst) {
            self.ticker.unpark();
        }
        Ticking {
            activity: &self.activity,
            _runtime: self.runtime.get().map(Runtime::enter),
        }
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

impl Drop for Ticking<'_> {
    fn drop(&mut self) {
        self.activity.calls.fetch_sub(1, SeqCst);
    }
}

impl Drop for Engine {
    fn drop(&mut self) {
        // The last owner may be in a runtime of its own, where waiting is not allowed.
        self.runtime
            .take()
            .into_iter()
            .for_each(Runtime::shutdown_background);
        self.activity.stopped.store(true, SeqCst);
        self.ticker.unpark();
    }
}
