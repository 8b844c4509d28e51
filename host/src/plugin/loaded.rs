//! A plugin that is known to start: its code, and the settings that it runs with.

use std::path::Path;
use std::sync::Arc;

use super::bindings::{Framing, plugin};
use super::call::{Call, CallTrace};
use super::code::Code;
use super::context::PluginContext;
use super::instance::{Failure, Instance};
use super::needs;
use crate::config::{self, OnError};
use crate::model::{PrefixFilter, TableRef, Trace};
use crate::support::text;

pub(crate) struct Plugin {
    pub(super) code: Arc<Code>,
    pub(crate) context: Arc<PluginContext>,
    pub(crate) version: String,
    /// Present if it is a formatter.
    pub(crate) framing: Option<Framing>,
    wants_indexed_files: bool,
    prefixes: PrefixFilter,
    config: String,
}

impl Code {
    /// Its own settings are not known before its name is, so this runs under the default limits.
    pub(crate) fn describe_unnamed(&self, path: &Path) -> Result<plugin::Description, String> {
        let context = PluginContext::new(
            &path.to_string_lossy(),
            config::Plugin::default(),
            Some(path),
        )?;
        self.describe(&Arc::new(context))
    }

    /// Starts an instance only to ask what it is.
    fn describe(&self, context: &Arc<PluginContext>) -> Result<plugin::Description, String> {
        let _entered = self.engine.enter();
        let described = Instance::new(self, context).and_then(|mut instance| instance.describe());
        described.map_err(|failure| did_not_start(&failure))
    }
}

fn did_not_start(failure: &Failure) -> String {
    format!(
        "it failed while starting: {}; mend it, or raise its limits",
        failure.cause()
    )
}

impl Plugin {
    pub(super) fn new(code: Arc<Code>, context: PluginContext) -> Result<Self, String> {
        let context = Arc::new(context);
        let description = code.describe(&context)?;
        let mut plugin = Self {
            framing: None,
            config: to_json(context.settings.config.clone().into()).to_string(),
            version: text::printable(&description.version),
            wants_indexed_files: false,
            prefixes: PrefixFilter::new(description.prefixes),
            code,
            context,
        };
        let engine = plugin.code.engine.clone();
        let _entered = engine.enter();
        let mut instance = plugin.configured().map_err(|failure| match failure {
            Failure::Refused(cause) => format!(
                "it rejected its configuration: {cause}; correct `plugins.{}.config`",
                plugin.context.name
            ),
            trapped => did_not_start(&trapped),
        })?;
        let mut context = PluginContext::clone(&plugin.context);
        for warning in needs::settle(&instance.take_needs(), &mut context)? {
            log::warn!("plugin {}: {warning}", context.name);
        }
        plugin.context = Arc::new(context);
        if plugin.code.formatting.is_some() {
            let framing = instance.run(
                &mut Call::new(&plugin.context, CallTrace::None),
                Instance::frame,
            );
            plugin.framing = Some(framing.map_err(|failure| did_not_start(&failure))?);
            plugin.wants_indexed_files = instance.wants_indexed_files();
        }
        Ok(plugin)
    }

    /// A fresh instance, ready for hooks.
    pub(super) fn start(&self) -> Result<Instance, Failure> {
        self.context.counters.instances.increment();
        self.configured()
    }

    fn configured(&self) -> Result<Instance, Failure> {
        let mut instance = Instance::new(&self.code, &self.context)?;
        instance.configure(&self.config)?;
        Ok(instance)
    }

    pub(crate) fn edits(&self) -> bool {
        self.code.enrichment.is_some() || self.code.naming.is_some()
    }

    /// A plugin that guards the outputs must see every trace, whatever it asks for.
    pub(crate) fn wants(&self, trace: &Trace) -> bool {
        let matches =
            |table: TableRef<'_>| table.iter().any(|entry| self.prefixes.matches(entry.key()));
        self.context.settings.on_error == OnError::Drop
            || self.prefixes.is_empty()
            || trace
                .spans()
                .any(|span| matches(span.facts()) || matches(span.attributes()))
    }

    /// Whether an output of this `kind`, which this plugin formats, has indexed files. A plugin of
    /// WIT 1.0.0 cannot ask for them, and as `triton` it has them all the same.
    pub(crate) fn has_indexed_files(&self, kind: &str) -> bool {
        self.wants_indexed_files || kind == "triton"
    }
}

/// TOML's dates become text.
fn to_json(value: toml::Value) -> serde_json::Value {
    match value {
        toml::Value::String(text) => text.into(),
        toml::Value::Integer(number) => number.into(),
        toml::Value::Float(number) => number.into(),
        toml::Value::Boolean(boolean) => boolean.into(),
        toml::Value::Datetime(time) => time.to_string().into(),
        toml::Value::Array(items) => items.into_iter().map(to_json).collect(),
        toml::Value::Table(table) => table.into_iter().map(|(k, v)| (k, to_json(v))).collect(),
    }
}
