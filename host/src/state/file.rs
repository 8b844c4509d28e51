//! A segment's file, its name and its lock. A process owns the files that it has locked.

use std::fs::{File, TryLockError};
use std::io;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use super::segment::Segment;

/// Ends with the format version. Files of other versions are neither read nor deleted.
const EXTENSION: &str = ".segment-v1";

/// A segment's file name. Names sort by writer, then in creation order.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Name {
    /// A random id, chosen each time a log is opened.
    pub(super) writer: u64,
    pub(super) number: u64,
    pub(super) unix_seconds: u64,
}

pub(super) struct SegmentFile {
    pub(super) name: Name,
    pub(super) file: Arc<File>,
    path: PathBuf,
}

impl Name {
    fn parse(text: &str) -> Option<Self> {
        let mut numbers = text.strip_suffix(EXTENSION)?.split('-');
        let mut next = |radix| u64::from_str_radix(numbers.next()?, radix).ok();
        let name = Self {
            writer: next(16)?,
            number: next(10)?,
            unix_seconds: next(10)?,
        };
        (name.text() == text).then_some(name)
    }

    fn text(self) -> String {
        let Self {
            writer,
            number,
            unix_seconds,
        } = self;
        format!("{writer:016x}-{number:010}-{unix_seconds}{EXTENSION}")
    }

    /// The segment names in `folder`, sorted. Empty if the folder is missing or unreadable.
    pub(super) fn all_in(folder: &Path) -> Vec<Self> {
        let entries = folder.read_dir().into_iter().flatten().flatten();
        let files = entries.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_file()));
        let mut names =
            Vec::from_iter(files.filter_map(|entry| Self::parse(entry.file_name().to_str()?)));
        names.sort_unstable();
        names
    }

    pub(super) fn age(self) -> Duration {
        Duration::from_secs(unix_seconds().saturating_sub(self.unix_seconds))
    }
}

pub(super) fn unix_seconds() -> u64 {
    (SystemTime::now().duration_since(UNIX_EPOCH)).map_or(0, |time| time.as_secs())
}

impl SegmentFile {
    pub(super) fn create(folder: &Path, name: Name) -> io::Result<Self> {
        Self::open(folder, name, true)
    }

    /// Opens and locks an existing segment. Fails with `WouldBlock` if a running process holds the lock.
    pub(super) fn adopt(folder: &Path, name: Name) -> io::Result<Self> {
        Self::open(folder, name, false)
    }

    fn open(folder: &Path, name: Name, is_new: bool) -> io::Result<Self> {
        let path = folder.join(name.text());
        let file = File::options()
            .read(true)
            .write(true)
            .create_new(is_new)
            .mode(0o600)
            .open(&path)?;
        // Some file systems have no locks.
        if let Err(TryLockError::WouldBlock) = file.try_lock() {
            return Err(io::ErrorKind::WouldBlock.into());
        }
        let opened = Self {
            name,
            file: file.into(),
            path,
        };
        // Another process held the lock until a moment ago, and deleted the file.
        if opened.is_deleted() {
            return Err(io::ErrorKind::WouldBlock.into());
        }
        Ok(opened)
    }

    pub(super) fn segment(&self) -> Segment<'_> {
        Segment {
            file: &self.file,
            seed: self.name.writer as u32,
        }
    }

    pub(super) fn size(&self) -> u64 {
        self.file.metadata().map_or(0, |found| found.len())
    }

    pub(super) fn is_deleted(&self) -> bool {
        self.file.metadata().is_ok_and(|found| found.nlink() == 0)
    }

    /// A forked child has a copy of the descriptor, so closing ours would not release the lock.
    pub(super) fn unlock(&self) {
        drop(self.file.unlock());
    }

    pub(super) fn delete(&self) {
        // If removal fails, the next start tries again.
        drop(std::fs::remove_file(&self.path));
    }
}

impl Drop for SegmentFile {
    fn drop(&mut self) {
        self.unlock();
    }
}
