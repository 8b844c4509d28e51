//! The files of an output: `FILE`, and if its formatter asks for indexed files also `FILE.0`, `FILE.1` and so on.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::file::{Target, cannot_write, reserve_name, with_suffix};
use crate::model::{Quota, SamplingDecision};
use crate::plugin::{Framing, Terminal};

/// Of indexed files that are still filling, and of counts that are being watched.
const MAX_OPEN: usize = 16;

pub(super) struct FileSet {
    path: PathBuf,
    framing: Framing,
    /// Opened when it is first needed.
    plain: Option<Target>,
    /// The next file's index, if this output has indexed files.
    next_index: Option<u64>,
    /// As in Triton, traces that began under different settings go to different files.
    open_files: Vec<IndexedFile>,
    /// How many traces of each limited count have been written.
    counts: Vec<(Arc<Quota>, u64)>,
}

struct IndexedFile {
    settings_version: u64,
    traces: u32,
    target: Target,
}

/// When an output writes to a file that has this process's id in its name.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum OwnFiles {
    Never,
    /// Another process is writing to the one that is named.
    IfTaken,
    Always,
}

impl FileSet {
    /// `log_frequency` is the one at start-up, for an output that has indexed files.
    pub(super) fn open(
        path: &str,
        framing: Framing,
        log_frequency: Option<u32>,
        own_files: OwnFiles,
    ) -> Result<Self, String> {
        let mut path = PathBuf::from(path);
        if own_files == OwnFiles::Always && !Target::is_stream(&path) {
            path = with_process_id(&path);
        }
        let open = |path: &Path| Self::open_at(path.into(), framing.clone(), log_frequency);
        match open(&path) {
            Err(error)
                if error.kind() == io::ErrorKind::ResourceBusy
                    && own_files == OwnFiles::IfTaken =>
            {
                path = with_process_id(&path);
                open(&path)
            }
            opened => opened,
        }
        .map_err(|error| cannot_write(&path, &error))
    }

    fn open_at(path: PathBuf, framing: Framing, log_frequency: Option<u32>) -> io::Result<Self> {
        let indexed = log_frequency.is_some() && !Target::is_stream(&path);
        let mut file_set = Self {
            next_index: indexed.then(|| last_index(&path).map_or(0, |last| last + 1)),
            path,
            framing,
            plain: None,
            open_files: Vec::new(),
            counts: Vec::new(),
        };
        // A path that cannot be written must show now, even if its first file is due later.
        let checked = match log_frequency {
            Some(1..) if indexed => try_folder(&file_set.path),
            _ => file_set.plain().map(drop),
        };
        checked.map(|()| file_set)
    }

    pub(super) fn name(&self) -> String {
        if self.path == Path::new("-") {
            "stdout".into()
        } else {
            self.path.display().to_string()
        }
    }

    pub(super) fn terminal(&self) -> Terminal {
        self.plain
            .as_ref()
            .map(Target::terminal)
            .unwrap_or_default()
    }

    fn plain(&mut self) -> io::Result<&mut Target> {
        let target = self
            .plain
            .take()
            .map_or_else(|| Target::open(&self.path, self.framing.clone()), Ok)?;
        Ok(self.plain.insert(target))
    }

    /// `sampling` is that of the trace that `bytes` show, if it shows one.
    pub(super) fn append(
        &mut self,
        bytes: &[u8],
        sampling: Option<&SamplingDecision>,
    ) -> io::Result<()> {
        let Some(sampling) = sampling.filter(|_| self.next_index.is_some()) else {
            return if bytes.is_empty() {
                Ok(())
            } else {
                self.plain()?.append(bytes)
            };
        };
        let count_is_done = sampling
            .quota
            .as_ref()
            .is_some_and(|quota| self.is_last_of(quota));
        if sampling.log_frequency == 0 {
            self.plain()?.append(bytes)?;
            if let Some(plain) = self.plain.take_if(|_| count_is_done) {
                plain.rename(self.next_paths())?;
            }
            return Ok(());
        }

        let mut file = match self
            .open_files
            .iter()
            .position(|file| file.settings_version == sampling.settings_version)
        {
            Some(at) => self.open_files.remove(at),
            None => IndexedFile {
                settings_version: sampling.settings_version,
                traces: 0,
                target: Target::open(&reserve_name(self.next_paths())?, self.framing.clone())?,
            },
        };
        let written = file.target.append(bytes);
        file.traces += u32::from(written.is_ok());
        // A file is whole after every write, so closing it is only letting go of it.
        if file.traces < sampling.log_frequency && !count_is_done {
            self.open_files.insert(0, file);
            self.open_files.truncate(MAX_OPEN);
        }
        written
    }

    /// Traces end in any order, so the last to be written need not be the last that was drawn.
    fn is_last_of(&mut self, quota: &Arc<Quota>) -> bool {
        let known = self
            .counts
            .iter()
            .position(|(known, _)| Arc::ptr_eq(known, quota));
        let written = known.map_or(0, |at| self.counts.remove(at).1) + 1;
        if written < quota.initial {
            self.counts.insert(0, (quota.clone(), written));
            self.counts.truncate(MAX_OPEN);
        }
        written == quota.initial
    }

    /// Each path that is taken from this uses up its index.
    fn next_paths(&mut self) -> impl Iterator<Item = PathBuf> {
        let (path, index) = (&self.path, self.next_index.get_or_insert(0));
        std::iter::repeat_with(move || {
            *index += 1;
            with_suffix(path, &format!(".{}", *index - 1))
        })
    }

    pub(super) fn reopen(&mut self) -> io::Result<()> {
        self.plain.as_mut().map_or(Ok(()), Target::reopen)
    }

    pub(super) fn close(&mut self) -> io::Result<()> {
        self.plain.as_mut().map_or(Ok(()), Target::close)
    }
}

/// Whether a file could be made there.
pub(super) fn check(path: &Path) -> Result<(), String> {
    match Target::is_stream(path) {
        true => Ok(()),
        false => try_folder(path).map_err(|error| cannot_write(path, &error)),
    }
}

fn try_folder(path: &Path) -> io::Result<()> {
    let path = std::path::absolute(path)?;
    tempfile::tempfile_in(path.parent().unwrap_or(&path)).map(drop)
}

/// The highest index that an earlier run left.
/// `spans.jsonl` becomes `spans.PID.jsonl`.
fn with_process_id(path: &Path) -> PathBuf {
    let extension = path.extension().map(|end| format!(".{}", end.display()));
    with_suffix(
        &path.with_extension(""),
        &format!(".{}{}", std::process::id(), extension.unwrap_or_default()),
    )
}

fn last_index(path: &Path) -> Option<u64> {
    let (name, folder) = (path.file_name()?.to_str()?, std::path::absolute(path).ok()?);
    let index = |entry: std::fs::DirEntry| {
        let index: u32 = entry
            .file_name()
            .to_str()?
            .strip_prefix(name)?
            .strip_prefix('.')?
            .parse()
            .ok()?;
        Some(index.into())
    };
    folder
        .parent()?
        .read_dir()
        .ok()?
        .flatten()
        .filter_map(index)
        .max()
}
