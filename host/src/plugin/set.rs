//! Which plugins a configuration asks for, loaded and in order.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::builtin::{self, BUILTINS, Builtin, COST, LIST_PRICES, Role};
use super::code::{Code, Source};
use super::context::PluginContext;
use super::engine::Engine;
use super::loaded::Plugin;
use super::on_demand::OnDemand;
use super::reader::Routes;
use crate::Error;
use crate::config::{self, Config, OnError};
use crate::support::text;

/// The plugins that one configuration loads, in running order. A set never changes: a reload builds a new
/// set, which shares the unchanged plugins.
#[derive(Default)]
pub(crate) struct PluginSet {
    pub(crate) plugins: Vec<Arc<Plugin>>,
    pub(super) on_demand: Vec<Arc<OnDemand>>,
    /// The names of the plugins that run only for the outputs that list them.
    pub(super) for_outputs: Vec<String>,
    /// The names under `plugins` in the settings, including disabled plugins.
    configured: Vec<String>,
    pub(crate) routes: Arc<Routes>,
    /// The host sees HTTP traffic, so it needs the built-in reader.
    pub(crate) reads_http: bool,
}

struct Loader<'a> {
    engine: &'a Arc<Engine>,
    config: &'a Config,
    running: &'a PluginSet,
    plugins: Vec<Arc<Plugin>>,
    /// Each name in use, with the path of the plugin that has it.
    names: Vec<(String, String)>,
}

impl PluginSet {
    /// An empty set, from which the first set is loaded.
    pub(crate) fn empty(reads_http: bool) -> Self {
        Self {
            reads_http,
            ..Self::default()
        }
    }

    /// The same plugins and the built-ins that read exchanges, for a host that begins to see HTTP traffic.
    pub(crate) fn with_reader(&self, engine: &Arc<Engine>, config: &Config) -> Result<Self, Error> {
        let mut plugins = self.plugins.clone();
        let is_missing = |builtin: &&Builtin| {
            let is_configured = self.configured.iter().any(|name| name == builtin.name);
            builtin.role == Role::ForHttp && !is_configured && self.get(builtin.name).is_none()
        };
        for builtin in BUILTINS.iter().filter(is_missing) {
            let plugin = Plugin::with_defaults(engine, builtin)
                .map_err(|problem| failed(format!("{} (built in)", builtin.name), problem))?;
            plugins.push(Arc::new(plugin));
        }
        plugins.sort_by_key(|plugin| place(&plugin.context));
        Ok(Self {
            routes: Arc::new(Routes::new(&plugins, &config.http.routes)?),
            plugins,
            on_demand: self.on_demand.clone(),
            for_outputs: self.for_outputs.clone(),
            configured: self.configured.clone(),
            reads_http: true,
        })
    }

