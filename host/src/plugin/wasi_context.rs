//! What WASI gives an instance: no files or network, and stdout and stderr as log lines.

use std::sync::Arc;

use bytes::Bytes;
use wasmtime::component::ResourceTable;
use wasmtime_wasi::WasiCtx;
use wasmtime_wasi::cli::{IsTerminal, StdoutStream};
use wasmtime_wasi::p2::{OutputStream, Pollable, StreamResult};

use super::context::PluginContext;

/// Streams, timers and the like, which live in the host's memory.
const MAX_HANDLES: usize = 1024;
const MAX_RANDOM_BYTES: u64 = 1 << 20;
const MAX_WRITE_BYTES: usize = 4096;

pub(super) struct Wasi {
    pub(super) context: WasiCtx,
    pub(super) table: ResourceTable,
}

/// Stdout or stderr. Each handle to it has its own unfinished line.
#[derive(Clone)]
struct Lines {
    context: Arc<PluginContext>,
    level: log::Level,
    line: Vec<u8>,
}

impl Wasi {
    pub(super) fn new(plugin: &Arc<PluginContext>) -> Self {
        let lines = |level| Lines {
            context: plugin.clone(),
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

impl Lines {
    fn end_line(&mut self) {
        if !self.line.is_empty() {
            self.context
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
    /// Claim to be a terminal. Otherwise language runtimes buffer their output until exit, and an instance
    /// never exits.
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
