//! Warns about logs that no process has adopted, and deletes their segments after `state.max_age`.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::time::Duration;

use crossbeam_channel::{RecvTimeoutError, Sender};

use super::file::{Name, SegmentFile};
use super::{BACKLOG, JOURNAL, StateDir};
use crate::Error;
use crate::support::{text, thread};

const PERIOD: Duration = Duration::from_secs(600);

/// A handle to the sweeper thread. Dropping it stops the thread.
pub(crate) struct Sweeper {
    _running: Sender<()>,
}

impl StateDir {
    /// `backlogs` lists the folders of this host's outputs. The sweeper skips them, as each output
    /// expires its own segments.
    pub(crate) fn start_sweeper(&self, backlogs: Vec<PathBuf>) -> Result<Option<Sweeper>, Error> {
        let Some(dir) = self.dir.clone() else {
            return Ok(None);
        };
        let max_age = self.settings.max_age.0;
        let mut named = BTreeSet::from([dir.join(&self.journal_name)]);
        let (running, stopped) = crossbeam_channel::bounded(0);
        thread::spawn("sweeper", move || {
            loop {
                let entries = dir.read_dir().into_iter().flatten().flatten();
                for folder in entries
                    .map(|entry| entry.path())
                    .filter(|folder| !backlogs.contains(folder))
                {
                    if let Some((owner, bytes @ 1..)) =
                        owner_of(&folder).map(|owner| (owner, sweep(&folder, max_age)))
                        && named.insert(folder.clone())
                    {
                        log::warn!(
                            "{} has {bytes} bytes that wait for {owner}; they are delivered if that runs again within {}",
                            folder.display(),
                            humantime::format_duration(max_age)
                        );
                    }
                }
                if stopped.recv_timeout(PERIOD) != Err(RecvTimeoutError::Timeout) {
                    return;
                }
            }
        })?;
        Ok(Some(Sweeper { _running: running }))
    }
}

/// Describes the folder's owner for a warning. `None` if it is not a journal or backlog folder.
fn owner_of(folder: &Path) -> Option<String> {
    let (start, hash) = folder.file_name()?.to_str()?.rsplit_once('-')?;
    if hash.len() != 16
        || !hash.bytes().all(|digit| digit.is_ascii_hexdigit())
        || folder.is_symlink()
    {
        None
    } else if start.starts_with(JOURNAL) {
        Some("`collect` on other addresses".into())
    } else {
        let output = text::printable(start.strip_prefix(BACKLOG)?);
        Some(format!(
            "an output {output} that this process does not have, or that had another target, headers or encoding"
        ))
    }
}

/// Deletes the expired segments that no process has locked. Returns the size of the unlocked ones that
/// remain.
fn sweep(folder: &Path, max_age: Duration) -> u64 {
    let (mut waiting, mut expired) = (0, 0);
    let names = Name::all_in(folder).into_iter();
    for file in names.filter_map(|name| SegmentFile::adopt(folder, name).ok()) {
        if file.name.age() > max_age {
            expired += file.size();
            file.delete();
        } else {
            waiting += file.size();
        }
    }
    if expired > 0 {
        log::warn!(
            "{expired} bytes in {} were older than `state.max_age`, and are deleted",
            folder.display()
        );
        // This removes the folder only if it is empty.
        drop(std::fs::remove_dir(folder));
    }
    waiting
}
