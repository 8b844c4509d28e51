//! A file of lines that grows across restarts, and that several processes may add to at once.

use std::fs::{File, TryLockError};
use std::io::{self, Write};
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::file_names::{is_at, taken_by_another};
use crate::support::syncer::Syncer;

pub(super) struct LogFile {
    path: PathBuf,
    file: Arc<File>,
    syncer: Syncer,
    mode: u32,
    /// The file ends in a partial line, left by a crash or a full disk. The next write starts with a newline.
    is_torn: bool,
}

impl LogFile {
    pub(super) fn open(path: &Path, mode: u32) -> io::Result<Self> {
        let file = File::options()
            .read(true)
            .append(true)
            .create(true)
            .mode(mode)
            .open(path)?;
        // Documents take an exclusive lock, so a shared lock keeps a log and a document out of the same file.
        if let Err(TryLockError::WouldBlock) = file.try_lock_shared() {
            return Err(taken_by_another());
        }
        Ok(Self {
            path: path.into(),
            is_torn: is_torn(&file)?,
            file: file.into(),
            syncer: Syncer::default(),
            mode,
        })
    }

    /// Adds whole lines in one write, so that no other process's lines come between them.
    pub(super) fn append(&mut self, lines: &[u8]) -> io::Result<()> {
        self.replace_if_deleted()?;
        let written = if self.is_torn {
            self.file.write_all(&[b"\n", lines].concat())
        } else {
            self.file.write_all(lines)
        };
        self.syncer.note(&self.file);
        self.is_torn = written.is_err() && is_torn(&self.file)?;
        written
    }

    pub(super) fn replace_if_deleted(&mut self) -> io::Result<()> {
        if self.file.metadata()?.nlink() == 0 {
            *self = Self::open(&self.path, self.mode)?;
            log::warn!(
                "{} was deleted, and has been started anew",
                self.path.display()
            );
        }
        Ok(())
    }

    /// Opens the path again if the file has been moved away.
    pub(super) fn reopen(&mut self) -> io::Result<()> {
        if !is_at(&self.file, &self.path)? {
            *self = Self::open(&self.path, self.mode)?;
        }
        Ok(())
    }
}

fn is_torn(file: &File) -> io::Result<bool> {
    let mut last = [b'\n'];
    file.read_at(&mut last, file.metadata()?.len().saturating_sub(1))?;
    Ok(last != [b'\n'])
}
