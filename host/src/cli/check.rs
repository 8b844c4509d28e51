//! `spanloom check`.

use std::io::Write;

use anyhow::Result;

use crate::cli::options::Options;
use crate::source::listen::Tls;
use crate::{admin, source::collect, source::proxy};

#[derive(clap::Args)]
pub(crate) struct Check {
    #[command(flatten)]
    options: Options,
}

impl Check {
    pub(crate) fn run(self) -> Result<()> {
        let configured = self.options.read_with(&[])?;
        let config = &configured.config;
        admin::check(&config.admin)?;
        collect::check(&config.collect)?;
        proxy::check(config)?;
        Tls::load(&config.ext_proc.tls, "ext_proc")?;
        configured.check()?;
        let outputs = Vec::from_iter(config.outputs.keys().map(String::as_str));
        let outputs = if outputs.is_empty() {
            "no output".into()
        } else {
            outputs.join(", ")
        };
        Ok(writeln!(
            std::io::stdout(),
            "the settings are usable, and traces go to {outputs}"
        )?)
    }
}
