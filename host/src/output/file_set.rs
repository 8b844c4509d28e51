//! The files of an output: `FILE`, plus `FILE.0`, `FILE.1` and so on if its formatter uses indexed files.

use std::io;
use std::os::unix::fs::FileTypeExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::file::DocumentFile;
use super::file_names::{reserve_name, with_suffix};
use super::log_file::LogFile;
use super::stream::{DocumentStream, is_stream};
use crate::model::{Quota, SamplingDecision};
use crate::plugin::{Framing, Terminal};

/// The limit on open indexed files, and on quotas tracked in `FileSet::counts`.
const MAX_OPEN: usize = 16;

pub(super) struct FileSet {
    path: PathBuf,
    framing: Framing,
    options: FileOptions,
    /// The file without an index, or the stream. Opened on first use.
    plain: Option<Target>,
    /// The next file's index, if this output has indexed files.
    next_index: Option<u64>,
    /// As in Triton, traces that began under different settings go to different files.
    open_files: Vec<IndexedFile>,
    /// How many traces have been written for each sampling quota.
    counts: Vec<(Arc<Quota>, u64)>,
}

#[derive(Clone, Copy)]
pub(super) struct FileOptions {
    /// The log frequency at start-up. `None` if the output has no indexed files.
    pub(super) log_frequency: Option<u32>,
    /// Append lines to an existing file instead of starting a new document.
    pub(super) is_log: bool,
    pub(super) own_files: OwnFiles,
    /// The permissions of a new file, before the umask.
    pub(super) mode: u32,
}

enum Target {
    File(DocumentFile),
    Log(LogFile),
    Stream(DocumentStream),
}

struct IndexedFile {
    settings_version: u64,
    traces: u32,
    document: DocumentFile,
}

/// When an output writes to a file that has this process's id in its name.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum OwnFiles {
    Never,
    /// Only if another process is writing to the configured path.
    IfTaken,
    Always,
}

impl FileSet {
    /// Does not create or open any output file.
    pub(super) fn new(path: &str, framing: Framing, options: FileOptions) -> Self {
        let mut file_set = Self {
            path: path.into(),
            framing,
            options,
            plain: None,
            next_index: None,
            open_files: Vec::new(),
            counts: Vec::new(),
        };
        if is_stream(&file_set.path) {
            file_set.options.log_frequency = None;
        } else if options.own_files == OwnFiles::Always && !options.is_log {
            file_set.use_own_files();
        }
        file_set.find_next_index();
        file_set
    }

    /// Reports an unwritable path immediately, even if the first file is only created later.
    pub(super) fn open(&mut self) -> Result<(), String> {
        let opened = match self.options.log_frequency {
            Some(1..) => try_folder(&self.path),
            _ => self.plain().map(drop),
        };
        opened.map_err(|error| cannot_write(&self.path, &error))
    }

    /// Opening a named pipe waits for its reader.
    pub(super) fn would_block_on_open(&self) -> bool {
        (self.path.metadata()).is_ok_and(|found| found.file_type().is_fifo())
    }

    fn use_own_files(&mut self) {
        self.path = with_process_id(&self.path);
        self.options.own_files = OwnFiles::Always;
    }

    fn find_next_index(&mut self) {
        let first_free = |_| last_index(&self.path).map_or(0, |last| last + 1);
        self.next_index = self.options.log_frequency.map(first_free);
    }

    pub(super) fn name(&self) -> String {
        if self.path == Path::new("-") {
            "stdout".into()
        } else {
            self.path.display().to_string()
        }
    }

    pub(super) fn terminal(&self) -> Terminal {
        match &self.plain {
            Some(Target::Stream(stream)) => stream.terminal(),
            _ => Terminal::default(),
        }
    }

    fn plain(&mut self) -> io::Result<&mut Target> {
        let target = self.plain.take().map_or_else(|| self.open_plain(), Ok)?;
        Ok(self.plain.insert(target))
    }

    fn open_plain(&mut self) -> io::Result<Target> {
        if is_stream(&self.path) {
            return DocumentStream::open(&self.path, self.framing.clone()).map(Target::Stream);
        }
        let opened = if self.options.is_log {
            LogFile::open(&self.path, self.options.mode).map(Target::Log)
        } else {
            self.create(&self.path).map(Target::File)
        };
        match opened {
            Err(error)
                if error.kind() == io::ErrorKind::ResourceBusy
                    && self.options.own_files == OwnFiles::IfTaken =>
            {
                self.use_own_files();
                self.find_next_index();
                self.open_plain()
            }
            opened => opened,
        }
    }

    fn create(&self, path: &Path) -> io::Result<DocumentFile> {
        DocumentFile::create(path, self.framing.clone(), self.options.mode)
    }

