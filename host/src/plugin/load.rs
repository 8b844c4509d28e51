//! From a file's bytes to a plugin that is known to start. Each error says what to do.

use std::sync::Arc;

use wasmtime::component::{Component, InstancePre};

use super::Engine;
use super::bindings::{enrichment, formatting, naming, plugin};
use super::call::Sandbox;
use super::instance::{Failure, Instance};
use super::profile::Profile;
use crate::model::Trace;
use crate::support::text;

const PACKAGE: &str = "spanloom:plugin/";
const VERSION: &str = "1.0.0";
const REBUILD: &str = "`spanloom plugin build` makes one from a Rust project";

/// A compiled component whose imports and exports fit.
pub(crate) struct Code {
    pub(super) engine: Arc<Engine>,
    pub(super) pre: InstancePre<Sandbox>,
    pub(super) plugin: plugin::GuestIndices,
    pub(super) enrichment: Option<enrichment::GuestIndices>,
    pub(super) naming: Option<naming::GuestIndices>,
    pub(super) formatting: Option<formatting::GuestIndices>,
}

/// Code, and the settings that it runs with.
pub(crate) struct Plugin {
    pub(super) code: Arc<Code>,
    pub(crate) profile: Arc<Profile>,
    pub(crate) version: String,
    prefixes: Vec<String>,
    config: String,
}

impl Code {
    pub(super) fn compile(engine: &Arc<Engine>, wasm: &[u8]) -> Result<Arc<Self>, String> {
        match wasm {
            [] => {
                return Err(format!(
                    "the file is empty; a plugin is a component, and {REBUILD}"
                ));
            }
            [0, b'a', b's', b'm', 1, 0, 0, 0, ..] => {
                return Err(format!(
                    "it is a core WebAssembly module, not a component; {REBUILD}"
                ));
            }
            [0, b'a', b's', b'm', ..] => {}
            _ => {
                return Err(format!(
                    "it is not WebAssembly; a plugin is a component, and {REBUILD}"
                ));
            }
        }
        let component = Component::from_binary(&engine.wasm, wasm).map_err(|error| {
            let cause = text::printable(&error.root_cause().to_string());
            format!("it is damaged or only partly written ({cause}); build or copy it again")
        })?;
        check_interfaces(engine, &component)?;

        let mismatch = |error: wasmtime::Error| {
            let cause = text::printable(&format!("{error:#}"));
            format!("it does not fit this host ({cause}); build it against {PACKAGE}*@{VERSION}")
        };
        let pre = engine
            .linker
            .instantiate_pre(&component)
            .map_err(mismatch)?;
        let exports = |name: &str| {
            let name = format!("{PACKAGE}{name}@{VERSION}");
            component.get_export_index(None, &name).is_some()
        };
        if !["enrichment", "naming", "formatting"]
            .into_iter()
            .any(exports)
        {
            return Err(format!(
                "it has no hooks; export `enrichment`, `naming` or `formatting` of \
                 spanloom:plugin@{VERSION} (in Rust, name them in `export!`)"
            ));
        }
        macro_rules! hook {
            ($hook:ident) => {
                (exports(stringify!($hook)).then(|| $hook::GuestIndices::new(&pre)))
                    .transpose()
                    .map_err(mismatch)?
            };
        }
        Ok(Arc::new(Self {
            engine: engine.clone(),
            plugin: plugin::GuestIndices::new(&pre).map_err(mismatch)?,
            enrichment: hook!(enrichment),
            naming: hook!(naming),
            formatting: hook!(formatting),
            pre,
        }))
    }

    /// Starts an instance only to ask what it is.
    pub(super) fn describe(&self, profile: &Arc<Profile>) -> Result<plugin::Description, String> {
        let _ticking = self.engine.ticking();
        let described = Instance::new(self, profile).and_then(|mut instance| instance.describe());
        described.map_err(|failure| did_not_start(&failure))
    }
}

fn did_not_start(failure: &Failure) -> String {
    format!(
        "it failed while starting: {}; mend it, or raise its limits",
        failure.cause()
    )
}

fn check_interfaces(engine: &Engine, component: &Component) -> Result<(), String> {
    let shape = component.component_type();
    let imports: Vec<_> = shape.imports(&engine.wasm).map(|(name, _)| name).collect();
    let exports = shape.exports(&engine.wasm).map(|(name, _)| name);
    for name in imports.iter().copied().chain(exports) {
        let version = name
            .split_once('@')
            .map_or("no version", |(_, version)| version);
        if name.starts_with(PACKAGE) && !version.starts_with("1.") {
            return Err(format!(
                "it was built for spanloom:plugin at {}, and this host has {VERSION}; build it \
                 against {VERSION}, or use a host that has its version",
                text::printable(version)
            ));
        }
    }
    match imports.iter().find(|name| !name.starts_with(PACKAGE)) {
        Some(name) => Err(format!(
            "it imports `{}`, which the sandbox does not have; a plugin can import \
             spanloom:plugin, so remove what needs the rest",
            text::printable(name)
        )),
        None => Ok(()),
    }
}

impl Plugin {
    pub(super) fn new(code: Arc<Code>, profile: Profile) -> Result<Self, String> {
        let profile = Arc::new(profile);
        let description = code.describe(&profile)?;
        let plugin = Self {
            config: to_json(profile.settings.config.clone().into()).to_string(),
            version: text::printable(&description.version),
            prefixes: description.prefixes,
            code,
            profile,
        };
        let ticking = plugin.code.engine.ticking();
        plugin.configured().map_err(|failure| match failure {
            Failure::Refused(cause) => format!(
                "it rejected its configuration: {cause}; correct `plugins.{}.config`",
                plugin.profile.name
            ),
            trapped => did_not_start(&trapped),
        })?;
        drop(ticking);
        Ok(plugin)
    }

    /// A fresh instance, ready for hooks.
    pub(super) fn start(&self) -> Result<Instance, Failure> {
        self.profile.record.instances.bump();
        self.configured()
    }

    fn configured(&self) -> Result<Instance, Failure> {
        let mut instance = Instance::new(&self.code, &self.profile)?;
        instance.configure(&self.config)?;
        Ok(instance)
    }

    pub(crate) fn edits(&self) -> bool {
        self.code.enrichment.is_some() || self.code.naming.is_some()
    }

    pub(crate) fn formats(&self) -> bool {
        self.code.formatting.is_some()
    }

    pub(super) fn wants(&self, trace: &Trace) -> bool {
        let found = |prefix: &String| {
            (trace.spans.iter())
                .any(|s| s.facts.has_prefix(prefix) || s.attributes.has_prefix(prefix))
        };
        self.prefixes.is_empty() || self.prefixes.iter().any(found)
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
