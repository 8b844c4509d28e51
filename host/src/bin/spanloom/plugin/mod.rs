//! `spanloom plugin`.

mod build;

use anyhow::Result;

#[derive(clap::Subcommand)]
pub(crate) enum Plugin {
    /// Build a Rust project into a component, and print its path
    Build(build::Build),
}

impl Plugin {
    pub(crate) fn run(self) -> Result<()> {
        match self {
            Self::Build(build) => build.run(),
        }
    }
}
