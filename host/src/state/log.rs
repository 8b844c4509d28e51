//! A log of records, stored as a folder of segments. There is no separate index or cursor that could
//! disagree with the segments. Any number of processes may keep their logs in the same folder.

use std::collections::HashSet;
use std::fs::{DirBuilder, File, Permissions};
use std::hash::{BuildHasher, RandomState};
use std::io;
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

use super::file::{Name, SegmentFile, unix_seconds};
use super::segment::Entry;
use crate::config;
use crate::support::counter::Counter;
use crate::support::syncer::Syncer;

const MAX_SEGMENT_BYTES: u64 = 16 << 20;
/// The log rotates once a segment reaches this fraction of `state.max_size`, so that a full log frees its
/// space in small steps.
const MIN_SEGMENTS: u64 = 8;
/// Each segment holds a file descriptor. Above this many segments, the log rotates by size only, not by time.
const MAX_SMALL_SEGMENTS: usize = 128;
const PRIVATE: u32 = 0o700;

/// An append-only log on disk. It holds a lock on each of its segments, and may adopt the segments of
/// writers that have exited.
pub(crate) struct Log {
    folder: PathBuf,
    settings: config::State,
    /// How long a segment accepts new records before the log rotates.
    rotation: Duration,
    writer: u64,
    /// Writers whose segments this process already owns. Tracked here because some file systems have no
    /// locks.
    known_writers: HashSet<u64>,
    next_number: u64,
    segments: Vec<Arc<Owned>>,
    /// The total size of `segments`.
    bytes: u64,
    tail: Option<Tail>,
    syncer: Syncer,
    damaged: Arc<Counter>,
}

struct Owned {
    file: SegmentFile,
    /// How many of its records have not been released.
    records: AtomicUsize,
    bytes: Counter,
    /// Set once the log has deleted this segment.
    is_gone: AtomicBool,
}

/// The segment that takes new records.
struct Tail {
    segment: Arc<Owned>,
    opened: Instant,
}

/// A handle to a record that is still needed. Dropping it without calling `release` leaves the record on
/// disk for the next start.
pub(crate) struct Record {
    segment: Arc<Owned>,
    entry: Entry,
}

impl Log {
    pub(super) fn new(
        folder: PathBuf,
        settings: &config::State,
        rotation: Duration,
        damaged: Arc<Counter>,
    ) -> Self {
        let writer = RandomState::new().hash_one(std::process::id());
        Self {
            folder,
            settings: settings.clone(),
            rotation,
            writer,
            known_writers: HashSet::from([writer]),
            next_number: 0,
            segments: Vec::new(),
            bytes: 0,
            tail: None,
            syncer: Syncer::default(),
            damaged,
        }
    }

    /// Creates another log in the same folder, with its own size limit. It never adopts this log's segments.
    pub(crate) fn sibling(&self) -> Self {
        let mut sibling = Self::new(
            self.folder.clone(),
            &self.settings,
            self.rotation,
            self.damaged.clone(),
        );
        sibling.known_writers.insert(self.writer);
        sibling
    }

    pub(crate) fn folder(&self) -> &Path {
        &self.folder
    }

    pub(crate) fn bytes(&self) -> u64 {
        self.bytes
    }

    /// The age of the oldest segment.
    pub(crate) fn age(&self) -> Duration {
        let names = self.segments.iter().map(|segment| segment.file.name);
        (names.min_by_key(|name| name.unix_seconds)).map_or(Duration::ZERO, Name::age)
    }

    pub(crate) fn is_half_full(&self) -> bool {
        self.bytes >= self.settings.max_size.0 as u64 / 2
    }

    pub(crate) fn is_full(&self) -> bool {
        self.bytes >= self.settings.max_size.0 as u64
    }

