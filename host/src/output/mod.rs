//! Outputs. Each has its own queue and thread, so one that is slow or broken holds up no other.

mod backlog;
mod batcher;
mod capacity;
mod document;
mod exporter;
mod fan_out;
mod file;
mod file_names;
mod file_set;
mod ledger;
mod log_file;
mod logger;
mod queue;
mod queued_trace;
mod sink;
mod stream;

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

pub(crate) use capacity::Capacity;
pub(crate) use document::FORGOTTEN_FACT;
#[cfg(feature = "otel-0_33")]
pub(crate) use exporter::custom;
#[cfg(feature = "collect")]
pub(crate) use exporter::relay;
pub(crate) use exporter::{EmbeddedExporter, MetricsExporter};
pub(crate) use fan_out::FanOut;
pub(crate) use file_set::OwnFiles;
pub(crate) use ledger::loss;
pub(crate) use queue::OutputQueue;

use self::backlog::Backlog;
use self::document::{Document, Encoder};
use self::exporter::OtlpOutput;
use self::file_set::FileOptions;
use self::sink::Sink;
use crate::Error;
use crate::config::{self, Config};
use crate::plugin::{Current, FileLayout, Runner};
use crate::state::StateDir;
use crate::support::{text, thread};

/// An output whose settings are validated, but whose files are not open yet.
enum Plan<'a> {
    Otlp(OtlpOutput),
    Exporter(Box<dyn Sink>),
    Document(Encoder, &'a str),
}

/// Opens every output and starts its threads. Also returns the folders of their backlogs.
pub(crate) fn start(
    config: &Config,
    plugins: &Current,
    custom: Vec<(String, EmbeddedExporter)>,
    own_files: OwnFiles,
    state: &StateDir,
) -> Result<(Vec<Arc<OutputQueue>>, Vec<PathBuf>), Error> {
    let failed = |name: &str, problem| Error::Output {
        output: name.into(),
        problem,
    };
    let settings_of = |name: &str| config.outputs.get(name).cloned().unwrap_or_default();
    let mut plans = Vec::new();
    for (name, settings) in &config.outputs {
        if custom.iter().all(|(taken, _)| taken != name) {
            let plan = plan(name, settings, plugins).map_err(|problem| failed(name, problem))?;
            plans.push((name.clone(), plan));
        }
    }
    for (name, exporter) in custom {
        let sink = exporter
            .sink(&settings_of(&name))
            .map_err(|problem| failed(&name, problem))?;
        plans.push((name, Plan::Exporter(sink)));
    }

    let mut opened = Vec::new();
    let mut folders = Vec::new();
    for (name, plan) in plans {
        let mut settings = settings_of(&name);
        let mut backlog = None;
        let sink = match plan {
            Plan::Otlp(output) => {
                if let Some(log) = state.backlog(&name, &output.identity)? {
                    folders.push(log.folder().into());
                    backlog = Some(Backlog::new(log, output.encoding, &settings));
                }
                output.sink
            }
            Plan::Exporter(sink) => sink,
            Plan::Document(encoder, target) => {
                // Do not delay batches: someone may be watching the output, and writes are cheap.
                settings.batch_delay.0 = Duration::ZERO;
                let kind = settings.kind(&name);
                let layout = plugins
                    .load()
                    .get(kind)
                    .map(|formatter| formatter.file_layout(kind));
                let options = FileOptions {
                    log_frequency: (layout == Some(FileLayout::Indexed))
                        .then_some(config.sampling.log_frequency),
                    is_log: layout == Some(FileLayout::Log),
                    own_files,
                    mode: if settings.content { 0o600 } else { 0o666 },
                };
                let mut document = Document::new(encoder, target, options);
                if config.process.is_guest {
                    document.try_open(&name);
                } else {
                    document.open().map_err(|problem| failed(&name, problem))?;
                }
                Box::new(document)
            }
        };
        let queue = OutputQueue::new(name, &settings, sink.representation(), backlog.is_some());
        opened.push((Arc::new(queue), sink, backlog));
    }
    let mut queues = Vec::new();
    for (queue, sink, backlog) in opened {
        if let Some(backlog) = backlog {
            let own = queue.clone();
            thread::spawn("backlog", move || backlog.run(&own))?;
        }
        let own = queue.clone();
        thread::spawn("output", move || sink::run(sink, &own))?;
        queues.push(queue);
    }
    Ok((queues, folders))
}

/// Reports the errors that [`start`] would fail with, without changing any file.
pub(crate) fn check(config: &Config, plugins: &Current) -> Result<(), Error> {
    config.outputs.iter().try_for_each(|(name, settings)| {
        let checked = plan(name, settings, plugins).and_then(|plan| match plan {
            Plan::Otlp(_) | Plan::Exporter(_) => Ok(()),
            Plan::Document(_, target) => file_set::check(target.as_ref()),
        });
        checked.map_err(|problem| Error::Output {
            output: name.clone(),
            problem,
        })
    })
}

fn plan<'a>(
    name: &str,
    settings: &'a config::Output,
    plugins: &Current,
) -> Result<Plan<'a>, String> {
    let (kind, target, set) = (settings.kind(name), &*settings.target, plugins.load());
    let encoder = match (kind, set.get(kind)) {
        _ if target.is_empty() => {
            return Err(format!(
                "it has no target; set `outputs.{name}.target` to a URL, a path or `-` for stdout"
            ));
        }
        ("otlp-grpc" | "otlp-http", _) => {
            return OtlpOutput::new(settings, kind == "otlp-grpc").map(Plan::Otlp);
        }
        ("otlp-json", _) => Encoder::OtlpJson {
            with_facts: settings.facts,
        },
        (_, Some(plugin)) if plugin.framing.is_some() => {
            Encoder::Formatter(Runner::new(plugin.clone()).into(), plugins.clone())
        }
        (_, Some(_)) => {
            return Err(format!(
                "the plugin `{kind}` has no formatting hook; name a formatter"
            ));
        }
        (_, None) => {
            let mut kinds = vec!["otlp-grpc", "otlp-http", "otlp-json"];
            kinds.extend(set.formatters());
            return Err(match text::nearest(kind, &kinds) {
                Some(&nearest) if nearest == kind => {
                    format!("the plugin `{kind}` is turned off; turn it on")
                }
                nearest => format!(
                    "there is no kind of output `{kind}`; the nearest is `{}` (there are {}, and \
                     `--plugin` loads more)",
                    nearest.unwrap_or(&""),
                    kinds.join(", ")
                ),
            });
        }
    };
    if target.contains("://") {
        return Err(format!(
            "`{kind}` writes a file, and its target is a URL; give a path, or use otlp-http or otlp-grpc"
        ));
    }
    Ok(Plan::Document(encoder, target))
}
