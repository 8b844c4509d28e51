//! `spanloom plugin`.

mod build;
mod build_python;
mod inspect;
mod new;
mod test;

use anyhow::Result;

#[derive(clap::Subcommand)]
pub(crate) enum Plugin {
    /// Write a small working project in a new folder
    New(new::New),
    /// Build a project in Rust or Python into a component, and print its path
    Build(build::Build),
    /// Run a plugin on sample traces or your own, and show what it did
    Test(test::Test),
    /// Show a plugin's name, version, hooks and imports
    Inspect(inspect::Inspect),
}

impl Plugin {
    pub(crate) fn run(self) -> Result<()> {
        match self {
            Self::New(new) => new.run(),
            Self::Build(build) => build.run(),
            Self::Test(test) => test.run(),
            Self::Inspect(inspect) => inspect.run(),
        }
    }
}
