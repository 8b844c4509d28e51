//! The options that every command with a host shares.

use std::path::PathBuf;

use crate::config::Address;
use crate::host::Configured;
use crate::{Builder, Error, Host};

#[derive(clap::Args)]
#[command(next_help_heading = "Tracing")]
pub(crate) struct Options {
    /// Where traces go: otlp-grpc=URL, otlp-http=URL, otlp-json=PATH, or a formatter such as
    /// waterfall=PATH; `-` is stdout [default: the OTEL_EXPORTER_OTLP_* endpoint, else waterfall=-]
    #[arg(long, value_name = "KIND=TARGET", value_parser = output)]
    pub(crate) output: Vec<(String, String)>,

    /// Load a plugin, after the built-in ones
    #[arg(long, value_name = "PATH")]
    pub(crate) plugin: Vec<PathBuf>,

    #[command(flatten)]
    settings: Settings,

    /// Triton's flag, as in level=TIMESTAMPS or triton,file=trace.json; the keys left out then
    /// have Triton's defaults
    #[arg(long, value_name = "[MODE,]KEY=VALUE")]
    trace_config: Vec<String>,
}

#[derive(clap::Args)]
pub(crate) struct Settings {
    /// Read settings from a TOML file [default: $SPANLOOM_CONFIG, for `check` and the commands that listen]
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,

    /// Change one setting, as in sampling.rate=100
    #[arg(long, value_name = "KEY=VALUE", value_parser = setting)]
    set: Vec<(String, String)>,
}

fn output(text: &str) -> Result<(String, String), String> {
    pair(text)
        .ok_or("write KIND=TARGET, as in otlp-grpc=http://localhost:4317 or waterfall=-".into())
}

fn setting(text: &str) -> Result<(String, String), String> {
    pair(text).ok_or("write KEY=VALUE, as in sampling.rate=100".into())
}

fn pair(text: &str) -> Option<(String, String)> {
    let (name, value) = text.split_once('=')?;
    Some((name.trim().into(), value.into()))
}

impl Options {
    /// Whether the flags say where traces go.
    pub(crate) fn names_an_output(&self) -> bool {
        !self.output.is_empty() || !self.trace_config.is_empty()
    }

    /// Returns the builder for a command that replays old requests. Metrics are off, so that those requests
    /// are not added to a live system's. State is off too, since the input can be read again.
    pub(crate) fn builder(&self) -> Builder {
        let defaults = Host::builder()
            .set("metrics.enabled", false)
            .set("state.enabled", false);
        self.settings
            .builder(defaults, |builder| self.add_to(builder))
    }

    /// Reads the settings of a server command. `flags` pairs each setting's key with the value of the
    /// command's flag for it.
    pub(crate) fn read_with(self, flags: &[(&str, Option<String>)]) -> Result<Configured, Error> {
        Ok(self.builder_with(flags).read()?.with_admin_listener())
    }

    pub(crate) fn builder_with(mut self, flags: &[(&str, Option<String>)]) -> Builder {
        let named = std::env::var_os("SPANLOOM_CONFIG").filter(|path| !path.is_empty());
        self.settings.config = self.settings.config.or(named.map(Into::into));
        self.settings
            .builder(Host::builder().user_state(), |builder| {
                let given = flags
                    .iter()
                    .filter_map(|(key, value)| Some((key, value.as_ref()?)));
                given.fold(self.add_to(builder), |builder, (key, value)| {
                    builder.set(key, value)
                })
            })
    }

    fn add_to(&self, builder: Builder) -> Builder {
        let builder =
            (self.trace_config.iter()).fold(builder, |builder, flag| builder.trace_config(flag));
        let builder = self.plugin.iter().fold(builder, Builder::plugin);
        (self.output.iter()).fold(builder, |builder, (kind, target)| {
            builder.output(kind, target)
        })
    }
}

impl Settings {
    /// Layers the settings: the file overrides `defaults`, `flags` override the file, and `--set` overrides
    /// all.
    pub(crate) fn builder(
        &self,
        defaults: Builder,
        flags: impl FnOnce(Builder) -> Builder,
    ) -> Builder {
        let builder = flags(
            self.config
                .iter()
                .fold(defaults.user_cache(), Builder::config_file),
        );
        self.set
            .iter()
            .fold(builder, |builder, (key, value)| builder.set(key, value))
    }
}

/// Validates an address during argument parsing, so that the error names the flag.
pub(crate) fn address(text: &str) -> Result<String, String> {
    Address::parse(text).map(|_| text.into())
}
