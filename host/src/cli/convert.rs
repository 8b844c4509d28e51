//! `spanloom convert`.

use std::fs::File;
use std::io::{self, IsTerminal, Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use anyhow::{Result, bail, ensure};

use crate::Stats;
use crate::cli::options::Options;
use crate::cli::progress::Progress;
use crate::cli::shutdown::{self, Delivery};
use crate::source::convert::{ConvertError, Converter};

const BLOCK_BYTES: u64 = 1 << 20;

#[derive(clap::Args)]
pub(crate) struct Convert {
    /// Triton trace files, or OTLP in JSON or protobuf, plain or compressed. If FILE does not exist,
    /// FILE.0, FILE.1 and so on are read. `-` is stdin
    #[arg(required = true, value_name = "FILE")]
    files: Vec<PathBuf>,

    /// When Triton's machine booted, in UTC, as in 2026-01-31T08:00:00Z [default: the last
    /// timestamp of the last file is put at the time that file was last changed]
    #[arg(long, value_name = "TIME", value_parser = humantime::parse_rfc3339_weak)]
    boot_time: Option<SystemTime>,

    #[command(flatten)]
    options: Options,
}

impl Convert {
    pub(crate) fn run(self) -> Result<()> {
        let files = expand(&self.files)?;
        let builder = self.options.builder();
        for target in crate::cli::workbench::output_targets(&builder)? {
            let same = |file: &PathBuf| {
                file.canonicalize()
                    .is_ok_and(|file| Path::new(&target).canonicalize().is_ok_and(|t| t == file))
            };
            ensure!(
                !files.iter().any(same),
                "{target} is both an input and an output; write to another file"
            );
        }
        let clock_zero = self
            .boot_time
            .or_else(|| files.iter().rev().find_map(|file| clock_zero(file)));
        let host = builder.build()?;
        let mut converter = Converter::new(&host);
        if let Some(zero) = clock_zero {
            converter.set_clock_zero(zero);
        }

        // On a terminal that also shows the traces, a progress line would be in their way.
        let shows_traces = self.options.output.iter().all(|(_, target)| target == "-")
            && io::stdout().is_terminal();
        let mut progress = Progress::new(&files, !shows_traces);
        let mut faults = 0;
        let mut read_all = || {
            for file in &files {
                let result = converter.read(progress.open(file)?);
                progress.clear();
                match result {
                    Err(fault @ ConvertError::Input { .. }) => {
                        log::error!("{}: {fault}", file.display());
                        faults += 1;
                    }
                    other => other?,
                }
            }
            anyhow::Ok(())
        };
        let traces = read_all().and_then(|()| Ok(converter.finish()?));
        let complete = shutdown::finish(&host, shutdown::FLUSH_TIMEOUT) == Delivery::Whole;
        let traces = traces?;
        warn_of_empty_filters(&host.stats());
        ensure!(
            faults == 0,
            "{faults} of {} inputs had a fault; the {traces} traces in their sound records were converted",
            files.len()
        );
        ensure!(
            complete,
            "not all of the {traces} traces reached their outputs whole; the warnings say what is missing"
        );
        log::info!(
            "converted {traces} {}",
            if traces == 1 { "trace" } else { "traces" }
        );
        Ok(())
    }
}

fn warn_of_empty_filters(stats: &Stats) {
    let outputs = stats.outputs.iter();
    for output in outputs.filter(|output| output.accepted == 0 && output.filtered > 0) {
        let (name, traces) = (&output.name, output.filtered);
        log::warn!(
            "output {name}: none of the {traces} traces matched; check `outputs.{name}.only`"
        );
    }
    if stats.not_kept > 0 && stats.not_kept == stats.sampled {
        log::warn!(
            "none of the {} traces matched; check `sampling.keep`",
            stats.not_kept
        );
    }
}

/// Splits a rotated file's path, such as `trace.json.2`, into its base and its index.
fn indexed(path: &Path) -> Option<(PathBuf, u64)> {
    Some((
        path.with_extension(""),
        path.extension()?.to_str()?.parse().ok()?,
    ))
}

/// Checks the paths, expands a missing FILE to FILE.0, FILE.1 and so on, and sorts each rotated set by index,
/// since a shell puts 10 before 2.
fn expand(names: &[PathBuf]) -> Result<Vec<PathBuf>> {
    let mut files = Vec::new();
    for name in names {
        ensure!(
            !name.is_dir(),
            "{} is a folder; name the files in it",
            name.display()
        );
        if name == Path::new("-") || name.exists() {
            files.push(name.clone());
            continue;
        }
        let folder = name
            .parent()
            .filter(|folder| folder != &Path::new(""))
            .unwrap_or(Path::new("."));
        let siblings = folder
            .read_dir()
            .into_iter()
            .flatten()
            .flatten()
            .map(|entry| name.with_file_name(entry.file_name()));
        let set: Vec<_> = siblings
            .filter(|file| indexed(file).is_some_and(|(base, _)| base == *name))
            .collect();
        if set.is_empty() {
            bail!(
                "there is no file {0}, and no {0}.0 either; check the path",
                name.display()
            );
        }
        files.extend(set);
    }
    let keys: Vec<_> = files
        .iter()
        .map(|file| indexed(file).unwrap_or((file.clone(), u64::MAX)))
        .collect();
    let mut first_of_set = std::collections::HashMap::new();
    let mut order: Vec<_> = (keys.iter().zip(files).enumerate())
        .map(|(at, ((base, index), file))| (*first_of_set.entry(base).or_insert(at), *index, file))
        .collect();
    order.sort();
    order.dedup();
    Ok(order.into_iter().map(|(_, _, file)| file).collect())
}

/// Estimates the wall time at which Triton's monotonic clock was zero, assuming that the file's last
/// timestamp was taken at about its mtime.
fn clock_zero(path: &Path) -> Option<SystemTime> {
    let found = path.metadata().ok().filter(|found| found.is_file())?;
    let (mut file, mut block) = (File::open(path).ok()?, Vec::new());
    let mut read = |start: u64, length: u64| {
        block.clear();
        file.seek(SeekFrom::Start(start))
            .and_then(|_| Read::take(&mut file, length).read_to_end(&mut block))
            .ok()?;
        Some(String::from_utf8_lossy(&block).into_owned())
    };
    if read(0, 4096)?.contains("\"resourceSpans\"") {
        return None;
    }
    let number = |after: &str| {
        let digits = after.trim_start().strip_prefix(':')?.trim_start();
        digits[..digits.find(|c: char| !c.is_ascii_digit())?]
            .parse()
            .ok()
    };
    // Blocks overlap, so that no timestamp is lost between two.
    let last = (0..found.len().div_ceil(BLOCK_BYTES))
        .rev()
        .find_map(|index| {
            read(index * BLOCK_BYTES, BLOCK_BYTES + 64)?
                .split("\"ns\"")
                .skip(1)
                .filter_map(number)
                .max()
        })?;
    found
        .modified()
        .ok()?
        .checked_sub(Duration::from_nanos(last))
}
