//! `spanloom plugin build` for a project in Python: componentize-py puts an interpreter and the
//! project's modules in one component.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};

use crate::support::text;

/// The version that the Python SDK is tested with, as a pip requirement.
pub(super) const COMPONENTIZE_PY: &str = "componentize-py==0.25.1";

/// Returns the component's path.
pub(super) fn build(project: &Path) -> Result<PathBuf> {
    let manifest = project.join("pyproject.toml");
    let read = || {
        anyhow::Ok(toml::Value::from(
            text::read_file(&manifest)?.parse::<toml::Table>()?,
        ))
    };
    let settings = read().with_context(|| format!("cannot read {}", manifest.display()))?;
    let setting = |key: &str| {
        let value = key
            .split('.')
            .try_fold(&settings, |table, key| table.get(key));
        (value.and_then(toml::Value::as_str)).with_context(|| {
            format!(
                "{} has no `{key}`; `spanloom plugin new NAME --lang python` writes one that does",
                manifest.display()
            )
        })
    };
    let (name, world) = (setting("project.name")?, setting("tool.spanloom.world")?);
    let run = |arguments: &[&str]| {
        let status = Command::new("componentize-py")
            .args(["--quiet", "--wit-path=sdk/wit", "--world", world])
            .args(arguments)
            .current_dir(project)
            .status()
            .with_context(|| {
                format!(
                    "cannot run componentize-py; install it with `pip install {COMPONENTIZE_PY}`"
                )
            })?;
        ensure!(
            status.success(),
            "componentize-py could not build the plugin; its messages are above"
        );
        Ok(())
    };

    // The bindings are for editors and type checkers. componentize-py does not overwrite old ones.
    drop(fs::remove_dir_all(project.join("target/bindings")));
    run(&["bindings", "target/bindings"])?;
    let folder = std::path::absolute(project.join("target/spanloom"))?;
    fs::create_dir_all(&folder).with_context(|| format!("cannot make {}", folder.display()))?;
    // A host that reloads must never see half a file.
    run(&[
        "componentize",
        "spanloom_plugin._main",
        "--output=target/spanloom/draft",
    ])?;
    let path = folder.join(format!("{name}.wasm"));
    fs::rename(folder.join("draft"), &path)
        .with_context(|| format!("cannot write {}", path.display()))?;
    Ok(path)
}
