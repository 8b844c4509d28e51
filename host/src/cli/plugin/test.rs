//! `spanloom plugin test`.

use std::fs::File;
use std::io::{self, Read, Write};
use std::path::PathBuf;

use crate::cli::workbench::{self, Trial};
use anyhow::{Context, Result, ensure};

use crate::cli::demo::{DIFFUSERS_FILE, TRITON_FILE};
use crate::cli::options::Settings;
use crate::plugin::HIDDEN;

/// Traces of the demo's LLM traffic, with their facts, before any plugin has edited them.
const LLM_SAMPLES: &[u8] = include_bytes!("../../../recordings/samples.jsonl");
const MAX_OUTPUT_LINES: usize = 40;
const MAX_LINE_CHARS: usize = 400;

#[derive(clap::Args)]
pub(crate) struct Test {
    /// A component
    plugin: PathBuf,

    /// Triton trace files, or OTLP/JSON; an otlp-json output has the facts if its setting `facts`
    /// is on. For a reader, recorded exchanges [default: samples of LLM, Triton and diffusion traffic]
    #[arg(value_name = "TRACE")]
    traces: Vec<PathBuf>,

    #[command(flatten)]
    settings: Settings,
}

impl Test {
    pub(crate) fn run(self) -> Result<()> {
        let settings = (self.settings).builder(crate::Host::builder(), |builder| builder);
        let hooks = workbench::inspect(&settings, &self.plugin)?.hooks;
        // A reader that also has other hooks can be tested on traces, so the first file decides.
        let reads_exchanges = hooks == ["reading"]
            || (hooks.contains(&"reading")
                && self
                    .traces
                    .first()
                    .is_some_and(|file| workbench::is_recording(file)));
        let (unit, why_idle) = if reads_exchanges {
            ("exchanges", "no route of the plugin's matches it")
        } else {
            ("traces", "it has none of the plugin's prefixes")
        };
        let (mut count, mut failures) = (0, 0);
        let mut with_hidden = 0;
        let report = |trial: Trial| {
            with_hidden += u64::from(trial.log.iter().any(|line| line.starts_with(HIDDEN)));
            count += u64::from(trial.trace.is_some());
            failures += u64::from(trial.failed);
            // A closed stdout, as with `| head`, does not change the result.
            drop(show(&trial, why_idle, &mut io::stdout().lock()));
        };
        if reads_exchanges {
            ensure!(
                !self.traces.is_empty(),
                "a reader is tested on a recorded exchange; name one, such as exchange.json"
            );
            workbench::replay(settings, &self.plugin, &self.traces, report)?;
        } else {
            workbench::trial(settings, &self.plugin, self.inputs()?, report)?;
        }
        ensure!(
            count > 0,
            "the input has no traces; name another, or none for the samples"
        );
        ensure!(
            failures == 0,
            "the plugin failed {failures} times on {count} {unit}; the causes are above"
        );
        let hidden = match with_hidden {
            0 => String::new(),
            some => format!(
                "; in {some} it asked for values that it has no grant for, as `hidden:` says above"
            ),
        };
        drop(writeln!(
            io::stdout(),
            "{count} {unit}, no failures{hidden}"
        ));
        Ok(())
    }

    fn inputs(&self) -> Result<Vec<(String, Box<dyn Read + Send>)>> {
        let mut inputs: Vec<(String, Box<dyn Read + Send>)> = Vec::new();
        for path in &self.traces {
            let file =
                File::open(path).with_context(|| format!("cannot read {}", path.display()))?;
            inputs.push((path.display().to_string(), Box::new(file)));
        }
        if inputs.is_empty() {
            inputs.extend(
                [LLM_SAMPLES, TRITON_FILE, DIFFUSERS_FILE]
                    .map(|bytes| ("a sample".into(), Box::new(bytes) as _)),
            );
        }
        Ok(inputs)
    }
}

fn show(trial: &Trial, why_idle: &str, out: &mut impl Write) -> io::Result<()> {
    let idle = trial.changes.is_empty() && trial.output.is_empty();
    let verdict = match trial {
        Trial {
            trace: None,
            failed: false,
            ..
        } if idle && trial.log.is_empty() => return Ok(()),
        Trial { called: false, .. } => format!("not called: {why_idle}"),
        Trial { failed: true, .. } => format!("FAILED after {:.1?}", trial.time),
        _ if idle => format!("{:.1?}, nothing changed or written", trial.time),
        _ => format!("{:.1?}", trial.time),
    };
    writeln!(
        out,
        "{} ({verdict})",
        trial.trace.as_deref().unwrap_or("the end of the output")
    )?;
    for line in trial.changes.iter().chain(&trial.log) {
        writeln!(out, "  {line}")?;
    }
    let output = String::from_utf8_lossy(&trial.output);
    for line in output.lines().take(MAX_OUTPUT_LINES) {
        // Escape control characters, so that an untrusted plugin cannot control the terminal.
        let safe = |c: char| {
            if c.is_control() {
                c.escape_default().to_string()
            } else {
                c.to_string()
            }
        };
        let more = if line.chars().count() > MAX_LINE_CHARS {
            "…"
        } else {
            ""
        };
        writeln!(
            out,
            "  > {}{more}",
            line.chars()
                .take(MAX_LINE_CHARS)
                .map(safe)
                .collect::<String>()
        )?;
    }
    if output.lines().count() > MAX_OUTPUT_LINES {
        writeln!(out, "  > … ({} bytes in all)", trial.output.len())?;
    }
    writeln!(out)
}