    /// The built-ins run first, then the configuration's plugins, then `files`, which name themselves.
    /// A plugin of this set whose bytes and settings are unchanged is in the new set too.
    pub(crate) fn load_next(
        &self,
        engine: &Arc<Engine>,
        config: &Config,
        files: &[PathBuf],
    ) -> Result<Self, Error> {
        let mut loader = Loader {
            engine,
            config,
            running: self,
            plugins: Vec::new(),
            names: Vec::new(),
        };
        // Load the user's plugins first, since each replaces a built-in of the same name.
        for (name, settings) in &config.plugins {
            if let Some(path) = &settings.path {
                loader.file(path, Some(name))?;
            }
        }
        for path in files {
            loader.file(path, None)?;
        }
        let mut on_demand = Vec::new();
        for builtin in BUILTINS {
            let is_replaced = loader.names.iter().any(|(name, _)| name == builtin.name);
            if is_replaced || !loader.settings(builtin.name).enabled {
                continue;
            }
            if builtin.is_used(config, self.reads_http) {
                let code = loader.code(Source::builtin(builtin));
                let added = code.and_then(|code| loader.add(builtin.name, code, None));
                added.map_err(|problem| failed(format!("{} (built in)", builtin.name), problem))?;
            } else if let Role::OnDemand(triggers) = builtin.role {
                let earlier = self
                    .on_demand
                    .iter()
                    .find(|own| own.builtin.name == builtin.name);
                on_demand.push(
                    earlier
                        .cloned()
                        .unwrap_or_else(|| Arc::new(OnDemand::new(builtin, triggers, engine))),
                );
            }
        }
        if loader.settings(COST).enabled && !loader.settings(LIST_PRICES).enabled {
            return Err(Error::config(format!(
                "`plugins.{LIST_PRICES}` is off, and `{COST}` needs it; give `{COST}` prices of your own, \
                 which replace the list prices, or turn both off"
            )));
        }

        let known = || {
            loader
                .names
                .iter()
                .map(|(name, _)| &**name)
                .chain(BUILTINS.iter().map(|builtin| builtin.name))
        };
        let unknown = |name: &&String| known().all(|known| known != *name);
        if let Some(name) = config.plugins.keys().find(unknown) {
            let nearest = text::nearest(name, known());
            let nearest =
                nearest.map_or(String::new(), |name| format!(" (the nearest is `{name}`)"));
            return Err(Error::config(format!(
                "`plugins.{name}` is set, and no plugin has that name{nearest}; correct the name, \
                 or set `plugins.{name}.path`"
            )));
        }
        let mut plugins = loader.plugins;
        plugins.sort_by_key(|plugin| place(&plugin.context));
        let for_outputs = config
            .outputs
            .values()
            .flat_map(|output| output.plugins.clone());
        let set = Self {
            routes: Arc::new(Routes::new(&plugins, &config.http.routes)?),
            plugins,
            on_demand,
            for_outputs: for_outputs.collect(),
            configured: config.plugins.keys().cloned().collect(),
            reads_http: self.reads_http,
        };
        set.check_outputs(config)?;
        Ok(set)
    }

    fn check_outputs(&self, config: &Config) -> Result<(), Error> {
        for (output, settings) in &config.outputs {
            let edits = |name: &&String| self.get(name).is_some_and(|plugin| plugin.edits());
            if let Some(name) = settings.plugins.iter().find(|name| !edits(name)) {
                return Err(Error::config(format!(
                    "`outputs.{output}.plugins` has `{}`, and no plugin of that name is on and edits \
                     traces; load or configure it, or take it out",
                    text::printable(name)
                )));
            }
        }
        Ok(())
    }

    /// All loaded plugins in running order, including those loaded on demand.
    pub(crate) fn loaded(&self) -> impl Iterator<Item = &Arc<Plugin>> {
        let on_demand = self.on_demand.iter().filter_map(|own| own.loaded());
        let mut all = Vec::from_iter(self.plugins.iter().chain(on_demand));
        all.sort_by_key(|plugin| place(&plugin.context));
        all.into_iter()
    }

    pub(crate) fn get(&self, name: &str) -> Option<&Arc<Plugin>> {
        self.plugins
            .iter()
            .find(|plugin| plugin.context.name == name)
    }

    /// Whether a plugin may be keeping content from an output. If so, logs must not be forwarded, because
    /// they bypass the plugins.
    pub(crate) fn guards_content(&self) -> bool {
        self.plugins.iter().any(|plugin| {
            let context = &plugin.context;
            builtin::is_redactor(&context.name) || context.settings.on_error == OnError::Drop
        })
    }

    /// The formatter names that `--output` accepts.
    pub(crate) fn formatters(&self) -> Vec<&str> {
        let loaded = self
            .plugins
            .iter()
            .filter(|plugin| plugin.framing.is_some());
        let builtin = BUILTINS
            .iter()
            .filter(|builtin| builtin.role == Role::Formatter);
        let mut names: Vec<_> = (loaded.map(|plugin| &*plugin.context.name))
            .chain(builtin.map(|builtin| builtin.name))
            .collect();
        names.sort_unstable();
        names.dedup();
        names
    }
}

/// The sort key for the order in which plugins run.
pub(super) fn place(context: &PluginContext) -> (bool, i32, usize) {
    // A file that replaces an always-on built-in takes that built-in's position.
    let takes_its_place = |builtin: &Builtin| {
        builtin.name == context.name && (context.path.is_none() || builtin.role == Role::Always)
    };
    let position = BUILTINS.iter().position(takes_its_place);
    (
        context.is_redactor,
        context.settings.order,
        position.unwrap_or(usize::MAX),
    )
}