    /// Once this returns, the record survives a kill of the process. The size limit is not enforced here:
    /// the caller checks whether the log [is full](Self::is_full).
    pub(crate) fn append(&mut self, parts: &[&[u8]], count: u32) -> io::Result<Record> {
        let tail = match self.tail.take().filter(|tail| self.takes_more(tail)) {
            Some(tail) => tail,
            None => self.begin_segment()?,
        };
        let segment = tail.segment.clone();
        let size = segment.bytes.get();
        let written = segment.file.segment().write(size, parts, count);
        let entry = written.inspect_err(|_| drop(segment.file.file.set_len(size)))?;
        segment.bytes.add(entry.end() - size);
        self.bytes += entry.end() - size;
        self.syncer.note(&segment.file.file);
        self.tail = Some(tail);
        Ok(Record::new(segment, entry))
    }

    fn takes_more(&self, Tail { segment, opened }: &Tail) -> bool {
        segment.bytes.get() < MAX_SEGMENT_BYTES.min(self.settings.max_size.0 as u64 / MIN_SEGMENTS)
            && (opened.elapsed() < self.rotation || self.segments.len() > MAX_SMALL_SEGMENTS)
            && !segment.file.is_deleted()
    }

    fn begin_segment(&mut self) -> io::Result<Tail> {
        make_private(&self.folder)?;
        // Another process may adopt a new file in the moment before it is locked.
        let file = self.create_file().or_else(|_| self.create_file())?;
        // Sync the folder too, or a power cut could lose the new directory entry.
        self.syncer.note(&File::open(&self.folder)?.into());
        Ok(Tail {
            segment: self.own(file),
            opened: Instant::now(),
        })
    }

    fn create_file(&mut self) -> io::Result<SegmentFile> {
        self.next_number += 1;
        let name = Name {
            writer: self.writer,
            number: self.next_number,
            unix_seconds: unix_seconds(),
        };
        SegmentFile::create(&self.folder, name)
    }

    fn own(&mut self, file: SegmentFile) -> Arc<Owned> {
        let segment = Arc::new(Owned {
            file,
            records: AtomicUsize::new(0),
            bytes: Counter::default(),
            is_gone: AtomicBool::new(false),
        });
        segment.bytes.add(segment.file.size());
        self.bytes += segment.bytes.get();
        self.segments.push(segment.clone());
        segment
    }

    /// Takes over the segments of one writer that has exited, and returns their unfinished records in order.
    pub(crate) fn adopt(&mut self) -> Option<Vec<Record>> {
        let files = self.lock_abandoned()?;
        Some(self.index(files))
    }

    /// Like [`adopt`](Self::adopt), but returns the segments as a separate log that appends under the
    /// original writer's id. The next process to adopt them therefore gets the old and new records
    /// together.
    pub(crate) fn resume(&mut self) -> Option<(Self, Vec<Record>)> {
        let files = self.lock_abandoned()?;
        let last = files.last()?.name;
        let mut resumed = self.sibling();
        resumed.writer = last.writer;
        resumed.next_number = last.number;
        let records = resumed.index(files);
        Some((resumed, records))
    }

    fn lock_abandoned(&mut self) -> Option<Vec<SegmentFile>> {
        let mut names = Name::all_in(&self.folder);
        names.retain(|name| !self.known_writers.contains(&name.writer));
        // Competing processes lock a writer's files in the same order, so one process gets all of them.
        let files = names
            .chunk_by(|a, b| a.writer == b.writer)
            .find_map(|names| {
                let mut files = Vec::new();
                for &name in names {
                    match SegmentFile::adopt(&self.folder, name) {
                        Err(error) if error.kind() == io::ErrorKind::WouldBlock => return None,
                        opened => files.extend(opened.ok()),
                    }
                }
                Some(files).filter(|files| !files.is_empty())
            })?;
        self.known_writers.insert(files[0].name.writer);
        Some(files)
    }

