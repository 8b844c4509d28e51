//! Replays recorded exchanges through a host that has a reader plugin, and shows the resulting spans.

use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use super::changes;
use super::recording::Recording;
use super::trial::{self, Trial};
use crate::model::Trace;
use crate::source::convert::{ConvertError, Reader};
use crate::source::http::TraceLayer;
use crate::support::text;
use crate::{Builder, Error, Host, config};

const FLUSH_TIMEOUT: Duration = Duration::from_secs(60);

/// Replays each of `files` and reports the result. `settings` supplies the plugins' configuration, grants and
/// limits. Nothing is exported.
pub(crate) fn replay(
    settings: Builder,
    plugin: &Path,
    files: &[PathBuf],
    mut report: impl FnMut(Trial),
) -> Result<(), Error> {
    let failed =
        |error: std::io::Error| Error::config(format!("cannot use a temporary folder: {error}"));
    let folder = tempfile::tempdir().map_err(failed)?;
    let output = folder.path().join("spans.jsonl");
    let host = start(settings, plugin, &output)?;
    let layer = TraceLayer::new(&host);
    let counters = trial::find(&host.plugins(), plugin)?
        .context
        .counters
        .clone();
    counters.keep_transcript();
    let mut written = File::open(&output).map_err(failed)?;

    for file in files {
        let recording = load(file).map_err(|problem| {
            Error::config(format!(
                "{} is not a recorded exchange: {problem}; see docs/adding-an-api.md",
                file.display()
            ))
        })?;
        let title = format!(
            "{} {}",
            recording.request.method(),
            recording.request.uri().path()
        );
        report(Trial::observe(
            &counters,
            Some(text::printable(&title)),
            |trial| {
                pass(recording, &layer);
                drop(host.flush(FLUSH_TIMEOUT));
                let mut show = |trace: Trace| {
                    trial.changes.extend(changes::from_nothing(&trace));
                    Ok::<_, ConvertError>(())
                };
                let mut reader = Reader::new(Arc::default());
                // A skipped request path produces no span, and so an empty file. Ignore that error.
                drop(
                    reader
                        .read(&mut written, &mut show)
                        .and(reader.finish(&mut show)),
                );
            },
        ));
    }
    Ok(())
}

fn start(settings: Builder, plugin: &Path, output: &Path) -> Result<Host, Error> {
    let mut configured = trial::with_plugin(settings, plugin)?.read()?;
    let config = &mut configured.config;
    let file = config::Output {
        target: output.display().to_string(),
        facts: true,
        ..Default::default()
    };
    config.outputs = [("otlp-json".into(), file)].into();
    config.sampling = Default::default();
    config.metrics.target = None;
    configured.start()
}

pub(crate) fn is_recording(path: &Path) -> bool {
    load(path).is_ok()
}

fn load(path: &Path) -> Result<Recording, Box<dyn std::error::Error>> {
    Recording::parse(&text::read_file(path)?)
}

fn pass(recording: Recording, layer: &TraceLayer) {
    let (head, chunks) = recording.request.into_parts();
    let mut exchange = layer.exchange(head);
    chunks.iter().for_each(|chunk| exchange.request_data(chunk));
    exchange.request_end();
    let (mut head, chunks) = recording.response.into_parts();
    exchange.response_head(&mut head);
    chunks
        .iter()
        .for_each(|chunk| exchange.response_data(chunk));
    exchange.response_end();
}
