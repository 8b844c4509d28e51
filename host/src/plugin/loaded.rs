//! A plugin that is known to start: its code, and the settings that it runs with.

use std::path::Path;
use std::sync::Arc;

use super::bindings::{Framing, exchanges, plugin};
use super::builtin::{Builtin, REPORT};
use super::call::{Call, CallTrace};
use super::code::{Code, Source};
use super::context::PluginContext;
use super::declared::FileLayout;
use super::engine::Engine;
use super::instance::{Failure, Instance};
use super::{api_grants, needs};
use crate::config::{self, OnError};
use crate::model::{PrefixFilter, TableRef, Trace};
use crate::support::text;

/// A reader declares its APIs under the limits of a call of this size.
const DECLARATION_BYTES: usize = 4 << 20;

/// A loaded plugin, shared by all threads. Loading starts and configures one instance, so a plugin that
/// cannot start is rejected before it sees a trace.
pub(crate) struct Plugin {
    pub(super) code: Arc<Code>,
    pub(crate) context: Arc<PluginContext>,
    pub(crate) version: String,
    /// Set if the plugin is a formatter.
    pub(crate) framing: Option<Framing>,
    /// The APIs that the plugin reads, restricted to its grants. Empty unless it is a reader.
    pub(super) apis: Vec<exchanges::Api>,
    file_layout: FileLayout,
    prefixes: PrefixFilter,
    config: String,
}

impl Code {
    /// Describes a plugin whose name is not known yet. Settings are looked up by name, so this runs under
    /// the default limits.
    pub(crate) fn describe_unnamed(&self, path: &Path) -> Result<plugin::Description, String> {
        let context = PluginContext::new(
            &path.to_string_lossy(),
            config::Plugin::default(),
            Some(path),
        )?;
        self.describe(&Arc::new(context))
    }

    /// Starts a temporary instance to get the plugin's description.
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
    /// A built-in that the settings do not mention.
    pub(super) fn with_defaults(engine: &Arc<Engine>, builtin: &Builtin) -> Result<Self, String> {
        let code = Code::compile(engine, Source::builtin(builtin))?;
        Self::new(
            code,
            PluginContext::new(builtin.name, config::Plugin::default(), None)?,
        )
    }

    /// Loads the built-in `report` for the host's own use, separately from any output that uses it.
    pub(crate) fn report(engine: &Arc<Engine>, config: toml::Table) -> Result<Self, String> {
        let settings = config::Plugin {
            config,
            ..config::Plugin::default()
        };
        let code = Code::compile(engine, Source::builtin(&REPORT))?;
        Self::new(code, PluginContext::new(REPORT.name, settings, None)?)
    }

    pub(super) fn new(code: Arc<Code>, context: PluginContext) -> Result<Self, String> {
        let context = Arc::new(context);
        let description = code.describe(&context)?;
        let mut plugin = Self {
            framing: None,
            apis: Vec::new(),
            config: to_json(context.settings.config.clone().into()).to_string(),
            version: text::printable(&description.version),
            file_layout: FileLayout::default(),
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
            plugin.file_layout = instance.file_layout();
            let is_framed = |own: &Framing| {
                [&own.prefix, &own.separator, &own.suffix]
                    .iter()
                    .any(|part| !part.is_empty())
            };
            if plugin.file_layout == FileLayout::Log
                && plugin.framing.as_ref().is_some_and(is_framed)
            {
                return Err("it appends to its file and has a framing, which cannot both be; correct the plugin".into());
            }
        }
        if plugin.code.reading.is_some() {
            let apis = instance.run(
                &mut Call::for_reading(&plugin.context, DECLARATION_BYTES),
                Instance::apis,
            );
            plugin.apis = apis.map_err(|failure| did_not_start(&failure))?;
            for warning in api_grants::settle(&mut plugin.apis, &plugin.context)? {
                log::warn!("plugin {}: {warning}", plugin.context.name);
            }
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

    /// Whether to run the plugin on `trace`. A plugin with `on_error = "drop"` guards the outputs, so it
    /// sees every trace regardless of its prefixes.
    pub(crate) fn wants(&self, trace: &Trace) -> bool {
        self.context.settings.on_error == OnError::Drop
            || self.prefixes.is_empty()
            || has_key(trace, &self.prefixes)
    }

    /// The file layout for an output of this `kind`. `triton` always uses indexed files, because a plugin
    /// built for WIT 1.0.0 cannot ask for them.
    pub(crate) fn file_layout(&self, kind: &str) -> FileLayout {
        if kind == "triton" {
            FileLayout::Indexed
        } else {
            self.file_layout
        }
    }
}

/// Whether any span has a fact or an attribute whose key matches `prefixes`.
pub(super) fn has_key(trace: &Trace, prefixes: &PrefixFilter) -> bool {
    let matches = |table: TableRef<'_>| table.iter().any(|entry| prefixes.matches(entry.key()));
    trace
        .spans()
        .any(|span| matches(span.facts()) || matches(span.attributes()))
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
