//! `spanloom plugin build`: cargo makes a core module, and wit-component makes that a component.

use std::env;
use std::ffi::OsString;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;

const TARGET: &str = "wasm32-unknown-unknown";

/// A small module compiles faster in the host, and a single codegen unit makes the build reproducible.
const PROFILE: [(&str, &str); 4] = [
    ("CARGO_PROFILE_RELEASE_LTO", "fat"),
    ("CARGO_PROFILE_RELEASE_CODEGEN_UNITS", "1"),
    ("CARGO_PROFILE_RELEASE_PANIC", "abort"),
    ("CARGO_PROFILE_RELEASE_STRIP", "symbols"),
];

#[derive(clap::Args)]
pub(crate) struct Build {
    /// The folder with the plugin's Cargo.toml or pyproject.toml
    #[arg(default_value = ".")]
    dir: PathBuf,

    /// Fail if Cargo.lock would have to change
    #[arg(long)]
    locked: bool,
}

/// The output of `cargo metadata`.
#[derive(Deserialize)]
struct Workspace {
    workspace_root: PathBuf,
    target_directory: PathBuf,
    packages: Vec<Package>,
}

#[derive(Deserialize)]
struct Package {
    name: String,
    manifest_path: PathBuf,
    targets: Vec<Target>,
}

#[derive(Deserialize)]
struct Target {
    name: String,
    crate_types: Vec<String>,
}

impl Build {
    pub(crate) fn run(self) -> Result<()> {
        let has = |file| self.dir.join(file).exists();
        let path = if has("pyproject.toml") && !has("Cargo.toml") {
            super::build_python::build(&self.dir)?
        } else {
            self.build_rust()?
        };
        Ok(writeln!(std::io::stdout(), "{}", path.display())?)
    }

    /// Returns the component's path.
    fn build_rust(&self) -> Result<PathBuf> {
        let manifest = self
            .dir
            .join("Cargo.toml")
            .canonicalize()
            .ok()
            .with_context(|| {
                format!(
                    "{} has no Cargo.toml and no pyproject.toml; name a plugin's folder, or make one with `spanloom plugin new`",
                    self.dir.display()
                )
            })?;
        self.check_target()?;
        let metadata = self.output("cargo", &["metadata", "--no-deps", "--format-version=1"])?;
        let workspace: Workspace = serde_json::from_slice(&metadata)?;
        let is_ours = |package: &&Package| {
            package
                .manifest_path
                .canonicalize()
                .is_ok_and(|path| path == manifest)
        };
        let package = (workspace.packages.iter().find(is_ours)).with_context(|| {
            format!(
                "{} is a workspace; name the plugin's own folder",
                manifest.display()
            )
        })?;
        let library = (package.targets.iter())
            .find(|target| target.crate_types.iter().any(|kind| kind == "cdylib"))
            .with_context(|| {
                format!(
                    "{} builds no plugin; add `crate-type = [\"cdylib\"]` under `[lib]`",
                    manifest.display()
                )
            })?;

        // Use a separate target folder, since these flags would invalidate a shared one on every build.
        let folder = workspace.target_directory.join("spanloom");
        let status = Command::new("cargo")
            .args([
                "build",
                "--release",
                "--lib",
                "--target",
                TARGET,
                "--target-dir",
            ])
            .arg(&folder)
            .args(self.locked.then_some("--locked"))
            .current_dir(&self.dir)
            .envs(
                PROFILE
                    .into_iter()
                    .filter(|(name, _)| env::var_os(name).is_none()),
            )
            .env("CARGO_ENCODED_RUSTFLAGS", flags(&workspace.workspace_root))
            .status()?;
        ensure!(
            status.success(),
            "cargo could not build the plugin; its messages are above"
        );

        let module = folder
            .join(TARGET)
            .join("release")
            .join(format!("{}.wasm", library.name));
        let component = wit_component::ComponentEncoder::default()
            .validate(true)
            .module(
                &std::fs::read(&module)
                    .with_context(|| format!("cannot read {}", module.display()))?,
            )
            .and_then(|mut encoder| encoder.encode())
            .context("the module cannot be made a component; it may import only spanloom:plugin")?;
        // A host that reloads must never see half a file.
        let path = folder.join(format!("{}.wasm", package.name));
        let draft = path.with_extension("tmp");
        (std::fs::write(&draft, component).and_then(|()| std::fs::rename(&draft, &path)))
            .with_context(|| format!("cannot write {}", path.display()))?;
        Ok(path)
    }

    fn check_target(&self) -> Result<()> {
        let libraries = self.output("rustc", &["--print", "target-libdir", "--target", TARGET])?;
        if !Path::new(String::from_utf8_lossy(&libraries).trim()).is_dir() {
            bail!(
                "Rust's {TARGET} target is not installed; add it with `rustup target add {TARGET}`"
            );
        }
        Ok(())
    }

    fn output(&self, program: &str, arguments: &[&str]) -> Result<Vec<u8>> {
        let output = (Command::new(program).args(arguments).current_dir(&self.dir))
            .stderr(Stdio::inherit())
            .output()
            .with_context(|| {
                format!("cannot run {program}; install Rust from https://rustup.rs")
            })?;
        ensure!(
            output.status.success(),
            "{program} failed; its messages are above"
        );
        Ok(output.stdout)
    }
}

/// Returns rustflags that remap local paths, so that the plugin builds to the same bytes on any machine.
fn flags(workspace: &Path) -> OsString {
    let cargo_home = env::var_os("CARGO_HOME")
        .map(PathBuf::from)
        .or_else(|| Some(env::home_dir()?.join(".cargo")));
    let registries = cargo_home
        .iter()
        .filter_map(|home| home.join("registry/src").read_dir().ok());
    let mut registries: Vec<_> = registries
        .flatten()
        .flatten()
        .map(|entry| (entry.path(), "/registry"))
        .collect();
    registries.sort();
    let mut flags = OsString::new();
    for (from, to) in [(workspace.to_owned(), "/plugin")]
        .into_iter()
        .chain(registries)
    {
        flags.push(if flags.is_empty() { "" } else { "\x1f" });
        flags.push("--remap-path-prefix=");
        flags.push(from);
        flags.push(format!("={to}"));
    }
    for flag in env::var("RUSTFLAGS").unwrap_or_default().split_whitespace() {
        flags.push(format!("\x1f{flag}"));
    }
    flags
}