    fn append_to_plain(&mut self, bytes: &[u8]) -> io::Result<()> {
        match self.plain()? {
            _ if bytes.is_empty() => Ok(()),
            Target::File(file) => file.append(bytes),
            Target::Log(file) => file.append(bytes),
            Target::Stream(stream) => stream.append(bytes),
        }
    }

    /// `sampling` is the decision for the trace that `bytes` encode, or `None` if they encode no single
    /// trace.
    pub(super) fn append(
        &mut self,
        bytes: &[u8],
        sampling: Option<&SamplingDecision>,
    ) -> io::Result<()> {
        let Some(sampling) = sampling.filter(|_| self.next_index.is_some()) else {
            return if bytes.is_empty() {
                Ok(())
            } else {
                self.append_to_plain(bytes)
            };
        };
        let count_is_done = sampling
            .quota
            .as_ref()
            .is_some_and(|quota| self.is_last_of(quota));
        if sampling.log_frequency == 0 {
            self.append_to_plain(bytes)?;
            if let Some(Target::File(plain)) = self.plain.take_if(|_| count_is_done) {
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
            None => {
                let mode = self.options.mode;
                let path = reserve_name(self.next_paths(), mode)?;
                IndexedFile {
                    settings_version: sampling.settings_version,
                    traces: 0,
                    document: (self.create(&path))
                        .inspect_err(|_| drop(std::fs::remove_file(&path)))?,
                }
            }
        };
        let written = match bytes {
            [] => Ok(()),
            piece => file.document.append(piece),
        };
        file.traces += u32::from(written.is_ok());
        // A file is complete after every write, so dropping it is enough to close it.
        if file.traces < sampling.log_frequency && !count_is_done {
            self.open_files.insert(0, file);
            self.open_files.truncate(MAX_OPEN);
        }
        written
    }

    /// Counts one trace against `quota`, and returns whether all the quota's traces are now written.
    /// Traces end in any order, so the last one written need not be the last one sampled.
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

    /// The next indexed paths. Each path that the iterator yields consumes its index.
    fn next_paths(&mut self) -> impl Iterator<Item = PathBuf> {
        let (path, index) = (&self.path, self.next_index.get_or_insert(0));
        std::iter::repeat_with(move || {
            *index += 1;
            with_suffix(path, &format!(".{}", *index - 1))
        })
    }

    /// Starts a new file if the open one is no longer at its path.
    pub(super) fn reopen(&mut self) -> io::Result<()> {
        match &mut self.plain {
            Some(Target::File(file)) => file.reopen(),
            Some(Target::Log(file)) => file.reopen(),
            _ => Ok(()),
        }
    }

    /// Whether a new document has replaced the old one since the previous call.
    pub(super) fn take_restart(&mut self) -> bool {
        let Some(Target::File(file)) = &mut self.plain else {
            return false;
        };
        // The error can be ignored: the next write fails too, and is logged and counted.
        let _ = file.start_anew_if_changed();
        std::mem::take(&mut file.is_restarted)
    }

    /// Starts a new file if the open one was deleted.
    pub(super) fn replace_if_deleted(&mut self) -> io::Result<()> {
        match &mut self.plain {
            Some(Target::File(file)) if file.is_deleted()? => file.start_anew_if_changed(),
            Some(Target::Log(file)) => file.replace_if_deleted(),
            _ => Ok(()),
        }
    }

    pub(super) fn close(&mut self) -> io::Result<()> {
        match &self.plain {
            Some(Target::Stream(stream)) => stream.close(),
            _ => Ok(()),
        }
    }
}

fn cannot_write(path: &Path, error: &io::Error) -> String {
    let fix = match error.kind() {
        io::ErrorKind::NotFound => "create its folder, or choose another path",
        _ => "choose another path",
    };
    format!("cannot write to {}: {error}; {fix}", path.display())
}

/// Checks that a file could be created at `path`.
pub(super) fn check(path: &Path) -> Result<(), String> {
    match is_stream(path) {
        true => Ok(()),
        false => try_folder(path).map_err(|error| cannot_write(path, &error)),
    }
}

fn try_folder(path: &Path) -> io::Result<()> {
    let path = std::path::absolute(path)?;
    tempfile::tempfile_in(path.parent().unwrap_or(&path)).map(drop)
}

/// `spans.jsonl` becomes `spans.PID.jsonl`.
fn with_process_id(path: &Path) -> PathBuf {
    let extension = path.extension().map(|end| format!(".{}", end.display()));
    with_suffix(
        &path.with_extension(""),
        &format!(".{}{}", std::process::id(), extension.unwrap_or_default()),
    )
}

/// The highest index among the existing `PATH.N` files.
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
