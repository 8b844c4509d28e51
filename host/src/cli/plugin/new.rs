//! `spanloom plugin new`. The project gets its own copy of the SDK, so it builds without Spanloom's sources.

use std::io::Write;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};

use super::build_python::COMPONENTIZE_PY;

/// Embeds files from this crate, as pairs of their path in the new project and their contents.
macro_rules! files {
    ($from:literal => $to:literal: $($name:literal)*) => {
        &[$((concat!($to, $name), include_str!(concat!("../../../", $from, $name)))),*]
    };
}

const SDK: &[(&str, &str)] = files!("scaffold/sdk/" => "sdk/src/":
    "api/exchange.rs" "api/json.rs" "api/mod.rs" "api/reading.rs" "store.rs" "testing/store.rs"
    "batch.rs" "bindings.rs" "edit.rs" "flat.rs" "glue.rs" "hooks.rs" "inherited.rs" "instrument.rs" "key.rs"
    "lib.rs" "log.rs" "output.rs" "read.rs" "selection.rs" "snapshot.rs" "testing/mod.rs" "testing/packed.rs"
    "testing/raw.rs" "text.rs" "value.rs" "value_ref.rs");
const PYTHON_SDK: &[(&str, &str)] = files!("scaffold/python/spanloom_plugin/" => "spanloom_plugin/":
    "__init__.py" "_exchange.py" "_hooks.py" "_main.py" "_trace.py");
const WIT: &[(&str, &str)] = files!("wit/" => "sdk/wit/": "exchanges.wit" "hooks.wit" "host.wit" "packed.wit" "types.wit" "worlds.wit");

macro_rules! template {
    ($name:literal) => {
        include_str!(concat!("../../../scaffold/", $name))
    };
}

/// Names that the host or cargo would refuse later.
const TAKEN: [&str; 12] = [
    "apis",
    "genai",
    "triton",
    "diffusion",
    "waterfall",
    "summary",
    "spanloom-plugin",
    "serde",
    "std",
    "core",
    "alloc",
    "test",
];

#[derive(clap::Args)]
pub(crate) struct New {
    /// The new folder. Its last part is the plugin's name
    #[arg(value_name = "NAME")]
    folder: PathBuf,

    /// Which hook to start from
    #[arg(long, value_enum, default_value = "attributes")]
    kind: Kind,

    /// What to write it in
    #[arg(long, value_enum, default_value = "rust")]
    lang: Language,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Language {
    Rust,
    /// It needs componentize-py, and makes a larger and slower plugin
    Python,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Kind {
    /// Adds attributes to spans
    Attributes,
    /// Names spans
    Naming,
    /// Is an output format
    Formatter,
    /// Reads an HTTP API into tokens, times and cost
    Api,
}

impl New {
    pub(crate) fn run(self) -> Result<()> {
        let (folder, name) = (
            self.folder.display(),
            self.folder
                .file_name()
                .unwrap_or_default()
                .to_string_lossy(),
        );
        let allowed = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit() || "-_".contains(c);
        ensure!(
            name.starts_with(|c: char| c.is_ascii_lowercase())
                && name.len() <= 64
                && name.chars().all(allowed),
            "`{name}` cannot be a plugin's name; begin with a lower-case letter, and use up to 64 of those, digits, `-` and `_`"
        );
        ensure!(
            !TAKEN.contains(&&*name) && !name.starts_with("otlp"),
            "the name `{name}` is reserved; choose another"
        );
        let is_free = self
            .folder
            .read_dir()
            .map_or(!self.folder.exists(), |mut entries| {
                entries.next().is_none()
            });
        ensure!(
            is_free,
            "{folder} exists already; choose another name, or remove it"
        );

        let (source, mut files) = match self.lang {
            Language::Rust => ("src/lib.rs", self.kind.rust_project(&name)),
            Language::Python => ("plugin.py", self.kind.python_project(&name)),
        };
        files.extend(WIT.iter().map(|&(path, text)| (path, text.into())));
        if let Kind::Api = self.kind {
            files.push(("exchange.json", template!("exchange.json").into()));
            files.push((
                "spanloom.toml",
                template!("api.toml").replace("NAME", &name),
            ));
        }
        for (path, text) in files {
            let path = self.folder.join(path);
            (path
                .parent()
                .map_or(Ok(()), std::fs::create_dir_all)
                .and_then(|()| std::fs::write(&path, text)))
            .with_context(|| format!("cannot write {}", path.display()))?;
        }
        Ok(writeln!(
            std::io::stdout(),
            "The plugin is in {folder}/{source}. Next:\n\n    cd {folder}\n    {}",
            self.next_commands(&name).join("\n    ")
        )?)
    }

    fn next_commands(&self, name: &str) -> Vec<String> {
        let wasm = format!("target/spanloom/{name}.wasm");
        let first = match (self.lang, self.kind) {
            (Language::Python, _) => Some(format!("pip install {COMPONENTIZE_PY}")),
            (Language::Rust, Kind::Api) => None,
            (Language::Rust, _) => Some("cargo test".into()),
        };
        let (test, demo) = (
            format!("spanloom plugin test {wasm}"),
            format!("spanloom demo --plugin {wasm}"),
        );
        let trials = match self.kind {
            Kind::Attributes | Kind::Naming => vec![test, demo],
            Kind::Formatter => vec![test, format!("{demo} --output {name}=-")],
            Kind::Api => vec![format!("{test} exchange.json --config spanloom.toml")],
        };
        first
            .into_iter()
            .chain(["spanloom plugin build".into()])
            .chain(trials)
            .collect()
    }
}

/// Each file's path and text.
type Files = Vec<(&'static str, String)>;

impl Kind {
    fn rust_project(self, name: &str) -> Files {
        let source = match self {
            Self::Attributes => template!("attributes.rs"),
            Self::Naming => template!("naming.rs"),
            Self::Formatter => template!("formatter.rs"),
            Self::Api => template!("api.rs"),
        };
        let own = [
            ("src/lib.rs", source.replace("NAME", name)),
            ("Cargo.toml", template!("plugin.toml").replace("NAME", name)),
            (".gitignore", "/target\n".into()),
            (
                "sdk/Cargo.toml",
                template!("sdk.toml").replace("VERSION", env!("CARGO_PKG_VERSION")),
            ),
        ];
        SDK.iter()
            .map(|&(path, text)| (path, text.into()))
            .chain(own)
            .collect()
    }

    fn python_project(self, name: &str) -> Files {
        let (source, world) = match self {
            Self::Attributes => (template!("python/attributes.py"), "enricher"),
            Self::Naming => (template!("python/naming.py"), "namer"),
            Self::Formatter => (template!("python/formatter.py"), "formatter"),
            Self::Api => (template!("python/api.py"), "reader"),
        };
        let project = template!("python/project.toml").replace("COMPONENTIZE_PY", COMPONENTIZE_PY);
        let own = [
            ("plugin.py", source.replace("NAME", name)),
            (
                "pyproject.toml",
                project.replace("WORLD", world).replace("NAME", name),
            ),
            (".gitignore", "/target\n__pycache__\n".into()),
        ];
        PYTHON_SDK
            .iter()
            .map(|&(path, text)| (path, text.into()))
            .chain(own)
            .collect()
    }
}
