//! Opens a command's input files, and shows on a terminal how much of them has been read.

use std::fs::File;
use std::io::{self, IsTerminal, Read, Write};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};

const PERIOD: Duration = Duration::from_millis(100);

pub(super) struct Progress {
    total: u64,
    done: u64,
    /// When the progress line was last drawn. `None` if it is disabled.
    shown: Option<Instant>,
}

pub(super) struct Counted<'a>(Box<dyn Read>, &'a mut Progress);

impl Progress {
    pub(super) fn new(files: &[PathBuf], is_wanted: bool) -> Self {
        Self {
            total: files
                .iter()
                .filter_map(|file| Some(file.metadata().ok()?.len()))
                .sum(),
            done: 0,
            shown: (is_wanted && io::stderr().is_terminal()).then(Instant::now),
        }
    }

    /// `-` is stdin.
    pub(super) fn open(&mut self, file: &Path) -> Result<Counted<'_>> {
        if file == Path::new("-") {
            return Ok(Counted(Box::new(io::stdin()), self));
        }
        let input = File::open(file).with_context(|| format!("cannot read {}", file.display()))?;
        Ok(Counted(Box::new(input), self))
    }

    pub(super) fn clear(&self) {
        if self.shown.is_some() {
            drop(write!(io::stderr(), "\r\x1b[K"));
        }
    }
}

impl Read for Counted<'_> {
    fn read(&mut self, bytes: &mut [u8]) -> io::Result<usize> {
        let count = self.0.read(bytes)?;
        let progress = &mut *self.1;
        progress.done += count as u64;
        if progress.shown.is_some_and(|shown| shown.elapsed() > PERIOD) {
            progress.shown = Some(Instant::now());
            let share = (100 * progress.done).checked_div(progress.total);
            let share = share.map_or(String::new(), |share| format!(" ({}%)", share.min(100)));
            let megabytes = progress.done as f64 / 1e6;
            drop(write!(
                io::stderr(),
                "\r\x1b[Kread {megabytes:.1} MB{share}"
            ));
        }
        Ok(count)
    }
}
