//! How a source of HTTP exchanges finds the readers that are in force.

use std::sync::{Arc, Weak};

use super::{Host, Running};
use crate::plugin::Current;
use crate::plugin::reader::Routes;
use crate::support::fork::Process;
use crate::support::thread;

/// A handle to the current routes. It follows reloads and forks, and does not keep the host alive.
#[derive(Clone)]
pub(crate) struct LiveRoutes {
    plugins: Current,
    process: Process,
    host: Weak<Running>,
}

impl Host {
    /// The first call loads the built-in reader, and blocks while that compiles.
    pub(crate) fn live_routes(&self) -> LiveRoutes {
        let running = self.running();
        let load = || {
            running
                .reloader()?
                .begin_reading_http(&running.config, &running.pipeline)
        };
        if running.pipeline.recorder.process.is_current()
            && running.reloader.is_some()
            && let Err(error) = thread::run("reload", load)
        {
            log::error!("no API is read, so requests get plain spans: {error}");
        }
        LiveRoutes {
            plugins: running.pipeline.plugins.clone(),
            process: running.pipeline.recorder.process,
            host: Arc::downgrade(&self.0),
        }
    }
}

impl LiveRoutes {
    pub(crate) fn get(&self) -> Arc<Routes> {
        if self.process.is_current() {
            return self.plugins.load().routes.clone();
        }
        // A forked child cannot use its parent's instances.
        let of_child =
            |host: Arc<Running>| Some(host.here()?.pipeline.plugins.load().routes.clone());
        self.host.upgrade().and_then(of_child).unwrap_or_default()
    }
}