    fn index(&mut self, files: Vec<SegmentFile>) -> Vec<Record> {
        let mut records = Vec::new();
        for file in files {
            match file.segment().index() {
                Ok(index) => {
                    self.note_damage(index.gaps, &"they are cut short or overwritten");
                    let segment = self.own(file);
                    let record = |entry| Record::new(segment.clone(), entry);
                    records.extend(index.unfinished.into_iter().map(record));
                }
                Err(error) => log::warn!(
                    "a segment in {} cannot be read, and is left for the next start: {error}",
                    self.folder.display()
                ),
            }
        }
        records
    }

    /// Reads and decodes a record, which may belong to another log. A failure is counted and logged as
    /// damage.
    pub(crate) fn read<T>(
        &self,
        record: &Record,
        decode: impl FnOnce(Vec<u8>) -> Option<T>,
    ) -> Option<T> {
        let payload = record.segment.file.segment().read(record.entry);
        let decoded = payload.and_then(|payload| {
            decode(payload).ok_or_else(|| io::Error::other("it cannot be decoded"))
        });
        decoded.inspect_err(|error| self.note_damage(1, error)).ok()
    }

    pub(crate) fn note_damage(&self, records: u64, cause: &dyn std::fmt::Display) {
        let before = self.damaged.get();
        self.damaged.add(records);
        // Warn only when the total reaches the next power of two.
        if (before + records).checked_ilog2() > before.checked_ilog2() {
            log::warn!(
                "{records} damaged records in {} are skipped: {cause}",
                self.folder.display()
            );
        }
    }

    /// Deletes the segments whose records have all been released.
    pub(crate) fn delete_released(&mut self) {
        self.delete(|segment| segment.records.load(Relaxed) == 0);
    }

    /// Deletes the segments that are older than `state.max_age`. Returns whether there were any.
    pub(crate) fn delete_expired(&mut self) -> bool {
        let max_age = self.settings.max_age.0;
        self.delete(|segment| segment.file.name.age() > max_age)
    }

    fn delete(&mut self, goes: impl Fn(&Owned) -> bool) -> bool {
        let before = self.segments.len();
        for segment in self.segments.extract_if(.., |segment| goes(segment)) {
            segment.file.delete();
            segment.is_gone.store(true, Relaxed);
            self.bytes -= segment.bytes.get();
            self.tail
                .take_if(|tail| Arc::ptr_eq(&tail.segment, &segment));
        }
        self.segments.len() < before
    }
}

impl Drop for Log {
    /// Unlocks the segments so that another process can adopt them, even if `Record` handles still exist
    /// here.
    fn drop(&mut self) {
        self.segments
            .iter()
            .for_each(|segment| segment.file.unlock());
    }
}

/// Creates the folder if needed, and restricts it to its owner. Fails if another user owns it.
fn make_private(folder: &Path) -> io::Result<()> {
    create_folder(folder)?;
    std::fs::set_permissions(folder, Permissions::from_mode(PRIVATE))
}

/// An existing folder keeps its permissions.
pub(super) fn create_folder(folder: &Path) -> io::Result<()> {
    DirBuilder::new()
        .recursive(true)
        .mode(PRIVATE)
        .create(folder)
}

impl Record {
    fn new(segment: Arc<Owned>, entry: Entry) -> Self {
        segment.records.fetch_add(1, Relaxed);
        Self { segment, entry }
    }

    pub(crate) fn count(&self) -> u64 {
        self.entry.count.into()
    }

    /// Returns a second handle to the record. It is not counted, so it must not be released.
    pub(crate) fn for_reading(&self) -> Self {
        Self {
            segment: self.segment.clone(),
            entry: self.entry,
        }
    }

    pub(crate) fn is_expired(&self) -> bool {
        self.segment.is_gone.load(Relaxed)
    }

    /// Marks the record on disk so that later readers skip it.
    pub(crate) fn mark_finished(&self) {
        // If this fails, the record is at worst delivered again.
        drop(self.segment.file.segment().mark_finished(self.entry));
    }

    /// Gives up the record. A segment can be deleted once all its records are released.
    pub(crate) fn release(self) {
        self.segment.records.fetch_sub(1, Relaxed);
    }
}
