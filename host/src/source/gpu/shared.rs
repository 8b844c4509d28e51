//! What the requests' threads and the waiter have in common.

use std::any::Any;
use std::collections::HashMap;
use std::sync::{Arc, OnceLock};

use crossbeam_channel::Sender;

use super::driver::{Context, Current, Driver, Failure, Stream};
use super::resources::Resources;
use super::waiter::{InFlight, Message, Work};
use super::{GpuStats, why};
use crate::config;
use crate::support::sync::Mutex;

const MAX_CONTEXTS: usize = 32;

/// Keeps a caller's context or stream alive.
pub(super) type Owner = Option<Arc<dyn Any + Send + Sync>>;

pub(super) struct Shared {
    pub(super) settings: config::Gpu,
    pub(super) stats: Mutex<GpuStats>,
    /// Each context's resources, or why it has none.
    pub(super) contexts: Mutex<HashMap<Context, Result<Arc<Resources>, &'static str>>>,
    /// The primary context of each device that has been asked for, or why it has none.
    pub(super) primaries: Mutex<HashMap<u32, Result<Context, &'static str>>>,
    /// Request threads do not log, so they leave their last failure here.
    pub(super) failure: Mutex<Option<Failure>>,
    /// Loaded on first use, since a child that is forked after `cuInit` cannot use CUDA.
    driver: OnceLock<Result<Driver, String>>,
    messages: Sender<Message>,
}

/// A stream that work can be queued on, with its context current.
pub(super) struct Entered {
    pub(super) context: Context,
    _current: Option<Current>,
}

impl Shared {
    pub(super) fn new(settings: config::Gpu, messages: Sender<Message>) -> Arc<Self> {
        Arc::new(Self {
            settings,
            stats: Mutex::default(),
            contexts: Mutex::default(),
            primaries: Mutex::default(),
            failure: Mutex::default(),
            driver: OnceLock::new(),
            messages,
        })
    }

    /// On a request's thread this is quick, since the engine has initialised CUDA by then.
    pub(super) fn driver(&self) -> Result<Driver, &String> {
        let load =
            || Driver::load().inspect_err(|cause| self.send(Message::NoDriver(cause.clone())));
        self.driver.get_or_init(load).as_ref().copied()
    }

    /// Checks that work can be queued on `stream`, and makes its context current. A default stream is
    /// resolved in `within`, or else in the current context.
    pub(super) fn enter(
        &self,
        stream: Stream,
        within: Option<Context>,
    ) -> Result<Entered, &'static str> {
        let driver = self.driver().or(Err(why::NO_DRIVER))?;
        let failed = |failure| self.note(failure);
        let enter = |context| driver.enter(context).map_err(failed);
        let mut current = within.map(enter).transpose()?;
        let context = driver.context_of(stream).map_err(failed)?;
        // Do not switch contexts for a default stream. The current context may be a green context, whose
        // default stream differs from that of its primary context.
        if current.is_none() && !stream.is_default() {
            current = Some(enter(context)?);
        }
        if driver.is_capturing(stream).map_err(failed)? {
            return Err(why::GRAPH_CAPTURE);
        }
        Ok(Entered {
            context,
            _current: current,
        })
    }

    /// The resources of `context`. For a new context, asks the waiter to allocate them and returns
    /// `NOT_PREPARED`.
    pub(super) fn resources(
        &self,
        context: Context,
        owner: Owner,
    ) -> Result<Arc<Resources>, &'static str> {
        let mut contexts = self.contexts.lock();
        if let Some(resources) = contexts.get(&context) {
            return resources.clone();
        }
        if contexts.len() < MAX_CONTEXTS {
            contexts.insert(context, Err(why::NOT_PREPARED));
            drop(contexts);
            self.send(Message::PrepareContext(context, owner));
        }
        Err(why::NOT_PREPARED)
    }

    /// The primary context of `device`. For a new device, asks the waiter to prepare it and returns
    /// `NOT_PREPARED`.
    pub(super) fn primary(&self, device: u32) -> Result<Context, &'static str> {
        let mut primaries = self.primaries.lock();
        if let Some(primary) = primaries.get(&device) {
            return *primary;
        }
        if primaries.len() < MAX_CONTEXTS {
            primaries.insert(device, Err(why::NOT_PREPARED));
            drop(primaries);
            self.send(Message::PrepareDevice(device, None));
        }
        Err(why::NOT_PREPARED)
    }

    /// The context in which to resolve a default stream on `device`. `None` if there is no device or the
    /// stream is not a default one.
    pub(super) fn default_context(
        &self,
        stream: Stream,
        device: Option<u32>,
    ) -> Result<Option<Context>, &'static str> {
        let device = device.filter(|_| stream.is_default());
        device.map(|device| self.primary(device)).transpose()
    }

    /// Hands the waiter work whose event has been recorded on `stream`.
    pub(super) fn wait_for(&self, work: impl Work + 'static, stream: Stream) {
        self.stats.lock().in_flight += 1;
        self.send(Message::Wait(InFlight::new(Box::new(work), stream)));
    }

    pub(super) fn send(&self, message: Message) {
        // Sending fails only for a timer that outlives the waiter. Its span then has no device time.
        drop(self.messages.send(message));
    }

    pub(super) fn note(&self, failure: Failure) -> &'static str {
        *self.failure.lock() = Some(failure);
        why::DRIVER_ERROR
    }
}
