//! What the host keeps for an instance, and for the call that it is in.

use std::sync::Arc;
use std::time::Duration;

use wasmtime::component::Resource;
use wasmtime::{Result, bail};

use super::bindings::{host, logging, types};
use super::engine::TICK;
use super::limiter::Limiter;
use super::profile::Profile;
use crate::model::{OVERHEAD, Trace};

/// A call gets this much more time for each byte of its trace: several times what it takes to
/// format a byte of a tensor.
const NANOS_PER_BYTE: u64 = 200;
/// And this many more bytes to move. Text is up to seven times the size of the data it shows.
const TRANSFER_PER_BYTE: usize = 16;

/// The data of an instance's store.
pub(super) struct Sandbox {
    pub(super) profile: Arc<Profile>,
    pub(super) limiter: Limiter,
    pub(super) call: Call,
    /// Made when the plugin first uses WASI.
    pub(super) wasi: Option<Box<super::wasi::Wasi>>,
}

#[derive(Default)]
pub(super) struct Call {
    pub(super) subject: Subject,
    /// What takes back each edit so far.
    pub(super) undo: Vec<Undo>,
    pub(super) output: Vec<u8>,
    pub(super) terminal: Terminal,
    /// The bytes of the subject, which its limits grow with.
    pub(super) size: usize,
    pub(super) timeout: Duration,
    /// Time used: ticks, and sleep.
    used: Duration,
    max_bytes: usize,
    bytes: usize,
}

pub(super) type Undo = Box<dyn FnOnce(&mut Trace) + Send>;

#[derive(Default)]
pub(super) enum Subject {
    #[default]
    None,
    Editable(Trace),
    Frozen(Arc<Trace>),
}

/// What a formatter may know about its reader.
#[derive(Clone, Copy, Default)]
pub(crate) struct Terminal {
    pub(crate) columns: Option<u32>,
    pub(crate) color: bool,
}

impl Call {
    pub(super) fn new(profile: &Profile, subject: Subject) -> Self {
        let size = subject
            .trace()
            .map_or(0, |trace| trace.weight() + trace.tensor_bytes());
        Self {
            subject,
            size,
            timeout: profile.settings.timeout.0
                + Duration::from_nanos(size as u64 * NANOS_PER_BYTE),
            max_bytes: profile
                .settings
                .max_transfer
                .0
                .saturating_add(size * TRANSFER_PER_BYTE),
            ..Self::default()
        }
    }

    /// Counts time against the deadline. A tick may come just after the call began, so one is free.
    pub(super) fn spend_time(&mut self, time: Duration) -> Result<()> {
        self.used = self.used.saturating_add(time);
        if self.used > self.timeout + TICK {
            bail!(
                "it ran past its `timeout` ({} ms for this call)",
                self.timeout.as_millis()
            );
        }
        Ok(())
    }

    /// Counts bytes that cross the boundary, either way. Call it before allocating them.
    pub(super) fn spend(&mut self, bytes: usize) -> Result<()> {
        self.bytes = self.bytes.saturating_add(bytes);
        if self.bytes > self.max_bytes {
            bail!(
                "it read, wrote and logged more than its `max_transfer` ({} bytes for this call)",
                self.max_bytes
            );
        }
        Ok(())
    }
}

impl Subject {
    pub(super) fn trace(&self) -> Result<&Trace> {
        match self {
            Self::Editable(trace) => Ok(trace),
            Self::Frozen(trace) => Ok(trace),
            Self::None => bail!("this call has no trace"),
        }
    }
}

impl types::Host for Sandbox {}

impl host::Host for Sandbox {}

impl logging::Host for Sandbox {
    fn log(&mut self, level: logging::Level, message: String) -> Result<()> {
        self.call.spend(OVERHEAD + message.len())?;
        let level = match level {
            logging::Level::Debug => log::Level::Debug,
            logging::Level::Info => log::Level::Info,
            logging::Level::Warn => log::Level::Warn,
            logging::Level::Error => log::Level::Error,
        };
        self.profile.log(level, &message);
        Ok(())
    }
}

impl host::HostOutput for Sandbox {
    fn write(&mut self, _: Resource<host::Output>, bytes: Vec<u8>) -> Result<()> {
        self.call.spend(bytes.len())?;
        self.call.output.extend_from_slice(&bytes);
        Ok(())
    }

    fn columns(&mut self, _: Resource<host::Output>) -> Result<Option<u32>> {
        Ok(self.call.terminal.columns)
    }

    fn color(&mut self, _: Resource<host::Output>) -> Result<bool> {
        Ok(self.call.terminal.color)
    }

    fn drop(&mut self, _: Resource<host::Output>) -> Result<()> {
        Ok(())
    }
}
