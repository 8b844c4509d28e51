//! `state.dir`: data that must survive a restart. It holds the journal of `collect` and the backlog of
//! each OTLP output. Each is a [`Log`] in its own folder, named after the collector or output that owns
//! it.

mod file;
mod log;
mod segment;
mod sweeper;

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use sha2::{Digest, Sha256};

pub(crate) use self::log::{Log, Record};
pub(crate) use self::sweeper::Sweeper;
use crate::Error;
use crate::config::{self, Config};
use crate::support::counter::Counter;

const BACKLOG: &str = "backlog-";
const JOURNAL: &str = "journal-";
/// Short, so that a prompt is deleted from disk within seconds of its delivery.
#[cfg(feature = "collect")]
const JOURNAL_ROTATION: Duration = Duration::from_secs(1);
/// Rotations per `state.max_age`. A segment expires as a whole, so a trace may expire up to one rotation
/// period early.
const BACKLOG_ROTATIONS: u32 = 32;
const MAX_LABEL_CHARS: usize = 64;

#[derive(Default)]
pub(crate) struct StateDir {
    /// `None` if state is disabled, or if no directory is configured and there is no default.
    dir: Option<PathBuf>,
    settings: config::State,
    /// If the directory is unusable, the host runs in memory only instead of failing to start.
    is_optional: bool,
    journal_name: String,
    pub(crate) damaged_records: Arc<Counter>,
}

impl StateDir {
    /// Does not touch the file system.
    pub(crate) fn new(config: &Config) -> Self {
        let config::State {
            enabled,
            dir,
            default_dir,
            ..
        } = &config.state;
        let addresses = config.collect.addresses().map(|address| {
            address
                .as_ref()
                .map(ToString::to_string)
                .unwrap_or_default()
        });
        Self {
            dir: dir.clone().or(default_dir.clone()).filter(|_| *enabled),
            settings: config.state.clone(),
            is_optional: dir.is_none() || config.process.is_guest,
            journal_name: folder_name(JOURNAL, "collect", addresses.join(" ").as_bytes()),
            damaged_records: Arc::default(),
        }
    }

    /// Opens the journal of the collector that listens on the configured addresses.
    #[cfg(feature = "collect")]
    pub(crate) fn journal(&self) -> Result<Option<Log>, Error> {
        self.open(
            &self.journal_name,
            JOURNAL_ROTATION,
            "a kill loses the spans that were just accepted",
        )
    }

    /// Opens an output's backlog. A later run finds it only with the same output name and `identity`.
    pub(crate) fn backlog(&self, output: &str, identity: &[u8]) -> Result<Option<Log>, Error> {
        self.open(
            &folder_name(BACKLOG, output, identity),
            self.settings.max_age.0 / BACKLOG_ROTATIONS,
            &format!("output {output} loses its queue if its receiver is down at a stop"),
        )
    }

    /// Reports the error that opening a log would fail with, without creating the directory.
    pub(crate) fn check(&self) -> Result<(), Error> {
        let Some(dir) = self.dir.as_ref().filter(|_| !self.is_optional) else {
            return Ok(());
        };
        let existing = dir.ancestors().find(|folder| folder.exists());
        let tried = tempfile::tempfile_in(existing.unwrap_or(".".as_ref()));
        tried
            .map(drop)
            .map_err(|error| Error::config(unusable(dir, &error)))
    }

    fn open(&self, name: &str, rotation: Duration, otherwise: &str) -> Result<Option<Log>, Error> {
        let Some(dir) = &self.dir else {
            return Ok(None);
        };
        match log::create_folder(dir).and_then(|()| tempfile::tempfile_in(dir)) {
            // A full disk is not fatal: space may free up later, and sending the backlog frees some.
            Err(error) if error.kind() != std::io::ErrorKind::StorageFull || !dir.is_dir() => {
                if !self.is_optional {
                    return Err(Error::config(unusable(dir, &error)));
                }
                ::log::warn!(
                    "{}. Running in memory only, so {otherwise}",
                    unusable(dir, &error)
                );
                Ok(None)
            }
            _ => Ok(Some(Log::new(
                dir.join(name),
                &self.settings,
                rotation,
                self.damaged_records.clone(),
            ))),
        }
    }
}

fn unusable(dir: &std::path::Path, error: &std::io::Error) -> String {
    format!(
        "cannot keep state in {}: {error}; set `state.dir` to a folder that can be written, or `state.enabled = false`",
        dir.display()
    )
}

/// `identity` may contain a credential, so the name includes only its hash.
fn folder_name(kind: &str, label: &str, identity: &[u8]) -> String {
    let digest = Sha256::new()
        .chain_update(label)
        .chain_update([0])
        .chain_update(identity)
        .finalize();
    let hash = (digest[..8].iter()).fold(0, |hash, &byte| hash << 8 | u64::from(byte));
    let is_plain = |letter: &char| letter.is_ascii_alphanumeric() || matches!(letter, '-' | '_');
    let label = String::from_iter(label.chars().filter(is_plain).take(MAX_LABEL_CHARS));
    format!("{kind}{label}-{hash:016x}")
}
