//! One running copy of a plugin, and the calls into it.

use std::sync::Arc;

use wasmtime::component::Resource;
use wasmtime::{Store, Trap, UpdateDeadline};

use super::bindings::declarations::Need;
use super::bindings::{Framing, enrichment, exchanges, formatting, naming, plugin, reading};
use super::call::{Call, CallTrace};
use super::code::Code;
use super::context::PluginContext;
use super::declared::{Declared, FileLayout};
use super::limiter::Limiter;
use super::sandbox::Sandbox;
use super::ticker::TICK;
use crate::support::text;

/// Starting may mean starting an interpreter, so it gets this many times a call's timeout.
const START_TIMEOUTS: u32 = 20;

pub(super) enum Failure {
    /// The plugin returned an error. The instance is sound.
    Refused(String),
    /// It trapped or met a limit. The instance cannot be used again.
    Trapped(String),
}

pub(super) struct Instance {
    store: Store<Sandbox>,
    plugin: plugin::Guest,
    enrichment: Option<enrichment::Guest>,
    naming: Option<naming::Guest>,
    formatting: Option<formatting::Guest>,
    reading: Option<reading::Guest>,
}

impl Failure {
    pub(super) fn cause(&self) -> &str {
        let (Self::Refused(cause) | Self::Trapped(cause)) = self;
        cause
    }
}

impl From<wasmtime::Error> for Failure {
    fn from(error: wasmtime::Error) -> Self {
        Self::Trapped(match error.downcast_ref() {
            Some(Trap::StackOverflow) => "it overflowed its stack".into(),
            Some(Trap::UnreachableCodeReached) => "it panicked or aborted".into(),
            _ => text::printable(&error.root_cause().to_string()),
        })
    }
}

fn returned<T>(returned: wasmtime::Result<Result<T, String>>) -> Result<T, Failure> {
    returned?.map_err(|error| Failure::Refused(text::printable(&error)))
}

/// A borrowed resource handle. A store runs one call at a time, so the handle's number is unused.
fn lent<T: 'static>() -> Resource<T> {
    Resource::new_borrow(0)
}

impl Instance {
    /// Instantiates the plugin. The caller must hold the guard from `Engine::enter`, here and in every
    /// other method.
    pub(super) fn new(code: &Code, context: &Arc<PluginContext>) -> Result<Self, Failure> {
        let sandbox = Sandbox {
            context: context.clone(),
            limiter: Limiter::new(context.settings.max_memory.0),
            metrics: code.engine.metrics.clone(),
            declared: Declared::default(),
            call: Call::default(),
            wasi: None,
        };
        let mut store = Store::new(&code.engine.wasm, sandbox);
        store.limiter(|sandbox| &mut sandbox.limiter);
        store.epoch_deadline_callback(|mut store| {
            store.data_mut().call.spend_time(TICK)?;
            Ok(UpdateDeadline::Continue(1))
        });
        let mut call = Call::new(context, CallTrace::None);
        call.timeout *= START_TIMEOUTS;
        begin(&mut store, call);

        let instance = code.pre.instantiate(&mut store)?;
        macro_rules! hook {
            ($hook:ident) => {
                (code
                    .$hook
                    .as_ref()
                    .map(|hook| hook.load(&mut store, &instance)))
                .transpose()?
            };
        }
        Ok(Self {
            plugin: code.plugin.load(&mut store, &instance)?,
            enrichment: hook!(enrichment),
            naming: hook!(naming),
            formatting: hook!(formatting),
            reading: hook!(reading),
            store,
        })
    }

    pub(super) fn describe(&mut self) -> Result<plugin::Description, Failure> {
        Ok(self.plugin.call_describe(&mut self.store)?)
    }

    pub(super) fn configure(&mut self, json: &str) -> Result<(), Failure> {
        let result = returned(self.plugin.call_configure(&mut self.store, json));
        let Sandbox { call, context, .. } = self.store.data_mut();
        call.settle(context, result.is_ok());
        result
    }

    /// Runs `hook` with the trace and limits of `call`, and hands `call` back.
    pub(super) fn run<T>(
        &mut self,
        call: &mut Call,
        hook: impl FnOnce(&mut Self) -> Result<T, Failure>,
    ) -> Result<T, Failure> {
        begin(&mut self.store, std::mem::take(call));
        let result = hook(self);
        let sandbox = self.store.data_mut();
        *call = std::mem::take(&mut sandbox.call);
        call.settle(&sandbox.context, result.is_ok());
        result
    }

    pub(super) fn is_oversized(&self) -> bool {
        self.store.data().limiter.is_oversized()
    }

    pub(super) fn apis(&mut self) -> Result<Vec<exchanges::Api>, Failure> {
        Ok(reader(&self.reading)?.call_apis(&mut self.store)?)
    }

    pub(super) fn read(
        &mut self,
        exchange: &exchanges::Exchange,
    ) -> Result<Option<exchanges::Reading>, Failure> {
        returned(reader(&self.reading)?.call_read(&mut self.store, exchange))
    }

    pub(super) fn enrich_and_name(&mut self) -> Result<(), Failure> {
        if let Some(hook) = &self.enrichment {
            returned(hook.call_enrich(&mut self.store, lent(), lent()))?;
        }
        if let Some(hook) = &self.naming {
            for (span, name) in returned(hook.call_name(&mut self.store, lent()))? {
                self.store.data_mut().editor().set_name(span, &name)?;
            }
        }
        Ok(())
    }

    pub(super) fn frame(&mut self) -> Result<Framing, Failure> {
        Ok(formatter(&self.formatting)?.call_frame(&mut self.store)?)
    }

    pub(super) fn take_needs(&mut self) -> Vec<Need> {
        std::mem::take(&mut self.store.data_mut().declared.needs)
    }

    pub(super) fn file_layout(&self) -> FileLayout {
        self.store.data().declared.layout
    }

    pub(super) fn format(&mut self) -> Result<(), Failure> {
        returned(formatter(&self.formatting)?.call_format(&mut self.store, lent(), lent()))
    }

    pub(super) fn finish(&mut self) -> Result<(), Failure> {
        returned(formatter(&self.formatting)?.call_finish(&mut self.store, lent()))
    }
}

fn formatter(hook: &Option<formatting::Guest>) -> Result<&formatting::Guest, Failure> {
    (hook.as_ref()).ok_or_else(|| Failure::Refused("it is not a formatter".into()))
}

fn reader(hook: &Option<reading::Guest>) -> Result<&reading::Guest, Failure> {
    (hook.as_ref()).ok_or_else(|| Failure::Refused("it is not a reader".into()))
}

fn begin(store: &mut Store<Sandbox>, call: Call) {
    // This bounds what one host call's arguments can make the host allocate, before any of our
    // own code sees them.
    store.set_hostcall_fuel((1 << 20) + 2 * call.size);
    store.set_epoch_deadline(1);
    store.data_mut().limiter.extra_memory = call.extra_memory;
    store.data_mut().call = call;
}
