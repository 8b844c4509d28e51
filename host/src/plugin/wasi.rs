//! WASI 0.2, for plugins whose language needs it: clocks, randomness, and stdout and stderr as log
//! lines. The interfaces for files, sockets and the environment are there, and hold nothing.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use wasmtime::Result;
use wasmtime::component::{HasSelf, Linker, Resource, ResourceTable};
use wasmtime_wasi::cli::{IsTerminal, StdoutStream};
use wasmtime_wasi::clocks::WasiClocksView;
use wasmtime_wasi::p2::bindings::clocks::monotonic_clock::{self, Host};
use wasmtime_wasi::p2::{DynPollable, OutputStream, Pollable, StreamResult};
use wasmtime_wasi::{WasiCtx, WasiCtxView, WasiView};

use super::call::Sandbox;
use super::profile::Profile;

const PACKAGES: [&str; 6] = ["cli", "clocks", "filesystem", "io", "random", "sockets"];
/// Streams, timers and the like, which live in the host's memory.
const MAX_HANDLES: usize = 1024;
const MAX_RANDOM_BYTES: u64 = 1 << 20;
const MAX_WRITE_BYTES: usize = 4096;

pub(super) struct Wasi {
    context: WasiCtx,
    table: ResourceTable,
}

/// Stdout or stderr. Each handle to it has its own unfinished line.
#[derive(Clone)]
struct Lines {
    profile: Arc<Profile>,
    level: log::Level,
    line: Vec<u8>,
}

/// Whether an import is one of WASI's that the sandbox has.
pub(super) fn provides(import: &str) -> bool {
    let package = import
        .strip_prefix("wasi:")
        .and_then(|rest| rest.split_once('/'));
    package.is_some_and(|(package, rest)| PACKAGES.contains(&package) && rest.contains("@0.2."))
}

pub(super) fn add_to(linker: &mut Linker<Sandbox>) -> Result<()> {
    wasmtime_wasi::p2::add_to_linker_sync(linker)?;
    monotonic_clock::add_to_linker::<_, HasSelf<_>>(linker.allow_shadowing(true), |sandbox| sandbox)
}

impl Wasi {
    fn new(profile: &Arc<Profile>) -> Self {
        let lines = |level| Lines {
            profile: profile.clone(),
            level,
            line: Vec::new(),
        };
        let context = WasiCtx::builder()
            .stdout(lines(log::Level::Info))
            .stderr(lines(log::Level::Warn))
            .max_random_size(MAX_RANDOM_BYTES)
            .allow_tcp(false)
            .allow_udp(false)
            .allow_ip_name_lookup(false)
            .build();
        let mut table = ResourceTable::new();
        table.set_max_capacity(MAX_HANDLES);
        Self { context, table }
    }
}

impl WasiView for Sandbox {
    fn ctx(&mut self) -> WasiCtxView<'_> {
        let wasi = self
            .wasi
            .get_or_insert_with(|| Wasi::new(&self.profile).into());
        WasiCtxView {
            ctx: &mut wasi.context,
            table: &mut wasi.table,
        }
    }
}

// Epochs cannot interrupt a sleep, and a timer is the only thing here to wait for. So a timer's
// whole length counts against the deadline when it is set.
impl Host for Sandbox {
    fn now(&mut self) -> Result<u64> {
        self.clocks().now()
    }

    fn resolution(&mut self) -> Result<u64> {
        self.clocks().resolution()
    }

    fn subscribe_instant(&mut self, when: u64) -> Result<Resource<DynPollable>> {
        let now = self.now()?;
        self.subscribe_duration(when.saturating_sub(now))
    }

    fn subscribe_duration(&mut self, nanos: u64) -> Result<Resource<DynPollable>> {
        self.call.spend_time(Duration::from_nanos(nanos))?;
        self.clocks().subscribe_duration(nanos)
    }
}

impl Lines {
    fn end_line(&mut self) {
        if !self.line.is_empty() {
            self.profile
                .log(self.level, String::from_utf8_lossy(&self.line).trim_end());
            self.line.clear();
        }
    }
}

impl Drop for Lines {
    fn drop(&mut self) {
        self.end_line();
    }
}

impl IsTerminal for Lines {
    /// Runtimes hold back what they print to anything else, and an instance never exits.
    fn is_terminal(&self) -> bool {
        true
    }
}

impl StdoutStream for Lines {
    fn p2_stream(&self) -> Box<dyn OutputStream> {
        Box::new(self.clone())
    }

    /// Only WASI 0.3 asks for this.
    fn async_stream(&self) -> Box<dyn tokio::io::AsyncWrite + Send + Sync> {
        Box::new(tokio::io::sink())
    }
}

#[async_trait::async_trait]
impl Pollable for Lines {
    async fn ready(&mut self) {}
}

impl OutputStream for Lines {
    fn write(&mut self, bytes: Bytes) -> StreamResult<()> {
        for piece in bytes.split_inclusive(|&byte| byte == b'\n') {
            let room = MAX_WRITE_BYTES - self.line.len();
            self.line.extend(piece.iter().take(room));
            if piece.ends_with(b"\n") {
                self.end_line();
            }
        }
        Ok(())
    }

    fn flush(&mut self) -> StreamResult<()> {
        Ok(())
    }

    fn check_write(&mut self) -> StreamResult<usize> {
        Ok(MAX_WRITE_BYTES)
    }
}
