//! Inspects and runs a plugin without live traffic, for `spanloom plugin inspect` and `spanloom plugin test`.

mod changes;
mod recording;
mod replay;
mod trial;

use std::path::Path;

pub(crate) use replay::{is_recording, replay};
pub(crate) use trial::{Trial, trial};

use crate::plugin::{Code, Engine, Source, failed};
use crate::support::{text, thread};
use crate::{Builder, Error};

/// A plugin's metadata. The strings are safe to print.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub(crate) struct Inspection {
    /// The name that the plugin declares.
    pub(crate) name: String,
    /// The version that the plugin declares.
    pub(crate) version: String,
    /// The hooks that it exports, out of `reading`, `enrichment`, `naming` and `formatting`.
    pub(crate) hooks: Vec<&'static str>,
    /// The version of `spanloom:plugin` that it was built against.
    pub(crate) interface: String,
    /// The interfaces that it imports.
    pub(crate) imports: Vec<String>,
    /// The plugin is called only for traces with a key that has one of these prefixes. Empty means all
    /// traces.
    pub(crate) prefixes: Vec<String>,
    /// The hash of the plugin's file, for `plugins.NAME.sha256`.
    pub sha256: String,
}

/// Returns each output's target, without opening the outputs.
pub(crate) fn output_targets(settings: &Builder) -> Result<Vec<String>, Error> {
    let (layers, _) = settings.sources().layers().map_err(Error::config)?;
    let outputs = layers.config().map_err(Error::config)?.outputs;
    Ok(outputs.into_values().map(|output| output.target).collect())
}

/// Compiles a plugin and returns its metadata. Only the `cache` and `process` settings are used.
pub(crate) fn inspect(settings: &Builder, plugin: impl AsRef<Path>) -> Result<Inspection, Error> {
    let (config, path) = (
        settings.sources().config(true).map_err(Error::config)?,
        plugin.as_ref(),
    );
    thread::run("inspect", || {
        let engine = Engine::new(&config, None)?;
        let code = Source::read(path).and_then(|source| Code::compile(&engine, source));
        let described = code.and_then(|code| Ok((code.describe_unnamed(path)?, code)));
        let (description, code) =
            described.map_err(|problem| failed(path.display().to_string(), problem))?;
        let printable = |texts: &[String]| texts.iter().map(|item| text::printable(item)).collect();
        Ok(Inspection {
            name: text::printable(&description.name),
            version: text::printable(&description.version),
            hooks: code.hooks(),
            interface: text::printable(&code.interface),
            imports: printable(&code.imports),
            prefixes: printable(&description.prefixes),
            sha256: code.sha256.clone(),
        })
    })
}
