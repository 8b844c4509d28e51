//! A document in a file or on a stream.

use std::fs::{File, OpenOptions, TryLockError};
use std::io::{self, IsTerminal, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};

use crate::config::env;
use crate::plugin::{Framing, Terminal};

pub(super) struct Target {
    writer: Writer,
    framing: Framing,
    has_pieces: bool,
}

enum Writer {
    /// A regular file, which holds a whole document after every write. The number is where its
    /// suffix begins.
    File(File, u64),
    /// A pipe or a device, which gets its suffix at the end.
    Stream(File),
    Stdout,
}

impl Target {
    /// `-` is stdout.
    pub(super) fn open(path: &Path, framing: Framing) -> io::Result<Self> {
        let writer = match Self::is_stream(path) {
            true if path == Path::new("-") => Writer::Stdout,
            true => Writer::Stream(OpenOptions::new().write(true).open(path)?),
            false => create(path, &framing)?,
        };
        Ok(Self {
            writer,
            framing,
            has_pieces: false,
        })
    }

    pub(super) fn is_stream(path: &Path) -> bool {
        path == Path::new("-") || path.metadata().is_ok_and(|found| !found.is_file())
    }

    pub(super) fn terminal(&self) -> Terminal {
        let is_terminal = matches!(self.writer, Writer::Stdout) && io::stdout().is_terminal();
        let size = is_terminal.then(|| terminal_size::terminal_size_of(io::stdout()));
        let dumb = || env::var("TERM").is_some_and(|term| term == "dumb");
        Terminal {
            columns: size.flatten().map(|(width, _)| width.0.into()),
            color: is_terminal && env::var("NO_COLOR").is_none() && !dumb(),
        }
    }

    /// Adds one piece to the document. If that fails, a file is as it was.
    pub(super) fn append(&mut self, piece: &[u8]) -> io::Result<()> {
        if piece.is_empty() {
            return Ok(());
        }
        let Framing {
            prefix,
            separator,
            suffix,
        } = &self.framing;
        let lead = if self.has_pieces { separator } else { prefix };
        match &mut self.writer {
            Writer::Stdout => write_stdout(&[lead, piece])?,
            Writer::Stream(stream) => stream.write_all(&[lead, piece].concat())?,
            Writer::File(file, end) => {
                // Log rotation empties a file in place. Writing on at `end` would leave a hole.
                if file.metadata()?.len() < *end {
                    file.set_len(0)?;
                    write_at(file, 0, &[&prefix[..], suffix].concat())?;
                    (*end, self.has_pieces) = (prefix.len() as u64, false);
                }
                let lead = if self.has_pieces { &lead[..] } else { &[] };
                // One write replaces the old suffix and adds the new one, so a process that is
                // killed between writes leaves a whole document.
                if let Err(error) = write_at(file, *end, &[lead, piece, suffix].concat()) {
                    file.set_len(*end + suffix.len() as u64)?;
                    write_at(file, *end, suffix)?;
                    return Err(error);
                }
                *end += (lead.len() + piece.len()) as u64;
            }
        }
        self.has_pieces = true;
        Ok(())
    }

    pub(super) fn close(&mut self) -> io::Result<()> {
        let Framing { prefix, suffix, .. } = &self.framing;
        let prefix = if self.has_pieces { &[] } else { &prefix[..] };
        match &mut self.writer {
            Writer::Stdout => write_stdout(&[prefix, suffix]),
            Writer::Stream(stream) => stream.write_all(&[prefix, suffix].concat()),
            Writer::File(..) => Ok(()),
        }
    }
}

pub(super) fn cannot_write(path: &Path, error: &io::Error) -> String {
    let fix = match error.kind() {
        io::ErrorKind::NotFound => "create its folder, or choose another path",
        _ => "choose another path",
    };
    format!("cannot write to {}: {error}; {fix}", path.display())
}

/// Makes an empty document. What an earlier run left there is moved to `PATH.old-N`.
fn create(path: &Path, framing: &Framing) -> io::Result<Writer> {
    let empty = [&framing.prefix[..], &framing.suffix].concat();
    let mut file = open_locked(path)?;
    let length = file.metadata()?.len();
    if length > 0 && (length != empty.len() as u64 || std::fs::read(path)? != empty) {
        // A link such as /dev/stdout stays where it is.
        let real = path.canonicalize()?;
        let aside = (1..).map(|number| with_suffix(&real, &format!(".old-{number}")));
        let aside = aside
            .into_iter()
            .find(|aside| !aside.exists())
            .unwrap_or_default();
        std::fs::rename(&real, &aside)?;
        log::info!("the earlier {} is now {}", path.display(), aside.display());
        file = open_locked(&real)?;
    }
    write_at(&mut file, 0, &empty)?;
    Ok(Writer::File(file, framing.prefix.len() as u64))
}

pub(super) fn with_suffix(path: &Path, suffix: &str) -> PathBuf {
    let mut name = path.as_os_str().to_owned();
    name.push(suffix);
    name.into()
}

fn open_locked(path: &Path) -> io::Result<File> {
    let file = OpenOptions::new()
        .write(true)
        .create(true)
        .truncate(false)
        .open(path)?;
    // Locks are mandatory on Windows, where one would keep readers out. Some file systems have none.
    match cfg!(unix).then(|| file.try_lock()) {
        Some(Err(TryLockError::WouldBlock)) => Err(io::Error::other(
            "another output or process is writing to it",
        )),
        _ => Ok(file),
    }
}

fn write_at(file: &mut File, offset: u64, bytes: &[u8]) -> io::Result<()> {
    file.seek(SeekFrom::Start(offset))?;
    file.write_all(bytes)
}

fn write_stdout(pieces: &[&[u8]]) -> io::Result<()> {
    let mut stdout = io::stdout().lock();
    stdout.write_all(&pieces.concat())?;
    stdout.flush()
}
