//! Which plugins a configuration asks for, loaded and in order.

use std::io::Read;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use sha2::{Digest, Sha256};

use super::builtin::BUILTINS;
use super::load::Code;
use super::profile::Profile;
use super::{Engine, Plugin};
use crate::Error;
use crate::config::{self, Config};
use crate::support::text;

const MAX_FILE_BYTES: u64 = 256 << 20;

#[derive(Default)]
pub(crate) struct PluginSet {
    pub(crate) plugins: Vec<Arc<Plugin>>,
}

struct Loader<'a> {
    engine: &'a Arc<Engine>,
    config: &'a Config,
    plugins: Vec<Arc<Plugin>>,
    /// Each name that is taken, and by what.
    names: Vec<(String, String)>,
}

impl PluginSet {
    /// The built-ins, then the configuration's plugins, then `files`, which name themselves.
    pub(crate) fn load(
        engine: &Arc<Engine>,
        config: &Config,
        files: &[PathBuf],
    ) -> Result<Self, Error> {
        let mut loader = Loader {
            engine,
            config,
            plugins: Vec::new(),
            names: Vec::new(),
        };
        let is_builtin = |name: &str| BUILTINS.iter().any(|builtin| builtin.name == name);
        for builtin in BUILTINS {
            let settings = loader.settings(builtin.name);
            let used = config
                .outputs
                .iter()
                .any(|(name, o)| o.kind(name) == builtin.name);
            if let Some(path) = &settings.path {
                loader.file(path, Some(builtin.name))?;
            } else if settings.enabled {
                let label = format!("{} (built in)", builtin.name);
                loader
                    .names
                    .push((builtin.name.into(), "a built-in plugin".into()));
                if used || !builtin.only_formats {
                    let added = Code::compile(engine, builtin.wasm)
                        .and_then(|code| loader.add(builtin.name, code, true));
                    added.map_err(|problem| failed(label, problem))?;
                }
            }
        }
        for (name, settings) in config.plugins.iter().filter(|(name, _)| !is_builtin(name)) {
            if let Some(path) = &settings.path {
                loader.file(path, Some(name))?;
            }
        }
        for path in files {
            loader.file(path, None)?;
        }

        let known = || loader.names.iter().map(|(name, _)| name);
        let unknown = |name: &&String| !is_builtin(name) && known().all(|known| known != *name);
        if let Some(name) = config.plugins.keys().find(unknown) {
            let nearest = text::nearest(name, known());
            let nearest =
                nearest.map_or(String::new(), |name| format!(" (the nearest is `{name}`)"));
            return Err(Error::Config(format!(
                "`plugins.{name}` is set, and no plugin has that name{nearest}; correct the name, \
                 or set `plugins.{name}.path`"
            )));
        }
        let mut plugins = loader.plugins;
        plugins.sort_by_key(|plugin| plugin.profile.settings.order);
        Ok(Self { plugins })
    }

    pub(crate) fn get(&self, name: &str) -> Option<&Arc<Plugin>> {
        self.plugins
            .iter()
            .find(|plugin| plugin.profile.name == name)
    }

    /// What `--output` could name.
    pub(crate) fn formatters(&self) -> Vec<&str> {
        let loaded = self.plugins.iter().filter(|plugin| plugin.formats());
        let builtin = BUILTINS.iter().filter(|builtin| builtin.only_formats);
        let mut names: Vec<_> = (loaded.map(|plugin| &*plugin.profile.name))
            .chain(builtin.map(|builtin| builtin.name))
            .collect();
        names.sort_unstable();
        names.dedup();
        names
    }

    /// The request headers that some plugin is granted. No other is recorded.
    pub(crate) fn headers(&self) -> Vec<String> {
        let granted = self
            .plugins
            .iter()
            .flat_map(|plugin| &plugin.profile.headers);
        let mut headers: Vec<_> = granted.cloned().collect();
        headers.sort_unstable();
        headers.dedup();
        headers
    }
}

fn failed(plugin: String, problem: String) -> Error {
    Error::Plugin { plugin, problem }
}

impl Loader<'_> {
    fn settings(&self, name: &str) -> config::Plugin {
        self.config.plugins.get(name).cloned().unwrap_or_default()
    }

    fn file(&mut self, path: &Path, name: Option<&str>) -> Result<(), Error> {
        let label = path.display().to_string();
        self.try_file(path, name)
            .map_err(|problem| failed(label, problem))
    }

    fn try_file(&mut self, path: &Path, name: Option<&str>) -> Result<(), String> {
        if let Some(name) = name.filter(|name| !self.settings(name).enabled) {
            return self.claim(name, path);
        }
        let wasm = read(path)?;
        // Where the name is known, a file that fails its pin is not even compiled.
        if let Some(name) = name {
            self.check_pin(name, &wasm)?;
        }
        let code = Code::compile(self.engine, &wasm)?;
        let name = match name {
            Some(name) => name.to_owned(),
            None => {
                let unnamed =
                    Profile::new(&path.to_string_lossy(), config::Plugin::default(), false);
                let name = code.describe(&Arc::new(unnamed?))?.name;
                self.check_pin(&name, &wasm)?;
                name
            }
        };
        self.claim(&name, path)?;
        match self.settings(&name).enabled {
            true => self.add(&name, code, false),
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

    fn check_pin(&self, name: &str, wasm: &[u8]) -> Result<(), String> {
        let Some(pin) = self.settings(name).sha256 else {
            return Ok(());
        };
        match format!("{:x}", Sha256::digest(wasm)) {
            found if found.eq_ignore_ascii_case(pin.trim()) => Ok(()),
            found => Err(format!(
                "its SHA-256 is {found}, and `plugins.{name}.sha256` is {pin}; restore the file, \
                 or change the pin if you trust this one"
            )),
        }
    }

    fn add(&mut self, name: &str, code: Arc<Code>, builtin: bool) -> Result<(), String> {
        let profile = Profile::new(name, self.settings(name), builtin)?;
        self.plugins.push(Arc::new(Plugin::new(code, profile)?));
        Ok(())
    }
}

fn read(path: &Path) -> Result<Vec<u8>, String> {
    let mut wasm = Vec::new();
    let file = std::fs::File::open(path);
    match file.and_then(|file| file.take(MAX_FILE_BYTES + 1).read_to_end(&mut wasm)) {
        Ok(size) if size as u64 <= MAX_FILE_BYTES => Ok(wasm),
        Ok(_) => Err("it is larger than 256 MiB; give the path of a .wasm component".into()),
        Err(error) => Err(format!(
            "cannot read it: {error}; give the path of a .wasm component"
        )),
    }
}
