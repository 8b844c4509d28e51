//! A document in a regular file. The file is a complete document after every write.

use std::fs::{File, Permissions, TryLockError};
use std::io::{self, Seek, SeekFrom, Write};
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};

use super::file_names::{is_at, rename_to_free_name, taken_by_another, with_suffix};
use crate::plugin::Framing;

/// The permission bits for users other than the owner and the group.
const OTHERS: u32 = 0o007;

pub(super) struct DocumentFile {
    path: PathBuf,
    file: File,
    framing: Framing,
    mode: u32,
    /// Where the suffix begins.
    end: u64,
    /// The document's first byte. `None` until a piece has been appended.
    first_byte: Option<u8>,
    /// This document replaced an earlier one during this run.
    pub(super) is_restarted: bool,
}

impl DocumentFile {
    /// Creates an empty document. An existing file with other content is renamed to `PATH.old-N`.
    pub(super) fn create(path: &Path, framing: Framing, mode: u32) -> io::Result<Self> {
        let empty = [&framing.prefix[..], &framing.suffix].concat();
        // Append mode leaves no hole if the file was just truncated, but it cannot overwrite a suffix.
        let open = |path: &Path| open_locked(path, framing.suffix.is_empty(), mode);
        let mut file = open(path)?;
        let length = file.metadata()?.len();
        if length > 0 && (length != empty.len() as u64 || std::fs::read(path)? != empty) {
            // If `path` is a symbolic link, rename its target and keep the link.
            let real = path.canonicalize()?;
            let names = (1..).map(|number| with_suffix(&real, &format!(".old-{number}")));
            let aside = rename_to_free_name(&real, names)?;
            log::info!("the earlier {} is now {}", path.display(), aside.display());
            file = open(&real)?;
        }
        let found = file.metadata()?;
        if mode & OTHERS == 0 && found.mode() & OTHERS != 0 {
            // This fails on another user's file, or on a file system without modes. The mode then stays.
            let _ = file.set_permissions(Permissions::from_mode(mode));
        }
        if found.len() == 0 {
            // Undo a partial write, or the next attempt would mistake it for existing data and rename it.
            file.write_all(&empty)
                .inspect_err(|_| drop(file.set_len(0)))?;
        }
        Ok(Self {
            path: path.into(),
            file,
            end: framing.prefix.len() as u64,
            framing,
            mode,
            first_byte: None,
            is_restarted: false,
        })
    }

    /// Appends one piece to the document. On failure, the file is left unchanged.
    pub(super) fn append(&mut self, piece: &[u8]) -> io::Result<()> {
        loop {
            self.start_anew_if_changed()?;
            let Framing {
                prefix,
                separator,
                suffix,
            } = &self.framing;
            let lead = self.first_byte.map_or(&[][..], |_| separator);
            // One write replaces the old suffix and adds the new one, so a process that is killed
            // between writes leaves a whole document.
            if let Err(error) = self.write_at_end(&[lead, piece, suffix].concat()) {
                self.restore_end()?;
                return Err(error);
            }
            self.end += (lead.len() + piece.len()) as u64;
            self.first_byte = (self.first_byte).or(prefix.iter().chain(piece).next().copied());
            if !self.was_emptied_before_write()? {
                return Ok(());
            }
            self.file.set_len(0)?;
        }
    }

    fn write_at_end(&self, bytes: &[u8]) -> io::Result<()> {
        let mut file = &self.file;
        file.seek(SeekFrom::Start(self.end))?;
        file.write_all(bytes)
    }

    /// Undoes a failed write.
    fn restore_end(&self) -> io::Result<()> {
        if self.file.metadata()?.len() >= self.length() {
            self.file.set_len(self.length())?;
            self.write_at_end(&self.framing.suffix)?;
        }
        Ok(())
    }

    pub(super) fn is_deleted(&self) -> io::Result<bool> {
        Ok(self.file.metadata()?.nlink() == 0)
    }

    fn length(&self) -> u64 {
        self.end + self.framing.suffix.len() as u64
    }

    /// Log rotation may truncate the file between the length check and the write. The document's start is
    /// then missing: a write in append mode lands at too low an offset, and any other write lands after a
    /// hole.
    fn was_emptied_before_write(&self) -> io::Result<bool> {
        if self.framing.suffix.is_empty() {
            return Ok((&self.file).stream_position()? < self.end);
        }
        let mut first = [0];
        Ok(self.file.read_at(&mut first, 0)? == 1 && first == [0] && self.first_byte != Some(0))
    }

    /// Starts a new document if the file was deleted, truncated (as by log rotation) or edited.
    /// Continuing at the old offset would write to an unlinked file, leave a hole, or overwrite the edit.
    pub(super) fn start_anew_if_changed(&mut self) -> io::Result<()> {
        let found = self.file.metadata()?;
        if found.nlink() == 0 || found.len() != self.length() {
            // Our own lock would make `create` fail. Errors are ignored, as some file systems have no locks.
            let _ = self.file.unlock();
            self.start_anew()?;
            if found.nlink() == 0 {
                log::warn!(
                    "{} was deleted, and has been started anew",
                    self.path.display()
                );
            }
        }
        Ok(())
    }

    /// Starts a new document if the file is no longer at its path. The old document is already complete.
    pub(super) fn reopen(&mut self) -> io::Result<()> {
        if is_at(&self.file, &self.path)? {
            return Ok(());
        }
        self.start_anew()
    }

    fn start_anew(&mut self) -> io::Result<()> {
        *self = Self::create(&self.path, self.framing.clone(), self.mode)?;
        self.is_restarted = true;
        Ok(())
    }

    /// Renames the file to the first of `names` that is free. Does nothing if the file was moved, since
    /// whatever is now at its path is not ours.
    pub(super) fn rename(self, names: impl Iterator<Item = PathBuf>) -> io::Result<()> {
        if let Ok(real) = self.path.canonicalize()
            && is_at(&self.file, &real)?
        {
            rename_to_free_name(&real, names)?;
        }
        Ok(())
    }
}

fn open_locked(path: &Path, append: bool, mode: u32) -> io::Result<File> {
    let file = File::options()
        .read(true)
        .write(true)
        .append(append)
        .create(true)
        .truncate(false)
        .mode(mode)
        .open(path)?;
    match file.try_lock() {
        Err(TryLockError::WouldBlock) => Err(taken_by_another()),
        // Some file systems have no locks.
        Ok(()) | Err(TryLockError::Error(_)) => Ok(file),
    }
}
