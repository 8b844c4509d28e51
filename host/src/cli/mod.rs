//! The `spanloom` command, which the binary and the Python package both run. Not a public API.

mod check;
mod collect;
mod convert;
mod demo;
mod engine_host;
mod ext_proc;
mod logger;
mod older_flags;
mod options;
mod plugin;
mod progress;
mod proxy;
mod serve;
mod shutdown;
mod usage;
mod workbench;

use std::ffi::OsString;
use std::io::Write;

use clap::error::ErrorKind::UnknownArgument;
use clap::{CommandFactory, Parser, Subcommand};

pub use self::engine_host::engine_client;
use self::logger::Log;

/// Traces AI inference through sandboxed WebAssembly plugins, to OTLP or a terminal.
#[derive(Parser)]
#[command(name = "spanloom", version)]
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
    /// Trace what passes through Envoy, as its external processor
    ExtProc(ext_proc::ExtProc),
    /// Receive OTLP from engines and SDKs, and pass it through the plugins
    Collect(collect::Collect),
    /// Read Triton trace files or saved OTLP, and write them to any output
    Convert(convert::Convert),
    /// Total the requests, tokens and costs in usage logs
    Usage(usage::Usage),
    /// Trace an unchanged Python engine, with one host for its processes; needs the Python package
    Run {
        #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
        command: Vec<OsString>,
    },
    #[command(hide = true)]
    EngineHost(engine_host::EngineHost),
    /// Work on plugins
    #[command(subcommand)]
    Plugin(plugin::Plugin),
    /// Check the settings, plugins, keys and tokens; opens no port, and writes to no output
    Check(check::Check),
    /// Print a shell's completions, as in `source <(spanloom completions bash)`
    Completions { shell: clap_complete::Shell },
}

/// Returns the exit status. The first argument is the program's name.
pub fn run(arguments: impl IntoIterator<Item = OsString>) -> u8 {
    let arguments = Vec::from_iter(arguments);
    let cli = Cli::try_parse_from(&arguments).unwrap_or_else(|error| {
        match older_flags::refusal(&arguments).filter(|_| error.kind() == UnknownArgument) {
            Some(refusal) => clap::Error::raw(UnknownArgument, refusal + "\n").exit(),
            None => error.exit(),
        }
    });
    // Not for `plugin`: the compiler that `plugin build` starts would inherit the signal mask.
    if !matches!(cli.command, Command::Plugin(_)) {
        crate::support::thread::block_write_signals();
    }
    let mut log = match cli.command {
        Command::Proxy(_) | Command::ExtProc(_) | Command::Collect(_) | Command::EngineHost(_) => {
            Log::queued()
        }
        _ => Log::Direct,
    };
    log.install();

    let result = match cli.command {
        Command::Demo(demo) => demo.run(),
        Command::Proxy(proxy) => proxy.run(),
        Command::Collect(collect) => collect.run(),
        Command::Convert(convert) => convert.run(),
        Command::Usage(usage) => usage.run(),
        Command::Run { .. } => Err(anyhow::anyhow!(
            "`run` comes with the Python package; install that in the engine's environment, and use its `spanloom` command"
        )),
        Command::EngineHost(host) => host.run(),
        Command::Plugin(plugin) => plugin.run(),
        Command::ExtProc(processor) => processor.run(),
        Command::Check(check) => check.run(),
        Command::Completions { shell } => {
            // Buffer the script, because `generate` panics if it writes to a closed pipe.
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "spanloom", &mut script);
            std::io::stdout().write_all(&script).map_err(Into::into)
        }
    };
    match result {
        Ok(()) => 0,
        Err(error) => {
            drop(log.write_all(format!("error: {error:#}\n").as_bytes()));
            1
        }
    }
}
