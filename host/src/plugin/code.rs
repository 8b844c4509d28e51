//! From a file's bytes to a compiled component that fits this host. Each error says what to do.

use std::borrow::Cow;
use std::io::Read;
use std::path::Path;
use std::sync::Arc;

use sha2::{Digest, Sha256};

use wasmtime::component::{Component, InstancePre};

use super::bindings::{enrichment, formatting, naming, plugin, reading};
use super::builtin::Builtin;
use super::engine::Engine;
use super::interfaces::{self, PACKAGE, VERSION};
use super::sandbox::Sandbox;
use super::wasi;
use crate::support::text;

const REBUILD: &str = "`spanloom plugin build` makes one from a Rust project";

const MAX_FILE_BYTES: u64 = 256 << 20;

/// A component's bytes.
pub(crate) struct Source {
    wasm: Cow<'static, [u8]>,
    /// Its path, or the name of a built-in.
    label: String,
    pub(super) sha256: String,
}

/// A compiled component whose imports and exports fit.
pub(crate) struct Code {
    pub(crate) sha256: String,
    /// The version of our package that it was built against.
    pub(crate) interface: String,
    pub(crate) imports: Vec<String>,
    pub(super) engine: Arc<Engine>,
    pub(super) pre: InstancePre<Sandbox>,
    pub(super) plugin: plugin::GuestIndices,
    pub(super) enrichment: Option<enrichment::GuestIndices>,
    pub(super) naming: Option<naming::GuestIndices>,
    pub(super) formatting: Option<formatting::GuestIndices>,
    pub(super) reading: Option<reading::GuestIndices>,
}

impl Source {
    fn new(label: String, wasm: Cow<'static, [u8]>) -> Self {
        Self {
            label,
            sha256: format!("{:x}", Sha256::digest(&wasm)),
            wasm,
        }
    }

    pub(super) fn builtin(builtin: &Builtin) -> Self {
        Self::new(builtin.name.into(), builtin.wasm.into())
    }

    pub(crate) fn read(path: &Path) -> Result<Self, String> {
        let (file, mut wasm) = (std::fs::File::open(path), Vec::new());
        match file.and_then(|file| file.take(MAX_FILE_BYTES + 1).read_to_end(&mut wasm)) {
            Ok(size) if size as u64 <= MAX_FILE_BYTES => {
                Ok(Self::new(path.display().to_string(), wasm.into()))
            }
            Ok(_) => Err("it is larger than 256 MiB; give the path of a .wasm component".into()),
            Err(error) => Err(format!(
                "cannot read it: {error}; give the path of a .wasm component"
            )),
        }
    }
}

impl Code {
    pub(crate) fn compile(engine: &Arc<Engine>, source: Source) -> Result<Arc<Self>, String> {
        let wasm = &*source.wasm;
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
        // Compiling an interpreter takes many seconds, so this comes first.
        let (interface, imports) = interfaces::check(wasm)?;
        let component = load_or_compile(engine, &source)?;
        if imports.iter().any(|name| wasi::provides(name)) {
            engine.prepare_wasi().map_err(|error| error.to_string())?;
        }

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
        if !["enrichment", "naming", "formatting", "reading"]
            .into_iter()
            .any(exports)
        {
            return Err(format!(
                "it has no hooks; export `enrichment`, `naming`, `formatting` or `reading` of \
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
            sha256: source.sha256,
            interface,
            imports,
            engine: engine.clone(),
            plugin: plugin::GuestIndices::new(&pre).map_err(mismatch)?,
            enrichment: hook!(enrichment),
            naming: hook!(naming),
            formatting: hook!(formatting),
            reading: hook!(reading),
            pre,
        }))
    }

    pub(crate) fn hooks(&self) -> Vec<&'static str> {
        let hooks = [
            ("reading", self.reading.is_some()),
            ("enrichment", self.enrichment.is_some()),
            ("naming", self.naming.is_some()),
            ("formatting", self.formatting.is_some()),
        ];
        hooks
            .into_iter()
            .filter(|hook| hook.1)
            .map(|hook| hook.0)
            .collect()
    }
}

fn load_or_compile(engine: &Engine, source: &Source) -> Result<Component, String> {
    let cache = engine.cache.as_ref();
    if let Some(component) = cache.and_then(|cache| cache.load(&source.sha256, &engine.wasm)) {
        return Ok(component);
    }
    let megabytes = source.wasm.len() as f64 / 1e6;
    // Small plugins log under a separate target, so that it can be filtered.
    let target = if megabytes < 1.0 {
        "spanloom::small_plugin"
    } else {
        "spanloom"
    };
    log::info!(target: target, "compiling the plugin {} ({megabytes:.1} MB)", source.label);
    // By itself wasmtime would start rayon's global pool, which is the embedder's to configure.
    let pool = rayon::ThreadPoolBuilder::new()
        .thread_name(|_| "spanloom-compile".into())
        .build()
        .map_err(|error| format!("cannot start the threads that compile it: {error}"))?;
    let compiled = pool.install(|| Component::from_binary(&engine.wasm, &source.wasm));
    let component = compiled.map_err(|error| interfaces::damaged(error.root_cause()))?;
    if let Some(cache) = cache {
        cache.store(&source.sha256, &component);
    }
    Ok(component)
}
