//! The data of an instance's store, and the imports that have nothing to do with a trace.

use std::sync::Arc;
use std::time::Duration;

use wasmtime::component::Resource;
use wasmtime::{Result, format_err};

use super::bindings::{declarations, exchanges, host, logging, packed, store, types};
use super::call::Call;
use super::context::PluginContext;
use super::declared::{Declared, FileLayout};
use super::limiter::Limiter;
use super::wasi_context::Wasi;
use crate::metrics::{Definition, Kind, Metrics};
use crate::model::OVERHEAD;
use crate::support::text;

pub(super) struct Sandbox {
    pub(super) context: Arc<PluginContext>,
    pub(super) limiter: Limiter,
    pub(super) metrics: Option<Arc<Metrics>>,
    pub(super) declared: Declared,
    pub(super) call: Call,
    /// Made when the plugin first uses WASI.
    pub(super) wasi: Option<Box<Wasi>>,
}

impl exchanges::Host for Sandbox {}

impl packed::Host for Sandbox {}

impl types::Host for Sandbox {}

impl host::Host for Sandbox {}

impl declarations::Host for Sandbox {
    fn declare_key(&mut self, key: String) -> Result<u32> {
        self.declared.add_key(key)
    }

    fn declare_selection(&mut self, selection: packed::Selection) -> Result<u32> {
        self.declared.add_selection(selection)
    }

    fn declare_instrument(&mut self, instrument: declarations::Instrument) -> Result<Option<u32>> {
        let Some(metrics) = &self.metrics else {
            return Ok(None);
        };
        let name = text::head(&instrument.name, 128).to_owned();
        let number = metrics.declare(Definition {
            name: instrument.name,
            unit: instrument.unit,
            description: instrument.description,
            kind: match instrument.kind {
                declarations::InstrumentKind::Counter => Kind::Counter,
                declarations::InstrumentKind::Histogram(buckets) => Kind::Histogram(buckets),
            },
            labels: instrument.labels,
            fixed_labels: instrument.fixed_labels,
        });
        let number = number
            .map_err(|problem| format_err!("its instrument `{name}` is refused: {problem}"))?;
        Ok(Some(self.declared.add_instrument(number)))
    }

    fn declare_need(&mut self, need: declarations::Need) -> Result<()> {
        self.call
            .spend(OVERHEAD + super::needs::part_of(&need).map_or(0, |(_, name)| name.len()))?;
        self.declared.add_need(need)
    }

    fn use_indexed_files(&mut self) -> Result<()> {
        self.declared.layout = FileLayout::Indexed;
        Ok(())
    }

    fn append_to_file(&mut self) -> Result<()> {
        self.declared.layout = FileLayout::Log;
        Ok(())
    }
}

impl logging::Host for Sandbox {
    fn log(&mut self, level: logging::Level, message: String) -> Result<()> {
        self.call.spend(OVERHEAD + message.len())?;
        let level = match level {
            logging::Level::Debug => log::Level::Debug,
            logging::Level::Info => log::Level::Info,
            logging::Level::Warn => log::Level::Warn,
            logging::Level::Error => log::Level::Error,
        };
        self.context.log(level, &message);
        Ok(())
    }
}

impl store::Host for Sandbox {
    fn get(&mut self, key: Vec<u8>) -> Result<Option<Vec<u8>>> {
        let value = self.call.changes.get(&self.context.store, &key);
        self.call
            .spend(OVERHEAD + key.len() + value.as_ref().map_or(0, Vec::len))?;
        Ok(value)
    }

    fn set(&mut self, key: Vec<u8>, value: Vec<u8>, seconds: u32) -> Result<()> {
        self.call.spend(OVERHEAD + key.len() + value.len())?;
        self.call.changes.set(
            &self.context.store,
            &key,
            value,
            Duration::from_secs(seconds.into()),
        )
    }

    fn insert(&mut self, key: Vec<u8>, value: Vec<u8>, seconds: u32) -> Result<bool> {
        self.call.spend(OVERHEAD + key.len() + value.len())?;
        let lifetime = Duration::from_secs(seconds.into());
        self.call
            .changes
            .insert(&self.context.store, &key, value, lifetime)
    }

    fn remove(&mut self, key: Vec<u8>) -> Result<()> {
        self.call.spend(OVERHEAD + key.len())?;
        self.call.changes.remove(&self.context.store, &key);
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
