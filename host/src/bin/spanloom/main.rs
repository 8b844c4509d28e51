//! The `spanloom` command. It uses the library's public API, and `workbench` for `spanloom plugin`.

mod collect;
mod convert;
mod demo;
mod logger;
mod options;
mod plugin;
mod proxy;
mod serve;

use std::io::Write;
use std::process::ExitCode;

use clap::{Parser, Subcommand};

use self::logger::Log;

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
    let mut log = match cli.command {
        Command::Proxy(_) | Command::Collect(_) => Log::queued(),
        _ => Log::Direct,
    };
    log.install();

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
            drop(log.write_all(format!("error: {error:#}\n").as_bytes()));
            ExitCode::FAILURE
        }
    }
}
