//! Outputs. Each has its own queue and thread, so one that is slow or broken holds up no other.

mod document;
mod exporter;
mod file;
mod lane;
mod parcel;
mod series;

use std::sync::Arc;
use std::time::Duration;

pub(crate) use exporter::Custom;
#[cfg(feature = "otel-0_33")]
pub(crate) use exporter::custom;
pub(crate) use lane::Lane;
pub(crate) use parcel::distribute;

use self::document::{Document, Encoder};
use self::parcel::Form;
use crate::Error;
use crate::config::{self, Config};
use crate::plugin::{Current, Runner};
use crate::support::{text, thread};

/// Why an output did not deliver a trace. These are the keys of [`OutputStats::dropped`].
///
/// [`OutputStats::dropped`]: crate::OutputStats::dropped
pub(crate) mod loss {
    pub(super) const QUEUE_FULL: &str = "queue_full";
    pub(super) const REJECTED: &str = "rejected";
    pub(super) const FORMATTER_FAILED: &str = "formatter_failed";
    pub(super) const WRITE_FAILED: &str = "write_failed";
    pub(super) const SHUTDOWN: &str = "shutdown";

    pub(crate) const ALL: [&str; 5] = [
        QUEUE_FULL,
        REJECTED,
        FORMATTER_FAILED,
        WRITE_FAILED,
        SHUTDOWN,
    ];
}

/// What became of a trace.
type Outcome = Result<(), &'static str>;

/// Where an output's thread puts traces.
trait Sink: Send {
    fn form(&self) -> Form;

    /// Takes batches from `lane` and settles each of their traces, until it is closed and empty.
    fn run(self: Box<Self>, lane: &Arc<Lane>);
}

/// An output that has been checked, and has touched no file yet.
enum Plan<'a> {
    Exporter(Box<dyn Sink>),
    Document(Encoder, &'a str),
}

/// Opens every output and starts its thread.
pub(crate) fn start(
    config: &Config,
    plugins: &Current,
    custom: Vec<(String, Custom)>,
) -> Result<Vec<Arc<Lane>>, Error> {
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
    for (name, plan) in plans {
        let mut settings = settings_of(&name);
        let sink = match plan {
            Plan::Exporter(sink) => sink,
            Plan::Document(encoder, target) => {
                // A person may be watching, and a write costs little.
                settings.batch_delay.0 = Duration::ZERO;
                let indexed =
                    (settings.kind(&name) == "triton").then_some(config.sampling.log_frequency);
                Box::new(
                    Document::open(encoder, target, indexed)
                        .map_err(|problem| failed(&name, problem))?,
                )
            }
        };
        opened.push((Arc::new(Lane::new(name, settings, sink.form())), sink));
    }
    let start = |(lane, sink): (Arc<Lane>, _)| {
        let own = lane.clone();
        thread::spawn("output", move || own.run(sink)).map(|_| lane)
    };
    opened.into_iter().map(start).collect()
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
        ("otlp-grpc", _) => return exporter::grpc(settings).map(Plan::Exporter),
        ("otlp-http", _) => return exporter::http(settings).map(Plan::Exporter),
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
