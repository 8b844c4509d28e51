//! The compiler, and what plugins may import.

use std::sync::{Arc, OnceLock};

use rustix::process::{Resource, getrlimit};
use tokio::runtime::{EnterGuard, Runtime};
use wasmtime::component::{HasSelf, Linker};

use super::bindings::Everything;
use super::cache::Cache;
use super::sandbox::Sandbox;
use super::ticker::{TickGuard, Ticker};
use crate::metrics::Metrics;
use crate::support::thread;
use crate::{Error, config};

pub(crate) struct Engine {
    pub(super) wasm: wasmtime::Engine,
    pub(super) linker: Linker<Sandbox>,
    pub(super) cache: Option<Cache>,
    /// Absent while metrics are off.
    pub(super) metrics: Option<Arc<Metrics>>,
    ticker: Ticker,
    /// For the timers of WASI, once a plugin imports it. Otherwise wasmtime-wasi would start a
    /// runtime of its own for the whole process.
    runtime: OnceLock<Runtime>,
}

impl Engine {
    pub(crate) fn new(
        settings: &config::Config,
        metrics: Option<Arc<Metrics>>,
    ) -> Result<Arc<Self>, Error> {
        let system = |error| Error::system(format!("WebAssembly cannot run here: {error:#}"));
        let mut config = wasmtime::Config::new();
        config
            .epoch_interruption(true)
            // A copy-on-write image is a file in memory, which counts against `ulimit -f`.
            .memory_init_cow(getrlimit(Resource::Fsize).current.is_none())
            .signals_based_traps(settings.process.signal_traps)
            .wasm_backtrace_max_frames(None);
        // By default each instance reserves 4 GiB of address space, so that its loads and stores need no
        // bounds checks. Nothing starts that way under `ulimit -v`, which an engine may also set later.
        if getrlimit(Resource::As).current.is_some() || settings.process.is_guest {
            config
                .memory_reservation(64 << 20)
                .memory_reservation_for_growth(64 << 20)
                .memory_guard_size(64 << 10);
        }
        let wasm = wasmtime::Engine::new(&config).map_err(system)?;
        let mut linker = Linker::new(&wasm);
        Everything::add_to_linker::<_, HasSelf<_>>(&mut linker, |sandbox| sandbox)
            .map_err(system)?;

        super::wasi::add_to(&mut linker).map_err(system)?;

        let ticker = Ticker::start(wasm.clone())?;
        let cache = &settings.cache;
        let cache_dir = cache.dir.as_deref().filter(|_| cache.enabled);
        Ok(Arc::new(Self {
            cache: cache_dir.and_then(|dir| Cache::open(dir, &wasm)),
            wasm,
            linker,
            metrics,
            ticker,
            runtime: OnceLock::new(),
        }))
    }

    pub(super) fn prepare_wasi(&self) -> Result<(), Error> {
        if self.runtime.get().is_none() {
            drop(self.runtime.set(thread::runtime("wasi")?));
        }
        Ok(())
    }

    /// Hold this while a plugin runs.
    pub(super) fn enter(&self) -> (TickGuard<'_>, Option<EnterGuard<'_>>) {
        (self.ticker.guard(), self.runtime.get().map(Runtime::enter))
    }
}

impl Drop for Engine {
    fn drop(&mut self) {
        // The engine may be dropped inside another async runtime, where blocking is not allowed.
        if let Some(runtime) = self.runtime.take() {
            runtime.shutdown_background();
        }
    }
}