pub(crate) fn failed(plugin: String, problem: String) -> Error {
    Error::Plugin { plugin, problem }
}

impl Loader<'_> {
    fn settings(&self, name: &str) -> config::Plugin {
        self.config.plugins.get(name).cloned().unwrap_or_default()
    }

    fn code(&self, source: Source) -> Result<Arc<Code>, String> {
        let compiled = self
            .running
            .plugins
            .iter()
            .chain(&self.plugins)
            .map(|plugin| &plugin.code);
        match compiled
            .into_iter()
            .find(|code| code.sha256 == source.sha256)
        {
            Some(code) => Ok(code.clone()),
            None => Code::compile(self.engine, source),
        }
    }

    fn file(&mut self, path: &Path, name: Option<&str>) -> Result<(), Error> {
        self.try_file(path, name)
            .map_err(|problem| failed(path.display().to_string(), problem))
    }

    fn try_file(&mut self, path: &Path, name: Option<&str>) -> Result<(), String> {
        if let Some(name) = name.filter(|name| !self.settings(name).enabled) {
            return self.claim(name, path);
        }
        let source = Source::read(path)?;
        // Where the name is known, a file that fails its pin is not even compiled.
        if let Some(name) = name {
            self.check_pin(name, &source.sha256)?;
        }
        let code = self.code(source)?;
        let name = match name {
            Some(name) => name.to_owned(),
            None => code.describe_unnamed(path)?.name,
        };
        self.check_pin(&name, &code.sha256)?;
        self.claim(&name, path)?;
        match self.settings(&name).enabled {
            true => self.add(&name, code, Some(path)),
            false => Ok(()),
        }
    }

    fn claim(&mut self, name: &str, path: &Path) -> Result<(), String> {
        let rename = "load it under another name with `plugins.NAME.path`";
        let allowed = |b: u8| b.is_ascii_lowercase() || b.is_ascii_digit() || b"-_".contains(&b);
        if !(1..=64).contains(&name.len()) || !name.bytes().all(allowed) || name.starts_with("otlp")
        {
            return Err(format!(
                "its name is `{}`, and a name has up to 64 lower-case letters, digits, `-` and \
                 `_` and does not begin with `otlp`; {rename}",
                text::printable(name)
            ));
        }
        if let Some((_, owner)) = self.names.iter().find(|(taken, _)| taken == name) {
            return Err(format!(
                "its name, `{name}`, is taken by {owner}; {rename}, or replace the other with \
                 `plugins.{name}.path`"
            ));
        }
        self.names.push((name.into(), path.display().to_string()));
        Ok(())
    }

    fn check_pin(&self, name: &str, found: &str) -> Result<(), String> {
        match self.settings(name).sha256 {
            Some(pin) if !found.eq_ignore_ascii_case(pin.trim()) => Err(format!(
                "its SHA-256 is {found}, and `plugins.{name}.sha256` is {pin}; restore the file, \
                 or change the pin if you trust this one"
            )),
            _ => Ok(()),
        }
    }

    /// A built-in has no `path`.
    fn add(&mut self, name: &str, code: Arc<Code>, path: Option<&Path>) -> Result<(), String> {
        let mut settings = self.settings(name);
        if let Some(path) = &settings.data_file {
            let data = text::read_file(path).map_err(|error| {
                format!(
                    "cannot read {}: {error}; correct `plugins.{name}.data_file`",
                    path.display()
                )
            })?;
            settings.config.insert("data".into(), data.into());
        }
        let before = self.running.loaded().find(|old| old.context.name == name);
        let unchanged =
            |old: &&Arc<Plugin>| Arc::ptr_eq(&old.code, &code) && old.context.settings == settings;
        let plugin = match before.filter(unchanged) {
            Some(old) => old.clone(),
            None => {
                let mut context = PluginContext::new(name, settings, path)?;
                if let Some(old) = before {
                    // Keep the counters and the store across a reload, so that counters never decrease.
                    context.counters = old.context.counters.clone();
                    context.store = old.context.store.clone();
                }
                Arc::new(Plugin::new(code, context)?)
            }
        };
        self.plugins.push(plugin);
        Ok(())
    }
}
