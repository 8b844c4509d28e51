//! `spanloom plugin inspect`.

use std::io::Write;
use std::path::PathBuf;

use anyhow::Result;

use crate::cli::options::Settings;

#[derive(clap::Args)]
pub(crate) struct Inspect {
    /// A component
    plugin: PathBuf,

    #[command(flatten)]
    settings: Settings,
}

impl Inspect {
    pub(crate) fn run(self) -> Result<()> {
        let found = crate::cli::workbench::inspect(
            &self
                .settings
                .builder(crate::Host::builder(), |builder| builder),
            &self.plugin,
        )?;
        let traces = match found.prefixes.join(", ") {
            prefixes if prefixes.is_empty() => "all".into(),
            prefixes => format!("those with keys that begin {prefixes}"),
        };
        let mut out = std::io::stdout().lock();
        for (label, value) in [
            ("name", found.name),
            ("version", found.version),
            ("hooks", found.hooks.join(", ")),
            ("traces", traces),
            ("interface", format!("spanloom:plugin@{}", found.interface)),
            ("sha256", found.sha256),
            ("imports", found.imports.join("\n           ")),
        ] {
            writeln!(out, "{label:10} {value}")?;
        }
        Ok(())
    }
}
