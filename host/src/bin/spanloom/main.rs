//! The `spanloom` command. It uses the library's public API and nothing else of it.

mod collect;
mod convert;
mod demo;
mod options;
mod plugin;
mod proxy;
mod serve;

use std::io::Write;
use std::process::ExitCode;

use clap::{Parser, Subcommand};

/// Traces AI inference through sandboxed WebAssembly plugins, to OTLP or a terminal.
#[derive(Parser)]
#[command(version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Replay recorded traffic through the proxy and the plugins; needs nothing else
    Demo(demo::Demo),
    /// Trace an inference server by standing in front of it
    Proxy(proxy::Proxy),
    /// Receive OTLP from engines and SDKs, and pass it through the plugins
    Collect(collect::Collect),
    /// Read Triton trace files or OTLP/JSON, and write them to any output
    Convert(convert::Convert),
    /// Work on plugins
    #[command(subcommand)]
    Plugin(plugin::Plugin),
}

fn main() -> ExitCode {
    let cli = Cli::parse();
    // Dependencies may log headers, so they stay quiet unless they are asked for by name.
    let filter = match std::env::var("SPANLOOM_LOG") {
        Ok(level) if level.parse::<log::LevelFilter>().is_ok() => format!("spanloom={level}"),
        Ok(filter) if !filter.is_empty() => filter,
        _ => "spanloom=info".into(),
    };
    env_logger::Builder::new()
        .parse_filters(&filter)
        .format_target(false)
        .init();

    let result = match cli.command {
        Command::Demo(demo) => demo.run(),
        Command::Proxy(proxy) => proxy.run(),
        Command::Collect(collect) => collect.run(),
        Command::Convert(convert) => convert.run(),
        Command::Plugin(plugin) => plugin.run(),
    };
    match result {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            drop(writeln!(std::io::stderr(), "error: {error:#}"));
            ExitCode::FAILURE
        }
    }
}
