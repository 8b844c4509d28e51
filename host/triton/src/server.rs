//! The host, which runs for as long as the process has a server.

use std::env::{var, var_os};
use std::sync::{Arc, Mutex, Once, PoisonError};
use std::time::Duration;

use arc_swap::{ArcSwapOption, Guard};
use spanloom::admin::Listener;
use spanloom::gpu::GpuCapture;
use spanloom::{Builder, Host, Level, Tracer};

use crate::api::{self, Options, Server};
use crate::{contain, logger};

/// The API version of Triton 2.51. A higher minor version only adds to the API.
const OLDEST_API: (u32, u32) = (1, 34);
const INVALID_ARGUMENT: u32 = 3;
const FLUSH_TIMEOUT: Duration = Duration::from_secs(5);

static RUNNING: ArcSwapOption<Running> = ArcSwapOption::const_empty();
/// The servers that have not been stopped. The lock is held while the host starts or stops.
static SERVERS: Mutex<Vec<Server>> = Mutex::new(Vec::new());

pub(crate) struct Running {
    host: Host,
    pub(crate) tracer: Tracer,
    pub(crate) gpu: GpuCapture,
    admin: Option<Listener>,
    process: u32,
}

pub(crate) fn running() -> Guard<Option<Arc<Running>>> {
    RUNNING.load()
}

interpose! {
    fn TRITONSERVER_ServerNew(server: *mut Server, options: Options) -> Error {
        let mut servers = SERVERS.lock().unwrap_or_else(PoisonError::into_inner);
        match contain(start) {
            Some(Err(problem @ spanloom::Error::System { .. })) => {
                log::error!("Spanloom is off: {problem}");
            }
            Some(Err(problem)) => {
                let message = logger::c_string(&format!("spanloom: {problem}"));
                return api::error_new(INVALID_ARGUMENT, message.as_ptr());
            }
            Some(Ok(())) | None => {}
        }
        let error = api::server_new(server, options);
        if error.is_null() {
            servers.push(*server);
            contain(prepare_gpus);
        } else if servers.is_empty() {
            contain(shut_down);
        }
        error
    }

    fn TRITONSERVER_ServerStop(server: Server) -> Error {
        // Flush finished traces first, because unloading a model may hang or crash.
        contain(|| running().as_ref().map(|running| running.host.flush(FLUSH_TIMEOUT / 5)));
        let error = api::server_stop(server);
        contain(|| forget(server));
        error
    }

    fn TRITONSERVER_ServerDelete(server: Server) -> Error {
        let error = api::server_delete(server);
        contain(|| forget(server));
        error
    }
}

impl Running {
    /// Whether some request may be traced at level `TENSORS`.
    pub(crate) fn may_record_tensors(&self) -> bool {
        self.tracer.needs_model()
            || self
                .host
                .trace_settings(None)
                .level
                .contains(Level::TENSORS)
    }
}

fn start() -> Result<(), spanloom::Error> {
    if running().is_some() {
        return Ok(());
    }
    logger::install();
    if let Some(reason) = unknown_api() {
        log::warn!("Spanloom is off, since {reason}; use `spanloom proxy` with this Triton");
        return Ok(());
    }
    let (host, admin) = Listener::build(settings())?;
    log::info!("Spanloom {} traces this server", env!("CARGO_PKG_VERSION"));
    RUNNING.store(Some(Arc::new(Running {
        tracer: host.tracer(),
        gpu: GpuCapture::new(&host)?,
        host,
        admin,
        process: std::process::id(),
    })));

    extern "C" fn at_exit() {
        contain(shut_down);
    }
    static REGISTERED: Once = Once::new();
    // SAFETY: the function lives as long as this library, and does not unwind.
    REGISTERED.call_once(|| _ = unsafe { libc::atexit(at_exit) });
    Ok(())
}

/// A request never waits for this, so without it the first requests' tensors would go unread.
fn prepare_gpus() {
    if let Some(running) = &*running()
        && running.may_record_tensors()
    {
        running.gpu.prepare_active();
    }
}

fn unknown_api() -> Option<String> {
    let (mut major, mut minor) = (0, 0);
    // SAFETY: it writes those two.
    unsafe { api::api_version(&mut major, &mut minor) }.succeeded();
    let (known, oldest) = OLDEST_API;
    if major != known || minor < oldest {
        return Some(format!(
            "Triton's API is version {major}.{minor}, and it knows {known}.{oldest} and later {known}.x"
        ));
    }
    api::missing_function().map(|name| format!("Triton lacks {}", name.to_string_lossy()))
}

fn settings() -> Builder {
    // Triton has handlers of its own for the signals that a plugin's trap would raise.
    let mut builder = Host::builder()
        .guest()
        .user_cache()
        .set("process.signal_traps", false);
    let is_named = var("OTEL_SERVICE_NAME").is_ok_and(|name| !name.is_empty())
        || var("OTEL_RESOURCE_ATTRIBUTES").is_ok_and(|pairs| pairs.contains("service.name"));
    if !is_named {
        builder = builder.set("resource.service.name", "triton-inference-server");
    }
    match var_os("SPANLOOM_CONFIG").filter(|path| !path.is_empty()) {
        Some(path) => builder.config_file(path),
        None => builder,
    }
}

fn forget(server: Server) {
    let mut servers = SERVERS.lock().unwrap_or_else(PoisonError::into_inner);
    servers.retain(|&known| known != server);
    if servers.is_empty() {
        shut_down();
    }
}

fn shut_down() {
    // A child that was forked and exits has none of the host's threads.
    if running()
        .as_ref()
        .is_some_and(|running| running.process == std::process::id())
        && let Some(running) = RUNNING.swap(None)
    {
        if let Some(admin) = &running.admin {
            admin.stop();
        }
        if let Err(unflushed) = running.host.shutdown(FLUSH_TIMEOUT) {
            log::warn!("{unflushed}");
        }
    }
}
