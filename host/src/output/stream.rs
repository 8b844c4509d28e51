//! A document written to stdout, a pipe or a device. It is append-only, so the suffix is written on close.

use std::fs::{File, Metadata};
use std::io::{self, IsTerminal, Seek, SeekFrom, Write};
use std::os::fd::AsFd;
use std::path::Path;

use super::file_names::is_same_file;
use crate::config::env;
use crate::plugin::{Framing, Terminal};
use crate::support::fork;

pub(super) struct DocumentStream {
    /// `None` for stdout, which the program may redirect while it runs.
    file: Option<File>,
    framing: Framing,
    has_pieces: bool,
}

/// `-` is stdout.
pub(super) fn is_stream(path: &Path) -> bool {
    let is_stream = |found: Metadata| !found.is_file() || standard_stream(&found).is_some();
    path == Path::new("-") || path.metadata().is_ok_and(is_stream)
}

impl DocumentStream {
    pub(super) fn open(path: &Path, framing: Framing) -> io::Result<Self> {
        let open = || {
            standard_stream(&path.metadata()?)
                .map_or_else(|| File::options().write(true).open(path), Ok)
        };
        Ok(Self {
            file: (path != Path::new("-")).then(open).transpose()?,
            framing,
            has_pieces: false,
        })
    }

    pub(super) fn terminal(&self) -> Terminal {
        let is_terminal = self.file.is_none() && io::stdout().is_terminal();
        let size = is_terminal.then(|| terminal_size::terminal_size_of(io::stdout()));
        let dumb = || env::var("TERM").is_some_and(|term| term == "dumb");
        Terminal {
            columns: size.flatten().map(|(width, _)| width.0.into()),
            color: is_terminal && env::var("NO_COLOR").is_none() && !dumb(),
        }
    }

    pub(super) fn append(&mut self, piece: &[u8]) -> io::Result<()> {
        let Framing {
            prefix, separator, ..
        } = &self.framing;
        let lead = if self.has_pieces { separator } else { prefix };
        self.write(&[lead, piece].concat())?;
        self.has_pieces = true;
        Ok(())
    }

    pub(super) fn close(&self) -> io::Result<()> {
        let Framing { prefix, suffix, .. } = &self.framing;
        let prefix = if self.has_pieces { &[] } else { &prefix[..] };
        self.write(&[prefix, suffix].concat())
    }

    fn write(&self, bytes: &[u8]) -> io::Result<()> {
        if let Some(file) = &self.file {
            return write_whole(file, bytes);
        }
        // The lock keeps two outputs' pieces from interleaving. A forked child skips it, because a thread
        // of the parent may have held it at the fork.
        let mut lock = (!fork::is_child()).then(|| io::stdout().lock());
        lock.as_mut().map_or(Ok(()), Write::flush)?;
        write_whole(&io::stdout().as_fd().try_clone_to_owned()?.into(), bytes)
    }
}

/// Writes all of `bytes`. If the stream is a regular file and the write fails midway, the partial write
/// is undone.
fn write_whole(mut stream: &File, bytes: &[u8]) -> io::Result<()> {
    let mut written = 0;
    while written < bytes.len() {
        match stream.write(&bytes[written..]) {
            Ok(0) => return Err(io::ErrorKind::WriteZero.into()),
            Ok(count) => written += count,
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            Err(error) => {
                // A pipe cannot seek, and the first error is the one to report.
                let _ = take_back(stream, written as u64);
                return Err(error);
            }
        }
    }
    Ok(())
}

fn take_back(mut file: &File, bytes: u64) -> io::Result<()> {
    let end = file.stream_position()?;
    if (1..=end).contains(&bytes) && file.metadata()?.len() == end {
        file.set_len(end - bytes)?;
        file.seek(SeekFrom::Start(end - bytes))?;
    }
    Ok(())
}

/// A duplicate of this process's stdout or stderr, if either is redirected to `file`. Other writers share
/// that descriptor's offset, which a newly opened descriptor would not follow.
fn standard_stream(file: &Metadata) -> Option<File> {
    let (stdout, stderr) = (io::stdout(), io::stderr());
    [stdout.as_fd(), stderr.as_fd()]
        .into_iter()
        .filter_map(|stream| Some(File::from(stream.try_clone_to_owned().ok()?)))
        .find(|stream| (stream.metadata()).is_ok_and(|found| is_same_file(&found, file)))
}
