//! The log, on stderr.

use std::io::{self, Write};
use std::sync::mpsc::{self, Receiver, SyncSender};
use std::time::Duration;

use env_logger::Target;

const MAX_WAITING_LINES: usize = 1024;
const EXIT_TIMEOUT: Duration = Duration::from_secs(1);

/// The destination of log lines, and of a command's final error.
#[derive(Clone)]
pub(crate) enum Log {
    Direct,
    /// Writes on a separate thread, so that a blocked stderr cannot stall requests or the exit.
    Queued {
        queue: SyncSender<Entry>,
        dropped: u64,
    },
}

pub(crate) enum Entry {
    Line {
        text: Vec<u8>,
        dropped_before: u64,
    },
    /// The log thread replies on this channel once all earlier entries are written.
    Flush(SyncSender<()>),
}

impl Log {
    pub(crate) fn queued() -> Self {
        let (queue, entries) = mpsc::sync_channel(MAX_WAITING_LINES);
        let thread = std::thread::Builder::new().name("spanloom-log".into());
        (thread.spawn(|| write_out(entries, io::stderr())))
            .map_or(Self::Direct, |_| Self::Queued { queue, dropped: 0 })
    }

    pub(crate) fn install(&self) {
        // Dependencies may log headers, so their logs are off unless `SPANLOOM_LOG` names them.
        let filter = match std::env::var("SPANLOOM_LOG") {
            Ok(level) if level.parse::<log::LevelFilter>().is_ok() => format!("spanloom={level}"),
            Ok(filter) if !filter.is_empty() => filter,
            _ if matches!(self, Self::Direct) => "spanloom=info,spanloom::small_plugin=warn".into(),
            _ => "spanloom=info".into(),
        };
        env_logger::Builder::new()
            .parse_filters(&filter)
            .format_target(false)
            .target(Target::Pipe(Box::new(self.clone())))
            .init();
        if let Self::Queued { .. } = self {
            // The usual hook writes to stderr on the thread that panics, which may be a request's,
            // and a panic's message may quote a prompt.
            std::panic::set_hook(Box::new(|panic| {
                let place = panic
                    .location()
                    .map(ToString::to_string)
                    .unwrap_or_default();
                log::error!("a bug made Spanloom panic at {place}; please report it");
            }));
        }
    }
}

impl Write for Log {
    /// Each call is one line.
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        match self {
            Self::Direct => io::stderr().write_all(line)?,
            Self::Queued { queue, dropped } => {
                let sent = queue.try_send(Entry::Line {
                    text: line.into(),
                    dropped_before: *dropped,
                });
                *dropped = sent.map_or(*dropped + 1, |()| 0);
            }
        }
        Ok(line.len())
    }

    /// The logger calls this after each line, so it must not wait.
    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Drop for Log {
    fn drop(&mut self) {
        let (done, written) = mpsc::sync_channel(1);
        if let Self::Queued { queue, .. } = self
            && queue.try_send(Entry::Flush(done)).is_ok()
        {
            let _ = written.recv_timeout(EXIT_TIMEOUT);
        }
    }
}

/// A failure to write has nowhere to be reported.
fn write_out(entries: Receiver<Entry>, mut to: impl Write) {
    for entry in entries {
        match entry {
            Entry::Line {
                text,
                dropped_before,
            } => {
                if dropped_before > 0 {
                    let _ = writeln!(to, "{dropped_before} lines were dropped: stderr was full");
                }
                let _ = to.write_all(&text);
            }
            Entry::Flush(done) => drop(done.send(())),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lines_that_did_not_fit_are_counted_before_the_next() {
        let (queue, entries) = mpsc::sync_channel(1);
        let (mut log, mut written) = (Log::Queued { queue, dropped: 0 }, Vec::new());
        for line in ["a\n", "b\n", "c\n"] {
            log.write_all(line.as_bytes()).unwrap();
        }
        entries.recv().unwrap();
        log.write_all(b"d\n").unwrap();
        drop(log);
        write_out(entries, &mut written);
        assert_eq!(written, b"2 lines were dropped: stderr was full\nd\n");
    }
}
