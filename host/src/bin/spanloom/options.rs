//! The options that every command with a host shares.

use std::path::PathBuf;

use spanloom::{Builder, Host};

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

    /// Read settings from a TOML file
    #[arg(long, value_name = "FILE")]
    pub(crate) config: Option<PathBuf>,

    /// Change one setting, as in sampling.rate=100
    #[arg(long, value_name = "KEY=VALUE", value_parser = setting)]
    pub(crate) set: Vec<(String, String)>,

    /// Triton's flag, as in level=TIMESTAMPS or triton,file=trace.json; the keys left out then
    /// have Triton's defaults
    #[arg(long, value_name = "[MODE,]KEY=VALUE")]
    trace_config: Vec<String>,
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

    /// Flags replace the file, and `--set` replaces the other flags.
    pub(crate) fn builder(&self) -> Builder {
        let mut builder = Host::builder();
        if let Some(dir) = cache_dir() {
            builder = builder.set("cache.dir", dir.display());
        }
        builder = self.config.iter().fold(builder, Builder::config_file);
        builder = self
            .trace_config
            .iter()
            .fold(builder, |builder, flag| builder.trace_config(flag));
        builder = self.plugin.iter().fold(builder, Builder::plugin);
        builder = self
            .output
            .iter()
            .fold(builder, |b, (kind, target)| b.output(kind, target));
        self.set
            .iter()
            .fold(builder, |builder, (key, value)| builder.set(key, value))
    }
}

/// The library keeps no cache unless it is told where, and the command does.
fn cache_dir() -> Option<PathBuf> {
    let var = |name| {
        std::env::var_os(name)
            .map(PathBuf::from)
            .filter(|path| path.is_absolute())
    };
    let base = var("XDG_CACHE_HOME").or(var("LOCALAPPDATA"));
    Some(
        base.or_else(|| Some(std::env::home_dir()?.join(".cache")))?
            .join("spanloom"),
    )
}
