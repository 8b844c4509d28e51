//! A document in a regular file, which is whole after every write.

use std::fs::{File, Permissions, TryLockError};
use std::io::{self, Seek, SeekFrom, Write};
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};

use super::file_names::{is_at, rename_to_free_name, taken_by_another, with_suffix};
use crate::plugin::Framing;

/// The permissions of other users than the owner and the group.
const OTHERS: u32 = 0o007;

pub(super) struct DocumentFile {
    path: PathBuf,
    file: File,
    framing: Framing,
    mode: u32,
    /// Where the suffix begins.
    end: u64,
    /// `None` until the document has a piece.
    first_byte: Option<u8>,
    /// It has taken the place of an earlier document of this run.
    pub(super) is_restarted: bool,
}

impl DocumentFile {
    /// Makes an empty document. What is there already is moved to `PATH.old-N`.
    pub(super) fn create(path: &Path, framing: Framing, mode: u32) -> io::Result<Self> {
        let empty = [&framing.prefix[..], &framing.suffix].concat();
        // An append leaves no hole if the file has just been emptied, but cannot replace a suffix.
        let open = |path: &Path| open_locked(path, framing.suffix.is_empty(), mode);
        let mut file = open(path)?;
        let length = file.metadata()?.len();
        if length > 0 && (length != empty.len() as u64 || std::fs::read(path)? != empty) {
            // A symbolic link stays where it is.
            let real = path.canonicalize()?;
            let names = (1..).map(|number| with_suffix(&real, &format!(".old-{number}")));
            let aside = rename_to_free_name(&real, names)?;
            log::info!("the earlier {} is now {}", path.display(), aside.display());
            file = open(&real)?;
        }
        let found = file.metadata()?;
        if mode & OTHERS == 0 && found.mode() & OTHERS != 0 {
            // Another user's file, or a file system without modes, stays as its owner has chosen.
            let _ = file.set_permissions(Permissions::from_mode(mode));
        }
        if found.len() == 0 {
            // The next try would take a part of it for someone's file, and move that aside.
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

    /// Adds one piece to the document. If that fails, the file is as it was.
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

    /// Takes back a write that failed.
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

    /// Log rotation may empty the file between the look at its length and the write. The file then
    /// lacks the document's start: an append lands too early, and any other write after a hole.
    fn was_emptied_before_write(&self) -> io::Result<bool> {
        if self.framing.suffix.is_empty() {
            return Ok((&self.file).stream_position()? < self.end);
        }
        let mut first = [0];
        Ok(self.file.read_at(&mut first, 0)? == 1 && first == [0] && self.first_byte != Some(0))
    }

    /// Someone may have deleted the file, emptied it as log rotation does, or edited it. Writing on
    /// where our last write ended would reach nobody, leave a hole, or destroy their text.
    pub(super) fn start_anew_if_changed(&mut self) -> io::Result<()> {
        let found = self.file.metadata()?;
        if found.nlink() == 0 || found.len() != self.length() {
            // Our own lock would keep `create` out. Some file systems have none to release.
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

    /// Starts a new document if the file is no longer at its path. The old one is whole as it is.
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

    /// Gives the file the first of `names` that is free. If it has been moved, what is at its path
    /// now is not ours, and stays.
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
