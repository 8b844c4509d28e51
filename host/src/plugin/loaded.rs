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

pub(crate) struct Plugin {
    pub(super) code: Arc<Code>,
    pub(crate) context: Arc<PluginContext>,
    pub(crate) version: String,
    /// Present if it is a formatter.
    pub(crate) framing: Option<Framing>,
    /// What it reads, as far as it may. Empty unless it is a reader.
    pub(super) apis: Vec<exchanges::Api>,
    file_layout: FileLayout,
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
    /// A built-in that the settings do not mention.
    pub(super) fn with_defaults(engine: &Arc<Engine>, builtin: &Builtin) -> Result<Self, String> {
        let code = Code::compile(engine, Source::builtin(builtin))?;
        Self::new(
            code,
            PluginContext::new(builtin.name, config::Plugin::default(), None)?,
        )
    }

    /// The built-in `report`, apart from the one that an output may use.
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

    /// A plugin that guards the outputs must see every trace, whatever it asks for.
    pub(crate) fn wants(&self, trace: &Trace) -> bool {
        self.context.settings.on_error == OnError::Drop
            || self.prefixes.is_empty()
            || has_key(trace, &self.prefixes)
    }

    /// For an output of this `kind`, which this plugin formats. A plugin of WIT 1.0.0 cannot ask for
    /// indexed files, and as `triton` it has them all the same.
    pub(crate) fn file_layout(&self, kind: &str) -> FileLayout {
        if kind == "triton" {
            FileLayout::Indexed
        } else {
            self.file_layout
        }
    }
}

/// Whether some span has a fact or an attribute with such a key.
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
